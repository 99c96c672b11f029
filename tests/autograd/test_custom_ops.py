"""User-defined ops: subclasses of `mg.Op` and `mg.Unary`."""

import types

import numpy as np
import pytest
from numba import njit

import minigrad as mg
from minigrad import optim
from tests.helpers import fit_model, make_leaf, make_small_mlp

GAIN = 2.0
CONFIG = types.ModuleType("config")
CONFIG.gain = 2.0


class Cube(mg.Op):
    def forward(self, x):
        return x**3

    def backward(self, grad, x):
        return (3 * grad * x**2,)


class UnaryCube(mg.Unary):
    value = staticmethod(lambda x: x**3)
    slope = staticmethod(lambda x, y: 3 * x * x)


def test_op_instance_is_reusable():
    op = Cube()
    x = make_leaf(2.0)
    mg.apply(op, mg.apply(op, x)).backward()
    assert x.grad == 9 * 2**8


def test_incorrect_gradient_shape_error_names_op():
    class SumAll(mg.Op):
        def forward(self, x):
            return x.sum()

        def backward(self, grad, x):
            return (grad,)

    with pytest.raises(ValueError, match=r"SumAll.backward.*\(\).*\(3,\)"):
        mg.apply(SumAll(), make_leaf(np.ones(3))).backward()


@pytest.mark.parametrize("op_class", [Cube, UnaryCube])
def test_custom_op_has_first_derivative_and_raises_on_second(op_class):
    x = make_leaf(2.0)
    w = make_leaf(5.0)
    y = mg.apply(op_class(), x) * w * w
    assert mg.grad(y, x).item() == 300
    assert mg.grad(mg.grad(y, w), w).item() == 16  # the derivative with respect to w does not involve the op
    with pytest.raises(RuntimeError, match=f"{op_class.__name__} has no second derivative"):
        mg.grad(mg.grad(y, x), x)


def test_unary_formula_accepts_ufunc_or_jitted_function():
    for formula in (np.exp, njit(lambda x: np.exp(x))):
        op_class = type(
            "Exponential", (mg.Unary,), {"value": staticmethod(formula), "slope": staticmethod(lambda x, y: y)}
        )
        assert mg.gradcheck(lambda x, op_class=op_class: mg.apply(op_class(), x), np.arange(3.0))


@njit
def apply_gain(x):
    return GAIN * x


@pytest.mark.parametrize("formula", [lambda x: GAIN * x, lambda x: apply_gain(x), lambda x: CONFIG.gain * x])
def test_unary_op_raises_after_captured_global_changes(formula, compile, monkeypatch):
    op_class = type("Gain", (mg.Unary,), {"value": staticmethod(formula), "slope": staticmethod(lambda x, y: y / x)})

    def apply_op(x):
        return mg.apply(op_class(), x)

    function = mg.compile(apply_op) if compile else apply_op
    assert function(np.ones(1)).item() == 2
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    monkeypatch.setattr(CONFIG, "gain", 3.0)
    with pytest.raises(RuntimeError, match=r"(GAIN|CONFIG\.gain), which .* has changed"):
        function(np.ones(1))


def test_optimizer_kernel_raises_after_captured_global_changes(compile, monkeypatch):
    def update_weights(w, g, t):
        w -= 0.01 * GAIN * g

    model = make_small_mlp()
    options = {"optimizer": optim.from_kernel(update_weights)(model.parameters()), "compile": compile}
    with pytest.raises(RuntimeError, match="GAIN"):
        fit_model(model, **options, callback=lambda _: monkeypatch.setitem(globals(), "GAIN", 3.0))


def test_unary_forward_override_applies():
    class Doubled(mg.Unary):
        value = staticmethod(lambda x: x)

        def forward(self, x):
            return 2 * super().forward(x)

    assert mg.apply(Doubled(), 3.0).item() == 6


def test_unary_without_slope_raises_in_backward():
    op_class = type("Negate", (mg.Unary,), {"value": staticmethod(lambda x: -x)})
    with pytest.raises(NotImplementedError, match="defines no slope method"):
        mg.apply(op_class(), make_leaf(1.0)).backward()
