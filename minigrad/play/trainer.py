"""The training loop for one model and its optimizer. `script_export.py` generates the same loop as source code."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import minigrad as mg
from minigrad.arrays import Array
from minigrad.play.config import RunConfig
from minigrad.play.datasets import Dataset
from minigrad.play.optimizers import OptimizerConfig
from minigrad.snapshot import Snapshot

_MAX_ELEMENTS_PER_SCAN = 2**20  # summed over the input batches of one `scan` call


class TrainingPhase(NamedTuple):
    """A range of consecutive steps with the same optimizer configuration and batch size."""

    first_step: int
    optimizer_config: OptimizerConfig
    batch_size: int | None
    is_new_optimizer: bool  # if False, the previous phase's optimizer continues with its state
    is_compiled: bool = True


class Metrics(NamedTuple):
    """The loss and, for classification, the accuracy on one split."""

    loss: float
    accuracy: float | None


@dataclass(frozen=True, eq=False)
class TrainerState:
    """The state from which a `Trainer` resumes with bitwise identical results, and the metrics at that step."""

    step: int
    weights: dict[str, Array]
    eval_weights: dict[str, Array]  # the same object as `weights`, unless the optimizer averages the weights
    optimizer_state: dict[str, Any]
    rng_state: Mapping[str, Any]
    phases: tuple[TrainingPhase, ...]  # the phases up to `step`
    training_metrics: Metrics  # of `eval_weights`
    test_metrics: Metrics


class Trainer:
    """Trains a new model with the optimizer `config.optimizers[trainer_index]`."""

    phase: TrainingPhase  # the phase of the next step
    _eager_step: Callable[..., Any]
    _compiled_step: Any

    def __init__(self, config: RunConfig, dataset: Dataset, trainer_index: int) -> None:
        self.dataset = dataset
        self.model = config.build_model(dataset)
        self.batch_rng = np.random.default_rng(config.seed)
        self.step = 0
        self.phases: tuple[TrainingPhase, ...] = ()
        first_phase = TrainingPhase(0, config.optimizers[trainer_index], config.batch_size, is_new_optimizer=True)
        self._start_phase(first_phase, None)

    def capture_state(self) -> TrainerState:
        """Copy the current state, and evaluate the model on both splits."""
        weights = self.model.state_dict()
        self.optimizer.eval()
        eval_weights = self.model.state_dict()
        training_metrics = self._compute_metrics(*self.dataset.training_sample)
        test_metrics = self._compute_metrics(*self.dataset.test_sample)
        self.optimizer.train()
        if all(map(np.array_equal, weights.values(), eval_weights.values(), strict=True)):
            eval_weights = weights
        return TrainerState(
            step=self.step,
            weights=weights,
            eval_weights=eval_weights,
            optimizer_state=self.optimizer.state_dict(),
            rng_state=self.batch_rng.bit_generator.state,
            phases=self.phases,
            training_metrics=training_metrics,
            test_metrics=test_metrics,
        )

    def restore_state(self, state: TrainerState, optimizer_config: OptimizerConfig, batch_size: int | None) -> None:
        """Restore `state`, and prepare to continue from it with `optimizer_config` and `batch_size`."""
        self.model.load_state_dict(state.weights)
        self.step = state.step
        self.phases = state.phases
        self.batch_rng.bit_generator.state = state.rng_state
        last_phase = state.phases[-1] if state.phases else None
        optimizer = None
        if last_phase and last_phase.optimizer_config.spec == optimizer_config.spec:
            optimizer = self._restore_optimizer(last_phase.optimizer_config, state.optimizer_state, optimizer_config)
        if last_phase and last_phase.optimizer_config == optimizer_config and last_phase.batch_size == batch_size:
            phase = last_phase
        else:
            phase = TrainingPhase(state.step, optimizer_config, batch_size, is_new_optimizer=optimizer is None)
        self._start_phase(phase, optimizer)

    def run_steps(self, step_count: int) -> None:
        """Train for `step_count` steps, compiled if the optimizer supports it."""
        start_time = time.perf_counter()
        row_indices = self._sample_row_indices(step_count)
        X = self.dataset.X[row_indices]
        y = self.dataset.y[row_indices]
        if self.phase.is_compiled:
            try:
                self._compiled_step.scan(X, y)
            except mg.CompileError:  # for example, LBFGS has data-dependent control flow
                self.phase = self.phase._replace(is_compiled=False)
        if not self.phase.is_compiled:
            for batch in zip(X, y, strict=True):
                self._eager_step(*batch)
        earlier_phases = [phase for phase in self.phases if phase.first_step < self.phase.first_step]
        self.phases = (*earlier_phases, self.phase)
        self.step += step_count
        self._seconds_per_step = (time.perf_counter() - start_time) / step_count

    def estimate_step_count(self, seconds: float) -> int:
        """Estimate how many steps take `seconds`, from the last `run_steps` call. The result is at least 1."""
        elements_per_batch = (self.phase.batch_size or len(self.dataset.X)) * self.dataset.X.shape[1]
        return max(1, min(int(seconds / self._seconds_per_step), _MAX_ELEMENTS_PER_SCAN // elements_per_batch))

    def peek_next_batch(self) -> tuple[Array, Array]:
        """Return the inputs and targets of the next step without advancing `batch_rng`."""
        with Snapshot() as snapshot:
            snapshot.save_contents(self.batch_rng)
            (row_indices,) = self._sample_row_indices(1)
        return self.dataset.X[row_indices], self.dataset.y[row_indices]

    def _sample_row_indices(self, step_count: int) -> Array:
        """Return indices of shape (step_count, batch size): sampled with replacement, or all rows for a full batch."""
        row_count = len(self.dataset.X)
        if self.phase.batch_size is None:
            return np.tile(np.arange(row_count), (step_count, 1))
        return self.batch_rng.integers(row_count, size=(step_count, self.phase.batch_size))

    def _start_phase(self, phase: TrainingPhase, optimizer: mg.optim.Optimizer | None) -> None:
        self.phase = phase
        self.optimizer = optimizer or phase.optimizer_config.build_optimizer(self.model.parameters())
        self._eager_step = _build_train_step(self.model, self.dataset.loss_function, self.optimizer)
        self._compiled_step = mg.compile(self._eager_step)
        self._seconds_per_step = math.inf

    def _restore_optimizer(
        self, old_config: OptimizerConfig, optimizer_state: dict[str, Any], new_config: OptimizerConfig
    ) -> mg.optim.Optimizer | None:
        """Return an optimizer with `optimizer_state` and the hyperparameters of `new_config`.

        Return None if assigning the hyperparameters as attributes fails, which a user-defined class may cause.
        """
        optimizer = old_config.build_optimizer(self.model.parameters())
        optimizer.load_state_dict(optimizer_state)
        if new_config == old_config:
            return optimizer
        with suppress(ValueError, AttributeError):
            for name, value in new_config.find_overrides(old_config.hyperparameters).items():
                setattr(optimizer, name, value)
        expected_optimizer = new_config.build_optimizer(self.model.parameters())
        return optimizer if repr(optimizer) == repr(expected_optimizer) else None

    def _compute_metrics(self, X: Array, y: Array) -> Metrics:
        with mg.no_grad():
            outputs = self.model(X)
        accuracy = float((outputs.data.argmax(axis=1) == y).mean()) if self.dataset.classes else None
        return Metrics(self.dataset.loss_function(outputs, y).item(), accuracy)


def _build_train_step(
    model: mg.nn.Module, loss_function: Callable[..., mg.Tensor], optimizer: mg.optim.Optimizer
) -> Callable[..., Any]:
    def train_step(x: Array, y: Array) -> Any:
        def compute_gradients() -> mg.Tensor:
            optimizer.zero_grad()
            loss = loss_function(model(x), y)
            loss.backward()
            return loss

        # SAM and LBFGS need a closure, to recompute the gradients at other weights.
        return optimizer.step(compute_gradients)

    return train_step
