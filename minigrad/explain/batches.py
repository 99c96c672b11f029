"""The loss of one batch as a function of the parameters, built from a dataset or from a recorded tape.

A tape holds the inputs, the targets and every op of the user's code, so it can be replayed with other parameter values
without any knowledge of the training loop.
"""

import copy
import functools
import operator
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from minigrad import nn
from minigrad.arrays import Array
from minigrad.autograd import custom_ops
from minigrad.autograd.tape import Identity, Operation, find_descendants, tape
from minigrad.autograd.tensor import Tensor
from minigrad.explain import op_types
from minigrad.train.data import ArrayDataset
from minigrad.train.objective import Objective

# A tape cannot switch BatchNorm to evaluation mode, so `TapeBatch` treats "eval" as "train_no_dropout".
type Mode = Literal["train", "train_no_dropout", "eval"]
type Task = Literal["multiclass", "logistic", "regression"]

# The task implied by the op that combines the model's output with the targets.
_TASK_BY_OP: dict[type, Task] = {
    op_types.CrossEntropy: "multiclass",
    op_types.LogisticLoss: "logistic",
    op_types.Subtract: "regression",
}
# A subtraction computes a residual only if one of these ops consumes its result.
_RESIDUAL_PENALTY_OPS = (op_types.Square, op_types.Power, op_types.Multiply, op_types.Abs, op_types.Huber)


class Predictions(NamedTuple):
    """A model's raw outputs for some rows, with the inputs and targets of those rows."""

    inputs: Array
    outputs: Array
    targets: Array
    task: Task

    @property
    def class_count(self) -> int:
        """The number of classes, or 0 for regression and multi-label tasks."""
        if self.task == "multiclass":
            return self.outputs.shape[1]
        is_binary = self.task == "logistic" and self.outputs.size == len(self.outputs)
        return 2 if is_binary else 0

    @property
    def true_labels(self) -> Array:
        """The targets as class indices."""
        return np.round(self.targets.ravel().astype(float)).astype(np.intp)

    @property
    def predicted_labels(self) -> Array:
        """The most probable class index of every row."""
        if self.task == "multiclass":
            return self.outputs.argmax(axis=1)
        return (self.outputs.ravel() > 0).astype(np.intp)

    def drop_duplicates(self) -> Predictions:
        """Return a copy without repeated rows, which occur when a row was sampled into several batches."""
        arrays = (self.inputs, self.outputs.round(3), self.targets)
        row_keys = np.hstack([array.reshape(len(array), -1) for array in arrays])
        _, first_indices = np.unique(row_keys, axis=0, return_index=True)
        indices = np.sort(first_indices)
        return Predictions(self.inputs[indices], self.outputs[indices], self.targets[indices], self.task)


class Batch(Protocol):
    """A fixed batch whose loss can be recomputed at the current parameter values."""

    def compute_loss(self, mode: Mode) -> Tensor:
        """Return the scalar loss, with its tape."""

    def get_predictions(self, loss: Tensor) -> Predictions | None:
        """Return the predictions for the latest `compute_loss` result, or None if the task is not recognized."""


@dataclass(eq=False)
class DatasetBatch:
    """A batch defined by row indices into a dataset."""

    objective: Objective
    dataset: ArrayDataset
    row_indices: Array

    def compute_loss(self, mode: Mode) -> Tensor:
        """Put the model in `mode` and return the loss. A single row runs in evaluation mode, as BatchNorm requires."""
        model = self.objective.model
        model.train(mode != "eval" and len(self.row_indices) > 1)
        for module in model.modules():
            module.training &= mode == "train" or not module.get_random_counters()
        return self.objective(*self.objective.get_batch(self.dataset, self.row_indices))

    def get_predictions(self, loss: Tensor) -> Predictions | None:
        """Return classifier outputs from the tape of `loss`, or else run `model.predict`."""
        X = self.dataset.X[self.row_indices]
        y = self.dataset.y[self.row_indices]
        predictions = _extract_predictions(loss)
        if predictions is not None and predictions.task != "regression" and len(predictions.outputs) == len(X):
            return predictions._replace(inputs=X)
        return compute_predictions(self.objective.model, X, y, is_logistic=False)


@dataclass(eq=False)
class TapeBatch:
    """A batch defined by the recorded losses of one step. Gradient accumulation records several."""

    losses: list[Tensor]
    parameters: Container[Tensor]

    def compute_loss(self, mode: Mode) -> Tensor:
        """Replay every recorded tape and return the sum of the losses."""
        losses = [replay_tape(loss, self.parameters, apply_dropout=mode == "train") for loss in self.losses]
        return functools.reduce(operator.add, (loss.reshape(()) if loss.ndim else loss for loss in losses))

    def get_predictions(self, loss: Tensor) -> Predictions | None:
        """Return the outputs and targets on the tape of `loss`."""
        return _extract_predictions(loss)


def compute_predictions(model: nn.Module, X: Array, y: Array, is_logistic: bool) -> Predictions | None:
    """Run `model.predict(X)` and infer the task. Return None if the outputs do not correspond to `y`."""
    outputs = model.predict(X)
    if isinstance(outputs, tuple):
        return None
    output_count = outputs.shape[-1] if outputs.ndim == 2 else 0
    if output_count > 1 and y.size == len(y) and np.isin(y, range(output_count)).all():
        return Predictions(X, outputs, y, "multiclass")
    if outputs.size != y.size:
        return None
    return Predictions(X, outputs, y, "logistic" if is_logistic else "regression")


def replay_tape(
    loss: Tensor,
    parameters: Container[Tensor],
    apply_dropout: bool = True,
    overrides: Mapping[Tensor, Tensor] | None = None,
) -> Tensor:
    """Recompute `loss` from its tape, with the current values of `parameters` and the recorded values of other leaves.

    `overrides` maps intermediate tensors to their replacements.
    """
    replacements = dict(overrides or {})

    def resolve_input(source: Tensor, recorded_value: Array) -> Tensor:
        if source in replacements:
            return replacements[source]
        return source if source in parameters else Tensor.from_array(recorded_value)

    for tensor in truncate_tape(loss, replacements):
        op = tensor.op
        if op is None or tensor in replacements:
            continue
        inputs = [resolve_input(source, value) for source, value in zip(op.inputs, op.values, strict=True)]
        if isinstance(op, Identity) or (type(op) is op_types.DropoutMask and not apply_dropout):
            replacements[tensor] = inputs[0]
        elif isinstance(op, custom_ops.Op):
            replacements[tensor] = custom_ops.apply(op, *inputs)
        else:
            replacements[tensor] = copy.copy(op).apply(*inputs)
    return replacements.get(loss, loss)


def truncate_tape(loss: Tensor, boundary: Container[Tensor]) -> list[Tensor]:
    """Return the tape of `loss`, omitting tensors that reach it only through a tensor in `boundary`."""
    tensors = tape(loss)
    required_tensors = {loss}
    for tensor in reversed(tensors):
        if tensor in required_tensors and tensor.op is not None and tensor not in boundary:
            required_tensors.update(tensor.op.inputs)
    return [tensor for tensor in tensors if tensor in required_tensors]


def find_layer_outputs(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors that were computed by a linear layer or a matrix product."""
    return [tensor for tensor in tensors if isinstance(tensor.op, op_types.LAYER_OPS)]


def get_layer_op(layer_output: Tensor) -> Operation:
    """Return the op of a tensor from `find_layer_outputs`. Input 0 is the layer's input, and input 1 its weight."""
    assert layer_output.op is not None
    return layer_output.op


def _extract_predictions(loss: Tensor) -> Predictions | None:
    """Return the operands of the first op that combines the last layer's output with the targets."""
    tensors = tape(loss)
    layer_outputs = find_layer_outputs(tensors)
    if not layer_outputs:
        return None
    output_descendants = find_descendants({layer_outputs[-1]}, tensors)
    residuals: set[Tensor] = set()
    for tensor in tensors:
        if tensor.op is not None and type(tensor.op) in _RESIDUAL_PENALTY_OPS:
            residuals.update(tensor.op.inputs)

    for tensor in tensors:
        op = tensor.op
        if op is None or output_descendants.isdisjoint(op.inputs):
            continue
        task = _TASK_BY_OP.get(type(op))
        if task is None or op.needs_grad.count(True) != 1 or (task == "regression" and tensor not in residuals):
            continue
        outputs, targets = op.values if op.needs_grad[0] else op.values[::-1]
        if outputs.ndim and outputs.shape[:1] == targets.shape[:1]:
            return Predictions(_get_layer_input(layer_outputs[0], len(outputs)), outputs, targets, task)
    return None


def _get_layer_input(layer_output: Tensor, row_count: int) -> Array:
    """Return the layer's input, or an array with no columns if the input does not have `row_count` rows."""
    inputs = get_layer_op(layer_output).values[0]
    return inputs if len(inputs) == row_count else np.empty((row_count, 0))
