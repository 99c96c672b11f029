"""Compare the time per step on one and on two MPI ranks, with one core per rank. Run it on an idle machine."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from timing import format_number, print_table
from workloads import ALL_WORKLOADS, LARGE_WORKLOADS, LR

import minigrad as mg
from minigrad import nn, optim

WORKLOAD_NAMES = ["digits", "mnist", *LARGE_WORKLOADS]
# Each value is (rank count, threads per rank). A rank count of 0 runs a compiled `fit` without MPI.
CONFIGURATIONS = {
    "One process, one core": (0, 1),
    "One rank": (1, 1),
    "Two ranks": (2, 1),
    "One process, two cores": (0, 2),
}


def run_worker(workload_name: str, is_distributed: bool) -> None:
    """Train the workload in this process, and print the seconds per step from rank 0."""
    workload = ALL_WORKLOADS[workload_name]
    model = nn.MLP(workload.sizes, seed=0)
    X, y = workload.generate_data()
    optimizer = optim.Adam(model.parameters(), lr=LR)
    if is_distributed:
        optimizer = optim.SyncReplicas(optimizer)
    options = {"loss": nn.cross_entropy, "optimizer": optimizer, "batch_size": workload.batch_size, "progress": False}
    mg.fit(model, X, y, epochs=1, **options)  # warm-up
    history = mg.fit(model, X, y, epochs=3, **options)
    if not is_distributed or optimizer.rank == 0:
        print(history.seconds / history.steps)


def measure_step_time(workload_name: str, rank_count: int, thread_count: int) -> float:
    """Run this script as a worker in new processes, and return the seconds per step."""
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", str(rank_count)] if rank_count else []
    command = [*launcher, sys.executable, __file__, workload_name, str(rank_count)]
    return float(subprocess.check_output(command, env=os.environ | {"NUMBA_NUM_THREADS": str(thread_count)}))


def main() -> None:
    """Print the median time per step of each configuration, over three rounds."""
    rows = []
    for workload_name in WORKLOAD_NAMES:
        samples = {name: [] for name in CONFIGURATIONS}
        for _ in range(3):
            for name, (rank_count, thread_count) in CONFIGURATIONS.items():
                samples[name].append(measure_step_time(workload_name, rank_count, thread_count))
        milliseconds = {name: 1000 * statistics.median(times) for name, times in samples.items()}
        speedup = milliseconds["One rank"] / milliseconds["Two ranks"]
        rows.append([str(ALL_WORKLOADS[workload_name]), *map(format_number, [*milliseconds.values(), speedup])])
    print_table("Milliseconds per step", ["Model", *CONFIGURATIONS, "Speedup of two ranks"], rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        run_worker(sys.argv[1], is_distributed=sys.argv[2] != "0")
    else:
        main()
