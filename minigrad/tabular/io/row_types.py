"""Heuristics that detect non-data rows: units, comments, footnotes and totals. An ambiguous row is treated as data."""

import math
import re
from collections.abc import Iterable, Sequence

from minigrad.tabular.io.numbers import is_number, parse_number
from minigrad.tabular.io.options import MISSING_TOKENS
from minigrad.tabular.io.table import Cell, Row

# Number of preceding data rows that a candidate total row is checked against.
MAX_PRECEDING_ROWS = 1000
COMMENT_PATTERN = re.compile(r"#(?!N/A|\d)")
TOTAL_LABEL_PATTERN = re.compile(r"(?i)\s*(grand )?(totals?|sum):?\s*")

_FOOTNOTE_PREFIX_PATTERN = re.compile(r"(?i:sources?|notes?)\b.*:|[#*©]+ |\W+$")
# Text that does not start with a digit, and contains a colon or starts with three words.
_SENTENCE_PATTERN = re.compile(r"(?!\d)(.*:|\S+ \S+ \S)")


def get_nonempty_cells(row: Iterable[Cell]) -> dict[int, str]:
    """Return the stripped text of each non-empty cell of `row`, keyed by column index."""
    return {index: text for index, text in enumerate(map(str.strip, map(str, row))) if text}


def is_units_row(row: Row, following_rows: Sequence[Row]) -> bool:
    """Return whether `row` has no numbers, and has text above two numeric columns or above numeric columns only."""
    cells = get_nonempty_cells(row)
    if any(text[0].isdigit() or is_number(text) for text in cells.values()):
        return False
    following_cells = list(map(get_nonempty_cells, following_rows))
    numeric_column_labels = []
    for index, text in cells.items():
        column_texts = (row_cells.get(index, "") for row_cells in following_cells)
        column_values = [value for value in column_texts if value.lower() not in MISSING_TOKENS]
        if 2 * sum(map(is_number, column_values)) > len(column_values):
            numeric_column_labels.append(text)
    unit_count = sum(label.lower() not in MISSING_TOKENS for label in numeric_column_labels)
    if unit_count > 1:
        return True
    # "-" is the conventional unit of a dimensionless column.
    has_only_dashes = set(numeric_column_labels) == {"-"} and len(cells) < len(row)
    return len(numeric_column_labels) == len(cells) and (unit_count > 0 or has_only_dashes)


def is_footnote_row(row: Row, is_short: bool, follows_footer: bool, preceding_rows: Sequence[Row]) -> bool:
    """Return whether `row` is text with a footnote prefix, after a footer row, or invalid as the start of a data row.

    `is_short` is whether the row had fewer cells than the header before it was padded.
    """
    first_text = str(row[0])
    other_cells = get_nonempty_cells(row[1:])
    max_other_cells = 1 if is_short else 0
    if len(row) < 2 or first_text.lower() in MISSING_TOKENS or len(other_cells) > max_other_cells:
        return False
    if _FOOTNOTE_PREFIX_PATTERN.match(first_text):
        return True
    if is_number(first_text) or any(map(is_number, other_cells.values())):
        return False
    if follows_footer:
        return True
    is_first_column_numeric = bool(preceding_rows) and is_number(preceding_rows[-1][0])
    return (is_short or is_first_column_numeric) and bool(_SENTENCE_PATTERN.match(first_text))


def is_total_row(row: Row, preceding_rows: Sequence[Row]) -> bool:
    """Return whether the non-blank `row` holds column totals.

    A label such as "Total" is not sufficient: the row must also contain the sum of a column, or have an empty cell in
    a column that is non-empty in all `preceding_rows`.
    """
    label_index, label = next((index, cell) for index, cell in enumerate(row) if cell != "")
    if not TOTAL_LABEL_PATTERN.fullmatch(str(label)) or len(preceding_rows) < 2:
        return False
    if any(preceding_row[label_index] == label for preceding_row in preceding_rows):
        return False
    columns = zip(*preceding_rows, strict=True)
    cells_and_columns = list(zip(row, columns, strict=True))
    if any(cell == "" and "" not in column for cell, column in cells_and_columns):
        return True
    return any(_is_column_sum(cell, column, decimal) for cell, column in cells_and_columns for decimal in ".,")


def _is_column_sum(cell: Cell, column: Sequence[Cell], decimal: str) -> bool:
    total = _parse_number_or_zero(cell, decimal)
    terms = [_parse_number_or_zero(column_cell, decimal) for column_cell in column]
    # If `column` is truncated to MAX_PRECEDING_ROWS, the total also includes earlier rows.
    if len(column) == MAX_PRECEDING_ROWS and abs(total) > sum(map(abs, terms)) > 0:
        return True
    return total != 0 and math.isclose(total, sum(terms), rel_tol=1e-3)


def _parse_number_or_zero(cell: Cell, decimal: str) -> float:
    value, _ = parse_number(cell, decimal)
    return 0 if math.isnan(value) else value
