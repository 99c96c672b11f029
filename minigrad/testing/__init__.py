"""Correctness checks and benchmarks for optimizer kernels, `@njit` functions and custom ops.

Checks and benchmarks run in a child process, so a kernel that crashes fails only the check that called it. A check that
uses 60 seconds of CPU time fails too, and the remaining checks are skipped. What a kernel prints goes to standard
error. `minigrad.testing.plugin` provides the same checks as pytest fixtures.
"""

from minigrad.testing.benchmark import KernelSpeed, bench_function, bench_kernel
from minigrad.testing.report import CheckResult, KernelReport
from minigrad.testing.runner import check_function, check_kernel, check_op

__all__ = [
    "CheckResult",
    "KernelReport",
    "KernelSpeed",
    "bench_function",
    "bench_kernel",
    "check_function",
    "check_kernel",
    "check_op",
]
