"""Generation of Python functions whose source refers to existing objects."""

import functools
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

from minigrad.introspection import LAZY_IMPORT_TYPES
from minigrad.runtime import jit


class FunctionBuilder:
    """The global namespace of one generated function."""

    def __init__(self) -> None:
        self._globals: dict[str, Any] = {}
        self._names_by_id: dict[int, str] = {}

    def bind(self, value: Any) -> str:
        """Return an expression that evaluates to the object `value` in the generated function."""
        if value is None or type(value) is bool:
            return repr(value)
        name = self._names_by_id.setdefault(id(value), f"_{len(self._names_by_id)}")
        if isinstance(value, LAZY_IMPORT_TYPES):  # reading it as a global would run the pending import
            self._globals[name] = (value,)
            return f"{name}[0]"
        self._globals[name] = value
        return name

    def build_function(self, signature: str, body: Iterable[str]) -> Callable[..., Any]:
        """Return the function `def signature:` whose statements are the lines of `body`."""
        source = "\n    ".join([f"def {signature}:", *body]) + "\n"
        # The interpreter specializes a code object for one namespace, so each function needs its own copy.
        return FunctionType(_compile_source(source).replace(), self._globals)


@functools.lru_cache(maxsize=64)
def _compile_source(source: str) -> CodeType:
    """Compile a function definition. Recordings of one step usually have the same source, with different globals."""
    return jit.define_function(source, {}, __file__).__code__
