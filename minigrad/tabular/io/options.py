"""Settings that resolve ambiguous cells: the user's parse options, and the inferred format of each column."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minigrad.tabular.io.times import parse_time_zone
from minigrad.validation import check_integer, get_choice

# Lowercase cell values that always denote a missing value.
MISSING_TOKENS = {"", *"na n/a n.a. n.a nan nat null none <na> #n/a \\n ? . : - -- – —".split()}  # noqa: SIM905
DATE_ORDERS = ("dmy", "mdy", "ymd")

_ZERO_FRACTION_PATTERN = re.compile(r"(?<=\d)[.,]00?$")


def normalize_text(text: object) -> str:
    """Return `text` in Unicode form NFKC, case-folded and with collapsed whitespace, for matching names."""
    return " ".join(unicodedata.normalize("NFKC", str(text)).casefold().split())


def ensure_list(values: Iterable[Any] | str) -> list[Any]:
    """Convert an iterable to a list, or wrap a string or scalar in a list."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(values)
    return [values]


def _normalize_missing_token(token: object) -> str:
    """Normalize `token` and remove a zero fraction, so that -999 matches "-999.0"."""
    return _ZERO_FRACTION_PATTERN.sub("", normalize_text(token))


@dataclass
class ParseOptions:
    """Options for parsing a table. The field names are public keyword arguments and command-line flags.

    Attributes:
        encoding: Encoding of a text file, such as "cp1252" or "utf-16".
        sheet: Name of the worksheet to read from a workbook.
        decimal: Decimal separator, "." or ",".
        percent: "share" if the unitless number 0.1 means 10%, or "points" if 10 does.
        date_order: "dmy", "mdy" or "ymd".
        first_year: Start of the 100-year window for two-digit years.
        zone: Time zone of times that specify none, such as "Europe/Paris" or "+03:00".
        missing: Additional missing-value tokens. A number matches by value.
    """

    encoding: str = "utf-8-sig"
    sheet: str | None = None
    decimal: str | None = None
    percent: str | None = None
    date_order: str | None = None
    first_year: int | None = None
    zone: str | None = None
    missing: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.decimal is not None:
            self.decimal = _check_option("decimal", self.decimal, (".", ","))
        if self.percent is not None:
            self.percent = _check_option("percent", self.percent, ("share", "points"))
        if self.date_order is not None:
            self.date_order = _check_option("date_order", self.date_order, DATE_ORDERS)
        if self.first_year is not None:
            self.first_year = check_integer("first_year", self.first_year, 1000)
        if self.zone is not None:
            self.zone = str(parse_time_zone(str(self.zone)))
        self.missing = [_normalize_missing_token(token) for token in ensure_list(self.missing)]

    def is_explicitly_missing(self, cell: object) -> bool:
        """Return whether `cell` is empty or matches a token in `missing`. `MISSING_TOKENS` is not consulted."""
        return cell == "" or (bool(self.missing) and _normalize_missing_token(cell) in self.missing)

    def is_missing(self, cell: object) -> bool:
        """Return whether `cell` matches a token in `MISSING_TOKENS` or in `missing`."""
        return (isinstance(cell, str) and cell.lower() in MISSING_TOKENS) or self.is_explicitly_missing(cell)


def _check_option(name: str, value: str, choices: Sequence[str]) -> str:
    """Return the element of `choices` that `value` matches, or raise `ValueError`."""
    return get_choice(name, value, {choice: choice for choice in choices})


class ColumnFormat(NamedTuple):
    """The format of one number or date column, inferred during training and saved with the model.

    Parsing infers each field that is None. A string field becomes "" if the data does not determine it.

    Attributes:
        decimal: Decimal separator.
        known_separators: Those of "." and "," whose meaning is known from the column's numbers or from the user.
        unit: "%", "time" or "".
        percent: The `percent` option used in training.
        date_order: One of `DATE_ORDERS`.
        first_year: Start of the 100-year window for two-digit years.
        has_two_digit_years: Whether the training data had two-digit years.
        zone: Name of the time zone, or "local" if each value retains its own UTC offset.
    """

    decimal: str | None = None
    known_separators: str | None = None
    unit: str | None = None
    percent: str | None = None
    date_order: str | None = None
    first_year: int | None = None
    has_two_digit_years: bool = False
    zone: str | None = None

    def list_details(self) -> list[str]:
        """Return a description of each non-default property, for the model summary."""
        details = []
        if self.decimal == ",":
            details.append("decimal comma")
        if self.unit == "%":
            details.append("percent")
        elif self.unit == "time":
            details.append("time in seconds")
        if self.date_order:
            details.append(self.date_order)
        if self.first_year and self.has_two_digit_years:
            details.append(f"years {self.first_year} to {self.first_year + 99}")
        if self.zone:
            details.append(f"{self.zone} time")
        return details
