"""Measure startup time, memory use, and how the time per step scales. Run it on an idle Linux machine."""

import copy
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

from first_step import EXAMPLES
from frameworks import build_minigrad_loop
from timing import Runner, format_number, measure_interleaved, print_table
from workloads import LR, WORKLOADS, Workload

import minigrad as mg
from minigrad import nn, optim

type Measurement = tuple[str, float]


def start_fit_process(framework: str, workload_name: str, epochs: int, **environment: str) -> subprocess.Popen:
    """Start one_fit.py in a new process, with `environment` added to its environment variables."""
    command = [sys.executable, Path(__file__).with_name("one_fit.py"), framework, workload_name, str(epochs)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)


def wait_for_peak_memory(process: subprocess.Popen) -> float:
    """Wait for `process`, and return its peak memory in MB. A failed process prints nothing, so `float` raises."""
    stdout, _ = process.communicate()
    return float(stdout)


def run_fit_process(framework: str, workload_name: str, epochs: int, **environment: str) -> float:
    """Run one_fit.py to completion, and return its peak memory in MB."""
    return wait_for_peak_memory(start_fit_process(framework, workload_name, epochs, **environment))


def make_runner(function: Callable[..., object], *args: object) -> Runner:
    """Return a runner that calls `function(*args)` once per repeat."""
    return lambda repeat_count: [function(*args) for _ in range(repeat_count)]


def build_fit_runner(workload: Workload) -> Runner:
    """Return a runner for which one repeat is one epoch of a compiled `fit`."""
    train, _ = build_minigrad_loop(workload, *workload.generate_data(), compile=True)
    return train


def measure_startup() -> Iterator[Measurement]:
    """Time a process that imports a library and trains for one epoch, with a warm and a cold kernel cache."""

    def run_with_cold_cache() -> None:
        with tempfile.TemporaryDirectory() as cache_directory:
            run_fit_process("compiled", "tiny", 1, NUMBA_CACHE_DIR=cache_directory)

    runners = {
        "warm": make_runner(run_fit_process, "compiled", "tiny", 1),
        "PyTorch": make_runner(run_fit_process, "PyTorch", "tiny", 1),
        "cold": make_runner(run_with_cold_cache),
    }
    times = measure_interleaved(runners, round_count=5, sample_seconds=0.1)
    yield "PyTorch's process time in seconds, one epoch of tiny", times["PyTorch"]
    yield "Process time, minigrad / PyTorch, warm cache", times["warm"] / times["PyTorch"]
    yield "Process time, minigrad / PyTorch, cold cache", times["cold"] / times["PyTorch"]


def measure_first_calls() -> Iterator[Measurement]:
    """Time the first call of each example's step in a new process, with batch sizes that the warm-up did not use."""

    def measure_first_call(library: str, example: str, batch_size: int) -> float:
        command = [sys.executable, Path(__file__).with_name("first_step.py"), library, example, str(batch_size)]
        return float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    minigrad_times = []
    time_ratios = []
    batch_sizes = (11, 13, 14)
    for example in EXAMPLES:
        measure_first_call("minigrad", example, 16)  # warm the kernel cache
        minigrad_time = statistics.median(measure_first_call("minigrad", example, size) for size in batch_sizes)
        jax_time = statistics.median(measure_first_call("JAX", example, size) for size in batch_sizes)
        minigrad_times.append(minigrad_time)
        time_ratios.append(minigrad_time / jax_time)
    yield "First call of a compiled step in seconds, maximum of five examples", max(minigrad_times)
    yield "First call, minigrad / JAX, maximum of five examples", max(time_ratios)


def measure_memory() -> Iterator[Measurement]:
    """Compare the peak memory of each workload with PyTorch's."""
    for name in WORKLOADS:
        minigrad_memory = run_fit_process("compiled", name, 1)
        pytorch_memory = run_fit_process("PyTorch", name, 1)
        yield f"Peak memory, minigrad / PyTorch, {name}", minigrad_memory / pytorch_memory


def measure_activations() -> Iterator[Measurement]:
    """Compare the training time with tanh and GELU to that with ReLU."""
    runners = {
        name: build_fit_runner(dataclasses.replace(WORKLOADS["digits"], activation=name))
        for name in ("relu", "tanh", "gelu")
    }
    times = measure_interleaved(runners, round_count=31, sample_seconds=0.1)
    for name in ("tanh", "gelu"):
        yield f"Time with {name} / time with relu, digits", times[name] / times["relu"]


def measure_normalization() -> Iterator[Measurement]:
    """Compare the training time with and without normalization layers."""
    runners = {
        norm: build_fit_runner(dataclasses.replace(WORKLOADS["digits"], norm=norm)) for norm in (None, "layer", "batch")
    }
    times = measure_interleaved(runners, round_count=31, sample_seconds=0.1)
    for norm in ("layer", "batch"):
        yield f"Time with {norm.title()}Norm / time without, digits", times[norm] / times[None]


def measure_row_scaling() -> Iterator[Measurement]:
    """Measure how time and allocated memory grow with the number of training rows."""
    small_workload = WORKLOADS["digits"]
    large_workload = dataclasses.replace(small_workload, steps_per_epoch=10 * small_workload.steps_per_epoch)
    runners = {"small": build_fit_runner(small_workload), "large": build_fit_runner(large_workload)}
    times = measure_interleaved(runners, round_count=31, sample_seconds=0.1)
    peak_bytes = {}
    for name, train in runners.items():
        tracemalloc.start()
        train(1)
        _, peak_bytes[name] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    yield "Time ratio with ten times the rows, digits", times["large"] / times["small"]
    added_row_count = (large_workload.steps_per_epoch - small_workload.steps_per_epoch) * small_workload.batch_size
    yield "Bytes that fit allocates per added row", (peak_bytes["large"] - peak_bytes["small"]) / added_row_count


def measure_long_run_slowdown(workload_name: str, step_count: int) -> Iterator[Measurement]:
    """Compare the training time after `step_count` steps with that at initialization."""
    workload = WORKLOADS[workload_name]
    X, y = workload.generate_data()

    def train_model(model: nn.Module, optimizer: optim.Optimizer, epochs: int) -> None:
        options = {"epochs": epochs, "batch_size": workload.batch_size, "progress": False}
        mg.fit(model, X, y, loss=nn.cross_entropy, optimizer=optimizer, **options)

    def train_copy(state: tuple[nn.Module, optim.Optimizer]) -> None:
        train_model(*copy.deepcopy(state), epochs=10)

    model = nn.MLP(workload.sizes, seed=0)
    optimizer = optim.Adam(model.parameters(), lr=LR)
    initial_state = copy.deepcopy((model, optimizer))
    train_model(model, optimizer, epochs=step_count // workload.steps_per_epoch)
    runners = {"initial": make_runner(train_copy, initial_state), "final": make_runner(train_copy, (model, optimizer))}
    times = measure_interleaved(runners, round_count=31, sample_seconds=0.1)
    yield f"Time after {step_count:,} steps / initial time, {workload_name}", times["final"] / times["initial"]


def measure_concurrent_processes() -> Iterator[Measurement]:
    """Compare two training processes that run concurrently with the same two run sequentially."""

    def run_sequentially() -> None:
        for _ in range(2):
            run_fit_process("compiled", "mnist", 40)

    def run_concurrently() -> None:
        processes = [start_fit_process("compiled", "mnist", 40) for _ in range(2)]
        for process in processes:
            wait_for_peak_memory(process)

    runners = {"sequential": make_runner(run_sequentially), "concurrent": make_runner(run_concurrently)}
    times = measure_interleaved(runners, round_count=3, sample_seconds=0.1)
    yield "Time of two mnist processes, concurrent / sequential", times["concurrent"] / times["sequential"]


if __name__ == "__main__":
    slowdowns = [*measure_long_run_slowdown("online", 2_000_000), *measure_long_run_slowdown("digits", 500_000)]
    measurements = [
        *measure_startup(),
        *measure_first_calls(),
        *measure_memory(),
        *measure_activations(),
        *measure_normalization(),
        *measure_row_scaling(),
        *slowdowns,
        *measure_concurrent_processes(),
    ]
    rows = [(name, format_number(value)) for name, value in measurements]
    print_table("Startup, memory and scaling", ["Measurement", "Value"], rows)
