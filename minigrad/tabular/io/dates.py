"""Date parsing, with inference of a column's day and month order, century and time zone."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.io.options import DATE_ORDERS, ColumnFormat
from minigrad.tabular.io.table import Cell, ParseErrors, RawColumn, Table, format_cell
from minigrad.tabular.io.times import convert_to_local_time, infer_time_zone, parse_time_of_day, parse_time_zone

type YearMonthDay = tuple[int, int, int]

DATE_FEATURE_NAMES = ("date", "day of the year", "weekday", "time of day")
# A value of ParseErrors. RawColumn.make_parse_error prefixes it with the row, the column and the cell.
NOT_A_DATE = "is not a date."
# Upper bound on the years of a column in which all years have two digits.
MAX_INFERRED_YEAR = 2044

_MONTH_NAMES = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH_REGEX = r"(?P<month>[a-z]{3,9})\.?"
_DAY_REGEX = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR_REGEX = r"(?P<year>(?:[1-9]\d)?\d\d)"
_WEEKDAY_REGEX = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? )?"
_DATE_REGEXES = (
    r"(?P<year>[1-9]\d{3})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",  # 2024-01-31
    rf"(?P<first>\d\d?)(?P<separator>[-/.]) ?(?P<second>\d\d?)(?P=separator) ?{_YEAR_REGEX}",  # 01/02/24
    r"(?P<year>[12]\d{3})[-/](?P<month>\d\d)",  # 2024-01
    r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)",  # 20240131
    rf"{_MONTH_REGEX}[- ](?P<year>[12]\d{{3}})",  # jan 2024
    rf"{_WEEKDAY_REGEX}{_DAY_REGEX}[- /]?{_MONTH_REGEX},?[- /]?{_YEAR_REGEX}",  # 31 jan 2024
    rf"{_WEEKDAY_REGEX}{_MONTH_REGEX} {_DAY_REGEX}(?:, ?|[- /]){_YEAR_REGEX}",  # january 31, 2024
)
# Group names cannot repeat within a regex, so the union uses non-capturing groups.
_ANY_DATE_REGEX = re.sub(r"\(\?P<\w+>", "(?:", "|".join(_DATE_REGEXES)).replace("(?P=separator)", "[-/.]")
# Groups: date, time.
_DATETIME_PATTERN = re.compile(rf"({_ANY_DATE_REGEX})(?:(?:t|,? +(?:at )?)(\d.{{0,40}}))?")
# Matches an empty cell or an ISO 8601 timestamp after translation by _DIGITS_TO_ZERO.
_ZEROED_ISO_PATTERN = re.compile(r"(0000-00-00([T ]00:00(:00(\.0+)?)?)?)?")
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_NAT_AS_INT64 = np.iinfo(np.int64).min

_ASSUMED_UTC_WARNING = (
    "Column {column} had no time zone in training, so times were converted to UTC in {rows}; --zone overrides this."
)


class ParsedDate(NamedTuple):
    """A date cell whose field order and century may still be ambiguous."""

    candidates: dict[str, YearMonthDay]  # keyed by each valid date order, or by "" if the format is unambiguous
    time_of_day: timedelta
    zone: tzinfo | None
    separator: str  # the character after the first numeric field

    def get_year_month_day(self, order: str) -> YearMonthDay:
        """Return the candidate for `order`, or the first candidate if there is none for it."""
        return self.candidates.get(order) or next(iter(self.candidates.values()))

    def to_datetime(self, order: str, first_year: int, default_zone: tzinfo | None = None) -> datetime:
        """Return the timestamp for `order`, with a two-digit year mapped to the 100 years from `first_year`."""
        year, month, day = self.get_year_month_day(order)
        if year < 100:
            year = first_year + (year - first_year) % 100
        return datetime(year, month, day, tzinfo=self.zone or default_zone) + self.time_of_day


def is_date_column(column: RawColumn, table: Table) -> bool:
    """Return whether `column` has a datetime dtype, or at least half of a sample of its cells are dates."""
    if column.kind in "bfmM":
        return column.kind == "M"
    sample = table.sample_values(column, 200)
    date_fraction = len(_parse_date_cells(sample, table)) / max(1, len(sample))
    # A cell such as 20240131 may be an integer, so a column of digits must consist entirely of dates.
    return date_fraction == 1 or (date_fraction >= 0.5 and not format_cell(sample[0]).isdigit())


def parse_date_column(
    column: RawColumn, column_format: ColumnFormat, table: Table
) -> tuple[Array, ParseErrors, ColumnFormat]:
    """Parse `column` as dates, first inferring the unset fields of `column_format`.

    Returns the features of `DATE_FEATURE_NAMES` in the column's time zone, with shape (rows, 4), the parse errors,
    and the completed format.
    """
    options = table.parse_options
    fast_path_result = _parse_simple_dates(column, column_format, table)
    if fast_path_result is not None:
        timestamps, zone_name = fast_path_result
        if column_format.zone is None:
            years = np.unique(timestamps[~np.isnat(timestamps)].astype("M8[Y]")).astype(int) + 1970
            first_year = _infer_first_year(years.tolist(), table)
            column_format = ColumnFormat(date_order=options.date_order or "", first_year=first_year, zone=zone_name)
        return _compute_date_features(timestamps), {}, column_format

    dates_by_cell = _parse_date_cells(column.unique_values, table)
    if column_format.date_order is None:
        column_format = _infer_date_format(dates_by_cell.values(), column_format, table)
    order = options.date_order or column_format.date_order or ""
    first_year = options.first_year or column_format.first_year or 0
    zone_name = column_format.zone or options.zone or ""
    default_zone = parse_time_zone(options.zone) if options.zone else None

    def parse_microseconds(cell: Cell) -> int:
        date = dates_by_cell.get(cell)
        if date is None:
            if options.is_missing(cell):
                return _NAT_AS_INT64
            raise ValueError(NOT_A_DATE)
        if order and not date.candidates.keys() & {order, ""}:
            raise ValueError(f"is not a date in the column's order, {order}. Correct it, or pass --date-order.")
        if not order and len(set(date.candidates.values())) > 1:
            raise ValueError("is an ambiguous date: pass --date-order dmy, mdy or ymd")
        try:
            local_time = convert_to_local_time(date.to_datetime(order, first_year, default_zone), zone_name)
            return (local_time - _EPOCH) // _MICROSECOND
        except ValueError, OverflowError:
            raise ValueError(NOT_A_DATE) from None

    if not zone_name:
        zone_aware_cells = [cell for cell, date in dates_by_cell.items() if date.zone]
        if zone_aware_cells:
            table.warning_log.add(_ASSUMED_UTC_WARNING, column.find_rows(zone_aware_cells), column.name)
    microseconds, errors = column.parse_values(parse_microseconds, _NAT_AS_INT64)
    return _compute_date_features(microseconds.view("M8[us]")), errors, column_format


@np.errstate(invalid="ignore")  # NaT becomes NaN
def compute_day_of_year(timestamps: Array) -> Array:
    """Return the 1-based day of the year for `datetime64` values or for integer days since 1970."""
    days = timestamps.astype("M8[D]")
    return (days - days.astype("M8[Y]")) / np.timedelta64(1, "D") + 1


def _compute_date_features(timestamps: Array) -> Array:
    """Return one column for each of `DATE_FEATURE_NAMES`."""
    days = timestamps.astype("M8[D]")
    one_day = np.timedelta64(1, "D")
    with np.errstate(invalid="ignore"):  # NaT becomes NaN
        days_since_epoch = (timestamps - np.datetime64(0, "D")) / one_day
        weekday = (np.floor(days_since_epoch) + 3) % 7  # Monday is 0, and 1970-01-01 was a Thursday
        time_of_day = (timestamps - days) / one_day
        return np.array([days_since_epoch, compute_day_of_year(days), weekday, time_of_day]).T


def _parse_simple_dates(column: RawColumn, column_format: ColumnFormat, table: Table) -> tuple[Array, str] | None:
    """Fast path for datetime dtypes and ISO 8601 text: return the local times and the zone name, or None."""
    options = table.parse_options
    if options.zone is not None or any(map(_DATETIME_PATTERN.fullmatch, options.missing)):
        return None
    with suppress(ValueError, TypeError, NotImplementedError):  # Arrow date dtypes raise NotImplementedError
        if column.kind == "M":
            return _convert_datetime_series(column.source, column_format)
        return _parse_iso_timestamps(column, column_format)
    return None


def _convert_datetime_series(series: Any, column_format: ColumnFormat) -> tuple[Array, str] | None:
    if series.dt.tz is None:
        return series.to_numpy("M8[us]"), ""
    zone_name = str(series.dt.tz) if column_format.zone is None else column_format.zone
    zone = parse_time_zone(zone_name)
    if zone.utcoffset(None):  # a fixed non-UTC offset needs the daylight saving logic of convert_to_local_time
        return None
    return series.dt.tz_convert(zone).dt.tz_localize(None).to_numpy("M8[us]"), zone_name


def _parse_iso_timestamps(column: RawColumn, column_format: ColumnFormat) -> tuple[Array, str] | None:
    column_text = "\n".join(column.values)  # type: ignore[arg-type]
    naive_text = column_text
    if column_format.zone in (None, "UTC"):
        naive_text = column_text.replace("Z\n", "\n").removesuffix("Z")
    distinct_formats = set(naive_text.translate(_DIGITS_TO_ZERO).split("\n"))
    # NumPy accepts years with a leading zero, but _DATE_REGEXES does not.
    if not all(map(_ZEROED_ISO_PATTERN.fullmatch, distinct_formats)) or "\n0" in f"\n{naive_text}":
        return None
    timestamps = np.array(naive_text.split("\n"), "M8[us]").reshape(len(column.row_labels))
    return timestamps, "UTC" if len(naive_text) < len(column_text) else ""


def _parse_date_cells(cells: Iterable[Cell], table: Table) -> dict[Cell, ParsedDate]:
    """Return a `ParsedDate` for each of `cells` that has a date format. Other cells are omitted."""
    dates_by_cell = {}
    for cell in cells:
        match = _DATETIME_PATTERN.fullmatch(" ".join(format_cell(cell).lower().split()))
        if not match or table.parse_options.is_explicitly_missing(cell):
            continue
        date_text, time_text = match.groups()
        with suppress(ValueError):  # raised for a word that is not a month name
            candidates = _parse_date_candidates(date_text)
            time_and_zone = parse_time_of_day(time_text or "0") if candidates else None
            if time_and_zone:
                separator = date_text.lstrip("0123456789")[:1]
                dates_by_cell[cell] = ParsedDate(candidates, *time_and_zone, separator=separator)
    return dates_by_cell


@lru_cache(maxsize=2**16)
def _parse_date_candidates(text: str) -> dict[str, YearMonthDay]:
    """Return the value of `ParsedDate.candidates` for the date part of a cell."""
    for regex in _DATE_REGEXES:
        match = re.fullmatch(regex, text)
        if match:
            break
    else:
        return {}
    fields = match.groupdict()
    if "separator" in fields:
        first, second, third = int(fields["first"]), int(fields["second"]), int(fields["year"])
        candidates = {"dmy": (third, second, first), "mdy": (third, first, second), "ymd": (first, second, third)}
    else:
        candidates = {"": (int(fields["year"]), _parse_month(fields["month"]), int(fields.get("day", 1)))}
    return {order: date for order, date in candidates.items() if 1 <= date[1] <= 12 and 1 <= date[2] <= 31}


def _parse_month(text: str) -> int:
    """Return the month number for digits or a prefix of a month name, or raise `ValueError`."""
    for month, month_name in enumerate(_MONTH_NAMES, start=1):
        if month_name.startswith(text):
            return month
    return int(text)


def _infer_date_format(dates: Collection[ParsedDate], column_format: ColumnFormat, table: Table) -> ColumnFormat:
    """Infer the date order and, unless `column_format` has a time zone already, the century and the time zone."""
    order = table.parse_options.date_order or _infer_date_order(dates)
    if not order and any(len(date.candidates) > 1 for date in dates):
        order = _infer_table_date_order(table)
    if column_format.zone is not None:
        return column_format._replace(date_order=order)

    years = [date.get_year_month_day(order)[0] for date in dates]
    first_year = _infer_first_year(years, table)
    zone_aware_timestamps = []
    for date in dates:
        if date.zone:
            with suppress(ValueError):
                timestamp = date.to_datetime(order, first_year)
                if 1 < timestamp.year < 9999:  # time zone conversion can overflow in the boundary years
                    zone_aware_timestamps.append(timestamp)
    return ColumnFormat(
        date_order=order,
        first_year=first_year,
        has_two_digit_years=min(years, default=100) < 100,
        zone=table.parse_options.zone or infer_time_zone(zone_aware_timestamps),
    )


def _infer_table_date_order(table: Table) -> str:
    """Return the date order that the columns of `table` imply, or "" if there is none or they conflict."""
    hints = table.format_hints
    if hints.date_orders is None:
        column_dates = (_parse_date_cells(table.sample_values(column), table).values() for column in table.columns)
        hints.date_orders = set(map(_infer_date_order, column_dates)) - {""}
    return next(iter(hints.date_orders)) if len(hints.date_orders) == 1 else ""


def _infer_date_order(dates: Collection[ParsedDate]) -> str:
    """Return the order that is valid for the most `dates`, or "" if it is ambiguous."""
    valid_counts = Counter[str]()
    for date in dates:
        for order in date.candidates:
            # Year-first dates such as 24/01/05 are rare, so "ymd" counts only with hyphens or as the only candidate.
            if order != "ymd" or date.separator == "-" or len(date.candidates) == 1:
                valid_counts[order] += 1
    max_count = max(valid_counts[order] for order in DATE_ORDERS)
    best_orders = [order for order in DATE_ORDERS if valid_counts[order] == max_count > 0]
    if len(best_orders) == 1:
        return best_orders[0]
    # Dates with dots, such as 01.05.2024, are rarely month-first.
    if "dmy" in best_orders and any(date.separator == "." for date in dates if "dmy" in date.candidates):
        return "dmy"
    return ""


def _infer_first_year(years: list[int], table: Table) -> int:
    """Return the start of the 100-year window that minimizes the range of `years` and is centered on that range."""
    if table.parse_options.first_year:
        return table.parse_options.first_year
    # The window boundary is the midpoint of the longest interval between consecutive years modulo 100.
    two_digit_years = np.unique(np.array(years or [0]) % 100)
    intervals = np.diff(two_digit_years, append=two_digit_years[0] + 100)
    longest_index = np.lexsort([abs(two_digit_years - 30), -intervals])[0]  # ties go to the year nearest 2030
    last_two_digit_year = int(two_digit_years[longest_index])
    longest_interval = int(intervals[longest_index])

    four_digit_years = [year for year in years if 100 <= year < 9999]
    max_year = int(np.median(four_digit_years)) + 99 if four_digit_years else MAX_INFERRED_YEAR
    last_year = max_year - (max_year - last_two_digit_year) % 100
    return last_year + longest_interval // 2 - 99
