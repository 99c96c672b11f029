"""Detection of the first op that produces a NaN."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.hooks import Hook, use_hooks
from minigrad.autograd.tape import Operation
from minigrad.autograd.tensor import Tensor, get_array
from minigrad.display.formatting import format_number
from minigrad.runtime.launch import find_user_line


@contextmanager
def detect_nan() -> Iterator[None]:
    """Check the output of every op for NaN, in both the forward and the backward pass, inside a `with` block.

    `fit` and compiled functions run eagerly inside the block. A NaN in a branch that `where` discards is reported too.
    An infinity alone does not raise an error.

    Raises:
        FloatingPointError: At the first op that outputs a NaN. The message names the op, the calling line of user
            code, the range of the op's inputs and the first op that overflowed.
    """
    with use_hooks(_NanDetector()):
        yield


class _NanDetector(Hook):
    """An op hook that raises at the first NaN."""

    observes_ops = True

    def __init__(self) -> None:
        self.call_sites: WeakKeyDictionary[Operation, str] = WeakKeyDictionary()
        # An inf may be harmless, but most NaNs come from inf − inf or 0·inf, so the error names the first one.
        self.first_inf_message = ""

    def on_forward(self, op: Operation, inputs: Sequence[Tensor], values: Sequence[Array], result: Tensor) -> None:
        """Record the call site of `op`, which is off the stack by the backward pass, and check its output."""
        self.call_sites[op] = _format_call_site()
        self._check_output(op, "forward", _label_inputs(values), get_array(result))

    def on_backward(self, op: Operation, result: Tensor, grad: Array, input_grads: Sequence[Array | None]) -> None:
        """Check every required input gradient of `op`."""
        operands = _label_inputs(op.values) | {"the output gradient": grad}
        for input_grad, is_required in zip(input_grads, op.needs_grad, strict=True):
            if input_grad is not None and is_required:
                self._check_output(op, "backward", operands, input_grad)

    def _check_output(self, op: Operation, direction: str, operands: dict[str, Array], output: Array) -> None:
        if np.isfinite(output).all():
            return
        location = f"the {direction} pass of {op.name}{self.call_sites.get(op, '')}"
        if not np.isnan(output).any():
            if not self.first_inf_message:
                self.first_inf_message = f" The first inf came from {location}."
            return
        nan_operands = [label for label, array in operands.items() if np.isnan(array).any()]
        if nan_operands:
            cause = f"{nan_operands[0]} already contained NaN, so the source is the data, a parameter or the optimizer"
            raise FloatingPointError(f"NaN first reached {location}: {cause}.{self.first_inf_message}")
        ranges = "; ".join(f"{label} {_format_range(array)}" for label, array in operands.items() if array.size)
        raise FloatingPointError(f"NaN first appeared in {location}: {ranges}.{self.first_inf_message}")


def _label_inputs(values: Sequence[Array]) -> dict[str, Array]:
    return {f"input {index}": value for index, value in enumerate(values, start=1)}


def _format_range(array: Array) -> str:
    minimum = format_number(array.min())
    maximum = format_number(array.max())
    if array.size == 1:
        return f"is {minimum}"
    return f"has shape {array.shape} and ranges from {minimum} to {maximum}"


def _format_call_site() -> str:
    """Return the file and line of the innermost frame of user code, as a suffix for an error message."""
    call_site = find_user_line()
    if call_site is None:
        return ""
    return f", called from {call_site[0]}, line {call_site[1]}"
