"""In-memory tables of raw cells, before any column is parsed as numbers, dates or categories."""

import datetime
import decimal
import itertools
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from minigrad.arrays import Array
from minigrad.tabular.io.limits import MAX_COLUMNS, check_column_count
from minigrad.tabular.io.options import ParseOptions, normalize_text
from minigrad.tabular.io.warning_log import WarningLog

type Cell = str | int | float  # stripped text, or a value that has a numeric type in the source
type Row = list[Cell]
type ParseErrors = Mapping[Cell, str]  # the error message for each distinct invalid cell

MAX_COLUMNS_IN_MESSAGE = 40


def convert_to_cell(value: object) -> Cell:
    """Convert a Python, NumPy or pandas scalar to a `Cell`. A null value becomes ""."""
    if isinstance(value, str):
        return str(value).strip()
    if isinstance(value, float | np.floating | decimal.Decimal):
        return "" if math.isnan(value) else float(value)
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return str(pd.Timedelta(value))
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    return "" if value is None or value is pd.NA or value is pd.NaT else str(value)


def format_cell(cell: Cell) -> str:
    """Return `cell` as it would appear in a CSV file.

    An integral float is formatted as an integer, because pandas converts an integer column with nulls to floats.
    """
    if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e21:
        return str(int(cell))
    return str(cell)


@lru_cache(maxsize=4 * MAX_COLUMNS)
def normalize_column_name(name: str) -> str:
    """Return the lookup key for `name`. "_" and "." match a space, because many programs substitute them for it."""
    return normalize_text(name.replace("_", " ").replace(".", " ")) or name.strip()


@dataclass(eq=False)
class RawColumn:
    """One column of unparsed cells."""

    name: str
    source: list[Cell] | pd.Series[Any]
    row_labels: Sequence[Any]  # for messages: 1-based row numbers, or the DataFrame's index

    @property
    def kind(self) -> str:
        """The NumPy `dtype.kind` of `source`, or "O" for a list."""
        return "O" if isinstance(self.source, list) else self.source.dtype.kind

    @cached_property
    def values(self) -> list[Cell]:
        """The cell of each row."""
        if isinstance(self.source, list):
            return self.source
        return list(map(convert_to_cell, self.source.tolist()))

    @cached_property
    def unique_values(self) -> list[Cell]:
        """The distinct cells, in order of first occurrence."""
        return list(dict.fromkeys(self.values))

    def parse_values(self, parse_cell: Callable[[Cell], Any], fill_value: Any = math.nan) -> tuple[Array, ParseErrors]:
        """Apply `parse_cell` once per distinct cell, and return the result for each row and the parse errors.

        A cell for which `parse_cell` raises `ValueError` or `OverflowError` gets `fill_value`, whose type also sets
        the dtype of the array.
        """
        parsed_values = dict.fromkeys(self.values, fill_value)
        errors = {}
        for cell in parsed_values:
            try:
                parsed_values[cell] = parse_cell(cell)
            except (ValueError, OverflowError) as error:
                errors[cell] = sys.intern(str(error))
        return np.fromiter(map(parsed_values.__getitem__, self.values), type(fill_value), len(self.values)), errors

    def find_rows(self, cells: Iterable[Cell]) -> list[Any]:
        """Return the labels of the rows whose value is in `cells`."""
        return list(itertools.compress(self.row_labels, map(set(cells).__contains__, self.values)))

    def make_parse_error(self, errors: ParseErrors, hint: str = "") -> ValueError:
        """Return an exception that reports the first row with one of `errors`, and counts the other rows."""
        cell, message = next(iter(errors.items()))
        row_labels = self.find_rows(errors)
        location = f"row {row_labels[0]}, column {self.name!r}"
        if len(row_labels) > 1:
            location += f" (and {len(row_labels) - 1:,} more)"
        return ValueError(f"{location}: {format_cell(cell)[:60]!r} {message} {hint}".strip())


@dataclass
class FormatHints:
    """What the columns parsed so far imply about the number and date formats of a table."""

    # The decimal separators and date orders that individual columns imply. None until first needed.
    decimal_separators: set[str] | None = None
    date_orders: set[str] | None = None
    # Whether some cell was valid only with the decimal separator that training did not use.
    has_conflicting_decimal: bool = False
    # The error for the first cell that is valid with either separator. Raised if has_conflicting_decimal is set.
    ambiguity_error: ValueError | None = None


@dataclass(eq=False)
class Table:
    """A table, or one chunk of its rows. The chunks of a table refer to the same objects in the last three fields."""

    columns: list[RawColumn]
    row_labels: Sequence[Any]  # for messages: 1-based row numbers, or the DataFrame's index
    parse_options: ParseOptions
    delimiter: str | None = None  # None unless the source is a text file
    csv_lines: list[str] | None = None  # the rows as CSV text, if the chunk was read by the fast path
    warning_log: WarningLog = field(default_factory=WarningLog)
    format_hints: FormatHints = field(default_factory=FormatHints)
    # Names of the columns that the fast path may parse as floats, because any CSV parser gives the same values.
    float_column_names: set[str] = field(default_factory=set)

    def replace_data(self, source: pd.DataFrame | Mapping[Any, Any]) -> Table:
        """Return a copy with the columns of `source`, which is a DataFrame or a mapping for a single row."""
        check_column_count(len(source.keys()))
        row_labels: Any = source.index if isinstance(source, pd.DataFrame) else [0]
        columns = []
        for name, data in source.items():
            cells = data if isinstance(data, pd.Series) else [convert_to_cell(data)]
            columns.append(RawColumn(str(name).strip(), cells, row_labels))
        return replace(self, columns=columns, row_labels=row_labels)

    def filter_rows(self, mask: Array) -> Table:
        """Return a table of the rows where the boolean array `mask` is true."""
        if mask.all():
            return self

        def apply_mask(values: Any) -> Any:
            return values[mask] if isinstance(values, pd.Series) else list(itertools.compress(values, mask))

        row_labels = apply_mask(self.row_labels)
        columns = [RawColumn(column.name, apply_mask(column.source), row_labels) for column in self.columns]
        return replace(self, columns=columns, row_labels=row_labels)

    def count_values(self, column: RawColumn) -> Counter[Cell]:
        """Return the number of occurrences of each non-missing cell in `column`."""
        is_missing = self.parse_options.is_missing
        return Counter({cell: count for cell, count in Counter(column.values).items() if not is_missing(cell)})

    def sample_values(self, column: RawColumn, size: int = 2000, pattern: str = "") -> list[Cell]:
        """Return the first `size` distinct non-missing cells. With a regex `pattern`, only strings that contain it."""
        if isinstance(column.source, list) or column.kind in "Om":
            unique_values = column.unique_values
        elif pattern:
            unique_values = []
        else:
            # Numeric and datetime dtypes have a uniform format, so a prefix of the column is sufficient.
            unique_values = list(dict.fromkeys(map(convert_to_cell, column.source.dropna().iloc[: 50 * size])))
        search = re.compile(pattern).search
        candidates = (cell for cell in unique_values if not pattern or (isinstance(cell, str) and search(cell)))
        return list(itertools.islice(itertools.filterfalse(self.parse_options.is_missing, candidates), size))

    def find_column(self, name: object) -> RawColumn | None:
        """Return the column named `name`, or None. An exact match takes precedence over a normalized match.

        Raises `ValueError` if several columns match equally well.
        """
        matches = self._columns_by_key.get(normalize_column_name(str(name)), [])
        if len(matches) > 1:
            matches = self._find_exact_matches(name, matches) or matches
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} columns are named {name!r}; column names must be unique")
        return matches[0] if matches else None

    def require_columns(self, names: Iterable[object]) -> list[RawColumn]:
        """Return the column for each distinct name in `names`, or raise `ValueError` if any is missing."""
        columns_by_name = {name: self.find_column(name) for name in names}
        missing_names = [repr(name) for name, column in columns_by_name.items() if column is None]
        if missing_names:
            missing_text = ", ".join(missing_names[:MAX_COLUMNS_IN_MESSAGE])
            available_text = ", ".join(repr(column.name) for column in self.columns[:MAX_COLUMNS_IN_MESSAGE])
            raise ValueError(f"the table has no column {missing_text}. Its columns are {available_text}")
        return [column for column in columns_by_name.values() if column is not None]

    def select_columns(self, names: Iterable[object]) -> list[RawColumn]:
        """Return the columns for `names`, as `require_columns` does, but accept and include duplicate columns."""
        columns = []
        for name in names:
            columns += self._find_exact_matches(name, self.columns) or self.require_columns([name])
        return columns

    @staticmethod
    def _find_exact_matches(name: object, columns: list[RawColumn]) -> list[RawColumn]:
        return [column for column in columns if column.name == str(name).strip()]

    @cached_property
    def _columns_by_key(self) -> dict[str, list[RawColumn]]:
        columns_by_key: dict[str, list[RawColumn]] = {}
        for column in self.columns:
            columns_by_key.setdefault(normalize_column_name(column.name), []).append(column)
        return columns_by_key
