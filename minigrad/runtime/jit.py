"""Compile functions with numba. Every numba flag that minigrad sets is in this module.

With `NUMBA_DISABLE_JIT=1` the decorators return Python functions, so pdb can step into any kernel.
"""

import contextlib
import hashlib
import inspect
import linecache
import os
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.cpu_options import FastMathOptions
from numba.core.dispatcher import Dispatcher
from numba.extending import overload

from minigrad.interrupts import defer_interrupts
from minigrad.runtime.cache import PackageCache
from minigrad.runtime.code_origin import is_minigrad_function
from minigrad.runtime.references import resolve_lazy_imports

DISABLED = bool(numba.config.DISABLE_JIT)

# Python's error model checks for division by zero, and that branch prevents vectorization.
_COMMON_FLAGS = {"error_model": "numpy", "no_cfunc_wrapper": True}
# The only default fast-math flag: a·b + c may become a fused multiply-add, with one rounding.
_FASTMATH_FLAGS = {"contract"}
_OVERLOAD_FLAGS = {**_COMMON_FLAGS, "fastmath": FastMathOptions(_FASTMATH_FLAGS), "forceinline": True}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Apply `numba.njit` with minigrad's flags to a function that writes its results into its arguments."""
    return _create_dispatcher(function, _FASTMATH_FLAGS)


def reduction_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `kernel`, but allow reassociation so that sums vectorize. NaN and inf keep their IEEE semantics."""
    return _create_dispatcher(function, _FASTMATH_FLAGS | {"reassoc"})


def register_jitable[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from kernels, and return it unchanged so that Python can still call it."""
    if inspect.isfunction(function) and not hasattr(function, "jit_overload"):
        register_overload(function, lambda *_: function)
    return function


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline `function` into its caller's numba IR.

    Unlike `register_jitable`, this does not also compile the function separately, which is slow for a long function.
    """
    return function if DISABLED else numba.njit(function, inline="always")


def register_overload(function: Any, select_implementation: Callable[..., Any]) -> None:
    """Make kernels that call `function` run `select_implementation(*argument_types)` instead."""
    function.jit_overload = select_implementation
    overload(function, jit_options=_OVERLOAD_FLAGS, strict=False)(select_implementation)


def register_alias(function: Any, target: Any) -> None:
    """Make kernels that call `function` run the scalar function `target` instead."""
    register_overload(function, register_jitable(target).jit_overload)
    function.jit_alias = target  # so that a kernel's fingerprint excludes the Python code of `function`


def name_lambdas(prefix: str, *formulas: Any) -> None:
    """Set the `__qualname__` of the lambdas in `formulas` to `<prefix>.value`, `<prefix>.slope1`, and so on.

    The cache, numba's symbol table and the compiler's fusion pass all identify functions by name.
    """
    for index, formula in enumerate(formulas):
        if getattr(formula, "__name__", "") == "<lambda>":
            suffix = f"slope{index}" if index else "value"
            formula.__qualname__ = f"{prefix}.{suffix}"


def define_function(source: str, namespace: dict[str, Any], filename: str) -> Callable[..., Any]:
    """Execute `source` with `namespace` as its globals, and return the one function that it defines.

    The source is registered in `linecache`, so `inspect.getsource` and pdb can display it.
    """
    filename = f"{filename}:{hashlib.sha256(source.encode()).hexdigest()[:8]}"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    definitions: dict[str, Callable[..., Any]] = {}
    exec(compile(source, filename, "exec"), namespace, definitions)
    (function,) = definitions.values()
    return function


def define_kernel(source: str, namespace: dict[str, Any], formula: Any) -> Callable[..., None]:
    """Return the kernel for `source`, a generated loop that calls `formula`.

    The kernel takes its filename and qualified name from `formula`, so it is cached only if minigrad defines `formula`.
    """
    code = getattr(formula, "__code__", None)  # None for a NumPy ufunc
    filename = code.co_filename if code else "<formula>"
    namespace = {"__name__": getattr(formula, "__module__", "numpy"), **namespace}
    loop = define_function(source, namespace, f"{filename}:{formula.__name__}")
    loop.__qualname__ = f"{getattr(formula, '__qualname__', 'formula')}.{loop.__name__}"
    return _create_dispatcher(loop, _FASTMATH_FLAGS, cache_owner=formula)


def compile_entry_point(kernel: Any, *example_arguments: Any) -> Callable[..., None]:
    """Compile `kernel` for the types of `example_arguments`. The result skips type dispatch and type checks."""
    return kernel if DISABLED else kernel.compile(tuple(map(numba.typeof, example_arguments)))


def as_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Convert a user's function to a kernel that compiles for any signature. An `@njit` function keeps its flags."""
    if not isinstance(function, Dispatcher):
        return kernel(function)
    dispatcher: Any = function
    if not dispatcher._can_compile:  # it was declared with explicit signatures, and rejects all others
        dispatcher = numba.jit(**dispatcher.targetoptions)(dispatcher.py_func)
    return _wrap_compile(dispatcher)


def clone_kernel(kernel: Any, **options: Any) -> Any:
    """Return an uncompiled, uncached copy of `kernel` with `options` overriding its flags.

    Use a copy to inspect assembly too: numba cannot display the code of a kernel that was loaded from the cache.
    """
    flags = {**kernel.targetoptions, **options}
    return _wrap_compile(numba.jit(**flags, locals=kernel.locals)(kernel.py_func))


def _create_dispatcher[Function: Callable[..., Any]](
    function: Function, fastmath: set[str], cache_owner: Any = None
) -> Function:
    """Return the numba dispatcher of `function`. Its cache files are named after `cache_owner`, by default itself."""
    if DISABLED:
        return np.errstate(all="ignore")(function)  # compiled code emits no floating-point warnings either
    if not is_minigrad_function(function):
        # User kernels are not cached, because an edit to a function in another user file would go undetected.
        return _wrap_compile(numba.njit(function, **_COMMON_FLAGS, nogil=True, fastmath=fastmath))
    # `_nrt=False` removes reference counting, and also the ability to allocate arrays.
    dispatcher = numba.njit(function, **_COMMON_FLAGS, nogil=True, fastmath=fastmath, _nrt=False)
    with contextlib.suppress(RuntimeError):  # no writable cache directory: compile in every process
        variant = function.__code__.co_filename.rpartition(os.sep)[2]
        dispatcher._cache = PackageCache(cache_owner or function, variant, (dispatcher, register_overload))
    return _wrap_compile(dispatcher)


def _wrap_compile(dispatcher: Any) -> Any:
    """Make `dispatcher` resolve lazy imports before it compiles, and defer Ctrl-C until it has finished.

    LLVM calls back into Python, where a KeyboardInterrupt would be lost and leave the kernel partially compiled.
    """
    if "compile" in vars(dispatcher):
        return dispatcher
    numba_compile = dispatcher.compile

    def compile_signature(signature: Any) -> Any:
        if signature not in dispatcher.overloads and not is_minigrad_function(dispatcher):
            resolve_lazy_imports(dispatcher)
        with defer_interrupts():
            return numba_compile(signature)

    dispatcher.compile = compile_signature
    return dispatcher
