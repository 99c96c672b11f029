"""Time the five examples' training steps: compiled calls and scans against JAX, and eager calls against PyTorch."""

import argparse
import functools
import os
import runpy
import statistics
import sys
from pathlib import Path

import jax
import jax_steps
import numpy as np
import pytorch_steps
import torch
from timing import format_number, measure_interleaved, print_table, select_fastest_variants

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests" / "data"))
import example_inputs  # noqa: E402

STEP_COUNT = 200
LR = 1e-3
BASELINE_BY_MODE = {"call": "JAX call", "scan": "JAX scan", "eager": "PyTorch"}


def measure_example(example: str, round_count: int) -> dict[str, float]:
    """Return the seconds per step of each mode and baseline.

    Each baseline gets the batches in its own array type, and reports its fastest variant.
    """
    namespace = runpy.run_path(str(ROOT / "examples" / f"{example}.py"))
    train_step = namespace["train_step"]
    model = namespace["model"]
    namespace["optimizer"].lr = LR
    stacked_batches = example_inputs.make_batches(example, STEP_COUNT, np.float32)
    batches = list(zip(*stacked_batches, strict=True))
    initial_weights = model.state_dict()
    jax_initial_weights = jax_steps.convert_weights(model)
    expected_loss = train_step.scan(*stacked_batches).data[-50:].mean()

    def check_losses(losses) -> None:
        # The tolerance is loose because the autoencoders sample different noise, and rounding errors accumulate.
        message = f"mean loss of the last 50 steps of {example} differs from minigrad's"
        np.testing.assert_allclose(np.mean(losses[-50:]), expected_loss, rtol=0.02, err_msg=message)

    def run_compiled(repeat_count: int) -> None:
        for batch in batches * repeat_count:
            train_step(*batch)

    def run_scan(repeat_count: int) -> None:
        for _ in range(repeat_count):
            train_step.scan(*stacked_batches)

    def run_eager(repeat_count: int) -> None:
        for batch in batches * repeat_count:
            train_step.__wrapped__(*batch).item()

    runners = {("call", 0): run_compiled, ("scan", 0): run_scan, ("eager", 0): run_eager}

    jax_stacked_batches, jax_batches = jax.device_put((stacked_batches, batches))
    carries = {}  # by `flatten`; the step and the scan share one carry, since each call donates it

    def run_jax(function, inputs, flatten: bool, repeat_count: int) -> None:
        carry = carries[flatten]
        for batch in inputs * repeat_count:
            carry, _ = function(carry, batch)
        carries[flatten] = jax.block_until_ready(carry)

    for flatten in (False, True):
        carry, jax_step, jax_scan = jax_steps.build_train_step(example, jax_initial_weights, LR, flatten)
        carries[flatten], jax_losses = jax_scan(carry, jax_stacked_batches)
        check_losses(jax_losses)
        runners["JAX call", flatten] = functools.partial(run_jax, jax_step, jax_batches, flatten)
        runners["JAX scan", flatten] = functools.partial(run_jax, jax_scan, [jax_stacked_batches], flatten)

    torch_step = pytorch_steps.build_train_step(example, initial_weights, LR)
    torch_batches = [[torch.tensor(array) for array in batch] for batch in batches]

    def run_pytorch(thread_count: int, repeat_count: int) -> list[float]:
        torch.set_num_threads(thread_count)
        return [torch_step(*batch) for batch in torch_batches * repeat_count]

    check_losses(run_pytorch(thread_count=1, repeat_count=1))
    for thread_count in {1, os.cpu_count() or 1}:
        runners["PyTorch", thread_count] = functools.partial(run_pytorch, thread_count)

    times = select_fastest_variants(measure_interleaved(runners, round_count, sample_seconds=0.15))
    return {name: seconds / STEP_COUNT for name, seconds in times.items()}


def main() -> None:
    """Print each example's times and speedups, and the geometric mean of the speedups."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", nargs="+", choices=example_inputs.EXAMPLES, default=example_inputs.EXAMPLES)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    time_columns = [*BASELINE_BY_MODE, *BASELINE_BY_MODE.values()]
    rows = []
    all_speedups = []
    for example in args.examples:
        times = measure_example(example, args.rounds)
        speedups = [times[baseline] / times[mode] for mode, baseline in BASELINE_BY_MODE.items()]
        all_speedups.append(speedups)
        microseconds = [1e6 * times[name] for name in time_columns]
        rows.append([example, *map(format_number, microseconds + speedups)])
    mean_speedups = [statistics.geometric_mean(column) for column in zip(*all_speedups, strict=True)]
    rows.append(["Geometric mean", *[""] * len(time_columns), *map(format_number, mean_speedups)])
    speedup_columns = [f"{mode} against {baseline}" for mode, baseline in BASELINE_BY_MODE.items()]
    print_table("Microseconds per step, and speedup", ["Step", *time_columns, *speedup_columns], rows)


if __name__ == "__main__":
    main()
