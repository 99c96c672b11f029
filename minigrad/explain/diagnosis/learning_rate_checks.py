"""Checks of the learning rate that work for any optimizer, because they measure the effect of its steps.

A step that is too large increases the loss, usually even on its own batch. Steps that are too small leave the loss
high. Either symptom is then confirmed by trial runs at other learning rates.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from minigrad.display.formatting import format_number, format_quantity
from minigrad.explain.diagnosis.context import DiagnosisContext, EvaluationSet, count_batch_rows
from minigrad.explain.diagnosis.findings import Finding
from minigrad.explain.diagnosis.learning_rate_search import (
    LARGE_DIFFERENCE,
    SMALL_DIFFERENCE,
    UNTRAINED_LOSS,
    LearningRateSearch,
)
from minigrad.explain.diagnosis.outcome_checks import MIN_STEP_COUNT, compute_error_ratio, fails_baseline
from minigrad.monitor.step_snapshots import StepSnapshot
from minigrad.snapshot import ModelWeights

# Loss levels as fractions of the baseline loss, which is close to the initial loss of a typical run.
NEGLIGIBLE_LOSS = 0.02
HIGH_LOSS = 0.25
VERY_HIGH_LOSS = 0.6
# With fewer recorded rows, trial runs favor a high learning rate that memorizes them.
_MIN_RELIABLE_ROWS = 64


class LossChange(NamedTuple):
    """The loss of an evaluation set before and after one recorded step."""

    snapshot: StepSnapshot
    evaluation_set: EvaluationSet
    old_loss: float
    new_loss: float

    @property
    def increase(self) -> float:
        """The change in the loss, which is negative if the step reduced it."""
        return self.new_loss - self.old_loss


def compute_interpolated_losses(
    evaluation_set: EvaluationSet, start_weights: ModelWeights, end_weights: ModelWeights, fractions: Sequence[float]
) -> list[float]:
    """Return the loss at `start + fraction * (end - start)` for every fraction. This overwrites the parameters."""
    losses = []
    for fraction in fractions:
        for parameter, start in start_weights.parameters.items():
            # Skip the product at 0, where a non-finite end value would give NaN.
            parameter.data[...] = start + fraction * (end_weights.parameters[parameter] - start) if fraction else start
        losses.append(evaluation_set.compute_loss("train"))
    return losses


def check_learning_rate(
    context: DiagnosisContext, lost_gradient_flow: bool = False, check_too_low: bool = True
) -> Iterator[Finding]:
    """Detect a learning rate that is too high or too low. Yield at most one finding.

    `lost_gradient_flow` means that `check_gradient_flow` fails at the final weights but not at the initial ones.
    """
    if len(context.snapshot_batches) < 2 or context.is_maximizing or context.monitor is None:
        return
    learning_rates = [lr for snapshot in context.snapshot_batches for lr in snapshot.learning_rates]
    if learning_rates and not any(learning_rates):
        yield Finding(
            "learning_rate_too_low",
            "The learning rate was 0 in every measured step.",
            "Set the optimizer's learning rate above 0, and check its schedule if it has one.",
        )
        return

    changes = _measure_loss_changes(context)
    search = LearningRateSearch(context)
    loss_scale = context.loss_scale
    overshoots = any(change.increase > LARGE_DIFFERENCE * loss_scale for change in changes)
    has_high_loss = search.run_loss > HIGH_LOSS * loss_scale
    has_remaining_loss = search.run_loss > NEGLIGIBLE_LOSS * loss_scale
    has_failed = search.run_loss == math.inf or fails_baseline(context.training_set, context.final_evaluation.training)
    is_degraded = has_failed or (lost_gradient_flow and has_remaining_loss)

    finding = None
    if overshoots or has_high_loss:
        finding = _confirm_too_high(search, changes, is_degraded, lost_gradient_flow)
    if finding is None and overshoots and context.validation_set and has_remaining_loss:
        finding = _confirm_too_high(LearningRateSearch(context, context.validation_set), changes, is_degraded)
    if finding is None and has_failed:
        finding = _detect_loss_spike(search, changes, spike_factor=10)
    if finding is None and has_failed:
        # Even a far too large step can reduce the loss of a very small batch, so measure other batches too.
        held_out_changes = _measure_loss_changes(context, search.evaluation_set)
        finding = _detect_loss_spike(search, held_out_changes, spike_factor=1.5 if lost_gradient_flow else 10)
    # If the monitor recorded only the first passes of each step, those batches may be a biased sample.
    can_be_too_low = check_too_low and context.step_count >= MIN_STEP_COUNT and not context.monitor.has_truncated_step
    if finding is None and has_high_loss and can_be_too_low:
        finding = _confirm_too_low(search, changes)
    if finding is not None:
        yield finding


def _measure_loss_changes(context: DiagnosisContext, evaluation_set: EvaluationSet | None = None) -> list[LossChange]:
    """Measure every recorded step on `evaluation_set`, or on its own batch. Omit steps that start at an overflow."""
    changes = []
    with context.use_weights():
        for snapshot, batch in context.snapshot_batches.items():
            step_set = evaluation_set or EvaluationSet([batch])
            old_loss, new_loss = compute_interpolated_losses(
                step_set, snapshot.weights_before, snapshot.weights_after, (0, 1)
            )
            if old_loss < math.inf:
                changes.append(LossChange(snapshot, step_set, old_loss, new_loss))
    return changes


def _find_largest_increase(changes: list[LossChange], loss_scale: float) -> LossChange:
    return max(changes, key=lambda change: change.increase / max(abs(change.old_loss), loss_scale))


def _describe_increases(changes: list[LossChange], loss_scale: float) -> str:
    largest_increase = _find_largest_increase(changes, loss_scale)
    increase_count = sum(change.new_loss > change.old_loss for change in changes)
    uses_shared_set = len(changes) > 1 and changes[0].evaluation_set is changes[-1].evaluation_set
    batch_description = "other batches" if uses_shared_set else "their own batch"
    return (
        f"{increase_count} of the {len(changes)} measured steps increased the loss on {batch_description}, such as "
        f"step {largest_increase.snapshot.step:,}, from {format_quantity(largest_increase.old_loss)} "
        f"to {format_quantity(largest_increase.new_loss)}."
    )


def _make_too_high_finding(evidence: str, recommendation: str) -> Finding:
    return Finding("learning_rate_too_high", evidence, f"{recommendation}, and restart training.")


def _confirm_too_high(
    search: LearningRateSearch, changes: list[LossChange], is_degraded: bool, lost_gradient_flow: bool = False
) -> Finding | None:
    """Return a finding if a short trial at a lower learning rate beats the full run.

    Unless the run `is_degraded`, the trial must also beat a trial at the run's own learning rate.
    """
    has_increases = any(change.new_loss > change.old_loss for change in changes)
    # Lost gradient flow is sufficient, because the steps that caused it may not have been measured.
    if not (has_increases or lost_gradient_flow):
        return None
    factor, _ = search.find_best_factors(direction=-1)
    reference_loss = search.run_loss if is_degraded else min(search.run_loss, search.get_trial_loss(1))
    threshold = min(search.run_loss / 1.3, reference_loss - SMALL_DIFFERENCE * search.loss_scale)
    if not search.get_trial_loss(factor) < threshold:
        return None

    if has_increases:
        symptom = _describe_increases(changes, search.context.loss_scale)
    else:
        symptom = "Gradients flowed normally at the initial weights, but not at the final weights."
    row_count = sum(map(count_batch_rows, search.context.snapshot_batches))
    recommended_factor = factor / 3 if row_count < _MIN_RELIABLE_ROWS else factor
    evidence = f"{symptom} {search.describe_trial(factor)}"
    return _make_too_high_finding(evidence, search.format_recommendation(recommended_factor))


def _detect_loss_spike(search: LearningRateSearch, changes: list[LossChange], spike_factor: float) -> Finding | None:
    """Return a finding if one step of a failed run multiplied the loss by more than `spike_factor`.

    The recommendation comes from the largest fraction of the first such step that does not increase the loss much.
    """
    context = search.context
    loss_scale = context.loss_scale

    def is_spike(change: LossChange) -> bool:
        return change.new_loss > spike_factor * max(change.old_loss, loss_scale)

    if not changes or not is_spike(_find_largest_increase(changes, loss_scale)):
        return None
    spike = next(filter(is_spike, changes))
    fractions = np.logspace(-10, -0.5, 20).tolist()
    with context.use_weights():
        losses = compute_interpolated_losses(
            spike.evaluation_set, spike.snapshot.weights_before, spike.snapshot.weights_after, fractions
        )
    max_loss = spike.old_loss + LARGE_DIFFERENCE * loss_scale
    stable_fractions = [fraction for fraction, loss in zip(fractions, losses, strict=True) if loss < max_loss]
    stable_fraction = max(stable_fractions, default=fractions[0])
    evidence = (
        f"{_describe_increases(changes, loss_scale)} "
        f"Step {spike.snapshot.step:,} is stable only up to {format_number(stable_fraction, 1)} times its size."
    )
    return _make_too_high_finding(evidence, search.format_recommendation(stable_fraction / 3))


def _confirm_too_low(search: LearningRateSearch, changes: list[LossChange]) -> Finding | None:
    """Return a finding if a much higher learning rate gives a much lower loss. A merely slow run is not reported."""
    context = search.context
    factor, max_factor = search.find_best_factors(direction=1)
    required_improvement = HIGH_LOSS * min(search.loss_scale, search.run_loss)
    threshold = min(search.run_loss - required_improvement, UNTRAINED_LOSS * search.loss_scale)

    if search.optimizer and context.has_optimizer_steps:
        midpoint = min(context.snapshot_batches, key=lambda snapshot: abs(2 * snapshot.step - context.step_count))
        midpoint_lr = max(midpoint.learning_rates)
        if midpoint_lr < max(search.base_lrs) / 100 and search.get_trial_loss(1) < threshold:
            return Finding(
                "learning_rate_too_low",
                f"By step {midpoint.step:,} the learning rate was only {format_number(midpoint_lr, 2)}. "
                f"{search.describe_trial(1)}",
                "Decay the learning rate more slowly: a schedule counts steps, not epochs.",
            )

    # The more progress the run made, the larger the factor must be.
    if compute_error_ratio(context.final_evaluation.training, context.training_set.baseline) < 0.15:
        required_factor = 200
    elif search.run_loss < VERY_HIGH_LOSS * search.loss_scale:
        required_factor = 70
    else:
        required_factor = 20
    if max_factor < required_factor or not search.get_trial_loss(factor) < threshold:
        return None

    # A few batches can be unrepresentative, for example if one class is rare, so confirm on the validation set.
    if context.validation_set and context.final_evaluation.validation:
        with context.use_weights(search.initial_weights):
            search.run_trial(factor)
            if not context.validation_set.compute_loss() < context.final_evaluation.validation.loss:
                return None
    median_change = float(np.median([abs(change.increase) for change in changes]))
    return Finding(
        "learning_rate_too_low",
        f"The median step changes the loss of its batch by only {format_number(median_change, 2)}. "
        f"{search.describe_trial(factor)}",
        f"{search.format_recommendation(factor)}.",
    )
