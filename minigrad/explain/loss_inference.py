"""Inference of the built-in loss to evaluate validation data with, when `watch` is called without `loss`."""

from minigrad import nn
from minigrad.autograd.grad_mode import enable_grad
from minigrad.autograd.tape import find_descendants, tape
from minigrad.autograd.tensor import Tensor
from minigrad.explain import op_types
from minigrad.explain.batches import compute_predictions, find_layer_outputs, get_layer_op
from minigrad.train.data import ArrayDataset
from minigrad.train.objective import Loss, Objective

_MAX_SAMPLE_ROWS = 512

# In priority order: the first op that occurs after the last layer determines the loss.
_LOSS_BY_OP: dict[type, Loss] = {
    op_types.LogisticLoss: nn.binary_cross_entropy_with_logits,
    op_types.Huber: nn.huber_loss,
    op_types.Square: nn.mse_loss,
    op_types.Power: nn.mse_loss,
    op_types.Abs: nn.l1_loss,
    op_types.Multiply: nn.mse_loss,
}
_PER_ROW_LOSS_OPS = (op_types.CrossEntropy, op_types.LogisticLoss, op_types.Huber, op_types.Square)
# The ops that a standard regression loss may consist of.
_REGRESSION_LOSS_OPS = {
    op_types.Reshape,
    op_types.Slice,
    op_types.Cast,
    op_types.Broadcast,
    op_types.Subtract,
    op_types.Add,
    op_types.Divide,
    op_types.Sum,
    op_types.Mean,
    op_types.Sqrt,
    *_LOSS_BY_OP,
}


def infer_loss_from_targets(model: nn.Module, dataset: ArrayDataset) -> Loss:
    """Return cross-entropy for class labels and MSE for other targets. Raise ValueError if neither applies."""
    Objective(model, nn.mse_loss, dataset, None)  # the constructor raises a descriptive error for a 1-D X
    X = dataset.X[:_MAX_SAMPLE_ROWS]
    y = dataset.y[:_MAX_SAMPLE_ROWS]
    predictions = compute_predictions(model, X, y, is_logistic=False)
    if predictions is None:
        raise ValueError(
            f"validation targets of shape {dataset.y.shape} are neither valid class indices nor the shape of the "
            "model's output: pass loss=, a function of (prediction, target)"
        )
    return nn.cross_entropy if predictions.task == "multiclass" else nn.mse_loss


@enable_grad()
def infer_loss_from_tape(training_loss: Tensor, model: nn.Module, dataset: ArrayDataset) -> Loss | None:
    """Return the built-in loss that matches the tape of `training_loss`.

    Return None if there is no match, because evaluating with a different loss would give misleading findings.
    """
    default_loss = infer_loss_from_targets(model, dataset)
    last_weight, loss_ops = _find_ops_after_last_layer(training_loss)
    model_last_weight, model_ops = _find_ops_after_last_layer(model.eval()(dataset.X[:2]))
    has_extra_layer = model_last_weight is not None and last_weight is not model_last_weight
    if has_extra_layer or _has_sample_weights(training_loss):
        return None

    if default_loss is nn.cross_entropy:
        has_log_op = not loss_ops.isdisjoint([op_types.LogSoftmax, op_types.Log])
        model_returns_logits = model_ops.isdisjoint([op_types.Softmax, op_types.Divide])
        if op_types.CrossEntropy in loss_ops or (has_log_op and model_returns_logits):
            return default_loss
        return None

    is_regression_loss = op_types.Subtract in loss_ops and loss_ops - model_ops <= _REGRESSION_LOSS_OPS
    if op_types.LogisticLoss not in loss_ops and not is_regression_loss:
        return None
    return next((loss for op_type, loss in _LOSS_BY_OP.items() if op_type in loss_ops), None)


def _has_sample_weights(loss: Tensor) -> bool:
    """Return whether the tape multiplies a per-row loss by a non-scalar tensor."""
    for tensor in tape(loss):
        if tensor.op is None or type(tensor.op) is not op_types.Multiply:
            continue
        factors = tensor.op.inputs
        has_per_row_loss = any(type(factor.op) in _PER_ROW_LOSS_OPS for factor in factors)
        if has_per_row_loss and all(factor.ndim for factor in factors):
            return True
    return False


def _find_ops_after_last_layer(result: Tensor) -> tuple[Tensor | None, set[type]]:
    """Return the last layer's weight and the types of the ops that depend on that layer's output."""
    tensors = tape(result)
    layer_outputs = find_layer_outputs(tensors)
    if not layer_outputs:
        return None, {type(tensor.op) for tensor in tensors if tensor.op is not None}
    last_output = layer_outputs[-1]
    weight = tape(get_layer_op(last_output).inputs[1])[0]
    descendants = find_descendants({last_output}, tensors) - {last_output}
    return weight, {type(tensor.op) for tensor in descendants if tensor.op is not None}
