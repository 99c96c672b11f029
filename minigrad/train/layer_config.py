"""The `layers` metadata of a model file: each layer's class name and the settings that its weights do not show."""

from numbers import Integral, Real
from typing import Any

from minigrad import nn
from minigrad.nn.module import iterate_members

type LayerConfig = dict[str, Any]

# The strings in these tables are part of the file format. Containers have no class name in a file.
_SERIALIZED_CLASS_NAMES: dict[type[nn.Module], str | None] = {
    nn.BatchNorm1d: "BatchNorm1d",
    nn.Dropout: "Dropout",
    nn.Embedding: "Embedding",
    nn.Flatten: "Flatten",
    nn.GELU: "GELU",
    nn.LayerNorm: "LayerNorm",
    nn.LeakyReLU: "LeakyReLU",
    nn.Linear: "Linear",
    nn.MLP: None,
    nn.Module: "Module",
    nn.ReLU: "ReLU",
    nn.Scale: "Scale",
    nn.Sequential: None,
    nn.SiLU: "SiLU",
    nn.Sigmoid: "Sigmoid",
    nn.Tanh: "Tanh",
}
_SETTING_NAMES: dict[type[nn.Module], tuple[str, ...]] = {
    nn.BatchNorm1d: ("eps", "momentum", "track_running_stats"),
    nn.Dropout: ("p",),
    nn.GELU: ("approximate",),
    nn.LayerNorm: ("eps", "normalized_shape"),
    nn.LeakyReLU: ("negative_slope",),
}
_TRAINING_ONLY_SETTINGS = ("p", "momentum")


def get_named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return `model` and all of its submodules by qualified name. The name of `model` is the empty string."""
    return {name: member for name, member in iterate_members("", model) if isinstance(member, nn.Module)}


def get_setting_names(layer: nn.Module) -> list[str]:
    """Return the names of the attributes of `layer` that a file stores as its settings."""
    setting_names = []
    for layer_type, names in _SETTING_NAMES.items():
        if isinstance(layer, layer_type):
            setting_names += [name for name in names if name in vars(layer)]
    return setting_names


def serialize_layers(model: nn.Module) -> dict[str, LayerConfig]:
    """Return the JSON-compatible class name and settings of every layer, by layer name."""
    layer_configs = {}
    for name, layer in get_named_layers(model).items():
        settings = {key: to_json_value(getattr(layer, key)) for key in get_setting_names(layer)}
        layer_configs[name] = {"class": _get_serialized_class_name(layer)} | settings
    return layer_configs


def to_json_value(value: Any) -> Any:
    """Return `value` as a JSON round trip would: with lists for tuples and arrays, and Python numbers."""
    if isinstance(value, tuple | list):
        return list(map(to_json_value, value))
    if isinstance(value, Real) and not isinstance(value, Integral):
        return float(value)
    return value.tolist() if hasattr(value, "tolist") else value


def check_layers_match(saved_configs: dict[str, LayerConfig], model: nn.Module) -> None:
    """Raise `ValueError` if `model` would predict differently from the saved model, given the same weights."""
    current_configs = serialize_layers(model)
    for name in saved_configs | current_configs:
        saved_config = _get_inference_config(saved_configs.get(name))
        current_config = _get_inference_config(current_configs.get(name))
        if saved_config != current_config and saved_config["class"] and current_config["class"]:
            label = f"layer {name}" if name else "the root module"
            raise ValueError(
                f"{label} is {_format_config(saved_config)} in the file, but {_format_config(current_config)} in the "
                "model. To load only the weights, pass check_layers=False."
            )


def _get_serialized_class_name(layer: nn.Module) -> str | None:
    if type(layer) in _SERIALIZED_CLASS_NAMES:
        return _SERIALIZED_CLASS_NAMES[type(layer)]
    # A user-defined class with submodules or weights is identified by those, so it can be renamed or reimplemented.
    if len(layer.modules()) > 1 or layer.get_state_arrays():
        return None
    return type(layer).__name__


def _get_inference_config(config: LayerConfig | None) -> LayerConfig:
    """Return the part of `config` that affects evaluation mode, in which dropout equals an absent layer."""
    if config is None or config["class"] == "Dropout":
        return {"class": "absent or Dropout"}
    return {key: value for key, value in config.items() if key not in _TRAINING_ONLY_SETTINGS}


def _format_config(config: LayerConfig) -> str:
    settings = ", ".join(f"{key}={value!r}" for key, value in config.items() if key != "class")
    return f"{config['class']}({settings})" if settings else config["class"]
