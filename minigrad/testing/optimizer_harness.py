"""The optimizer under test, and trials that step it on padded arrays."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minigrad import optim
from minigrad.arrays import FLOAT_TYPES, Array, Shape
from minigrad.autograd.tensor import Tensor
from minigrad.compiler.function import CompiledFunction
from minigrad.optim.param_groups import ParamGroup
from minigrad.optim.registry import requires_lr
from minigrad.runtime import jit
from minigrad.runtime.code_origin import is_minigrad_function
from minigrad.testing.base import Subject, has_parallel_kernel, sample_normal
from minigrad.testing.bounds import copy_with_padding, get_bounds_checked_kernel
from minigrad.testing.references import find_builtin_reference
from minigrad.train.user_code import has_user_methods

type Reference = Callable[..., object]

VECTOR_SHAPE = (133,)  # several full SIMD vectors of any width, and a remainder
VECTOR_LENGTHS = (1, 2, 3, *(width + offset for width in (8, 16, 32, 64, 128) for offset in (-1, 0, 1)), 1000)
MATRIX_SHAPES = {(7, 3): "tall", (3, 7): "wide", (1, 5): "one-row"}


@dataclasses.dataclass
class RuleUnderTest(Subject):
    """An optimizer class with its NumPy reference, its hyperparameters and one parameter shape."""

    rule: type[optim.Optimizer]
    reference: Reference | None
    hyperparameters: Mapping[str, Any]
    shape: Shape = VECTOR_SHAPE  # checks use flat arrays, which a trial reshapes to this

    root_cause_checks = ("runs", "every_element", "bounds", "step_count", "every_state", "identity", "finite")

    @staticmethod
    def from_rule(
        rule: str | type[optim.Optimizer], reference: Reference | None, hyperparameters: Mapping[str, Any]
    ) -> RuleUnderTest:
        """Validate a user's arguments, and supply the default reference and learning rate."""
        if not isinstance(rule, str) and not (isinstance(rule, type) and issubclass(rule, optim.Optimizer)):
            raise TypeError(
                "optimizer_class must be a class from optim.Rule, optim.ShapedRule or optim.from_kernel, "
                f"got {rule!r}; use check_function for any other kernel"
            )
        if not (reference is None or callable(reference)):
            raise TypeError(f"reference must be a function with the kernel's arguments, got {reference!r}")
        # A wrapper is applied to SGD, whose step is simple enough for the wrapper's reference to include.
        optimizer_class = optim.find_rule(rule, around=optim.SGD)
        defaults = {"lr": 0.01} if requires_lr(optimizer_class) else {}
        reference = reference or find_builtin_reference(optimizer_class)
        subject = RuleUnderTest(optimizer_class, reference, {**defaults, **hyperparameters})
        subject.create_trial()  # an invalid hyperparameter must raise in the caller, not fail a check
        return subject

    def __post_init__(self) -> None:
        self.name = self.rule.__name__
        self.size = math.prod(self.shape)
        self.kernel: Any = getattr(self.rule, "kernel", None)
        self.is_parallel = has_parallel_kernel(self.kernel)
        self.is_shaped = "parts" in vars(self.rule) or issubclass(self.rule, optim.ShapedRule)
        self.precompile_runs_user_code = self.kernel is None and self.is_shaped
        self.lengths = (self.size,) if len(self.shape) > 1 else VECTOR_LENGTHS

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit `kernel`, which must be the same object as `rule.kernel` after unpickling."""
        return RuleUnderTest, (self.rule, self.reference, self.hyperparameters, self.shape)

    def expand_shapes(self) -> list[RuleUnderTest]:
        """Return one subject per parameter shape to test. A kernel receives flat arrays, so it needs only a vector."""
        shapes = [*MATRIX_SHAPES, VECTOR_SHAPE] if self.is_shaped else [VECTOR_SHAPE]
        return [dataclasses.replace(self, shape=shape) for shape in shapes]

    def create_trial(self, w: ArrayLike | None = None, dtype: DTypeLike = np.float64, **overrides: Any) -> Trial:
        """Create a new optimizer for the weights `w` (random by default), with hyperparameter `overrides`."""
        weights = np.asarray(sample_normal(self.size) if w is None else w, dtype)
        shape = self.shape if weights.size == self.size else weights.shape
        return Trial(self.rule, {**self.hyperparameters, **overrides}, weights.reshape(shape))

    def get_rule_functions(self) -> list[Any]:
        """Return the Python functions that implement the update rule."""
        outer_class = vars(self.rule).get("parts", [self.rule])[0]
        if issubclass(outer_class, optim.ShapedRule):
            methods = [getattr(outer_class, name) for name in outer_class.HOOKS]
            return [method for method in methods if method not in vars(optim.ShapedRule).values()]
        if issubclass(outer_class, optim.Rule) and self.kernel and outer_class.has_generated_kernel():
            return [outer_class.update, outer_class.constants]
        return [inspect.unwrap(self.kernel or outer_class.step)]

    def get_user_reference(self) -> Reference | None:
        """Return the reference, unless it is a built-in one."""
        return None if is_minigrad_function(self.reference) else self.reference

    def get_source_functions(self) -> list[Any]:
        """Return the functions that implement the update rule, followed by any user-defined reference."""
        reference = self.get_user_reference()
        return self.get_rule_functions() if reference is None else [*self.get_rule_functions(), reference]

    def precompile_kernels(self) -> None:
        """Compile the kernels of a step for each shape and float dtype."""
        if jit.DISABLED or self.is_parallel:  # compiling a parallel kernel would start its thread pool
            return
        for subject in self.expand_shapes():
            for dtype in FLOAT_TYPES:
                trial = subject.create_trial(dtype=dtype)
                with suppress(Exception):  # a check raises the same error, and reports it
                    if self.kernel is not None:
                        self._precompile_update_kernel(trial)
                    elif not has_user_methods(trial.optimizer):
                        trial.run_steps(sample_normal(2, subject.size))
                    elif self.is_shaped:
                        trial.compile_step().scan(np.empty(0))

    def _precompile_update_kernel(self, trial: Trial) -> None:
        signature = tuple(map(numba.typeof, trial.get_kernel_arguments()))
        self.kernel.compile(signature)
        # A built-in kernel loads from the disk cache, but its variant for the `bounds` check does not. Compiling that
        # in the parent process shares numba's initialization, and the compiled callees, among all built-in rules.
        if trial.w.dtype == np.float32 and is_minigrad_function(self.kernel):
            get_bounds_checked_kernel(self.kernel).compile(signature)


class Trial:
    """One optimizer with one parameter. Its weights `w`, gradient `g` and state arrays are padded on both sides."""

    def __init__(self, rule: type[optim.Optimizer], hyperparameters: Mapping[str, Any], w: Array) -> None:
        self.w, _ = copy_with_padding(w, 1.0)
        self.g, _ = copy_with_padding(np.zeros_like(w), 1.0)
        self.parameter = Tensor.from_array(self.w)
        self.parameter._is_aliased = True  # makes the optimizer update `self.w` in place
        self.parameter.requires_grad = True
        self.optimizer = rule([self.parameter], **hyperparameters)
        for optimizer in self.optimizer.unwrap_chain():
            arrays = optimizer.hyperparameter_groups[0].states[self.parameter].arrays
            arrays[:] = [None if array is None else copy_with_padding(array, 1.0)[0] for array in arrays]

    @property
    def group(self) -> ParamGroup:
        """The parameter group of the outermost optimizer."""
        return self.optimizer.hyperparameter_groups[0]

    @property
    def t(self) -> int:
        """The number of the next step, counted from 1."""
        return self.optimizer.state[self.parameter]["t"] + 1

    @t.setter
    def t(self, t: int) -> None:
        self.optimizer.state[self.parameter]["t"] = t - 1

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the rule's hyperparameters, including `lr` for a wrapper. A scheduled one has its next value."""
        values = {name: value for name, value in self.group.get_hyperparameters().items() if name != "maximize"}
        if "lr" in self.optimizer.defaults:
            values["lr"] = self.optimizer.lr
        return values

    def get_state(self) -> dict[str, Array]:
        """Return the optimizer's state arrays by slot name, without copying them."""
        return self.group.get_named_state(self.parameter)

    def copy_arrays(self) -> dict[str, Array]:
        """Return flat copies of `w` and of each state array."""
        return {name: array.flatten() for name, array in {"w": self.parameter.data, **self.get_state()}.items()}

    def get_kernel_arguments(self) -> list[Any]:
        """Return the kernel's arguments for the next step. A rule with no kernel gets those of its reference."""
        if not isinstance(self.optimizer, optim.ShapedRule):
            state_arrays = self.group.states[self.parameter].arrays
            return [self.w.ravel(), self.g.ravel(), *state_arrays, *self.group.get_kernel_hyperparameters(), self.t]
        state = self.get_state()
        slot_values = [state.get(slot.name) for slot in self.group.slots]
        slot_arrays = [None if value is None else np.atleast_1d(value) for value in slot_values]
        return [self.w, self.g, *slot_arrays, *self.get_hyperparameters().values(), self.t]

    def set_gradient(self, gradient: ArrayLike) -> None:
        """Write `gradient` to `g`, and save a copy as `original_gradient`."""
        self.g.reshape(-1)[:] = gradient
        self.original_gradient = self.g.copy()

    def make_gradient_function(self) -> Callable[[Array], Array]:
        """Return the gradient function of a convex quadratic whose gradient at the current `w` is the current `g`.

        It serves optimizers that evaluate the gradient at other weights.
        """
        initial_w = self.w.copy()
        initial_gradient = self.g.copy()
        curvature = np.abs(initial_gradient) + np.abs(initial_gradient).max()
        return lambda w: initial_gradient + curvature * (w - initial_w)

    def run_step(self, gradient: ArrayLike) -> None:
        """Run one optimizer step with `gradient`, which is negated for an optimizer that maximizes."""
        self.set_gradient(gradient)
        sign = -1 if self.optimizer.maximize else 1
        if not self.optimizer.needs_closure:
            self.parameter.grad = self.g if sign == 1 else -self.g
            self.optimizer.step()
            return
        initial_w = self.w.astype(np.float64)
        initial_gradient = self.g.copy()
        compute_gradient = self.make_gradient_function()

        def compute_loss() -> Tensor:
            self.set_gradient(compute_gradient(self.parameter.data).ravel())
            self.parameter.grad = self.g if sign == 1 else -self.g
            return Tensor(sign * np.vdot(self.parameter.data - initial_w, initial_gradient + self.g) / 2)

        self.optimizer.step(compute_loss)

    def run_steps(self, gradients: Iterable[ArrayLike]) -> dict[str, Array]:
        """Run one step per gradient, and return flat copies of the final `w` and state."""
        for gradient in gradients:
            self.run_step(gradient)
        return self.copy_arrays()

    def compile_step(self) -> CompiledFunction[..., Any]:
        """Return a compiled step on the current `g`. Its one argument is unused, and sets the length of a scan."""
        optimizer = self.optimizer
        parameter = self.parameter
        g = self.g

        def assign_gradient() -> None:
            parameter.grad = g

        def run_step(_: object) -> None:
            optimizer.step(assign_gradient)
            parameter.grad = None

        return CompiledFunction(run_step, None)
