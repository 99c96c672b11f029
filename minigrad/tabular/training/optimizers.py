"""The optimizers and learning-rate schedules of ensemble members."""

from typing import Any

from minigrad import nn, optim
from minigrad.optim.traits import get_base_class, get_traits

WARMUP_FRACTION = 0.05
ADAM_BETAS = (0.9, 0.95)


def build_optimizer(
    network: nn.Sequential, optimizer_class: type[optim.Optimizer], lr: float, weight_decay: float, step_count: int
) -> optim.Optimizer:
    """Return an optimizer with a learning-rate schedule, for a network whose first layer is an `nn.Scale`.

    If `lr` or `weight_decay` is 0, it is not passed to the optimizer's constructor.
    """
    hyperparameters: dict[str, Any] = {}
    if lr:
        hyperparameters["lr"] = lr
    if weight_decay:
        hyperparameters["weight_decay"] = weight_decay
    if get_traits(optimizer_class).has_adam_betas:
        hyperparameters["betas"] = ADAM_BETAS
    elif get_base_class(optimizer_class) is optim.Muon:
        hyperparameters["adamw_betas"] = ADAM_BETAS
        hyperparameters["adjust_lr_fn"] = "match_rms_adamw"
    if not is_tuned_optimizer(optimizer_class):
        return apply_lr_schedule(optimizer_class(network.parameters(), **hyperparameters), step_count)

    input_scales, *parameters = network.parameters()
    param_groups: list[Any] = [
        {"params": [parameter for parameter in parameters if parameter.ndim == 2], "weight_decay": weight_decay},
        {"params": [parameter for parameter in parameters if parameter.ndim == 1], "weight_decay": 0.0},
        {"params": [input_scales], "weight_decay": 0.0, "lr": 3 * lr},
    ]
    return apply_lr_schedule(optimizer_class(param_groups, **hyperparameters), step_count)


def is_tuned_optimizer(optimizer_class: type[optim.Optimizer]) -> bool:
    """Return whether the learning rate and weight decay of the member configurations apply to this optimizer.

    Most other optimizers add weight decay to the gradient, where values this large would prevent learning.
    """
    return get_traits(optimizer_class).decouples_weight_decay


def requires_full_batch(optimizer_class: type[optim.Optimizer]) -> bool:
    """Return whether the optimizer uses a line search, as LBFGS does, which assumes the same loss in every step."""
    return get_traits(optimizer_class).uses_line_search


def get_clip_norm(optimizer: optim.Optimizer) -> float | None:
    """Return the maximum gradient norm for `optimizer`, or None if it needs no clipping."""
    return 1.0 if get_traits(optimizer).needs_clipping else None


def apply_lr_schedule(optimizer: optim.Optimizer, step_count: int) -> optim.Optimizer:
    """Give `optimizer` warmup and cosine decay over `step_count` steps, in place, and return it.

    AdagradDA and FTRL recompute the weights in proportion to the learning rate, so decay would shrink the weights to
    zero. LBFGS needs no schedule, and ScheduleFreeAdamW needs only warmup.
    """
    base_optimizer: Any = optimizer.get_base_optimizer()
    traits = get_traits(optimizer)
    warmup_steps = int(WARMUP_FRACTION * step_count)
    if traits.is_schedule_free:
        base_optimizer.warmup_steps = base_optimizer.warmup_steps or warmup_steps
    elif "lr" in base_optimizer.defaults and not (traits.rebuilds_weights or traits.uses_line_search):
        for group in optimizer.param_groups:
            group["lr"] = optim.schedules.cosine(group["lr"], total_steps=step_count, warmup_steps=warmup_steps)
    return optimizer
