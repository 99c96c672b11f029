"""Dry runs, which let a hook observe a compiled call: the function runs eagerly first, and its effects are undone.

The compiled call then runs as it would without hooks, so its result is bitwise identical.
"""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.arrays import Array, get_base_id
from minigrad.autograd.hooks import Hook, is_dry_run, use_hooks
from minigrad.autograd.tensor import Tensor
from minigrad.compiler.arguments import Arguments, flatten_tree
from minigrad.compiler.attribute_names import COUNTER_VALUE
from minigrad.compiler.replay import Replay
from minigrad.snapshot import Snapshot

if TYPE_CHECKING:
    from minigrad.compiler.function import CompiledFunction


def perform_dry_run(
    function: CompiledFunction[..., Any], replay: Replay, arguments: Arguments, step: int, hooks: Sequence[Hook]
) -> None:
    """Run `step` eagerly for `hooks`, and undo it. An exception is suppressed, since the replay will raise it."""
    original_leaves = arguments.get_step_leaves(step)
    # The step may write to an array argument.
    copies = {id(leaf): leaf.copy() for leaf in original_leaves if isinstance(leaf, np.ndarray)}
    leaves = [copies.get(id(leaf), leaf) for leaf in original_leaves]
    with _save_step_state(replay, leaves), is_dry_run.set(True):
        outputs: list[Array] = []
        with use_hooks(*hooks), np.errstate(all="ignore"), suppress(Exception):
            outputs = collect_output_arrays(function.call_eagerly(arguments, leaves))
        for hook in hooks:
            hook.on_dry_run(function, outputs)


def collect_output_arrays(result: Any) -> list[Array]:
    """Return the arrays of the tensors in a compiled function's nested return value."""
    if type(result) is Tensor:
        return [result._array]
    leaves: list[Any] = []
    flatten_tree(result, leaves)
    return [leaf._array for leaf in leaves if leaf is not None]


def _save_step_state(replay: Replay, leaves: list[Any]) -> Snapshot:
    """Return a snapshot of all state that the recording lists as changed by the step."""
    recording = replay.recording
    snapshot = Snapshot()
    arrays = list(replay.written_external_arrays)
    externals = recording.external_tensors.values()
    captured_tensors = [external.tensor for external in externals if external.argument_index is None]
    copied_tensors = [*replay.get_copied_tensors(), *(leaf for leaf in leaves if isinstance(leaf, Tensor))]
    for tensor in (*captured_tensors, *copied_tensors):
        snapshot.save_namespace(vars(tensor))
        if type(tensor._grad) is np.ndarray and replay.copies_tensors:  # the step may scale the gradient in place
            arrays.append(tensor._grad)
    for tensor in copied_tensors:
        if tensor._is_aliased and get_base_id(tensor._array) not in replay.written_external_ids:
            arrays.append(tensor._array)
    snapshot.save_arrays(array for array in arrays if array.flags.writeable)
    for counter in recording.final_effects.counter_increments:
        snapshot.save_attribute(counter, COUNTER_VALUE)
    for effects in (*recording.partial_effects, recording.final_effects):
        for attribute, _ in effects.assigned_flags:
            get_value = attribute.make_getter()
            snapshot.add_restore_callback(functools.partial(attribute.set_value, get_value()))
        for group, _ in effects.assigned_lrs:
            snapshot.add_restore_callback(functools.partial(group.__setitem__, "lr", group["lr"]))
    if recording.is_guarded:  # a user-defined kernel may sample from numba's random streams
        snapshot.save_numba_random_state()
    return snapshot
