"""Gradient clipping by global norm."""

import math
from collections.abc import Iterable

from minigrad.autograd.tensor import Tensor
from minigrad.kernels import global_norm
from minigrad.runtime.launch import get_active_recorder
from minigrad.validation import Range

MAX_NORM_RANGE = Range(0, math.inf, "(]")


def clip_grad_norm(params: Tensor | Iterable[Tensor], max_norm: float) -> float:
    """Scale the gradients by a common factor, so that their global L2 norm is at most `max_norm`.

    Args:
        params: A parameter or several. Those whose `.grad` is None are skipped.
        max_norm: The maximum norm, greater than 0. It may be infinite.

    Returns:
        The global norm before clipping.

    Raises:
        ValueError: If `max_norm` is not a positive number.
    """
    max_norm = MAX_NORM_RANGE.check("max_norm", max_norm)
    parameters = [params] if isinstance(params, Tensor) else params
    grads = {}
    for parameter in parameters:
        grad = parameter.get_checked_grad()
        if grad is not None:
            grads[parameter] = grad
    norm = global_norm.compute_global_norm(list(grads.values()))
    for parameter, grad in grads.items():
        # Assign a new array, because two parameters may have been given the same `.grad` array.
        parameter.grad = global_norm.clip_by_global_norm(grad, norm, max_norm)
    recorder = get_active_recorder()
    return norm.item() if recorder is None else recorder.make_scalar_tracer(norm)
