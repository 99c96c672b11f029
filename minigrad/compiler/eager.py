"""Calling a compiled function's Python code directly, with return values of the same types as a replay's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.autograd.functions import stack
from minigrad.autograd.tensor import Tensor, get_array, is_tensor
from minigrad.compiler.arguments import Arguments, flatten_tree, unflatten_tree
from minigrad.compiler.tracers import ArrayTracer
from minigrad.runtime.launch import get_active_recorder


def run_eager_step(function: Callable[..., Any], arguments: Arguments, leaves: list[Any]) -> Any:
    """Call `function` on `leaves`, nested as in `arguments`, and convert each leaf of its result to a tensor."""
    if get_active_recorder() is not None:
        leaves = [ArrayTracer(leaf) if _is_numeric_array(leaf) and leaf.ndim else leaf for leaf in leaves]
    args, kwargs = unflatten_tree(arguments.structure, iter(leaves))
    outputs: list[Any] = []
    structure = flatten_tree(function(*args, **kwargs), outputs)
    return unflatten_tree(structure, map(_convert_output, outputs))


def stack_results(results: list[Any]) -> Any:
    """Stack the corresponding tensors in the nested return values of several steps along a new first axis."""
    leaves_by_step: list[list[Any]] = [[] for _ in results]
    structures = list(map(flatten_tree, results, leaves_by_step, strict=True))
    stacked_leaves = (None if leaves[0] is None else stack(leaves) for leaves in zip(*leaves_by_step, strict=True))
    return unflatten_tree(structures[0], stacked_leaves)


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _convert_output(value: Any) -> Tensor | None:
    """Return `value` as a tensor that no later in-place update can change."""
    if value is None:
        return None
    if not is_tensor(value):
        return Tensor(value, dtype=get_array(value).dtype)
    return value if value.op is not None else value.reshape(value.shape)
