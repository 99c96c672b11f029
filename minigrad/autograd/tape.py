"""Reverse-mode differentiation: recording the tape, and backpropagating through it.

Each result stores the op that created it, and each op stores its inputs and a sequence number. Together they form the
tape. Backpropagation visits the ops in reverse order. Each op maps the gradient of its output to gradients of its
inputs, and a tensor that was used twice receives the sum. Backward rules consist of tensor ops, so they can be recorded
on the tape too, which gives higher derivatives.
"""

from __future__ import annotations  # `inspect.signature` could not evaluate `Tensor` otherwise

import copy
import heapq
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence, Set
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.grad_mode import grad_enabled, is_grad_enabled
from minigrad.autograd.hooks import op_hooks, suspend_op_hooks
from minigrad.kernels import copying
from minigrad.runtime.launch import is_reference_mode

if TYPE_CHECKING:
    from minigrad.autograd.tensor import Tensor

type Gradients = Sequence[Tensor | None]
type ArrayGradients = Sequence[Array | None]

_sequence_numbers = itertools.count()
# An aliased input up to this size is copied even if backward does not read it, so that graphs show its original value.
MAX_ALWAYS_COPIED_ELEMENTS = 16_384


class Operation:
    """An op: a forward rule on arrays and a backward rule on tensors. An instance records one application of it.

    `forward` and `backward` define the op, and `mg.reference_mode()` runs them. By default the engine calls
    `launch_forward` and `launch_backward`, which an op can override with equivalent kernels.

    Attributes:
        inputs: The input tensors.
        values: The input arrays, as passed to the forward rule.
        needs_grad: For each input, whether backward must compute its gradient.
        output: The array that the forward rule returned.
    """

    has_gradient: ClassVar[bool] = True
    is_view: ClassVar[bool] = False  # the output shares memory with the input
    uses_result: ClassVar[bool] = False  # backward receives the result after the inputs
    has_hidden_inputs: ClassVar[bool] = False  # the op depends on tensors that are not in `inputs`

    inputs: Sequence[Tensor] = ()
    needs_grad: Sequence[bool] = ()
    values: Sequence[Array]
    output: Array
    sequence_number: int
    can_launch_backward = True  # false if the forward kernel, whose intermediates backward would reuse, did not run

    @property
    def name(self) -> str:
        """The name of the op in traces and error messages."""
        return type(self).__name__

    # `*values: Any, **_: Any` lets a subclass declare its own parameters without a type error.
    def forward(self, *values: Any, **_: Any) -> Array:
        """Compute the output array from the input arrays."""
        raise NotImplementedError(f"{self.name} has no forward rule")

    def backward(self, grad: Any, *inputs: Any, **_: Any) -> Gradients:
        """Return one gradient per input, given the gradient of the output. It may be None if `needs_grad` is false."""
        raise NotImplementedError(f"{self.name} has no backward rule")

    def apply(self, *inputs: Tensor) -> Tensor:
        """Run the forward rule, and record this op on the tape if an input requires grad."""
        needs_grad = []
        values = []
        has_aliased_input = False
        for x in inputs:
            needs_grad.append(x.requires_grad)
            values.append(x._array)
            has_aliased_input |= x._is_aliased
        is_recorded = True in needs_grad and self.has_gradient and is_grad_enabled()

        # User code may overwrite an aliased array before backward runs, so the tape stores a copy.
        if is_recorded and has_aliased_input:
            for i, x in enumerate(inputs):
                if x._is_aliased and (values[i].size <= MAX_ALWAYS_COPIED_ELEMENTS or self.reads_input(i, needs_grad)):
                    values[i] = copying.copy(values[i])

        output = self.run_forward_rule(inputs, values) if is_reference_mode() else self.launch_forward(*values)
        if has_aliased_input and not is_recorded and self.is_view:
            output = copying.copy(output)

        result = inputs[0].from_array(output)
        if is_recorded:
            self.append_to_tape(inputs, needs_grad, values, result)
        for hook in op_hooks.get():
            hook.on_forward(self, inputs, values, result)
        return result

    def run_forward_rule(self, inputs: Sequence[Tensor], values: Sequence[Array]) -> Array:
        """Run the forward rule as ordinary Python, for reference mode."""
        with np.errstate(all="ignore"):  # kernels do not warn about inf and NaN either
            output = self.forward(*values)
        return np.asarray(output) if isinstance(output, np.generic) else output

    def append_to_tape(
        self, inputs: Sequence[Tensor], needs_grad: list[bool], values: Sequence[Array], result: Tensor
    ) -> None:
        """Append this op to the tape, as the creator of `result`."""
        self.inputs = inputs
        self.needs_grad = needs_grad
        self.values = values
        self.output = result._array
        self.sequence_number = next(_sequence_numbers)
        result.op = self
        result.requires_grad = True

    def backward_on_arrays(self, grad: Array, *values: Array) -> ArrayGradients:
        """Run the backward rule without recording it, and return the gradients as arrays."""
        arrays = (grad, *values, self.output) if self.uses_result else (grad, *values)
        input_grads = self.backward(*map(self.inputs[0].from_array, arrays))
        return [None if input_grad is None else input_grad._array for input_grad in input_grads]

    def backward_on_tape(self, grad: Tensor, result: Tensor) -> Gradients:
        """Run the backward rule on the tape, so that the gradients are differentiable."""
        arguments = list(map(_restore_saved_value, self.inputs, self.values, strict=True))
        if self.uses_result:
            arguments.append(_restore_saved_value(result, self.output))
        return self.backward(grad, *arguments)

    def launch_forward(self, *values: Any, **_: Any) -> Array:
        """Compute the same array as `forward`, using only calls that `mg.compile` can record."""
        return self.forward(*values)

    def launch_backward(self, grad: Array, *values: Any, **_: Any) -> ArrayGradients:
        """Compute the same gradients as `backward`, as arrays, with a kernel if the op has one."""
        return self.backward_on_arrays(grad, *values)

    def reads_input(self, index: int, needs_grad: Sequence[bool], /) -> bool:
        """Return whether backward reads the values of the input at `index`."""
        return True


class Identity(Operation):
    """Connects two tensors on the tape, and passes the gradient through unchanged."""

    def backward(self, grad: Tensor, x: Tensor) -> Gradients:
        return (grad,)


class Fused(Operation):
    """An op that `compose` defines in terms of other ops, and that a subclass implements with kernels."""

    def compose(self, *inputs: Any, **_: Any) -> Tensor:
        """Compute the result from the input tensors, using tensor ops."""
        raise NotImplementedError(f"{self.name} has no definition")

    def run_forward_rule(self, inputs: Sequence[Tensor], values: Sequence[Array]) -> Array:
        self.can_launch_backward = False
        with op_hooks.set(()):  # hooks observe this op, and not its components
            return self.compose(*map(inputs[0].from_array, values))._array

    def backward(self, grad: Tensor, *inputs: Tensor) -> Gradients:
        # Aliases make the inputs independent: one input may be the same tensor as another, or be computed from it.
        aliases = [make_alias(x, x._array) for x in inputs]
        targets = set(itertools.compress(aliases, self.needs_grad))
        for target in targets:
            target.requires_grad = True
        with grad_enabled.set(True):
            result = self.compose(*aliases)
        return list(map(backpropagate(result, grad, targets).get, aliases))


def make_alias(tensor: Tensor, value: Array) -> Tensor:
    """Return a new tensor that holds `value` and passes its gradient on to `tensor`."""
    alias = tensor.from_array(value)
    if tensor.requires_grad:
        Identity().append_to_tape([tensor], [True], [value], alias)
    return alias


def _restore_saved_value(tensor: Tensor, value: Array) -> Tensor:
    is_unchanged = tensor._array is value and not tensor._is_aliased
    return tensor if is_unchanged else make_alias(tensor, value)


def backpropagate(result: Tensor, grad: Any, targets: Set[Tensor] = frozenset()) -> dict[Tensor, Any]:
    """Return the gradients of `result`, keyed by tensor.

    Args:
        result: The tensor to differentiate.
        grad: The gradient of `result`. If it is a tensor, the returned gradients are differentiable tensors. If it is
            an array, they are arrays.
        targets: The tensors whose gradients are required. By default, all leaves and all tensors that retain grad.
    """
    descendants = targets
    if targets:
        earliest = min(map(_get_sequence_number, targets))
        descendants = find_descendants(targets, tape(result, since=earliest))
    is_differentiable = not isinstance(grad, np.ndarray)
    add_gradients: Callable[[Any, Any], Any] = operator.add if is_differentiable else result.add_gradients
    use_kernels = not (is_differentiable or op_hooks.get() or is_reference_mode())

    grads: dict[Tensor, Any] = {result: grad}
    # The heap yields the latest op first, so each gradient is complete before it is propagated. There is no recursion.
    pending = [] if result.op is None else [(0, 0, result, result.op)]
    while pending:
        _, _, tensor, op = heapq.heappop(pending)
        keep_grad = tensor.retains_grad or tensor in targets
        output_grad = grads[tensor] if keep_grad else grads.pop(tensor)
        if targets:
            pruned_op = _prune_op(op, tensor, descendants, targets)
            if pruned_op is None:
                continue
            op = pruned_op

        input_grads: Sequence[Any]
        if use_kernels and op.can_launch_backward:
            input_grads = op.launch_backward(output_grad, *op.values)
        elif is_differentiable:
            input_grads = op.backward_on_tape(output_grad, tensor)
        else:
            input_grads = _run_backward_with_hooks(op, output_grad, tensor)

        for x, needs_grad, input_grad in zip(op.inputs, op.needs_grad, input_grads):  # noqa: B905 (strict is slow)
            if not needs_grad or input_grad is None:
                continue
            if x in grads:
                input_grad = add_gradients(grads[x], input_grad)
            elif x.op is not None:
                heapq.heappush(pending, (-x.op.sequence_number, id(x), x, x.op))
            grads[x] = input_grad
    return grads


def _run_backward_with_hooks(op: Operation, grad: Array, result: Tensor) -> ArrayGradients:
    """Run the backward rule or its kernel, and report it to the op hooks as a single event."""
    use_rule = is_reference_mode() or not op.can_launch_backward
    run_backward = op.backward_on_arrays if use_rule else op.launch_backward
    if not op_hooks.get():
        return run_backward(grad, *op.values)
    with suspend_op_hooks():
        input_grads = run_backward(grad, *op.values)
    for hook in op_hooks.get():
        hook.on_backward(result.op or op, result, grad, input_grads)
    return input_grads


def tape(result: Tensor, since: int = -1) -> list[Tensor]:
    """List the tensors that `result` was computed from: the leaves, then the others in order of creation.

    Each tensor has an `.op`, with `.name`, `.inputs` and `.values`. A leaf's `.op` is None.

    Args:
        result: The last tensor of the list.
        since: The traversal stops at ops whose `sequence_number` is at most this.
    """
    tensors = [result]
    visited = {result}
    for tensor in tensors:
        if tensor.op is None or tensor.op.sequence_number <= since:
            continue
        for x in tensor.op.inputs:
            if x not in visited:
                visited.add(x)
                tensors.append(x)
    return sorted(tensors, key=_get_sequence_number)


def _get_sequence_number(tensor: Tensor) -> int:
    return -1 if tensor.op is None else tensor.op.sequence_number


# When only some gradients are required, the functions below skip the work for the others.


def find_descendants(targets: Set[Tensor], sorted_tensors: Iterable[Tensor]) -> set[Tensor]:
    """Return `targets`, and each of `sorted_tensors` that was computed from one of them."""
    descendants = set(targets)
    for tensor in sorted_tensors:
        op = tensor.op
        if op is not None and (op.has_hidden_inputs or not descendants.isdisjoint(op.inputs)):
            descendants.add(tensor)
    return descendants


def _prune_op(op: Operation, result: Tensor, descendants: Set[Tensor], targets: Set[Tensor]) -> Operation | None:
    """Return `op` with `needs_grad` restricted to the inputs in `descendants`, or None if no input remains."""
    needs_grad = list(map(operator.and_, op.needs_grad, map(descendants.__contains__, op.inputs), strict=True))
    if True not in needs_grad and not (op.has_hidden_inputs and targets != {result}):
        return None
    if needs_grad == op.needs_grad:
        return op
    # `copy.copy` costs as much as an op, so it is used only for a class with slots.
    pruned_op = copy.copy(op) if hasattr(op, "__slots__") else object.__new__(type(op))
    vars(pruned_op).update(vars(op), needs_grad=needs_grad)
    return pruned_op
