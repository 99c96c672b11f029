"""Checks of a run's final metrics: the comparison with the baseline, and overfitting."""

import math
from collections.abc import Iterator

from minigrad.display.formatting import format_quantity
from minigrad.explain.diagnosis.context import DiagnosisContext, EvaluationSet, Metrics
from minigrad.explain.diagnosis.findings import Finding

# A shorter run is not expected to beat the baseline.
MIN_STEP_COUNT = 30

# The remaining thresholds are fractions of the baseline loss. A model must beat the baseline by one of these margins.
DEFAULT_MARGIN = 0.05
WEAK_SIGNAL_MARGIN = 0.02  # if the training loss shows a small improvement too
CHANCE_MARGIN = 0.2  # if the training loss shows no improvement
# An increase of the validation loss above its minimum that indicates overfitting.
SIGNIFICANT_INCREASE = 0.05
# A significant difference between the training, validation and baseline losses.
SIGNIFICANT_MARGIN = 0.15


def compute_error_ratio(metrics: Metrics, baseline: Metrics) -> float:
    """Return the classification error rate relative to the baseline's, or 1 if that is undefined."""
    if metrics.accuracy is None or baseline.accuracy is None or baseline.accuracy == 1:
        return 1.0
    return (1 - metrics.accuracy) / (1 - baseline.accuracy)


def fails_baseline(evaluation_set: EvaluationSet, metrics: Metrics, margin: float = DEFAULT_MARGIN) -> bool:
    """Return whether `metrics` fails to improve on the baseline loss by the fraction `margin`."""
    baseline = evaluation_set.baseline
    # An overconfident classifier can have a high loss and still be accurate.
    if compute_error_ratio(metrics, baseline) < 0.5:
        return False
    margin_scale = 1 if evaluation_set.predictions is not None else 0.2  # smaller for an unrecognized loss
    return metrics.loss > baseline.loss - margin * abs(baseline.loss) * margin_scale


def check_outcome(context: DiagnosisContext) -> Iterator[Finding]:
    """Detect overfitting, or a model that is no better than the baseline. Yield at most one finding."""
    if context.step_count < MIN_STEP_COUNT or context.is_maximizing:
        return
    metrics = context.final_evaluation.validation or context.final_evaluation.training
    evaluation_set = context.validation_set or context.training_set
    overfitting_finding = _detect_overfitting(context)
    # If the monitor recorded only some passes of each step, those batches may be a biased sample.
    has_partial_batches = (
        context.objective is None and context.monitor is not None and context.monitor.has_truncated_step
    )

    if not fails_baseline(evaluation_set, metrics, _select_margin(context)):
        if overfitting_finding:
            yield overfitting_finding
    elif overfitting_finding and (
        _has_generalized(context) or compute_error_ratio(metrics, evaluation_set.baseline) < 0.75
    ):
        yield overfitting_finding
    elif context.validation_set or not has_partial_batches:
        yield _make_baseline_finding(context, metrics, evaluation_set.baseline)


def _select_margin(context: DiagnosisContext) -> float:
    """Return the required improvement over the baseline.

    A weak signal improves the training and validation losses similarly. Chance improves only the validation loss.
    """
    training_metrics = context.final_evaluation.training
    if context.validation_set is None or not fails_baseline(context.training_set, training_metrics, SIGNIFICANT_MARGIN):
        return DEFAULT_MARGIN
    return CHANCE_MARGIN if fails_baseline(context.training_set, training_metrics) else WEAK_SIGNAL_MARGIN


def _has_generalized(context: DiagnosisContext) -> bool:
    """Return whether the model beat the baseline at any step.

    The validation loss can decrease by chance, so the training loss must be low at the same step, if it is known.
    """
    assert context.validation_set is not None
    training_threshold = (1 - SIGNIFICANT_MARGIN) * context.training_set.baseline.loss
    validation_threshold = (1 - SIGNIFICANT_MARGIN) * context.validation_set.baseline.loss
    if not context.evaluations:
        _, best_loss = _find_best_validation_loss(context)
        return best_loss < validation_threshold
    return any(
        evaluation.validation is not None
        and evaluation.training.loss < training_threshold
        and evaluation.validation.loss < validation_threshold
        for evaluation in context.evaluations
    )


def _make_baseline_finding(context: DiagnosisContext, metrics: Metrics, baseline: Metrics) -> Finding:
    split_name = "validation" if context.validation_set else "training"
    evidence = (
        f"The {split_name} loss is {format_quantity(metrics.loss)}. "
        f"The best constant prediction, which ignores the inputs, has a loss of {format_quantity(baseline.loss)}."
    )
    if metrics.accuracy is not None:
        evidence += (
            f" The accuracy is {metrics.accuracy:.1%}, "
            f"and always predicting the majority class gives {baseline.accuracy:.1%}."
        )
    training_loss = context.final_evaluation.training.loss
    if context.validation_set and training_loss < (1 - SIGNIFICANT_MARGIN) * context.training_set.baseline.loss:
        evidence += (
            f" The training loss is {format_quantity(training_loss)}, so the model has only memorized the training set."
        )

    groups = context.optimizer.param_groups if context.optimizer else ()
    decay_advice = "lower the weight decay, " if any(group.get("weight_decay") for group in groups) else ""
    remedy = (
        "Check that the rows of X and y are still aligned: shuffle both with the same permutation, and preprocess all "
        f"rows identically. If they are, {decay_advice}train for longer, use a larger model, "
        "or add more informative features."
    )
    return Finding("no_better_than_baseline", evidence, remedy)


def _detect_overfitting(context: DiagnosisContext) -> Finding | None:
    final_evaluation = context.final_evaluation
    if context.validation_set is None or final_evaluation.validation is None:
        return None
    baseline_loss = context.validation_set.baseline.loss
    if not baseline_loss > 0:
        return None

    # A loss that is summed, or divided for gradient accumulation, has a different scale from the validation loss.
    scale_ratio = baseline_loss / context.training_set.baseline.loss
    needs_rescaling = not 0.67 < scale_ratio < 1.5
    training_loss = final_evaluation.training.loss * (scale_ratio if needs_rescaling else 1)
    best_label, best_loss = _find_best_validation_loss(context)
    # Use the minimum of the latest values, so that one noisy step cannot trigger the finding.
    recent_losses = [evaluation.validation.loss for evaluation in context.evaluations[-2:] if evaluation.validation]
    validation_loss = min([final_evaluation.validation.loss, *recent_losses])

    has_increased = (
        validation_loss - best_loss > max(SIGNIFICANT_INCREASE * baseline_loss, 0.1 * best_loss)
        and validation_loss > 1.3 * training_loss
    )
    has_memorized = (
        validation_loss - training_loss > SIGNIFICANT_MARGIN * baseline_loss
        and validation_loss > 4 * training_loss
        and training_loss < SIGNIFICANT_MARGIN * baseline_loss
    )
    if not (0 <= training_loss < baseline_loss and validation_loss < math.inf and (has_increased or has_memorized)):
        return None

    scale_clause = " on the same scale" if needs_rescaling else ""
    evidence = (
        f"The validation loss is {format_quantity(final_evaluation.validation.loss)}, "
        f"but the training loss is {format_quantity(training_loss)}{scale_clause}."
    )
    remedy = "Train on more data."
    if has_increased:
        evidence += f" The validation loss was lowest after {best_label}, at {format_quantity(best_loss)}."
        remedy = f"Stop after {best_label}, as fit(patience=) would. To improve on that, train on more data."
    return Finding(
        "overfitting",
        f"{evidence} The model has fit noise in the training set.",
        f"{remedy} Weight decay, dropout or a smaller model can also help.",
    )


def _find_best_validation_loss(context: DiagnosisContext) -> tuple[str, float]:
    """Return a label such as "step 120" or "epoch 3" for the minimum validation loss, and that loss."""
    losses = {
        f"step {evaluation.step:,}": evaluation.validation.loss
        for evaluation in (*context.evaluations, context.final_evaluation)
        if evaluation.validation
    }
    history = context.history
    if not context.evaluations and history and history.best_epoch:
        losses[f"epoch {history.best_epoch:,}"] = history.val_loss[history.best_epoch - 1]
    return min(losses.items(), key=lambda item: item[1])
