"""The keys of state dicts and of their flattened form, which saved files depend on."""

import json

import numpy as np

from minigrad import optim
from minigrad.optim.serialization import flatten_state_dict, unflatten_state_dict
from tests.helpers import assert_same_state, make_leaf


def build_evaluating_optimizer():
    w = make_leaf([1.0, 2.0])
    w.grad = np.ones(2)
    optimizer = optim.Averaged(optim.Momentum([w], lr=0.1))
    optimizer.step()
    optimizer.eval()
    return optimizer


def test_state_dict_omits_internal_attributes_and_traits():
    state_dict = build_evaluating_optimizer().state_dict()
    assert list(state_dict) == ["state", "param_groups", "optimizer", "steps", "wrappers", "set_aside"]
    assert state_dict["param_groups"] == [{"lr": 0.1, "gamma": 0.9, "average": False, "maximize": False, "params": [0]}]
    assert list(state_dict["wrappers"][0]) == ["state", "param_groups"]


def test_flatten_state_dict_uses_file_keys_and_round_trips():
    optimizer = build_evaluating_optimizer()
    optimizer.optimizer.history = np.arange(3.0)
    metadata, arrays = flatten_state_dict(optimizer.state_dict(), "prefix/")
    assert list(arrays) == ["prefix/0/v", "prefix/attributes/0", "prefix/set_aside/0", "prefix/wrapper/0/0/average"]
    assert list(metadata) == ["param_groups", "attributes", "optimizer", "steps", "wrappers", "set_aside", "t"]
    assert metadata["attributes"] == {"history": ["array", "0"]}
    assert_same_state(unflatten_state_dict(json.loads(json.dumps(metadata)), arrays, "prefix/"), optimizer)
