"""Compare the time per training step with other libraries. Run it on an idle machine."""

import argparse
import math

import numpy as np
from frameworks import FRAMEWORKS
from timing import format_number, measure_interleaved, measure_seconds, print_table
from workloads import ALL_WORKLOADS, Workload

# Each pair is (minigrad mode, baseline library).
COMPARISONS = [("compiled", "JAX"), ("compiled", "PyTorch"), ("compiled", "scikit-learn"), ("eager", "PyTorch")]
MIN_ACCURACY = 0.65


def measure_workload(
    workload: Workload, names: list[str], round_count: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Return each framework's seconds per step, and the overhead of its first epoch, which is mostly compilation."""
    X, y = workload.generate_data()
    loops = {(name, build_loop): build_loop(workload, X, y) for name in names for build_loop in FRAMEWORKS[name]}
    runners = {key: train for key, (train, _) in loops.items()}
    first_epoch_times = {key: measure_seconds(train, 1) for key, train in runners.items()}
    epoch_times = measure_interleaved(runners, round_count, sample_seconds=0.25)

    max_loss = math.log(workload.sizes[-1]) / 2
    for (name, _), (train, predict) in loops.items():
        loss = train(1)
        accuracy = (predict() == y).mean()
        if not (loss < max_loss and accuracy > MIN_ACCURACY):
            raise SystemExit(
                f"{name} did not converge on {workload}: loss {loss:.3f} and accuracy {accuracy:.1%}, "
                f"expected loss < {max_loss:.3f} and accuracy > {MIN_ACCURACY:.0%}"
            )

    step_times = {}
    startup_times = {}
    for name in names:
        fastest_key = min(((name, build_loop) for build_loop in FRAMEWORKS[name]), key=epoch_times.get)
        step_times[name] = epoch_times[fastest_key] / workload.steps_per_epoch
        startup_times[name] = max(0, first_epoch_times[fastest_key] - epoch_times[fastest_key])
    return step_times, startup_times


def measure_blas_throughput() -> float:
    """Return the FLOP/s of NumPy's float32 matrix product on all cores, at a size where it is near its peak."""
    matrix = np.random.default_rng(0).normal(size=(1536, 1536)).astype(np.float32)
    best_seconds = min(measure_seconds(lambda _: matrix @ matrix, 1) for _ in range(20))
    return 2 * len(matrix) ** 3 / best_seconds


def main() -> None:
    """Print tables of step times, speedups and startup overheads."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=list(ALL_WORKLOADS))
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    names = args.frameworks
    blas_throughput = measure_blas_throughput()
    comparisons = [(mode, baseline) for mode, baseline in COMPARISONS if mode in names and baseline in names]

    time_rows = []
    speedup_rows = []
    startup_rows = []
    for workload_name in args.workloads:
        workload = ALL_WORKLOADS[workload_name]
        step_times, startup_times = measure_workload(workload, names, args.rounds)
        speedups = [step_times[baseline] / step_times[mode] for mode, baseline in comparisons]
        blas_fraction = workload.flops_per_step / step_times[names[0]] / blas_throughput
        time_rows.append([workload_name, str(workload), *(format_number(step_times[name] * 1e6) for name in names)])
        speedup_rows.append([workload_name, *map(format_number, speedups), f"{blas_fraction:.0%}"])
        startup_rows.append([workload_name, *(f"{startup_times[name]:.2f}" for name in names)])

    print_table("Microseconds per step", ["Workload", "Model", *names], time_rows)
    header = ["Workload", *(f"{mode} / {baseline}" for mode, baseline in comparisons), f"{names[0]} / BLAS"]
    print_table(f"Speedup. BLAS reaches {blas_throughput / 1e9:.0f} GFLOP/s.", header, speedup_rows)
    print_table("Extra seconds in the first epoch, for compiling or loading", ["Workload", *names], startup_rows)


if __name__ == "__main__":
    main()
