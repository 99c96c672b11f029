"""Context managers that select how ops run. Each mode is local to the current thread."""

import functools
from collections.abc import Callable
from contextvars import ContextVar, Token
from typing import Any

from minigrad.runtime.launch import raise_if_recording, reference_mode_enabled

grad_enabled = ContextVar("grad_enabled", default=True)
# When true, `h += x` creates a new tensor although gradients are off, so evaluation computes what training does.
functional_inplace = ContextVar("functional_inplace", default=False)
# Inside `Module.use_eval_mode()`, the `training` flag of each submodule, keyed by the module's id.
local_training_flags: ContextVar[dict[int, bool] | None] = ContextVar("local_training_flags", default=None)

is_grad_enabled: Callable[[], bool] = grad_enabled.get


class ContextOverride:
    """Sets context variables for the duration of a `with` block, or of each call to a function that it decorates."""

    def __init__(self, *overrides: tuple[ContextVar[Any], object]) -> None:
        self.overrides = overrides
        self.token_stack: list[list[Token[Any]]] = []

    def __enter__(self) -> None:
        self.token_stack.append([variable.set(value) for variable, value in self.overrides])

    def __exit__(self, *_: object) -> None:
        for token in self.token_stack.pop():
            token.var.reset(token)

    def __call__[**Parameters, Result](self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def call_with_overrides(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            # A new instance per call, because calls may nest or come from several threads.
            with type(self)(*self.overrides):
                return function(*args, **kwargs)

        return call_with_overrides


class _ReferenceMode(ContextOverride):
    def __enter__(self) -> None:
        raise_if_recording("it enters reference_mode(), whose Python code would not run in a replay")
        super().__enter__()


def no_grad() -> ContextOverride:
    """Turn the tape off, in a `with` block or in a function decorated with `@mg.no_grad()`.

    Results do not require grad there, and `p *= 0.5` and similar operators modify a leaf in place.
    """
    return ContextOverride((grad_enabled, False), (functional_inplace, False))


def enable_grad() -> ContextOverride:
    """Turn the tape back on inside `no_grad()`, in a `with` block or as a decorator."""
    return ContextOverride((grad_enabled, True))


def reference_mode() -> ContextOverride:
    """Run ops and optimizers as ordinary Python, in a `with` block or as a decorator.

    Each op runs its `forward` and `backward` rule, and each optimizer its `update`, instead of a compiled kernel. A
    breakpoint or a `print` in those methods is reached. Compiled functions and `fit` run eagerly. Results equal those
    of the default mode up to rounding. Elementwise rules run once per element, so use a small model. In a
    user-defined formula, a `math` function raises where the kernel would give inf or NaN.

    Raises:
        CompileError: If the block is entered inside a compiled function that was called outside reference mode.
    """
    return _ReferenceMode((reference_mode_enabled, True))


def inference_mode() -> ContextOverride:
    """Turn the tape off for evaluating user code, but keep the meaning that `h += x` has with the tape on."""
    return ContextOverride((grad_enabled, False), (functional_inplace, True))
