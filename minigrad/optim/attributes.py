"""Serialization of the attributes that a user's optimizer stores on `self`, which an exact resume needs.

Numbers, arrays, tensors and random generators are saved, alone or in lists, tuples and dicts. Any other value is
assumed to be code or a resource that the constructor recreates.

None, booleans, numbers and strings are encoded as themselves. Every other value is a `[tag, payload]` pair:

| Tag | Payload |
|---|---|
| "parameter", "data", "id" | The index of the parameter that the value is, is the array of, or is the `id` of |
| "tensor", "array", "number" | The name of the saved array; "number" is a NumPy scalar |
| "generator" | The encoded state of the random generator |
| "dict" | A list of encoded `[key, value]` pairs |
| "list", "tuple", "deque", "set" | A list of encoded items |
"""

import random
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor
from minigrad.introspection import FROZEN_DICT_TYPES

if TYPE_CHECKING:
    from minigrad.optim.optimizer import Optimizer

_DICT_TYPES: tuple[Any, ...] = (dict, *FROZEN_DICT_TYPES)
_COLLECTION_TYPES: dict[str, Any] = {"list": list, "tuple": tuple, "deque": deque, "set": set}
_COLLECTION_TAGS = {collection_type: tag for tag, collection_type in _COLLECTION_TYPES.items()}


class _NotSerializableError(Exception):
    """An attribute contains a value that has no encoding."""


def get_user_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Return the instance attributes of `optimizer` that do not belong to minigrad's base classes."""
    internal_names = optimizer.get_internal_attribute_names()
    return {name: value for name, value in vars(optimizer).items() if name not in internal_names}


def encode_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Return JSON-compatible "values" and the "arrays" that they refer to, or {} if there is nothing to save."""
    attributes = get_user_attributes(optimizer)
    if not attributes:
        return {}
    values = {}
    arrays: dict[str, Array] = {}
    # A dict of state may be keyed by parameter or by `id(parameter)`, and a list may hold the weight arrays.
    object_references = {}
    id_references = {}
    for index, parameter in enumerate(optimizer.parameters()):
        object_references[id(parameter)] = ["parameter", index]
        object_references[id(parameter._array)] = ["data", index]
        id_references[id(parameter)] = ["id", index]

    def encode_value(value: Any, new_arrays: dict[str, Array]) -> Any:
        if id(value) in object_references:
            return object_references[id(value)]
        if type(value) is int and value in id_references:
            return id_references[value]
        if type(value) in (type(None), bool, int, float, str):
            return value
        if isinstance(value, Tensor | np.ndarray | np.generic) and value.dtype.kind in "biuf":
            array_name = str(len(arrays) + len(new_arrays))
            if isinstance(value, Tensor):
                new_arrays[array_name] = np.array(value._array)
                return ["tensor", array_name]
            new_arrays[array_name] = np.array(value)
            return ["number" if np.isscalar(value) else "array", array_name]
        if isinstance(value, np.random.Generator | random.Random):
            state = value.getstate() if isinstance(value, random.Random) else value.bit_generator.state
            return ["generator", encode_value(state, new_arrays)]
        if isinstance(value, _DICT_TYPES):
            pairs = [[encode_value(key, new_arrays), encode_value(item, new_arrays)] for key, item in value.items()]
            return ["dict", pairs]
        if type(value) in _COLLECTION_TAGS:
            return [_COLLECTION_TAGS[type(value)], [encode_value(item, new_arrays) for item in value]]
        raise _NotSerializableError

    for name, value in attributes.items():
        if isinstance(value, str):  # a label or a path, which the constructor sets
            continue
        # Collect the arrays separately, so that an attribute that fails to encode leaves none behind.
        attribute_arrays: dict[str, Array] = {}
        with suppress(_NotSerializableError, RecursionError, NotImplementedError):
            values[name] = encode_value(value, attribute_arrays)
            arrays |= attribute_arrays
    return {"values": values, "arrays": arrays} if values else {}


def restore_attributes(optimizer: Optimizer, attributes: Mapping[str, Any]) -> None:
    """Load the result of `encode_attributes`. Arrays and containers may be aliased, so they are updated in place."""
    parameters = optimizer.parameters()

    def decode_value(encoding: Any, current_value: Any = None) -> Any:
        match encoding:
            case ["parameter", index]:
                return parameters[index]
            case ["data", index]:
                return parameters[index].data
            case ["id", index]:
                return id(parameters[index])
            case ["number", array_name]:
                return attributes["arrays"][array_name][()]
            case ["array" | "tensor" as tag, array_name]:
                return _restore_array(current_value, attributes["arrays"][array_name], is_tensor=tag == "tensor")
            case ["generator", state]:
                return _restore_generator(current_value, decode_value(state))
            case ["dict", pairs]:
                return decode_dict(pairs, current_value if isinstance(current_value, _DICT_TYPES) else {})
            case [tag, items]:
                return decode_collection(_COLLECTION_TYPES[tag], items, current_value)
        return encoding

    def decode_dict(pairs: list[Any], current_dict: Any) -> Any:
        entries = {}
        for encoded_key, encoded_value in pairs:
            key = decode_value(encoded_key)
            entries[key] = decode_value(encoded_value, current_dict.get(key))
        if not isinstance(current_dict, dict):  # an immutable mapping
            return type(current_dict)(entries)
        current_dict.clear()
        current_dict |= entries
        return current_dict

    def decode_collection(collection_type: Any, items: list[Any], current_value: Any) -> Any:
        has_same_length = isinstance(current_value, list | tuple) and len(current_value) == len(items)
        current_items = list(current_value) if has_same_length else [None] * len(items)
        values = list(map(decode_value, items, current_items, strict=True))
        if type(current_value) is not collection_type or collection_type in (tuple, set):
            return collection_type(values)
        current_value.clear()
        current_value.extend(values)
        return current_value

    for name, encoding in attributes.get("values", {}).items():
        vars(optimizer)[name] = decode_value(encoding, vars(optimizer).get(name))


def _restore_array(current_value: Any, array: Array, is_tensor: bool) -> Any:
    """Copy `array` into `current_value` if that is writable with the same shape, and otherwise return a new copy."""
    target = current_value.data if is_tensor and isinstance(current_value, Tensor) else current_value
    if isinstance(target, np.ndarray) and target.shape == array.shape and target.flags.writeable:
        target[...] = array
        return current_value
    return Tensor(array, dtype=array.dtype) if is_tensor else array.copy()


def _restore_generator(generator: Any, state: Any) -> Any:
    """Return `generator` with `state` loaded, or a new generator if it has the wrong type. NumPy's state is a dict."""
    if isinstance(state, dict):
        if not isinstance(generator, np.random.Generator):
            generator = np.random.default_rng()
        generator.bit_generator.state = state
    else:
        if not isinstance(generator, random.Random):
            generator = random.Random()
        generator.setstate(state)
    return generator
