"""Timing and reporting utilities. Runs are interleaved, so that changes in machine load affect all of them equally."""

import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Table

# A function that repeats the benchmarked operation as many times as its argument says.
type Runner = Callable[[int], object]


def measure_seconds(run: Runner, repeat_count: int) -> float:
    """Return the wall-clock time of `run(repeat_count)`, in seconds."""
    start_time = time.perf_counter()
    run(repeat_count)
    return time.perf_counter() - start_time


def calibrate_repeat_count(run: Runner, sample_seconds: float) -> int:
    """Warm up `run`, and return the repeat count at which it takes about `sample_seconds`."""
    run(1)
    repeat_count = 1
    while True:
        elapsed_seconds = measure_seconds(run, repeat_count)
        if elapsed_seconds >= sample_seconds / 4:
            return max(1, round(repeat_count * sample_seconds / elapsed_seconds))
        repeat_count *= 4


def measure_interleaved[Key: Hashable](
    runners: Mapping[Key, Runner], round_count: int, sample_seconds: float
) -> dict[Key, float]:
    """Return each runner's median seconds per repeat. Each round times every runner for about `sample_seconds`."""
    repeat_counts = {key: calibrate_repeat_count(run, sample_seconds) for key, run in runners.items()}
    samples: dict[Key, list[float]] = {key: [] for key in runners}
    for _ in range(round_count):
        for key, run in runners.items():
            time.sleep(sample_seconds / 2)  # the previous runner's threads may still be spin-waiting
            samples[key].append(measure_seconds(run, repeat_counts[key]) / repeat_counts[key])
    return {key: statistics.median(times) for key, times in samples.items()}


def select_fastest_variants(times: Mapping[tuple[str, Hashable], float]) -> dict[str, float]:
    """Reduce times keyed by (name, variant) to the minimum time for each name."""
    best_times: dict[str, float] = {}
    for (name, _), seconds in times.items():
        best_times[name] = min(seconds, best_times.get(name, seconds))
    return best_times


def format_number(number: float) -> str:
    """Format `number` with three significant digits and no exponent."""
    rounded_number = float(f"{number:.3g}")
    return f"{rounded_number:,.10g}"


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """Print `title` and a Markdown table."""
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    Console(width=200, highlight=False).print(f"\n{title}", table)
