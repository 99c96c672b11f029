"""The base class of all optimizers: parameter groups, `step`, and access to the state."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, get_origin

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.grad_mode import enable_grad, no_grad
from minigrad.autograd.hooks import step_hooks
from minigrad.autograd.tensor import Tensor
from minigrad.optim import eval_weights, serialization
from minigrad.optim.param_groups import LearningRate, ParamGroup, Slot, SlotStorage
from minigrad.optim.state import OptimizerState, Slots
from minigrad.optim.traits import Traits
from minigrad.runtime.launch import (
    CompileError,
    Recorder,
    StepCounter,
    get_active_recorder,
    is_reference_mode,
    launch,
    raise_if_recording,
)
from minigrad.runtime.threads import MIN_ELEMENTS_FOR_THREADING, call_in_parallel, partition_elements
from minigrad.runtime.user_kernels import CapturedGlobals, get_captured_globals
from minigrad.validation import Validator

type Params = Iterable[Tensor] | Iterable[Mapping[str, Any]]
type Closure = Callable[[], Any]

# Updating one weight takes about as long as this many multiplications in a matrix product.
_COST_PER_WEIGHT = 48


def make_hyperparameter_property(name: str) -> Any:
    """Return a property that reads the hyperparameter `name` from the current group and sets it in every group."""

    def get_value(self: Optimizer) -> Any:
        return self.hyperparameter_groups[self._group_index][name]

    def set_value(self: Optimizer, value: Any) -> None:
        for group in self.hyperparameter_groups:
            group[name] = value

    docstring = f"The hyperparameter `{name}` of the first group. Assigning it sets every group."
    return property(get_value, set_value, doc=docstring)


class Optimizer:
    """Base class of all optimizers.

    Most optimizers subclass `Rule`, `ShapedRule` or `Wrapper`. A direct subclass defines `kernel`, `slots` and
    `limits`. The kernel is called once per parameter, as `kernel(w, g, *state, *hyperparameters, t)`, and updates the
    flat arrays `w` and `state` in place. Hyperparameters are in the order passed to `Optimizer.__init__`, and `t`
    counts that parameter's updates from 1.

    Hyperparameters can be changed between steps, and every new value is validated. Checkpoints and the rollback of a
    failed epoch cover the slots, and any other attribute of `self` that is a number, array, tensor or random
    generator, alone or in lists, tuples and dicts. A step that changes such an attribute cannot be compiled.

    Args:
        params: Floating-point leaf tensors, or parameter groups: dicts with a "params" entry and any hyperparameters
            that override the defaults. A parameter that is listed twice in a group is updated once.
        maximize: Whether to maximize the objective instead of minimizing it.
        **hyperparameters: The default value of each hyperparameter.

    Attributes:
        kernel: The numba function that updates one parameter.
        slots: The state arrays that are stored for each parameter.
        limits: A validator, such as a `Range`, for each hyperparameter. One that is not listed must be a number ≥ 0.
        is_elementwise: Whether the kernel treats weights independently, so that threads can partition a parameter.
        compiles: False if `step` branches on computed values. `fit` then compiles only the closure.
        traits: Properties of the algorithm that other packages query with `traits.get_traits`.
        defaults: The hyperparameters of a group that does not override them.
        param_groups: One dict per group, with "params", the hyperparameters and any string labels, such as "name".

    Raises:
        TypeError: If `params` is not an ordered collection of tensors or groups.
        ValueError: If `params` is empty, a parameter is not a floating-point leaf or is in two groups, or a
            hyperparameter is invalid.
    """

    kernel: ClassVar[Callable[..., Any]]
    slots: ClassVar[tuple[Slot, ...]] = ()
    limits: ClassVar[Mapping[str, Validator]] = {}
    is_elementwise: ClassVar[bool] = False
    compiles: ClassVar[bool] = True
    traits: ClassVar[Traits] = Traits()

    # Annotate every instance attribute of a base class here. Any other is saved as a user's attribute.
    defaults: dict[str, Any]
    param_groups: list[ParamGroup]
    _step_counter: StepCounter
    _wrapper_groups: list[ParamGroup]  # only a Wrapper has them
    _group_index: int = 0  # the group that hyperparameter attributes read; see `eval_weights.select_group`
    _training_weights: eval_weights.TrainingWeights | None = None  # set between `eval` and `train`

    def __init__(self, params: Params, *, maximize: bool = False, **hyperparameters: Any) -> None:
        raise_if_recording("it builds an optimizer, which a replay would not do")
        self.defaults = {**hyperparameters, "maximize": maximize}
        self.param_groups = []
        self._step_counter = StepCounter()
        if isinstance(params, Tensor | Mapping | set) or not isinstance(params, Iterable):
            raise TypeError(
                f"params must be a list of tensors or groups, like model.parameters(), got {type(params).__name__}"
            )
        entries: list[Any] = list(params)
        groups = entries if all(isinstance(entry, Mapping) for entry in entries) else [{"params": entries}]
        for group in groups:
            self.add_param_group(group)
        if hasattr(self, "kernel") and any(slot.shared or slot.shape is not None for slot in self.slots):
            raise TypeError("a kernel receives flat arrays, so a slot with shared= or shape= requires a ShapedRule")
        if not self.parameters():
            raise ValueError("params is empty: the optimizer has no parameters to update")

    # Updating

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradient of every parameter.

        Args:
            set_to_none: Whether to set `.grad` to None instead of zeros. `step` skips a parameter whose gradient is
                None, whereas momentum and weight decay still update one whose gradient is zero.
        """
        for parameter in self.parameters():
            parameter.zero_grad(set_to_none)

    def step(self, closure: Closure | None = None) -> Any:
        """Update every parameter that has a gradient.

        A parameter whose `.grad` is None keeps its value, state and update count. If a subclass overrides this method,
        `fit` runs it eagerly unless `compile=True`.

        Args:
            closure: A function that clears the gradients, computes the loss, calls `backward` and returns the loss.
                Required if `needs_closure` is true.

        Returns:
            The loss that `closure` returned, or None if there is no closure.

        Raises:
            RuntimeError: If called between `eval()` and `train()`.
            TypeError: If the optimizer needs a closure and `closure` is None.
        """
        recorder = get_active_recorder()
        self._raise_if_evaluating()
        if recorder is not None:
            self._prepare_recording(recorder)
        if closure is None and self.needs_closure:
            raise TypeError(
                f"{self.display_name} requires step(closure), because it evaluates the gradient at several points. The "
                "closure must clear the gradients, compute the loss, call backward and return the loss"
            )
        loss = self._run_step(closure, recorder)
        for hook in step_hooks.get():
            hook.on_step(self)
        return loss

    def _run_step(self, closure: Closure | None, recorder: Recorder | None) -> Any:
        loss = None if closure is None else self._compute_gradients(closure)
        if recorder is None:
            self._update_parameters()
            self._step_counter.value += 1
        else:
            self._record_updates(recorder)
            recorder.advance_counter(self._step_counter)
        return loss

    def _update_parameters(self) -> None:
        """Call the kernel on every parameter that has a gradient."""
        optimizer_class: Any = type(self)
        if is_reference_mode():
            kernel = optimizer_class.get_python_kernel()
            can_use_threads = False
        else:
            _get_class_captured_globals(optimizer_class).check()
            kernel = optimizer_class.kernel
            can_use_threads = self.is_elementwise
        for w, g, state, hyperparameters in self._collect_updates(recorder=None):
            t = state.t.value + 1
            arguments = (w, g, *state.arrays, *hyperparameters, t)
            if can_use_threads and w.size >= MIN_ELEMENTS_FOR_THREADING:
                call_in_parallel(kernel, arguments)
            elif kernel(*arguments) is not None:
                raise TypeError(f"the kernel {kernel.__name__} returns a value instead of writing to its arguments")
            state.t.value = t

    def _collect_updates(self, recorder: Recorder | None) -> list[tuple[Array, Array, SlotStorage, list[Any]]]:
        """Return (w, g, state, hyperparameters) per parameter, so that all are validated before any is updated."""
        updates = []
        for group in self.param_groups:
            if recorder is None:
                hyperparameters = group.constant_hyperparameters or group.get_kernel_hyperparameters()
            else:
                hyperparameters = group.record_kernel_hyperparameters(recorder)
            maximize = group.data["maximize"]
            for parameter, state in group.states.items():
                g = group.get_descent_gradient(parameter) if maximize else parameter.get_checked_grad()
                if g is not None:
                    updates.append((parameter.get_storage().ravel(), g.ravel(), state, hyperparameters))
        return updates

    @classmethod
    def get_python_kernel(cls) -> Callable[..., Any]:
        """Return the equivalent of `kernel` that runs as ordinary Python, for reference mode."""
        # Compiled code overflows without a warning, so the Python function must too.
        return np.errstate(all="ignore")(getattr(cls.kernel, "py_func", cls.kernel))

    @classmethod
    def get_compiled_functions(cls) -> tuple[Any, ...]:
        """Return the functions that numba compiles for a step."""
        return (cls.kernel,)

    # Closures

    def probe(self, closure: Closure) -> Any:
        """Compute the gradient for the update. Override it to evaluate gradients at more than one point.

        An override may call `closure` any number of times and change the weights in between. It must leave the
        gradient to apply in `.grad`. Here hyperparameters are the first group's, `.grad` may be None, and `maximize`
        has not negated it.

        Args:
            closure: A function that computes the loss and the gradients at the current weights.

        Returns:
            The loss.
        """
        return closure()

    @property
    def needs_closure(self) -> bool:
        """Whether `step` requires a closure. True if `probe` is overridden; a subclass may also set it to True."""
        return type(self).probe is not Optimizer.probe

    def _compute_gradients(self, closure: Closure) -> Any:
        @enable_grad()
        def evaluate_loss() -> Any:
            if self.needs_closure:  # otherwise the gradients at different points would accumulate
                self.zero_grad()
            return closure()

        with no_grad():
            return self.probe(evaluate_loss)

    # Recording a compiled step

    def _prepare_recording(self, recorder: Recorder) -> None:
        recorder.add_guards(self)
        recorder.add_replay_check(self._raise_if_evaluating)
        if not self.compiles:
            raise CompileError(f"{self.display_name} branches on computed values: compile its closure, not the step")

    def _record_updates(self, recorder: Recorder) -> None:
        """Record the kernel calls of `_update_parameters`, with `lr` and `t` as inputs of each replay."""
        optimizer_class: Any = type(self)
        _get_class_captured_globals(optimizer_class).check()
        partitioner = partition_elements if self.is_elementwise else None
        for w, g, state, hyperparameters in self._collect_updates(recorder):
            arguments = (w, g, *state.arrays, *hyperparameters, recorder.advance_counter(state.t))
            output_count = 2 + len(state.arrays)
            launch(optimizer_class.kernel, arguments, output_count, partitioner, _COST_PER_WEIGHT * w.size)

    # Parameters and hyperparameters

    def parameters(self) -> list[Tensor]:
        """Return the parameters of all groups, in order."""
        return [parameter for group in self.param_groups for parameter in group.states]

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Add a parameter group.

        Args:
            group: A dict with "params", any hyperparameters that override the defaults, and any string labels.

        Raises:
            ValueError: If "params" is missing, a parameter is already in another group, or a hyperparameter is
                unknown or invalid.
        """
        raise_if_recording("it adds a group of parameters")
        if "params" not in group:
            raise ValueError(f'a parameter group requires a "params" entry, got the keys {list(group)}')
        new_group = self.create_group(self.defaults, group, owns_shared_slots=not self.parameters())
        if not set(new_group.states).isdisjoint(self.parameters()):
            raise ValueError("a parameter is in two groups, so it would have two sets of hyperparameters")
        self.param_groups.append(new_group)

    def create_group(
        self, defaults: Mapping[str, Any], entries: Mapping[str, Any], owns_shared_slots: bool
    ) -> ParamGroup:
        """Return a validated group with newly allocated state, without adding it to the optimizer."""
        group = ParamGroup(defaults, entries, type(self), self._step_counter, owns_shared_slots)
        self.check_together(group)
        return group

    def check_together(self, group: Mapping[str, Any]) -> None:
        """Validate a combination of hyperparameters that are individually valid. The default accepts all.

        Args:
            group: The hyperparameters of a new group, by name.

        Raises:
            ValueError: In an override, if the combination is invalid.
        """

    def compute_stability_limit(self, group: Mapping[str, Any]) -> float | None:
        """Return the value of lr·L above which the update diverges on a quadratic of curvature L, or None if unknown.

        For an adaptive optimizer, L is the curvature after the division by √V. Query the limit with
        `traits.get_stability_limit`, which does not apply it to a subclass that changes the update.

        Args:
            group: The hyperparameters of one group, by name.
        """
        return None

    @property
    def steps(self) -> int:
        """The number of steps taken. The next step evaluates a schedule at `steps + 1`."""
        raise_if_recording("it reads the optimizer's count of steps, which would be frozen; pass a float argument")
        return self._step_counter.value

    @steps.setter
    def steps(self, step_count: int) -> None:
        raise_if_recording("it sets the optimizer's count of steps")
        self._step_counter.value = step_count

    @property
    def lr(self) -> float:
        """The first group's learning rate for the next step. Assigning a number or a schedule sets every group's."""
        group = self.param_groups[self._group_index]
        recorder = get_active_recorder()
        if recorder is None:
            return group.get_lr(self.steps + 1)
        return recorder.make_scalar_tracer(recorder.get_lr_buffer(group))

    @lr.setter
    def lr(self, value: LearningRate) -> None:
        for group in self.param_groups:
            group["lr"] = value

    @property
    def maximize(self) -> bool:
        """Whether the first group maximizes the objective. Assigning sets it in every group."""
        return self.param_groups[self._group_index]["maximize"]

    @maximize.setter
    def maximize(self, value: bool) -> None:
        for group in self.param_groups:
            group["maximize"] = value

    @property
    def last_step(self) -> float:
        """The step after which every group's schedule is permanently zero, or infinity if there is none."""
        return max(getattr(group.get("lr"), "last_step", math.inf) for group in self.param_groups)

    # Evaluation weights

    def evaluation_weights(self, w: Tensor, state: Slots) -> Tensor:
        """Return the weights to predict with. Override it if they differ from the training weights.

        Args:
            w: A parameter, holding its training weights.
            state: The slots of `w`.
        """
        return w

    def eval(self) -> None:
        """Copy the evaluation weights into the parameters, saving the training weights for `train()`.

        For every optimizer, `step()` raises until `train()` is called. `fit` ends in this mode if the optimizer has
        separate evaluation weights.
        """
        eval_weights.load_eval_weights(self)

    def train(self) -> None:
        """Restore the training weights that `eval()` saved, bit for bit.

        A parameter that was modified since `eval()` keeps its new value, and its average is reset.
        """
        eval_weights.restore_training_weights(self)

    @property
    def is_evaluating(self) -> bool:
        """True between `eval()` and `train()`."""
        return self.get_base_optimizer()._training_weights is not None

    def _raise_if_evaluating(self) -> None:
        if self.unwrap_chain()[0]._training_weights is not None:
            raise RuntimeError(
                "step() cannot follow optimizer.eval(), which loads the evaluation weights into the model, "
                "as fit does when it ends: call optimizer.train() first"
            )

    def iterates(self) -> list[Array]:
        """Return a copy of the algorithm's textbook iterate for each parameter: its evaluation weights, or NAG's θ."""
        weights = {} if self.is_evaluating else eval_weights.compute_eval_weights(self)
        return [weights.get(parameter, parameter.data).copy() for parameter in self.parameters()]

    # State

    @property
    def state(self) -> OptimizerState:
        """A mutable view in which `state[parameter]` has the update count "t" and the state arrays by name.

        An assigned array must be finite and have the same shape, and is copied. `state[parameter].clear()` resets the
        parameter's state.
        """
        raise_if_recording("it reads the optimizer's state, which would be frozen")
        return OptimizerState(self.get_all_groups())

    def state_of(self, parameter: Tensor) -> Slots:
        """Return the slots of `parameter` as tensors, for use in the optimizer's own methods, such as `probe`."""
        group = next(group for group in self.hyperparameter_groups if parameter in group.states)
        return Slots(group, parameter)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state and the hyperparameters, with parameters identified by index.

        A schedule is code and is not saved: its "lr" entry is None.
        """
        return serialization.build_state_dict(self)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Load the state and the hyperparameters atomically.

        Args:
            saved: The result of `state_dict`. If it was saved with a schedule, this optimizer must have one too.

        Raises:
            ValueError: If `saved` does not match this optimizer, which is then unchanged.
        """
        serialization.load_state_dict(self, saved)

    @staticmethod
    @functools.cache
    def get_internal_attribute_names() -> frozenset[str]:
        """Return the names of the instance attributes that belong to the base classes, not to a user's subclass."""
        annotations = inspect.get_annotations(Optimizer)
        origins: dict[str, object] = {name: get_origin(annotation) for name, annotation in annotations.items()}
        names = {name for name, origin in origins.items() if origin is not ClassVar}
        return frozenset({*names, "optimizer"})  # `optimizer` is the public attribute of every wrapper

    # Wrappers

    def unwrap_chain(self) -> list[Optimizer]:
        """Return the innermost optimizer, followed by each `Wrapper` around it, from the inside out."""
        return [self]

    def get_base_optimizer(self) -> Optimizer:
        """Return the innermost wrapped optimizer, or this one if it is not a wrapper."""
        return self.unwrap_chain()[0]

    @property
    def hyperparameter_groups(self) -> list[ParamGroup]:
        """The groups with this optimizer's own hyperparameters and state. Only a wrapper's are not `param_groups`."""
        return self.param_groups

    def get_all_groups(self) -> list[ParamGroup]:
        """Return the groups of the base optimizer and of its wrappers, which together hold all the state."""
        return [group for optimizer in self.unwrap_chain() for group in optimizer.hyperparameter_groups]

    @property
    def display_name(self) -> str:
        """The name used in messages and saved files, such as "Adam" or "SAM(Adam)"."""
        return type(self).__name__

    def __repr__(self) -> str:
        group_texts = [
            ", ".join(f"{name}={value!r}" for name, value in group.get_hyperparameters().items())
            for group in self.param_groups
        ]
        return f"{type(self).__name__}({'; '.join(group_texts)})"


@functools.cache
def _get_class_captured_globals(optimizer_class: Any) -> CapturedGlobals:
    return get_captured_globals(*optimizer_class.get_compiled_functions())
