"""Properties that an optimizer class declares for other packages. They are neither hyperparameters nor saved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minigrad.optim.optimizer import Optimizer


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The value of an optimizer's `traits` class attribute. Query it with `get_traits`.

    The first three attributes describe the algorithm, and a subclass inherits them. The others are tuning results
    for the declaring class only, so a subclass that declares no traits gets their defaults.

    Attributes:
        uses_line_search: The optimizer chooses its own step size. It needs the full batch and unclipped gradients,
            and neither a tuned learning rate nor a schedule.
        rebuilds_weights: The weights are recomputed in proportion to `lr`, so a decaying schedule would zero them.
        is_schedule_free: The optimizer has `warmup_steps`, and needs no schedule.
        tabular_lr: The peak learning rate for tabular models, or None to use the class's default.
        playground_lr: The learning rate for a few seconds of training a small model.
        needs_clipping: The update has no second moment to bound a large gradient, so on tabular data no single
            learning rate is both stable and fast without gradient clipping.
        has_adam_betas: `betas` has the same meaning and useful values as in Adam.
        decouples_weight_decay: `weight_decay` scales the weights, so it can be much larger than an L2 penalty.
    """

    uses_line_search: bool = False
    rebuilds_weights: bool = False
    is_schedule_free: bool = False

    tabular_lr: float | None = None
    playground_lr: float = 0.01
    needs_clipping: bool = False
    has_adam_betas: bool = False
    decouples_weight_decay: bool = False


def get_base_class(optimizer_class: type[Optimizer]) -> type[Optimizer]:
    """Return the innermost class of a `Wrapper.around` result, or `optimizer_class` itself if it is not one."""
    while "parts" in vars(optimizer_class):
        _, optimizer_class = vars(optimizer_class)["parts"]
    return optimizer_class


def get_traits(optimizer: Optimizer | type[Optimizer]) -> Traits:
    """Return the traits of an optimizer or optimizer class. A wrapper has those of its base optimizer."""
    optimizer_class = get_base_class(optimizer) if isinstance(optimizer, type) else type(optimizer.get_base_optimizer())
    traits = optimizer_class.traits
    if "traits" in vars(optimizer_class):
        return traits
    return Traits(
        uses_line_search=traits.uses_line_search,
        rebuilds_weights=traits.rebuilds_weights,
        is_schedule_free=traits.is_schedule_free,
    )


def get_stability_limit(optimizer: Optimizer, group: Mapping[str, Any]) -> float | None:
    """Return `optimizer.compute_stability_limit(group)`, or None if a subclass changed the update that it describes."""
    optimizer_class = type(optimizer)
    declaring_class = next(base for base in optimizer_class.__mro__ if "compute_stability_limit" in vars(base))
    has_same_kernel = getattr(optimizer_class, "kernel", None) is getattr(declaring_class, "kernel", None)
    if optimizer.needs_closure or not has_same_kernel:
        return None
    return optimizer.compute_stability_limit(group)


def compute_momentum_limit(momentum: float, gradient_scale: float, nesterov: bool) -> float | None:
    """Return the stability limit on lr·L for m ← momentum·m + gradient_scale·g, or None if `gradient_scale` is 0."""
    if not gradient_scale:
        return None
    lookahead_divisor = 1 + 2 * momentum if nesterov else 1
    return (2 + 2 * momentum) / lookahead_divisor / gradient_scale
