"""Checks for NaN and infinite values in the loss and the gradients."""

from collections.abc import Iterator, Sequence

import numpy as np

from minigrad.autograd.tape import tape
from minigrad.autograd.tensor import Tensor
from minigrad.display.formatting import format_number, format_quantity
from minigrad.explain.diagnosis.context import DiagnosisContext, EvaluationSet
from minigrad.explain.diagnosis.findings import Finding
from minigrad.explain.graph import Graph

# A loss above this multiple of `loss_scale` counts as diverging.
_DIVERGENCE_FACTOR = 10


def check_sudden_overflow(context: DiagnosisContext) -> Iterator[Finding]:
    """Detect a loss that became non-finite without growing first, which excludes a high learning rate as the cause."""
    overflow = context.monitor.first_overflow if context.monitor else None
    if overflow is None:
        return
    if overflow.loss is not None and _has_non_finite_data(overflow.loss):
        yield Finding(
            "not_finite",
            f"The batch of step {overflow.step:,} contains NaN or inf, so its loss is {overflow.loss.item()}.",
            "Find the rows with np.isfinite(X) and np.isfinite(y), drop or impute them, and restart training.",
        )
    elif overflow.previous_loss < _DIVERGENCE_FACTOR * context.loss_scale and not _has_diverging_step(context):
        yield Finding(
            "not_finite",
            f"The loss was normal, at {format_quantity(overflow.previous_loss)}, "
            f"and became non-finite in step {overflow.step:,}.",
            "Check X and y with np.isfinite, and look for a log, a square root or a division with an argument of 0. "
            "`with explain.detect_nan():` around the loop identifies the op.",
        )


def _has_non_finite_data(loss: Tensor) -> bool:
    """Return whether a constant on the tape contains NaN or +inf while the parameters have not diverged.

    A mask can legitimately contain −inf. Diverged parameters can produce non-finite constants under `no_grad`.
    """
    constants = []
    parameter_values = []
    for tensor in tape(loss):
        if tensor.op is None:
            continue
        for source, value in zip(tensor.op.inputs, tensor.op.values, strict=True):
            if not source.requires_grad:
                constants.append(value)
            elif source.op is None:
                parameter_values.append(value)
    has_invalid_constant = any((np.isnan(value) | np.isposinf(value)).any() for value in constants)
    return has_invalid_constant and all(np.abs(value).max(initial=0) < 1e6 for value in parameter_values)


def _has_diverging_step(context: DiagnosisContext) -> bool:
    """Return whether a recorded step produced finite weights with a diverging loss."""
    for snapshot, batch in context.snapshot_batches.items():
        if all(np.isfinite(value).all() for value in snapshot.weights_after.parameters.values()):
            with context.use_weights(snapshot.weights_after):
                if EvaluationSet([batch]).compute_loss() > _DIVERGENCE_FACTOR * context.loss_scale:
                    return True
    return False


def check_finite_values(graphs: Sequence[Graph]) -> Iterator[Finding]:
    """Detect the first graph with a non-finite loss or parameter gradient, and name the op that caused it."""
    for graph in graphs:
        description = _describe_non_finite_source(graph)
        if description is None:
            continue
        parameter_values = [node.value for node in graph.nodes if node.op is None and node.grad is not None]
        max_weight = np.max([np.abs(value).max(initial=0) for value in parameter_values], initial=0)
        if max_weight < 1000:
            remedy = (
                "Keep that op's input within its domain, as in (x + 1e-8).sqrt(). "
                "`with explain.detect_nan():` identifies the source line."
            )
        else:
            remedy = "The weights have diverged. Reinitialize them, and train with a lower learning rate."
        yield Finding(
            "not_finite", f"{description}. The largest absolute weight is {format_number(max_weight, 3)}.", remedy
        )
        return


def _describe_non_finite_source(graph: Graph) -> str | None:
    """Return None if the loss and all leaf gradients are finite, since non-finite intermediates are then harmless."""
    value_nodes = [node for node in graph.nodes if not np.isfinite(node.value).all()]
    grad_nodes = [node for node in graph.nodes if node.grad is not None and not np.isfinite(node.grad).all()]
    loss_node = graph.nodes[-1]
    if loss_node in value_nodes:
        return f"The loss is {loss_node.value.item()}. In the forward pass, this starts at {value_nodes[0].definition}"
    if any(node.op is None for node in grad_nodes):
        consumer = next(node for node in reversed(graph.nodes) if grad_nodes[-1] in node.inputs)
        return f"The loss is finite, but a gradient is not. In the backward pass, this starts at {consumer.definition}"
    return None
