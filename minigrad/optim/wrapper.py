"""Optimizers that wrap another optimizer: the delegating base class, and `Wrapper`, which adds its own update."""

import functools
import inspect
import typing
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from minigrad.arrays import Array
from minigrad.introspection import get_signature
from minigrad.optim.eval_weights import find_optimizers_with_eval_weights, select_group
from minigrad.optim.optimizer import Closure, Optimizer
from minigrad.optim.param_groups import LearningRate, ParamGroup
from minigrad.optim.shaped_rule import ShapedRule
from minigrad.runtime.launch import Recorder, StepCounter, raise_if_recording


class DelegatingOptimizer(Optimizer):
    """Base class that delegates parameters, hyperparameters, state and the step count to another optimizer.

    It has no state of its own and is absent from `unwrap_chain()`, so a saved state loads with or without it. A
    subclass defines the step. Its class attributes take precedence over wrapped hyperparameters of the same name.

    Attributes:
        optimizer: The wrapped optimizer.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an instance, such as optim.Adam(model.parameters()), got {optimizer!r}")
        if optimizer not in optimizer.unwrap_chain():
            raise TypeError(f"{type(optimizer).__name__} must be outermost: wrap it around {type(self).__name__}")
        self.optimizer = optimizer

    @property
    def param_groups(self) -> list[ParamGroup]:  # type: ignore[override]
        """The wrapped optimizer's parameter groups."""
        return self.optimizer.param_groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        """The wrapped optimizer's default hyperparameters."""
        return self.optimizer.defaults

    @property
    def compiles(self) -> bool:  # type: ignore[override]
        """Whether the wrapped optimizer's step can be compiled."""
        return self.optimizer.compiles

    @property
    def steps(self) -> int:
        """The number of steps that the wrapped optimizer has taken."""
        return self.optimizer.steps

    @steps.setter
    def steps(self, step_count: int) -> None:
        self.optimizer.steps = step_count

    @property
    def needs_closure(self) -> bool:
        """Whether this optimizer or the wrapped one requires a closure."""
        return super().needs_closure or self.optimizer.needs_closure

    @property
    def display_name(self) -> str:
        """The wrapped optimizer's name."""
        return self.optimizer.display_name

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Add a parameter group to the wrapped optimizer."""
        self.optimizer.add_param_group(group)

    def unwrap_chain(self) -> list[Optimizer]:
        """Return the wrapped optimizer's chain."""
        return self.optimizer.unwrap_chain()

    def iterates(self) -> list[Array]:
        """Return the wrapped optimizer's iterates."""
        return self.optimizer.iterates()

    def state_dict(self) -> dict[str, Any]:
        """Return the wrapped optimizer's state dict."""
        return self.optimizer.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Load the state dict `saved` into the wrapped optimizer."""
        self.optimizer.load_state_dict(saved)

    def __getattr__(self, name: str) -> Any:
        owner = self._find_hyperparameter_owner(name)
        if owner is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return owner.hyperparameter_groups[self._group_index][name]

    def __setattr__(self, name: str, value: Any) -> None:
        owner = None if hasattr(type(self), name) else self._find_hyperparameter_owner(name)
        if owner is None:
            object.__setattr__(self, name, value)
            return
        for group in owner.hyperparameter_groups:
            group[name] = value

    def _find_hyperparameter_owner(self, name: str) -> Optimizer | None:
        """Return the outermost wrapped optimizer that has the hyperparameter `name`, or None."""
        if "optimizer" not in vars(self):  # during construction, copying or unpickling
            return None
        for member in reversed(self.optimizer.unwrap_chain()):
            if name in member.hyperparameter_groups[0].get_hyperparameters():
                return member
        return None


class Wrapper(DelegatingOptimizer, ShapedRule):
    """Base class for a `ShapedRule` that wraps another optimizer, with its own hyperparameters and state.

    The wrapper's `probe` supplies the wrapped optimizer's gradient, and its `update` runs after the wrapped optimizer's
    step. `lr`, `param_groups` and any hyperparameter that the wrapper lacks are the wrapped optimizer's. Wrappers can
    be nested, with `SyncReplicas` outermost.

    Args:
        optimizer: The optimizer instance to wrap.
        **hyperparameters: The wrapper's own hyperparameters, which cannot include `lr`.

    Attributes:
        optimizer: The wrapped optimizer.

    Raises:
        TypeError: If `optimizer` is not an optimizer instance or is a `SyncReplicas`, or the wrapper declares `lr`.
    """

    if typing.TYPE_CHECKING:
        params: Any

    # While `update` runs: the learning rate of each group in the step that the wrapped optimizer has just taken.
    _step_lrs = typing.cast("list[float] | None", None)

    def __init__(self, optimizer: Optimizer, **hyperparameters: Any) -> None:
        raise_if_recording("it builds an optimizer, which a replay would not do")
        super().__init__(optimizer)
        if "lr" in hyperparameters:
            raise TypeError(f"{type(self).__name__} cannot declare lr, because it uses the wrapped optimizer's")
        self._step_counter = StepCounter()
        entries = {"params": self.param_groups[0]["params"]}
        self._wrapper_groups = []
        self._wrapper_groups.append(self.create_group(hyperparameters, entries, owns_shared_slots=True))

    _base_init = __init__

    @classmethod
    @functools.cache
    def around(cls, rule: type[Optimizer]) -> type[Optimizer]:
        """Combine this wrapper with an optimizer class, for functions such as `minimize`, `race` and `compare`.

        Args:
            rule: The class of the optimizer to wrap.

        Returns:
            A class whose constructor takes `params` and the hyperparameters of both classes, and returns the wrapped
            optimizer. Its `parts` attribute is `(cls, rule)`.
        """
        _, *wrapper_parameters = get_signature(cls).parameters.values()
        wrapper_names = [parameter.name for parameter in wrapper_parameters]
        parameters = [
            parameter for parameter in get_signature(rule).parameters.values() if parameter.name not in wrapper_names
        ]
        parameters += [
            parameter.replace(kind=Parameter.KEYWORD_ONLY)
            for parameter in wrapper_parameters
            if parameter.kind is not Parameter.VAR_KEYWORD
        ]

        def build_optimizer(_: type, *args: Any, **kwargs: Any) -> Optimizer:
            wrapper_kwargs = {name: kwargs.pop(name) for name in wrapper_names if name in kwargs}
            return cls(rule(*args, **kwargs), **wrapper_kwargs)

        namespace = {
            "__new__": build_optimizer,
            "__signature__": inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind)),
            "__doc__": cls.__doc__,
            "parts": (cls, rule),
        }
        return type(f"{cls.__name__}({rule.__name__})", (Optimizer,), namespace)

    def _run_step(self, closure: Closure | None, recorder: Recorder | None) -> Any:
        # Read the learning rates first: the wrapped optimizer's step advances its schedule.
        step_lrs = []
        for group_index in range(len(self.param_groups)):
            with select_group(self, group_index):
                step_lrs.append(self.lr)
        if self.optimizer.needs_closure:
            loss = self.optimizer.step(functools.partial(self._compute_gradients, typing.cast(Closure, closure)))
        else:
            loss = None if closure is None else self._compute_gradients(closure)
            self.optimizer.step()
        self._step_lrs = step_lrs
        try:
            self._run_hooks(recorder)
        finally:
            del self._step_lrs
        return loss

    @property
    def lr(self) -> float:
        """The wrapped optimizer's learning rate. In `update`, it is that of the step just taken."""
        return super().lr if self._step_lrs is None else self._step_lrs[self._group_index]

    @lr.setter
    def lr(self, value: LearningRate) -> None:
        self.optimizer.lr = value

    @property
    def hyperparameter_groups(self) -> list[ParamGroup]:
        """One group per group of the wrapped optimizer, synchronized with any that were added or removed."""
        hyperparameter_groups = self._wrapper_groups
        wrapped_groups = self.param_groups
        for index, group in enumerate(wrapped_groups):
            if index == len(hyperparameter_groups) or list(map(id, hyperparameter_groups[index].states)) != list(
                map(id, group.states)
            ):
                hyperparameters = hyperparameter_groups[0].get_hyperparameters()
                owns_shared_slots = not any(earlier_group.states for earlier_group in hyperparameter_groups[:index])
                entries = {"params": group["params"]}
                hyperparameter_groups[index:] = [self.create_group(hyperparameters, entries, owns_shared_slots)]
        del hyperparameter_groups[len(wrapped_groups) :]
        return hyperparameter_groups

    def unwrap_chain(self) -> list[Optimizer]:
        """Return the wrapped optimizer's chain, followed by this wrapper."""
        return [*self.optimizer.unwrap_chain(), self]

    def iterates(self) -> list[Array]:
        """Return this wrapper's evaluation weights if it has any, and otherwise the wrapped optimizer's iterates."""
        if self in find_optimizers_with_eval_weights(self):
            return Optimizer.iterates(self)
        return self.optimizer.iterates()

    # A wrapper has state of its own, so its state dict covers the entire chain.
    state_dict = Optimizer.state_dict
    load_state_dict = Optimizer.load_state_dict

    @property
    def display_name(self) -> str:
        """The names of the wrapper and the wrapped optimizer, such as "SAM(Adam)"."""
        return f"{type(self).__name__}({self.optimizer.display_name})"

    def __repr__(self) -> str:
        hyperparameters = self.hyperparameter_groups[0].get_hyperparameters()
        arguments = [repr(self.optimizer), *(f"{name}={value!r}" for name, value in hyperparameters.items())]
        return f"{type(self).__name__}({', '.join(arguments)})"
