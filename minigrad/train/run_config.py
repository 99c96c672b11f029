"""The configuration that identifies a run: its data, options, layers, loss, optimizer and schedule.

A checkpoint stores the configuration at the start of the run and at the saved epoch. They differ where a callback has
overridden a value. To resume, a program passes `fit` the initial configuration, and the overrides are applied again.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.introspection import get_signature
from minigrad.optim.param_groups import ParamGroup
from minigrad.runtime.code_origin import is_minigrad_function
from minigrad.train.data import compute_checksum
from minigrad.train.layer_config import get_named_layers, get_setting_names, serialize_layers, to_json_value
from minigrad.train.lr_config import deserialize_lr, find_lr_mismatch, serialize_lr
from minigrad.train.objective import get_loss_name, unwrap_loss
from minigrad.train.serialization import get_external_parameters, get_parameter_names
from minigrad.train.trainer import Trainer

# Attribute values by (owner key, attribute name). An owner is a layer, the loss or the optimizer.
type Attributes = dict[tuple[str, str], Any]

# Every configuration key and owner key in this module is part of the file format, and must not change.
_PARAM_GROUPS_KEY = "parameter groups"
_TRAINING_CHECKSUM_KEY = "checksum of the training rows"
_VALIDATION_CHECKSUM_KEY = "checksum of the validation rows"
_PATIENCE_KEY = "use of patience"
_ROOT_LAYER_KEY = "outermost layer"

# The wording of a key in error messages, where it differs from the key.
_ERROR_LABELS = {
    _PARAM_GROUPS_KEY: "the list of parameter groups",
    _TRAINING_CHECKSUM_KEY: "the training data checksum",
    _VALIDATION_CHECKSUM_KEY: "the validation data checksum",
    _PATIENCE_KEY: "early stopping (patience)",
    _ROOT_LAYER_KEY: "the root module",
}

# With `patience`, `epochs` may be effectively infinite, and a schedule may be slow to evaluate at very large steps.
_MAX_SAMPLED_STEPS = 2**22
# A checkpoint restores these attributes by other means.
_EXCLUDED_ATTRIBUTES = ("training", "epochs_trained", "_training_weights")
_NUMBER_TYPES = (int, float, np.bool_, np.integer, np.floating)


@dataclass
class ConfigEntry:
    """One JSON-compatible value of the configuration."""

    value: Any
    location: tuple[dict[str, Any], str] | None = None  # The dict and key that hold it, if a resume can set it there.

    def find_mismatch(self, saved_value: Any) -> tuple[str, str] | None:
        """Return `saved_value` and the current value as text if they differ, or None if they match."""
        saved_text = repr(saved_value)
        current_text = repr(self.value)
        if saved_value == self.value or saved_text == current_text:  # NaN equals NaN only as text.
            return None
        return saved_text, current_text

    def restore_value(self, saved_value: Any) -> None:
        """Write `saved_value` to `location`, if the entry has one."""
        if self.location is not None:
            container, key = self.location
            container[key] = saved_value


class LearningRateEntry(ConfigEntry):
    """The `lr` of a parameter group, which may be a schedule."""

    def __init__(self, group: ParamGroup, last_step: int) -> None:
        super().__init__(serialize_lr(group["lr"], last_step))
        self.group = group
        self.last_step = last_step

    def find_mismatch(self, saved_value: Any) -> tuple[str, str] | None:
        """Return the saved and the current learning rate as text if they differ, or None if they match."""
        if saved_value is None:
            return super().find_mismatch(saved_value)
        return find_lr_mismatch(saved_value, self.group["lr"], self.last_step)

    def restore_value(self, saved_value: Any) -> None:
        """Set the group's `lr`, unless the saved one is a user-defined schedule, which a file cannot hold."""
        lr = deserialize_lr(saved_value)
        if lr is not None:
            self.group["lr"] = lr


class RunConfig:
    """A live view of the configuration of a `Trainer`, by the keys that a checkpoint uses."""

    def __init__(self, trainer: Trainer, epochs: int) -> None:
        self.trainer = trainer
        self.model = trainer.model
        self.optimizer = trainer.optimizer
        step_count = epochs * math.ceil(trainer.row_count / trainer.batch_size)
        self.last_sampled_step = trainer.optimizer.steps + min(step_count, _MAX_SAMPLED_STEPS)
        objective = trainer.objective
        self._checksums = {
            _TRAINING_CHECKSUM_KEY: compute_checksum(objective.training, objective.dtype),
            _VALIDATION_CHECKSUM_KEY: compute_checksum(objective.validation, objective.dtype),
        }

    def collect_entries(self) -> dict[str, ConfigEntry]:
        """Return the current entries by key."""
        entries = {key: ConfigEntry(value) for key, value in (self._get_fit_options() | self._checksums).items()}
        entries.update(self._iterate_loss_entries())
        entries.update(self._iterate_layer_entries())
        entries.update(self._iterate_optimizer_entries())
        return entries

    def collect_values(self) -> dict[str, Any]:
        """Return the current JSON-compatible values by key."""
        return {key: entry.value for key, entry in self.collect_entries().items()}

    def collect_attributes(self) -> Attributes:
        """Return every number, string or None on the layers, the loss and the optimizer, whatever its purpose."""
        attributes = {}
        for owner_key, namespace in self._get_namespaces().items():
            for name, value in namespace.items():
                is_scalar = value is None or isinstance(value, (*_NUMBER_TYPES, str))
                if is_scalar and name not in _EXCLUDED_ATTRIBUTES:
                    attributes[owner_key, name] = to_json_value(value)
        return attributes

    def set_attributes(self, attributes: Attributes) -> None:
        """Set `attributes` on their owners, skipping any owner that this run does not have."""
        namespaces = self._get_namespaces()
        for (owner_key, name), value in attributes.items():
            if owner_key in namespaces:
                namespaces[owner_key][name] = value

    def add_param_groups(self, saved_groups: list[list[str]]) -> None:
        """Add the parameter groups that a callback added, skipping any with a parameter outside the model."""
        parameters = dict(self.model.named_parameters())
        for names in saved_groups[len(self.optimizer.param_groups) :]:
            if parameters.keys() >= set(names):
                self.optimizer.add_param_group({"params": [parameters[name] for name in names]})

    def _get_namespaces(self) -> dict[str, dict[str, Any]]:
        """Return the `__dict__` of each attribute owner, by owner key."""
        namespaces = {_make_layer_key(name): vars(layer) for name, layer in get_named_layers(self.model).items()}
        namespaces["loss"] = getattr(unwrap_loss(self.trainer.objective.loss), "__dict__", {})
        namespaces["optimizer"] = vars(self.optimizer)
        return namespaces

    def _get_fit_options(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "batch_size": min(trainer.batch_size, trainer.row_count),
            "shuffle": trainer.shuffle,
            "seed": trainer.seed,
            "clip_norm": trainer.clip_norm,
            "loss": get_loss_name(trainer.objective.loss),
            "dtype": trainer.objective.dtype.name,
            _PATIENCE_KEY: trainer.restores_best_weights,
        }

    def _iterate_loss_entries(self) -> Iterator[tuple[str, ConfigEntry]]:
        """Yield the loss's keyword arguments: its defaults, overridden by those of a `functools.partial`."""
        loss = self.trainer.objective.loss
        keywords = loss.keywords if isinstance(loss, functools.partial) else {}
        defaults = {}
        with suppress(ValueError):  # Not every callable has a signature.
            defaults = {name: parameter.default for name, parameter in get_signature(loss).parameters.items()}
        for name, value in (defaults | keywords).items():
            # A string argument of a user-defined loss is ignored, because it may be only a label.
            if isinstance(value, _NUMBER_TYPES) or (isinstance(value, str) and is_minigrad_function(unwrap_loss(loss))):
                yield f"{name} of the loss", ConfigEntry(to_json_value(value), (keywords, name))

    def _iterate_layer_entries(self) -> Iterator[tuple[str, ConfigEntry]]:
        layers = get_named_layers(self.model)
        layer_configs = serialize_layers(self.model)
        for name, layer in layers.items():
            layer_key = _make_layer_key(name)
            yield layer_key, ConfigEntry(layer_configs[name]["class"])
            for setting in get_setting_names(layer):
                yield f"{setting} of {layer_key}", ConfigEntry(layer_configs[name][setting], (vars(layer), setting))
        yield "number of layers", ConfigEntry(len(layers) - 1)
        external_parameters = get_external_parameters(self.model, self.optimizer)
        for name, parameter in (*self.model.named_parameters(), *external_parameters.items()):
            location = (vars(parameter), "requires_grad")
            yield f"requires_grad of {name}", ConfigEntry(bool(parameter.requires_grad), location)

    def _iterate_optimizer_entries(self) -> Iterator[tuple[str, ConfigEntry]]:
        """Yield the optimizer's entries. Only `lr` is writable, because `load_state_dict` restores the others."""
        groups = self.optimizer.param_groups
        parameter_names = iter(get_parameter_names(self.model, self.optimizer))
        yield "optimizer", ConfigEntry(self.optimizer.display_name)
        yield _PARAM_GROUPS_KEY, ConfigEntry([[next(parameter_names) for _ in group.states] for group in groups])
        for group_index, group in enumerate(groups):
            for name, value in group.get_hyperparameters().items():
                key = f"{name} in group {group_index}"
                if name == "lr":
                    yield key, LearningRateEntry(group, self.last_sampled_step)
                else:
                    yield key, ConfigEntry(to_json_value(value))
        for wrapper in self.optimizer.unwrap_chain()[1:]:
            for name, value in wrapper.hyperparameter_groups[0].get_hyperparameters().items():
                yield f"{name} of {wrapper.display_name}", ConfigEntry(to_json_value(value))


class OverrideTracker:
    """Tracks how a run's configuration has changed since its start, and applies those overrides on resume."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self._initial_values = config.collect_values()
        self._initial_attributes = config.collect_attributes()
        self._resumed_attributes: Attributes = {}

    def serialize_config(self, values: dict[str, Any], attributes: Attributes) -> dict[str, Any]:
        """Return the checkpoint metadata for the `values` and `attributes` of the state that is being saved.

        These differ from the live configuration if a callback modified it and then raised.
        """
        overridden_attributes = (
            self._resumed_attributes
            | _compute_diff(self._initial_attributes, attributes)
            | _compute_diff(self._initial_attributes, self.config.collect_attributes())
        )
        return {
            "settings": values,
            "at_start": _compute_diff(values, self._initial_values),
            "as_left": _compute_diff(values, self.config.collect_values()),
            "attributes": [[*key, value] for key, value in attributes.items() if key in overridden_attributes],
        }

    @contextmanager
    def apply_overrides(self, metadata: dict[str, Any], has_callback: bool) -> Iterator[None]:
        """Check that `metadata` is from the same run, and apply its overrides. The block must load the saved state."""
        config = self.config
        saved_values = metadata["settings"]
        # Format version 1 lacks some initial values. They equal the saved values unless a callback changed them.
        unknown_keys = metadata.get("unknown_at_start", []) if has_callback else []
        initial_values = {
            key: value for key, value in (saved_values | metadata["at_start"]).items() if key not in unknown_keys
        }
        values_after_callback = saved_values | metadata.get("as_left", {})
        self._check_initial_values(initial_values, [saved_values, values_after_callback])

        self._resumed_attributes = {
            (owner_key, name): value for owner_key, name, value in metadata.get("attributes", [])
        }
        config.set_attributes(self._resumed_attributes)
        saved_groups = saved_values[_PARAM_GROUPS_KEY]
        # If the groups passed the comparison above, any extra group was added by a callback that then raised.
        if _PARAM_GROUPS_KEY in initial_values:
            del config.optimizer.param_groups[len(saved_groups) :]
        config.add_param_groups(saved_groups)
        for key, entry in config.collect_entries().items():
            if (key in saved_values or key in initial_values) and entry.find_mismatch(saved_values.get(key)):
                entry.restore_value(saved_values.get(key))
        yield
        self._check_restored_values(saved_values)
        self._initial_values |= initial_values

    def _check_initial_values(self, initial_values: dict[str, Any], later_configs: list[dict[str, Any]]) -> None:
        """Raise unless each entry matches its initial value or its value in one of `later_configs`.

        Later values are accepted because the caller may pass the same objects that the interrupted run modified.
        """
        entries = self.config.collect_entries()
        for key, initial_value in initial_values.items():
            entry = entries.get(key, ConfigEntry(None))
            mismatch = entry.find_mismatch(initial_value)
            if mismatch and all(entry.find_mismatch(values.get(key)) for values in later_configs):
                saved_text, current_text = mismatch
                raise ValueError(
                    f"{_get_error_label(key)} was {saved_text} in the saved run, but is {current_text} in this run. "
                    "To continue with a different configuration, use mg.load and a new checkpoint."
                )

    def _check_restored_values(self, saved_values: dict[str, Any]) -> None:
        entries = self.config.collect_entries()
        for key, saved_value in saved_values.items():
            mismatch = entries.get(key, ConfigEntry(None)).find_mismatch(saved_value)
            if mismatch:
                saved_text, current_text = mismatch
                raise ValueError(
                    f"{_get_error_label(key)} changed to {saved_text} during the saved run, but is {current_text} in "
                    "this run. A checkpoint cannot restore code, so apply that change before resuming."
                )


def _make_layer_key(layer_name: str) -> str:
    return f"layer {layer_name}" if layer_name else _ROOT_LAYER_KEY


def _get_error_label(key: str) -> str:
    return _ERROR_LABELS.get(key, key)


def _compute_diff(old_values: dict[Any, Any], new_values: dict[Any, Any]) -> dict[Any, Any]:
    """Return the items of `new_values` that differ from `old_values`. A missing key has the value None."""
    return {key: new_values.get(key) for key in old_values | new_values if new_values.get(key) != old_values.get(key)}
