"""`grad`, `value_and_grad`, `jacobian`, `hessian` and `hvp`. The tests of each op also check its second derivative."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import minigrad as mg
from minigrad import nn
from tests.helpers import make_leaf


def compute_rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_grad_computes_derivatives_of_any_order(compile):
    def compute_derivatives(x):
        derivatives = [x.sin() + x**5 + (2 * x).exp()]
        for _ in range(7):
            derivatives.append(mg.grad(derivatives[-1], x))
        return derivatives

    function = mg.compile(compute_derivatives) if compile else compute_derivatives
    for order, derivative in enumerate(function(make_leaf(0.3))):
        power_term = math.perm(5, order) * 0.3 ** (5 - order)
        expected = math.sin(0.3 + order * math.pi / 2) + power_term + 2**order * math.exp(0.6)
        assert derivative.item() == pytest.approx(expected, rel=1e-12)


def test_grad_returns_tensor_or_tuple_without_setting_grad_attribute():
    a = make_leaf(2.0)
    b = make_leaf(3.0)
    unused_leaf = make_leaf([1.0, 1.0], np.float32)
    intermediate = a * b
    intermediate.retain_grad()
    a_grad, intermediate_grad, unused_grad = mg.grad(intermediate * a, [a, intermediate, unused_leaf])
    assert (a_grad.item(), intermediate_grad.item(), mg.grad(a_grad, b).item()) == (12, 2, 4)
    assert_array_equal(unused_grad.data, np.float32([0, 0]), strict=True)
    assert a.grad is b.grad is intermediate.grad is None


def test_constant_gradient_is_differentiable():
    x = make_leaf(2.0)
    derivative = mg.grad(3 * x, x)
    derivative.backward()
    assert (derivative.item(), mg.grad(derivative, x).item(), x.grad) == (3, 0, None)


def test_grad_is_differentiable_in_output_gradient():
    x = make_leaf([1.0, 2.0])
    v = make_leaf([1.0, 10.0])
    product = mg.grad(x * x, x, v)
    assert_array_equal([product.data, mg.grad(product.sum(), v).data], [[2, 40], [2, 4]])


def test_grad_and_hvp_reject_invalid_arguments():
    x = make_leaf([1.0, 2.0])
    with pytest.raises(ValueError, match="input 1 does not require grad"):
        mg.grad(x.sum(), [x, mg.tensor(1.0)])
    with pytest.raises(ValueError, match="requires a scalar"):
        mg.grad(x * x, x)
    with pytest.raises(RuntimeError, match="enable_grad"), mg.no_grad():
        mg.grad(x.sum(), x)
    with pytest.raises(ValueError, match="v must have the shape"):
        mg.hvp(compute_rosenbrock, np.ones(3), np.ones(2))


def test_grad_nests_in_value_and_grad():
    assert mg.value_and_grad(lambda z: z * mg.grad((z**3).sum(), z))(2.0) == (24, 36)


def test_value_and_grad_matches_scipy_and_works_in_minimize():
    f = mg.value_and_grad(compute_rosenbrock)
    x0 = np.array([-1.2, 1.0, 0.3])
    value, grad = f(x0)
    assert type(value) is float
    assert value == pytest.approx(optimize.rosen(x0))
    assert_allclose(grad, optimize.rosen_der(x0))
    assert_allclose(optimize.minimize(f, x0, jac=True).x, 1, atol=1e-5)


def test_value_and_grad_does_not_set_grad_attribute():
    w = make_leaf(2.0)
    with mg.no_grad():
        assert mg.value_and_grad(lambda x: w * x)(3.0) == (6, 2)
    assert w.grad is None


def test_value_and_grad_requires_scalar_tensor():
    with pytest.raises(ValueError, match="scalar"):
        mg.value_and_grad(lambda x: x)(np.ones(2))
    with pytest.raises(TypeError, match="Tensor"):
        mg.value_and_grad(lambda x: x.item())(1.0)


@pytest.mark.parametrize(
    "inner_derivative",
    [
        lambda z: mg.value_and_grad(lambda z: (z**3).sum())(z)[1],
        lambda z: mg.value_and_grad(lambda w: (w * z**2).sum())(3.0)[1],
        lambda z: mg.jacobian(lambda z: z**3, z),
        lambda z: mg.hessian(lambda z: z**4, z),
        lambda z: mg.hvp(lambda z: z**4, z, 1.0),
    ],
)
def test_nested_array_derivative_raises(inner_derivative):
    with pytest.raises(TypeError, match=r"mg\.grad"):
        mg.value_and_grad(lambda z: z * inner_derivative(z))(2.0)


def test_jacobian_hessian_and_hvp_match_scipy():
    x = np.array([-1.2, 1.0, 0.3])
    v = np.array([1.0, -2, 0.5])
    matrix = np.arange(6.0).reshape(2, 3)
    assert_allclose(mg.jacobian(lambda x: matrix @ x.exp(), x), matrix * np.exp(x), strict=True)
    with mg.no_grad():
        assert_allclose(mg.hessian(compute_rosenbrock, x), optimize.rosen_hess(x), strict=True)
    assert_allclose(mg.hvp(compute_rosenbrock, x, v), optimize.rosen_hess_prod(x, v), strict=True)
    assert mg.jacobian(lambda m: m.T, matrix).shape == (3, 2, 2, 3)
    assert_array_equal(mg.hessian(lambda x: x.sum(), x), np.zeros((3, 3)))


@pytest.mark.parametrize(
    ("f", "x", "expected_diagonal"),
    [
        (lambda x: nn.mse_loss(x, [1, 2]), [1, 2], [1, 1]),
        (lambda x: nn.huber_loss(x, [1, 2]), [1, 2], [0.5, 0.5]),
        (lambda x: (x * x).sum(), [0, 0], [2, 2]),
        (lambda x: (x**2).sum() + (x**1).sum() + (x**3).sum(), [0, 0], [2, 2]),
        (lambda x: (x.sin() ** 2).sum(), [0, 0], [2, 2]),
        (lambda x: mg.where(x > 0, x.log(), 0).sum(), [0, 2], [0, -0.25]),
        (lambda x: mg.where(x > 0, x.sqrt(), x * x).sum(), [-1, 1], [2, -0.25]),
        (lambda x: x.var(), [3, 3], [0.5, 0.5]),
    ],
)
def test_hessian_is_correct_where_gradient_is_zero(f, x, expected_diagonal):
    assert_allclose(np.diag(mg.hessian(f, x)), expected_diagonal)


def test_hessian_is_zero_for_masked_class():
    hessian = mg.hessian(lambda logits: nn.cross_entropy(logits[None], [0]), [0, 0, -np.inf])
    assert_array_equal(hessian, [[0.25, -0.25, 0], [-0.25, 0.25, 0], [0, 0, 0]])
