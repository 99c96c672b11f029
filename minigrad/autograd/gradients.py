"""Derivatives as return values: `grad` for tensors, and `value_and_grad`, `jacobian` and `hessian` for functions."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from minigrad.arrays import Array
from minigrad.autograd.grad_mode import enable_grad, is_grad_enabled, no_grad
from minigrad.autograd.hooks import step_hooks
from minigrad.autograd.tape import Identity, backpropagate, tape
from minigrad.autograd.tensor import (
    Operand,
    Tensor,
    as_float_tensor,
    as_tensor,
    get_array,
    make_initial_gradient,
    reject_torch_keywords,
)
from minigrad.kernels import copying

# The leaves of the enclosing calls to `_evaluate_at_leaf`, for detecting nested calls.
_outer_leaves: ContextVar[tuple[Tensor, ...]] = ContextVar("outer_leaves", default=())


@overload
def grad(output: Tensor, inputs: Tensor, grad: Operand | None = None) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def grad(output: Tensor, inputs: Iterable[Tensor], grad: Operand | None = None) -> tuple[Tensor, ...]: ...
@reject_torch_keywords
def grad(output: Tensor, inputs: Tensor | Iterable[Tensor], grad: Operand | None = None) -> Any:
    """Return the gradient of `output` with respect to `inputs`, without changing any `.grad`.

    The results are on the tape, so they can be differentiated again, through every built-in op, layer and loss.

    Args:
        output: The tensor to differentiate.
        inputs: One tensor or several, each of which must require grad.
        grad: A weight for each element of `output`. It is optional if `output` has one element.

    Returns:
        A tensor with the shape of the input, or a tuple of them for several inputs. An input that `output` does not
        depend on has a gradient of zeros.
    """
    if not isinstance(output, Tensor):
        raise TypeError(f"output must be a Tensor, got {type(output).__name__}")
    targets = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, Tensor) else [inputs]
    for index, x in enumerate(targets):
        if not (isinstance(x, Tensor) and x.requires_grad):
            raise ValueError(f"input {index} does not require grad: create it with mg.tensor(x, requires_grad=True)")
    if not (output.requires_grad or is_grad_enabled()):
        raise RuntimeError("under no_grad() the output has no tape to differentiate: use `with mg.enable_grad():`")
    output_grad: Any = make_initial_gradient(output, grad)
    for hook in step_hooks.get():
        hook.on_gradient(output, targets)
    if is_grad_enabled():
        if isinstance(grad, Tensor) and grad.requires_grad:  # `grad` may depend on the inputs too
            output_grad = as_tensor(grad, output.dtype).reshape(output.shape)
        else:
            output_grad = Tensor.from_array(output_grad)
    grads = backpropagate(output, output_grad, set(targets)) if output.requires_grad and targets else {}
    results = tuple(_wrap_gradient(grads[x] if x in grads else copying.full(x.shape, 0, x.dtype)) for x in targets)
    return results[0] if isinstance(inputs, Tensor) else results


def _wrap_gradient(gradient: Tensor | Array) -> Tensor:
    """Return a new tensor for `gradient`, on which `backward` works even if the gradient is a constant."""
    source = gradient if isinstance(gradient, Tensor) else Tensor.from_array(gradient)
    result = Tensor.from_array(source._array)
    if is_grad_enabled():
        Identity().append_to_tape([source], [source.requires_grad], [source._array], result)
    return result


@no_grad()
def compute_gradient_arrays(output: Tensor, inputs: Sequence[Tensor], weights: Operand | None = None) -> list[Array]:
    """Return the gradients that `grad` returns, as arrays. This is faster, because it records no tape."""
    if not output.requires_grad:
        return [np.zeros(x.shape, x.dtype) for x in inputs]
    return [gradient.data for gradient in grad(output, inputs, weights)]


def value_and_grad(f: Callable[..., Tensor]) -> Callable[..., tuple[float, Array]]:
    """Convert a scalar function of a tensor into a function from an array to `(value, gradient)`.

    The result suits `scipy.optimize.minimize(..., jac=True)`, and passes further arguments on to `f`. It returns a
    float and an array, which have no tape, so it raises `TypeError` if it is nested in another derivative.
    """

    def compute_value_and_grad(x: ArrayLike, *args: Any, **kwargs: Any) -> tuple[float, Array]:
        leaf, value = _evaluate_at_leaf(lambda leaf: check_scalar_result(f(leaf, *args, **kwargs)), x)
        return value.item(), compute_gradient_arrays(value, [leaf])[0]

    return compute_value_and_grad


def jacobian(f: Callable[[Tensor], Tensor], x: ArrayLike) -> Array:
    """Return the Jacobian of `f` at `x`, as an array of shape `f(x).shape + x.shape`.

    It takes one backward pass per element of `f(x)`, and cannot be nested in another derivative.
    """
    leaf, output = _evaluate_at_leaf(f, x)
    derivatives = np.empty(output.shape + leaf.shape, leaf.dtype)
    for index in np.ndindex(output.shape):
        weights = np.zeros(output.shape, output.dtype)
        weights[index] = 1
        (derivatives[index],) = compute_gradient_arrays(output, [leaf], weights)
    return derivatives


def hessian(f: Callable[[Tensor], Tensor], x: ArrayLike) -> Array:
    """Return the second derivatives of the scalar function `f` at `x`, as an array of shape `x.shape + x.shape`.

    It cannot be nested in another derivative.
    """
    return jacobian(lambda leaf: grad(check_scalar_result(f(leaf)), leaf), x)


def hvp(f: Callable[[Tensor], Tensor], x: ArrayLike, v: ArrayLike) -> Array:
    """Return the product of the Hessian of the scalar function `f` at `x` with `v`, which has the shape of `x`.

    It costs a few gradient evaluations, never forms the Hessian, and cannot be nested in another derivative.
    """
    leaf, gradient = _evaluate_at_leaf(lambda leaf: grad(check_scalar_result(f(leaf)), leaf), x)
    direction = get_array(np.asarray(v), "v")
    if direction.shape != leaf.shape:
        raise ValueError(f"v must have the shape of x, {leaf.shape}, got {direction.shape}")
    return compute_gradient_arrays(gradient, [leaf], direction)[0]


def _evaluate_at_leaf(f: Callable[[Tensor], Tensor], x: Operand) -> tuple[Tensor, Tensor]:
    """Return `x` as a new leaf, and `f` of that leaf. Raise if array results would disconnect an outer tape."""
    is_nested = isinstance(x, Tensor) and x.requires_grad and is_grad_enabled()
    leaf = Tensor(as_float_tensor(x), requires_grad=True)
    outer_leaves = _outer_leaves.get() if is_grad_enabled() else ()
    with _outer_leaves.set((*outer_leaves, leaf)), enable_grad():
        output = check_tensor_result(f(leaf))
    if is_nested or (outer_leaves and not set(outer_leaves).isdisjoint(tape(output))):
        raise TypeError(
            "value_and_grad, jacobian, hessian and hvp return arrays, which would drop the gradient of a tensor that "
            "this call depends on: use mg.grad to nest derivatives, or pass the tensor's .data"
        )
    return leaf, output


def check_tensor_result(value: object, name: str = "f") -> Tensor:
    """Return `value`, the result of the user's function `name`, or raise `TypeError` if it is not a tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must return a Tensor computed from its argument, got {type(value).__name__}")
    return value


def check_scalar_result(value: object) -> Tensor:
    """Return `value`, the result of the user's function, or raise if it is not a tensor of one element."""
    result = check_tensor_result(value)
    if result.size != 1:
        raise ValueError(f"f must return a scalar, got a tensor of shape {result.shape}")
    return result
