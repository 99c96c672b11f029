"""Find the closure variables, globals and module attributes that a function refers to."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from numba.core.dispatcher import Dispatcher

from minigrad.introspection import is_dependency_module, iterate_code_objects, resolve_lazy_import


class Binding(NamedTuple):
    """A non-local variable of a function."""

    name: str  # as written in the source, such as "SCALE" or "config.scale"
    get_value: Callable[[], Any]  # returns the current value


def iterate_bindings(
    function: FunctionType,
    global_names: Collection[str],
    attribute_names: Collection[str],
    is_excluded: Callable[[ModuleType], bool],
) -> Iterator[Binding]:
    """Yield the closure variables of `function`, its globals in `global_names`, and the attributes of modules.

    Every module among the values is searched for `attribute_names`, unless `is_excluded(module)` is true. Lazy imports
    are resolved.
    """
    bindings = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        binding = Binding(name, functools.partial(getattr, cell, "cell_contents"))
        with suppress(ValueError):  # the variable has not been assigned yet
            binding.get_value()
            bindings.append(binding)
    bindings += _iterate_namespace(function.__globals__, global_names, prefix="")
    visited_modules = set()
    for binding in bindings:  # the list grows by the attributes of every module in it
        yield binding
        value = binding.get_value()
        if isinstance(value, ModuleType) and value not in visited_modules and not is_excluded(value):
            visited_modules.add(value)
            bindings += _iterate_namespace(vars(value), attribute_names, prefix=f"{binding.name}.")


def iterate_references(function: FunctionType) -> Iterator[Any]:
    """Yield the values of the closure variables, globals and module attributes that `function` may refer to.

    `co_names` mixes global and attribute names, so the result is a superset. It avoids the cost of disassembly.
    """
    names = dict.fromkeys(name for code in iterate_code_objects(function.__code__) for name in code.co_names)
    for binding in iterate_bindings(function, names, names, lambda module: is_dependency_module(module.__name__)):
        yield binding.get_value()


def resolve_lazy_imports(function: object, visited: set[FunctionType] | None = None) -> None:
    """Resolve the lazy imports that `function` and its callees use. numba cannot type a pending import."""
    visited = set() if visited is None else visited
    function = function.py_func if isinstance(function, Dispatcher) else function
    if isinstance(function, FunctionType) and function not in visited:
        visited.add(function)
        if not is_dependency_module(function.__globals__.get("__name__", "")):
            for value in iterate_references(function):
                resolve_lazy_imports(value, visited)


def _iterate_namespace(namespace: dict[str, Any], names: Collection[str], prefix: str) -> Iterator[Binding]:
    for name in names:
        if name in namespace:
            resolve_lazy_import(namespace, name)
            yield Binding(prefix + name, functools.partial(namespace.get, name))
