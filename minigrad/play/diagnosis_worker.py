"""Computing the findings of `explain.watch` in a background thread, so that the run is not blocked.

A diagnosis takes up to a second, during which `explain.watch` loads other weights into the model. The worker therefore
repeats the run's steps on a replica of each trainer, whose results are bitwise identical.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from minigrad import explain
from minigrad.play.run import Run
from minigrad.play.timeline import Checkpoint, DiagnosisReport, TrainerRecord
from minigrad.play.trainer import Trainer

MIN_STEPS_FOR_DIAGNOSIS = 30
# A small model often starts on a loss plateau. These findings only report a lack of progress, so they need more steps.
_NO_PROGRESS_KINDS = ("no_better_than_baseline", "learning_rate_too_low")
_MIN_STEPS_FOR_NO_PROGRESS = 500
_MAX_DIAGNOSIS_INTERVAL_SECONDS = 4.0
_STARTUP_DELAY_SECONDS = 0.3  # so that workers do not compete for the CPU while the user adjusts a setting


class DiagnosisWorker:
    """Diagnoses the steps of `run` from `start_checkpoint` on. A seek or a configuration change needs a new worker.

    The worker thread calls `on_report` with the worker, the trainer index and the report.
    """

    def __init__(
        self, run: Run, start_checkpoint: Checkpoint, on_report: Callable[[DiagnosisWorker, int, DiagnosisReport], None]
    ) -> None:
        self.start_checkpoint = start_checkpoint
        self._config = run.config
        self._dataset = run.dataset
        self._on_report = on_report
        self._target_checkpoint = start_checkpoint
        self._is_paused = False
        self._is_canceled = False
        self._wakeup_event = threading.Event()
        self._replicas: dict[int, _TrainerReplica] = {}
        threading.Thread(target=self._run_loop, name="diagnosis", daemon=True).start()

    def set_target(self, checkpoint: Checkpoint, is_paused: bool) -> None:
        """Request a diagnosis up to `checkpoint`. If the run `is_paused`, report without waiting for more steps."""
        self._target_checkpoint = checkpoint
        self._is_paused = is_paused
        self._wakeup_event.set()

    def cancel(self) -> None:
        """Make the worker thread exit, without waiting for it."""
        self._is_canceled = True
        self._wakeup_event.set()

    @np.errstate(all="ignore")  # a diverging run overflows
    def _run_loop(self) -> None:
        time.sleep(_STARTUP_DELAY_SECONDS)
        while not self._is_canceled:
            self._wakeup_event.wait()
            self._wakeup_event.clear()
            for trainer_index, record in enumerate(self._target_checkpoint.records):
                start_step = self.start_checkpoint.records[trainer_index].state.step
                if record.failure:
                    with suppress(Exception):  # the run has already reported the user-defined optimizer's exception
                        self._diagnose_trainer(trainer_index, record)
                elif record.state.step - start_step >= MIN_STEPS_FOR_DIAGNOSIS:
                    self._diagnose_trainer(trainer_index, record)

    def _diagnose_trainer(self, trainer_index: int, record: TrainerRecord) -> None:
        if self._is_canceled:
            return
        if trainer_index not in self._replicas:
            self._replicas[trainer_index] = self._build_replica(trainer_index)
        replica = self._replicas[trainer_index]
        # `explain.watch` must also observe the step that failed.
        last_step = record.state.step + 1 if record.failure else record.state.step
        while replica.trainer.step < last_step and not self._is_canceled:
            replica.run_chunk(last_step)
        is_latest = record is self._target_checkpoint.records[trainer_index]
        is_final = bool(record.failure) or (self._is_paused and is_latest)
        if replica.is_diagnosis_due(is_final) and not self._is_canceled:
            self._on_report(self, trainer_index, DiagnosisReport(record.state.step, replica.compute_findings()))

    def _build_replica(self, trainer_index: int) -> _TrainerReplica:
        trainer = Trainer(self._config, self._dataset, trainer_index)
        start_state = self.start_checkpoint.records[trainer_index].state
        trainer.restore_state(start_state, self._config.optimizers[trainer_index], self._config.batch_size)
        return _TrainerReplica(trainer)


class _TrainerReplica:
    """A trainer whose steps `explain.watch` observes."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._watch = explain.watch(
            trainer.model, trainer.optimizer, loss=trainer.dataset.loss_function, validation=trainer.dataset.test_sample
        )
        self._diagnosed_step_count = 0
        self._last_diagnosis_time = time.monotonic()

    def run_chunk(self, last_step: int) -> None:
        """Train for about 50 ms, but not beyond `last_step`."""
        with self._watch:
            self.trainer.run_steps(min(last_step - self.trainer.step, self.trainer.estimate_step_count(0.05)))

    def is_diagnosis_due(self, is_final: bool) -> bool:
        """Return whether the step count has doubled, or has grown at all if `is_final` or the interval has elapsed."""
        if is_final or time.monotonic() - self._last_diagnosis_time > _MAX_DIAGNOSIS_INTERVAL_SECONDS:
            return self._watch.steps > self._diagnosed_step_count
        return self._watch.steps > 2 * self._diagnosed_step_count

    def compute_findings(self) -> list[explain.Finding]:
        """Diagnose the steps observed so far."""
        self._diagnosed_step_count = self._watch.steps
        findings = self._watch.findings
        self._last_diagnosis_time = time.monotonic()
        if self._diagnosed_step_count >= _MIN_STEPS_FOR_NO_PROGRESS:
            return list(findings)
        return [finding for finding in findings if finding.kind not in _NO_PROGRESS_KINDS]
