"""User-defined subclasses of `optim.Rule`, and direct subclasses of `Optimizer`."""

import dataclasses
import inspect
import threading
from typing import Annotated

import numpy as np
import pytest

from minigrad import explain, nn, optim
from minigrad.runtime import threads
from minigrad.testing import bench_kernel
from tests.helpers import assert_same_state, fit_model, heavy_ball, make_blobs, make_leaf, make_small_mlp

BELOW_ONE = optim.Range(0, 1, "[)")


class HeavyBallRule(optim.Rule):
    lr: float = 0.01
    beta: Annotated[float, BELOW_ONE] = 0.9

    slots = (optim.Slot("m"),)

    def update(self, w, g, m):
        m = self.beta * m + g
        return w - self.lr * m, m


def apply_reference_update(w, g, m, lr, beta, t):
    m[:] = beta * m + g
    w -= lr * m


class KernelOptimizer(optim.Optimizer):
    kernel = heavy_ball
    slots = (optim.Slot("m"),)
    limits = {"beta": BELOW_ONE}

    def __init__(self, params, lr=0.01, beta=0.9):
        super().__init__(params, lr=lr, beta=beta)


class SGDWithNewDefaults(optim.SGD):
    momentum: float = 0.9


class SGDWithConstructor(optim.SGD):
    description: str

    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=0.9)


@pytest.mark.parametrize("optimizer_class", [HeavyBallRule, KernelOptimizer, SGDWithNewDefaults, SGDWithConstructor])
def test_user_rule_trains_like_builtin_sgd(optimizer_class, compile):
    expected_model = make_small_mlp()
    actual_model = make_small_mlp()
    fit_model(expected_model, optimizer=optim.SGD(expected_model.parameters(), lr=0.1, momentum=0.9))
    assert (
        fit_model(
            actual_model, optimizer=optimizer_class(actual_model.parameters(), 0.1), compile=compile and None
        ).compiled
        == compile
    )
    assert_same_state(actual_model, expected_model, 1e-14)


@pytest.mark.slow
def test_user_rule_passes_kernel_checks(kernel_check):
    kernel_check(HeavyBallRule, apply_reference_update)


def test_generated_kernel_is_optimized_and_has_source():
    assert bench_kernel(HeavyBallRule, sizes=[100]).hints == []
    assert inspect.getsource(HeavyBallRule.kernel).startswith("def heavy_ball_rule(w, grad, m, lr, beta, t):")


def test_rule_is_dataclass_with_validated_hyperparameters():
    optimizer = HeavyBallRule([make_leaf(1.0)], beta=0.5)
    assert [field.name for field in dataclasses.fields(HeavyBallRule)] == ["lr", "beta"]
    assert str(inspect.signature(HeavyBallRule)) == "(params, lr=0.01, beta=0.9, *, maximize=False)"
    optimizer.beta += 0.25
    assert repr(optimizer) == "HeavyBallRule(lr=0.01, beta=0.75, maximize=False)"
    with pytest.raises(ValueError, match=r"beta must be a number in \[0, 1\)"):
        optimizer.beta = 1


def test_step_partitions_large_parameter_across_threads(monkeypatch):
    worker_results = []
    w = make_leaf(np.zeros(50_000))
    monkeypatch.setattr(optim.optimizer, "MIN_ELEMENTS_FOR_THREADING", 1)
    monkeypatch.setattr(threads, "THREAD_COUNT", 3)
    monkeypatch.setattr(threading.Thread, "start", lambda thread: worker_results.append(thread.run()))
    w.grad = np.ones(50_000)
    HeavyBallRule([w], lr=1).step()
    assert (len(worker_results), set(w.data)) == (2, {-1})


def test_trace_step_extracts_user_rule_equations():
    model = make_small_mlp()
    update = explain.trace_step(
        model, *make_blobs(), loss=nn.cross_entropy, optimizer=HeavyBallRule(model.parameters())
    ).update()
    assert [f"{equation.name} = {equation.formula}" for equation in update.equations] == [
        "g = grad",
        "m = beta * m + g",
        "w = w - lr * m",
    ]


def test_overriding_constants_generates_new_kernel():
    class UncorrectedAdam(optim.Adam):
        def constants(self, t):
            return 1 - self.betas[0], 1 - self.betas[1], 1.0, 1.0

    for optimizer_class, expected in [(optim.Adam, -1), (UncorrectedAdam, -0.1 / 0.001**0.5), (optim.Adam, -1)]:
        w = make_leaf(0.0)
        w.grad = np.array(1.0)
        optimizer_class([w], lr=1).step()
        assert w.item() == pytest.approx(expected)


def test_rule_rejects_slots_in_wrong_order():
    with pytest.raises(TypeError, match=r"must take \(self, w, g, m, V\)"):

        class SwappedSlots(optim.Rule):
            slots = (optim.Slot("m"), optim.Slot("V"))

            def update(self, w, g, V, m):
                return w, V, m
