"""Distinguish library code from user code by its source file."""

import os
import sysconfig
from pathlib import Path
from types import CodeType, FrameType

import numba
import numpy as np

PACKAGE_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
_NUMPY_PREFIX = f"{Path(np.__file__).parent}{os.sep}"
_NUMBA_PREFIX = f"{Path(numba.__file__).parent}{os.sep}"
_STDLIB_PREFIXES = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


def is_minigrad_function(function: object) -> bool:
    """Return whether `function`, a Python function or a numba dispatcher, is defined in minigrad.

    The test uses the source file, because `functools.wraps` copies `__name__` and `__module__` to other functions.
    """
    code = getattr(getattr(function, "py_func", function), "__code__", None)
    return code is not None and code.co_filename.startswith(PACKAGE_PREFIX)


def is_library_code(code: CodeType) -> bool:
    """Return whether `code` belongs to minigrad, NumPy, numba or the standard library."""
    return is_library_file(code.co_filename)


def is_library_frame(frame: FrameType) -> bool:
    """Return whether `frame` executes library code, including generated dataclass and named tuple methods."""
    is_generated = frame.f_code.co_filename == "<string>"
    module_name = frame.f_globals.get("__name__", "")
    return is_library_code(frame.f_code) or (is_generated and module_name.startswith(("minigrad.", "namedtuple_")))


def is_library_file(filename: str) -> bool:
    """Return whether `filename` belongs to minigrad, NumPy, numba or the standard library."""
    if filename.startswith((PACKAGE_PREFIX, _NUMPY_PREFIX, _NUMBA_PREFIX)):
        return True
    return filename.startswith(_STDLIB_PREFIXES) and "-packages" not in filename
