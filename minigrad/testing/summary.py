"""The check results and timings of several kernels, as a table or as JSON-compatible data."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from minigrad.display.sections import Displayable, Section
from minigrad.testing.base import Subject
from minigrad.testing.benchmark import DEFAULT_SIZES, IN_CACHE_SIZE, KernelSpeed, Timing, bench_function, benchmark_rule
from minigrad.testing.function_checks import FunctionUnderTest
from minigrad.testing.optimizer_harness import RuleUnderTest
from minigrad.testing.report import CheckResult, KernelReport
from minigrad.testing.runner import Waivers, run_suite

_CHECK_COLUMNS = ("Kernel", "Checks")
_TIMING_COLUMNS = ("Cache", "Memory", "Of limit", "NumPy", "Compile", "Code")
_TIMING_NOTE = (
    f"Times are nanoseconds per element, on one core. Optimizers are timed in float32: in cache at {IN_CACHE_SIZE:,} "
    f"elements, and in main memory at {DEFAULT_SIZES[-1]:,}. Of limit is the fraction of the measured memory bandwidth "
    "used at that size. Functions are timed on their example arguments."
)


class KernelSummary(Displayable):
    """The output of `minigrad kernels`: a report, optional timings and labeled messages for each kernel name."""

    def __init__(self, is_timed: bool = True) -> None:
        self.is_timed = is_timed
        self.reports: dict[str, KernelReport] = {}
        self.speeds: dict[str, KernelSpeed] = {}
        self.messages: dict[str, list[tuple[str, str]]] = {}

    def add_subject(self, name: str, subject: Subject, waive: Waivers = (), is_builtin: bool = False) -> None:
        """Check and time `subject`, and record the results under `name`. Notes are omitted if `is_builtin`."""
        report = run_suite(subject, waive)
        messages = [(f"FAILED {check.name}", check.detail) for check in report.failures]
        messages += [(f"waived {check.name}", check.detail) for check in report if check.waived]
        self.reports[name] = report
        self.messages[name] = messages
        if not report["runs"].passed:
            return
        if not is_builtin:
            messages += [
                (check.name, check.detail) for check in report if check.passed and not check.skipped and check.detail
            ]
            if isinstance(subject, RuleUnderTest) and subject.reference is None:
                messages.append(("no reference", f"The arithmetic is unchecked. Add a function {name}_reference."))
        if not self.is_timed:
            return
        try:
            speed = _benchmark_subject(subject, report)
        except RuntimeError as error:
            messages.append(("not timed", str(error)))
            return
        if speed is not None:
            self.speeds[name] = dataclasses.replace(speed, name=name)
            messages += [("slow", hint) for hint in speed.hints]

    def build_sections(self) -> Iterator[Section]:
        """Yield the table of all kernels, then the messages of each kernel that has any."""
        rows = [self._format_row(name) for name in self.reports]
        if self.speeds:
            yield Section("Kernels", _TIMING_NOTE, _CHECK_COLUMNS + _TIMING_COLUMNS, rows)
        else:
            yield Section("Kernels", "", _CHECK_COLUMNS, rows)
        for name, messages in self.messages.items():
            if messages:
                yield Section(name, "", ("", ""), messages, is_prose=True)

    def to_json_data(self) -> list[dict[str, Any]]:
        """Return the `--json` entry of each kernel. The keys are public."""
        return [_serialize_kernel(name, report, self.speeds.get(name)) for name, report in self.reports.items()]

    def _format_row(self, name: str) -> list[str]:
        report = self.reports[name]
        row = [name, f"{'ok' if report else 'FAIL'} {report.passed_count}/{report.executed_count}"]
        if name in self.speeds:
            row += _format_timing_cells(self.speeds[name])
        elif self.speeds:
            row += [""] * len(_TIMING_COLUMNS)
        return row


def _benchmark_subject(subject: Subject, report: KernelReport) -> KernelSpeed | None:
    """Benchmark an optimizer or a function. Ops are not timed, and neither is an optimizer's mismatched reference."""
    if isinstance(subject, RuleUnderTest):
        if not report["reference"].passed:
            subject = dataclasses.replace(subject, reference=None)
        return benchmark_rule(subject, None)
    if isinstance(subject, FunctionUnderTest):
        return bench_function(subject.function, subject.reference, *subject.arguments)
    return None


def _format_timing_cells(speed: KernelSpeed) -> list[str]:
    cache_timing = speed.in_cache_timing
    memory_timing = speed.timings[-1]
    memory_cells = ["", ""]
    if memory_timing.size == DEFAULT_SIZES[-1]:
        memory_cells = [f"{memory_timing.kernel:.2f}", f"{memory_timing.memory / memory_timing.kernel:.0%}"]
    return [
        f"{cache_timing.kernel:.2f}",
        *memory_cells,
        "" if cache_timing.reference is None else f"{cache_timing.reference:.2f}",
        f"{speed.compile_seconds:.1f} s",
        _format_code_cell(speed),
    ]


def _format_code_cell(speed: KernelSpeed) -> str:
    if speed.vectorised is None:
        return "ops"
    flag_by_label = {"scalar": not speed.vectorised, "widens": speed.widens, "allocates": speed.allocates}
    return ", ".join(label for label, is_present in flag_by_label.items() if is_present) or "vector"


def _serialize_kernel(name: str, report: KernelReport, speed: KernelSpeed | None) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": name,
        "passed": report.passed,
        "cause": report.cause,
        "match": report.match,
        "ns_per_element": None if speed is None else speed.ns_per_element,
        "checks": [_serialize_check(check) for check in report],
    }
    if speed is not None:
        entry |= {
            "timings": [_serialize_timing(timing) for timing in speed.timings],
            "compile_seconds": speed.compile_seconds,
            "vectorised": speed.vectorised,
            "widens": speed.widens,
            "allocates": speed.allocates,
            "hints": speed.hints,
            "dtype": speed.dtype,
        }
    return entry


def _serialize_check(check: CheckResult) -> dict[str, Any]:
    return {
        "name": check.name,
        "passed": check.passed,
        "detail": check.detail,
        "skipped": check.skipped,
        "waived": check.waived,
        "hint": check.hint,
        "match": check.match,
    }


def _serialize_timing(timing: Timing) -> dict[str, Any]:
    return {
        "size": timing.size,
        "kernel": timing.kernel,
        "reference": timing.reference,
        "memory": timing.memory,
        "gigabytes_per_second": timing.gigabytes_per_second,
    }
