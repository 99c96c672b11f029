"""`Rule`: an elementwise optimizer that is written as the equations for one weight, and the loops that apply them."""

import collections
import dataclasses
import functools
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from minigrad.arrays import Array
from minigrad.introspection import get_signature
from minigrad.kernels.optimizer_loop import build_optimizer_kernel
from minigrad.kernels.scalar_math import Real
from minigrad.optim.hyperparameters import (
    BelowOne,
    Betas,
    Dataclass,
    Fraction,
    LearningRate,
    declare_hyperparameters,
    get_fields,
)
from minigrad.optim.optimizer import Optimizer, Params
from minigrad.optim.param_groups import Slot, select_kernel_hyperparameters
from minigrad.validation import FLAG, Integer, TupleOf, Validator

__all__ = ["BelowOne", "Betas", "Fraction", "LearningRate", "Real", "Reals", "Rule", "Slot"]

type Reals = tuple[Real, ...]


class Rule(Optimizer, Dataclass):
    """Base class for an optimizer that updates each weight independently.

    A subclass is a dataclass of hyperparameters, with `slots` for its state and an `update` for one weight:

        class HeavyBall(optim.Rule):
            lr: float = 0.01
            beta: float = 0.9

            slots = (optim.Slot("m"),)

            def update(self, w, g, m):
                m = self.beta * m + g
                return w - self.lr * m, m

    minigrad generates `kernel`, the loop around `update` that casts, flushes subnormal state to zero and can run on
    several threads. `inspect.getsource(HeavyBall.kernel)` prints it. numba compiles `update` and `constants`, so in
    them `self` has only the hyperparameters. Under `mg.reference_mode()` both run as ordinary Python.

    Each field becomes a constructor keyword, an attribute and a key of every parameter group. Its annotation
    determines the valid values:

    | Annotation | Valid values |
    |---|---|
    | `float` | A number ≥ 0. `lr` also accepts a schedule, and `self.lr` is then the current step's value |
    | `Annotated[float, optim.Range(-1, 0, "[)")]` | A number in that range |
    | `bool`, `int` | A boolean, an integer ≥ 0 |
    | `tuple[float, float]` | As many finite numbers as the default has, or also None if the default contains None |

    Attributes:
        switches: For each boolean hyperparameter that only enables a slot, the expression from which the kernel
            derives it, such as "V_max is not None".
    """

    if typing.TYPE_CHECKING:
        params: Params
        _: dataclasses.KW_ONLY
        maximize: bool = False

    switches: ClassVar[Mapping[str, str]]
    _kernel_hyperparameter_names: ClassVar[list[str]]
    _constant_count: ClassVar[int]  # the number of results of `constants` that `update` takes

    def constants(self, t: int) -> Reals:
        """Return the values that are computed once per step and parameter, in float64, such as βᵗ.

        Args:
            t: The parameter's update count, from 1. Each scalar slot follows it, as a one-element array to update.

        Returns:
            The last arguments of `update`, which receives them cast to the dtype of the weights.
        """
        return ()

    def update(self, *values: Any, **_: Any) -> Reals:
        """Compute the update of one weight. A subclass defines it as `update(self, w, g, *state, *constants)`.

        A literal such as `1.0` in this method widens float32 arithmetic to float64; return it from `constants`
        instead. A constant annotated as `bool` gets a separate loop for each of its two values.

        Args:
            *values: The weight, its gradient, its value in each non-scalar slot (named as the slot, and 0 if the slot
                is disabled), and the results of `constants`.

        Returns:
            The new weight, followed by the new value of each non-scalar slot.
        """
        raise NotImplementedError

    @classmethod
    def has_generated_kernel(cls) -> bool:
        """Return whether `kernel` was generated from `update`, as opposed to being supplied by a subclass."""
        return "switches" in vars(_find_kernel_owner(cls))

    @classmethod
    def get_compiled_functions(cls) -> tuple[Any, ...]:
        """Return the kernel, `update` and `constants`, which numba compiles for a step."""
        return cls.kernel, cls.update, cls.constants

    @classmethod
    def get_python_kernel(cls) -> Callable[..., Any]:
        """Return a loop that calls `constants` and `update` as ordinary Python, for reference mode."""
        if cls.has_generated_kernel():
            return _build_python_kernel(_find_kernel_owner(cls))
        return super().get_python_kernel()

    def __init_subclass__(cls) -> None:
        declare_hyperparameters(cls, Optimizer.__init__)
        overrides_update = not vars(cls).keys().isdisjoint(("update", "constants", "slots"))
        adds_hyperparameters = get_fields(cls).keys() != get_fields(cls.__mro__[1]).keys()
        if "kernel" in vars(cls):
            cls.is_elementwise = vars(cls).get("is_elementwise", False)
        elif cls.update is not Rule.update and (overrides_update or adds_hyperparameters):
            _generate_kernel(cls)


def _find_kernel_owner(rule: type[Rule]) -> Any:
    """Return the class, `rule` or one of its bases, that defines the `kernel` attribute."""
    return next(base for base in rule.__mro__ if "kernel" in vars(base))


@functools.cache
def _build_python_kernel(rule: Any) -> Callable[..., None]:
    """Return the reference loop of `rule`. It has the generated kernel's signature, and does not flush subnormals."""
    update = getattr(rule.update, "py_func", rule.update)
    compute_constants = getattr(rule.constants, "py_func", rule.constants)
    slot_names = [slot.name for slot in rule.slots]
    array_names = [slot.name for slot in rule.slots if not slot.scalar]
    scalar_names = [slot.name for slot in rule.slots if slot.scalar]
    field_names = [*rule._kernel_hyperparameter_names, *rule.switches]
    # A named tuple stands for `self`, as in the kernel, so that `update` can pass it to a jitted function.
    hyperparameter_type: Any = collections.namedtuple("Hyperparameters", field_names)  # type: ignore[misc]

    @np.errstate(all="ignore")  # compiled code overflows without a warning
    def run_update_loop(w: Array, grad: Array, *arguments: Any) -> None:
        state = dict(zip(slot_names, arguments, strict=False))
        *hyperparameters, t = arguments[len(slot_names) :]
        hyperparameters += [eval(expression, {}, state) for expression in rule.switches.values()]
        real = w.dtype.type

        # Once per parameter, in float64. NumPy scalars divide by zero as the kernel does, without an exception.
        float64_self = hyperparameter_type._make(_cast_floats(value, np.float64) for value in hyperparameters)
        float64_constants = compute_constants(float64_self, np.int64(t), *(state[name] for name in scalar_names))
        constants = [real(float64_constants[i]) for i in range(rule._constant_count)]

        # Once per weight, in the dtype of the weights.
        self = hyperparameter_type._make(_cast_floats(value, real) for value in hyperparameters)
        arrays = [state[name] for name in array_names]
        zero = real(0)
        for i in range(w.size):
            old_state = [zero if array is None else array[i] for array in arrays]
            w[i], *new_state = update(self, w[i], grad[i], *old_state, *constants)
            for array, value in zip(arrays, new_state, strict=True):
                if array is not None:
                    array[i] = value

    return run_update_loop


def _cast_floats(value: Any, real: Callable[[Any], Real]) -> Any:
    """Return a float or tuple hyperparameter converted to the type `real`, and a boolean or integer unchanged."""
    if isinstance(value, tuple):
        return tuple(real(item) for item in value)
    return real(value) if isinstance(value, float) else value


def _generate_kernel(rule: Any) -> None:
    """Set `kernel` and the attributes that describe it on `rule`, from its `update`, `constants` and `slots`."""
    slot_kinds = {slot.name: _get_slot_kind(slot) for slot in rule.slots}
    array_names = [slot.name for slot in rule.slots if not slot.scalar]
    parameter_names = list(get_signature(rule.update).parameters)
    if len(parameter_names) < 3 or parameter_names[3 : 3 + len(array_names)] != array_names:
        expected_names = ", ".join(["self", "w", "g", *array_names])
        raise TypeError(f"{rule.__name__}.update must take ({expected_names}) first, got {parameter_names}")

    hyperparameter_names = select_kernel_hyperparameters(get_fields(rule), rule.slots, rule.limits)
    expressions = {slot.unless: f"{slot.name} is None" for slot in rule.slots}
    expressions |= {slot.when: f"{slot.name} is not None" for slot in rule.slots}
    rule.switches = {name: source for name, source in expressions.items() if name and name not in hyperparameter_names}
    rule.is_elementwise = len(array_names) == len(slot_kinds)  # threads would each update a scalar slot
    rule._kernel_hyperparameter_names = hyperparameter_names
    rule._constant_count = len(parameter_names[3 + len(array_names) :])

    kernel_name = re.sub("(?<=[a-z])(?=[A-Z])", "_", rule.__name__).lower()
    examples = {name: _make_example_value(rule.limits.get(name)) for name in hyperparameter_names}
    kernel = build_optimizer_kernel(kernel_name, rule.update, rule.constants, slot_kinds, examples, rule.switches)
    rule.kernel = staticmethod(kernel)


def _get_slot_kind(slot: Slot) -> str:
    if slot.scalar:
        return "scalar"
    return "optional" if slot.when or slot.unless else "always"


def _make_example_value(validator: Validator | None) -> Any:
    """Return a value of the type that `validator` produces, from which the kernel generator derives the cast."""
    if isinstance(validator, TupleOf):
        return (0.0,) * validator.length
    if validator is FLAG or isinstance(validator, Integer):
        return 0
    return 0.0
