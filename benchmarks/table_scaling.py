"""Compare `minigrad predict` with pandas reading and writing the same file. Run it on an idle Linux machine."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from timing import format_number, measure_interleaved, print_table

from minigrad import tabular

ROUND_COUNT = 3
REPORT_PEAK_MEMORY = """
import atexit, re, sys
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr))
"""
PREDICT_SCRIPT = REPORT_PEAK_MEMORY + "from minigrad.cli import main; main()"
PANDAS_SCRIPT = (
    REPORT_PEAK_MEMORY
    + """
import pandas
source, delimiter, decimal_separator, output = sys.argv[1:]
table = pandas.read_csv(source, sep=delimiter, decimal=decimal_separator)
table.to_csv(output, sep=delimiter, decimal=decimal_separator, index=False)
"""
)


def generate_mixed_table(row_count: int) -> pd.DataFrame:
    """Return an ID, a date, a category, five floats that are nearly all distinct, and a class label."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 5)).round(7), columns=list("abcde"))
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**8, size=row_count), "s")
    labels = np.where(table.a * table.b > 0, "same", "opposite")
    return table.assign(id=np.arange(row_count), when=dates, group=rng.choice(list("uvwxyz"), row_count), y=labels)


def generate_float_table(row_count: int) -> pd.DataFrame:
    """Return twelve float features and a target, all with three decimals."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 12)).round(3)).add_prefix("x")
    return table.assign(y=(table.x0 * table.x1 + np.sin(table.x2)).round(3))


def generate_integer_table(row_count: int) -> pd.DataFrame:
    """Return six integer features below 100, and an integer target."""
    table = pd.DataFrame(np.random.default_rng(0).integers(100, size=(row_count, 6))).add_prefix("n")
    return table.assign(y=table.n0 * table.n1 + table.n2)


# Each case is (name, table generator, row count, delimiter and decimal separator).
CASES = [
    ("9 mixed columns", generate_mixed_table, 100_000, ",."),
    ("9 mixed columns", generate_mixed_table, 1_000_000, ",."),
    ("9 mixed columns", generate_mixed_table, 4_000_000, ",."),
    ("The same, with ; and decimal commas", generate_mixed_table, 1_000_000, ";,"),
    ("13 numbers with three decimals", generate_float_table, 1_000_000, ",."),
    ("7 small integers", generate_integer_table, 1_000_000, ",."),
]


def run_process(script: str, *arguments: object, output_path: Path) -> tuple[float, float]:
    """Run `script` in a new interpreter, and return its wall-clock seconds and its peak memory in MB."""
    start_time = time.perf_counter()
    with output_path.open("w") as output_file:
        command = [sys.executable, "-c", script, *map(str, arguments)]
        process = subprocess.run(command, stdout=output_file, stderr=subprocess.PIPE, check=True)
    return time.perf_counter() - start_time, int(process.stderr.split()[-1]) / 1000


def benchmark_large_files(directory: Path) -> None:
    """Print the time and the peak memory of `minigrad predict` and of pandas, for each of `CASES`."""
    model_path = directory / "model"
    table_path = directory / "table.csv"
    output_path = directory / "output.csv"
    rows = []
    for name, generate_table, row_count, (delimiter, decimal_separator) in CASES:
        generate_table(5000).to_csv(table_path, index=False, sep=delimiter, decimal=decimal_separator)
        tabular.train(table_path, "y", progress=False, out=model_path)
        generate_table(row_count).to_csv(table_path, index=False, sep=delimiter, decimal=decimal_separator)
        commands = [
            (PREDICT_SCRIPT, "predict", model_path, table_path),
            (PANDAS_SCRIPT, table_path, delimiter, decimal_separator, output_path),
        ]
        samples = [[run_process(*command, output_path=output_path) for command in commands] for _ in range(ROUND_COUNT)]
        (minigrad_time, minigrad_memory), (pandas_time, pandas_memory) = np.median(samples, axis=0)
        values = (minigrad_time, pandas_time, minigrad_time / pandas_time, minigrad_memory, pandas_memory)
        rows.append([name, f"{row_count:,}", *map(format_number, values)])
    print_table("Large files", ["Table", "Rows", "Seconds", "pandas", "Ratio", "Peak MB", "pandas' MB"], rows)


def benchmark_single_row() -> None:
    """Print the latency of `predict` on one row, and of constructing a DataFrame from that row."""
    generators = {name: generate_table for name, generate_table, _, separators in CASES if separators == ",."}
    rows = []
    for name, generate_table in generators.items():
        model = tabular.train(generate_table(5000), "y", progress=False)
        row = generate_table(1).drop(columns="y").to_dict("records")[0]
        runners = {
            "minigrad": lambda repeat_count, model=model, row=row: [model.predict(row) for _ in range(repeat_count)],
            "pandas": lambda repeat_count, row=row: [pd.DataFrame([row]) for _ in range(repeat_count)],
        }
        times = measure_interleaved(runners, round_count=5, sample_seconds=0.2)
        values = (1000 * times["minigrad"], 1000 * times["pandas"], times["minigrad"] / times["pandas"])
        rows.append([name, *map(format_number, values)])
    print_table("One row as a dict", ["Table", "predict, ms", "DataFrame construction, ms", "Ratio"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        benchmark_large_files(Path(directory))
    benchmark_single_row()
