"""Compare the speed of `fit` in the working tree and at another commit. Run it on an idle machine.

Each version of minigrad runs in its own process.
"""

import argparse
import functools
import multiprocessing
import subprocess
import sys
import tarfile
import tempfile
from io import BytesIO
from multiprocessing.connection import Connection
from pathlib import Path

from frameworks import build_minigrad_loop
from timing import format_number, measure_interleaved, print_table
from workloads import ALL_WORKLOADS

ROOT = Path(__file__).parents[1]


def serve_requests(source_directory: str, connection: Connection) -> None:
    """Train each requested workload with the minigrad in `source_directory`, until a request is None."""
    sys.path.insert(0, source_directory)
    train_functions = {}
    while request := connection.recv():
        workload_name, compile, epochs = request
        key = (workload_name, compile)
        if key not in train_functions:
            workload = ALL_WORKLOADS[workload_name]
            train_functions[key], _ = build_minigrad_loop(workload, *workload.generate_data(), compile)
        connection.send(train_functions[key](epochs))


def start_worker(source_directory: str) -> Connection:
    """Start a process that runs `serve_requests`, and return the connection to it."""
    context = multiprocessing.get_context("spawn")
    connection, worker_connection = context.Pipe()
    context.Process(target=serve_requests, args=(source_directory, worker_connection), daemon=True).start()
    worker_connection.close()  # so that recv() raises EOFError if the worker crashes
    return connection


def train_in_worker(connection: Connection, workload_name: str, compile: bool, epochs: int) -> float:
    """Send one request to a worker, and return the final loss."""
    connection.send((workload_name, compile, epochs))
    return connection.recv()


def extract_commit(commit: str, output_directory: str) -> None:
    """Extract the `minigrad` package of `commit` into `output_directory`."""
    content = subprocess.check_output(["git", "archive", commit, "minigrad"], cwd=ROOT)
    with tarfile.open(fileobj=BytesIO(content)) as archive:
        archive.extractall(output_directory, filter="data")


def main() -> None:
    """Print each workload's time per step, and its ratio to the baseline commit's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=list(ALL_WORKLOADS))
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as baseline_directory:
        extract_commit(args.commit, baseline_directory)
        connections = {"baseline": start_worker(baseline_directory), "current": start_worker(str(ROOT))}
        for workload_name in args.workloads:
            row = [workload_name]
            for compile in (True, False):
                runners = {
                    version: functools.partial(train_in_worker, connection, workload_name, compile)
                    for version, connection in connections.items()
                }
                times = measure_interleaved(runners, args.rounds, sample_seconds=0.2)
                row.append(format_number(times["current"] / ALL_WORKLOADS[workload_name].steps_per_epoch * 1e6))
                row.append(format_number(times["current"] / times["baseline"]))
            rows.append(row)
        for connection in connections.values():
            connection.send(None)
    header = ["Workload", "Compiled, µs", "Ratio", "Eager, µs", "Ratio"]
    print_table(f"Time per step, and its ratio to the time at {args.commit}", header, rows)


if __name__ == "__main__":
    main()
