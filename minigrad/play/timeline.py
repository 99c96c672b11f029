"""A run's in-memory checkpoints, bounded in number and size, and spaced more densely at the start."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minigrad.explain import Finding
from minigrad.play.trainer import TrainerState

MAX_CHECKPOINTS = 150
MIN_CHECKPOINTS = 4  # retained even if they exceed `MAX_TIMELINE_BYTES`
MAX_TIMELINE_BYTES = 128 * 10**6


class DiagnosisReport(NamedTuple):
    """The findings of `explain.watch` for the steps up to `step`."""

    step: int
    findings: list[Finding]


@dataclass
class TrainerRecord:
    """One trainer's entry in a checkpoint. If `failure` is set, `state` is the last state before the failure."""

    state: TrainerState
    report: DiagnosisReport | None = None
    failure: str = ""


class Checkpoint:
    """The records of all trainers at one step. A failed trainer's record may be from an earlier step."""

    def __init__(self, records: list[TrainerRecord]) -> None:
        self.records = records
        self.step = max(record.state.step for record in records)
        self.byte_count = sum(_count_state_bytes(record.state) for record in records)


class Timeline:
    """Checkpoints in step order, and the index of the current one."""

    def __init__(self, initial_checkpoint: Checkpoint) -> None:
        self.checkpoints = [initial_checkpoint]
        self.current_index = 0

    @property
    def current_checkpoint(self) -> Checkpoint:
        """The checkpoint that the page shows, and from which training continues."""
        return self.checkpoints[self.current_index]

    def seek_step(self, step: int) -> None:
        """Make the checkpoint nearest to `step` current. Later checkpoints remain until one is added."""
        self.current_index = min(range(len(self.checkpoints)), key=lambda i: abs(self.checkpoints[i].step - step))

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Replace the checkpoints after the current one with `checkpoint`, and evict others to meet the limits."""
        if checkpoint.step == self.current_checkpoint.step:
            # The first new step failed, so the later checkpoints are not superseded.
            self.checkpoints[self.current_index] = checkpoint
            return
        self.checkpoints[self.current_index + 1 :] = [checkpoint]
        while len(self.checkpoints) > MIN_CHECKPOINTS and self._exceeds_limits():
            del self.checkpoints[self._find_eviction_index()]
        self.current_index = len(self.checkpoints) - 1

    def remove_second_trainer(self) -> None:
        """Remove the second trainer's record from every checkpoint."""
        current_step = self.current_checkpoint.step
        checkpoints = [Checkpoint(checkpoint.records[:1]) for checkpoint in self.checkpoints]
        # If the first trainer failed, several checkpoints now have the same step.
        self.checkpoints = list({checkpoint.step: checkpoint for checkpoint in checkpoints}.values())
        self.seek_step(current_step)

    def attach_report(self, trainer_index: int, report: DiagnosisReport) -> None:
        """Store `report` in that trainer's records from `report.step` on."""
        for checkpoint in self.checkpoints:
            record = checkpoint.records[trainer_index]
            if record.state.step >= report.step:
                record.report = report

    def _exceeds_limits(self) -> bool:
        if len(self.checkpoints) > MAX_CHECKPOINTS:
            return True
        return sum(checkpoint.byte_count for checkpoint in self.checkpoints) > MAX_TIMELINE_BYTES

    def _find_eviction_index(self) -> int:
        """Return the index of the checkpoint whose neighbors are closest, excluding the first and the latest eighth.

        Distance is measured in sqrt(step), because a model changes fastest early in training.
        """
        sqrt_steps = [math.sqrt(checkpoint.step) for checkpoint in self.checkpoints]
        candidate_indices = range(1, len(sqrt_steps) - 1 - len(sqrt_steps) // 8)
        return min(candidate_indices, key=lambda i: sqrt_steps[i + 1] - sqrt_steps[i - 1])


def _count_state_bytes(state: TrainerState) -> int:
    copy_count = 1 if state.eval_weights is state.weights else 2
    return copy_count * _count_array_bytes(state.weights) + _count_array_bytes(state.optimizer_state)


def _count_array_bytes(value: object) -> int:
    if isinstance(value, Mapping):
        return sum(map(_count_array_bytes, value.values()))
    if isinstance(value, list):
        return sum(map(_count_array_bytes, value))
    return value.nbytes if isinstance(value, np.ndarray) else 0
