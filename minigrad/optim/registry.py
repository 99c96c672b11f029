"""Lookup of optimizer classes by name, and parsing of the optimizer lists that `race` and `compare` accept."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

from minigrad.introspection import get_signature
from minigrad.optim.algorithms.adam import Adam, AdamW, AMSGrad
from minigrad.optim.algorithms.adam_variants import Adamax, Lion, NAdam, RAdam
from minigrad.optim.algorithms.adaptive import Adadelta, Adagrad, RMSprop
from minigrad.optim.algorithms.lbfgs import LBFGS
from minigrad.optim.algorithms.muon import Muon
from minigrad.optim.algorithms.parameter_free import Prodigy, ScheduleFreeAdamW
from minigrad.optim.algorithms.proximal import FTRL, AdagradDA, ProximalAdagrad, ProximalGD
from minigrad.optim.algorithms.sgd import NAG, SGD, Momentum
from minigrad.optim.algorithms.soap import SOAP
from minigrad.optim.algorithms.wrappers import SAM, Averaged
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.wrapper import Wrapper
from minigrad.validation import get_choice

type OptimizerOrName = str | type[Optimizer]
type HyperparametersOrLr = Mapping[str, Any] | float | None

_OPTIMIZER_CLASSES: tuple[type[Optimizer], ...] = (
    Adam,
    AdamW,
    AMSGrad,
    Adamax,
    NAdam,
    RAdam,
    Adadelta,
    Adagrad,
    RMSprop,
    NAG,
    Momentum,
    FTRL,
    AdagradDA,
    ProximalAdagrad,
    ProximalGD,
    SGD,
    Lion,
    LBFGS,
    Muon,
    ScheduleFreeAdamW,
    Prodigy,
    SOAP,
)
WRAPPERS: dict[str, type[Optimizer]] = {"SAM": SAM, "Averaged": Averaged}

# "wrapper+inner" or "wrapper(inner)"
_WRAPPED_NAME_PATTERN = re.compile(r"(\w+)(?:\+(.+)|\((.+)\))")


def rules() -> dict[str, type[Optimizer]]:
    """Return the built-in optimizer classes by name, except the wrappers `SAM` and `Averaged`."""
    return {optimizer_class.__name__: optimizer_class for optimizer_class in _OPTIMIZER_CLASSES}


def find_rule(
    optimizer: OptimizerOrName, extra_choices: Mapping[str, Any] | None = None, around: OptimizerOrName = Adam
) -> type[Optimizer]:
    """Resolve a name or class to an optimizer class whose constructor takes `params`.

    Args:
        optimizer: A class, or its case-insensitive name. A wrapper's name may be followed by that of the optimizer to
            wrap, as in "sam(sgd)" or "sam+sgd".
        extra_choices: Additional choices by name, which take precedence over the built-in ones.
        around: The optimizer to wrap if `optimizer` is a wrapper and names no other.

    Returns:
        The class. For a wrapper, it is the result of `Wrapper.around`.

    Raises:
        ValueError: If a name is unknown, or an optimizer that is not a wrapper is applied to another.
    """
    extra_choices = extra_choices or {}
    choice: Any = optimizer
    inner_name = None
    if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
        match = _WRAPPED_NAME_PATTERN.fullmatch(optimizer) if isinstance(optimizer, str) else None
        if match:
            choice = match[1]
            inner_name = match[2] or match[3]
        builtin_classes = {name: value for name, value in (rules() | WRAPPERS).items() if name not in extra_choices}
        choice = get_choice("optimizer", choice, {**extra_choices, **builtin_classes})
    if isinstance(choice, type) and issubclass(choice, Wrapper):
        extra_classes = {name: value for name, value in extra_choices.items() if isinstance(value, type)}
        return choice.around(cast(Any, find_rule(inner_name or around, extra_classes)))
    if inner_name is not None:
        raise ValueError(f"only a wrapper, such as {' or '.join(WRAPPERS)}, can wrap an optimizer, got {optimizer!r}")
    return choice


def requires_lr(optimizer_class: type[Optimizer]) -> bool:
    """Return whether the constructor has an `lr` parameter without a default."""
    lr = get_signature(optimizer_class).parameters.get("lr")
    return lr is not None and lr.default is lr.empty


def parse_optimizer_list(optimizers: Any) -> list[tuple[OptimizerOrName, dict[str, Any]]]:
    """Return (optimizer, hyperparameters) pairs from one optimizer, a list of optimizers or pairs, or a mapping.

    The second item of a pair, or a value of the mapping, is a dict of hyperparameters, a learning rate or None.
    """
    if isinstance(optimizers, Mapping):
        optimizers = optimizers.items()
    elif isinstance(optimizers, str) or not isinstance(optimizers, Iterable):
        optimizers = [optimizers]
    pairs = []
    for entry in optimizers:
        is_pair = isinstance(entry, tuple) and len(entry) == 2
        optimizer, options = entry if is_pair else (entry, None)
        hyperparameters = dict(options or {}) if isinstance(options, Mapping | None) else {"lr": options}
        pairs.append((optimizer, hyperparameters))
    if not pairs:
        raise ValueError("optimizers must name at least one optimizer, got none")
    return pairs
