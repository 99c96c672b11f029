"""Reader for one worksheet of an .xlsx workbook."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache
from typing import IO, Any

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from minigrad.tabular.io.layout import HEADER_SEARCH_ROWS, ROWS_PER_BATCH, Header, RowBatches, find_header
from minigrad.tabular.io.limits import check_byte_count, check_cell_count
from minigrad.tabular.io.numbers import DecimalPointString
from minigrad.tabular.io.table import Cell, Row, convert_to_cell

type _ExcelRow = tuple[Any, ...]  # openpyxl cells

MAX_SHEET_ROWS = 2**20  # the row limit of spreadsheet applications


@contextmanager
def open_sheet(
    file: IO[bytes], filename: str, sheet_name: str | None, expected_names: Collection[str]
) -> Iterator[tuple[RowBatches, Header]]:
    """Open the sheet `sheet_name`, or else the visible sheet with `expected_names`, and yield its rows and header."""
    with _wrap_workbook_errors(filename):
        uncompressed_size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
    check_byte_count(filename, uncompressed_size)
    with ExitStack() as exit_stack:
        reader = _WorkbookReader(file, filename, exit_stack)
        title, header = reader.select_sheet(sheet_name, expected_names)
        value_rows = reader.read_rows(title, min_width=header.width)
        formula_rows = reader.read_rows(title, data_only=False)
        yield _batch_rows(_convert_rows(value_rows, formula_rows, header.width)), header


class _WorkbookReader:
    """Loads a workbook lazily in value mode and in formula mode. `exit_stack` closes both."""

    def __init__(self, file: IO[bytes], filename: str, exit_stack: ExitStack) -> None:
        self._file = file
        self._filename = filename
        self._exit_stack = exit_stack
        self._workbooks: dict[bool, Any] = {}  # keyed by data_only

    def select_sheet(self, sheet_name: str | None, expected_names: Collection[str]) -> tuple[str, Header]:
        """Return the title and header of the sheet to read, or raise `ValueError` if it is missing or ambiguous."""
        headers = {}
        for title in self._list_candidate_sheets(sheet_name):
            first_rows = itertools.islice(self.read_rows(title), HEADER_SEARCH_ROWS)
            headers[title] = find_header([list(map(_convert_cell, row)) for row in first_rows], expected_names)

        if not expected_names:
            table_titles = [title for title, header in headers.items() if header.match_count > 1]
            if len(table_titles) > 1:
                raise ValueError(
                    f"the sheets {table_titles} of {self._filename} each contain a table; choose one with --sheet"
                )
        max_match_count = max(header.match_count for header in headers.values())
        best_titles = [title for title, header in headers.items() if header.match_count == max_match_count]
        if max_match_count and len(best_titles) > 1:
            raise ValueError(
                f"the sheets {best_titles} of {self._filename} all have the expected columns; choose one with --sheet"
            )
        return best_titles[0], headers[best_titles[0]]

    def read_rows(self, title: str, data_only: bool = True, min_width: int = 0) -> Iterator[_ExcelRow]:
        """Yield the rows of a sheet, with formulas instead of their cached results if `data_only` is false.

        Each row counts as at least `min_width` cells toward the cell limit.
        """
        sheet = self._load_workbook(data_only)[title]
        sheet.reset_dimensions()  # some programs write dimensions that are smaller than the data
        rows = sheet.iter_rows()
        cell_count = 0
        for row_number in itertools.count(1):
            with _wrap_workbook_errors(self._filename):
                row = next(rows, None)
            if row is None:
                return
            if row_number > MAX_SHEET_ROWS:
                raise ValueError(f"sheet {title!r} exceeds the limit of {MAX_SHEET_ROWS:,} rows")
            cell_count += max(len(row), min_width)
            check_cell_count(self._filename, cell_count)
            yield row

    def _list_candidate_sheets(self, sheet_name: str | None) -> list[str]:
        workbook = self._load_workbook(data_only=True)
        if sheet_name is None:
            titles = [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            description = "visible sheet"
        else:
            sheet_key = str(sheet_name).casefold()
            titles = [sheet.title for sheet in workbook.worksheets if sheet.title.casefold() == sheet_key]
            description = f"sheet {sheet_name!r}"
        if not titles:
            raise ValueError(f"{self._filename} has no {description}. Its sheets are {workbook.sheetnames}")
        return titles

    def _load_workbook(self, data_only: bool) -> Any:
        if data_only not in self._workbooks:
            with _wrap_workbook_errors(self._filename):
                workbook = openpyxl.load_workbook(self._file, read_only=True, data_only=data_only, keep_links=False)
            self._workbooks[data_only] = self._exit_stack.enter_context(closing(workbook))
        return self._workbooks[data_only]


def _batch_rows(rows: Iterator[Row]) -> RowBatches:
    first_row_number = 1
    while batch := list(itertools.islice(rows, ROWS_PER_BATCH)):
        yield range(first_row_number, first_row_number + len(batch)), batch
        first_row_number += len(batch)


def _convert_rows(value_rows: Iterator[_ExcelRow], formula_rows: Iterator[_ExcelRow], width: int) -> Iterator[Row]:
    """Convert `value_rows` to rows of at least `width` cells. Raises `ValueError` for a formula with no cached result.

    In value mode such a formula is indistinguishable from an empty cell, so `formula_rows` is read on demand.
    """
    numbered_formula_rows = enumerate(formula_rows, start=1)
    for row_number, row in enumerate(value_rows, start=1):
        if any(cell.value is None and cell is not EMPTY_CELL and cell.data_type == "n" for cell in row[:width]):
            formula_row = next(cells for number, cells in numbered_formula_rows if number == row_number)
            for cell, formula_cell in zip(row[:width], formula_row, strict=False):
                if cell.value is None and cell.data_type == "n" and formula_cell.data_type == "f":
                    raise ValueError(
                        f"row {row_number}, column {formula_cell.column_letter} has a formula with no cached result; "
                        "open the workbook in a spreadsheet application and save it"
                    )
        if all(cell is EMPTY_CELL for cell in row):
            yield []  # equivalent to a blank CSV line, not to a row of missing values
        else:
            yield list(map(_convert_cell, row)) + [""] * (width - len(row))


def _convert_cell(excel_cell: Any) -> Cell:
    value = excel_cell.value
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if type(value) in (int, float) and _is_percent_format(excel_cell.number_format):
        return DecimalPointString(f"{100 * value:.15g}%")
    return convert_to_cell(value)


@lru_cache
def _is_percent_format(number_format: str) -> bool:
    """Return whether `number_format` has a "%" outside quotes, escapes and bracketed sections."""
    return "%" in re.sub(r'"[^"]*"|[\\_*].|\[[^]]*]', "", number_format)


@contextmanager
def _wrap_workbook_errors(filename: str) -> Iterator[None]:
    """Suppress openpyxl's warnings about unsupported styles, and convert its exceptions to `ValueError`.

    openpyxl raises arbitrary exception types for a corrupt file.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        raise ValueError(f"{filename} is corrupt, password-protected, or not an .xlsx workbook: {error}") from None
