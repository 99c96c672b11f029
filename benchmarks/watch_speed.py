"""Measure the overhead of `explain.watch`: time each training loop with a new watch, and with none."""

import itertools
from contextlib import nullcontext

import numpy as np
from timing import Runner, format_number, measure_interleaved, print_table

import minigrad as mg
from minigrad import explain, nn, optim

BATCH_COUNT = 50
# Each case is (layer sizes, batch size, step count).
CASES = [
    ([2, 16, 2], 16, 1000),
    ([2, 16, 2], 16, 10_000),
    ([64, 64, 10], 32, 1000),
    ([64, 64, 10], 32, 10_000),
    ([784, 256, 10], 128, 1000),
]


def build_runner(sizes: list[int], batch_size: int, step_count: int, is_compiled: bool, is_watched: bool) -> Runner:
    """Return a runner for which one repeat is a training loop of `step_count` steps."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(BATCH_COUNT, batch_size, sizes[0])).astype(np.float32)
    y = rng.integers(sizes[-1], size=(BATCH_COUNT, batch_size))
    model = nn.MLP(sizes, seed=0)
    optimizer = optim.Adam(model.parameters(), lr=1e-4)

    def run_eager_step(x: np.ndarray, labels: np.ndarray) -> mg.Tensor:
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    train_step = mg.compile(run_eager_step) if is_compiled else run_eager_step

    def run_loops(repeat_count: int) -> None:
        for _ in range(repeat_count):
            with explain.watch(model, optimizer) if is_watched else nullcontext():
                for i in range(step_count):
                    train_step(X[i % BATCH_COUNT], y[i % BATCH_COUNT])

    return run_loops


def main() -> None:
    """Print the overhead in eager and in compiled loops."""
    rows = []
    for sizes, batch_size, step_count in CASES:
        runners = {
            (is_compiled, is_watched): build_runner(sizes, batch_size, step_count, is_compiled, is_watched)
            for is_compiled, is_watched in itertools.product((False, True), repeat=2)
        }
        times = measure_interleaved(runners, round_count=11, sample_seconds=0.1)
        eager_time = times[False, False]
        model_name = f"{'-'.join(map(str, sizes))}, batch {batch_size}"
        row = [model_name, f"{step_count:,}", format_number(1e6 * eager_time / step_count)]
        for is_compiled in (False, True):
            overhead = times[is_compiled, True] - times[is_compiled, False]
            row.append(f"{overhead / eager_time:.1%}")
        rows.append(row)
    header = ["Model", "Steps", "Eager step, µs", "Overhead, eager loop", "Overhead, compiled loop"]
    print_table("Overhead of watch, as a fraction of the eager step time", header, rows)


if __name__ == "__main__":
    main()
