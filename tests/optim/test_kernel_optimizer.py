"""Tests specific to `from_kernel`. algorithms/test_common_behavior.py also covers a class that it creates."""

import numpy as np
import pytest
from numba import njit

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import HeavyBall, assert_same_state, fit_model, heavy_ball, make_leaf, make_small_mlp


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [heavy_ball, heavy_ball.py_func, njit("void(f8[:], f8[:], f8[:], f4, f4, i4)")(heavy_ball.py_func)],
    ids=["njit", "undecorated", "explicit signature"],
)
def test_from_kernel_trains_like_builtin_sgd(kernel, compile):
    expected_model = make_small_mlp()
    actual_model = make_small_mlp()
    fit_model(expected_model, optimizer=optim.SGD(expected_model.parameters(), lr=0.1, momentum=0.9))
    optimizer_class = optim.from_kernel(kernel, state=("m",), lr=0.01, beta=0.9)
    assert (
        fit_model(actual_model, optimizer=optimizer_class(actual_model.parameters(), 0.1), compile=compile).compiled
        == compile
    )
    assert_same_state(actual_model, expected_model, 1e-14)


def test_from_kernel_names_class_after_kernel():
    assert repr(HeavyBall([make_leaf(0)])) == "HeavyBall(lr=0.01, beta=0.9, maximize=False)"


def test_from_kernel_preserves_argument_order_and_types(compile):
    @njit
    def record_arguments(w, g, recorded_values, index, pair, flag, t):
        recorded_values[index] = pair[1] * t if flag else -1

    model = nn.Linear(4, 3, bias=False)
    optimizer = optim.from_kernel(record_arguments, state="recorded_values", index=0, pair=(1, 2), flag=False)(
        model.parameters(), 5, flag=True
    )
    fit_model(model, optimizer=optimizer, compile=compile)
    np.testing.assert_array_equal(optimizer.state[model.weight]["recorded_values"].ravel(), 24 * np.eye(12)[5])


def test_from_kernel_allows_allocation_and_gradient_writes(compile):
    @njit
    def double_gradient(w, g, lr, t):
        g *= 2
        w -= lr * g.copy()

    class Sum(nn.Module):
        def __init__(self):
            self.a = nn.Parameter(0.0)
            self.b = nn.Parameter(0.0)

        def forward(self, x):
            return self.a + self.b

    model = Sum()
    optimizer = optim.from_kernel(double_gradient, lr=1)(model.parameters())
    fit_model(model, optimizer=optimizer, loss=lambda prediction, _: prediction, compile=compile)
    assert model.a.data == model.b.data == -24


def test_fit_propagates_kernel_exception_and_rolls_back(compile):
    model = make_small_mlp()

    @njit
    def divide_by_zero_at_step_three(w, g, t):
        w[0] -= 1 / (t - 3)

    with pytest.raises(ZeroDivisionError):
        fit_model(model, optimizer=optim.from_kernel(divide_by_zero_at_step_three)(model.parameters()), compile=compile)
    assert_same_state(model, make_small_mlp())


def test_step_rejects_kernel_with_return_value(compile):
    model = make_small_mlp()
    optimizer_class = optim.from_kernel(njit(lambda w, g, t: w - g))
    with pytest.raises((TypeError, mg.CompileError), match="returns a value"):
        fit_model(model, optimizer=optimizer_class(model.parameters()), compile=compile)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lr": 0.1, "beta": 0.9}, r"takes \(w, g, m, lr, beta, t\), but would be called with \(w, g, lr, beta, t\)"),
        ({"state": ["m"], "beta": 0.9, "lr": 0.1}, r"called with \(w, g, m, beta, lr, t\)"),
        ({"state": ["t"], "lr": 0.1, "beta": 0.9}, "names must be unique"),
    ],
)
def test_from_kernel_rejects_mismatched_signature(arguments, message):
    with pytest.raises(ValueError, match=message):
        optim.from_kernel(heavy_ball, **arguments)
