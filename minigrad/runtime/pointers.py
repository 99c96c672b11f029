"""numba intrinsics for raw pointers into arrays, the stack and the heap, which kernels pass to vector code."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from minigrad.runtime.hardware import VECTOR_BYTES

ALIGNMENT = 64  # bytes: the size of a cache line, and of the widest vector

# `malloc(byte_count)` returns an integer address, or 0 on failure. Neither function needs the GIL.
malloc = types.ExternalFunction("PyMem_RawMalloc", types.intp(types.intp))
free = types.ExternalFunction("PyMem_RawFree", types.void(types.intp))


@intrinsic
def get_lane_count(typing_context: Any, array: Any) -> Any:
    """Return the number of elements of `array` per vector. Unlike `array.itemsize`, it is a compile-time constant."""
    lane_count = VECTOR_BYTES * 8 // array.dtype.bitwidth
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, lane_count)


@intrinsic
def offset_pointer(typing_context: Any, pointer: Any, offset: Any) -> Any:
    """Return `pointer` advanced by `offset` elements."""
    return pointer(pointer, types.intp), lambda _, builder, __, values: builder.gep(values[0], [values[1]])


@intrinsic
def get_pointer(typing_context: Any, array: Any, offset: Any) -> Any:
    """Return a pointer to the element at flat index `offset` of a C-contiguous `array`."""

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])

    return types.CPointer(array.dtype)(array, types.intp), generate_ir


@intrinsic
def cast_to_pointer(typing_context: Any, prototype: Any, address: Any) -> Any:
    """Cast the integer `address` to a pointer to the element type of the array `prototype`."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[1], context.get_value_type(signature.return_type))

    return types.CPointer(prototype.dtype)(prototype, types.intp), generate_ir


@intrinsic(prefer_literal=True)
def allocate_on_stack(typing_context: Any, prototype: Any, vector_count: Any) -> Any:
    """Return a pointer to an aligned stack buffer of `vector_count` vectors, which must be a compile-time constant.

    The element type is that of `prototype`, an array or a scalar.
    """
    dtype = getattr(prototype, "dtype", prototype)

    def generate_ir(context: Any, builder: Any, *_: Any) -> Any:
        element_count = vector_count.literal_value * VECTOR_BYTES * 8 // dtype.bitwidth
        pointer = cgutils.alloca_once(builder, context.get_value_type(dtype), size=element_count)
        pointer.align = ALIGNMENT
        return pointer

    return types.CPointer(dtype)(prototype, vector_count), generate_ir


if config.DISABLE_JIT and not TYPE_CHECKING:  # a pointer is then represented by a flat view
    get_pointer = lambda array, offset: array.reshape(-1)[offset:]  # noqa: E731
    allocate_on_stack = lambda prototype, count: np.empty(count * VECTOR_BYTES, prototype.dtype)  # noqa: E731
