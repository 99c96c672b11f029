"""Emit explicit SIMD instructions, for loops that numba cannot vectorize automatically.

The instructions use LLVM's generic vector types, which LLVM lowers to AVX-512, AVX2, SSE or NEON for the host CPU.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from minigrad.runtime.hardware import VECTOR_BYTES

type Value = Any  # an LLVM IR value

_INT64 = ir.IntType(64)
_INT32 = ir.IntType(32)


class Index:
    """A 64-bit integer in the generated code. Its arithmetic operators emit instructions."""

    def __init__(self, builder: Any, value: Index | Value) -> None:
        if isinstance(value, Index):
            value = value.value
        elif isinstance(value, int):
            value = _INT64(value)
        self.builder = builder
        self.value: Value = value

    def _emit_binary(self, instruction: Callable[[Value, Value], Value], other: Index | int) -> Index:
        return Index(self.builder, instruction(self.value, Index(self.builder, other).value))

    def __add__(self, other: Index | int) -> Index:
        return self._emit_binary(self.builder.add, other)

    def __sub__(self, other: Index | int) -> Index:
        return self._emit_binary(self.builder.sub, other)

    def __mul__(self, other: Index | int) -> Index:
        return self._emit_binary(self.builder.mul, other)

    def __floordiv__(self, other: Index | int) -> Index:
        return self._emit_binary(self.builder.udiv, other)

    def minimum(self, other: Index | int) -> Index:
        """Emit `min(self, other)`."""
        return self._emit_binary(lambda a, b: self.builder.select(self.builder.icmp_signed("<", a, b), a, b), other)

    def select(self, if_nonzero: Index, if_zero: Index) -> Index:
        """Emit `if_nonzero if self else if_zero`."""
        is_nonzero = self.builder.icmp_signed("!=", self.value, _INT64(0))
        return Index(self.builder, self.builder.select(is_nonzero, if_nonzero.value, if_zero.value))


class _DisableUnrollMetadata(ir.MDValue):
    """Loop metadata that disables unrolling.

    Emitted loops are already unrolled. Further unrolling would slow down short loops and double the compile time.
    """

    __hash__ = object.__hash__  # LLVM requires the node to reference itself, so a structural hash would recurse

    def __init__(self, module: Any) -> None:
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        super().__init__(module, [self, hint], name=str(len(module.metadata)))


class Emitter:
    """A builder of vector instructions for one float type. Addresses are a pointer and an offset in elements."""

    def __init__(self, builder: Any, element_type: Any, bit_width: int) -> None:
        self.builder = builder
        self.lane_count = VECTOR_BYTES * 8 // bit_width
        self.vector_type = ir.VectorType(element_type, self.lane_count)
        self._type_suffix = f"v{self.lane_count}f{bit_width}"

    def make_index(self, value: Index | int) -> Index:
        """Convert `value` to an `Index`."""
        return Index(self.builder, value)

    @contextmanager
    def for_range(self, stop: Index, step: Index | int = 1, start: Index | int = 0) -> Iterator[Index]:
        """Emit the `with` block as the body of `for i in range(start, stop, step)`, and yield `i`."""
        bounds = [self.make_index(bound).value for bound in (start, stop, step)]
        with cgutils.for_range_slice(self.builder, *bounds) as (i, _):
            yield Index(self.builder, i)
            last_block = self.builder.block
        last_block.terminator.metadata["llvm.loop"] = _DisableUnrollMetadata(self.builder.module)

    @contextmanager
    def if_between(self, low: int, value: Index, high: int) -> Iterator[None]:
        """Emit the `with` block as the body of `if low < value <= high`."""
        offset = (value - (low + 1)).value
        with self.builder.if_then(self.builder.icmp_unsigned("<", offset, _INT64(high - low))):
            yield

    def if_equal(self, value: Index, constant: int) -> AbstractContextManager[None]:
        """Emit the `with` block as the body of `if value == constant`."""
        return self.if_between(constant - 1, value, constant)

    def call_outlined(self, emit_body: Callable[..., None], *arguments: Any) -> None:
        """Emit `emit_body(emitter, *arguments)` as a separate `noinline` function, and emit a call to it.

        LLVM hoists loop-invariant code. In a single function, every call would run the setup of all branches.
        """
        module = self.builder.module
        values = list(_flatten_values(arguments))
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        function = ir.Function(module, signature, module.get_unique_name("outlined"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        body_emitter = copy.copy(self)
        body_emitter.builder = ir.IRBuilder(function.append_basic_block())
        emit_body(body_emitter, *_unflatten_values(arguments, iter(function.args), body_emitter.builder))
        body_emitter.builder.ret_void()
        self.builder.call(function, values)

    def create_variable(self, element_type: Any = None) -> Value:
        """Return a zero-initialized vector variable for `read` and `write`. LLVM promotes it to a register."""
        vector_type = ir.VectorType(element_type or self.vector_type.element, self.lane_count)
        return cgutils.alloca_once_value(self.builder, vector_type(None))

    def read(self, variable: Value) -> Value:
        """Return the current value of `variable`."""
        return self.builder.load(variable)

    def write(self, variable: Value, value: Value) -> None:
        """Assign `value` to `variable`."""
        self.builder.store(value, variable)

    def load(self, pointer: Value, offset: Index, active_lanes: Index | None = None) -> Value:
        """Load a vector. If `active_lanes` is set, only that many lanes access memory and the rest are zero."""
        address = self._compute_address(pointer, offset)
        if active_lanes is None:
            return self.builder.load(address, align=4)
        arguments = [address, _INT32(4), self.make_lane_mask(active_lanes), self.vector_type(None)]
        return self._call_intrinsic(f"masked.load.{self._type_suffix}.p0", self.vector_type, arguments)

    def store(self, value: Value, pointer: Value, offset: Index, active_lanes: Index | None = None) -> None:
        """Store the vector `value`, or only its first `active_lanes` lanes."""
        address = self.builder.bitcast(self._compute_address(pointer, offset), value.type.as_pointer())
        if active_lanes is None:
            self.builder.store(value, address, align=4)
            return
        bit_width = 64 if value.type.element == ir.DoubleType() else 32
        intrinsic_name = f"masked.store.v{self.lane_count}f{bit_width}.p0"
        arguments = [value, address, _INT32(4), self.make_lane_mask(active_lanes)]
        if VECTOR_BYTES == 64:
            self._call_intrinsic(intrinsic_name, ir.VoidType(), arguments)
            return
        # Before AVX-512, a masked store can cost as much as ten unmasked stores, even with every lane active.
        is_full = self.builder.icmp_signed(">=", active_lanes.value, _INT64(self.lane_count))
        with self.builder.if_else(is_full) as (full_branch, partial_branch):
            with full_branch:
                self.builder.store(value, address, align=4)
            with partial_branch:
                self._call_intrinsic(intrinsic_name, ir.VoidType(), arguments)

    def prefetch(self, pointer: Value, offset: Index, for_write: bool = False) -> None:
        """Prefetch a cache line. An invalid address does not fault."""
        address = self.builder.bitcast(self._compute_address(pointer, offset), ir.IntType(8).as_pointer())
        self._call_intrinsic("prefetch.p0", ir.VoidType(), [address, _INT32(int(for_write)), _INT32(3), _INT32(1)])

    def store_scalar(self, scalar: Value, pointer: Value, offset: Index) -> None:
        """Emit `pointer[offset] = scalar`."""
        self.builder.store(scalar, self.builder.gep(pointer, [offset.value]))

    def load_broadcast(self, pointer: Value, offset: Index) -> Value:
        """Return a vector with `pointer[offset]` in every lane."""
        return self.splat(self.builder.load(self.builder.gep(pointer, [offset.value])))

    def splat(self, scalar: Value) -> Value:
        """Return a vector with `scalar` in every lane."""
        vector = self.builder.insert_element(ir.VectorType(scalar.type, self.lane_count)(None), scalar, _INT32(0))
        return self._shuffle_lanes(vector, vector, [0] * self.lane_count)

    def make_lane_mask(self, active_lanes: Index) -> Value:
        """Return a boolean vector that is true in the first `active_lanes` lanes."""
        limit = self.splat(self.builder.trunc(active_lanes.minimum(self.lane_count).value, _INT32))
        return self.builder.icmp_signed("<", limit.type(list(range(self.lane_count))), limit)

    def add(self, a: Value, b: Value) -> Value:
        """Emit `a + b`."""
        return self.builder.fadd(a, b)

    def apply_gate(self, x: Value, gate: Value) -> Value:
        """Emit `where(gate <= 0, 0, x)`. A NaN in `gate` selects `x`."""
        zero = self.vector_type(None)
        return self.builder.select(self.builder.fcmp_ordered("<=", gate, zero), zero, x)

    def accumulate_product(self, variable: Value, a: Value, b: Value) -> None:
        """Emit `variable += a * b`, as a fused multiply-add if the CPU has one."""
        operands = [a, b, self.read(variable)]
        self.write(variable, self._call_intrinsic(f"fmuladd.{self._type_suffix}", self.vector_type, operands))

    def transpose(self, rows: list[Value]) -> list[Value]:
        """Transpose a square matrix of vectors by interleaving its two halves log2(`lane_count`) times."""
        half_count = self.lane_count // 2
        low_lanes = [lane for i in range(half_count) for lane in (i, i + self.lane_count)]
        high_lanes = [lane + half_count for lane in low_lanes]
        for _ in range(self.lane_count.bit_length() - 1):
            pairs = zip(rows[:half_count], rows[half_count:], strict=True)
            rows = [self._shuffle_lanes(a, b, lanes) for a, b in pairs for lanes in (low_lanes, high_lanes)]
        return rows

    def reduce_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce the lanes of `vector` to a scalar with the binary operation `combine`."""
        while vector.type.count > 1:
            half_count = vector.type.count // 2
            low_half = self._shuffle_lanes(vector, vector, list(range(half_count)))
            high_half = self._shuffle_lanes(vector, vector, list(range(half_count, 2 * half_count)))
            vector = combine(low_half, high_half)
        return self.builder.extract_element(vector, _INT32(0))

    def reduce_rows(self, rows: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce a square matrix of vectors to one vector, whose lane i is the reduction of `rows[i]`."""
        even_lanes = list(range(0, 2 * self.lane_count, 2))
        odd_lanes = list(range(1, 2 * self.lane_count, 2))
        while len(rows) > 1:
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [
                combine(self._shuffle_lanes(a, b, even_lanes), self._shuffle_lanes(a, b, odd_lanes)) for a, b in pairs
            ]
        return rows[0]

    def _compute_address(self, pointer: Value, offset: Index) -> Value:
        return self.builder.bitcast(self.builder.gep(pointer, [offset.value]), self.vector_type.as_pointer())

    def _shuffle_lanes(self, a: Value, b: Value, lanes: list[int]) -> Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(lanes))(lanes))

    def _call_intrinsic(self, name: str, return_type: Any, arguments: list[Value]) -> Value:
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.builder.call(function, arguments)


def vector_intrinsic(emit_body: Callable[..., None]) -> Callable[..., None]:
    """Convert `emit_body(emitter, *arguments)` to an intrinsic that kernels call with `*arguments`.

    Arguments may be nested in tuples. The first must be a pointer, from `get_pointer` or `allocate_on_stack`, and
    determines the float type. `emit_body` receives integers as `Index` objects.
    """

    def infer_signature(typing_context: Any, *argument_types: Any) -> Any:
        def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
            first_type = argument_types[0]
            pointer_type = first_type[0] if isinstance(first_type, types.BaseTuple) else first_type
            emitter = Emitter(builder, context.get_value_type(pointer_type.dtype), pointer_type.dtype.bitwidth)
            emit_body(emitter, *_unpack_value(builder, values[0]))
            return context.get_dummy_value()

        return types.none(types.StarArgTuple.from_types(argument_types)), generate_ir

    return intrinsic(infer_signature)


def outlined_intrinsic(emit_body: Callable[..., None]) -> Callable[..., None]:
    """Like `vector_intrinsic`, but emit the body as a separate function that is never inlined into its caller."""
    if config.DISABLE_JIT:  # see kernels/vector_loops_numpy.py
        return functools.partial(emit_body, None)
    return vector_intrinsic(lambda emitter, *arguments: emitter.call_outlined(emit_body, *arguments))


def _unpack_value(builder: Any, value: Value) -> Any:
    """Convert LLVM aggregates to Python tuples, and 64-bit integers to `Index` objects."""
    if isinstance(value.type, ir.Aggregate):
        return tuple(_unpack_value(builder, member) for member in cgutils.unpack_tuple(builder, value))
    return Index(builder, value) if value.type == _INT64 else value


def _flatten_values(arguments: tuple[Any, ...]) -> Iterator[Value]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _flatten_values(argument)
        else:
            yield argument.value if isinstance(argument, Index) else argument


def _unflatten_values(template: Any, values: Iterator[Value], builder: Any) -> Any:
    """Arrange `values` in the nested tuple structure of `template`."""
    if isinstance(template, tuple):
        return tuple(_unflatten_values(member, values, builder) for member in template)
    return _unpack_value(builder, next(values))
