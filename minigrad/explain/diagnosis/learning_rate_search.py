"""Short trial runs at other learning rates, from a run's initial weights and on its recorded batches."""

import math

import numpy as np

from minigrad import optim
from minigrad.autograd.tensor import Tensor
from minigrad.display.formatting import format_number, format_quantity
from minigrad.explain.diagnosis.context import DiagnosisContext, EvaluationSet, count_batch_rows
from minigrad.explain.dry_run import clone_optimizer
from minigrad.monitor.step_snapshots import StepSnapshot

MIN_TRIAL_STEPS = 20
MAX_TRIAL_STEPS = 200
# The compute budget of one trial, as weights × rows × steps.
TRIAL_BUDGET = 2e9
# The search covers factors up to 10 ** ±_MAX_EXPONENT.
_MAX_EXPONENT = 12

# Thresholds, as fractions of the baseline loss. The first two apply to a difference of losses, and UNTRAINED_LOSS to
# the loss itself.
SMALL_DIFFERENCE = 0.04
LARGE_DIFFERENCE = 0.1
UNTRAINED_LOSS = 0.8


class LearningRateSearch:
    """Trial runs in which the run's learning rates are multiplied by a factor.

    Trials are evaluated on batches that they did not train on, because a trial could memorize the few recorded ones.
    """

    def __init__(self, context: DiagnosisContext, evaluation_set: EvaluationSet | None = None) -> None:
        snapshots = list(context.snapshot_batches)
        batches = list(context.snapshot_batches.values())
        self.context = context
        self.initial_weights = snapshots[0].weights_before
        self.evaluation_set = evaluation_set or EvaluationSet(batches[1::4])
        self.training_batches = [batch for index, batch in enumerate(batches) if index % 4 != 1]
        self.optimizer, self.base_lrs = _select_trial_optimizer(context, snapshots)

        weight_count = sum(parameter.size for parameter in self.initial_weights.parameters)
        budget_steps = int(TRIAL_BUDGET / (count_batch_rows(snapshots[0]) * weight_count))
        run_steps = context.step_count - snapshots[0].step + 1
        self.step_count = max(MIN_TRIAL_STEPS, min(run_steps, budget_steps, MAX_TRIAL_STEPS))

        # The final loss of the actual run. Use the monitor, because `fit` rolls back an epoch that overflows.
        self.run_loss = math.inf
        if context.monitor is not None and context.monitor.is_finite:
            self.run_loss = self.evaluation_set.compute_loss("train_no_dropout")
        if evaluation_set is not None and evaluation_set.baseline.loss > 0:
            self.loss_scale = evaluation_set.baseline.loss
        else:
            self.loss_scale = context.loss_scale
        self._loss_by_factor: dict[float, float] = {}

    def find_best_factors(self, direction: int) -> tuple[float, float]:
        """Return the lowest and highest factors whose loss is near the best. Short trials favor the highest.

        `direction` is 1 to search factors above 1, and -1 to search factors below 1.
        """
        if self.optimizer is None:
            return 1.0, 1.0

        def get_loss(exponent: float) -> float:
            return self.get_trial_loss(10**exponent)

        exponent = 0.0
        exponents = [exponent]
        while abs(exponent) < _MAX_EXPONENT:
            exponent += direction
            exponents.append(exponent)
            best_loss = min(map(get_loss, exponents))
            # While no trial has learned anything, differences between them are noise, so continue downward.
            is_inconclusive = direction < 0 and best_loss > UNTRAINED_LOSS * self.loss_scale and exponent > -5
            if get_loss(exponent) > best_loss + LARGE_DIFFERENCE * self.loss_scale and not is_inconclusive:
                break

        best_exponent = min(exponents, key=get_loss)
        exponents += [best_exponent - 0.5, best_exponent + 0.5, direction / 2]
        exponents = [exponent for exponent in exponents if exponent * direction > 0]
        best_loss = min(map(get_loss, exponents))
        tolerance = min(SMALL_DIFFERENCE * self.loss_scale, (self.run_loss - best_loss) / 10)
        max_loss = max(best_loss + tolerance, best_loss)
        factors = [10**exponent for exponent in exponents if not get_loss(exponent) > max_loss]
        # From pretrained weights every small factor has a low loss, so limit the range to one decade.
        return max(min(factors), max(factors) / 10), max(factors)

    def get_trial_loss(self, factor: float) -> float:
        """Return the final loss of a trial from the initial weights. The result is cached."""
        if factor not in self._loss_by_factor:
            with self.context.use_weights(self.initial_weights):
                self._loss_by_factor[factor] = self.run_trial(factor)
        return self._loss_by_factor[factor]

    def run_trial(self, factor: float) -> float:
        """Train from the current weights with a reset optimizer. Return the evaluation loss, or inf on overflow."""
        if self.optimizer is None:
            return math.inf
        optimizer = clone_optimizer(self.optimizer, reset_state=True)
        for group, base_lr in zip(optimizer.param_groups, self.base_lrs, strict=True):
            group["lr"] = factor * base_lr

        def run_forward_backward() -> Tensor:
            optimizer.zero_grad()
            loss = batch.compute_loss("train")
            loss.backward()
            return loss

        for step in range(self.step_count):
            batch = self.training_batches[step % len(self.training_batches)]
            loss = optimizer.step(run_forward_backward) if optimizer.needs_closure else run_forward_backward()
            if not math.isfinite(float(loss)):
                return math.inf
            if not optimizer.needs_closure:
                optimizer.step()
        return self.evaluation_set.compute_loss("train_no_dropout")

    def describe_trial(self, factor: float) -> str:
        """Return two sentences that compare the trial at `factor` with the actual run."""
        run_result = f"reached {format_quantity(self.run_loss)}" if self.run_loss < math.inf else "ended in an overflow"
        has_schedule = len({tuple(snapshot.learning_rates) for snapshot in self.context.snapshot_batches}) > 1
        qualifier = " or less" if has_schedule else ""
        return (
            f"In a trial from the same initial weights at lr = {self._format_lr(factor)}, {self.step_count} steps "
            f"reached a loss of {format_quantity(self.get_trial_loss(factor))}. "
            f"At lr = {self._format_lr(1)}{qualifier}, "
            f"{self.context.step_count:,} steps {run_result}."
        )

    def format_recommendation(self, factor: float) -> str:
        """Return the advice to scale the learning rate by `factor`, without a final period."""
        if self.optimizer is None:
            return f"Multiply the learning rate by about {format_number(factor, 1)}"
        verb = "Raise" if factor > 1 else "Lower"
        text = f"{verb} the learning rate to about {self._format_lr(factor)}"
        if len(set(self.base_lrs)) > 1:
            text += ", scaling the other parameter groups in proportion"
        return text

    def _format_lr(self, factor: float) -> str:
        """Format the first nonzero learning rate times `factor`, rounded to one digit unless `factor` is 1."""
        lr = factor * next(base_lr for base_lr in self.base_lrs if base_lr)
        return format_number(lr if factor == 1 else float(format_number(lr, 1)), 3)


def _select_trial_optimizer(
    context: DiagnosisContext, snapshots: list[StepSnapshot]
) -> tuple[optim.Optimizer | None, list[float]]:
    """Return the optimizer and every group's peak learning rate, or (None, []) if trials are impossible."""
    optimizer = context.optimizer
    if optimizer is None or not context.has_optimizer_steps:
        return _infer_manual_sgd(context, snapshots[0])
    recorded_lrs = [
        snapshot.learning_rates for snapshot in snapshots if len(snapshot.learning_rates) == len(optimizer.param_groups)
    ]
    peak_lrs = np.max(recorded_lrs, axis=0).tolist() if recorded_lrs else [math.nan]
    return (optimizer, peak_lrs) if 0 < max(peak_lrs) < math.inf else (None, [])


def _infer_manual_sgd(context: DiagnosisContext, snapshot: StepSnapshot) -> tuple[optim.Optimizer | None, list[float]]:
    """Fit `w -= lr * g` to a manual update by least squares, and return the equivalent SGD if the fit is close."""
    old_values = snapshot.weights_before.parameters
    new_values = snapshot.weights_after.parameters
    updated_parameters = [
        parameter
        for parameter in old_values
        if parameter.requires_grad and not np.array_equal(old_values[parameter], new_values[parameter])
    ]
    if not updated_parameters:
        return None, []
    g, update = context.compute_gradient_and_update(snapshot, updated_parameters)
    lr = float(-update @ g / (g @ g))
    if lr > 0 and np.linalg.norm(update + lr * g) < 0.05 * np.linalg.norm(update):
        return optim.SGD(updated_parameters, lr=lr), [lr]
    return None, []
