"""Atomic operations on 64-bit integers, for synchronization between threads inside kernels."""

import sys
from typing import Any

from numba import types
from numba.extending import intrinsic

from minigrad.runtime import jit

_SPINS_BEFORE_YIELD = 2000
_yield_thread = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", types.int32())


@jit.register_jitable
def spin_while_equal(pointer: Any, value: int) -> None:
    """Spin while `pointer[0] == value`. A long wait yields the core, in case the machine is oversubscribed."""
    spin_count = 0
    while atomic_load(pointer) == value:
        spin_count += 1
        if spin_count > _SPINS_BEFORE_YIELD:
            _yield_thread()


@intrinsic
def atomic_load(typing_context: Any, pointer: Any) -> Any:
    """Load `pointer[0]` with acquire ordering, which makes the storing thread's earlier writes visible."""
    return pointer.dtype(pointer), lambda _, builder, __, values: builder.load_atomic(values[0], "acquire", 8)


@intrinsic
def atomic_store(typing_context: Any, pointer: Any, value: Any) -> Any:
    """Store `value` with release ordering. Unlike `compare_and_swap`, it does not stall on the other core."""

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
        builder.store_atomic(values[1], values[0], "release", 8)
        return context.get_dummy_value()

    return types.none(pointer, pointer.dtype), generate_ir


@intrinsic
def compare_and_swap(typing_context: Any, pointer: Any, expected: Any, new_value: Any) -> Any:
    """Atomically store `new_value` if `pointer[0] == expected`, and return whether the store happened."""

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*values, "acq_rel", "acquire"), 1)

    return types.boolean(pointer, pointer.dtype, pointer.dtype), generate_ir
