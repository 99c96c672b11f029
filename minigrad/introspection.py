"""Introspection helpers for signatures, code objects and lazy imports, and the container types of this Python."""

import annotationlib
import builtins
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

# Python 3.15 adds these two types. On 3.14 the tuples are empty, and `isinstance` is then always false.
FROZEN_DICT_TYPES: tuple[Any, ...] = (vars(builtins)["frozendict"],) if sys.version_info >= (3, 15) else ()
LAZY_IMPORT_TYPES: tuple[Any, ...] = (vars(types)["LazyImportType"],) if sys.version_info >= (3, 15) else ()

# The mapping and container types that are traversed to find layers and parameters.
DICT_TYPES: tuple[Any, ...] = (dict, types.MappingProxyType, *FROZEN_DICT_TYPES)
CONTAINER_TYPES: tuple[Any, ...] = (list, tuple, *DICT_TYPES)


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, allowing annotations that are imported only under `TYPE_CHECKING`."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def is_dependency_module(module_name: str) -> bool:
    """Return whether the module belongs to the standard library, NumPy, numba or llvmlite."""
    package = module_name.partition(".")[0]
    return package in ("numpy", "numba", "llvmlite") or package in sys.stdlib_module_names


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of each function or generator expression nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


def resolve_lazy_import(namespace: dict[str, Any], name: str) -> None:
    """Replace `namespace[name]` with the imported object if it is a pending `lazy import`.

    A failed import stays pending, so it raises only if the code that uses it runs.
    """
    if isinstance(namespace.get(name), LAZY_IMPORT_TYPES):
        with suppress(ImportError):
            namespace[name] = namespace[name].resolve()
