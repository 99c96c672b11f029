"""`LayerNorm` and `BatchNorm1d`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad import nn
from tests.autograd.helpers import SEEDS, make_inputs


@pytest.mark.slow
@pytest.mark.parametrize("layer_class", [nn.LayerNorm, nn.BatchNorm1d])
@given(row_count=st.integers(2, 5), width=st.integers(1, 5), seed=SEEDS)
def test_normalization_derivatives_match_finite_differences(layer_class, row_count, width, seed):
    layer = layer_class(width, dtype=np.float64)

    def run_layer(x, weight, bias):
        layer.weight = weight
        layer.bias = bias
        return layer(x)

    inputs = make_inputs(seed, (row_count, width), layer.weight.shape, (width,))
    assert mg.gradcheck(run_layer, *inputs, order=2, rtol=1e-4)


def test_batch_norm_rejects_single_row_in_training():
    with pytest.raises(ValueError, match="at least 2 rows"):
        nn.BatchNorm1d(2)(np.ones((1, 2)))
