"""`x[key]` with NumPy's semantics, implemented as a `Slice` followed by a `Take`."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from minigrad.arrays import INT64, Array
from minigrad.autograd.ops import BasicIndex, Broadcast, Reshape, Slice, Take, Transpose
from minigrad.autograd.tape import Operation
from minigrad.kernels import copying
from minigrad.kernels.indexing import compute_flat_indices
from minigrad.runtime.launch import raise_if_recording

if TYPE_CHECKING:
    from minigrad.autograd.tensor import Tensor

_FULL_SLICE = slice(None)


class _AdvancedIndex(NamedTuple):
    indices: Tensor
    original_axis: int  # the axis of the indexed tensor, for error messages


def is_basic_index(item: Any) -> bool:
    """Return whether this item of an index tuple produces a view in NumPy."""
    return item is None or item is ... or (isinstance(item, int | slice | np.integer) and not isinstance(item, bool))


def normalize_basic_index(items: Sequence[Any]) -> BasicIndex:
    """Return the index with integer slice bounds and an Ellipsis, with which NumPy never returns a scalar."""
    key = [_normalize_slice(item) if isinstance(item, slice) else item for item in items]
    return tuple(key) if ... in key else (*key, ...)


def _normalize_slice(item: slice) -> slice:
    bounds = (item.start, item.stop, item.step)
    if {int, type(None)}.issuperset(map(type, bounds)):
        return item
    return slice(*(bound if bound is None else operator.index(bound) for bound in bounds))


def index_tensor(x: Tensor, key: Any) -> Tensor:
    """Return `x[key]`."""
    items: Sequence[Any] = key if isinstance(key, tuple) else (key,)
    if all(map(is_basic_index, items)):
        return Slice(normalize_basic_index(items)).apply(x)

    items = [_convert_index_item(x, item) for item in items]
    ellipsis_axis_count = x.ndim - sum(map(_count_indexed_axes, items))
    if ellipsis_axis_count < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for a tensor of shape {x.shape}")

    # The slices are applied first. `advanced_indices` is keyed by axis of the sliced tensor.
    view_key: list[slice | None] = []
    advanced_indices: dict[int, _AdvancedIndex] = {}
    for item in items:
        axis = len(view_key) - view_key.count(None)
        if item is ...:
            view_key += [_FULL_SLICE] * ellipsis_axis_count
        elif item is None or isinstance(item, slice):
            view_key.append(item)
        else:
            index_tensors = _convert_mask(item, x, axis) if item.dtype == bool else [item]
            for offset, indices in enumerate(index_tensors):
                advanced_indices[len(view_key)] = _AdvancedIndex(indices, axis + offset)
                view_key.append(_FULL_SLICE if _count_indexed_axes(item) else None)
    if any(item != _FULL_SLICE for item in view_key):
        x = Slice(normalize_basic_index(view_key)).apply(x)
    result = _gather_elements(x, advanced_indices)

    # As in NumPy, the index axes replace the indexed axes if the advanced indices are adjacent, and otherwise lead.
    item_indices = [i for i, item in enumerate(items) if hasattr(item, "dtype")]
    are_adjacent = item_indices[-1] - item_indices[0] < len(item_indices)
    first_axis = min(advanced_indices)
    if first_axis == 0 or not are_adjacent:
        return result
    index_ndim = result.ndim - (x.ndim - len(advanced_indices))
    split_axis = index_ndim + first_axis
    axes = (*range(index_ndim, split_axis), *range(index_ndim), *range(split_axis, result.ndim))
    return Transpose(axes).apply(result)


def _gather_elements(x: Tensor, advanced_indices: dict[int, _AdvancedIndex]) -> Tensor:
    """Move the indexed axes to the front, flatten them into one, and take rows."""
    try:
        shape = np.broadcast_shapes(*(indices.shape for indices, _ in advanced_indices.values()))
    except ValueError as error:
        raise IndexError(f"the index arrays cannot be broadcast together: {error}") from None
    row_indices = x.from_array(copying.full(shape, 0, INT64))
    for axis, (indices, original_axis) in advanced_indices.items():
        if indices.ndim == 0 and 0 in shape:  # NumPy checks the bounds of a scalar index even if the result is empty
            FlatIndex(x.shape[axis], original_axis).apply(x.from_array(copying.full((), 0, INT64)), indices)
        if indices.shape != shape:
            indices = Broadcast(shape).apply(indices)
        row_indices = FlatIndex(x.shape[axis], original_axis).apply(row_indices, indices)
    if list(advanced_indices) != [0]:
        other_axes = [axis for axis in range(x.ndim) if axis not in advanced_indices]
        row_count = math.prod(x.shape[axis] for axis in advanced_indices)
        flattened_shape = (row_count, *(x.shape[axis] for axis in other_axes))
        x = Reshape(flattened_shape).apply(Transpose((*advanced_indices, *other_axes)).apply(x))
    return Take().apply(x, row_indices)


@dataclass(eq=False)
class FlatIndex(Operation):
    """outer_indices·size + indices, after checking `indices` against `size` and wrapping negative values."""

    size: int
    axis: int  # for error messages
    has_gradient = False

    def forward(self, outer_indices: Array, indices: Array) -> Array:
        return compute_flat_indices(outer_indices, indices, self.size, self.axis)


class RowwiseFlatIndex(FlatIndex):
    """A `FlatIndex` in which row i of `indices` selects from row i of the indexed array."""

    def forward(self, indices: Array) -> Array:  # type: ignore[override]
        return super().forward(np.arange(indices.size, dtype=INT64) // indices.shape[-1], indices)


def _convert_index_item(x: Tensor, item: Any) -> Any:
    """Convert integer indices to a tensor. A mask stays an array, because its values determine the result shape."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if not hasattr(item, "requires_grad"):
        is_empty_sequence = isinstance(item, list | tuple | range) and np.size(item) == 0
        item = np.asarray(item, INT64 if is_empty_sequence else None)
    if item.dtype.kind not in "biu":
        raise IndexError(
            f"an index must hold integers or booleans, got {item.dtype}: "
            "create it with dtype=np.int64 or dtype=bool, or use .astype"
        )
    if isinstance(item, np.ndarray) and item.dtype != bool:
        return x.from_array(copying.copy(item, INT64))
    return item


def _count_indexed_axes(item: Any) -> int:
    if item is None or item is ...:
        return 0
    return 1 if isinstance(item, slice) or item.dtype != bool else item.ndim


def _convert_mask(mask: Any, x: Tensor, axis: int) -> list[Tensor]:
    """Return the indices of the true elements of `mask`, as one tensor per axis."""
    if mask.shape != x.shape[axis : axis + mask.ndim]:
        raise IndexError(f"a mask of shape {mask.shape} does not match a tensor of shape {x.shape} at axis {axis}")
    if not isinstance(mask, np.ndarray):
        raise_if_recording("it indexes with a mask, which gives a shape that depends on values; use mg.where")
    return [x.from_array(copying.copy(indices)) for indices in np.atleast_1d(np.asarray(mask)).nonzero()]
