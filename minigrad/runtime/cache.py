"""Cache compiled kernels on disk.

numba's cache checks only the kernel's source file, so it misses an edit to a callee in another file. This cache checks
a fingerprint instead. It subclasses private numba classes, which is why `setup.cfg` bounds the numba version.
"""

import contextlib
import functools
import hashlib
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from minigrad.runtime.fingerprint import compute_fingerprint

_VERSIONS = (numba.__version__, llvmlite.__version__, np.__version__)
_CHECKSUM_BYTES = 32
_SECONDS_PER_DAY = 24 * 3600
MAX_UNUSED_DAYS = 30


class _InstalledCacheImpl(caching.CompileResultCacheImpl):
    """Prefer locations outside site-packages, where leftover files would shadow a later editable install."""

    _locator_classes = [caching.UserProvidedCacheLocator, caching.UserWideCacheLocator, caching.InTreeCacheLocator]


class PackageCache(caching.FunctionCache):
    """The cache of one kernel.

    The files are named after `function`, and `variant` distinguishes the loops that are generated from it. An entry is
    valid while `dependencies`, and every object that they refer to, are unchanged.
    """

    if Path(__file__).parents[2].name in ("site-packages", "dist-packages"):
        _impl_class = _InstalledCacheImpl

    def __init__(self, function: Callable[..., Any], variant: str, dependencies: tuple[object, ...]) -> None:
        super().__init__(function)
        self._variant = variant
        self._dependencies = dependencies
        # numba's filename includes the function's line number, which changes with any edit above it.
        filename_base = self._impl.filename_base.replace(f"-{function.__code__.co_firstlineno}.py", ".py")
        self._cache_file = _CacheFiles(self._cache_path, filename_base, None)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Load the entry for `signature`, skipping numba's slow import of its compiler modules and SciPy."""
        rtsys.initialize(target_context)
        # After a miss, numba compiles and saves under the same lock, so the save gets this fingerprint too.
        self._cache_file.fingerprint = compute_fingerprint(_VERSIONS, *self._dependencies)
        return self._load_overload(signature, target_context)

    def _index_key(self, signature: Any, codegen: Any) -> str:
        return repr((self._variant, signature, codegen.magic_tuple(), numba.config.BOUNDSCHECK))


class _CacheFiles(caching.IndexDataCacheFile):
    """One file per signature, prefixed with its checksum. With no shared index, processes cannot race.

    The fingerprint is not part of the file name, so the entry of an edited kernel replaces the old one.
    """

    fingerprint: bytes

    def load(self, key: str) -> Any:
        """Return the entry for `key`, or None if it is missing, corrupt or stale."""
        path = self._get_path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        code = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != self._compute_checksum(key, code):
            return None
        with contextlib.suppress(OSError):
            if _get_age_in_days(path) > 1:
                path.touch()  # so that `_prune_directory` keeps it
        return pickle.loads(code)

    def save(self, key: str, compile_result: Any) -> None:
        """Write the entry for `key`, ignoring I/O errors."""
        path = self._get_path(key)
        code = dumps(compile_result)
        with contextlib.suppress(OSError), self._open_for_write(path) as file:
            file.write(self._compute_checksum(key, code) + code)
        _prune_directory(path.parent)

    def _get_path(self, key: str) -> Path:
        return Path(self._index_path).with_suffix(f".{hashlib.sha256(key.encode()).hexdigest()[:16]}.nbc")

    def _compute_checksum(self, key: str, code: bytes) -> bytes:
        """Hash the fingerprint with the entry, so that both corrupt and stale files fail the comparison."""
        return hashlib.sha256(self.fingerprint + key.encode() + code).digest()


@functools.cache
def _prune_directory(directory: Path) -> None:
    """Delete unused entries, such as those of a renamed kernel or another CPU. Runs once per process."""
    for path in directory.glob("*.nbc"):
        with contextlib.suppress(OSError):
            if _get_age_in_days(path) > MAX_UNUSED_DAYS:
                path.unlink()


def _get_age_in_days(path: Path) -> float:
    return (time.time() - path.stat().st_mtime) / _SECONDS_PER_DAY
