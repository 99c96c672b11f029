"""Assignments to an optimizer's state and hyperparameters either take effect or raise."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import (
    CLOSURE_FREE_RULES,
    HeavyBall,
    assert_same_state,
    fit_model,
    make_blobs,
    make_leaf,
    make_small_mlp,
)


def build_step_function(w, optimizer, compile, set_to_none=True):
    def run_step():
        optimizer.zero_grad(set_to_none=set_to_none)
        w.sum().backward()
        optimizer.step()

    return mg.compile(run_step) if compile else run_step


def test_step_uses_assigned_state(compile):
    w = make_leaf(np.zeros((2, 2)))
    optimizer = optim.Adam([w], lr=1, betas=(0.5, 0.5), eps=0)
    run_step = build_step_function(w, optimizer, compile)
    m = np.array([[1.0, 3], [5, 7]])
    run_step()
    optimizer.state[w]["m"] = m.T.copy().T
    w.data = 0
    optimizer.state[w].update(V=np.full((2, 2), 7), t=999)
    run_step()
    np.testing.assert_allclose(w.data, -((m + 1) / 2) / 2)
    assert optimizer.state[w]["t"] == 1000


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("m", np.ones(3), r"shape \(2,\), got \(3,\)"),
        ("m", [1, np.nan], "finite"),
        ("m", [1, 1e39], "finite in float32"),
        ("m", ["a", "b"], "real numbers"),
        ("exp_avg", np.ones(2), "expected one of t, m, V"),
        ("t", -1, "an integer"),
    ],
)
def test_state_rejects_invalid_assignment_atomically(name, value, message):
    w = make_leaf([1, 2], np.float32)
    optimizer = optim.Adam([w])
    build_step_function(w, optimizer, False)()
    state_before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.state[w][name] = value
    with pytest.raises(ValueError, match=message):
        optimizer.state[w] = {"V": np.ones(2), name: value}
    assert_same_state(optimizer, state_before)


@pytest.mark.parametrize("optimizer_class", CLOSURE_FREE_RULES.values())
@pytest.mark.parametrize(
    "reset_state",
    [
        lambda state, w: state.clear(),
        lambda state, w: state[w].clear(),
        lambda state, w: state.pop(w),
        lambda state, w: state.update({w: {}}),
    ],
)
def test_cleared_state_equals_initial_state(optimizer_class, reset_state):
    w = make_leaf([1.0, 2.0])
    optimizer = optimizer_class([w], lr=0.1)
    build_step_function(w, optimizer, False)()
    reset_state(optimizer.state, w)
    assert_same_state(optimizer.state_dict()["state"], optimizer_class([w], lr=0.1).state_dict()["state"])


def test_step_uses_hyperparameters_assigned_as_attributes(compile):
    w = make_leaf([0.0])
    optimizer = HeavyBall([w], lr=1)
    run_step = build_step_function(w, optimizer, compile)
    run_step()
    optimizer.beta = 0.25
    optimizer.maximize = True
    run_step()
    assert w.item() == -1 - (0.25 - 1)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_step_applies_zero_gradient_and_skips_none(set_to_none, compile):
    w = make_leaf([0.0])
    unused_parameter = make_leaf([8.0])
    unused_parameter.grad = np.ones(1)
    run_step = build_step_function(
        w, optim.SGD([{"params": w}, {"params": unused_parameter, "weight_decay": 0.5}], lr=1), compile, set_to_none
    )
    for _ in range(3):
        run_step()
    assert (w.item(), unused_parameter.item()) == (-3, 8 if set_to_none else 1)


def test_pytorch_performance_keywords_have_no_effect(compile):
    def train_model(layer_options, optimizer_options):
        first_layer, _, last_layer = make_small_mlp()
        layers = [
            nn.ReLU(**layer_options),
            nn.LeakyReLU(0.1, **layer_options),
            nn.SiLU(**layer_options),
            nn.Dropout(0.1, **layer_options),
        ]
        model = nn.Sequential(first_layer, *layers, last_layer)
        assert fit_model(
            model, optimizer=optim.Adam(model.parameters(), **optimizer_options), compile=compile or None
        ).compiled
        return model

    assert_same_state(train_model({"inplace": True}, {"fused": True, "foreach": False}), train_model({}, {}))
    x = mg.tensor(make_blobs()[0])
    nn.ReLU(True)(x)
    assert x.min() < 0


def test_group_label_is_saved_and_misspelled_hyperparameter_raises(tmp_path):
    model = make_small_mlp()
    labeled_optimizer, unlabeled_optimizer = (
        optim.Adam([{"params": model.parameters(), **label}]) for label in ({"name": "all"}, {})
    )
    fit_model(model, optimizer=labeled_optimizer)
    mg.save(tmp_path / "file", model, labeled_optimizer)
    labeled_optimizer.load_state_dict(unlabeled_optimizer.state_dict())
    mg.load(tmp_path / "file", model, unlabeled_optimizer)
    assert labeled_optimizer.param_groups[0]["name"] == unlabeled_optimizer.param_groups[0]["name"] == "all"
    with pytest.raises(ValueError, match="unknown hyperparameter 'weight_decy'"):
        optim.Adam([{"params": model.parameters(), "weight_decy": 0.1}])
    with pytest.raises(ValueError, match="lr must be a number"):
        optim.Adam([{"params": model.parameters(), "lr": "0.1"}])
