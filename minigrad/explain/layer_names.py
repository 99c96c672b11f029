"""Descriptive display names for layers, since a `Sequential` names its layers only by index."""

from minigrad import nn
from minigrad.display.formatting import escape_unprintable
from minigrad.display.sections import Section
from minigrad.nn.module import iterate_members

OUTPUT_LAYER_NAME = "output layer"


def build_display_names(model: nn.Module) -> dict[str, str]:
    """Map the `state_dict` prefix of every submodule to a display name such as "hidden layer 1"."""
    layers = {name: member for name, member in iterate_members("", model) if isinstance(member, nn.Module) and name}
    linear_names = [name for name, layer in layers.items() if isinstance(layer, nn.Linear)]
    if not (isinstance(model, nn.Sequential) and linear_names and all(name.isdigit() for name in linear_names)):
        return {name: f"layer {escape_unprintable(name)}" for name in layers}

    display_names = {
        name: f"{type(layer).__name__} at index {escape_unprintable(name)}" for name, layer in layers.items()
    }
    for depth, name in enumerate(linear_names, start=1):
        display_names[name] = f"hidden layer {depth}"
    display_names[linear_names[-1]] = OUTPUT_LAYER_NAME
    return display_names


def get_display_name(name: str, display_names: dict[str, str]) -> str:
    """Return the display name of the layer `name`, or `name` itself if it has none."""
    return display_names.get(name, escape_unprintable(name))


def build_layer_table(model: nn.Module) -> Section | None:
    """Return a table that maps names such as `3.weight` to layers, or None unless `model` is a flat `Sequential`."""
    if not isinstance(model, nn.Sequential) or not all(len(layer.modules()) == 1 for layer in model):
        return None
    display_names = build_display_names(model)
    rows = []
    for index, layer in enumerate(model):
        parameter_names = ", ".join(escape_unprintable(f"{index}.{name}") for name, _ in layer.named_parameters())
        role = display_names[str(index)] if isinstance(layer, nn.Linear) else ""
        rows.append((str(index), escape_unprintable(layer), role, parameter_names))
    caption = "Parameter names start with the layer index. A Linear layer computes Affine(x, W, b) = x @ W.T + b."
    if any(isinstance(layer, nn.Dropout) for layer in model):
        caption += " Dropout multiplies by a random mask."
    return Section("Layers", caption, ("Index", "Layer", "Role", "Parameters"), rows)
