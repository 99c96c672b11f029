"""The baseline loss: the loss of the best constant prediction, which ignores the inputs."""

import math
from collections.abc import Sequence

import numpy as np

from minigrad.autograd.gradients import compute_gradient_arrays
from minigrad.autograd.tape import tape
from minigrad.autograd.tensor import Tensor, broadcast_to
from minigrad.explain.batches import find_layer_outputs, get_layer_op, replay_tape, truncate_tape

_MAX_ITERATIONS = 100
# Convergence is measured over this many iterations.
_CONVERGENCE_WINDOW = 8
# Rprop multiplies a step size by the first factor while the gradient keeps its sign, and by the second when it flips.
_STEP_GROWTH = 1.4
_STEP_SHRINKAGE = 0.5


def compute_baseline_loss(losses: Sequence[Tensor]) -> float:
    """Minimize the mean of `losses` over a constant vector that replaces the last layer's output in every row.

    This replays the tapes, so it works for any loss function. It uses Rprop, which needs no learning rate. The result
    is NaN if the inputs also reach the loss by another path, or if the loss has no minimum.
    """
    outputs_per_loss = [_find_last_layer_outputs(loss) for loss in losses]
    output_shapes = {output.shape[-1:] for outputs in outputs_per_loss for output in outputs}
    if not all(outputs_per_loss) or len(output_shapes) != 1:
        return math.nan
    first_output = outputs_per_loss[0][0]
    constant = Tensor(np.zeros(first_output.shape[-1:]), requires_grad=True, dtype=first_output.dtype)

    step_sizes = np.ones(constant.shape)
    signs = np.zeros(constant.shape)
    best_loss = math.nan
    best_losses: list[float] = []
    for _ in range(_MAX_ITERATIONS):
        batch_losses = [
            replay_tape(loss, (), overrides={output: broadcast_to(constant, output.shape) for output in outputs})
            for loss, outputs in zip(losses, outputs_per_loss, strict=True)
        ]
        total_loss = sum(batch_losses[1:], batch_losses[0])
        best_loss = float(np.fmin(total_loss.item() / len(batch_losses), best_loss))
        best_losses.append(best_loss)

        previous_signs = signs
        signs = np.sign(np.nan_to_num(compute_gradient_arrays(total_loss, [constant])[0]))
        if len(best_losses) > _CONVERGENCE_WINDOW:
            improvement = best_losses[-_CONVERGENCE_WINDOW] - best_loss
            if improvement <= 1e-3 * abs(best_loss) and (previous_signs != signs).any():
                break
        sign_products = previous_signs * signs
        step_sizes[sign_products > 0] *= _STEP_GROWTH
        step_sizes[sign_products < 0] *= _STEP_SHRINKAGE
        constant.data -= step_sizes * signs
        signs[sign_products < 0] = 0  # prevents a step size from growing immediately after it shrank
    return best_loss if _has_converged(best_losses) else math.nan


def _has_converged(best_losses: list[float]) -> bool:
    """Return whether the loss reached a minimum.

    A loss without targets, such as that of a generator or a policy, keeps decreasing as the output grows.
    """
    final_loss = best_losses[-1]
    has_plateaued = abs(final_loss - best_losses[-_CONVERGENCE_WINDOW]) <= 0.01 * abs(final_loss)
    return has_plateaued and abs(final_loss) > 1e-9 * abs(best_losses[0])


def _find_last_layer_outputs(loss: Tensor) -> list[Tensor]:
    """Return the last layer's output for every forward pass in `loss`, or [] if another layer bypasses it."""
    layer_outputs = find_layer_outputs(tape(loss))
    if not layer_outputs:
        return []
    last_weight = get_layer_op(layer_outputs[-1]).inputs[1]
    last_outputs = [output for output in layer_outputs if get_layer_op(output).inputs[1] is last_weight]
    return last_outputs if find_layer_outputs(truncate_tape(loss, set(last_outputs))) == last_outputs else []
