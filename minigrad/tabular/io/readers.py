"""Entry points that read a file, DataFrame or dict as a `Table`: entirely for training, or in chunks for prediction."""

import gzip
import io
import itertools
import os
import sys
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import pandas as pd

from minigrad.io.files import FilePath
from minigrad.tabular.io.csv_fast_path import SimpleLines
from minigrad.tabular.io.csv_reader import DELIMITERS, read_csv_rows
from minigrad.tabular.io.layout import HEADER_SEARCH_ROWS, Header, RowBatches, extract_data_rows
from minigrad.tabular.io.limits import (
    MAX_CELLS_PER_CHUNK,
    MAX_CHARACTERS_PER_CHUNK,
    check_byte_count,
    check_cell_count,
    check_column_count,
    wrap_decompression_errors,
)
from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.io.parquet_reader import read_parquet_frames
from minigrad.tabular.io.table import MAX_COLUMNS_IN_MESSAGE, Cell, RawColumn, Table
from minigrad.tabular.io.warning_log import WarningLog

type TableSource = FilePath | pd.DataFrame | Mapping[Any, Any]

_EXCEL_SUFFIXES = (".xlsx", ".xlsm")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers", ".zip")
_MAX_INTERNED_CELLS = 2**16  # per column


def get_source_path(source: TableSource | None) -> Path | None:
    """Return the absolute path of `source`, or None if it is not a file (standard input or an in-memory table)."""
    if isinstance(source, str | os.PathLike) and os.fspath(source) != "-":
        return Path(source).resolve()
    return None


def column_names(source: TableSource, **parse_options: Any) -> list[str]:
    """Return the column names of a table whose header is not known in advance.

    In a text file or a worksheet, the header is the first full-width row among the first 100 rows. Title rows above it
    and empty columns to its left are skipped.

    Args:
        source: A DataFrame, a dict, or a path. The suffix selects the format: `.xlsx` or `.xlsm` for a workbook,
            `.parquet` or `.pq` for Parquet (requires the `parquet` extra), and otherwise text delimited by commas,
            semicolons, tabs or vertical bars, gzip-compressed if the suffix is `.gz`. "-" reads standard input.
        **parse_options: The parsing keywords of `train`. `encoding` (UTF-8 by default) and `sheet` are the ones that
            affect the result.

    Returns:
        The names in column order, without surrounding whitespace.

    Raises:
        ValueError: If the file is empty, corrupt or in an unsupported format; if it exceeds 1,000 MB uncompressed,
            100 million cells or 5,000 columns; or if several sheets contain a table and `sheet` is not set.
        TypeError: If `source` is not a path, a DataFrame or a dict.
    """
    with closing(read_chunks(source, (), ParseOptions(**parse_options), WarningLog(), load_all=True)) as chunks:
        return [column.name for column in next(chunks).columns]


def read_table(source: TableSource, expected_names: Collection[str], parse_options: ParseOptions) -> Table:
    """Load all rows of `source`. The column names in `expected_names` identify the header row."""
    chunks = read_chunks(source, expected_names, parse_options, WarningLog(), load_all=True)
    table = next(chunks)
    # Equal cells are interned per column to save memory.
    intern_caches: list[dict[Cell, Cell]] = [{} for _ in table.columns]
    for chunk in chunks:  # only text files and worksheets yield more than one chunk, and their fields are lists
        table.row_labels.extend(chunk.row_labels)  # type: ignore[attr-defined]
        for column, chunk_column, cache in zip(table.columns, chunk.columns, intern_caches, strict=True):
            column.values.extend(map(cache.setdefault, chunk_column.values, chunk_column.values, strict=True))
            if len(cache) > _MAX_INTERNED_CELLS:
                cache.clear()
    return table


def read_chunks(
    source: TableSource,
    expected_names: Collection[str],
    parse_options: ParseOptions,
    warning_log: WarningLog,
    outputs_per_row: int = 0,
    load_all: bool = False,
) -> Generator[Table]:
    """Yield the rows of `source` in one or more chunks, some of which may be empty.

    Args:
        source: A path, a DataFrame, a dict of columns, or a dict for one row.
        expected_names: Column names that identify the header row.
        parse_options: Options for reading the file and parsing its cells.
        warning_log: Receives the warnings about skipped rows.
        outputs_per_row: How many values the caller will store per row. Larger values reduce the chunk size.
        load_all: Whether the caller will retain all chunks. This enforces the size limits and disables the fast path.
    """
    if isinstance(source, Mapping) and any(map(pd.api.types.is_list_like, source.values())):
        source = pd.DataFrame(dict(source))  # pandas treats a mapping that is not a dict as a list of its keys
    suffix = Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else ""
    if parse_options.sheet is not None and suffix not in _EXCEL_SUFFIXES:
        raise ValueError(f"--sheet requires an .xlsx workbook, got sheet={parse_options.sheet!r} for another format")
    empty_table = Table([], [], parse_options, warning_log=warning_log)

    def get_chunk_size(column_count: int) -> int:
        return max(1, MAX_CELLS_PER_CHUNK // max(1, column_count + outputs_per_row // 4))

    get_streaming_chunk_size = None if load_all else get_chunk_size
    if isinstance(source, Mapping) or (load_all and isinstance(source, pd.DataFrame)):
        yield empty_table.replace_data(source)
    elif isinstance(source, pd.DataFrame):
        chunk_size = get_chunk_size(source.shape[1])
        for start in range(0, max(1, len(source)), chunk_size):
            yield empty_table.replace_data(source.iloc[start : start + chunk_size])
    elif not isinstance(source, str | os.PathLike):
        raise TypeError(f"table must be a path, a pandas DataFrame or a dict, got {type(source).__name__}")
    elif suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"{source} has the unsupported format {suffix}; save the table as CSV or .xlsx")
    elif suffix in _PARQUET_SUFFIXES:
        yield from map(empty_table.replace_data, read_parquet_frames(source, get_streaming_chunk_size))
    else:
        with ExitStack() as exit_stack:
            filename = os.fspath(source)
            delimiter, names, batches = _open_file(
                filename, expected_names, empty_table, get_streaming_chunk_size, exit_stack
            )
            empty_table.delimiter = delimiter
            yield from _build_chunks(empty_table, names, batches, get_chunk_size(len(names)), expected_names)


def _open_file(
    filename: str,
    expected_names: Collection[str],
    table: Table,
    get_chunk_size: Callable[[int], int] | None,
    exit_stack: ExitStack,
) -> tuple[str | None, list[str], RowBatches]:
    """Open a text file or workbook, and return its delimiter (None for a workbook), column names and data rows.

    `get_chunk_size` is None if the entire file will be loaded, in which case the size limits apply.
    """
    suffix = Path(filename).suffix.lower()
    load_all = get_chunk_size is None
    if filename == "-":
        file = sys.stdin.buffer
        filename = "standard input"
    else:
        open_file = gzip.open if suffix == ".gz" else open
        file = exit_stack.enter_context(open_file(filename, "rb"))
        if load_all:
            check_byte_count(filename, os.stat(filename).st_size)

    delimiter = None
    if suffix in _EXCEL_SUFFIXES:
        from minigrad.tabular.io.excel_reader import open_sheet  # imported lazily, since openpyxl is slow to import

        sheet_name = table.parse_options.sheet
        batches, header = exit_stack.enter_context(open_sheet(file, filename, sheet_name, expected_names))
    else:
        line_count = 0
        if load_all:
            file, line_count = _load_within_limits(file, filename)
        batches, header, delimiter = read_csv_rows(file, filename, expected_names, table, get_chunk_size)
        check_cell_count(filename, line_count * header.width)

    check_column_count(header.width)
    if not header.match_count:
        raise _make_header_error(filename, expected_names, batches, header, delimiter)
    names, data_batches = extract_data_rows(batches, header, table.warning_log)
    return delimiter, names, data_batches


def _make_header_error(
    filename: str, expected_names: Collection[str], batches: RowBatches, header: Header, delimiter: str | None
) -> ValueError:
    """Return the exception for a file in which no row contains any of `expected_names`."""
    _, first_rows = next(batches, ((), []))
    if not header.width and len(first_rows) <= HEADER_SEARCH_ROWS:
        return ValueError(f"{filename} is empty")
    expected_text = ", ".join(map(repr, list(expected_names)[:MAX_COLUMNS_IN_MESSAGE]))
    actual_text = ", ".join(map(repr, first_rows[header.row_index][:MAX_COLUMNS_IN_MESSAGE]))[:1000]
    delimiter_text = ", with the delimiters , ; | and tab" if delimiter else ""
    return ValueError(
        f"{filename} has no column {expected_text}: searched the first {HEADER_SEARCH_ROWS} rows{delimiter_text}. "
        f"The first full-width row contains {actual_text}"
    )


def _load_within_limits(file: IO[bytes], filename: str) -> tuple[IO[bytes], int]:
    """Read `file` into memory, and return the buffer and the line count.

    Counting newlines and delimiters is much faster than parsing, so an oversized file is rejected early.
    """
    content = io.BytesIO()
    separator_counts = dict.fromkeys(f"\n\r{DELIMITERS}".encode(), 0)
    with wrap_decompression_errors(filename):
        while block := file.read(2**22):
            content.write(block)
            check_byte_count(filename, content.tell())
            for separator in separator_counts:
                separator_counts[separator] += block.count(separator)
            check_cell_count(filename, max(separator_counts.values()))
    content.seek(0)
    return content, max(separator_counts[ord("\n")], separator_counts[ord("\r")])


def _build_chunks(
    empty_table: Table, names: list[str], batches: RowBatches, chunk_size: int, expected_names: Collection[str]
) -> Iterator[Table]:
    """Group `batches` into tables of about `chunk_size` rows. Each `SimpleLines` batch is a separate chunk."""

    def build_chunk(row_numbers: list[int], cells: list[Cell]) -> Table:
        columns = [RawColumn(name, cells[index :: len(names)], row_numbers) for index, name in enumerate(names)]
        return replace(empty_table, columns=columns, row_labels=row_numbers)

    row_numbers: list[int] = []
    cells: list[Cell] = []  # in row-major order
    character_count = 0
    for batch_row_numbers, rows in batches:
        is_chunk_full = len(row_numbers) >= chunk_size or character_count > MAX_CHARACTERS_PER_CHUNK
        if isinstance(rows, SimpleLines) or (rows and is_chunk_full):
            yield build_chunk(row_numbers, cells)
            row_numbers = []
            cells = []
            character_count = 0
        if isinstance(rows, SimpleLines):
            yield rows.to_table(empty_table, names, batch_row_numbers, expected_names)
            continue
        row_numbers += batch_row_numbers
        batch_cells: Any = itertools.chain.from_iterable(rows)
        cells += batch_cells if empty_table.delimiter is None else map(str.strip, batch_cells)
        character_count += len(rows) * len(str(rows[:1]))  # estimated from the first row
    yield build_chunk(row_numbers, cells)
