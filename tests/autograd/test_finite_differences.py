"""`gradcheck` accepts correct derivatives and detects incorrect ones."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn


class Cube(mg.Op):
    """x³, with `relative_error` injected into the derivative."""

    def __init__(self, relative_error=0.0):
        self.relative_error = relative_error

    def forward(self, x):
        return x**3

    def backward(self, grad, x):
        return (grad * 3 * x**2 * (1 + self.relative_error),)


def test_gradcheck_accepts_correct_custom_op():
    assert mg.gradcheck(lambda x: mg.apply(Cube(), x), np.arange(6.0).reshape(2, 3))


@pytest.mark.parametrize("relative_error", [1e-4, np.nan])
def test_gradcheck_detects_small_derivative_error(relative_error):
    relative_errors = np.zeros((2, 3))
    relative_errors[1, 2] = relative_error
    with pytest.raises(AssertionError, match=r"argument 1 is worst at index \(1, 2\)"):
        mg.gradcheck(lambda a, x: a + mg.apply(Cube(relative_errors), x), 1.0, np.ones((2, 3)))


def test_gradcheck_detects_errors_that_cancel_in_sum():
    class Reverse(mg.Op):
        def forward(self, x):
            return x[::-1]

        def backward(self, grad, x):
            return (grad,)

    with pytest.raises(AssertionError):
        mg.gradcheck(lambda x: mg.apply(Reverse(), x), np.ones(4))


def test_gradcheck_detects_detached_input():
    with pytest.raises(AssertionError, match="backward gives 0"):
        mg.gradcheck(lambda x: x.detach() * 2, np.ones(2))


def test_gradcheck_detects_incorrect_second_derivative():
    def linearize_square(x):
        return x.detach() * (2 * x - x.detach())

    assert mg.gradcheck(linearize_square, np.ones(2))
    with pytest.raises(AssertionError, match="order 2 with respect to argument 0"):
        mg.gradcheck(linearize_square, np.ones(2), order=2)


def test_gradcheck_rejects_float32():
    with pytest.raises(ValueError, match="float64"):
        mg.gradcheck(nn.Linear(2, 2), np.ones((1, 2)))
