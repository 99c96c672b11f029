"""Checks of the training loop: gradient resets, parameter updates, update direction and module mode."""

from collections.abc import Iterator, Sequence

import numpy as np

from minigrad.autograd.tape import tape
from minigrad.autograd.tensor import Tensor
from minigrad.display.formatting import escape_unprintable, format_quantity
from minigrad.explain.batches import find_layer_outputs, get_layer_op
from minigrad.explain.diagnosis.context import DiagnosisContext, Metrics
from minigrad.explain.diagnosis.findings import Finding
from minigrad.monitor.monitor import Monitor
from minigrad.monitor.step_log import compute_global_norm

_MAX_LISTED_PARAMETERS = 6


def check_gradient_reset(context: DiagnosisContext) -> Iterator[Finding]:
    """Detect gradients that carry over from an earlier step. Accumulation within one step is not reported."""
    monitor = context.monitor
    if monitor is None:
        return
    snapshots = monitor.step_snapshots
    if len(snapshots) > 2 and snapshots[-1].losses[0] is snapshots[-2].losses[0]:
        yield Finding(
            "gradients_not_reset",
            "Every step calls backward() on the same loss tensor, so it uses the gradient at the initial weights.",
            "Compute the model's output and the loss inside the loop.",
        )
    if not monitor.stale_grad_counts:
        return
    stale_step_count = max(monitor.stale_grad_counts.values())
    # The first step cannot have a stale gradient.
    if stale_step_count < 2 or 3 * stale_step_count < monitor.measured_step_count - 1:
        return

    stale_parameters = [
        parameter for parameter, count in monitor.stale_grad_counts.items() if 2 * count >= stale_step_count
    ]
    trained_count = sum(
        parameter.requires_grad and parameter not in monitor.missing_grad_counts for parameter in monitor.parameters
    )
    location = ""
    if len(stale_parameters) < trained_count:
        location = f", in {_format_parameter_names(context, stale_parameters)}"
    if context.has_optimizer_steps:
        remedy = "Call optimizer.zero_grad() once for every optimizer.step(), before the next backward()."
    else:
        remedy = "Call model.zero_grad() once for every update, before the next backward()."
    yield Finding(
        "gradients_not_reset",
        f"In {stale_step_count} of the {monitor.measured_step_count} measured "
        "steps, backward() accumulated into a gradient "
        f"that an earlier step had already used{location}. Each update therefore uses the sum of all previous "
        "gradients, most of which are stale.",
        remedy,
    )


def check_parameter_updates(context: DiagnosisContext) -> Iterator[Finding]:
    """Detect trainable parameters that never change, and identify the cause."""
    monitor = context.monitor
    optimized_parameters = set(context.optimizer.parameters() if context.optimizer else ())
    trainable_parameters = [
        parameter for parameter in context.model.parameters() if parameter.requires_grad and parameter.size
    ]

    if monitor is None or monitor.initial_weights is None:
        unchanged_parameters = [
            parameter for parameter in trainable_parameters if parameter not in optimized_parameters
        ]
    else:
        initial_values = monitor.initial_weights.parameters
        unchanged_parameters = [
            parameter
            for parameter in trainable_parameters
            if parameter in initial_values and np.array_equal(initial_values[parameter], parameter.data)
        ]
        if 2 * monitor.discarded_grad_step_count > monitor.measured_step_count > 1:
            yield _make_update_finding(
                f"{monitor.backward_count:,} calls to backward() led to only {monitor.steps:,} steps. "
                "Most gradients were cleared before any step used them.",
                "Call optimizer.step() inside the loop over batches, after each backward().",
            )
        if not unchanged_parameters or not (monitor.steps or monitor.backward_count > 1):
            return
        finding = _find_missing_call(monitor, len(unchanged_parameters) == len(trainable_parameters))
        if finding is not None:
            yield finding
            return

    missing_parameters = [parameter for parameter in unchanged_parameters if parameter not in optimized_parameters]
    if context.optimizer is not None and missing_parameters:
        if optimized_parameters.isdisjoint(trainable_parameters):
            description = "any of this model's parameters"
        else:
            description = _format_parameter_names(context, missing_parameters)
        yield _make_update_finding(
            f"The optimizer does not contain {description}, so no step updates them.",
            "Create the optimizer from model.parameters() after all layers have been added. "
            "To freeze a parameter intentionally, set its requires_grad = False.",
        )
    elif monitor is not None and context.snapshot_batches:
        yield from _check_missing_gradients(context, monitor, unchanged_parameters)


def _find_missing_call(monitor: Monitor, is_model_unchanged: bool) -> Finding | None:
    """Return a finding if the loop never calls `backward` or `step` for this model."""
    if not monitor.backward_count:
        return _make_update_finding(
            f"optimizer.step() was called {monitor.steps:,} times, but backward() was never called, "
            "so there were no gradients.",
            "Call loss.backward() before optimizer.step().",
        )
    if not monitor.has_reached_model:
        return _make_update_finding(
            "backward() was called on a loss that does not depend on this model, so no weight has changed.",
            "If you created a new model, create a new optimizer and a new watch for it.",
        )
    if not monitor.steps and is_model_unchanged:
        return _make_update_finding(
            f"backward() was called {monitor.backward_count:,} times, but no step followed, and no weight has changed.",
            "Call optimizer.step(), including the parentheses, after loss.backward().",
        )
    return None


def _check_missing_gradients(
    context: DiagnosisContext, monitor: Monitor, unchanged_parameters: Sequence[Tensor]
) -> Iterator[Finding]:
    """Detect parameters that are disconnected from the loss, or whose gradient is cleared before the step."""
    nodes = [node for graph in context.initial_graphs for node in graph.nodes]
    names_with_grad = {node.name for node in nodes if node.grad is not None}
    names_with_nonzero_grad = {node.name for node in nodes if np.any(node.grad)}
    names = {
        parameter: escape_unprintable(monitor.parameter_names[parameter])
        for parameter in unchanged_parameters
        if parameter in monitor.parameter_names
    }
    disconnected_parameters = [parameter for parameter, name in names.items() if name not in names_with_grad]
    cleared_parameters = [
        parameter
        for parameter, name in names.items()
        if name in names_with_nonzero_grad and monitor.missing_grad_counts[parameter] == monitor.measured_step_count
    ]
    if disconnected_parameters:
        yield _make_update_finding(
            f"No gradient reaches {_format_parameter_names(context, disconnected_parameters)}, "
            "because the loss does not depend on them.",
            "Use every layer in forward, and do not use .detach(), .data or no_grad() between a layer and the loss. "
            "To exclude a parameter intentionally, set its requires_grad = False.",
        )
    elif cleared_parameters:
        yield _make_update_finding(
            f"backward() computed gradients for {_format_parameter_names(context, cleared_parameters)}, "
            "but they were cleared before the step.",
            "Use this order: optimizer.zero_grad(), loss.backward(), optimizer.step().",
        )


def check_update_direction(context: DiagnosisContext) -> Iterator[Finding]:
    """Detect a manual update with the wrong sign, from the cosine between the first updates and their gradients."""
    if not context.snapshot_batches or context.is_maximizing or context.has_optimizer_steps:
        return
    cosines = []
    for snapshot in list(context.snapshot_batches)[:2]:
        parameters = [parameter for parameter in snapshot.weights_before.parameters if parameter.requires_grad]
        gradient, update = context.compute_gradient_and_update(snapshot, parameters)
        norm_product = compute_global_norm([gradient]) * compute_global_norm([update])
        cosines.append(gradient @ update / (norm_product or np.inf))
    if min(cosines) > 0.5:
        yield Finding(
            "steps_go_uphill",
            "The updates point along the gradient, which is the direction in which the loss increases fastest.",
            "Subtract the update: p.data -= lr * p.grad.",
        )


def check_evaluation_mode(context: DiagnosisContext) -> Iterator[Finding]:
    """Detect a forward pass in training mode that was not followed by a backward pass."""
    monitor = context.monitor
    if monitor is None or len(monitor.step_snapshots) < 2:
        return
    unused_pass = monitor.mode_log.find_evaluation_pass(monitor.measured_step_count, _get_full_batch_size(monitor))
    if unused_pass is None:
        return

    layer = monitor.mode_log.tracked_layer
    if layer is not None and not layer.uses_batch_statistics:
        effect = "dropped units at random"
    else:
        effect = "normalized with the statistics of those rows and updated its running statistics"
    evidence = (
        f"After step {unused_pass.completed_steps:,}, the model ran on {unused_pass.row_count:,} "
        "rows, and no backward pass followed. "
        f"It was in training mode, so {escape_unprintable(type(layer).__name__)} {effect}."
    )
    if context.validation_set is not None and context.final_evaluation.validation is not None:
        with context.use_weights():
            train_mode_metrics = context.validation_set.compute_metrics("train")
        evidence += (
            f" The validation set has {_format_metrics(train_mode_metrics)} in training mode, "
            f"and {_format_metrics(context.final_evaluation.validation)} in evaluation mode."
        )
    yield Finding(
        "evaluated_in_training_mode",
        evidence,
        "Call model.eval() before evaluating, and model.train() before training resumes. model.predict(X) does both.",
    )


def _get_full_batch_size(monitor: Monitor) -> int | None:
    """Return the batch size if the first and last snapshots have the same inputs, as in full-batch training."""
    inputs = []
    for snapshot in (monitor.step_snapshots[0], monitor.step_snapshots[-1]):
        layer_outputs = find_layer_outputs(tape(snapshot.losses[0]))
        if not layer_outputs:
            return None
        inputs.append(get_layer_op(layer_outputs[0]).values[0])
    return len(inputs[0]) if np.array_equal(inputs[0], inputs[1]) else None


def _format_metrics(metrics: Metrics) -> str:
    text = f"a loss of {format_quantity(metrics.loss)}"
    if metrics.accuracy is not None:
        text += f" and {metrics.accuracy:.1%} accuracy"
    return text


def _make_update_finding(evidence: str, remedy: str) -> Finding:
    return Finding("parameters_not_updated", evidence, remedy)


def _format_parameter_names(context: DiagnosisContext, parameters: Sequence[Tensor]) -> str:
    name_by_parameter = {parameter: escape_unprintable(name) for name, parameter in context.model.named_parameters()}
    names = [name_by_parameter.get(parameter, "a parameter outside the model") for parameter in parameters]
    text = ", ".join(names[:_MAX_LISTED_PARAMETERS])
    if len(names) > _MAX_LISTED_PARAMETERS:
        text += f" and {len(names) - _MAX_LISTED_PARAMETERS:,} more"
    return text
