"""`optimizer.eval()` and `optimizer.train()`: swapping evaluation weights and training weights in the parameters."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from minigrad.arrays import Array
from minigrad.autograd.grad_mode import no_grad
from minigrad.autograd.tensor import Tensor, conform_gradient
from minigrad.interrupts import defer_interrupts
from minigrad.optim.state import ParameterState, Slots
from minigrad.runtime.launch import raise_if_recording

if TYPE_CHECKING:
    from minigrad.optim.optimizer import Optimizer


class SavedWeights(NamedTuple):
    """One parameter's training weights, saved while it holds its evaluation weights."""

    weights: Array
    checksum: int  # of the evaluation weights, to detect a modification before `train()`


type TrainingWeights = dict[Tensor, SavedWeights]


def find_optimizers_with_eval_weights(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers in the wrapper chain of `optimizer` that override `evaluation_weights`."""
    return [member for member in optimizer.unwrap_chain() if _overrides_evaluation_weights(type(member))]


def _overrides_evaluation_weights(optimizer_class: type) -> bool:
    definition_count = sum("evaluation_weights" in vars(base) for base in optimizer_class.__mro__)
    return definition_count > 1


@contextmanager
def select_group(optimizer: Optimizer, group_index: int) -> Iterator[None]:
    """Make `optimizer.lr` and the other hyperparameter attributes read the group `group_index` within the block."""
    optimizer._group_index = group_index
    try:
        yield
    finally:
        del optimizer._group_index


@no_grad()
def compute_eval_weights(optimizer: Optimizer) -> dict[Tensor, Array]:
    """Return the evaluation weights of every updated parameter, from the outermost optimizer that defines them."""
    candidates = find_optimizers_with_eval_weights(optimizer)
    if not candidates:
        return {}
    outermost_optimizer = candidates[-1]
    weights = {}
    for group_index, group in enumerate(outermost_optimizer.hyperparameter_groups):
        with select_group(outermost_optimizer, group_index):
            for w, state in group.states.items():
                if state.t.value:
                    weights[w] = conform_gradient(outermost_optimizer.evaluation_weights(w, Slots(group, w)), w.data)
    return weights


@contextmanager
def suspend_eval_mode(optimizer: Optimizer) -> Iterator[None]:
    """Allow `step` to be recorded between `eval()` and `train()`, which is safe because recording reads no weights."""
    base_optimizer = optimizer.get_base_optimizer()
    training_weights = base_optimizer._training_weights
    base_optimizer._training_weights = None
    try:
        yield
    finally:
        base_optimizer._training_weights = training_weights


def load_eval_weights(optimizer: Optimizer) -> None:
    """Save the training weights, and copy the evaluation weights into the parameters."""
    raise_if_recording("it calls optimizer.eval(); do that between calls")
    if optimizer.is_evaluating:
        return
    eval_weights = compute_eval_weights(optimizer)
    with defer_interrupts():
        optimizer.get_base_optimizer()._training_weights = {
            w: SavedWeights(w.data.copy(), _compute_checksum(values)) for w, values in eval_weights.items()
        }
        for w, values in eval_weights.items():
            w.data[...] = values


def restore_training_weights(optimizer: Optimizer) -> None:
    """Undo `load_eval_weights`. A parameter that was modified in between keeps its value, and its average is reset."""
    raise_if_recording("it calls optimizer.train(); do that between calls")
    base_optimizer = optimizer.get_base_optimizer()
    if base_optimizer._training_weights is None:
        return
    groups = [
        group for member in find_optimizers_with_eval_weights(optimizer) for group in member.hyperparameter_groups
    ]
    with defer_interrupts():
        for w, saved_weights in base_optimizer._training_weights.items():
            if _compute_checksum(w.data) == saved_weights.checksum:
                w.data[...] = saved_weights.weights
            else:
                ParameterState([group for group in groups if w in group.states], w).clear()
        base_optimizer._training_weights = None


def _compute_checksum(array: Array) -> int:
    return zlib.crc32(array.tobytes())
