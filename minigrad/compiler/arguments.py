"""Classification of a call's arguments into inputs and constants.

An input (a tensor, a numeric array or a float) is copied into the recording for each replay. A constant is part of the
cache key, so a different value selects a different recording.
"""

import enum
import functools
from collections import OrderedDict
from collections.abc import Container, Iterator
from types import MethodType, NoneType
from typing import Any, Literal, NamedTuple

import numpy as np

from minigrad.arrays import FLOAT32, FLOAT64, DType, Shape, is_supported_dtype
from minigrad.autograd.tensor import Tensor
from minigrad.introspection import FROZEN_DICT_TYPES

# None for a leaf. For a container, `(type, dict keys or None, *structures of the children)`.
type TreeStructure = tuple[Any, ...] | None
# "element" is one entry of a one-dimensional array that is scanned.
type InputKind = Literal["tensor", "array", "float", "element"]
type ConstantKey = tuple[type, Any]
type ArgumentKey = InputSpec | DuplicateInput | ConstantKey

# Constants of these types are compared by `repr` or with `==`. A tuple is compared by its items, and any other object
# by identity.
_TYPES_COMPARED_BY_REPR = (float, complex, np.generic, slice)
_TYPES_COMPARED_BY_EQUALITY = (NoneType, int, str, bytes, range, frozenset, np.dtype, enum.Enum, MethodType)
_COMMON_LEAF_TYPES = frozenset([np.ndarray, Tensor, float, int, bool])


def flatten_tree(tree: Any, leaves: list[Any]) -> TreeStructure:
    """Append the leaves of nested tuples, lists and dicts to `leaves`, and return the structure of `tree`."""
    tree_type = type(tree)
    if tree_type is tuple or tree_type is list or (isinstance(tree, tuple) and hasattr(tree_type, "_make")):
        keys = None
        children = tree
    elif tree_type is dict or tree_type is OrderedDict or tree_type in FROZEN_DICT_TYPES:
        keys = tuple(tree)
        children = tree.values()
    else:
        leaves.append(tree)
        return None
    # This runs on every cache lookup, so a flat container avoids the recursion.
    if _COMMON_LEAF_TYPES.issuperset(map(type, children)):
        leaves += children
        return (tree_type, keys) + (None,) * len(children)
    return (tree_type, keys, *[flatten_tree(child, leaves) for child in children])


def unflatten_tree(structure: TreeStructure, leaves: Iterator[Any]) -> Any:
    """Build the nested containers of `structure`, consuming one item of `leaves` for each leaf."""
    if structure is None:
        return next(leaves)
    tree_type, keys, *child_structures = structure
    children = [unflatten_tree(child_structure, leaves) for child_structure in child_structures]
    constructor: Any = getattr(tree_type, "_make", tree_type)
    return constructor(children if keys is None else zip(keys, children, strict=True))


class InputSpec(NamedTuple):
    """The properties of an input that a recording may depend on. For a scan, they describe one step's slice."""

    kind: InputKind
    shape: Shape
    dtype: DType
    requires_grad: bool = False
    is_leaf: bool = True


class DuplicateInput(NamedTuple):
    """An argument that is the same tensor or array as the earlier one at `first_index`."""

    first_index: int


_FLOAT32_SCALAR_SPEC = InputSpec("float", (), FLOAT32)
_FLOAT64_SPEC = InputSpec("float", (), FLOAT64)


class Arguments:
    """The flattened positional and keyword arguments of one call or scan. An argument index refers to `leaves`."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], is_scan: bool) -> None:
        self.leaves: list[Any] = []
        self.structure = (tuple, None, flatten_tree(args, self.leaves), flatten_tree(kwargs, self.leaves))
        self.is_scan = is_scan

    def is_flat(self) -> bool:
        """Return whether the call has no keyword arguments and no containers, so that `leaves` equals `args`."""
        flat_args_structure = (tuple, None) + (None,) * len(self.leaves)
        return self.structure == (tuple, None, flat_args_structure, (dict, ()))

    def is_sliced(self, leaf: Any) -> bool:
        """Return whether each step gets one slice of `leaf`. Others, such as a `Parameter`, are passed unchanged."""
        if not self.is_scan:
            return False
        if isinstance(leaf, np.ndarray):
            return leaf.dtype.kind in "biuf"
        return type(leaf) is Tensor or (isinstance(leaf, Tensor) and leaf.is_array_tracer and not leaf.is_scalar_tracer)

    def count_steps(self) -> int:
        """Return the number of steps of a scan: the length of the first axis of every sliced argument."""
        shapes = [leaf.shape for leaf in self.leaves if self.is_sliced(leaf)]
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise ValueError(f"scan expects arrays or tensors whose first axes have equal length, got shapes {shapes}")
        return shapes[0][0]

    def get_step_leaves(self, step: int) -> list[Any]:
        """Return the leaves that the function receives at `step` of a scan, or all leaves of a single call."""
        return [leaf[step] if self.is_sliced(leaf) else leaf for leaf in self.leaves]

    def compute_keys(
        self, constant_float_indices: Container[int], specialized_tensor_ids: Container[int]
    ) -> tuple[ArgumentKey, ...]:
        """Return the cache key of each leaf. The two parameters list floats and tensors to treat as constants."""
        keys: list[ArgumentKey] = []
        first_indices: dict[int, int] = {}
        for index, leaf in enumerate(self.leaves):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
                spec = _make_input_spec("array", leaf.shape, leaf.dtype, False, True, self.is_scan)
            elif type(leaf) is Tensor and (self.is_scan or id(leaf) not in specialized_tensor_ids):
                is_leaf = leaf.op is None
                spec = _make_input_spec("tensor", leaf.shape, leaf.dtype, leaf.requires_grad, is_leaf, self.is_scan)
            elif isinstance(leaf, float | np.float32) and index not in constant_float_indices:
                keys.append(_FLOAT64_SPEC if isinstance(leaf, float) else _FLOAT32_SCALAR_SPEC)
                continue
            else:
                keys.append(compute_constant_key(leaf))
                continue
            first_index = first_indices.setdefault(id(leaf), index)
            keys.append(spec if first_index == index else DuplicateInput(first_index))
        return tuple(keys)


@functools.lru_cache(maxsize=256)
def _make_input_spec(
    kind: InputKind, shape: Shape, dtype: DType, requires_grad: bool, is_leaf: bool, is_scan: bool
) -> InputSpec:
    if not is_supported_dtype(dtype):
        native_dtype = dtype.newbyteorder("=")
        dtype = native_dtype if is_supported_dtype(native_dtype) else FLOAT64
    if not is_scan:
        return InputSpec(kind, shape, dtype, requires_grad, is_leaf or not requires_grad)
    if kind == "array" and len(shape) == 1:
        kind = "element"
    return InputSpec(kind, shape[1:], dtype, requires_grad, not requires_grad)


def compute_constant_key(value: Any) -> ConstantKey:
    """Return a key that is equal only for interchangeable values.

    Unlike `==`, it distinguishes 1 from True and 0.0 from -0.0, and treats NaN as equal to NaN.
    """
    if isinstance(value, _TYPES_COMPARED_BY_REPR):
        return type(value), repr(value)
    if type(value) is tuple:
        return tuple, tuple(map(compute_constant_key, value))
    return type(value), value if isinstance(value, _TYPES_COMPARED_BY_EQUALITY) else id(value)


def is_compared_by_identity(value: Any) -> bool:
    """Return whether no other object can have the same constant key as `value`."""
    if value is None or type(value) is bool:
        return True
    return type(value) is not tuple and not isinstance(value, _TYPES_COMPARED_BY_REPR + _TYPES_COMPARED_BY_EQUALITY)
