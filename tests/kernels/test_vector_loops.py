"""The kernels built on vector loops (normalization, softmax and sums), at widths around multiples of the lane count."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import minigrad as mg
from minigrad import nn
from minigrad.autograd.ops import LogSoftmax, Softmax
from minigrad.nn.normalization import Normalize
from tests.helpers import make_leaf

SIZES = st.integers(1, 70)
DTYPES_AND_TOLERANCES = [(np.float32, 2e-4), (np.float64, 1e-11)]


def assert_matches_definition(make_op, inputs, output_grad, tolerance):
    """Compare the output and input gradients of a fused op with those of its definition in tensor ops."""
    results = []
    for y in (make_op().apply(*inputs), make_op().compose(*inputs)):
        with mg.no_grad():
            results.append([y.data, *(grad.data for grad in mg.grad(y, inputs, output_grad))])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES_AND_TOLERANCES)
@settings(max_examples=60)
@given(row_count=SIZES, width=SIZES, axis=st.integers(0, 1), parameter_count=st.integers(0, 2))
def test_norm_matches_numpy_and_definition(dtype, tolerance, row_count, width, axis, parameter_count):
    rng = np.random.default_rng([row_count, width])
    x, output_grad, parameters = rng.normal(size=(3, row_count + 1, width)).astype(dtype)
    inputs = [make_leaf(array) for array in (x, *parameters[:parameter_count])]
    expected = (x - x.mean(axis, np.float64, keepdims=True)) / np.sqrt(x.var(axis, np.float64, keepdims=True) + 0.01)
    assert_allclose(Normalize(axis, 0.01).apply(inputs[0]).data, expected, atol=tolerance)
    assert_matches_definition(lambda: Normalize(axis, 0.01), inputs, output_grad, tolerance)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e30), (np.float64, 1e200), (np.float64, 1e-200)])
def test_norm_is_accurate_when_squares_overflow_or_underflow(axis, dtype, scale, rng):
    x = rng.normal(size=(5, 19))
    expected = (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True)
    assert_allclose(Normalize(axis, 0.0).apply(make_leaf(x * scale, dtype)).data, expected, atol=1e-5)


def test_layer_norm_does_not_propagate_nan_from_unused_row(rng):
    layer = nn.LayerNorm(5)
    x = make_leaf(rng.normal(size=(3, 5)), np.float32)
    x.data[1, 2] = np.nan
    y = layer(x)
    assert np.isnan(y.data).all(axis=1).tolist() == [False, True, False]
    (y[::2] ** 3).sum().backward()
    assert np.isfinite(layer.weight.grad).all()
    assert np.isfinite(x.grad).all()
    assert not x.grad[1].any()


@pytest.mark.parametrize(("dtype", "tolerance"), DTYPES_AND_TOLERANCES)
@pytest.mark.parametrize(("op", "reference"), [(Softmax, special.softmax), (LogSoftmax, special.log_softmax)])
@settings(max_examples=40)
@given(row_count=SIZES, width=SIZES)
def test_softmax_matches_scipy_and_definition(op, reference, dtype, tolerance, row_count, width):
    rng = np.random.default_rng([row_count, width])
    x, output_grad = (5 * rng.normal(size=(2, 2, row_count, width))).astype(dtype)
    assert_allclose(
        op(-1).apply_or_compose(make_leaf(x)).data,
        reference(x.astype(np.float64), -1),
        rtol=tolerance,
        atol=tolerance / 100,
    )
    assert_matches_definition(lambda: op(-1), [make_leaf(x)], output_grad, tolerance)


@pytest.mark.parametrize("op", [Softmax, LogSoftmax])
def test_softmax_matches_definition_for_extreme_inputs(op):
    inf = np.inf
    x = make_leaf([[0, -inf, 1], [-inf, -inf, -inf], [inf, 0, inf], [1, np.nan, 2], [1e30, -1e30, 0]], np.float32)
    assert_matches_definition(lambda: op(-1), [x], np.arange(15, dtype=np.float32).reshape(5, 3), 1e-5)


def test_softmax_ignores_infinite_gradient_of_masked_entry():
    x = make_leaf([0, -np.inf, np.log(3)])
    x.softmax().backward([1, np.inf, 0])
    assert_allclose(x.grad, [3 / 16, 0, -3 / 16])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=60)
@given(shape=st.tuples(st.integers(0, 3), st.integers(0, 70), st.integers(0, 70)) | st.just((1, 300, 301)))
def test_sum_is_exact_for_integer_values(dtype, shape):
    x = np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)
    for axis in (None, 0, 1, 2, (0, 2)):
        assert_array_equal(mg.tensor(x).sum(axis).data, x.sum(axis), strict=True)
