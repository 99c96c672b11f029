"""Under `mg.reference_mode()`, every optimizer runs its methods as ordinary Python and matches the default mode."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import optim
from tests.helpers import HeavyBall, assert_same_state, make_leaf

CONFIGURATIONS = [
    *((optimizer_class, {}) for optimizer_class in optim.rules().values()),
    (optim.SAM.around(optim.SGD), {}),
    (optim.Averaged.around(optim.Adam), {}),
    (HeavyBall, {}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
    (optim.Momentum, {"average": True}),
    (optim.RMSprop, {"momentum": 0.9, "centered": True, "eps_in_sqrt": True}),
    (optim.ScheduleFreeAdamW, {"warmup_steps": 3}),
    (optim.FTRL, {"l1": 0.1, "lr_power": -0.3}),
]


def train_quadratic(optimizer_class, mode, dtype=np.float64, **hyperparameters):
    """Return the weights and the optimizer after eight steps, taken inside the context manager `mode`."""
    rng = np.random.default_rng(0)
    w = make_leaf(rng.normal(size=(3, 3)), dtype)
    target = rng.normal(size=(3, 3)).astype(dtype)
    optimizer = optimizer_class([w], lr=lambda t: 0.1 / t**0.5, **hyperparameters)

    def closure():
        w.grad = w.data - target
        return float((w.grad**2).sum() / 2)

    with mode:
        for _ in range(8):
            optimizer.step(closure)
    return w.data, optimizer


@pytest.mark.parametrize(("optimizer_class", "hyperparameters"), CONFIGURATIONS)
def test_reference_mode_matches_default_mode(optimizer_class, hyperparameters):
    expected, expected_optimizer = train_quadratic(optimizer_class, contextlib.nullcontext(), **hyperparameters)
    actual, actual_optimizer = train_quadratic(optimizer_class, mg.reference_mode(), **hyperparameters)
    assert_allclose(actual, expected, rtol=0, atol=1e-12)
    assert_same_state(actual_optimizer, expected_optimizer, atol=1e-12)


def test_reference_mode_matches_default_mode_in_float32():
    expected, _ = train_quadratic(optim.Adam, contextlib.nullcontext(), np.float32)
    actual, _ = train_quadratic(optim.Adam, mg.reference_mode(), np.float32)
    assert actual.dtype == np.float32
    assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_reference_mode_calls_rule_methods_in_python():
    calls = []

    class LoggingRule(optim.Rule):
        lr: float = 0.5
        warmup_steps: int = 0

        slots = (optim.Slot("m"),)

        def constants(self, t):
            calls.append(("constants", t))
            return (min(1, t / self.warmup_steps),)  # division by zero gives inf, as in the kernel

        def update(self, w, g, m, lr_scale):
            calls.append(("update", w, type(self.lr * lr_scale)))
            return w - self.lr * lr_scale * g, m + g

    w = make_leaf([1, 2], np.float32)
    w.grad = np.ones(2, np.float32)
    optimizer = LoggingRule([w])
    with mg.reference_mode():
        optimizer.step()
    assert calls == [("constants", 1), ("update", 1, np.float32), ("update", 2, np.float32)]
    assert w.data.tolist() == [0.5, 1.5]
    assert optimizer.state[w]["m"].tolist() == [1, 1]


def test_reference_mode_calls_shaped_rule_update_in_python():
    update_counts = []

    class LoggingRule(optim.ShapedRule):
        def update(self, w, g, state, t):
            update_counts.append(t)
            return w - g

    w = make_leaf([3.0])
    w.grad = np.ones(1)
    optimizer = LoggingRule([w])
    with mg.reference_mode():
        optimizer.step()
        optimizer.step()
    assert update_counts == [1, 2]
    assert w.item() == 1


def test_reference_mode_calls_py_func_of_user_kernel():
    update_counts = []

    @njit
    def descend_with_log(w, g, lr, t):
        update_counts.append(t)
        w -= lr * g

    w = make_leaf([3.0])
    w.grad = np.ones(1)
    with mg.reference_mode():
        optim.from_kernel(descend_with_log, lr=2.0)([w]).step()
    assert update_counts == [1]
    assert w.item() == 1


def test_reference_adam_step_enters_three_optim_files():
    w = make_leaf([1.0, 2.0])
    w.grad = np.ones(2)
    optimizer = optim.Adam([w])
    entered_paths = set()
    previous_profiler = sys.getprofile()
    with mg.reference_mode():
        sys.setprofile(lambda frame, *_: entered_paths.add(Path(frame.f_code.co_filename)))
        try:
            optimizer.step()
            optimizer.zero_grad()
        finally:
            sys.setprofile(previous_profiler)
    package_directory = Path(optim.__file__).parent
    file_names = {path.name for path in entered_paths if path.is_relative_to(package_directory)}
    assert file_names == {"optimizer.py", "rule.py", "adam.py"}
