"""A recording as text: each kernel call as an assignment, with its size and its percentage of the step's time."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array, get_base_id
from minigrad.autograd.tensor import Tensor
from minigrad.compiler.arguments import Arguments
from minigrad.compiler.passes.dataflow import split_arguments
from minigrad.compiler.profiler import measure_call_seconds
from minigrad.compiler.replay import Replay
from minigrad.kernels.copying import _copy_strided, copy_flat
from minigrad.kernels.elementwise_loop import get_formula
from minigrad.kernels.gemm import gemm
from minigrad.kernels.gemm_microkernels import RELU, RELU_GRAD
from minigrad.kernels.matmul import GemmArguments
from minigrad.nn import Module
from minigrad.optim import Optimizer
from minigrad.runtime.fused_calls import ScratchBuffer, run_chain, run_sequence
from minigrad.runtime.launch import Call
from minigrad.runtime.staging import advance_counters, is_staging_call


class ListingLine(NamedTuple):
    """One kernel call in a `Listing`.

    Attributes:
        text: The call as an assignment. A fused call has one more line for each call that it contains. Parameters and
            optimizer state appear under their names. `t1` is a temporary array, whose name appears again where its
            memory is reused, `s1` is one block of a result inside an elementwise chain, and `a1` is any other array.
        size: For a matrix product, its rows, inner dimension and columns, such as `32x64x10`. For another call, the
            number of elements in its largest array, or an empty string.
        seconds: The estimated duration of the call on one thread.
    """

    text: str
    size: str
    seconds: float


@dataclass(repr=False)
class Listing:
    """The kernel calls of one step, as returned by a compiled function's `program`. It prints as two tables.

    Attributes:
        before: The calls as they were recorded.
        after: The calls that run, after the passes have fused and eliminated some.
    """

    before: list[ListingLine]
    after: list[ListingLine]

    def __repr__(self) -> str:
        return f"{_format_table('As recorded', self.before)}\n\n{_format_table('As it runs', self.after)}"


def build_listing(replay: Replay, arguments: Arguments) -> Listing:
    """Profile the unoptimized and the optimized calls of `replay` on `arguments`, and format them."""

    def build_lines(calls: Sequence[Call]) -> list[ListingLine]:
        formatter = _CallFormatter(replay)
        durations = measure_call_seconds(replay, calls, arguments)
        return [
            ListingLine(formatter.format_call(call), _format_size(call), seconds)
            for call, seconds in zip(calls, durations, strict=True)
        ]

    return Listing(build_lines(replay.unoptimized_calls), build_lines(replay.optimized_calls))


def _format_table(title: str, lines: list[ListingLine]) -> str:
    total_seconds = sum(line.seconds for line in lines)
    size_width = max((len(line.size) for line in lines), default=0)
    noun = "call" if len(lines) == 1 else "calls"
    rows = [f"{title}: {len(lines)} {noun}, {total_seconds * 1e6:,.1f} microseconds on one thread"]
    for text, size, seconds in lines:
        prefix = f"{seconds / (total_seconds or 1):6.1%}  {size:>{size_width}}  "
        indentation = " " * (len(prefix) + 2)
        rows.append(prefix + text.replace("\n", "\n" + indentation))
    return "\n".join(rows)


def _format_size(call: Call) -> str:
    if call.kernel is gemm:
        product = GemmArguments(*call.arguments)
        m, n = product.shape
        batch_size = product.batch_count
        k = len(product.a) // batch_size if product.transpose_a else product.a.shape[1]
        return f"{m}x{k}x{n}" if batch_size == 1 else f"{batch_size}x{m}x{k}x{n}"
    if call.kernel is run_chain:
        return str(call.arguments[0])
    sizes = [argument.size for argument in call.arguments if isinstance(argument, np.ndarray)]
    return "" if is_staging_call(call) or call.kernel is advance_counters or not sizes else str(max(sizes))


class _CallFormatter:
    """Formats calls as text, and numbers the unnamed arrays in order of first appearance."""

    def __init__(self, replay: Replay) -> None:
        self._buffers = replay.recording.buffers
        self._prefix_counts = collections.Counter[str]()
        # The display name of each allocation, by its id.
        self._names = dict(_find_parameter_names(list(replay.recording.scanner.visited.values())))
        self._names |= {get_base_id(array): f"argument {index}" for index, array in replay.input_buffers.items()}
        self._names |= {get_base_id(array): "learning rate" for _, array in replay.lr_buffers}
        self._names |= {get_base_id(array): f"result {index}" for index, array in enumerate(replay.output_buffers)}

    def format_call(self, call: Call) -> str:
        """Return `call` as an assignment, or as a heading and several assignments if it is fused."""
        if call.kernel in (run_chain, run_sequence):
            heading = "block by block:" if call.kernel is run_chain else "in one call:"
            inner_calls = [argument for argument in call.arguments if isinstance(argument, Call)]
            return "\n".join([heading, *(self.format_call(inner).replace("\n", "\n  ") for inner in inner_calls)])
        if call.kernel is gemm:
            return self._format_matmul(GemmArguments(*call.arguments))
        if call.kernel is advance_counters:
            return "count the step"
        if is_staging_call(call):
            return " = ".join(map(self._format_array, call.arguments[:2]))
        outputs, inputs = split_arguments(call)
        if call.kernel in (copy_flat, _copy_strided):
            expression = f"copy({self._format_arrays(inputs[:1])})"  # the other inputs describe the layout
        else:
            expression = f"{_get_kernel_name(call.kernel)}({self._format_arrays(inputs)})"
        targets = self._format_arrays(outputs)
        return f"{targets} = {expression}" if targets else expression

    def _format_array(self, array: Array | ScratchBuffer) -> str:
        if isinstance(array, ScratchBuffer):
            return f"s{array.buffer_id + 1}"
        allocation_id = get_base_id(array)
        if allocation_id not in self._names:
            if allocation_id not in self._buffers and array.size == 1:
                return f"{array.item():.6g}"
            prefix = "t" if allocation_id in self._buffers else "a"
            self._prefix_counts[prefix] += 1
            self._names[allocation_id] = f"{prefix}{self._prefix_counts[prefix]}"
        return self._names[allocation_id]

    def _format_arrays(self, arguments: Sequence[Any]) -> str:
        arrays = [argument for argument in arguments if isinstance(argument, np.ndarray | ScratchBuffer)]
        return ", ".join(map(self._format_array, arrays))

    def _format_matmul(self, product: GemmArguments) -> str:
        left = self._format_array(product.a) + (".T" if product.transpose_a else "")
        right = self._format_array(product.b) + (".T" if product.transpose_b else "")
        expression = f"{left} @ {right}"
        if not product.is_bias_free:
            expression += f" + {self._format_array(product.bias)}"
        if product.epilogue == RELU_GRAD:
            expression = f"where({self._format_array(product.gate)} > 0, {expression}, 0)"
        elif product.epilogue == RELU:
            expression = f"relu({expression})"
        return f"{self._format_array(product.c)} = {expression}"


def _get_kernel_name(kernel: Any) -> str:
    formula = get_formula(kernel)
    name = getattr(formula, "__qualname__", None) or getattr(formula or kernel, "__name__", "kernel")
    return name.rpartition("<locals>.")[2].removesuffix(".value").lstrip("_")


def _find_parameter_names(dependencies: list[Any]) -> Iterator[tuple[int, str]]:
    """Yield the allocation id and the name of each parameter and optimizer slot among `dependencies`.

    The names of each additional model get one more prime, because they may equal those of the first model.
    """
    parameter_lists = [value.named_parameters() for value in dependencies if isinstance(value, Module)]
    names: dict[Tensor, str] = {}
    suffix = ""
    for named_parameters in sorted(parameter_lists, key=len, reverse=True):
        new_names = {parameter: name + suffix for name, parameter in named_parameters if parameter not in names}
        if new_names:
            names |= new_names
            suffix += "'"
    for parameter, name in names.items():
        yield get_base_id(parameter._array), name
    groups = [group for value in dependencies if isinstance(value, Optimizer) for group in value.get_all_groups()]
    for group in groups:
        for parameter in names.keys() & group.states.keys():
            for slot_name, array in group.get_named_state(parameter).items():
                yield get_base_id(array), f"{slot_name}[{names[parameter]}]"
