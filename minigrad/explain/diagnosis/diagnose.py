"""The entry points that run all checks and order root causes before their symptoms."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from minigrad import nn
from minigrad.autograd.hooks import use_hooks
from minigrad.display.formatting import format_number, resolve_feature_names
from minigrad.explain.diagnosis import data_checks, loop_checks, network_checks, outcome_checks, overflow_checks
from minigrad.explain.diagnosis.context import DiagnosisContext
from minigrad.explain.diagnosis.curvature import measure_stability
from minigrad.explain.diagnosis.findings import Diagnosis, Finding
from minigrad.explain.diagnosis.learning_rate_checks import check_learning_rate
from minigrad.explain.dry_run import build_objective, clone_optimizer
from minigrad.monitor.monitor import Monitor
from minigrad.optim import Optimizer
from minigrad.train.objective import Loss, Objective
from minigrad.train.step import TrainingStep

# The trial run of `diagnose`, for optimizers without a fixed stability limit.
TRIAL_STEP_COUNT = 20
TRIAL_BATCH_SIZE = 128
# A training loss below this fraction of the baseline loss shows that gradient flow is sufficient.
LOW_LOSS_FRACTION = 0.25

_INACTIVE_UNIT_KINDS = {"dead_units", "saturated_units"}
_SYMPTOM_KINDS = {*_INACTIVE_UNIT_KINDS, "vanishing_gradients", "exploding_gradients", "not_finite"}

_NO_STEPS_SUMMARY = "No training step of this model was observed, so there is nothing to check."
_NO_SNAPSHOTS_SUMMARY = "No step could be recorded, so none was checked. Recording needs backward() on a scalar loss."
_STATIC_CHECKS_SUMMARY = "The inputs and the target are well scaled, units are active, and gradients reach every layer."


def diagnose(
    model: nn.Module,
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: Loss,
    optimizer: Optimizer,
    feature_names: Sequence[str] | None = None,
) -> Diagnosis:
    """Check a model, its data and its optimizer for problems that would prevent training, without modifying them.

    The model is evaluated at its current weights on up to 2,048 rows, in training mode but without dropout. For SGD
    and momentum, the learning rate is compared with the stability limit. Any other optimizer takes 20 trial steps,
    which are then undone. Use `watch` for the checks that need a training run.

    Args:
        model: The model to check.
        X: The training inputs.
        y: The training targets.
        loss: A function of `(prediction, target)`.
        optimizer: The optimizer that will train the model.
        feature_names: The names of the input columns. The default is a DataFrame's column names, or else the indices.

    Returns:
        A list of findings with the most likely root cause first. It is empty if no problem was detected.

    Raises:
        TypeError: If `loss` is not callable.
        ValueError: If `fit` would reject the data, or `feature_names` does not have one name per column.
    """
    objective = build_objective(model, X, y, loss, optimizer)
    names = resolve_feature_names(feature_names, X, objective.training.X[0].size)
    with DiagnosisContext(model, optimizer, objective, feature_names=names).activate() as context:
        return run_checks(context)


def run_checks(context: DiagnosisContext) -> Diagnosis:
    """Run every applicable check on an active context, in order from root causes to symptoms."""
    findings = Diagnosis()
    findings.skipped_checks_warning = context.skipped_checks_warning
    findings += loop_checks.check_parameter_updates(context)
    findings += loop_checks.check_gradient_reset(context)
    findings += loop_checks.check_update_direction(context)
    if not context.training_set.batches:
        findings.summary = _NO_SNAPSHOTS_SUMMARY if context.step_count else _NO_STEPS_SUMMARY
        return findings

    overflow_findings = list(overflow_checks.check_sudden_overflow(context))
    findings += overflow_findings
    has_loop_error = bool(findings)  # no learning rate would compensate for one of these
    findings += network_checks.check_double_softmax(context.initial_graphs[0])
    symmetry_findings = list(network_checks.check_weight_symmetry(context))
    findings += symmetry_findings
    findings += data_checks.check_data_scale(context)

    non_finite_findings = list(overflow_checks.check_finite_values(context.final_graphs))
    final_flow_findings = []
    if not non_finite_findings:
        final_flow_findings = network_checks.check_gradient_flow(context.final_graphs, context.layer_display_names)
    final_flow_kinds = {finding.kind for finding in final_flow_findings}
    is_underfitting = (
        bool(findings) or not context.final_evaluation.training.loss < LOW_LOSS_FRACTION * context.loss_scale
    )

    pre_training_summary = _STATIC_CHECKS_SUMMARY
    if context.snapshot_batches:
        # A gradient flow problem at initialization is irrelevant if the run recovered from it.
        initial_flow_findings = [
            finding
            for finding in network_checks.check_gradient_flow(context.initial_graphs, context.layer_display_names)
            if is_underfitting or finding.kind in final_flow_kinds
        ]
        findings += initial_flow_findings
        if not (has_loop_error or symmetry_findings or initial_flow_findings):
            findings += check_learning_rate(context, lost_gradient_flow=bool(final_flow_findings))
    elif not non_finite_findings:
        lr_findings, lr_summary = _check_next_steps(context, has_root_cause=bool(findings or final_flow_findings))
        findings += lr_findings
        findings += final_flow_findings
        pre_training_summary = f"{pre_training_summary} {lr_summary}".strip()
    if not overflow_findings:
        findings += non_finite_findings

    # Noisy targets give a converged model a high loss and small gradients. So a gradient magnitude problem is reported
    # alone only if the model also fails to beat the baseline.
    if final_flow_kinds.isdisjoint(_INACTIVE_UNIT_KINDS):
        is_underfitting &= outcome_checks.fails_baseline(context.training_set, context.final_evaluation.training)
    if findings or is_underfitting:
        reported_kinds = {finding.kind for finding in findings}
        findings += [finding for finding in final_flow_findings if finding.kind not in reported_kinds]

    findings += outcome_checks.check_outcome(context)
    for index in range(1, len(findings)):
        if _is_symptom_of(findings[index], findings[0]):
            findings[index] = findings[index].mark_as_symptom(findings[0])
    findings += loop_checks.check_evaluation_mode(context)
    findings.summary = _summarize_run(context) if context.snapshot_batches else pre_training_summary
    return findings


def _summarize_run(context: DiagnosisContext) -> str:
    """Return the summary of a monitored run without findings."""
    learning_rates = [
        snapshot.learning_rates[0]
        for snapshot in context.snapshot_batches
        if snapshot.learning_rates and snapshot.learning_rates[0] >= 0
    ]
    lr_text = ""
    if learning_rates and context.has_optimizer_steps:
        qualifier = "up to " if min(learning_rates) < max(learning_rates) else ""
        lr_text = f" of {qualifier}{format_number(max(learning_rates), 3)}"
    return (
        "Gradients were reset, every parameter was updated, and the data is well scaled. "
        f"The steps show no sign that the learning rate{lr_text} is far too high or too low."
    )


def _is_symptom_of(finding: Finding, root_cause: Finding) -> bool:
    if finding.kind == "no_better_than_baseline":
        return True
    return finding.kind in _SYMPTOM_KINDS and root_cause.kind not in _SYMPTOM_KINDS


def _check_next_steps(context: DiagnosisContext, has_root_cause: bool) -> tuple[list[Finding], str]:
    """Check the learning rate without a recorded run, and return the findings and a summary sentence.

    This uses the optimizer's stability limit if that is fixed, and otherwise a trial run.
    """
    objective = context.objective
    optimizer = context.optimizer
    if objective is None or optimizer is None:
        return [], ""
    stability = measure_stability(context)
    if stability is not None and stability.has_fixed_limit and stability.limit_ratio > 0:
        return list(stability.check_limit()), stability.description
    if has_root_cause:
        return [], ""
    with _run_trial_steps(context, objective, optimizer).activate() as trial_context:
        findings = list(check_learning_rate(trial_context, check_too_low=False))
    return (
        findings,
        f"{TRIAL_STEP_COUNT} trial steps of {optimizer.display_name} show no sign of too high a learning rate.",
    )


def _run_trial_steps(context: DiagnosisContext, objective: Objective, optimizer: Optimizer) -> DiagnosisContext:
    """Take monitored steps with a copy of `optimizer`, restore the weights, and return the context of that run."""
    optimizer_copy = clone_optimizer(optimizer, restore_peak_lr=True)
    monitor = Monitor(context.model, optimizer_copy)
    train_step = TrainingStep(objective, optimizer_copy, None)
    rng = np.random.default_rng(0)
    row_count = len(objective.training.X)
    with context.use_weights(), use_hooks(monitor):
        context.model.train(row_count > 1)
        optimizer_copy.train()
        monitor.measure_interval = 1
        monitor.bind_parameters()
        for _ in range(TRIAL_STEP_COUNT):
            if monitor.is_finite:
                train_step(rng.choice(row_count, min(row_count, TRIAL_BATCH_SIZE), replace=False))
        final_weights = monitor.copy_weights()
    return DiagnosisContext(context.model, optimizer_copy, objective, monitor=monitor, final_weights=final_weights)
