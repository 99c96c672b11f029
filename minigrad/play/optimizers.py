"""The optimizers in the page's menus, and the conversion of their hyperparameters from and to text fields."""

import inspect
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minigrad import Tensor, nn, optim
from minigrad.introspection import get_signature
from minigrad.optim.traits import Traits, get_traits
from minigrad.play.limits import MAX_HYPERPARAMETER_VALUES

_WRAPPED_OPTIMIZER_NAMES = ("SAM(Adam)", "SAM(Momentum)", "Averaged(Adam)", "Averaged(Momentum)")
_KEYWORD_VALUES = {"true": True, "false": False, "none": None}


@dataclass(frozen=True)
class OptimizerSpec:
    """An optimizer class that the user can select."""

    name: str
    optimizer_class: type[optim.Optimizer]
    source_file: Path | None = None  # the user's file that defines `name`, or None for a built-in optimizer

    @property
    def display_name(self) -> str:
        """The optimizer's label in the menus and in links."""
        return f"{self.name} ({self.source_file.name})" if self.source_file else self.name

    @property
    def defaults(self) -> dict[str, Any]:
        """The default of each hyperparameter that a text field can represent, or `inspect.Parameter.empty`."""
        _, *parameters = get_signature(self.optimizer_class).parameters.values()
        defaults = {}
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) or parameter.name == "maximize":
                continue
            if parameter.default is inspect.Parameter.empty or _is_representable_as_text(parameter.default):
                defaults[parameter.name] = parameter.default
        return defaults

    def build_default_config(self) -> OptimizerConfig:
        """Return this optimizer with its initial hyperparameters.

        A built-in optimizer's default `lr` suits long runs of large models, so `playground_lr` replaces it. A
        user-defined optimizer keeps its own defaults.
        """
        traits = Traits() if self.source_file else get_traits(self.optimizer_class)
        hyperparameters = {
            name: traits.playground_lr if default is inspect.Parameter.empty else default
            for name, default in self.defaults.items()
        }
        if self.source_file is None:
            hyperparameters["lr"] = traits.playground_lr
        return OptimizerConfig(self, hyperparameters)


@dataclass(frozen=True)
class OptimizerConfig:
    """An optimizer class with a value for each of its hyperparameters."""

    spec: OptimizerSpec
    hyperparameters: dict[str, Any]

    def build_optimizer(self, parameters: list[Tensor]) -> optim.Optimizer:
        """Create the optimizer for `parameters`."""
        return self.spec.optimizer_class(parameters, **self.hyperparameters)

    def find_overrides(self, baseline: Mapping[str, Any]) -> dict[str, Any]:
        """Return the hyperparameters whose values differ from those in `baseline`."""
        return {name: value for name, value in self.hyperparameters.items() if value != baseline[name]}

    def to_fields(self) -> dict[str, str]:
        """Return the hyperparameters as the text of form fields."""
        return {name: _format_value(value) for name, value in self.hyperparameters.items()}

    def apply_fields(self, fields: Mapping[str, str]) -> OptimizerConfig:
        """Return a copy with the hyperparameters in `fields` parsed, validated and replaced."""
        unknown_names = fields.keys() - self.hyperparameters.keys()
        if unknown_names:
            raise ValueError(
                f"{self.spec.name} has no hyperparameter {min(unknown_names)!r}; "
                f"expected one of {', '.join(self.hyperparameters)}"
            )
        hyperparameters = self.hyperparameters | {name: _parse_value(name, text) for name, text in fields.items()}
        for name, text in fields.items():
            if isinstance(hyperparameters[name], tuple) and isinstance(self.hyperparameters[name], int | float):
                raise ValueError(f"{name} must be a single number, with '.' as the decimal separator; got {text!r}")
        for name, maximum in MAX_HYPERPARAMETER_VALUES.items():
            value = hyperparameters.get(name)
            if isinstance(value, int | float) and value > maximum:
                raise ValueError(f"{name} must be at most {maximum} in the playground, got {value}")
        config = OptimizerConfig(self.spec, hyperparameters)
        config.build_optimizer(nn.Linear(2, 2, seed=0).parameters())  # the constructor validates the values
        return config


def build_optimizer_specs(user_classes: Mapping[Path, Mapping[str, type[optim.Optimizer]]]) -> dict[str, OptimizerSpec]:
    """Return the user-defined and built-in optimizers by display name. `user_classes` has each file's classes."""
    builtin_names = (*sorted(optim.rules(), key=str.lower), *_WRAPPED_OPTIMIZER_NAMES)
    builtin_specs = [OptimizerSpec(name, optim.find_rule(name)) for name in builtin_names]
    user_specs = [
        OptimizerSpec(name, optim.find_rule(optimizer_class), path.resolve())
        for path, classes in user_classes.items()
        for name, optimizer_class in classes.items()
    ]
    return {spec.display_name: spec for spec in (*user_specs, *builtin_specs)}


def _is_representable_as_text(value: object) -> bool:
    if type(value) not in (bool, int, float, str, tuple, type(None)):
        return False
    try:
        return _parse_value("", _format_value(value)) == value
    except ValueError:
        return False


def _format_value(value: object) -> str:
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _parse_value(name: str, text: str) -> object:
    """Parse a number, comma-separated numbers or an identifier. `text` is never evaluated as code."""
    text = text.strip()
    if re.fullmatch(r"[A-Za-z]\w*", text):
        return _KEYWORD_VALUES.get(text.lower(), text)
    with suppress(ValueError):
        tokens = text.strip("()[]").split(",")
        numbers = tuple(int(token) if re.fullmatch(r"\s*-?\d{1,15}\s*", token) else float(token) for token in tokens)
        if all(map(math.isfinite, numbers)):
            return numbers if len(numbers) > 1 else numbers[0]
    raise ValueError(f"{name} must be a number such as 0.01, comma-separated numbers or an identifier; got {text!r}")
