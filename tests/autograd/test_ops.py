"""The matrix product, reductions, softmax and shape ops: values against NumPy and SciPy, and derivatives."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import minigrad as mg
from minigrad import nn
from tests.autograd.helpers import SEEDS, SHAPES_WITH_AXES, assert_op_matches, compute_gradient, make_inputs
from tests.helpers import make_leaf

REDUCTIONS = {
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "logsumexp": special.logsumexp,
    "var": np.var,
    "std": np.std,
    "norm": np.linalg.vector_norm,
}


@given(shapes=hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3), seed=SEEDS)
def test_matmul_matches_numpy(shapes, seed):
    assert_op_matches(operator.matmul, np.matmul, *make_inputs(seed, *shapes.input_shapes))


def test_matmul_rejects_mismatched_shapes():
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(2, 3\)"):
        make_leaf(np.ones((2, 3))) @ np.ones((2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("name", REDUCTIONS)
@given(shape=SHAPES_WITH_AXES, keepdims=st.booleans(), seed=SEEDS, data=st.data())
def test_reduction_matches_reference(name, shape, keepdims, seed, data):
    ndim = len(shape)
    axis = data.draw(st.none() | st.integers(-ndim, ndim - 1) | hnp.valid_tuple_axes(ndim, min_size=1))
    options = {"axis": axis, "keepdims": keepdims}
    assert_op_matches(
        lambda x: getattr(x, name)(**options), lambda x: REDUCTIONS[name](x, **options), *make_inputs(seed, shape)
    )


def test_tied_extrema_split_gradient():
    assert_array_equal(compute_gradient(mg.Tensor.max, [2, 2, 1]), [0.5, 0.5, 0])
    assert compute_gradient(lambda x: mg.minimum(x, 1), 1) == 0.5
    assert compute_gradient(lambda x: x.clip(0, 1), 1) == 1


def test_logsumexp_does_not_overflow():
    value, grad = mg.value_and_grad(mg.Tensor.logsumexp)([1000, 1000])
    assert value == pytest.approx(1000 + np.log(2), abs=1e-12)
    assert_allclose(grad, [0.5, 0.5])


def test_float32_mean_of_many_elements_is_accurate():
    assert mg.tensor(np.full(3_000_000, 0.1, np.float32)).mean().item() == pytest.approx(0.1, rel=1e-7)


@pytest.mark.parametrize("axis", [(0, 2), 2, (1, 2), None])
@pytest.mark.parametrize("name", ["mean", "var", "std"])
def test_reduction_over_empty_axis_is_nan(name, axis):
    result = getattr(mg.zeros(1, 2, 0), name)(axis)
    assert result.size
    assert np.isnan(result.data).all()


@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e160, np.float64), (1e-170, np.float64), (1e30, np.float32), (1e-30, np.float32)]
)
def test_sum_of_squares_does_not_overflow_or_underflow(scale, dtype):
    x = make_leaf(np.array([[3, -3], [4, -4]]) * scale, dtype)
    assert_allclose(x.norm(axis=0).data / scale, 5, rtol=1e-6)
    assert_allclose(x.std(axis=1).data / scale, [3, 4], rtol=1e-6)
    assert_allclose(mg.grad(x[:, 0].norm(), x).data[:, 0], [0.6, 0.8], rtol=1e-6)
    assert_allclose(nn.LayerNorm(2, eps=0, dtype=dtype)(x).data, [[1, -1]] * 2, rtol=1e-6)
    assert_allclose(nn.BatchNorm1d(2, eps=0, dtype=dtype)(x).data, [[-1, 1], [1, -1]], rtol=1e-5)


def test_ops_accept_empty_tensor():
    x = make_leaf(np.zeros((0, 3)))
    output_sum = (x @ np.ones((3, 2)) + 1).exp().sum()
    output_sum.backward()
    assert (output_sum.item(), x.grad.shape) == (0, (0, 3))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@given(shape=SHAPES_WITH_AXES, seed=SEEDS, data=st.data())
def test_softmax_matches_scipy(name, shape, seed, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    assert_op_matches(
        lambda x: getattr(x, name)(axis), lambda x: getattr(special, name)(x, axis), *make_inputs(seed, shape)
    )


@given(shape=SHAPES_WITH_AXES, seed=SEEDS, data=st.data())
def test_transpose_matches_numpy(shape, seed, data):
    axes = data.draw(st.permutations(range(len(shape))))
    assert_op_matches(lambda x: x.transpose(axes), lambda x: np.transpose(x, axes), *make_inputs(seed, shape))


def test_transpose_takes_numpy_axis_order():
    x = mg.zeros(2, 3)
    shapes = [x.transpose(*arguments).shape for arguments in [[(0, 1)], [(1, 0)], (1, 0), (-1, -2)]]
    assert shapes == [(2, 3), (3, 2), (3, 2), (3, 2)]


@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 2), (-2, -1)), ((2, 3), (0, 1)), ((2, 3, 4), (1, 2)), ((2, 3, 4), (-1, -2))]
)
def test_transpose_rejects_pytorch_axis_pair(shape, axes):
    with pytest.raises(ValueError, match=r"swapaxes.*\.T"):
        mg.zeros(shape).transpose(*axes)


def test_cast_gradient_has_input_dtype():
    x = make_leaf([1, 2], np.float32)
    (x.astype(np.float64) * np.array([3.0, 4.0])).sum().backward()
    assert_array_equal(x.grad, np.float32([3, 4]), strict=True)


@pytest.mark.parametrize("binary_op", [lambda p, y: p - y, lambda p, y: y * p, mg.maximum, lambda p, y: p > y])
def test_broadcasting_rejects_column_with_vector(binary_op):
    with pytest.raises(ValueError, match=r"\(3, 1\) and \(3,\).*reshape\(-1, 1\).*reshape\(1, -1\)"):
        binary_op(make_leaf([[1], [2], [3]]), np.array([1, 2, 3]))


def test_column_and_vector_broadcast_after_explicit_reshape():
    column = make_leaf([[1], [2], [3]])
    vector = np.array([1, 2, 3])
    assert (column[:, 0] - vector).shape == (3,)
    assert (column - vector.reshape(1, -1)).shape == (3, 3)
