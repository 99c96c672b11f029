"""Snapshots of a few training steps, distributed over the run, in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from minigrad.autograd.tape import tape
from minigrad.autograd.tensor import Tensor, get_array
from minigrad.snapshot import ModelWeights

MAX_SNAPSHOT_COUNT = 32
MIN_SNAPSHOT_COUNT = 2
MAX_SNAPSHOT_BYTES = 2**27
# The first snapshots are evicted last, because a far too high learning rate shows in the first steps.
_PROTECTED_SNAPSHOT_COUNT = 3


@dataclass(eq=False)
class StepSnapshot:
    """The weights before and after one training step, with its losses and learning rates."""

    step: int  # Counted from 1.
    weights_before: ModelWeights
    weights_after: ModelWeights
    losses: list[Tensor]  # Each retains its tape. There are several if the step accumulated gradients.
    learning_rates: list[float]  # One per parameter group.

    @cached_property
    def nbytes(self) -> int:
        """The approximate memory use of the tapes and both copies of the weights."""
        tape_bytes = sum(get_array(tensor).nbytes for loss in self.losses for tensor in tape(loss))
        weight_bytes = sum(array.nbytes for array in self.weights_before.parameters.values())
        return tape_bytes + 2 * weight_bytes


class StepSnapshotList(list[StepSnapshot]):
    """Step snapshots in step order, limited by `MAX_SNAPSHOT_COUNT` and `MAX_SNAPSHOT_BYTES`."""

    def add_snapshot(self, snapshot: StepSnapshot) -> None:
        """Append `snapshot`. While a limit is exceeded, evict the snapshot that is closest to its neighbors."""
        self.append(snapshot)
        while len(self) > MIN_SNAPSHOT_COUNT and self._is_over_limit():
            del self[_select_eviction_index([stored_snapshot.step for stored_snapshot in self])]

    def _is_over_limit(self) -> bool:
        return len(self) > MAX_SNAPSHOT_COUNT or sum(snapshot.nbytes for snapshot in self) > MAX_SNAPSHOT_BYTES


def _select_eviction_index(steps: Sequence[int]) -> int:
    # The cube root retains more of the early steps, where a run changes fastest.
    scaled_steps = [step ** (1 / 3) for step in steps]
    candidate_indices = range(min(_PROTECTED_SNAPSHOT_COUNT, len(steps) - 2), len(steps) - 1)
    return min(candidate_indices, key=lambda i: scaled_steps[i + 1] - scaled_steps[i - 1])
