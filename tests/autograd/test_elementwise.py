"""Elementwise ops: values against NumPy and SciPy, and derivatives against finite differences and at singularities."""

import operator

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import minigrad as mg
from minigrad import nn
from tests.autograd.helpers import SEEDS, assert_op_matches, compute_gradient, make_inputs
from tests.helpers import make_leaf

SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, max_side=4)


def compute_tanh_gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


# Each entry is a function of tensors and its reference implementation.
UNARY_OPS = {
    "neg": (operator.neg, np.negative),
    "abs": (abs, np.abs),
    "exp": (mg.Tensor.exp, np.exp),
    "log": (mg.Tensor.log, np.log),
    "log1p": (mg.log1p, np.log1p),
    "expm1": (mg.expm1, np.expm1),
    "softplus": (mg.softplus, lambda x: np.logaddexp(0, x)),
    "sign": (mg.sign, np.sign),
    "modulo": (lambda x: x % 0.99, lambda x: x % 0.99),
    "cumsum": (mg.Tensor.cumsum, np.cumsum),
    "sqrt": (mg.Tensor.sqrt, np.sqrt),
    "sin": (mg.Tensor.sin, np.sin),
    "cos": (mg.Tensor.cos, np.cos),
    "tanh": (mg.Tensor.tanh, np.tanh),
    "sigmoid": (mg.Tensor.sigmoid, special.expit),
    "relu": (mg.Tensor.relu, lambda x: np.maximum(x, 0)),
    "clip": (lambda x: x.clip(-1, 1), lambda x: np.clip(x, -1, 1)),
    "square": (lambda x: x**2, np.square),
    "cube": (lambda x: x**3, lambda x: x**3),
    "T": (lambda x: x.T, np.transpose),
    "reshape": (lambda x: x.reshape(-1, 1), lambda x: x.reshape(-1, 1)),
    "leaky_relu": (nn.LeakyReLU(0.1), lambda x: np.where(x > 0, x, 0.1 * x)),
    "silu": (nn.SiLU(), lambda x: x * special.expit(x)),
    "gelu": (nn.GELU(), lambda x: x * special.ndtr(x)),
    "tanh_gelu": (nn.GELU("tanh"), compute_tanh_gelu),
}
BINARY_OPS = {
    **{name: (getattr(operator, name),) * 2 for name in ("add", "sub", "mul", "truediv", "pow")},
    "maximum": (mg.maximum, np.maximum),
    "minimum": (mg.minimum, np.minimum),
    "where": (lambda a, b: mg.where(a > b, a * 2, b), lambda a, b: np.where(a > b, a * 2, b)),
}
POSITIVE_DOMAIN_OPS = ("log", "log1p", "sqrt")


@pytest.mark.parametrize("name", UNARY_OPS)
@given(shape=SHAPES, seed=SEEDS)
def test_unary_op_matches_reference(name, shape, seed):
    assert_op_matches(*UNARY_OPS[name], *make_inputs(seed, shape, positive=name in POSITIVE_DOMAIN_OPS))


@pytest.mark.parametrize("name", UNARY_OPS)
def test_unary_op_in_float32_matches_float64(name):
    function, reference = UNARY_OPS[name]
    (x,) = make_inputs(0, (101,), positive=name in POSITIVE_DOMAIN_OPS)
    x_float32 = make_leaf(x, np.float32)
    x_float64 = make_leaf(x)
    result = function(x_float32)
    result.sum().backward()
    function(x_float64).sum().backward()
    assert result.dtype == x_float32.grad.dtype == np.float32
    assert_allclose(result.data, reference(x), rtol=1e-5, atol=1e-6)
    assert_allclose(x_float32.grad, x_float64.grad, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", BINARY_OPS)
@given(shapes=hnp.mutually_broadcastable_shapes(num_shapes=2, max_dims=4, max_side=3), seed=SEEDS)
def test_binary_op_broadcasts_like_numpy(name, shapes, seed):
    shorter_shape, longer_shape = sorted(shapes.input_shapes, key=len)
    assume(longer_shape != (*shorter_shape, 1) or len(shorter_shape) != 1)  # (n, 1) with (n,) raises
    assert_op_matches(*BINARY_OPS[name], *make_inputs(seed, *shapes.input_shapes, positive=name == "pow"))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "matmul"])
def test_operator_accepts_array_or_scalar_on_either_side(name):
    op = getattr(operator, name)
    x, array = make_inputs(0, (3, 3), (3, 3), positive=True)
    operands = [array] if name == "matmul" else [array, 1.5, 3, np.float64(1.5)]
    for operand in operands:
        for function in (lambda x, operand=operand: op(x, operand), lambda x, operand=operand: op(operand, x)):
            assert_op_matches(function, function, x)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: mg.where(x > 0, x.log(), 0), [0, 4], [0, 0.25]),
        (lambda x: mg.where(x > 0, x.sqrt(), 0), [-1, 4], [0, 0.25]),
        (lambda x: mg.where(x != 0, 1 / x, 0), [0, 2], [0, -0.25]),
        (lambda x: mg.where(x < 1, x.exp(), 0), [1000, 0], [0, 1]),
        (lambda x: mg.maximum(x.log(), 0), [0, 4], [0, 0.25]),
        (lambda x: x.log()[1], [0, 4], [0, 0.25]),
        (lambda x: x.log().max(), [0, 4], [0, 0.25]),
    ],
)
def test_unselected_branch_has_zero_gradient(f, x, expected):
    assert_array_equal(compute_gradient(f, x), expected)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: x**0, 0, 0),
        (lambda x: x**1, 0, 1),
        (lambda x: x**2, 0, 0),
        (lambda x: x**1.5, 0, 0),
        (lambda x: 0**x, 2, 0),
        (lambda x: x.relu().sqrt(), -1, 0),
        (abs, 0, 0),
        (mg.Tensor.sqrt, 0, np.inf),
        (mg.Tensor.sigmoid, [-1e4, 1e4, -np.inf, np.inf], 0),
        (mg.Tensor.tanh, [-1e4, 1e4, -np.inf, np.inf], 0),
        (nn.SiLU(), [-np.inf, -1e30, 1e30, np.inf], [0, 0, 1, 1]),
        (nn.GELU(), [-np.inf, -1e30, 1e30, np.inf], [0, 0, 1, 1]),
        (nn.GELU("tanh"), [-np.inf, -1e30, 1e30, np.inf], [0, 0, 1, 1]),
        (mg.Tensor.logsumexp, [-np.inf, 0], [0, 1]),
        (mg.Tensor.logsumexp, [np.inf, 0], [1, 0]),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gradient_at_singularity_equals_limit(f, x, expected, dtype):
    assert_array_equal(compute_gradient(f, np.array(x, dtype)), expected)


@pytest.mark.parametrize("f", [mg.Tensor.relu, mg.Tensor.tanh, mg.Tensor.exp, nn.GELU(), lambda x: x.clip(0, 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementwise_op_propagates_nan(f, dtype):
    assert np.isnan(f(mg.tensor([np.nan] * 40, dtype=dtype)).data).all()
