"""`gradcheck`, which compares backward rules with finite differences."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array
from minigrad.autograd.functions import concatenate
from minigrad.autograd.grad_mode import enable_grad
from minigrad.autograd.gradients import check_tensor_result, compute_gradient_arrays, grad
from minigrad.autograd.tensor import Tensor, get_array
from minigrad.validation import check_integer


def gradcheck(
    f: Callable[..., Tensor],
    *arrays: ArrayLike,
    eps: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    order: int = 1,
) -> bool:
    """Compare the gradients of `f` with central differences, in float64, at every element of every array.

    An output of several elements is reduced with fixed random weights, because errors could cancel in a sum.

    Args:
        f: A function from one tensor per array to a tensor.
        arrays: The point at which to differentiate.
        eps: The step of the finite differences.
        rtol: The relative tolerance.
        atol: The absolute tolerance.
        order: The highest order of derivative to check.

    Returns:
        True.

    Raises:
        AssertionError: If a derivative is outside the tolerance. The message names the worst element.
    """
    if not arrays:
        raise ValueError("gradcheck requires at least one array to differentiate with respect to")
    leaves = [Tensor(array, requires_grad=True, dtype=np.float64) for array in arrays]
    for current_order in range(1, check_integer("order", order, 1) + 1):
        label = "gradient of" if current_order == 1 else f"derivative of order {current_order} with respect to"
        _check_gradient(f, leaves, eps, rtol, atol, label)
        f = _make_gradient_function(f)
    return True


def _make_output_weights(output: Tensor) -> Array:
    return np.random.default_rng(0).uniform(0.5, 1.5, output.shape) if output.size > 1 else np.ones(output.shape)


def _make_gradient_function(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a function that computes all gradients of `f` as one differentiable vector."""

    @enable_grad()
    def compute_gradients(*leaves: Tensor) -> Tensor:
        output = f(*leaves)
        weights = _make_output_weights(output)
        # `grad` runs the backward rules and `compute_gradient_arrays` their kernels, so the two are compared.
        tensor_grads = grad(output, leaves, weights)
        array_grads = compute_gradient_arrays(output, leaves, weights)
        for index, (array_grad, tensor_grad) in enumerate(zip(array_grads, tensor_grads, strict=True)):
            atol = 1e-9 * np.abs(array_grad).max(initial=1)
            if not np.allclose(array_grad, get_array(tensor_grad), rtol=1e-7, atol=atol):
                raise AssertionError(f"mg.grad and backward differ in the gradient of argument {index}")
        return concatenate([tensor_grad.flatten() for tensor_grad in tensor_grads])

    return compute_gradients


def _check_gradient(
    f: Callable[..., Tensor], leaves: list[Tensor], eps: float, rtol: float, atol: float, label: str
) -> None:
    with enable_grad():
        output = check_tensor_result(f(*leaves))
    if output.dtype != np.float64:
        raise ValueError(f"gradcheck requires f to compute in float64, got {output.dtype}")
    weights = _make_output_weights(output)
    gradients = compute_gradient_arrays(output, leaves, weights)

    max_error_ratio = 1.0
    message = ""
    for argument_index, (leaf, gradient) in enumerate(zip(leaves, gradients, strict=True)):
        for index in np.ndindex(leaf.shape):
            estimate, rounding_error = _compute_central_difference(lambda: f(*leaves), leaf.data, index, weights, eps)
            tolerance = atol + rtol * abs(estimate) + rounding_error + 1e-300
            error_ratio = abs(float(gradient[index]) - estimate) / tolerance
            if np.isnan(error_ratio):
                error_ratio = np.inf
            if error_ratio > max_error_ratio:
                max_error_ratio = error_ratio
                message = (
                    f"the {label} argument {argument_index} is worst at index {index}: "
                    f"backward gives {gradient[index]:.10g}, finite differences give {estimate:.10g}"
                )
    if message:
        raise AssertionError(message)


@enable_grad()  # f may compute gradients itself
@np.errstate(all="ignore")
def _compute_central_difference(
    evaluate_function: Callable[[], Tensor], x: Array, index: tuple[int, ...], weights: Array, eps: float
) -> tuple[float, float]:
    """Return the derivative of the weighted output with respect to x[index], and a bound on its rounding error."""
    center = x[index]
    step = max(eps, eps * 1e-3 * abs(center))  # the spacing of large floats may exceed eps
    upper_x = center + step
    lower_x = center - step
    x[index] = upper_x
    upper_output = evaluate_function().data.copy()
    x[index] = lower_x
    lower_output = evaluate_function().data.copy()
    x[index] = center
    rounding_error = 8 * np.finfo(np.float64).eps * np.sum(weights * np.abs(upper_output))
    width = upper_x - lower_x
    return float(np.sum(weights * (upper_output - lower_output)) / width), float(rounding_error / width)
