"""Locates the header and the data rows in a file or worksheet.

Every row after the header is returned as data, reported in a warning, or rejected with an error.
"""

import itertools
import statistics
from array import array
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from minigrad.tabular.io.csv_fast_path import SimpleLines
from minigrad.tabular.io.row_types import (
    COMMENT_PATTERN,
    MAX_PRECEDING_ROWS,
    TOTAL_LABEL_PATTERN,
    get_nonempty_cells,
    is_footnote_row,
    is_total_row,
    is_units_row,
)
from minigrad.tabular.io.table import Cell, Row, convert_to_cell, format_cell, normalize_column_name
from minigrad.tabular.io.warning_log import WarningLog

# Batches of (1-based row numbers, rows). The first batch from a reader contains the header.
type RowBatches = Iterator[tuple[Sequence[int], list[Row]]]

# The header must be among this many leading rows.
HEADER_SEARCH_ROWS = 100
# Larger batches keep more lists alive at a time, which increases garbage collection time.
ROWS_PER_BATCH = 250


class Header(NamedTuple):
    """The location of a header row, and how well it matches."""

    match_count: int  # number of expected column names in the row
    width: int  # number of cells up to and including the last non-empty one
    row_index: int


def find_header(rows: Sequence[Row], expected_names: Collection[str]) -> Header:
    """Return the first row that contains the most `expected_names`.

    A title row may also contain a name, so a full-width row takes precedence over a narrower one with as many matches.
    """
    expected_keys = set(map(normalize_column_name, expected_names))
    widths = [max(get_nonempty_cells(row), default=-1) + 1 for row in rows]
    if not any(widths):
        return Header(0, 0, 0)
    match_counts = [
        len(expected_keys.intersection(normalize_column_name(str(cell)[:1000]) for cell in row if cell != ""))
        for row in rows
    ]
    best_index = match_counts.index(max(match_counts))
    median_width = statistics.median_high(filter(None, widths[best_index:]))
    full_width_index = next(index for index in range(best_index, len(rows)) if widths[index] >= median_width)
    if not expected_keys:
        return _infer_header(rows, widths, full_width_index, median_width)
    if match_counts[full_width_index] == match_counts[best_index]:
        best_index = full_width_index
    return Header(match_counts[best_index], widths[best_index], best_index)


def _infer_header(rows: Sequence[Row], widths: list[int], full_width_index: int, median_width: int) -> Header:
    """Choose the header without expected names. Each cell that starts with a letter counts as a match."""

    def count_names(row_index: int) -> int:
        if median_width <= 1:
            return 0
        return sum(str(cell).strip()[:1].isalpha() for cell in rows[row_index])

    candidate_indices = [full_width_index]
    # The previous row may be a header whose last name is empty.
    if full_width_index and widths[full_width_index - 1] == median_width - 1 > 1:
        candidate_indices.append(full_width_index - 1)
    best_index = max(candidate_indices, key=count_names)
    return Header(1 + count_names(best_index), widths[best_index], best_index)


def extract_data_rows(batches: RowBatches, header: Header, warning_log: WarningLog) -> tuple[list[str], RowBatches]:
    """Return the column names, and batches of only the data rows, each with one cell per name."""
    row_numbers, first_rows = next(batches)
    warning_log.add("Skipped {rows}, above the header.", row_numbers[: header.row_index])
    left_margin = min(min(get_nonempty_cells(row), default=header.width) for row in first_rows[header.row_index :])

    data_start = header.row_index + 1
    following_rows = first_rows[data_start + 1 : data_start + HEADER_SEARCH_ROWS]
    if data_start < len(first_rows) and is_units_row(first_rows[data_start], following_rows):
        warning_log.add("Skipped {rows}, which contains units.", [row_numbers[data_start]])
        data_start += 1

    header_row = first_rows[header.row_index]
    header_cells = list(map(convert_to_cell, header_row[left_margin : header.width]))
    remaining_batches = itertools.chain([(row_numbers[data_start:], first_rows[data_start:])], batches)
    row_filter = _DataRowFilter(header_cells, header_row[0], left_margin, warning_log)
    return list(map(format_cell, header_cells)), row_filter.filter_batches(remaining_batches)


class _DataRowFilter:
    """Removes blank lines, repeated headers, comments and the footer from the rows after the header.

    Possible footer rows (blank rows, footnotes and totals) are buffered. They are a footer only if no data row follows.
    """

    def __init__(self, header_cells: Row, first_header_cell: Cell, left_margin: int, warning_log: WarningLog) -> None:
        self._header_cells = header_cells
        self._first_header_cell = first_header_cell  # unstripped, and possibly in the margin
        self._left_margin = left_margin
        self._warning_log = warning_log
        self._width = len(header_cells)
        self._blank_row: Row = [""] * self._width
        self._preceding_rows = deque[Row](maxlen=MAX_PRECEDING_ROWS)
        self._buffered_row_numbers = array("q")
        self._buffered_rows: dict[int, Row] = {}  # omits blank rows, to save memory

    def filter_batches(self, batches: RowBatches) -> RowBatches:
        """Yield the data rows of `batches`, and log a warning for every other row."""
        for row_numbers, rows in batches:
            if isinstance(rows, SimpleLines):
                yield from self._flush_buffer()
                yield row_numbers, rows
            elif self._has_only_data_rows(rows):
                yield from self._flush_buffer()
                self._preceding_rows += rows
                yield row_numbers, rows
            else:
                yield from self._filter_rows(row_numbers, rows)
        if self._preceding_rows:
            template = "Skipped {rows}, below the table: blank, a footnote or a total."
            self._warning_log.add(template, self._buffered_row_numbers)
        else:
            yield from self._flush_buffer()

    def _has_only_data_rows(self, rows: list[Row]) -> bool:
        """Fast check that all `rows` have full width, none repeats the header, and the last cannot be a footer row."""
        if self._left_margin or set(map(len, rows)) != {self._width}:
            return False
        if self._first_header_cell in map(itemgetter(0), rows):
            return False
        last_row_cells = list(get_nonempty_cells(rows[-1]).values())
        return len(last_row_cells) >= min(2, self._width) and not TOTAL_LABEL_PATTERN.fullmatch(last_row_cells[0])

    def _filter_rows(self, row_numbers: Sequence[int], raw_rows: list[Row]) -> RowBatches:
        """Classify the rows of one batch individually."""
        data_rows: dict[int, Row] = {}
        for row_number, raw_row in zip(row_numbers, raw_rows, strict=True):
            row = _normalize_row(row_number, raw_row, self._left_margin, self._width)
            is_short = len(raw_row) < self._left_margin + self._width
            is_blank_line = row == self._blank_row and len(raw_row) < 2
            if self._width > 1 and (is_blank_line or row == self._header_cells):
                self._warning_log.add("Skipped {rows}: blank, or a repeated header.", [row_number])
            elif is_short and COMMENT_PATTERN.match(str(row[0])):
                self._warning_log.add("Skipped {rows}: a comment.", [row_number])
            elif self._is_footer_candidate(row, is_short):
                self._buffered_row_numbers.append(row_number)
                if row != self._blank_row:
                    self._buffered_rows[row_number] = row
            else:
                if self._buffered_row_numbers:
                    yield list(data_rows), list(data_rows.values())
                    yield from self._flush_buffer()
                    data_rows = {}
                data_rows[row_number] = row
                self._preceding_rows.append(row)
        yield list(data_rows), list(data_rows.values())

    def _is_footer_candidate(self, row: Row, is_short: bool) -> bool:
        if row == self._blank_row:
            return self._width > 1 or is_short  # in a single-column table, a quoted empty string is a missing value
        follows_footer = bool(self._buffered_rows)
        if is_footnote_row(row, is_short, follows_footer, self._preceding_rows):
            return True
        return is_total_row(row, self._preceding_rows)

    def _flush_buffer(self) -> RowBatches:
        """Yield the buffered rows as data, and clear the buffer."""
        for start in range(0, len(self._buffered_row_numbers), ROWS_PER_BATCH):
            row_numbers = self._buffered_row_numbers[start : start + ROWS_PER_BATCH]
            yield row_numbers, [self._buffered_rows.pop(row_number, self._blank_row) for row_number in row_numbers]
        del self._buffered_row_numbers[:]


def _normalize_row(row_number: int, row: Row, left_margin: int, width: int) -> Row:
    """Strip the cells, and pad or slice `row` to the header's columns. Raises `ValueError` for a cell outside them."""
    end = left_margin + width
    cells = [cell.strip() if type(cell) is str else cell for cell in row] + [""] * (end - len(row))
    if set(cells[:left_margin] + cells[end:]) - {""}:
        column_index = next(index for index in get_nonempty_cells(cells) if not left_margin <= index < end)
        raise ValueError(
            f"row {row_number}, column {column_index + 1}: {str(cells[column_index])[:60]!r} is beyond the header's "
            "columns; check for an extra or unquoted delimiter"
        )
    return cells[left_margin:end]
