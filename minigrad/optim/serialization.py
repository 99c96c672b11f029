"""Conversion of an optimizer to and from a state dict, and of a state dict to and from the layout of a saved file.

A state dict always has the keys "optimizer", "steps", "state" and "param_groups". Three keys are optional:

- "attributes": the user-defined attributes, as `attributes.py` encodes them.
- "set_aside": the training weights, between `eval()` and `train()`.
- "wrappers": "state", "param_groups" and any "attributes" of each wrapper, from the inside out.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from minigrad.arrays import Array, as_numeric_array
from minigrad.autograd.tensor import Tensor
from minigrad.optim.attributes import encode_attributes, restore_attributes
from minigrad.optim.eval_weights import SavedWeights, TrainingWeights
from minigrad.optim.param_groups import ParamGroup
from minigrad.optim.state import ParameterState
from minigrad.runtime.launch import raise_if_recording
from minigrad.validation import check_integer

if TYPE_CHECKING:
    from minigrad.optim.optimizer import Optimizer

_REQUIRED_KEYS = {"optimizer", "steps", "state", "param_groups"}
_OPTIONAL_KEYS = {"attributes", "set_aside", "wrappers"}


def build_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """Return a copy of the state and hyperparameters of `optimizer` and of every optimizer that it wraps."""
    raise_if_recording("it reads the optimizer's state, which would be frozen")
    indices = {parameter: index for index, parameter in enumerate(optimizer.parameters())}
    state_dict, *wrapper_states = (_copy_own_state(member, indices) for member in optimizer.unwrap_chain())
    state_dict["optimizer"] = optimizer.display_name
    state_dict["steps"] = optimizer.steps
    if wrapper_states:
        state_dict["wrappers"] = wrapper_states
    training_weights = optimizer.get_base_optimizer()._training_weights
    if training_weights is not None:
        state_dict["set_aside"] = {
            indices[w]: {"weights": weights.copy(), "checksum": checksum}
            for w, (weights, checksum) in training_weights.items()
            if w in indices
        }
    return state_dict


def _copy_own_state(optimizer: Optimizer, indices: Mapping[Tensor, int]) -> dict[str, Any]:
    """Return the "state", "param_groups" and any "attributes" of one member of a wrapper chain."""
    groups = optimizer.hyperparameter_groups
    attributes = encode_attributes(optimizer)
    entries: dict[str, Any] = {
        "state": {indices[w]: ParameterState([group], w).copy_entries() for group in groups for w in group.states},
        "param_groups": [_serialize_group(group, indices) for group in groups],
    }
    if attributes:
        entries["attributes"] = attributes
    return entries


def _serialize_group(group: ParamGroup, indices: Mapping[Tensor, int]) -> dict[str, Any]:
    hyperparameters = {name: None if callable(value) else value for name, value in group.get_hyperparameters().items()}
    return {**hyperparameters, **group.get_labels(), "params": [indices[parameter] for parameter in group.states]}


def load_state_dict(optimizer: Optimizer, state_dict: Mapping[str, Any]) -> None:
    """Validate all of `state_dict`, and then load it into `optimizer`."""
    chain = optimizer.unwrap_chain()
    parameters = optimizer.parameters()
    _check_equal("entries", sorted(state_dict.keys() - _OPTIONAL_KEYS), sorted(_REQUIRED_KEYS))
    _check_equal("optimizer", state_dict["optimizer"], optimizer.display_name)
    step_count = check_integer("steps", state_dict["steps"], 0)
    member_states = [state_dict, *state_dict.get("wrappers", ())]
    member_groups = [_deserialize_groups(member, state) for member, state in zip(chain, member_states, strict=True)]
    training_weights = None
    if "set_aside" in state_dict:
        training_weights = _deserialize_training_weights(state_dict["set_aside"], parameters)

    for member, member_state, new_groups in zip(chain, member_states, member_groups, strict=True):
        restore_attributes(member, member_state.get("attributes", {}))
        for group, new_group in zip(member.hyperparameter_groups, new_groups, strict=True):
            # Update the group in place, because a callback may hold a reference to it.
            new_group.revision = group.revision + 1
            vars(group).update(vars(new_group))
    optimizer.steps = step_count
    optimizer.get_base_optimizer()._training_weights = training_weights


def _deserialize_groups(optimizer: Optimizer, saved_state: Mapping[str, Any]) -> list[ParamGroup]:
    """Return new groups with the hyperparameters and state of `saved_state`, without modifying `optimizer`."""
    indices = {parameter: index for index, parameter in enumerate(optimizer.parameters())}
    expected_indices = [[indices[parameter] for parameter in group.states] for group in optimizer.hyperparameter_groups]
    saved_indices = [list(group["params"]) for group in saved_state["param_groups"]]
    _check_equal("groups of parameters", saved_indices, expected_indices)
    new_groups = []
    for group, saved_group in zip(optimizer.hyperparameter_groups, saved_state["param_groups"], strict=True):
        hyperparameters = group.get_hyperparameters()
        # Any other entry with a string value is a label.
        saved_names = [
            name for name, value in saved_group.items() if name in hyperparameters or not isinstance(value, str)
        ]
        _check_equal("hyperparameters", sorted(saved_names), sorted(["params", *hyperparameters]))
        entries = {**group.get_labels(), **saved_group, "params": group["params"]}
        if saved_group.get("lr", 0) is None:
            if not callable(group["lr"]):
                raise ValueError("the state was saved with a schedule: pass that schedule as the optimizer's lr")
            entries["lr"] = group["lr"]
        new_group = optimizer.create_group(hyperparameters, entries, group.owns_shared_slots)
        for parameter, index in zip(group["params"], saved_group["params"], strict=True):
            _load_parameter_state(new_group, parameter, saved_state["state"].get(index, {}), f"parameter {index}")
        new_groups.append(new_group)
    return new_groups


def _load_parameter_state(group: ParamGroup, parameter: Tensor, saved_state: Mapping[str, Any], label: str) -> None:
    arrays = group.get_named_state(parameter)
    _check_equal(f"state of {label}", sorted(saved_state), sorted(["t", *arrays]))
    group.states[parameter].t.value = check_integer(f"t of {label}", saved_state["t"], 0)
    for name, array in arrays.items():
        saved_array = as_numeric_array(saved_state[name], f"{name} of {label}")
        _check_equal(f"shape of {name} of {label}", saved_array.shape, array.shape)
        array[...] = saved_array


def _deserialize_training_weights(
    entries: Mapping[int, Mapping[str, Any]], parameters: list[Tensor]
) -> TrainingWeights:
    training_weights = {}
    for index, entry in entries.items():
        w = parameters[index]
        weights = as_numeric_array(entry["weights"], f"the weights of parameter {index}")
        _check_equal(f"shape of the weights of parameter {index}", weights.shape, w.shape)
        training_weights[w] = SavedWeights(weights.astype(w.dtype), entry["checksum"])
    return training_weights


def _check_equal(description: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise ValueError(f"the saved state has the wrong {description}: expected {expected}, got {actual}")


def flatten_state_dict(state_dict: Mapping[str, Any], prefix: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """Split `state_dict` into JSON-compatible metadata and a flat dict of arrays whose names start with `prefix`.

    After `prefix`, an array's name is `<parameter index>/<slot>`, `attributes/<number>` or
    `set_aside/<parameter index>`. A wrapper's arrays have the additional prefix `wrapper/<wrapper index>/`.
    """
    metadata = {key: value for key, value in state_dict.items() if key != "state"}
    metadata["t"] = [state["t"] for state in state_dict["state"].values()]
    arrays = {}
    for index, state in state_dict["state"].items():
        arrays.update({f"{prefix}{index}/{name}": array for name, array in state.items() if name != "t"})
    if "attributes" in state_dict:
        attributes = state_dict["attributes"]
        metadata["attributes"] = attributes["values"]
        arrays.update({f"{prefix}attributes/{name}": array for name, array in attributes["arrays"].items()})
    if "set_aside" in state_dict:
        entries = state_dict["set_aside"]
        metadata["set_aside"] = [[index, entry["checksum"]] for index, entry in entries.items()]
        arrays.update({f"{prefix}set_aside/{index}": entry["weights"] for index, entry in entries.items()})
    if "wrappers" in state_dict:
        metadata["wrappers"] = []
        for index, wrapper_state in enumerate(state_dict["wrappers"]):
            wrapper_metadata, wrapper_arrays = flatten_state_dict(wrapper_state, f"{prefix}wrapper/{index}/")
            metadata["wrappers"].append(wrapper_metadata)
            arrays.update(wrapper_arrays)
    return metadata, arrays


def unflatten_state_dict(metadata: Mapping[str, Any], arrays: Mapping[str, Array], prefix: str) -> dict[str, Any]:
    """Invert `flatten_state_dict`. Arrays whose names do not start with `prefix` are ignored."""
    state_dict = {key: value for key, value in metadata.items() if key != "t"}
    state_dict["state"] = {
        index: {"t": t, **_select_arrays(arrays, f"{prefix}{index}/")} for index, t in enumerate(metadata["t"])
    }
    if "attributes" in metadata:
        attribute_arrays = _select_arrays(arrays, f"{prefix}attributes/")
        state_dict["attributes"] = {"values": metadata["attributes"], "arrays": attribute_arrays}
    if "set_aside" in metadata:
        weights = _select_arrays(arrays, f"{prefix}set_aside/")
        state_dict["set_aside"] = {
            index: {"weights": weights[str(index)], "checksum": checksum} for index, checksum in metadata["set_aside"]
        }
    if "wrappers" in metadata:
        state_dict["wrappers"] = [
            unflatten_state_dict(wrapper_metadata, arrays, f"{prefix}wrapper/{index}/")
            for index, wrapper_metadata in enumerate(metadata["wrappers"])
        ]
    return state_dict


def _select_arrays(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    """Return the arrays whose names start with `prefix`, with that prefix removed."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
