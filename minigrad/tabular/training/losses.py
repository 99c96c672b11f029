"""The loss functions of ensemble members."""

import functools

from minigrad import nn
from minigrad.autograd.tensor import Tensor
from minigrad.tabular.ensemble import MAX_LOG_OUTPUT
from minigrad.tabular.training.config import MemberConfig
from minigrad.train.objective import Loss
from minigrad.validation import get_choice

_CLASSIFICATION_LOSSES: dict[str, Loss] = {"cross_entropy": nn.cross_entropy}
_REGRESSION_LOSSES: dict[str, Loss] = {"mse": nn.mse_loss, "l1": nn.l1_loss, "huber": nn.huber_loss}


def select_loss(loss: str | Loss | None, config: MemberConfig, is_classification: bool) -> Loss:
    """Return the function that `Recipe.loss` specifies or, if `loss` is None, the default for `config`."""
    if callable(loss):
        return loss
    if loss is not None:
        return get_choice("loss", loss, _CLASSIFICATION_LOSSES if is_classification else _REGRESSION_LOSSES)
    if is_classification:
        return functools.partial(nn.cross_entropy, label_smoothing=config.label_smoothing)
    return poisson_loss if config.has_log_link else nn.mse_loss


def poisson_loss(log_mean: Tensor, target: Tensor, sample_weight: Tensor | None = None) -> Tensor:
    """Return the mean Poisson negative log-likelihood, up to a constant.

    It is minimal where `exp(log_mean)` is the mean of `target`. The squared error of logarithms would underestimate
    that mean.
    """
    z = log_mean[:, 0]
    # Above MAX_LOG_OUTPUT the exponential continues linearly, so that it cannot overflow.
    mean = z.clip(max=MAX_LOG_OUTPUT).exp() * (1 + (z - MAX_LOG_OUTPUT).relu())
    losses = mean - target * z
    if sample_weight is not None:
        losses = losses * sample_weight
    return losses.mean()
