"""`no_grad`: its thread scope, and its effect on in-place operators in a module."""

import threading

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from tests.helpers import make_leaf


def test_no_grad_is_thread_local():
    x = make_leaf(1.0)
    thread_results = []
    with mg.no_grad():
        y = x * 2
        thread = threading.Thread(target=lambda: thread_results.append(x * 2))
        thread.start()
        thread.join()
    assert thread_results[0].requires_grad
    assert (x * 2).requires_grad
    with pytest.raises(RuntimeError, match="no_grad"):
        y.backward()


def test_inplace_operator_in_forward_is_independent_of_grad_mode():
    class Residual(nn.Module):
        def forward(self, x):
            h = skip_connection = x * 2
            h += 1
            accumulator = initial_value
            accumulator += 3 * x
            with mg.no_grad():
                for counter in call_counters:
                    counter += 1
            return h * skip_connection + accumulator

    initial_value = mg.zeros(1)
    call_counters = [mg.zeros(())]

    assert Residual()(np.ones(1)).item() == Residual().predict(np.ones(1)) == 9
    with mg.no_grad():
        assert Residual()(np.ones(1)).item() == 9
    assert (initial_value.item(), call_counters[0].item()) == (0, 3)
