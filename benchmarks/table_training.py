"""Measure how `tabular.train` scales with the row count, and its precision. Run it on an idle Linux machine."""

import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
from timing import format_number, print_table

from minigrad import tabular


def generate_table(row_count: int, task: str) -> pd.DataFrame:
    """Return ten numeric columns, one categorical column, and a target `y` for `task`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 10))).add_prefix("x")
    table["shop"] = rng.choice(list("uvwxyz"), row_count)
    y = table.x0 * table.x1 + np.sin(table.x2) + (table.shop == "u")
    if task != "noiseless regression":
        y += rng.normal(size=row_count)
    if task == "classification":
        y = y > 0
    return table.assign(y=y)


def measure_training(row_count: int, task: str) -> tuple[float, float]:
    """Return the training time in seconds, with the kernels already loaded, and the process's peak memory in MB."""
    tabular.train(generate_table(200, task), "y")
    table = generate_table(row_count, task)
    start_time = time.perf_counter()
    tabular.train(table, "y", progress=False)
    seconds = time.perf_counter() - start_time
    peak_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return seconds, peak_kilobytes / 1000


def benchmark_scaling(row_counts: list[int]) -> None:
    """Print the time and the peak memory for each row count, each measured in a new process."""
    rows = []
    for task in ("classification", "regression", "noiseless regression"):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            results = list(pool.map(measure_training, row_counts, [task] * len(row_counts)))
        cells = [f"{format_number(seconds)} s, {format_number(megabytes)} MB" for seconds, megabytes in results]
        growth_ratios = np.divide(results[-1], results[-2])
        rows.append([task, *cells, " and ".join(map(format_number, growth_ratios))])
    header = ["Task", *(f"{row_count:,} rows" for row_count in row_counts), "Ratio of the last two"]
    print_table("Training", header, rows)


def benchmark_precision() -> None:
    """Print the normalized test error on three noiseless targets."""
    table = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (6000, 5)), columns=list("abcde"))
    formulas = ["sin(3*a)*b + c*c + d*e", "exp(a*b) + cos(2*c + d) - e", "sin(3*a*b) + tanh(3*c)*d + sin(4*e + 2*a)"]
    table = table.assign(**{formula: table.eval(formula) for formula in formulas})
    start_time = time.perf_counter()
    model = tabular.train(table[:3000], formulas, progress=False)
    seconds = time.perf_counter() - start_time
    test_table = table[3000:]
    errors = np.sqrt(((model.predict(test_table) - test_table[formulas]) ** 2).mean())
    rows = [[formula, f"{errors[formula] / test_table[formula].std():.2%}"] for formula in formulas]
    title = f"Three targets from 3,000 rows, in {format_number(seconds)} s"
    print_table(title, ["Target", "Test RMSE / standard deviation"], rows)


if __name__ == "__main__":
    benchmark_precision()
    benchmark_scaling([int(argument) for argument in sys.argv[1:]] or [500, 100_000, 1_000_000])
