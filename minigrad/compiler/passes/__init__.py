"""Optimization passes. Each rewrites a list of kernel calls into a faster one with bitwise identical results."""

from collections.abc import Sequence

from minigrad.compiler.passes.dataflow import Memory
from minigrad.compiler.passes.fusion import fuse_elementwise_chains, fuse_matmul_epilogues, merge_parameter_updates
from minigrad.compiler.passes.memory import clear_only_used_rows, elide_copies, eliminate_dead_calls, reuse_buffers
from minigrad.runtime.launch import Call

PASSES = (
    eliminate_dead_calls,
    elide_copies,
    fuse_matmul_epilogues,
    clear_only_used_rows,
    fuse_elementwise_chains,
    reuse_buffers,
    merge_parameter_updates,
)


def optimize_calls(calls: Sequence[Call], memory: Memory) -> Sequence[Call]:
    """Apply every pass in `PASSES` to `calls`, in order."""
    for run_pass in PASSES:
        calls = run_pass(calls, memory)
    return calls
