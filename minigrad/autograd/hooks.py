"""Hooks through which the monitor, the explainers and the compiler observe training. They are local to a thread."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar

from minigrad.arrays import Array
from minigrad.autograd.grad_mode import ContextOverride

if TYPE_CHECKING:
    from minigrad.autograd.tape import Operation
    from minigrad.autograd.tensor import Tensor
    from minigrad.nn import Module
    from minigrad.optim import Optimizer


class Hook:
    """Base class of all hooks. A subclass overrides the events that it needs.

    An op hook, with `observes_ops = True`, receives `on_forward` and `on_backward`, and makes compiled functions run
    eagerly. A step hook receives the other events, and adds no cost per op.
    """

    observes_ops: ClassVar[bool] = False

    def on_forward(self, op: Operation, inputs: Sequence[Tensor], values: Sequence[Array], result: Tensor, /) -> None:
        """Handle the result of an op's forward rule, whether or not the op is recorded on the tape."""

    def on_backward(self, op: Operation, result: Tensor, grad: Array, input_grads: Sequence[Array | None], /) -> None:
        """Handle the input gradients that an op has computed from `grad`, the gradient of `result`."""

    def on_gradient(self, loss: Tensor, targets: Sequence[Tensor] | None, /) -> None:
        """Handle the start of `loss.backward()`, with `targets=None`, or of `mg.grad(loss, targets)`."""

    def on_step(self, optimizer: Optimizer, /) -> None:
        """Handle the end of an optimizer step."""

    def on_training_mode(self, layer: Module, output: Tensor, /) -> None:
        """Handle the output of a layer that has applied training-only behavior, such as dropout."""

    # A replay runs no Python and emits no events. To observe one, a hook requests an eager dry run of that call.

    def count_skippable_calls(self, function: Any, /) -> int:
        """Return how many calls of the compiled `function` may run unobserved. 0 requests a dry run of the next."""
        raise NotImplementedError(f"{type(self).__name__} does not support compiled functions")

    def on_dry_run(self, function: Any, results: Sequence[Array], /) -> None:
        """Handle the end of a dry run of the compiled `function`, before its side effects are undone."""

    def on_compiled_calls(self, function: Any, results: Sequence[Array], call_count: int, /) -> None:
        """Handle the end of `call_count` replays of `function`. The results of a scan are stacked."""


op_hooks: ContextVar[tuple[Hook, ...]] = ContextVar("op_hooks", default=())
step_hooks: ContextVar[tuple[Hook, ...]] = ContextVar("step_hooks", default=())
is_dry_run = ContextVar("is_dry_run", default=False)


def _get_registry(hook: Hook) -> ContextVar[tuple[Hook, ...]]:
    return op_hooks if hook.observes_ops else step_hooks


def use_hooks(first_hook: Hook, *other_hooks: Hook) -> ContextOverride:
    """Return a context in which these hooks, which are all of one kind, replace the active hooks of that kind."""
    return ContextOverride((_get_registry(first_hook), (first_hook, *other_hooks)))


def suspend_op_hooks() -> ContextOverride:
    """Return a context in which no op hook is active."""
    return ContextOverride((op_hooks, ()))


def suspend_step_hooks() -> ContextOverride:
    """Return a context in which no step hook is active."""
    return ContextOverride((step_hooks, ()))


def add_hook(hook: Hook) -> None:
    """Activate `hook`, in addition to the active hooks, until `remove_hook` is called."""
    registry = _get_registry(hook)
    registry.set((*registry.get(), hook))


def remove_hook(hook: Hook) -> None:
    """Deactivate `hook`, if it is active."""
    registry = _get_registry(hook)
    registry.set(tuple(active_hook for active_hook in registry.get() if active_hook is not hook))
