"""The schema of a table's feature columns, and the parsing of a table according to that schema."""

import itertools
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.io.dates import DATE_FEATURE_NAMES, parse_date_column
from minigrad.tabular.io.numbers import parse_number_column
from minigrad.tabular.io.options import ColumnFormat, normalize_text
from minigrad.tabular.io.table import Cell, RawColumn, Table, format_cell

# Values within this relative tolerance, such as 0.3 and 0.1 + 0.2, are treated as equal.
RELATIVE_TOLERANCE = 1e-14
MISSING_VALUE_WARNING = "In {column}, which had no missing value in training, there is no value in {rows}."
_UNKNOWN_CATEGORY_WARNING = "In {column}, {count} of the cells are new or rare, such as {example}: {rows}."

# For each column kind, the name suffixes of the numeric features that it produces.
_FEATURE_SUFFIXES = {"number": [""], "date": [f" ({component})" for component in DATE_FEATURE_NAMES], "category": []}
# Spreadsheets and pandas rewrite the code 07 as 7 or 7.0. Group 1 is the canonical integer.
_INTEGER_CODE_PATTERN = re.compile(r"^0*(\d+)(?:[.,]0{1,2})?$")


@dataclass
class Column:
    """The schema of one feature column, as inferred from the training table.

    Attributes:
        name: The column's name in the header.
        kind: `"number"`, `"date"` or `"category"`.
        has_missing: Whether the column had missing values in training.
        column_format: How the column's numbers or dates are formatted.
        categories: The normalized categories, most frequent first. `""` represents a missing value.
    """

    name: str
    kind: str
    has_missing: bool
    column_format: ColumnFormat = ColumnFormat()  # noqa: RUF009
    categories: list[str] = field(default_factory=list)

    @cached_property
    def category_codes(self) -> dict[str, int]:
        """The index of each category in `categories`."""
        return {category: code for code, category in enumerate(self.categories)}

    def parse_cells(self, cells: RawColumn, table: Table) -> tuple[Array, Column]:
        """Return each row's number, date components or category code, and the schema for the next chunk.

        The returned schema differs from `self` only if parsing resolved a format that an older model file lacks.
        """
        if self.kind == "category":
            return self._parse_categories(cells, table), self
        parse = parse_date_column if self.kind == "date" else parse_number_column
        values, parse_errors, column_format = parse(cells, self.column_format, table)
        if parse_errors:
            raise cells.make_parse_error(parse_errors)
        if not self.has_missing:
            is_missing = np.isnan(values if values.ndim == 1 else values[:, 0])
            if is_missing.any():
                table.warning_log.add(
                    MISSING_VALUE_WARNING, list(itertools.compress(cells.row_labels, is_missing)), cells.name
                )
        if column_format is self.column_format:
            return values, self
        return values, replace(self, column_format=column_format)

    def _parse_categories(self, cells: RawColumn, table: Table) -> Array:
        missing_cells = []
        unknown_cells = []

        def get_code(cell: Cell) -> int:
            category = normalize_category(cell, table, self.category_codes)
            if not category:
                missing_cells.append(cell)
            elif category not in self.category_codes:
                unknown_cells.append(cell)
            return self.category_codes.get(category, -1)

        codes, _ = cells.parse_values(get_code, -1)
        if unknown_cells:
            example = format_cell(unknown_cells[0])
            table.warning_log.add(_UNKNOWN_CATEGORY_WARNING, cells.find_rows(unknown_cells), cells.name, example)
        if missing_cells and not self.has_missing:
            table.warning_log.add(MISSING_VALUE_WARNING, cells.find_rows(missing_cells), cells.name)
        return codes


class Features(NamedTuple):
    """The parsed features of a table's rows.

    Attributes:
        numeric: Shape (rows, numeric features): one feature per number column and per date component. NaN is missing.
        categorical: Shape (rows, categorical columns): the category codes, with -1 for a rare or unknown category.
    """

    numeric: Array
    categorical: Array

    @staticmethod
    def from_columns(columns: Sequence[Column], column_values: Sequence[Array]) -> Features:
        """Stack the parsed values of each column."""
        numeric_values: list[Array] = []
        category_codes: list[Array] = []
        for column, values in zip(columns, column_values, strict=True):
            if column.kind == "category":
                category_codes.append(values)
            else:
                numeric_values.append(values)
        empty_shape = (len(column_values[0]), 0)
        return Features(
            np.column_stack(numeric_values) if numeric_values else np.empty(empty_shape),
            np.column_stack(category_codes) if category_codes else np.empty(empty_shape),
        )

    def take(self, row_indices: Array | slice) -> Features:
        """Return the features of the selected rows."""
        return Features(self.numeric[row_indices], self.categorical[row_indices])

    def split_by_column(self, columns: Sequence[Column]) -> Iterator[Array]:
        """Yield, for each of `columns`, a 2-D view of the features that it produced."""
        numeric_start = 0
        categorical_start = 0
        for column in columns:
            if column.kind == "category":
                yield self.categorical[:, categorical_start : categorical_start + 1]
                categorical_start += 1
            else:
                width = len(_FEATURE_SUFFIXES[column.kind])
                yield self.numeric[:, numeric_start : numeric_start + width]
                numeric_start += width

    def to_kernel_layout(self) -> Features:
        """Return C-contiguous float64 and int64 copies, since any other layout would compile another kernel."""
        return Features(np.array(self.numeric, np.float64, order="C"), np.array(self.categorical, np.int64, order="C"))


def parse_features(table: Table, columns: Sequence[Column]) -> tuple[Features, list[Column]]:
    """Return the features of `table`, and the schema with which to parse its next chunk."""
    column_cells = table.require_columns([column.name for column in columns])
    column_values = []
    resolved_columns = []
    for column, cells in zip(columns, column_cells, strict=True):
        values, resolved_column = column.parse_cells(cells, table)
        column_values.append(values)
        resolved_columns.append(resolved_column)
    return Features.from_columns(columns, column_values), resolved_columns


def normalize_category(cell: Cell, table: Table, literal_categories: Container[str]) -> str:
    """Return the normalized category of `cell`, which is `""` for a missing value.

    A member of `literal_categories` is not normalized further, even if it looks like a missing-value marker.
    """
    text = format_cell(cell)
    category = text if text in literal_categories else _INTEGER_CODE_PATTERN.sub(r"\1", normalize_text(text))
    if category not in literal_categories:
        category = category.removesuffix(".")
    # "none" is more often a real category than a missing-value marker.
    if category in literal_categories or category == "none":
        is_missing = table.parse_options.is_explicitly_missing(cell)
    else:
        is_missing = table.parse_options.is_missing(cell)
    return "" if is_missing else category


def get_numeric_feature_names(columns: Sequence[Column]) -> list[str]:
    """Return a name for each column of `Features.numeric`."""
    return [column.name + suffix for column in columns for suffix in _FEATURE_SUFFIXES[column.kind]]


def get_range_warning_names(columns: Sequence[Column]) -> list[str | None]:
    """Return the name that range warnings use for each column of `Features.numeric`.

    The name is None, which suppresses the warning, for each component of a date other than the date itself.
    """
    return [
        column.name if component_index == 0 else None
        for column in columns
        for component_index in range(len(_FEATURE_SUFFIXES[column.kind]))
    ]


def get_date_indices(columns: Sequence[Column]) -> list[int]:
    """Return the index of each date in `Features.numeric`. The date's day of the year is at the next index."""
    start_indices = itertools.accumulate((len(_FEATURE_SUFFIXES[column.kind]) for column in columns), initial=0)
    return [index for index, column in zip(start_indices, columns, strict=False) if column.kind == "date"]


def get_category_counts(columns: Sequence[Column]) -> list[int]:
    """Return the number of categories of each categorical column."""
    return [len(column.categories) for column in columns if column.kind == "category"]
