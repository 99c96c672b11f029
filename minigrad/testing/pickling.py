"""Serialization of a kernel, a rule or an op for a new interpreter.

cloudpickle copies code that cannot be imported. It does not copy what is recorded elsewhere about that code: numba's
overloads and signatures, and the source text of a notebook cell. Those are appended to the pickle as a list of
setup calls.
"""

import functools
import io
import linecache
import pickle
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
from numba.core.dispatcher import Dispatcher
from numba.core.serialize import ReduceMixin
from numba.core.typing.templates import builtin_registry
from numba.extending import overload

from minigrad import optim
from minigrad.runtime import jit
from minigrad.runtime.references import resolve_lazy_imports

# Attributes that minigrad sets on numba dispatchers. numba's reducer omits them.
_DISPATCHER_ATTRIBUTES = ("preserves_grad", "formula")


def serialize_object(value: object) -> bytes:
    """Pickle `value` and its setup calls for `deserialize_object`."""
    stream = io.BytesIO()
    with ExitStack() as cleanup:
        pickler = _KernelPickler(stream, cleanup)
        pickler.dump(value)
        while pickler.setup_calls:  # pickling a call's arguments may add more calls
            setup_calls = pickler.setup_calls
            pickler.setup_calls = []
            pickler.dump(setup_calls)
    return stream.getvalue()


def deserialize_object(payload: bytes) -> Any:
    """Load the result of `serialize_object`, and execute its setup calls."""
    stream = io.BytesIO(payload)
    unpickler = pickle.Unpickler(stream)
    value = unpickler.load()
    setup_calls = []
    while stream.tell() < len(payload):
        setup_calls += unpickler.load()
    # Compiling needs every overload, so it comes last.
    for call in sorted(setup_calls, key=lambda call: call.func is _compile_signatures):
        call()
    return value


class _KernelPickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, cleanup: ExitStack) -> None:
        super().__init__(stream)
        self.setup_calls: list[functools.partial[Any]] = []
        self._cleanup = cleanup

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self._copy_if_not_importable(value.__name__)
        elif isinstance(value, type | FunctionType):
            self._copy_if_not_importable(value.__module__)
        if isinstance(value, type) and issubclass(value, optim.Optimizer) and "parts" in vars(value):
            wrapper, rule = vars(value)["parts"]
            return _wrap_rule, (wrapper, rule)
        if isinstance(value, property | ReduceMixin):
            import_name = _find_import_name(value)
            if import_name is not None:
                return pkgutil.resolve_name, (import_name,)
        if isinstance(value, ReduceMixin):
            return self._reduce_numba_object(value)
        resolve_lazy_imports(value)  # a pending import cannot be pickled
        reduction = super().reducer_override(value)
        if isinstance(value, FunctionType):
            if reduction is not NotImplemented:
                self._add_function_setup(value)
            elif hasattr(value, "jit_overload"):  # importing the function may not register its overload
                self._add_setup_call(jit.register_jitable, value)
        return reduction

    def _add_setup_call(self, function: Callable[..., object], *arguments: Any, **options: Any) -> None:
        self.setup_calls.append(functools.partial(function, *arguments, **options))

    def _copy_if_not_importable(self, module_name: str) -> None:
        module = sys.modules.get(module_name)
        if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return
        if not _is_importable(module_name):
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)

    def _add_function_setup(self, function: FunctionType) -> None:
        filename = function.__code__.co_filename
        match linecache.cache.get(filename):
            case (_, None, _, _) as entry:  # no modification time: the source is not in a file
                self._add_setup_call(_register_source, filename, entry)
        for registered_function, numba_type in builtin_registry.globals:
            if registered_function is function:
                for template in numba_type.templates:
                    options = {"jit_options": template._jit_options, "strict": template._strict}
                    self._add_setup_call(_register_overload, function, template._overload_func, **options)

    def _reduce_numba_object(self, value: Any) -> Any:
        """Replace numba's reducer, which would pickle the Python function with a separate pickler."""
        state = value._reduce_states()
        attributes = {}
        if isinstance(value, Dispatcher):
            attributes = {name: vars(value)[name] for name in _DISPATCHER_ATTRIBUTES if name in vars(value)}
            if not state["can_compile"]:
                self._add_setup_call(_compile_signatures, value, state["sigs"])
                state |= {"can_compile": True, "sigs": []}
        return _rebuild_numba_object, (value._reduce_class(), state), attributes or None


def _find_import_name(value: Any) -> str | None:
    """Return the import name of a property or a numba function, which cloudpickle would otherwise copy."""
    function: Any = value.fget if isinstance(value, property) else value
    with suppress(AttributeError, ImportError, ValueError):
        name = f"{function.__module__}:{function.__qualname__}"
        if _is_importable(function.__module__) and pkgutil.resolve_name(name) is value:
            return name
    return None


def _is_importable(module_name: str) -> bool:
    """Return whether a new interpreter can import the module without running the caller's script again."""
    spec = getattr(sys.modules.get(module_name), "__spec__", None)
    if module_name == "__main__" or spec is None or getattr(spec, "_initializing", False):
        return False
    package_name = module_name.partition(".")[0]
    package_spec = getattr(sys.modules.get(package_name), "__spec__", spec)
    candidates = (finder.find_spec(package_name, None) for finder in sys.meta_path)
    return any(candidate and package_spec and candidate.origin == package_spec.origin for candidate in candidates)


def _wrap_rule(wrapper: Any, rule: type[optim.Optimizer]) -> type[optim.Optimizer]:
    return wrapper.around(rule)


def _rebuild_numba_object(numba_class: Any, state: dict[str, Any]) -> Any:
    return numba_class._rebuild(**state)


def _register_source(filename: str, entry: Any) -> None:
    linecache.cache[filename] = entry


def _register_overload(function: FunctionType, implementation: Callable[..., Any], **options: Any) -> None:
    overload(function, **options)(implementation)


def _compile_signatures(dispatcher: Any, signatures: list[Any]) -> None:
    dispatcher.disable_compile(False)  # a recursive function is reduced twice
    for signature in signatures:
        dispatcher.compile(signature)
    dispatcher.disable_compile()
