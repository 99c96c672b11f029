"""`ShapedRule`: an optimizer that is written in tensor ops on entire parameters, and compiles as any tensor program."""

import dataclasses
import functools
import operator
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import INT64, Array
from minigrad.autograd.grad_mode import no_grad
from minigrad.autograd.tensor import Tensor, get_array
from minigrad.optim.eval_weights import select_group
from minigrad.optim.hyperparameters import Dataclass, declare_hyperparameters
from minigrad.optim.optimizer import Optimizer, Params
from minigrad.optim.state import Slots, store_flushed
from minigrad.runtime import jit
from minigrad.runtime.launch import Recorder, StepCounter, allocate_buffer, launch


class _ParameterUpdate(NamedTuple):
    """The inputs of one parameter's update."""

    group_index: int
    update_counter: StepCounter
    w: Tensor
    g: Tensor
    state: Slots
    t: Any  # an int, or a tracer while recording


class ShapedRule(Optimizer, Dataclass):
    """Base class for an optimizer that needs shapes, norms, matrix products or sums over all parameters.

    A subclass is a dataclass of hyperparameters, with `slots` for its state and an `update` for one parameter:

        class Normalized(optim.ShapedRule):
            lr: float = 0.01
            beta: float = 0.9

            slots = (optim.Slot("m"),)

            def update(self, w, g, state, t):
                state.m = self.beta * state.m + g
                return w - self.lr * state.m / (state.m.norm() + 1e-12)

    A step calls `sums` for each parameter that has a gradient, then `constants` once, and then `update` for each of
    those parameters. Hyperparameters are declared as for `Rule`, and may also be `float | None` or a `Literal`.

    Compiling runs these methods once and records their kernel calls, so they may branch and loop on shapes and
    hyperparameters. `t`, `self.lr` and scalar slots change between steps: use them in arithmetic, comparisons,
    `mg.where` and `mg.minimum`, but not in `if`, `min`, `max`, `math` or NumPy. `fit` runs an optimizer that cannot be
    recorded eagerly, and gives the cause in `history.eager_reason`. The methods can call a numba kernel with
    `mg.launch`, and a NumPy function with `mg.launch_numpy`.

    Attributes:
        HOOKS: The names of the methods that a step calls.
    """

    if typing.TYPE_CHECKING:
        params: Params
        _: dataclasses.KW_ONLY
        maximize: bool = False

    HOOKS = ("sums", "constants", "update")
    _base_init = typing.cast(Any, Optimizer.__init__)  # called by the generated constructor of a subclass

    def sums(self, w: Tensor, g: Tensor, state: Slots, t: int) -> tuple[Any, ...]:
        """Return this parameter's terms of any sums over all parameters. The arguments are those of `update`."""
        return ()

    def constants(self, t: int, *sums: Any, **_: Any) -> tuple[Any, ...]:
        """Return the values that are computed once per step. An override may assign to `self.shared`.

        Args:
            t: The first parameter's update count, from 1. The hyperparameters on `self` are the first group's.
            *sums: The results of `sums`, added over all parameters that have a gradient.

        Returns:
            The last arguments of `update`. The default is `sums`.
        """
        return sums

    def update(self, w: Tensor, g: Tensor, state: Slots, t: int, *constants: Any, **_: Any) -> Tensor:
        """Compute the update of one parameter. The hyperparameters on `self` are those of the parameter's group.

        Args:
            w: The parameter.
            g: Its gradient, of the same shape, and negated under `maximize`.
            state: Its slots, as attributes that can be read and assigned.
            t: Its update count, from 1.
            *constants: The results of `constants`.

        Returns:
            The new weights, in the shape of `w`.
        """
        # A wrapper, or an optimizer whose `probe` changes the weights, does not need an `update`.
        if self.unwrap_chain() == [self] and not self.needs_closure:
            raise NotImplementedError(f"{type(self).__name__} requires a method update(self, w, g, state, t)")
        return w

    @property
    def shared(self) -> Slots:
        """The slots declared with `shared=True`, as attributes that can be read and assigned."""
        group = next(group for group in self.hyperparameter_groups if group.states)
        return Slots(group, group["params"][0], shared=True)

    def __init_subclass__(cls) -> None:
        declare_hyperparameters(cls, cls._base_init)

    def _update_parameters(self) -> None:
        self._run_hooks(None)

    def _record_updates(self, recorder: Recorder) -> None:
        self._run_hooks(recorder)

    @no_grad()
    @np.errstate(all="ignore")  # compiled code overflows without a warning, so NumPy scalars must too
    def _run_hooks(self, recorder: Recorder | None) -> None:
        updates = self._prepare_updates(recorder)
        if not updates:
            return
        terms = [_convert_to_tuple(self._call_hook(self.sums, update)) for update in updates]
        sums = (functools.reduce(operator.add, column) for column in zip(*terms, strict=True))
        constants = _convert_to_tuple(self.constants(updates[0].t, *sums))
        for update in updates:
            self._store_weights(update.w, self._call_hook(self.update, update, *constants))
            if recorder is None:
                update.update_counter.value += 1

    def _prepare_updates(self, recorder: Recorder | None) -> list[_ParameterUpdate]:
        """Return the inputs of every update, so that all gradients and learning rates are validated up front."""
        updates = []
        for group_index, (group, own_group) in enumerate(
            zip(self.param_groups, self.hyperparameter_groups, strict=True)
        ):
            if recorder is None:
                own_group.get_lr(own_group.steps.value + 1)  # raises if the schedule's value is invalid
            else:
                recorder.add_guards(group)
                recorder.add_guards(own_group)
            for w, storage in own_group.states.items():
                grad = group.get_descent_gradient(w)
                if grad is None:
                    continue
                g = Tensor.from_array(grad)
                t = storage.t.value + 1 if recorder is None else _record_update_count(storage.t, recorder)
                updates.append(_ParameterUpdate(group_index, storage.t, w, g, Slots(own_group, w), t))
        return updates

    def _call_hook(self, hook: Callable[..., Any], update: _ParameterUpdate, *constants: Any) -> Any:
        with select_group(self, update.group_index):
            return hook(update.w, update.g, update.state, update.t, *constants)

    def _store_weights(self, w: Tensor, new_weights: Any) -> None:
        if getattr(new_weights, "shape", None) != w.shape:
            actual = f"shape {new_weights.shape}" if hasattr(new_weights, "shape") else repr(new_weights)
            raise ValueError(
                f"{type(self).__name__}.update must return the new weights, of shape {w.shape}, got {actual}"
            )
        if new_weights is not w:
            store_flushed(w.get_storage(), get_array(new_weights))


def _convert_to_tuple(result: Any) -> tuple[Any, ...]:
    if result is None:
        return ()
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _record_update_count(counter: StepCounter, recorder: Recorder) -> Any:
    """Record an increment of `counter`, and return its new value as a tracer."""
    t = allocate_buffer((), INT64)
    launch(_fill_scalar, (t, recorder.advance_counter(counter)))
    return recorder.make_scalar_tracer(t)


@jit.kernel
def _fill_scalar(scalar_array: Array, value: int) -> None:
    scalar_array[()] = value
