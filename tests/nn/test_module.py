"""`Module`: parameter discovery, state dicts and input conversion."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad import nn
from tests.helpers import assert_same_state, make_blobs, make_small_mlp


def test_state_dict_has_pytorch_names_and_shapes():
    shapes = {name: array.shape for name, array in nn.MLP([4, 8, 3]).state_dict().items()}
    assert shapes == {"0.weight": (8, 4), "0.bias": (8,), "2.weight": (3, 8), "2.bias": (3,)}


def test_state_dict_is_independent_copy_that_loads():
    source = make_small_mlp(norm="batch")
    target = make_small_mlp(norm="batch", seed=1)
    X, _ = make_blobs()
    source(X)
    state = source.state_dict()
    target.load_state_dict(state)
    for array in state.values():
        array[...] = 0
    assert source.state_dict()["1.num_batches_tracked"] == 1
    assert_array_equal(target.predict(X), source.predict(X))


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda state: state.pop("2.bias"), r"missing \['2.bias'\]"),
        (lambda state: state.update(extra=1), r"unexpected \['extra'\]"),
        (lambda state: state.update({"2.bias": np.ones(1)}), r"2.bias must have shape \(3,\), got \(1,\)"),
    ],
)
def test_load_state_dict_rejects_mismatch_atomically(corrupt_state, message):
    model = make_small_mlp()
    state = make_small_mlp(seed=1).state_dict()
    corrupt_state(state)
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    assert_same_state(model, make_small_mlp())


def test_named_parameters_traverses_containers_without_duplicates():
    class NestedModel(nn.Module):
        def __init__(self):
            self.blocks = [nn.Linear(2, 2, bias=False), {"norm": nn.LayerNorm(2, bias=False)}]
            self.tied_layer = self.blocks[0]
            self.scale = nn.Parameter(1.0)
            self.constant = mg.tensor(1.0)
            self.tied_layer.parent = self

    model = NestedModel()
    assert [name for name, _ in model.named_parameters()] == ["blocks.0.weight", "blocks.1.norm.weight", "scale"]
    assert not any(module.training for module in model.eval().modules())


@pytest.mark.parametrize("layer", [nn.Linear(4, 2), nn.LayerNorm(4), nn.BatchNorm1d(4), nn.MLP([4, 3, 2])])
def test_layer_casts_input_and_validates_feature_count(layer):
    assert layer(np.arange(8).reshape(2, 4)).dtype == layer(np.eye(4)).dtype == np.float32
    with pytest.raises(ValueError, match=r"4.*got \(2, 5\)"):
        layer(np.ones((2, 5)))
