"""Guards: the Python state that a step could read when it was recorded. A recording is valid while it is unchanged."""

import copy
import functools
import itertools
import operator
import pickle
import random
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.compiler.arguments import compute_constant_key, is_compared_by_identity
from minigrad.compiler.codegen import FunctionBuilder

RANDOM_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
MISSING = object()  # the value of an attribute or dict entry that does not exist

# Comparing all of a larger array would take longer than a step. A strided sample still detects that it was refilled.
_MAX_FULL_DIGEST_BYTES = 2**16
_DIGEST_SAMPLE_SIZE = 1024
_MAX_GUARDED_ARRAYS = 64
# Up to this total, each item of the guarded lists gets its own generated condition. More are compared in a loop.
_MAX_UNROLLED_ITEMS = 64


class AttributeRef(NamedTuple):
    """A reference to a dict entry, or to an attribute of a class, a closure cell or an object with slots."""

    parent: Any
    key: str
    display_name: str

    def make_getter(self) -> Callable[[], Any]:
        """Return a function that reads the current value, or `MISSING`."""
        if isinstance(self.parent, dict | type):
            namespace = self.parent if isinstance(self.parent, dict) else vars(self.parent)
            return functools.partial(namespace.get, self.key, MISSING)
        return functools.partial(getattr, self.parent, self.key, MISSING)

    def set_value(self, value: Any) -> None:
        """Assign `value`, or delete the attribute if `value` is `MISSING`."""
        if isinstance(self.parent, dict):
            if value is MISSING:
                self.parent.pop(self.key)
            else:
                self.parent.update({self.key: value})
        elif value is MISSING:
            delattr(self.parent, self.key)
        else:
            setattr(self.parent, self.key, value)


class Guards:
    """The guarded attributes, containers, arrays and random generators of one recording, with their expected values."""

    def __init__(self) -> None:
        # Parallel lists, indexed through `_attribute_indices` by `(id(parent), key)`.
        self._attribute_indices: dict[tuple[int, str], int] = {}
        self._attributes: list[AttributeRef] = []
        self._getters: list[Callable[[], Any]] = []
        self._expected_values: list[Any] = []

        self._expected_lengths: list[tuple[Any, int]] = []
        self._container_copies: list[tuple[Any, Any]] = []  # pairs of a container and its shallow copy
        self._container_views: list[Any] = []  # live iterables over the keys and items of those containers
        self._expected_items: list[Any] = []  # the concatenated contents of `_container_views`
        self._random_states: list[tuple[Callable[[], Any], bytes]] = []  # pairs of a getter and its pickled result
        self.array_digests: list[tuple[Array, bytes]] = []

    # Registration

    def add_attribute(self, parent: Any, key: str, display_name: str) -> Any:
        """Guard an attribute or dict entry, and return its expected value, or None if it is missing."""
        index = self._attribute_indices.setdefault((id(parent), key), len(self._attributes))
        if index == len(self._attributes):
            attribute = AttributeRef(parent, key, display_name)
            getter = attribute.make_getter()
            self._attributes.append(attribute)
            self._getters.append(getter)
            self._expected_values.append(getter())
        value = self._expected_values[index]
        return None if value is MISSING else value

    def add_length(self, container: Any) -> None:
        """Guard `len(container)`."""
        self._expected_lengths.append((container, len(container)))

    def add_container(self, container: Any) -> None:
        """Guard the length and the items of a dict, list, set or deque."""
        if isinstance(container, dict):
            self._container_copies.append((container, dict(container)))
            views = [container, container.values()]
        else:
            self._container_copies.append((container, list(container)))
            views = [container]
        self.add_length(container)
        for view in views:
            self._container_views.append(view)
            self._expected_items += view

    def add_array(self, array: Array) -> None:
        """Guard the contents of `array`, because Python code may have computed a constant from them."""
        if len(self.array_digests) < _MAX_GUARDED_ARRAYS and not array.dtype.hasobject:
            self.array_digests.append((array, compute_digest(array)))

    def add_generator(self, generator: Any) -> None:
        """Detect whether the step samples from a NumPy or Python random generator."""
        if isinstance(generator, random.SystemRandom):  # it has no state
            return
        if isinstance(generator, random.Random):
            self.add_random_state(functools.partial(copy.copy, generator))
        else:
            self.add_random_state(lambda: generator)

    def add_random_state(self, get_state: Callable[[], Any]) -> None:
        """Detect whether the step changes the picklable random state that `get_state` returns."""
        self._random_states.append((get_state, pickle.dumps(get_state())))

    # Checks before a replay

    def generate_conditions(self, builder: FunctionBuilder) -> Iterator[str]:
        """Yield Python expressions that are all true if no guarded attribute or container has changed.

        An expression raises KeyError if its dict entry was deleted. The contents of arrays are not covered, because a
        change there need not invalidate the recording: see `find_changed_arrays`.
        """
        bind = builder.bind
        for attribute, getter, expected in zip(self._attributes, self._getters, self._expected_values, strict=True):
            if type(attribute.parent) is CellType:
                yield _generate_comparison(builder, f"{bind(attribute.parent)}.cell_contents", expected)
            elif type(attribute.parent) is not dict:
                yield _generate_comparison(builder, f"{bind(getter)}()", expected)
            elif expected is MISSING:
                yield f"{attribute.key!r} not in {bind(attribute.parent)}"
            else:
                yield _generate_comparison(builder, f"{bind(attribute.parent)}[{attribute.key!r}]", expected)
        for container, length in self._expected_lengths:
            yield f"len({bind(container)}) == {length}"
        has_only_lists = all(type(view) is list for view in self._container_views)
        if has_only_lists and len(self._expected_items) <= _MAX_UNROLLED_ITEMS:
            for container, expected_items in self._container_copies:
                for index, expected in enumerate(expected_items):
                    yield _generate_comparison(builder, f"{bind(container)}[{index}]", expected)
        else:
            yield f"{bind(self._has_unchanged_items)}()"

    def _has_unchanged_items(self) -> bool:
        """Return whether the containers have equivalent items. Their lengths must already have been checked."""
        items = itertools.chain.from_iterable(self._container_views)
        if all(map(operator.is_, items, self._expected_items, strict=True)):
            return True
        return all(itertools.starmap(_is_container_unchanged, self._container_copies))

    def find_changed_arrays(self) -> list[Array]:
        """Return the guarded arrays whose digest has changed."""
        return [array for array, digest in self.array_digests if compute_digest(array) != digest]

    # Changes that the step itself made while it was recorded

    def find_changed_attributes(self) -> list[tuple[AttributeRef, Any]]:
        """Return each guarded attribute that has changed, with its current value."""
        comparisons = zip(self._attributes, map(operator.call, self._getters), self._expected_values, strict=True)
        return [(attribute, value) for attribute, value, expected in comparisons if not _is_equivalent(value, expected)]

    def describe_unsupported_effect(self) -> str | None:
        """Return the error message for a side effect that a replay cannot repeat, or None if there is none.

        Assigning a bool, such as a module's `training` flag, is supported.
        """
        if any(pickle.dumps(get_state()) != state for get_state, state in self._random_states):
            return (
                "it samples random numbers from NumPy or Python, which would be recorded as constants; "
                "use mg.randn, mg.rand or mg.randint"
            )
        changed_attributes = self.find_changed_attributes()
        changed_names = [attribute.display_name for attribute, value in changed_attributes if type(value) is not bool]
        for container, original in self._container_copies:
            if not _is_container_unchanged(container, original):
                changed_names.append(f"a {type(container).__name__}")
        if self.find_changed_arrays():
            changed_names.append("a NumPy array")
        if not changed_names:
            return None
        return (
            f"it changes {changed_names[0]}, a side effect that a replay would not repeat; "
            "return the value, or update a tensor in place"
        )

    def restore_state(self) -> None:
        """Restore the guarded attributes and containers, and each array whose digest is a full copy."""
        for attribute, _ in self.find_changed_attributes():
            index = self._attribute_indices[id(attribute.parent), attribute.key]
            attribute.set_value(self._expected_values[index])
        for container, original in self._container_copies:
            if not _is_container_unchanged(container, original):
                _restore_container(container, original)
        for array, digest in self.array_digests:
            if array.nbytes <= _MAX_FULL_DIGEST_BYTES and compute_digest(array) != digest:
                array[...] = np.frombuffer(digest, array.dtype).reshape(array.shape)


def compute_digest(array: Array) -> bytes:
    """Return the bytes of `array`, or of about 1,024 evenly spaced elements if it is larger than 64 KB."""
    if array.nbytes <= _MAX_FULL_DIGEST_BYTES:
        return array.tobytes()
    odd_stride = array.size // _DIGEST_SAMPLE_SIZE | 1
    return array.flat[::odd_stride].tobytes()


def _is_equivalent(actual: Any, expected: Any) -> bool:
    if actual is expected:
        return True
    return type(actual) is type(expected) and compute_constant_key(actual) == compute_constant_key(expected)


def _generate_comparison(builder: FunctionBuilder, expression: str, expected: Any) -> str:
    """Return source for `_is_equivalent(expression, expected)`, with the identity test inlined."""
    identity_test = f"{expression} is {builder.bind(expected)}"
    if is_compared_by_identity(expected):
        return identity_test
    return f"({identity_test} or {builder.bind(_is_equivalent)}({expression}, {builder.bind(expected)}))"


def _is_container_unchanged(container: Any, original: Any) -> bool:
    if len(container) != len(original):
        return False
    if isinstance(container, dict):
        container = [*container, *container.values()]
        original = [*original, *original.values()]
    if all(map(operator.is_, container, original, strict=True)):
        return True
    return all(map(_is_equivalent, container, original, strict=True))


def _restore_container(container: Any, original: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in original.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(original)
    else:
        container.extend(original)
