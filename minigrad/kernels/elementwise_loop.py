"""Generate the kernels that apply a formula, which is a scalar function, to every element of their operands.

A formula has one kernel per *variant*. In a variant's bit mask, bit 0 is set if the call has options, and bit i + 1 is
set if operand i is a scalar.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array, DType
from minigrad.kernels.copying import as_contiguous
from minigrad.kernels.scalar_math import ZERO, Real, multiply_no_nan
from minigrad.runtime import jit
from minigrad.runtime.launch import Recorder, get_active_recorder, launch
from minigrad.runtime.threads import partition_elements

type Formula = Callable[..., Real]
type ElementwiseFunction = Callable[..., Array]

_KERNEL_TEMPLATE = """
def loop({parameters}):
    {scalar_loads}
    for i in range(out.size):
        out[i] = {result}
"""
# This wrapper accounts for most of the time of a small eager op, so it is generated too, without loops over operands.
_WRAPPER_TEMPLATE = """
def apply_formula(arrays, options=()):
    if (recorder := get_active_recorder()) is not None:
        return record_call(recorder, arrays, options)
    {operands} = arrays
    out = empty({shape}, dtype or x0.dtype)
    if {has_no_scalars} and not options:
        kernels[0](out.ravel(), {flat_operands})
    elif options:
        kernels[1 + {variant}](out.ravel(), {mixed_operands} tuple(map(x0.dtype.type, options)))
    else:
        kernels[{variant}](out.ravel(), {mixed_operands})
    return out
"""


@functools.cache
def build_elementwise_function(
    formula: Formula, operand_count: int, apply_chain_rule: bool = False, dtype: DType | None = None
) -> ElementwiseFunction:
    """Return a function `(arrays, options=())` that computes `formula(*elements, *options)` for every element.

    Args:
        formula: A scalar function.
        operand_count: The length of `arrays`. All have one dtype, and either have the output shape or are scalars.
        apply_chain_rule: If true, `arrays[0]` is the output gradient. It is not passed to `formula`, but multiplies
            the result.
        dtype: The output dtype, by default that of `arrays[0]`.
    """
    used_indices = _find_used_operands(formula, operand_count, apply_chain_rule)
    kernels = _KernelVariants(functools.partial(_build_kernel, formula, operand_count, apply_chain_rule))

    def record_call(recorder: Recorder, arrays: Sequence[Array], options: tuple[Any, ...]) -> Array:
        out = recorder.allocate_buffer(max(x.shape for x in arrays), dtype or arrays[0].dtype)
        operands = {index: _flatten_operand(arrays[index]) for index in used_indices}
        variant = bool(options) + sum(2 << index for index, x in operands.items() if not x.ndim)
        arguments: list[Any] = [out.ravel(), *operands.values()]
        if options:
            arguments.append(tuple(map(arrays[0].dtype.type, options)))
        launch(kernels[variant], tuple(arguments), 1, partition_elements, 2 * out.size)
        return out

    source = _WRAPPER_TEMPLATE.format(
        operands="".join(f"x{index}, " for index in range(operand_count)),
        shape=" or ".join(f"x{index}.shape" for index in range(operand_count)),
        has_no_scalars=" and ".join(f"x{index}.ndim" for index in used_indices) or "True",
        variant=" + ".join(f"(0 if x{index}.ndim else {2 << index})" for index in used_indices) or "0",
        flat_operands="".join(f"x{index}.ravel(), " for index in used_indices),
        mixed_operands="".join(f"x{index}.ravel() if x{index}.ndim else x{index}, " for index in used_indices),
    )
    namespace = {
        "get_active_recorder": get_active_recorder,
        "record_call": record_call,
        "empty": np.empty,
        "dtype": dtype,
        "kernels": kernels,
    }
    return jit.define_function(source, namespace, __file__)


def get_formula(kernel: Any) -> Formula | None:
    """Return the formula that an elementwise `kernel` was generated from, or None for any other kernel."""
    return getattr(kernel, "formula", None)


class _KernelVariants(dict[int, Callable[..., None]]):
    """The kernels of one formula by variant. A kernel is built at its first lookup."""

    def __init__(self, build_kernel: Callable[[int], Callable[..., None]]) -> None:
        self._build_kernel = build_kernel

    def __missing__(self, variant: int) -> Callable[..., None]:
        return self.setdefault(variant, self._build_kernel(variant))


def _flatten_operand(x: Array) -> Array:
    """Return a 0-D array if `x` is a scalar or a broadcast scalar, and otherwise a contiguous 1-D array."""
    if x.size > 1 and not any(x.strides):
        return x[(0,) * x.ndim + (...,)]
    return as_contiguous(x).ravel() if x.ndim else x


def _find_used_operands(formula: Formula, operand_count: int, apply_chain_rule: bool) -> list[int]:
    """Return the indices of the operands that the kernel reads.

    A derivative formula receives all inputs and the output. Those that it ignores need not be saved, or even computed.
    """
    first_index = int(apply_chain_rule)
    if not inspect.isfunction(formula) or formula.__code__.co_argcount < operand_count - first_index:
        return list(range(operand_count))
    referenced_names: set[object] = set()
    for instruction in dis.get_instructions(formula):  # of any opcode, because opcodes change between Python versions
        referenced_names.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    parameter_names = formula.__code__.co_varnames[: operand_count - first_index]
    indices = [index for index, name in enumerate(parameter_names, first_index) if name in referenced_names]
    return [0, *indices] if apply_chain_rule else indices


@functools.cache
def _build_kernel(formula: Formula, operand_count: int, apply_chain_rule: bool, variant: int) -> Callable[..., None]:
    used_indices = _find_used_operands(formula, operand_count, apply_chain_rule)
    parameters = ["out", *(f"x{index}" for index in used_indices)]
    scalar_loads = []
    formula_arguments = []
    for index in range(operand_count):
        if index not in used_indices:
            formula_arguments.append("ZERO")
        elif variant & (2 << index):
            scalar_loads.append(f"scalar{index} = x{index}[()]")
            formula_arguments.append(f"scalar{index}")
        else:
            formula_arguments.append(f"x{index}[i]")
    if variant & 1:
        parameters.append("options")
        formula_arguments.append("*options")
    if apply_chain_rule:
        result = f"multiply_no_nan({formula_arguments[0]}, formula({', '.join(formula_arguments[1:])}))"
    else:
        result = f"formula({', '.join(formula_arguments)})"
    source = _KERNEL_TEMPLATE.format(
        parameters=", ".join(parameters), scalar_loads="; ".join(scalar_loads), result=result
    )
    namespace = {"formula": jit.register_jitable(formula), "multiply_no_nan": multiply_no_nan, "ZERO": ZERO}
    kernel: Any = jit.define_kernel(source, namespace, formula)
    kernel.formula = formula
    return kernel
