"""A training run: one or two trainers that step in lockstep, and can resume from any checkpoint."""

from dataclasses import replace

from minigrad import nn
from minigrad.play.config import RunConfig
from minigrad.play.datasets import Dataset
from minigrad.play.timeline import Checkpoint, Timeline, TrainerRecord
from minigrad.play.trainer import Trainer, TrainerState

# A trainer has diverged when its loss exceeds both this value and this multiple of the initial loss.
MIN_DIVERGENCE_LOSS = 1e12
MIN_DIVERGENCE_RATIO = 1000


class Run:
    """One trainer per optimizer in `config`, and their shared timeline."""

    def __init__(self, config: RunConfig, dataset: Dataset) -> None:
        config.check_limits(dataset)
        self.config = config
        self.dataset = dataset
        self.trainers = [Trainer(config, dataset, trainer_index) for trainer_index in range(len(config.optimizers))]
        self.timeline = Timeline(Checkpoint([TrainerRecord(trainer.capture_state()) for trainer in self.trainers]))
        # The checkpoint from which training started after the last seek or configuration change. None until it starts.
        self.start_checkpoint: Checkpoint | None = None
        initial_state = self.checkpoint.records[0].state
        initial_loss = max(initial_state.training_metrics.loss, initial_state.test_metrics.loss)
        self._max_loss = max(MIN_DIVERGENCE_LOSS, MIN_DIVERGENCE_RATIO * initial_loss)
        self._eval_model = config.build_model(dataset)

    @property
    def checkpoint(self) -> Checkpoint:
        """The current checkpoint."""
        return self.timeline.current_checkpoint

    @property
    def has_failed(self) -> bool:
        """Whether every trainer has diverged or raised an exception."""
        return all(record.failure for record in self.checkpoint.records)

    def load_eval_model(self, trainer_index: int) -> nn.MLP:
        """Return a model with that trainer's evaluation weights. The next call overwrites them."""
        self._eval_model.load_state_dict(self.checkpoint.records[trainer_index].state.eval_weights)
        return self._eval_model

    def update_config(self, config: RunConfig) -> None:
        """Use `config` from the current checkpoint on."""
        config.check_limits(self.dataset)
        if len(config.optimizers) < len(self.trainers):
            self.trainers.pop()
            self.timeline.remove_second_trainer()
        self.config = config
        self.seek_step(self.checkpoint.step)

    def seek_step(self, step: int) -> None:
        """Restore every trainer from the checkpoint nearest to `step`."""
        self.timeline.seek_step(step)
        self.start_checkpoint = None
        for trainer_index, record in enumerate(self.checkpoint.records):
            self._restore_trainer(trainer_index, record.state)

    def estimate_step_count(self, seconds: float) -> int:
        """Estimate how many steps take `seconds`, capped early in a run so that its first steps get checkpoints."""
        active_trainers = [trainer for trainer in self.trainers if trainer.step == self.checkpoint.step]
        step_counts = [trainer.estimate_step_count(seconds / len(active_trainers)) for trainer in active_trainers]
        return min(1 + self.checkpoint.step // 8, *step_counts)

    def run_steps(self, step_count: int) -> None:
        """Train for `step_count` steps and add a checkpoint. A trainer that failed at an earlier step is skipped."""
        checkpoint = self.checkpoint
        if self.start_checkpoint is None:
            self.start_checkpoint = checkpoint
        records = []
        for trainer_index, record in enumerate(checkpoint.records):
            if record.state.step == checkpoint.step:
                records.append(self._advance_trainer(trainer_index, record, step_count))
            else:
                records.append(replace(record))
        self.timeline.add_checkpoint(Checkpoint(records))

    def _advance_trainer(self, trainer_index: int, record: TrainerRecord, step_count: int) -> TrainerRecord:
        """Train from `record` and return the new record. On failure, bisect the steps to find the last valid state."""
        trainer = self.trainers[trainer_index]
        next_step = record.state.step + 1
        try:
            trainer.run_steps(step_count)
            state = trainer.capture_state()
            if state.training_metrics.loss < self._max_loss and state.test_metrics.loss < self._max_loss:
                return TrainerRecord(state, record.report)
            failure = f"diverged at step {next_step:,}: the loss would exceed {self._max_loss:.0e} or be NaN"
        except Exception as error:  # a user-defined optimizer may raise any exception
            failure = f"stopped at step {next_step:,} with {type(error).__name__}: {error}"
        self._restore_trainer(trainer_index, record.state)
        if step_count == 1:
            return replace(record, failure=failure)
        midpoint_record = self._advance_trainer(trainer_index, record, step_count // 2)
        if midpoint_record.failure:
            return midpoint_record
        return self._advance_trainer(trainer_index, midpoint_record, step_count - step_count // 2)

    def _restore_trainer(self, trainer_index: int, state: TrainerState) -> None:
        self.trainers[trainer_index].restore_state(state, self.config.optimizers[trainer_index], self.config.batch_size)
