"""The training objective: a model and a loss function, evaluated on batches of a dataset."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import nn
from minigrad.arrays import BOOL, INT64, Array
from minigrad.autograd.gradients import check_tensor_result
from minigrad.autograd.tensor import Tensor, get_array, to_user_array
from minigrad.kernels.indexing import take_rows
from minigrad.nn.inference import CHUNK_ROWS, has_row_interaction, needs_single_batch
from minigrad.nn.losses import check_labels, check_probabilities
from minigrad.optim import Optimizer
from minigrad.runtime.code_origin import is_minigrad_function
from minigrad.train.data import ArrayDataset, plan_batches

type Loss = Callable[..., Tensor]


class Objective:
    """A model and a loss function, with the training set and an optional validation set."""

    def __init__(self, model: nn.Module, loss: Loss, training: ArrayDataset, validation: ArrayDataset | None) -> None:
        self.model = model
        self.loss = loss
        self.training = training
        self.validation = validation
        self.dtype = np.dtype(model.dtype)
        self._has_checked_targets = False

        first_layer = next(layer for layer in model.modules() if type(layer) not in (nn.Sequential, nn.MLP))
        # A linear layer would interpret a 1-D batch as the features of a single row.
        if training.X.ndim == 1 and type(first_layer) is nn.Linear:
            raise ValueError(
                f"X must have shape (rows, {first_layer.in_features}), got {training.X.shape}; "
                "for a single feature, pass X.reshape(-1, 1)"
            )
        # Integer inputs stay integers so that they can be indices, and are int64 so that arithmetic cannot overflow.
        has_index_inputs = training.X.dtype.kind in "iu" and type(first_layer) is not nn.Linear
        self.input_dtype = INT64 if has_index_inputs else self.dtype

    def get_batch(self, dataset: ArrayDataset, row_indices: Array) -> tuple[Any, Any, Any]:
        """Gather the inputs, targets and sample weights of the rows `row_indices`.

        The inputs are a tensor. The targets and weights are arrays, or tracers while a step is being recorded.
        """
        row_indices = get_array(row_indices)
        X, y, weights = dataset
        input_dtype = self.input_dtype if X.dtype.kind in "iu" else self.dtype
        inputs = Tensor.from_array(take_rows(X, row_indices, input_dtype))
        targets = to_user_array(take_rows(y, row_indices, self._get_target_dtype(y)))
        batch_weights = None if weights is None else to_user_array(take_rows(weights, row_indices))
        return inputs, targets, batch_weights

    def __call__(self, inputs: Tensor, targets: Any, weights: Any) -> Tensor:
        """Return the loss of one batch from `get_batch`."""
        prediction = self.model(inputs)
        if not self._has_checked_targets and isinstance(prediction, Tensor):
            self._check_targets(prediction)
        if weights is None:
            batch_loss = self.loss(prediction, targets)
        else:
            batch_loss = self.loss(prediction, targets, sample_weight=weights)
        if check_tensor_result(batch_loss, "loss").size != 1:
            raise ValueError(f"loss must return a scalar, the mean over rows, got shape {batch_loss.shape}")
        return batch_loss

    def compute_mean_loss(self, dataset: ArrayDataset) -> float:
        """Return the mean loss over all rows of `dataset` in evaluation mode, in chunks if the model allows it."""
        row_count = len(dataset.X)
        loss_sum = 0.0
        start = 0
        with self.model.use_eval_mode():
            chunk_plan = plan_batches(row_count, self._choose_chunk_size(dataset), merge_single_row=True)
            for chunk_size, chunk_count in chunk_plan:
                for _ in range(chunk_count):
                    batch = self.get_batch(dataset, np.arange(start, start + chunk_size))
                    loss_sum += chunk_size * self(*batch).item()
                    start += chunk_size
        return loss_sum / row_count

    def _get_target_dtype(self, y: Array) -> np.dtype[Any]:
        if y.dtype.kind == "f":
            return self.dtype
        return BOOL if y.dtype == BOOL else INT64

    def _choose_chunk_size(self, dataset: ArrayDataset) -> int:
        """Return the rows per forward pass: all of them if a row's output may depend on the other rows."""
        row_count = len(dataset.X)
        if needs_single_batch(self.model, row_count):
            return row_count
        if all(is_minigrad_function(module.forward) for module in self.model.modules()):
            return CHUNK_ROWS

        def run_forward(row_indices: Array) -> Any:
            inputs, _, _ = self.get_batch(dataset, row_indices)
            return self.model(inputs)

        return row_count if has_row_interaction(run_forward, row_count) else CHUNK_ROWS

    def _check_targets(self, prediction: Tensor) -> None:
        """Validate all targets before the first update. The class count is known only from the first `prediction`."""
        loss = unwrap_loss(self.loss)
        for name, dataset in (("y", self.training), ("validation y", self.validation)):
            if dataset is None:
                continue
            if loss is nn.cross_entropy and dataset.y.ndim == 1 and prediction.ndim == 2:
                check_labels(dataset.y, prediction.shape[1], name)
            elif loss is nn.binary_cross_entropy_with_logits:
                check_probabilities(dataset.y, name)
        self._has_checked_targets = True


def get_training_dtype(model: nn.Module, optimizer: Optimizer) -> np.dtype[np.floating]:
    """Return the float type of `model`, after checking that `optimizer` can train it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {model!r}")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an instance, such as optim.Adam(model.parameters()), got {optimizer!r}")
    if set(model.parameters()).isdisjoint(optimizer.parameters()):
        raise ValueError("optimizer has none of this model's parameters: construct it from model.parameters()")
    if not any(parameter.requires_grad for parameter in optimizer.parameters()):
        raise ValueError("all of the optimizer's parameters are frozen: they have requires_grad=False")
    return np.dtype(model.dtype)


def unwrap_loss(loss: Loss) -> Loss:
    """Return the function inside any `functools.partial` wrappers around `loss`."""
    while isinstance(loss, functools.partial):
        loss = loss.func
    return loss


def get_loss_name(loss: Loss) -> str:
    """Return the name of the loss function, or of its class if it is a callable object."""
    function = unwrap_loss(loss)
    return getattr(function, "__name__", type(function).__name__)
