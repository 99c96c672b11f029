"""Number parsing: 1,234.5 or 1.234,5, with currency symbols, percent signs or parentheses, and times as seconds."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.io.options import MISSING_TOKENS, ColumnFormat
from minigrad.tabular.io.table import Cell, ParseErrors, RawColumn, Table
from minigrad.tabular.io.times import parse_seconds

# Values of ParseErrors. RawColumn.make_parse_error prefixes them with the row, the column and the cell.
NOT_A_NUMBER = "is not a number. Correct it, or pass it to --missing if it denotes a missing value."
_AMBIGUOUS_SEPARATOR = "is ambiguous between a decimal and a thousands separator: pass --decimal . or --decimal ,"

_UNIT_DESCRIPTIONS = {"": "unitless numbers", "%": "percentages", "time": "times"}
_BOOLEAN_VALUES = {"true": 1, "false": 0}

_OPPOSITE_SEPARATOR = {".": ",", ",": "."}
_EXTRA_THOUSANDS_SEPARATORS = " '’\u00a0\u202f\u2009"
# Keyed by decimal separator. The integer part has Indian grouping (12,34,567), groups of three, or no grouping.
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?\d)"
        rf"(?:[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"
        rf"|[1-9]\d{{0,2}}(?:[{thousands}{_EXTRA_THOUSANDS_SEPARATORS}]\d{{3}})+"
        r"|\d*)"
        rf"(?:[{decimal}]\d*)?(?:[eE][-+]?\d+)?",
        re.ASCII,
    )
    for decimal, thousands in _OPPOSITE_SEPARATOR.items()
}
# Keyed by decimal separator. Each table converts a match of _NUMBER_PATTERNS to the syntax of float().
_FLOAT_TRANSLATIONS = {
    decimal: str.maketrans(decimal, ".", thousands + _EXTRA_THOUSANDS_SEPARATORS)
    for decimal, thousands in _OPPOSITE_SEPARATOR.items()
}
# Groups: opening parenthesis, sign, number, percent sign, trailing minus sign.
_AFFIXED_NUMBER_PATTERN = re.compile(r"(\()?([-+]?)[$€£¥₹]?\s?([-+]?[\d.,].*?)\s?(?:[$€£¥₹]|(%))?(-)?(?(1)\))")
# A line such as 1.234 or 1,234, which is valid with either decimal separator.
_AMBIGUOUS_LINE_PATTERN = re.compile(r"\n([-+]?[1-9]\d{0,2}[.,]\d{3})\n")
_MISSING_TOKEN_TO_NAN: dict[Any, str] = {
    variant: "nan" for token in MISSING_TOKENS for variant in (token, token.upper(), "NaN", "None")
}


class DecimalPointString(str):
    """A number that a reader formatted as text. Its decimal separator is "." regardless of the table's format."""


def parse_number(cell: Cell, decimal: str) -> tuple[float, str]:
    """Return the value of `cell` (NaN if invalid) with the separator `decimal`, and its unit: "%", "time" or ""."""
    if not isinstance(cell, str):
        return float(cell), ""
    if type(cell) is DecimalPointString:
        decimal = "."
    if _NUMBER_PATTERNS[decimal].fullmatch(cell):
        return float(cell.translate(_FLOAT_TRANSLATIONS[decimal])), ""
    if len(cell) < 100:
        match = _AFFIXED_NUMBER_PATTERN.fullmatch(unicodedata.normalize("NFKC", cell).replace("−", "-"))
        if match:
            parenthesis, sign, digits, percent_sign, trailing_minus = match.groups("")
            if _NUMBER_PATTERNS[decimal].fullmatch(sign + digits):
                value, _ = parse_number(sign + digits, decimal)
                return -value if parenthesis or trailing_minus else value, percent_sign
    if ":" in cell:
        return parse_seconds(cell), "time"
    return _BOOLEAN_VALUES.get(cell.lower(), math.nan), ""


def is_number(cell: Cell) -> bool:
    """Return whether `cell` is a finite number with either decimal separator."""
    return any(math.isfinite(parse_number(cell, decimal)[0]) for decimal in ".,")


def parse_number_column(
    column: RawColumn, column_format: ColumnFormat, table: Table
) -> tuple[Array, ParseErrors, ColumnFormat]:
    """Parse `column` as numbers, first inferring the unset fields of `column_format`.

    Returns the value of each row (NaN if missing or invalid), the parse errors, and the completed format.
    """
    is_training = column_format.unit is None
    if is_training or column_format.decimal is None:
        column_format = _infer_number_format(column, column_format, table)
    parser = _NumberParser(column, column_format, table, is_training)
    decimal = parser.decimal

    errors: ParseErrors = {}
    try:
        values, ambiguous_cell = _parse_simple_numbers(column, decimal, column_format)
        if ambiguous_cell:
            parser.parse_cell(ambiguous_cell)  # all ambiguous cells have the same form, so one check covers them
    except ValueError, TypeError:
        values, errors = column.parse_values(parser.parse_cell)

    hints = table.format_hints
    if hints.has_conflicting_decimal:
        # The file's format differs from the training format, so the saved separator cannot resolve ambiguous cells.
        if hints.ambiguity_error is not None:
            raise hints.ambiguity_error
        table.float_column_names.clear()
    elif decimal == "." and not column_format.unit and table.delimiter != ";":
        table.float_column_names.add(column.name)

    for token in table.parse_options.missing:
        missing_value, _ = parse_number(token, decimal)
        if not math.isfinite(missing_value):
            missing_value, _ = parse_number(token, _OPPOSITE_SEPARATOR[decimal])
        values[values == missing_value] = math.nan
    return values, errors, column_format


@dataclass
class _NumberParser:
    """Parses single cells of one column, and validates their separators and units against its format."""

    column: RawColumn
    column_format: ColumnFormat
    table: Table
    is_training: bool

    def __post_init__(self) -> None:
        self.options = self.table.parse_options
        self.known_decimal = self.options.decimal or self.column_format.decimal
        self.decimal = self.known_decimal or "."
        self.percent = self.options.percent or self.column_format.percent

    def parse_cell(self, cell: Cell) -> float:
        """Return the value of `cell`, or NaN if it is missing. Raises `ValueError` if it is invalid or ambiguous."""
        if self.options.is_missing(cell):
            return math.nan
        value, unit = parse_number(cell, self.decimal)
        if type(cell) is str and unit != "time" and ("." in cell or "," in cell):
            alternative_value, alternative_unit = parse_number(cell, _OPPOSITE_SEPARATOR[self.decimal])
            if math.isfinite(alternative_value):
                if math.isnan(value):
                    self._handle_conflicting_decimal()
                    value, unit = alternative_value, alternative_unit
                else:
                    self._handle_ambiguous_cell(cell)
        if not math.isfinite(value):
            raise ValueError(NOT_A_NUMBER)
        column_unit = self.column_format.unit
        if value and unit != column_unit:
            self._check_unit_conversion(unit)
        effective_unit = column_unit if self.percent == "points" else unit
        return value / 100 if effective_unit == "%" else value

    def _handle_conflicting_decimal(self) -> None:
        """Accept a cell that requires the opposite separator only at prediction time, and without --decimal."""
        if self.is_training or self.options.decimal:
            raise ValueError(
                f"is not a number with the decimal separator {self.decimal!r}. Correct it, or pass --decimal."
            )
        self.table.format_hints.has_conflicting_decimal = True

    def _handle_ambiguous_cell(self, cell: str) -> None:
        """Raise `ValueError` if the format does not resolve a cell such as 1.234. Otherwise store a deferred error."""
        if not self.known_decimal and "," in cell:
            raise ValueError(_AMBIGUOUS_SEPARATOR)
        # A semicolon-delimited file probably uses decimal commas, regardless of the format of the training data.
        if self.table.delimiter == ";" and not self.options.decimal and self.known_decimal != ",":
            has_known_separator = any(separator in cell for separator in self.column_format.known_separators or "")
            if not has_known_separator:
                raise ValueError(_AMBIGUOUS_SEPARATOR)
        hints = self.table.format_hints
        if hints.ambiguity_error is None:
            hints.ambiguity_error = self.column.make_parse_error({cell: _AMBIGUOUS_SEPARATOR})

    def _check_unit_conversion(self, unit: str) -> None:
        """Raise `ValueError` unless the `percent` option defines a conversion from `unit` to the column's unit."""
        column_unit = self.column_format.unit
        if "time" in (unit, column_unit):
            suggestion = "use the same format"
        elif not self.percent:
            suggestion = "pass --percent share if 10% is 0.1, or --percent points if it is 10"
        else:
            return
        raise ValueError(f"has the wrong unit for a column of {_UNIT_DESCRIPTIONS[column_unit or '']}: {suggestion}.")


def _parse_simple_numbers(column: RawColumn, decimal: str, column_format: ColumnFormat) -> tuple[Array, str | None]:
    """Fast path for a column without units or thousands separators.

    Returns the values, and one cell that is also valid with the opposite separator (or None). Raises `ValueError` or
    `TypeError` if the column must be parsed cell by cell.
    """
    if column_format.unit:
        raise ValueError(f"the fast path requires a unitless column, got unit {column_format.unit!r}")
    ambiguous_match = None
    if not isinstance(column.source, list) and column.kind in "biuf":
        values = column.source.to_numpy(float, copy=True, na_value=np.nan)
    else:
        strings: Any = column.values
        column_text = "\n" + "\n".join(strings) + "\n"
        allowed_bytes = f"0123456789{decimal}+-eE\n".encode()
        if "\n\n" in column_text or column_text.encode().translate(None, allowed_bytes):
            strings = list(map(_MISSING_TOKEN_TO_NAN.get, strings, strings, strict=True))
            if "".join(strings).encode().translate(None, allowed_bytes + b"na"):
                raise ValueError("the fast path requires every cell to be a float literal or a missing value")
        if decimal != ".":
            strings = [string.replace(",", ".") for string in strings]
        values = np.fromiter(map(float, strings), float, len(strings))
        if decimal in column_text:
            ambiguous_match = _AMBIGUOUS_LINE_PATTERN.search(column_text)
    if np.isinf(values).any():
        raise ValueError("the fast path requires finite values")
    return values, ambiguous_match[1] if ambiguous_match else None


def _infer_number_format(column: RawColumn, column_format: ColumnFormat, table: Table) -> ColumnFormat:
    """Infer the decimal separator and, if it is unset, the unit.

    Cells such as 1,234 and 1.234 are ambiguous. The column's other cells resolve them, or else the other columns do.
    """
    options = table.parse_options
    separators, column_decimal = _detect_separators(column, table)
    decimal = options.decimal or column_decimal or _infer_table_decimal(table)
    if not decimal and separators == "." and table.delimiter != ";":
        decimal = "."
    if options.decimal:
        separators = ".,"
    elif not decimal:
        separators = ""
    column_format = column_format._replace(decimal=decimal, known_separators=separators)
    if column_format.unit is not None:
        return column_format

    values_and_units = (parse_number(cell, decimal or ".") for cell in table.sample_values(column, pattern="[1-9]"))
    unit_counts = Counter(unit for value, unit in values_and_units if math.isfinite(value))
    most_common_unit = max(unit_counts, key=unit_counts.__getitem__, default="")
    return column_format._replace(unit=most_common_unit, percent=options.percent)


def _infer_table_decimal(table: Table) -> str:
    """Return the decimal separator that the columns of `table` imply, or "" if there is none or they conflict."""
    hints = table.format_hints
    if hints.decimal_separators is None:
        hints.decimal_separators = {_detect_separators(column, table)[1] for column in table.columns} - {""}
    return next(iter(hints.decimal_separators)) if len(hints.decimal_separators) == 1 else ""


def _detect_separators(column: RawColumn, table: Table) -> tuple[str, str]:
    """Return which of "." and "," occur in the numbers of `column`, and the decimal separator that parses the most.

    The decimal separator is "" if both parse the same cells.
    """
    sample = [cell for cell in table.sample_values(column, pattern="^[^:]*[.,]") if type(cell) is str]
    point_cells = {cell for cell in sample if math.isfinite(parse_number(cell, ".")[0])}
    comma_cells = {cell for cell in sample if math.isfinite(parse_number(cell, ",")[0])}
    numeric_cells = point_cells | comma_cells
    if 2 * len(numeric_cells) < len(sample):  # not a numeric column
        return "", ""
    separators = "".join(separator for separator in ".," if any(separator in cell for cell in numeric_cells))
    if point_cells == comma_cells:
        return separators, ""
    return separators, "," if len(comma_cells) > len(point_cells) else "."
