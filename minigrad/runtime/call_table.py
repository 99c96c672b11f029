"""Encode kernel calls as an integer table that compiled code can execute.

numba cannot iterate over functions with different signatures, so every call becomes a row of four machine words:

0. The address of `_unpack_and_call`, compiled for the call's argument types.
1. The address of the kernel.
2. The address of an array of pointers to the arguments.
3. The number of rows, starting at this one, that are partitions of one call and may run concurrently.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from minigrad.arrays import Array, get_address
from minigrad.runtime import jit
from minigrad.runtime.fused_calls import (
    BLOCK_SIZE,
    ScratchBuffer,
    allocate_scratch_buffers,
    run_chain,
    run_sequence,
    slice_call,
)
from minigrad.runtime.launch import Call, CompileError, ScalarRef, dereference_argument
from minigrad.runtime.pointers import cast_to_pointer

PARTITION_COUNT_COLUMN = 3

# Word offsets in numba's array struct, which is (meminfo, parent, size, itemsize, data, *shape, *strides).
_SIZE_FIELD = 2
_DATA_FIELD = 4
_SHAPE_FIELD = 5


class PythonCallRequired(Exception):
    """Raised to exit the native loop at a call that must run in Python."""


class CallTable:
    """The encoding of `calls`, partitioned for `thread_count` threads.

    Attributes:
        rows: The table, of shape `(row_count, 4)`.
        calls_by_row: The call that every row belongs to.
    """

    def __init__(self, calls: Sequence[Call], thread_count: int) -> None:
        self._referenced_objects: list[Any] = []  # keeps alive the memory that the rows point to
        self.calls_by_row: list[Call] = []
        rows = []
        for call in calls:
            if call.in_python:
                rows.append((*self._encode_call(_request_python_call, call.arguments[-1:]), 1))
                self.calls_by_row.append(call)
                continue
            partitions = call.partition_arguments(thread_count)
            for index, arguments in enumerate(partitions):
                rows.append((*self._encode_call(call.kernel, arguments), len(partitions) - index))
                self.calls_by_row.append(call)
        self.rows = np.array(rows, np.intp).reshape(-1, 4)

    def _encode_call(self, kernel: Any, arguments: tuple[Any, ...]) -> tuple[int, int, int]:
        """Return the first three words of the row for `kernel(*arguments)`."""
        if kernel is run_chain:
            return self._encode_chain(arguments[0], arguments[1:])
        if kernel is run_sequence:
            return self._encode_nested_table([self._encode_call(call.kernel, call.arguments) for call in arguments])
        argument_block, type_key = _pack_arguments(arguments)
        self._referenced_objects += [arguments, argument_block]
        address_cache = _get_address_cache(kernel)
        if type_key not in address_cache:  # uncached, `numba.typeof` would dominate the time of a short fit
            signature = tuple(numba.typeof(dereference_argument(argument)) for argument in arguments)
            unpacker_signature = (types.intp, types.intp, types.TypeRef(types.Tuple(signature)))
            unpacker_address = _get_function_address(_unpack_and_call, unpacker_signature)
            address_cache[type_key] = (unpacker_address, _get_function_address(kernel, signature))
        return (*address_cache[type_key], get_address(argument_block))

    def _encode_chain(self, size: int, calls: tuple[Call, ...]) -> tuple[int, int, int]:
        """Encode `calls` for their first block, with the data that `_run_blocks` needs to advance their arrays."""
        rows = []
        block_views = []
        scratch_buffers = allocate_scratch_buffers(calls)
        for call in calls:
            arguments = slice_call(call, 0, min(size, BLOCK_SIZE), scratch_buffers).arguments
            rows.append(self._encode_call(call.kernel, arguments))
            argument_block = self._referenced_objects[-1]
            for index, argument in enumerate(arguments):
                if isinstance(argument, np.ndarray) and argument.ndim:
                    stride = 0 if type(call.arguments[index]) is ScratchBuffer else argument.itemsize
                    block_views.append((argument_block[index], get_address(argument), stride))
        return self._encode_nested_table(rows, block_views, size)

    def _encode_nested_table(
        self, rows: Sequence[tuple[int, ...]], block_views: Sequence[tuple[int, ...]] = (), size: int = 0
    ) -> tuple[int, int, int]:
        """Encode one call that runs `rows` on every block of `size` elements, or once if `size` is 0."""
        arguments = (np.array(rows, np.intp), np.array(block_views, np.intp).reshape(-1, 3), size or 1)
        return self._encode_call(_run_blocks, arguments)


def _pack_arguments(arguments: tuple[Any, ...]) -> tuple[Array, tuple[Any, ...]]:
    """Return the argument block, and a hashable key that determines the numba types of `arguments`.

    The block contains one pointer per argument, followed by the arguments in numba's memory layout.
    """
    words: list[int] = []
    offsets = []
    type_key: list[Any] = []
    for argument in arguments:
        offsets.append(len(arguments) + len(words))
        if isinstance(argument, np.ndarray):
            # meminfo and parent are null, which disables reference counting.
            words += (0, 0, argument.size, argument.itemsize, get_address(argument))
            words += argument.shape + argument.strides
            type_key.append((argument.dtype, argument.ndim, argument.flags.num))
        elif isinstance(argument, ScalarRef):
            type_key.append(argument.array.dtype)
        else:
            words += (argument,) if type(argument) is int else _convert_to_words(argument)
            type_key.append(tuple(map(type, argument)) if type(argument) is tuple else type(argument))
    block = np.array(offsets + words, np.intp)
    block_address = get_address(block)
    block[: len(arguments)] = [
        get_address(argument.array) if isinstance(argument, ScalarRef) else block_address + offset * block.itemsize
        for argument, offset in zip(arguments, offsets, strict=True)
    ]
    return block, tuple(type_key)


def _convert_to_words(value: Any) -> list[int]:
    """Return the bytes of a scalar, a homogeneous tuple of scalars, or None, as zero-padded 64-bit words."""
    data = np.array(0 if value is None else value).tobytes()
    return memoryview(data + bytes(-len(data) % 8)).cast("q").tolist()


@functools.lru_cache(maxsize=1024)
def _get_address_cache(kernel: Any) -> dict[Any, tuple[int, int]]:
    """Return the mutable mapping from a type key of `kernel` to the first two words of its row."""
    return {}


def _get_function_address(kernel: Any, signature: tuple[Any, ...]) -> int:
    if signature not in kernel.overloads:
        kernel.compile(signature)
    compile_result = kernel.overloads[signature]
    if compile_result.signature.return_type != types.none:
        raise CompileError(f"the kernel {kernel.__name__} returns a value instead of writing to its arguments")
    return compile_result.library.get_pointer_to_function(compile_result.fndesc.llvm_func_name)


@jit.register_jitable
def run_row(table: Array, row: int) -> None:
    """Execute the call that is encoded in `table[row]`."""
    _call_address(table[row, 0], (table[row, 1], table[row, 2], None))


@jit.kernel
def _run_blocks(table: Array, block_views: Array, size: int) -> None:
    """Run all rows of `table` on every block of `size` elements, updating their array structs in place."""
    # block_views: (array_count, 3), with rows of (struct address, address of element 0, stride in bytes)
    for start in range(0, size, BLOCK_SIZE):
        for i in range(len(block_views)):
            array_struct = cast_to_pointer(block_views, block_views[i, 0])
            array_struct[_SIZE_FIELD] = array_struct[_SHAPE_FIELD] = min(BLOCK_SIZE, size - start)
            array_struct[_DATA_FIELD] = block_views[i, 1] + start * block_views[i, 2]
        for row in range(len(table)):
            run_row(table, row)


@jit.kernel
def _request_python_call(condition: Array) -> None:
    if condition[()]:
        raise PythonCallRequired


@jit.kernel
def _unpack_and_call(kernel_address: int, arguments_address: int, signature: Any) -> None:
    """Load the arguments and call the kernel. `signature` is used only for typing, and is ignored at run time."""
    _call_address(kernel_address, _load_arguments(arguments_address, signature))


@intrinsic
def _load_arguments(typing_context: Any, arguments_address: Any, signature: Any) -> Any:
    """Return the tuple of arguments from the array of pointers at `arguments_address`."""
    tuple_type = signature.instance_type

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
        word_type = context.get_value_type(types.intp)
        pointers = builder.inttoptr(values[0], word_type.as_pointer())
        arguments = []
        for index, argument_type in enumerate(tuple_type):
            argument_address = builder.load(builder.gep(pointers, [word_type(index)]))
            pointer = builder.inttoptr(argument_address, context.get_data_type(argument_type).as_pointer())
            arguments.append(context.unpack_value(builder, argument_type, pointer))
        return context.make_tuple(builder, tuple_type, arguments)

    return tuple_type(arguments_address, signature), generate_ir


@intrinsic
def _call_address(typing_context: Any, function_address: Any, arguments: Any) -> Any:
    """Call compiled code with numba's calling convention, so that its exceptions propagate to Python."""

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
        convention = context.call_conv
        signature = tuple(arguments)
        function = builder.inttoptr(values[0], convention.get_function_type(types.none, signature).as_pointer())
        argument_values = [builder.extract_value(values[1], index) for index in range(len(signature))]
        status, _ = convention.call_function(builder, function, types.none, signature, argument_values)
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(function_address, arguments), generate_ir
