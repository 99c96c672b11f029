"""Hash the code and constants that a kernel is compiled from, to validate its cache entries.

The digest is taken from the objects in memory, not from source files. So it ignores comments, line numbers,
timestamps and any code that the kernel does not reach, and it stays correct if a file is edited after its import.
"""

import functools
import hashlib
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.cpu_options import FastMathOptions
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic
from numba.types import ExternalFunction

from minigrad.introspection import is_dependency_module
from minigrad.runtime.references import iterate_references


def compute_fingerprint(*roots: object) -> bytes:
    """Return the SHA-256 of `roots`, and of every function, class and constant that they refer to."""
    return hashlib.sha256("\0".join(_tokenize(roots, {})).encode()).digest()


def _tokenize(value: object, visited: dict[int, tuple[int, object]]) -> Iterator[str]:
    """Serialize `value` depth first. A function or class already in `visited` is replaced by its index there."""
    if isinstance(value, FunctionType | type):
        if id(value) in visited:
            yield f"reference {visited[id(value)][0]}"
            return
        visited[id(value)] = (len(visited), value)
    label, children = _decompose_value(value)
    yield label
    for child in children:
        yield from _tokenize(child, visited)
    yield "end"


def _decompose_value(value: Any) -> tuple[str, Iterable[object]]:
    """Return a label for `value` and the objects that it depends on. Third-party code is covered by its version."""
    match value:
        case str() | int() | None:
            return repr(value), ()
        case tuple() | list():
            return type(value).__name__, value
        case dict():
            return "dict", value.items()
        case set() | frozenset():
            return "set", sorted(value, key=repr)
        case np.ndarray():
            return "array", (value.dtype, value.shape, value.tobytes())
        case CodeType():
            signature = (value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames)
            bytecode = (value.co_code, value.co_exceptiontable, value.co_names, value.co_freevars)
            return repr((signature, bytecode)), value.co_consts
        case FunctionType() if "jit_alias" in vars(value):
            return "alias", [vars(value)["jit_alias"]]
        case FunctionType() if not is_dependency_module(value.__globals__["__name__"]):
            defaults = (value.__defaults__, value.__kwdefaults__)
            return "function", (value.__code__, defaults, vars(value).get("jit_overload"), *iterate_references(value))
        case type() if not is_dependency_module(value.__module__):
            return f"class {value.__name__}", (value.__bases__, _select_members(value))
        case Dispatcher():
            return "dispatcher", (value.py_func, value.targetoptions)
        case _Intrinsic():
            return "intrinsic", (value._defn, value._prefer_literal)
        case ExternalFunction():
            return "external function", (value.symbol, value.sig)
        case FastMathOptions():
            return "fastmath", [value.flags]
        case functools.partial():
            return "partial", (value.func, value.args, value.keywords)
        case property():
            return "property", [value.fget]
        case ModuleType():  # `iterate_references` yields the attributes that are used
            return f"module {value.__name__}", ()
        case _ if hasattr(value, "__wrapped__"):
            return "wrapper", [value.__wrapped__]
        case FunctionType() | BuiltinFunctionType():
            return f"function {value.__module__}.{value.__qualname__}", ()
        case _ if not is_dependency_module(type(value).__module__):
            return "instance", (type(value), getattr(value, "__dict__", None))
    return repr(value), ()


def _select_members(class_: type) -> dict[str, object]:
    """Return the methods and constants of a class, without metadata such as its line number and annotations."""
    return {
        name: member
        for name, member in vars(class_).items()
        if not name.startswith("__") or (callable(member) and not name.startswith("__annotate"))
    }
