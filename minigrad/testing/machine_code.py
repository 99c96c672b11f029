"""Analysis of the LLVM IR that numba generates for a kernel."""

import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba

from minigrad.runtime import jit

_VECTOR_ARITHMETIC = re.compile(r"= f(?:add|sub|mul|div) [a-z ]*<\d+ x (?:float|double)>")
_MATH_LIBRARY_CALL = re.compile(r"call .*@(?:llvm\.)?(pow|exp|log|sin|cos|tan|erf)")


class CodeAnalysis(NamedTuple):
    """The compile time of a kernel, and the properties of its machine code that affect its speed."""

    compile_seconds: float
    is_vectorized: bool | None  # None if there is no single kernel to analyze
    widens_floats: bool
    allocates_memory: bool
    hints: list[str]


def analyze_kernel(kernel: Any, arguments: Sequence[Any], returns_value: bool = False) -> CodeAnalysis:
    """Recompile `kernel` for the types of `arguments`, and analyze its IR.

    If `returns_value`, a vector loop may be a reduction with no store, and an allocation gets no hint.
    """
    signature = tuple(map(numba.typeof, arguments))
    numba.njit(lambda: None)()  # excludes numba's initialization from the compile time
    kernel = jit.clone_kernel(kernel)
    start_time = time.perf_counter()
    kernel.compile(signature)
    compile_seconds = time.perf_counter() - start_time

    # Exclude the wrapper functions that unpack Python arguments.
    functions = re.findall(r"^define (.*?)\n(.*?)^}", kernel.inspect_llvm(signature), re.MULTILINE | re.DOTALL)
    ir = "\n\n".join(body for header, body in functions if "@_Z" in header and not re.search("cpython|cfunc", header))
    vector_loops = [block for block in ir.split("\n\n") if block.startswith("vector.body")]
    # LLVM lowers a vector `exp` to one library call per element, so such a loop does not count.
    is_vectorized = any(
        _VECTOR_ARITHMETIC.search(loop) and (returns_value or "store" in loop) and not _MATH_LIBRARY_CALL.search(loop)
        for loop in vector_loops
    )
    widens_floats = "= fpext " in ir
    allocates_memory = "@NRT_MemInfo_alloc" in ir

    hints = []
    if not is_vectorized:
        suggestion = _suggest_vectorization_fix(ir, kernel.targetoptions.get("error_model"))
        hints.append(f"The loop is not vectorized. {suggestion}")
    if widens_floats:
        hints.append(
            "The kernel widens float32 to float64, which halves the elements per SIMD vector. A Python float is a "
            "float64: compute each scalar before the loop, and cast it with w.dtype.type(...)."
        )
    if allocates_memory and not returns_value:
        hints.append(
            "The kernel allocates memory. Array expressions create temporary arrays: "
            "write one loop over the elements instead."
        )
    return CodeAnalysis(compile_seconds, is_vectorized, widens_floats, allocates_memory, hints)


def _suggest_vectorization_fix(ir: str, error_model: str | None) -> str:
    if "fdiv" in ir and error_model != "numpy":
        return 'Each division checks for a zero divisor: use @njit(error_model="numpy").'
    if any(_MATH_LIBRARY_CALL.search(block) and "store" in block and " phi " in block for block in ir.split("\n\n")):
        return (
            "It calls a math function such as pow or exp for each element: "
            "call it once before the loop, or use x * x and np.sqrt."
        )
    return (
        "Look for a break, a return, a raise, or a dependency between iterations. "
        'A sum reduction needs @njit(fastmath={"reassoc"}).'
    )
