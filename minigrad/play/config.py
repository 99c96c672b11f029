"""The configuration of a run, and its conversion from and to text fields.

The page's form and shared links both store a configuration as text fields. Users save links, so the field names are a
stable format.
"""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from minigrad import nn
from minigrad.nn.mlp import ACTIVATIONS
from minigrad.play import limits
from minigrad.play.datasets import DATASET_NAMES, Dataset
from minigrad.play.experiments import DEFAULT_FIELDS, EXPERIMENTS
from minigrad.play.optimizers import OptimizerConfig, OptimizerSpec
from minigrad.validation import get_choice

# The fields that name an optimizer. They are also the prefixes of its hyperparameter fields, as in "optimizer.lr".
OPTIMIZER_FIELDS = ("optimizer", "rival")

# The most recent hyperparameter fields for each pair of an optimizer field and an optimizer's display name.
HyperparameterHistory = dict[tuple[str, str], dict[str, str]]


class Initialization(NamedTuple):
    """A modification of the default random initialization: scale every weight, and set every bias."""

    weight_scale: float
    bias: float


INITIALIZATIONS = {
    "random": None,
    "zeros": Initialization(0, 0),
    "tiny": Initialization(0.05, 0),
    "huge": Initialization(10, 0),
    "low biases": Initialization(1, -2.5),
}


@dataclass(frozen=True)
class RunConfig:
    """The validated settings that determine a run."""

    dataset_name: str
    point_count: int
    noise: float
    hidden_sizes: tuple[int, ...]
    activation: str
    initialization: str
    seed: int
    batch_size: int | None  # None selects full-batch training
    optimizers: tuple[OptimizerConfig, ...]  # one, or two for a comparison
    experiment: str  # the key in `EXPERIMENTS` that this configuration was derived from, or ""

    @staticmethod
    def from_fields(overrides: Mapping[str, str], specs: Mapping[str, OptimizerSpec]) -> RunConfig:
        """Parse and validate text fields. A field or hyperparameter missing from `overrides` takes its default."""
        fields = {**DEFAULT_FIELDS, **overrides}
        unknown_names = [
            name for name in fields if name not in DEFAULT_FIELDS and _get_prefix(name) not in OPTIMIZER_FIELDS
        ]
        if unknown_names:
            raise ValueError(f"unknown setting {min(unknown_names)!r}")
        optimizer_fields = OPTIMIZER_FIELDS if fields["rival"] else OPTIMIZER_FIELDS[:1]
        return RunConfig(
            dataset_name=_parse_choice("data", fields["data"], DATASET_NAMES),
            point_count=_parse_number("the number of points", fields["points"], int, 4, limits.MAX_SYNTHETIC_POINTS),
            noise=_parse_number("noise", fields["noise"], float, 0, 1),
            hidden_sizes=_parse_hidden_sizes(fields["layers"]),
            activation=_parse_choice("activation", fields["activation"], ACTIVATIONS),
            initialization=_parse_choice("start", fields["start"], INITIALIZATIONS),
            seed=_parse_number("seed", fields["seed"], int, 0, 10**9),
            batch_size=_parse_batch_size(fields["batch_size"]),
            optimizers=tuple(_parse_optimizer(prefix, fields, specs) for prefix in optimizer_fields),
            experiment=fields["experiment"] if fields["experiment"] in EXPERIMENTS else "",
        )

    def to_fields(self) -> dict[str, str]:
        """Return the text fields from which `from_fields` rebuilds this configuration."""
        fields = {
            "data": self.dataset_name,
            "points": str(self.point_count),
            "noise": str(self.noise),
            "layers": ", ".join(map(str, self.hidden_sizes)),
            "activation": self.activation,
            "start": self.initialization,
            "seed": str(self.seed),
            "batch_size": str(self.batch_size or "all"),
            "optimizer": "",
            "rival": "",
            "experiment": self.experiment,
        }
        for prefix, optimizer in zip(OPTIMIZER_FIELDS, self.optimizers, strict=False):
            fields[prefix] = optimizer.spec.display_name
            fields |= {f"{prefix}.{name}": text for name, text in optimizer.to_fields().items()}
        return fields

    def apply_changes(
        self, changes: Mapping[str, str], specs: Mapping[str, OptimizerSpec], history: HyperparameterHistory
    ) -> RunConfig:
        """Return a copy with the fields in `changes` replaced.

        A newly selected optimizer gets its hyperparameters from `history`. A new dataset clears `experiment`.
        """
        old_fields = self.to_fields()
        changed_names = {name for name, text in changes.items() if text != old_fields.get(name)}
        fields = {name: text for name, text in old_fields.items() if _get_prefix(name) not in changed_names}
        for prefix in changed_names.intersection(OPTIMIZER_FIELDS):
            fields |= history.get((prefix, changes[prefix]), {})
        if "data" in changed_names:
            fields["experiment"] = ""
        return RunConfig.from_fields(fields | dict(changes), specs)

    def get_hyperparameter_fields(self) -> HyperparameterHistory:
        """Return the hyperparameter fields of each optimizer, as entries for a `HyperparameterHistory`."""
        fields = self.to_fields()
        return {
            (prefix, fields[prefix]): {name: text for name, text in fields.items() if _get_prefix(name) == prefix}
            for prefix in OPTIMIZER_FIELDS
        }

    def can_continue_from(self, previous: RunConfig) -> bool:
        """Return whether a run can switch from `previous` to this configuration without restarting.

        Ending a comparison needs no restart. Comparing a new optimizer does, so that both start from equal weights.
        """
        updated_config = replace(
            previous, batch_size=self.batch_size, optimizers=self.optimizers, experiment=self.experiment
        )
        previous_specs = [optimizer.spec for optimizer in previous.optimizers]
        current_specs = [optimizer.spec for optimizer in self.optimizers]
        return updated_config == self and (len(self.optimizers) == 1 or previous_specs == current_specs)

    def get_layer_sizes(self, dataset: Dataset) -> list[int]:
        """Return the input size, the hidden sizes and the output size of the model for `dataset`."""
        return [len(dataset.input_names), *self.hidden_sizes, len(dataset.classes) or 1]

    def check_limits(self, dataset: Dataset) -> None:
        """Raise `ValueError` if the model or the batch for `dataset` exceeds the playground's limits."""
        layer_shapes = itertools.pairwise(self.get_layer_sizes(dataset))
        weight_count = sum((input_size + 1) * output_size for input_size, output_size in layer_shapes)
        if weight_count > limits.MAX_WEIGHT_COUNT:
            raise ValueError(f"the model must have at most {limits.MAX_WEIGHT_COUNT:,} weights, got {weight_count:,}")
        if self.batch_size is None and len(dataset.X) > limits.MAX_BATCH_SIZE:
            raise ValueError(
                f"the batch size must be at most {limits.MAX_BATCH_SIZE:,}, got 'all' with {len(dataset.X):,} rows"
            )

    def build_model(self, dataset: Dataset) -> nn.MLP:
        """Create and initialize the model for `dataset`."""
        model = nn.MLP(self.get_layer_sizes(dataset), self.activation, seed=self.seed)
        initialization = INITIALIZATIONS[self.initialization]
        if initialization is not None:
            for layer in cast(Iterable[nn.Linear], model[::2]):  # the odd indices are activations
                assert layer.bias is not None
                layer.weight.data *= initialization.weight_scale
                layer.bias.data[:] = initialization.bias
        return model


def _get_prefix(field_name: str) -> str:
    return field_name.rpartition(".")[0]


def _parse_optimizer(prefix: str, fields: Mapping[str, str], specs: Mapping[str, OptimizerSpec]) -> OptimizerConfig:
    hyperparameter_fields = {
        name.removeprefix(f"{prefix}."): text for name, text in fields.items() if _get_prefix(name) == prefix
    }
    spec = get_choice("optimizer", fields[prefix], specs)
    return spec.build_default_config().apply_fields(hyperparameter_fields)


def _parse_choice(name: str, text: str, choices: Iterable[str]) -> str:
    return get_choice(name, text, {choice: choice for choice in choices})


def _parse_number[T: (int, float)](name: str, text: str, number_type: type[T], minimum: int, maximum: int) -> T:
    with suppress(ValueError):
        value = number_type(text)
        if minimum <= value <= maximum:
            return value
    expected = "an integer" if number_type is int else "a number"
    raise ValueError(f"{name} must be {expected} from {minimum:,} to {maximum:,}, got {text!r}")


def _parse_batch_size(text: str) -> int | None:
    if text.strip().lower() == "all":
        return None
    return _parse_number("the batch size", text, int, 1, limits.MAX_BATCH_SIZE)


def _parse_hidden_sizes(text: str) -> tuple[int, ...]:
    tokens = text.replace(",", " ").split()
    if len(tokens) > limits.MAX_HIDDEN_LAYERS:
        raise ValueError(f"the model must have at most {limits.MAX_HIDDEN_LAYERS} hidden layers, got {len(tokens)}")
    return tuple(_parse_number("each layer's width", token, int, 1, limits.MAX_LAYER_WIDTH) for token in tokens)
