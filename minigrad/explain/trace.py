"""Traces of one training step: the forward pass, the backward pass and the update of every weight."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minigrad import nn, optim
from minigrad.autograd.gradients import check_scalar_result, compute_gradient_arrays
from minigrad.autograd.hooks import suspend_op_hooks
from minigrad.autograd.tensor import Tensor
from minigrad.display.formatting import compute_rms, escape_unprintable, format_array_preview, format_number
from minigrad.display.sections import Displayable, Section
from minigrad.explain.dry_run import build_objective, clone_optimizer, dry_run
from minigrad.explain.graph import Graph, name_constants, record_batch_graph, record_graph
from minigrad.explain.layer_names import build_layer_table
from minigrad.explain.step_capture import ParameterTrace, capture_step
from minigrad.explain.weight_update import Update
from minigrad.optim.clipping import MAX_NORM_RANGE
from minigrad.optim.minimize import build_point_optimizer
from minigrad.optim.optimizer import Closure
from minigrad.train.objective import Loss
from minigrad.train.step import BatchClosure, TrainingStep
from minigrad.validation import check_integer, get_choice

# A parameter name followed by an index, as in "0.weight[3, 17]".
_INDEXED_WEIGHT_PATTERN = re.compile(r"(.*)\[([-\d, ]*)\]")


@dataclass(repr=False, eq=False)
class Trace(Displayable):
    """All intermediate values of one training step, as returned by `trace_step`.

    Printing a trace shows the output and gradient of every op, and the optimizer's equations for one weight.

    Attributes:
        graph: The computation graph of the loss.
        parameters: A `ParameterTrace` for every parameter, by `state_dict` name. It has the arrays `w`, `g`, `step`,
            `w_next`, `theta` and `theta_next`, and the dicts `state_before` and `state`.
        weight: The weight whose update is printed, or None for the default of `update`.
        layer_table: A printed table that maps parameter names to layers, if the model is a flat `Sequential`.
    """

    graph: Graph
    parameters: dict[str, ParameterTrace]
    weight: str | None = None
    layer_table: Section | None = None

    @property
    def loss(self) -> float:
        """The loss of the batch before the step."""
        return self.graph.nodes[-1].value.item()

    def update(self, weight: str | None = None) -> Update:
        """Return the optimizer's equations for one weight.

        Args:
            weight: A parameter name with an optional index, such as `"0.weight[3, 17]"`. Without an index, the element
                with the largest absolute gradient is selected. None selects the first parameter that the step updates.

        Returns:
            The update. Each of its `equations` has `name`, `formula`, `numbers` and `value`.

        Raises:
            ValueError: If the parameter name or the index is invalid.
        """
        if weight is None:
            updated_names = (name for name, parameter in self.parameters.items() if parameter.call is not None)
            weight = next(updated_names, next(iter(self.parameters)))
        name = weight
        index_text = None
        match = _INDEXED_WEIGHT_PATTERN.fullmatch(weight.strip()) if isinstance(weight, str) else None
        if match and weight not in self.parameters:
            name, index_text = match.groups()
        parameter = get_choice("weight", name, self.parameters)
        return Update(escape_unprintable(name), parameter, _resolve_index(parameter, index_text, weight))

    def build_sections(self) -> Iterable[Section]:
        """Yield the tables of layers, forward values, gradients, one weight's update and parameter statistics."""
        if self.layer_table:
            yield self.layer_table
        yield from self.graph.build_sections()
        yield from self.update(self.weight).build_sections()
        rows = []
        for name, parameter in self.parameters.items():
            magnitudes = [format_number(compute_rms(array), 3) for array in (parameter.w, parameter.g, parameter.step)]
            rows.append((escape_unprintable(name), str(parameter.w.shape), *magnitudes))
        if len(rows) > 1:
            caption = "The same rule updates every other weight."
            yield Section("All parameters", caption, ("Name", "Shape", "rms of w", "of g", "of the step"), rows)


class TraceList(Displayable, list[Trace]):
    """A list with one `Trace` per step, as returned by `trace_minimize`."""

    def build_sections(self) -> Iterable[Section]:
        """Yield the graph of the first step, the update of every step, and the trajectory."""
        yield from self[0].graph.build_sections()
        for trace in self:
            yield from trace.update(trace.weight).build_sections()
        rows = [
            (str(step), format_number(trace.loss), format_array_preview(trace.parameters["x"].theta_next))
            for step, trace in enumerate(self, start=1)
        ]
        yield Section("Trajectory", "", ("Step", "f before", "x after"), rows)


def trace_step(
    model: nn.Module,
    X: ArrayLike,
    y: ArrayLike,
    *,
    loss: Loss,
    optimizer: optim.Optimizer,
    weight: str | None = None,
    clip_norm: float | None = None,
) -> Trace:
    """Run the next training step on one batch, record its intermediate values, and undo it.

    Args:
        model: The model. It runs in its current mode.
        X: The inputs of the batch.
        y: The targets of the batch.
        loss: A function of `(prediction, target)`.
        optimizer: The optimizer. A copy with the same state takes the step.
        weight: The weight whose equations are printed, such as `"0.weight[3, 17]"`. See `Trace.update`.
        clip_norm: The maximum global gradient norm, as in `fit`.

    Returns:
        The trace, whose values are bitwise equal to those of the actual next step.

    Raises:
        TypeError: If `loss` is not callable.
        ValueError: If `weight` does not exist, or `fit` would reject the data or `clip_norm`.
    """
    objective = build_objective(model, X, y, loss, optimizer)
    if clip_norm is not None:
        clip_norm = MAX_NORM_RANGE.check("clip_norm", clip_norm)
    # The constructor validates the optimizer and `clip_norm` as `fit` does.
    optimizer_copy = TrainingStep(objective, clone_optimizer(optimizer), clip_norm).optimizer
    inputs, targets, _ = objective.get_batch(objective.training, np.arange(len(objective.training.X)))
    with dry_run(model, optimizer):
        trace = trace_batch(model, lambda: objective(inputs, targets, None), optimizer_copy, weight, clip_norm, inputs)
    name_constants(trace.graph, {"y": targets})
    return trace


def trace_batch(
    model: nn.Module,
    compute_loss: Callable[[], Tensor],
    optimizer: optim.Optimizer,
    weight: str | None = None,
    clip_norm: float | None = None,
    X: Tensor | None = None,
) -> Trace:
    """Take one step and return its trace. This modifies `model` and `optimizer`, so call it inside `dry_run`."""

    def clip_gradients() -> None:
        if clip_norm is not None:
            optim.clip_grad_norm(optimizer.parameters(), clip_norm)

    def run_forward_backward() -> Tensor:
        model.zero_grad()
        loss = compute_loss()
        loss.backward()
        clip_gradients()
        return loss

    optimizer.train()
    optimizer.zero_grad()
    # Create the closure before the forward pass, so that it repeats the dropout masks that the graph shows.
    closure = BatchClosure(model, run_forward_backward)
    graph = record_batch_graph(model, compute_loss, X)
    closure.first_loss = Tensor(graph.nodes[-1].value)
    clip_gradients()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    trace = _trace_optimizer_step(graph, parameters, optimizer, closure, weight)
    trace.layer_table = build_layer_table(model)
    return trace


def trace_minimize(
    f: Callable[[Tensor], Tensor],
    x0: ArrayLike,
    optimizer: str | type[optim.Optimizer] = "sgd",
    steps: int = 3,
    *,
    weight: str | None = None,
    **hyperparameters: Any,
) -> TraceList:
    """Trace the first steps of an optimizer on a scalar function, without a line search.

    Args:
        f: A function from one tensor to a scalar tensor.
        x0: The starting point, converted to float64. The traces name this parameter `"x"`.
        optimizer: An optimizer name or class.
        steps: The number of steps, at least 1.
        weight: The element whose equations are printed, such as `"x[1]"`. The default is the element with the largest
            absolute gradient in the first step.
        **hyperparameters: Keyword arguments for the optimizer, such as `lr`.

    Returns:
        A list with one `Trace` per step. It prints the first step's graph and every step's update.
    """
    x = Tensor(x0, requires_grad=True, dtype=np.float64)
    optimizer_instance = build_point_optimizer(optim.find_rule(optimizer), x, hyperparameters)

    def run_forward_backward() -> Tensor:
        value = check_scalar_result(f(x))
        x.grad = compute_gradient_arrays(value, [x])[0] if value.requires_grad else None
        return value

    traces = TraceList()
    for _ in range(check_integer("steps", steps, 1)):
        graph = record_graph(run_forward_backward, "f", {"x": x})
        trace = _trace_optimizer_step(graph, {"x": x}, optimizer_instance, run_forward_backward, weight)
        weight = weight or trace.update().weight  # print the same element in every step
        trace.weight = weight
        traces.append(trace)
    return traces


def _trace_optimizer_step(
    graph: Graph, parameters: Mapping[str, Tensor], optimizer: optim.Optimizer, closure: Closure, weight: str | None
) -> Trace:
    with suspend_op_hooks():
        parameter_traces = capture_step(optimizer, parameters.values(), closure)
    trace = Trace(graph, {name: parameter_traces[parameter] for name, parameter in parameters.items()}, weight)
    if weight is not None:
        trace.update(weight)  # raises for an invalid `weight` now, not when the trace is printed
    return trace


def _resolve_index(parameter: ParameterTrace, index_text: str | None, weight: str) -> tuple[int, ...]:
    """Parse `index_text` into non-negative indices. None selects the element with the largest absolute gradient."""
    shape = parameter.w.shape
    try:
        if index_text is None:
            return tuple(map(int, np.unravel_index(np.abs(parameter.g).argmax(), shape)))
        indices = [int(token) for token in index_text.replace(",", " ").split()]
        return tuple(range(size)[index] for size, index in zip(shape, indices, strict=True))
    except IndexError, ValueError:
        raise ValueError(f"weight must be an element of a parameter of shape {shape}, got {weight!r}") from None
