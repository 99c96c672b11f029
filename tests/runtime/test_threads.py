"""Multithreading: the thread count may change the run time, but never the results."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import replay
from minigrad.kernels import matmul
from minigrad.runtime import jit, thread_pool, threads
from minigrad.runtime.autotuner import ThreadAutotuner
from minigrad.runtime.launch import Call
from minigrad.runtime.program import Program
from tests.helpers import ELEMENTWISE_RULES, assert_same_state, fit_model, make_blobs, make_leaf, run_python

LARGE_FIT_SCRIPT = """
import hashlib, threading, minigrad as mg
from minigrad import nn, optim

max_thread_count = 1
original_start = threading.Thread.start

def start_and_count(thread):
    global max_thread_count
    original_start(thread)
    max_thread_count = max(max_thread_count, threading.active_count())

threading.Thread.start = start_and_count

def fit_and_hash():
    model = nn.MLP([64, 301, 203, 10], seed=0)
    optimizer = optim.Adam(model.parameters())
    mg.fit(model, *mg.datasets.load_digits(), loss=nn.cross_entropy, optimizer=optimizer, epochs=3, batch_size=100)
    return hashlib.sha256(model[0].weight.data).hexdigest()
"""


def fit_large_model(optimizer_class=optim.Adam, **options):
    """Return a trained model whose kernel calls are large enough to be partitioned."""
    model = nn.MLP([4, 301, 203, 3], "gelu", dropout=0.1, norm="layer", seed=0)
    optimizer = optimizer_class(model.parameters(), lr=1e-3)
    fit_model(model, make_blobs(1000), optimizer=optimizer, batch_size=99, clip_norm=1, **options)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_class", [optim.Adam, optim.NAdam, optim.SGD])
@pytest.mark.parametrize("thread_count", [2, 3, 4])
def test_threaded_replay_is_bit_identical_to_eager(optimizer_class, thread_count, monkeypatch):
    monkeypatch.setattr(replay, "THREAD_COUNT", thread_count)
    assert_same_state(fit_large_model(optimizer_class), fit_large_model(optimizer_class, compile=False))


def test_partitioned_eager_matmul_is_bit_identical(monkeypatch):
    expected = fit_large_model(compile=False)
    monkeypatch.setattr(threads, "THREAD_COUNT", 3)
    monkeypatch.setattr(matmul, "MIN_MULTIPLIES_FOR_THREADING", 1)
    assert_same_state(fit_large_model(compile=False), expected)


@pytest.mark.parametrize("optimizer_class", ELEMENTWISE_RULES.values())
def test_partitioned_optimizer_step_is_bit_identical(optimizer_class, monkeypatch, rng):
    initial_weights, grad = rng.standard_normal((2, 50_001), np.float32)
    expected = make_leaf(initial_weights)
    actual = make_leaf(initial_weights)
    expected.grad = actual.grad = grad
    optimizer_class([expected], lr=0.1).step()
    monkeypatch.setattr(threads, "THREAD_COUNT", 3)
    monkeypatch.setattr(optim.optimizer, "MIN_ELEMENTS_FOR_THREADING", 1)
    optimizer_class([actual], lr=0.1).step()
    np.testing.assert_array_equal(actual.data, expected.data)


def test_user_kernel_is_not_partitioned(monkeypatch):
    def count_elements(w, g, size, t):
        size[:] = w.size

    monkeypatch.setattr(replay, "THREAD_COUNT", 2)
    model = nn.MLP([4, 300, 300, 3])
    optimizer = optim.from_kernel(count_elements, state=["size"])(model.parameters())
    fit_model(model, optimizer=optimizer, batch_size=50, epochs=6)
    assert (optimizer.state[model[2].weight]["size"] == 90_000).all()


@pytest.mark.parametrize("negative_index", [999_999, 1_999_999], ids=["caller partition", "worker partition"])
def test_error_in_any_partition_propagates_to_caller(negative_index):
    @jit.kernel
    def check_non_negative(x):
        for value in x:
            if value < 0:
                raise ValueError("negative")

    x = np.ones(2_000_000)  # large enough that the worker starts before the caller finishes its partition
    x[negative_index] = -1
    program = Program([Call(check_non_negative, (x,), partitioner=threads.partition_elements)], thread_count=2)
    for _ in range(10):
        with pytest.raises(ValueError, match="negative"):
            program.run_with_threads(2, step_count=1)


def test_fit_completes_when_threads_cannot_start(monkeypatch):
    def raise_start_error(thread):
        raise RuntimeError("can't start new thread")

    expected = fit_large_model()
    monkeypatch.setattr(threading.Thread, "start", raise_start_error)
    monkeypatch.setattr(replay, "THREAD_COUNT", 2)
    assert_same_state(fit_large_model(), expected)


def test_concurrent_fits_match_and_leak_no_threads():
    expected = fit_large_model()
    initial_thread_count = threading.active_count()
    with ThreadPoolExecutor(3) as pool:
        for model in pool.map(lambda compile: fit_large_model(compile=compile), [True, False, True]):
            assert_same_state(model, expected)
    assert threading.active_count() == initial_thread_count


def test_worker_is_reused_and_exits_after_idle_timeout(monkeypatch):
    worker_threads = []

    def run_task():
        with thread_pool.run_in_background(lambda: worker_threads.append(threading.current_thread()), [()]):
            pass
        return worker_threads[-1]

    thread_pool.stop_idle_workers()
    monkeypatch.setattr(thread_pool, "IDLE_TIMEOUT_SECONDS", 60)
    assert run_task() is run_task() is not threading.current_thread()
    monkeypatch.setattr(thread_pool, "IDLE_TIMEOUT_SECONDS", 0.001)
    run_task().join(60)
    assert not worker_threads[-1].is_alive()


@pytest.mark.parametrize(
    ("serial_seconds", "parallel_seconds"), [(1e-4, 6e-5), (1e-4, 3e-4), (0.1, 0.055), (1e-5, 1e-5)]
)
def test_autotuner_overhead_is_small(serial_seconds, parallel_seconds):
    """The step times are simulated. After 60 seconds, the times of the two thread counts are swapped."""
    autotuner = ThreadAutotuner(2)
    actual_seconds = 0.0
    optimal_seconds = 0.0
    phases = [
        {1: serial_seconds, 2: parallel_seconds},
        {1: parallel_seconds, 2: min(serial_seconds, 2 * parallel_seconds)},
    ]
    for seconds_per_step in phases:
        phase_end = optimal_seconds + 60
        while optimal_seconds < phase_end:
            thread_count, step_count = autotuner.plan_run(max(1, int(0.05 / serial_seconds)))
            seconds = step_count * seconds_per_step[thread_count]
            autotuner.record_timing(thread_count, step_count, seconds)
            actual_seconds += seconds
            optimal_seconds += step_count * min(seconds_per_step.values())
    assert actual_seconds < 1.06 * optimal_seconds


@pytest.mark.slow
def test_numba_num_threads_sets_thread_count():
    script = LARGE_FIT_SCRIPT + "print(fit_and_hash(), max_thread_count)"
    outputs = [run_python("-c", script, NUMBA_NUM_THREADS=thread_count).stdout.split() for thread_count in (1, 3)]
    hashes, thread_counts = zip(*outputs, strict=True)
    assert thread_counts == ("1", "3")
    assert hashes[0] == hashes[1]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="os.fork is not available on this platform")
def test_forked_child_can_fit_after_parent():
    script = """
import multiprocessing
expected = fit_and_hash()
with multiprocessing.get_context("fork").Pool(2) as pool:
    results = [pool.apply_async(fit_and_hash), pool.apply_async(fit_and_hash)]
    print([result.get(200) == expected for result in results], fit_and_hash() == expected)
"""
    assert run_python("-c", LARGE_FIT_SCRIPT + script, NUMBA_NUM_THREADS=2).stdout == "[True, True] True\n"


def test_threaded_fit_detects_nan_and_preserves_floating_point_mode(monkeypatch):
    monkeypatch.setattr(replay, "THREAD_COUNT", 2)
    model = fit_large_model()
    model[4].weight.data[-1, -1] = np.nan
    with pytest.raises(mg.DivergenceError):
        fit_model(model, make_blobs(1000), batch_size=99)
    assert (np.float32([2**-126]) / 4).view(np.uint32) == 2**21  # a subnormal result, so flush-to-zero is off
