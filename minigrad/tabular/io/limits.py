"""Size limits for tables and chunks, which bound the memory that reading a file can use."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from gzip import BadGzipFile

# Limits on a table that is loaded into memory, and on any workbook. MAX_BYTES is the uncompressed size.
MAX_BYTES = 10**9
MAX_CELLS = 10**8
MAX_COLUMNS = 5000

# Approximate limits on one chunk of a streamed table.
MAX_CELLS_PER_CHUNK = 200_000
MAX_CHARACTERS_PER_CHUNK = 4 * 10**6

_limit_overrides: ContextVar[tuple[int, int]] = ContextVar("limit_overrides")


@contextmanager
def override_limits(max_bytes: int, max_cells: int) -> Iterator[None]:
    """Use `max_bytes` and `max_cells` instead of `MAX_BYTES` and `MAX_CELLS` in the current context."""
    token = _limit_overrides.set((max_bytes, max_cells))
    try:
        yield
    finally:
        _limit_overrides.reset(token)


@contextmanager
def wrap_decompression_errors(filename: str) -> Iterator[None]:
    """Convert the exceptions raised by a truncated or corrupt gzip stream to `ValueError`."""
    try:
        yield
    except (EOFError, zlib.error, BadGzipFile) as error:
        raise ValueError(f"cannot decompress {filename}: {error}") from None


def check_byte_count(filename: str, byte_count: int) -> None:
    """Raise `ValueError` if the uncompressed size `byte_count` exceeds the current limit."""
    max_bytes, _ = _limit_overrides.get((MAX_BYTES, MAX_CELLS))
    if byte_count > max_bytes:
        raise ValueError(f"{filename} exceeds the uncompressed size limit of {max_bytes // 10**6:,} MB")


def check_cell_count(filename: str, cell_count: int) -> None:
    """Raise `ValueError` if `cell_count` exceeds the current limit."""
    _, max_cells = _limit_overrides.get((MAX_BYTES, MAX_CELLS))
    if cell_count > max_cells:
        raise ValueError(f"{filename} exceeds the limit of {max_cells:,} cells")


def check_column_count(column_count: int) -> None:
    """Raise `ValueError` if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise ValueError(f"a table must have at most {MAX_COLUMNS:,} columns, got {column_count:,}")
