"""Capture of every parameter's value and optimizer state before and after one optimizer step."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.explain.line_tracing import TracedStatement, trace_rule_methods
from minigrad.optim import Optimizer
from minigrad.optim.optimizer import Closure


class KernelCall(NamedTuple):
    """The inputs of the update rule for one parameter, other than the weights and the slots."""

    optimizer: Optimizer  # including wrappers
    g: Array  # differs from `ParameterTrace.g` if the optimizer re-evaluated its closure
    hyperparameter_values: list[Any]
    t: int
    maximize: bool
    statements: list[TracedStatement]  # executed by `ShapedRule` methods

    @property
    def base_rule(self) -> Optimizer:
        """The optimizer without its wrappers."""
        return self.optimizer.get_base_optimizer()


@dataclass(eq=False)
class ParameterTrace:
    """The effect of one optimizer step on one parameter.

    Attributes:
        w: The value before the step.
        g: The gradient, or zeros if the parameter received none.
        step: The update, `w - w_next`.
        w_next: The value after the step.
        state_before: The optimizer's slots before the step, including shared slots.
        state: The optimizer's slots after the step, including shared slots.
        theta: The iterate before the step. It equals `w`, except that it is the textbook iterate for NAG, and the
            evaluation weights for a rule that averages.
        theta_next: The iterate after the step.
        call: The other inputs of the update rule, or None if the optimizer did not update the parameter.
    """

    w: Array
    g: Array
    step: Array
    w_next: Array
    state_before: dict[str, Array]
    state: dict[str, Array]
    theta: Array = field(repr=False)
    theta_next: Array = field(repr=False)
    call: KernelCall | None = field(repr=False)


class _ParameterState(NamedTuple):
    w: Array
    slots: dict[str, Array]
    theta: Array


def capture_step(optimizer: Optimizer, parameters: Iterable[Tensor], closure: Closure) -> dict[Tensor, ParameterTrace]:
    """Call `optimizer.step` and return a trace for each of `parameters`."""
    parameters = list(parameters)
    grads = {
        parameter: parameter.grad.copy()
        for parameter in [*parameters, *optimizer.parameters()]
        if parameter.grad is not None
    }
    rule_arguments = {
        parameter: (group.get_kernel_hyperparameters(), state.t.value + 1, group["maximize"])
        for group in optimizer.param_groups
        for parameter, state in group.states.items()
        if parameter in grads
    }

    states_before = _copy_states(optimizer, parameters)
    with trace_rule_methods(optimizer) as statements:
        if optimizer.needs_closure:
            optimizer.step(closure)
        else:
            optimizer.step()

    calls = {}
    for parameter, (hyperparameter_values, t, maximize) in rule_arguments.items():
        last_grad = grads[parameter]
        if optimizer.needs_closure and parameter.grad is not None:
            last_grad = parameter.grad.copy()
        parameter_statements = [
            statement for statement in statements if statement.parameter is parameter or statement.parameter is None
        ]
        calls[parameter] = KernelCall(optimizer, last_grad, hyperparameter_values, t, maximize, parameter_statements)

    states_after = _copy_states(optimizer, parameters)
    traces = {}
    for parameter in parameters:
        old_state = states_before[parameter]
        new_state = states_after[parameter]
        with np.errstate(all="ignore"):
            step = np.asarray(old_state.w - new_state.w)
        traces[parameter] = ParameterTrace(
            w=old_state.w,
            g=grads.get(parameter, np.zeros_like(old_state.w)),
            step=step,
            w_next=new_state.w,
            state_before=old_state.slots,
            state=new_state.slots,
            theta=old_state.theta,
            theta_next=new_state.theta,
            call=calls.get(parameter),
        )
    return traces


def _copy_states(optimizer: Optimizer, parameters: list[Tensor]) -> dict[Tensor, _ParameterState]:
    optimizer_state = optimizer.state
    iterates = dict(zip(optimizer.parameters(), optimizer.iterates(), strict=True))
    # Shared slots are stored with the optimizer's first parameter.
    shared_names = {slot.name for rule in optimizer.unwrap_chain() for slot in rule.slots if slot.shared}
    first_state = optimizer_state[optimizer.parameters()[0]]
    shared_slots = {name: array.copy() for name, array in first_state.items() if name in shared_names}

    states = {}
    for parameter in parameters:
        slots = {}
        if parameter in optimizer_state:
            for name, array in optimizer_state[parameter].items():
                if name != "t" and name not in shared_slots:
                    slots[name] = array.copy()
            slots |= shared_slots
        theta = iterates[parameter] if parameter in iterates else parameter.data.copy()
        states[parameter] = _ParameterState(parameter.data.copy(), slots, theta)
    return states
