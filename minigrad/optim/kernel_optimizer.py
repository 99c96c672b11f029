"""`from_kernel`: an optimizer class built from a user's numba kernel."""

import inspect
from collections.abc import Callable, Sequence
from inspect import Parameter
from numbers import Integral
from typing import Any

from minigrad.introspection import get_signature
from minigrad.optim.hyperparameters import build_constructor
from minigrad.optim.optimizer import Optimizer, make_hyperparameter_property
from minigrad.optim.param_groups import Slot
from minigrad.runtime import jit
from minigrad.validation import FINITE, FLAG, TupleOf, Validator


def from_kernel(kernel: Callable[..., None], state: Sequence[str] = (), **defaults: Any) -> type[Optimizer]:
    """Create an optimizer class from `kernel(w, g, *state, *hyperparameters, t)`.

    The kernel updates one parameter's 1-D arrays in place, on one thread. `t` counts that parameter's updates from 1.
    numba captures the globals that the kernel reads, so a step raises if one has changed. Under `mg.reference_mode()`
    the kernel runs as ordinary Python. For other initial state or narrower hyperparameter ranges, subclass `Optimizer`
    with `kernel`, `slots` and `limits`.

    Args:
        kernel: A function, with or without `@njit`.
        state: The names of the state arrays, which are initialized to 0.
        **defaults: The hyperparameters and their default values, in the order of the kernel's parameters.

    Returns:
        A subclass of `Optimizer` that is named after the kernel: `heavy_ball` gives `HeavyBall`.

    Raises:
        TypeError: If `kernel` is not a function.
        ValueError: If a name is duplicated or reserved, or the names do not match the kernel's parameters.
    """
    function = getattr(kernel, "py_func", kernel)
    if not inspect.isfunction(function):
        raise TypeError(f"kernel must be a function, with or without @njit, got {kernel!r}")
    slot_names = (state,) if isinstance(state, str) else tuple(state)
    _check_kernel_signature(function, [*slot_names, *defaults])

    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=value) for name, value in defaults.items()]
    namespace = {
        **{name: make_hyperparameter_property(name) for name in defaults if not hasattr(Optimizer, name)},
        "__init__": build_constructor(Optimizer.__init__, parameters, defaults),
        "__module__": function.__module__,
        "__doc__": function.__doc__,
        "kernel": jit.as_kernel(kernel),
        "slots": tuple(Slot(name) for name in slot_names),
        "limits": {name: _infer_validator(value) for name, value in defaults.items() if name != "lr"},
    }
    class_name = "".join(word[:1].upper() + word[1:] for word in function.__name__.split("_"))
    return type(class_name, (Optimizer,), namespace)


def _check_kernel_signature(function: Callable[..., None], names: list[str]) -> None:
    """Check `names` against the kernel's parameters: arguments are positional, so a wrong order would go unnoticed."""
    if len({*names, "t", "params", "maximize"}) != len(names) + 3:
        raise ValueError(f"state and hyperparameter names must be unique and not t, params or maximize: got {names}")
    actual_names = list(get_signature(function).parameters)
    expected_names = ["w", "g", *names, "t"]
    if len(actual_names) != len(expected_names) or any(
        name in actual_names[2:] and actual_names[index] != name for index, name in enumerate(names, start=2)
    ):
        raise ValueError(
            f"{function.__name__} takes ({', '.join(actual_names)}), "
            f"but would be called with ({', '.join(expected_names)})"
        )


def _infer_validator(default: object) -> Validator:
    if isinstance(default, tuple | list):
        return TupleOf(len(default), FINITE)
    if isinstance(default, bool):
        return FLAG
    if isinstance(default, Integral):
        return _IntegerOrFloat()
    return FINITE


class _IntegerOrFloat:
    """Validator that preserves integers: a default such as 5 may be a loop count or a float written without a point."""

    def check(self, name: str, value: object) -> float:
        number = FINITE.check(name, value)
        return int(value) if isinstance(value, Integral) else number
