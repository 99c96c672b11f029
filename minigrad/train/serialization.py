"""`save` and `load` for model files. Weights use PyTorch's names, so either library can read the other's files."""

from typing import Any

import numpy as np

from minigrad import nn
from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.io import storage
from minigrad.io.files import FilePath
from minigrad.io.storage import FileContents
from minigrad.optim import Optimizer
from minigrad.optim.serialization import flatten_state_dict, unflatten_state_dict
from minigrad.train.layer_config import check_layers_match, serialize_layers
from minigrad.validation import FLAG, check_integer

# The prefix of every tensor name that is not in the model's `state_dict`.
RESERVED_PREFIX = "minigrad/"
_OPTIMIZER_PREFIX = "minigrad/optimizer/"
_EXTERNAL_PARAMETER_PREFIX = "minigrad/parameter/"


def save(path: FilePath, model: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Write the state of `model`, and optionally of `optimizer`, to a safetensors file.

    The file holds no code, so `load` needs a model with the same architecture. A file without an optimizer also loads
    into the matching `torch.nn.Sequential`. The write is atomic: it goes to a hidden `.tmp` file that is then renamed,
    so a crash or a full disk leaves an existing file intact.

    Args:
        path: The file to create or replace.
        model: The module whose parameters, buffers, layer settings and `epochs_trained` are saved.
        optimizer: An optimizer whose state and hyperparameters are saved too, with any parameters that it trains
            outside the model.

    Raises:
        TypeError: If `model` is not an `nn.Module`, or `optimizer` is neither an optimizer nor None.
        PermissionError: On Windows, if `path` is still open in another process after two seconds of retries. The
            content is then written to `NAME.recovered-XXXXXXXX.EXT`, which the message names.
    """
    storage.write_file(path, serialize_model(model, optimizer))


def load(path: FilePath, model: nn.Module, optimizer: Optimizer | None = None, *, check_layers: bool = True) -> None:
    """Load a model file into `model`, and optionally into `optimizer`. If loading fails, neither is modified.

    The file may come from `save`, from the `checkpoint` of `fit`, or from PyTorch's `safetensors.torch.save_file` or
    `save_model`. Weights are cast to the model's float type. bfloat16 is not supported.

    Args:
        path: The file to read.
        model: A module with the same architecture as the saved one.
        optimizer: An optimizer of the saved class, over the same parameters. Its state and hyperparameters are loaded.
            A learning-rate schedule is code, so construct the optimizer with it.
        check_layers: Whether to reject a model whose layers would predict differently from the same weights, such as
            tanh instead of ReLU, or another `eps` or `negative_slope`. Dropout and BatchNorm's `momentum` may differ.
            A user-defined layer is compared by its weights and submodules or, if it has none, by its class name. Files
            from PyTorch or of format version 1 have no layer metadata, and skip this check.

    Raises:
        TypeError: If `model` is not an `nn.Module`, or `optimizer` is neither an optimizer nor None.
        FileNotFoundError: If `path` does not exist.
        ValueError: If the file is truncated, corrupt or of a newer format, or if its names, shapes, layers or optimizer
            do not match.
    """
    _check_argument_types(model, optimizer)
    FLAG.check("check_layers", check_layers)
    with storage.open_contents(path) as contents:
        deserialize_model(contents, model, optimizer, check_layers)


def serialize_model(model: nn.Module, optimizer: Optimizer | None) -> FileContents:
    """Return the arrays and the metadata of a model file. The arrays are copies."""
    _check_argument_types(model, optimizer)
    arrays = model.state_dict()
    metadata: dict[str, Any] = {
        "kind": "model",
        "epochs_trained": model.epochs_trained,
        "layers": serialize_layers(model),
        "dropout_counters": [int(counter[0]) for counter in _get_random_counters(model)],
    }
    if optimizer is not None:
        optimizer_metadata, optimizer_arrays = flatten_state_dict(optimizer.state_dict(), _OPTIMIZER_PREFIX)
        arrays |= optimizer_arrays
        metadata["optimizer"] = optimizer_metadata | {"parameters": get_parameter_names(model, optimizer)}
        for name, parameter in get_external_parameters(model, optimizer).items():
            arrays[name] = parameter.data.copy()
    return FileContents(arrays, metadata)


def deserialize_model(
    contents: FileContents, model: nn.Module, optimizer: Optimizer | None, check_layers: bool
) -> None:
    """Load `contents` into `model` and `optimizer`, rolling back the model's weights on any error."""
    metadata = contents.metadata
    if metadata.get("kind") == "table model":
        raise ValueError("the file contains a table model; open it with minigrad.tabular.load")
    epochs_trained = check_integer("epochs_trained", metadata.get("epochs_trained", model.epochs_trained), 0)
    dropout_counters = np.array(metadata.get("dropout_counters", []), np.uint64)

    original_weights = model.state_dict()
    model.load_state_dict(_extract_weights(contents, model))
    try:
        if check_layers and "layers" in metadata:
            check_layers_match(metadata["layers"], model)
        if optimizer is not None:
            _deserialize_optimizer(contents, model, optimizer)
    except BaseException:
        model.load_state_dict(original_weights)
        raise
    model.epochs_trained = epochs_trained
    # Not strict, because the model may have fewer or more dropout layers than the saved one.
    for counter, saved_value in zip(_get_random_counters(model), dropout_counters, strict=False):
        counter[0] = saved_value


def get_parameter_names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """Return the tensor name of each of the optimizer's parameters. One outside `model` is named by its index."""
    names_in_model = {parameter: name for name, parameter in model.named_parameters()}
    return [
        names_in_model.get(parameter, f"{_EXTERNAL_PARAMETER_PREFIX}{index}")
        for index, parameter in enumerate(optimizer.parameters())
    ]


def get_external_parameters(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Return the parameters that `optimizer` trains outside `model`, such as those of a loss, by tensor name."""
    named_parameters = zip(get_parameter_names(model, optimizer), optimizer.parameters(), strict=True)
    return {name: parameter for name, parameter in named_parameters if name.startswith(RESERVED_PREFIX)}


def _extract_weights(contents: FileContents, model: nn.Module) -> dict[str, Array]:
    """Return the file's `state_dict` for `model`, with every tied weight under all of its names.

    PyTorch's `save_model` stores a tied weight under one name, and maps its other names to that one in the metadata.
    """
    weights = {name: array for name, array in contents.arrays.items() if not name.startswith(RESERVED_PREFIX)}
    aliases = contents.metadata.get("metadata", {})
    names_by_array_id: dict[int, list[str]] = {}
    for name, array in model.get_state_arrays().items():
        names_by_array_id.setdefault(id(array), []).append(name)
        if name not in weights and aliases.get(name) in weights:
            weights[name] = weights[aliases[name]]
    for tied_names in names_by_array_id.values():
        names_in_file = [name for name in tied_names if name in weights]
        if not names_in_file:
            continue
        first_name, *other_names = names_in_file
        for name in other_names:
            if not np.array_equal(weights[name], weights[first_name], equal_nan=True):
                raise ValueError(f"{first_name} and {name} differ in the file, but are one tied weight in the model")
        weights |= dict.fromkeys(tied_names, weights[first_name])
    return weights


def _deserialize_optimizer(contents: FileContents, model: nn.Module, optimizer: Optimizer) -> None:
    if "optimizer" not in contents.metadata:
        raise ValueError("the file contains no optimizer state; omit the optimizer argument")
    optimizer_metadata = dict(contents.metadata["optimizer"])
    saved_names = optimizer_metadata.pop("parameters")
    current_names = get_parameter_names(model, optimizer)
    if saved_names != current_names:
        raise ValueError(f"the saved optimizer has the parameters {saved_names}, but optimizer has {current_names}")
    external_parameters = get_external_parameters(model, optimizer)
    for name, parameter in external_parameters.items():
        if contents.arrays[name].shape != parameter.shape:
            raise ValueError(f"{name} must have shape {parameter.shape}, got {contents.arrays[name].shape}")
    optimizer.load_state_dict(unflatten_state_dict(optimizer_metadata, contents.arrays, _OPTIMIZER_PREFIX))
    for name, parameter in external_parameters.items():
        parameter.data[...] = contents.arrays[name]


def _get_random_counters(model: nn.Module) -> list[Array]:
    return [counter for layer in model.modules() for counter in layer.get_random_counters()]


def _check_argument_types(model: object, optimizer: object) -> None:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer | None):
        raise TypeError(
            "model must be an nn.Module, and optimizer must be an Optimizer or None, "
            f"got {type(model).__name__} and {type(optimizer).__name__}"
        )
