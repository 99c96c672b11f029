"""Type inference for the columns of a training table: numeric, date, categorical or dropped."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from minigrad.arrays import Array
from minigrad.tabular.io.dates import NOT_A_DATE, is_date_column, parse_date_column
from minigrad.tabular.io.numbers import NOT_A_NUMBER, parse_number_column
from minigrad.tabular.io.options import ColumnFormat
from minigrad.tabular.io.table import Cell, ParseErrors, RawColumn, Table, format_cell
from minigrad.tabular.preprocessing.columns import RELATIVE_TOLERANCE, Column, Features, normalize_category

# Per column. Less frequent categories are pooled under the code -1.
MAX_CATEGORIES = 256
# Summed over all categorical columns.
MAX_ONE_HOT_INPUTS = 2048

ID_NAME_PATTERN = re.compile(
    r"(?i:|id|.*[ _.-]id|idx|index|key|row ?_?(names?|n[a-z]*|id)?|unnamed: \d+|no\.?|nr|#)|.*[a-z]I[dD]"
)
_OPEN_INTERVAL_PATTERN = re.compile(r"[<>≤≥]=? ?[\d.]+|[\d.]+ ?\+")
_ALPHANUMERIC_CODE_PATTERN = re.compile(r"[A-Z][^a-z]*\d[^a-z]*")
# A missing-value marker is a real category if another cell matches its pattern: "NA" beside "EU" and "AS" is a
# continent, and "-" beside "+" is a sign.
_MARKER_CONTEXT_PATTERNS = {
    "NA": re.compile(r"(?!N[AO]|OK)[A-Z]{2}|EMEA|APAC"),
    "-": re.compile(r"\++"),
    "--": re.compile(r"\++"),
}
_GENOTYPE_PATTERN = re.compile(r"(?i)([a-z])\1")
_TYPE_OVERRIDE_HINT = "Or pass the column to --categorical or --ignore."


class ColumnInference(NamedTuple):
    """The result of type inference for one column.

    Attributes:
        summary: The column's line in the model summary.
        column: The inferred schema, or None if the column is dropped.
        values: The parsed values, which are empty if the column is dropped.
    """

    summary: str
    column: Column | None = None
    values: Array = np.empty(0)


class InferredSchema(NamedTuple):
    """The result of type inference for a table.

    Attributes:
        columns: The schema of each column that is used as a feature.
        features: The parsed values of `columns`.
        summaries: The summary line of each candidate column.
        dropped_columns: The candidate columns that are not used.
    """

    columns: list[Column]
    features: Features
    summaries: dict[RawColumn, str]
    dropped_columns: list[RawColumn]


_CONSTANT_COLUMN = ColumnInference("excluded: constant")
_EMPTY_COLUMN = ColumnInference("excluded: empty")


def infer_schema(
    table: Table,
    candidates: Sequence[RawColumn],
    numeric: Collection[RawColumn] = (),
    categorical: Collection[RawColumn] = (),
) -> InferredSchema:
    """Infer the type of each of `candidates`. Membership of `numeric` or `categorical` overrides the inference."""
    forced_kinds = dict.fromkeys(categorical, "category") | dict.fromkeys(numeric, "number")
    inferences = {
        cells: _infer_column(cells, table, forced_kinds.get(cells), is_only_column=len(candidates) == 1)
        for cells in candidates
    }
    summaries = {cells: inference.summary for cells, inference in inferences.items()}
    dropped_columns = [cells for cells, inference in inferences.items() if inference.column is None]
    columns = [inference.column for inference in inferences.values() if inference.column is not None]
    column_values = [inference.values for inference in inferences.values() if inference.column is not None]
    if not columns:
        message = "the table has no usable feature column"
        if dropped_columns:
            message += ": " + "; ".join(f"{cells.name!r} is {summaries[cells]}" for cells in dropped_columns[:10])
        raise ValueError(message)
    # This raises for a duplicate name, which prediction could not look up.
    table.require_columns(column.name for column in columns)

    categorical_count = sum(column.kind == "category" for column in columns)
    category_limit = max(2, MAX_ONE_HOT_INPUTS // max(1, categorical_count))
    columns = [replace(column, categories=column.categories[:category_limit]) for column in columns]
    numeric_values, codes = Features.from_columns(columns, column_values)
    features = Features(numeric_values, np.where(codes < category_limit, codes, -1).astype(np.int16))
    return InferredSchema(columns, features, summaries, dropped_columns)


def parse_time_column(cells: RawColumn, table: Table) -> Array:
    """Return a sort key for each row from a column of dates or numbers."""
    is_date = is_date_column(cells, table)
    parse = parse_date_column if is_date else parse_number_column
    values, parse_errors, _ = parse(cells, ColumnFormat(), table)
    if parse_errors:
        raise cells.make_parse_error(parse_errors, "--time requires a column of dates or numbers.")
    return values[:, 0] if is_date else values


def find_literal_categories(cells: Collection[Cell]) -> set[str]:
    """Return the categories that must not be normalized to a missing value or to another letter case."""
    markers = {
        marker.lower()
        for marker, pattern in _MARKER_CONTEXT_PATTERNS.items()
        if marker in cells and any(pattern.fullmatch(format_cell(cell)) for cell in cells)
    }
    short_cells = {cell for cell in cells if isinstance(cell, str) and len(cell) <= 2}
    # The genotypes AA, Aa and aa are distinct.
    case_sensitive_keys = {cell.lower() for cell in short_cells if _GENOTYPE_PATTERN.fullmatch(cell) and cell.istitle()}
    # Ten or more letters that occur in both cases are distinct categories, not typos.
    letters = {cell for cell in short_cells if len(cell) == 1 and cell.islower() and cell.upper() in short_cells}
    if len(letters) >= 10:
        case_sensitive_keys |= letters
    return markers | {cell for cell in short_cells if cell.lower() in case_sensitive_keys}


def is_text_column(cells: RawColumn, table: Table, parse_errors: ParseErrors) -> bool:
    """Return whether the non-numeric cells indicate a text column, rather than typos in a numeric column."""
    text_cells = [cell for cell, error in parse_errors.items() if error == NOT_A_NUMBER and isinstance(cell, str)]
    if not text_cells:
        return False
    cell_counts = table.count_values(cells)
    text_fraction = sum(cell_counts[cell] for cell in text_cells) / cell_counts.total()
    # For example, the levels 1, 2 and 3+.
    has_few_levels = len(cell_counts) <= 20 and all(
        cell_counts[cell] >= 5 or _OPEN_INTERVAL_PATTERN.fullmatch(cell) for cell in text_cells
    )
    code_cells = list(filter(_ALPHANUMERIC_CODE_PATTERN.fullmatch, text_cells))
    numeric_cells = cell_counts.keys() - text_cells
    has_mixed_codes = (
        text_fraction >= 0.1
        and len(code_cells) >= max(20, len(text_cells) / 2)
        and all(format_cell(cell).isdigit() for cell in numeric_cells)
    )
    min_text_fraction = 1 / 3 if len(text_cells) >= 20 else 1 / 2
    return text_fraction > min_text_fraction or has_few_levels or has_mixed_codes


def _infer_column(cells: RawColumn, table: Table, forced_kind: str | None, is_only_column: bool) -> ColumnInference:
    sample_cells = table.sample_values(cells, 2)
    is_object_dtype = cells.kind == "O"
    if len(sample_cells) == 1 and is_object_dtype and len(set(cells.values)) == 1:
        return _CONSTANT_COLUMN
    if forced_kind == "category":
        return _infer_categorical_column(cells, table)

    if forced_kind is None:
        is_categorical_dtype = isinstance(getattr(cells.source, "dtype", None), pd.CategoricalDtype)
        if is_categorical_dtype or (not sample_cells and is_object_dtype):
            return _infer_categorical_column(cells, table)
        if is_date_column(cells, table):
            components, parse_errors, column_format = parse_date_column(cells, ColumnFormat(), table)
            if not parse_errors or _has_date_majority(cells, table, parse_errors):
                return _infer_numeric_column(cells, "date", components, parse_errors, column_format)

    values, parse_errors, column_format = parse_number_column(cells, ColumnFormat(), table)
    if forced_kind is None:
        if is_text_column(cells, table, parse_errors):
            return _infer_categorical_column(cells, table)
        if not (parse_errors or is_only_column or column_format.unit) and _is_identifier(cells.name, values):
            return ColumnInference("excluded: a row number or ID (--numeric keeps it)")
    return _infer_numeric_column(cells, "number", values, parse_errors, column_format)


def _has_date_majority(cells: RawColumn, table: Table, parse_errors: ParseErrors) -> bool:
    """Return whether at least half of the non-missing cells are dates."""
    non_date_rows = cells.find_rows(cell for cell, error in parse_errors.items() if error == NOT_A_DATE)
    return 2 * len(non_date_rows) <= table.count_values(cells).total()


def _infer_numeric_column(
    cells: RawColumn, kind: str, values: Array, parse_errors: ParseErrors, column_format: ColumnFormat
) -> ColumnInference:
    """Return the schema of a number or date column, or drop the column if it is empty or constant."""
    if parse_errors:
        is_type_mismatch = next(iter(parse_errors.values())) in (NOT_A_NUMBER, NOT_A_DATE)
        raise cells.make_parse_error(parse_errors, _TYPE_OVERRIDE_HINT if is_type_mismatch else "")
    first_feature = values if values.ndim == 1 else values[:, 0]
    missing_count = int(np.isnan(first_feature).sum())
    if missing_count == len(first_feature):
        return _EMPTY_COLUMN
    has_float32_rounding = getattr(cells.source, "dtype", None) == np.float32 and (first_feature % 1).any()
    tolerance = 2e-7 if has_float32_rounding else RELATIVE_TOLERANCE
    if not missing_count and first_feature.max() <= first_feature.min() + tolerance * abs(first_feature.min()):
        return _CONSTANT_COLUMN

    summary = kind
    format_details = ", ".join(column_format.list_details())
    if format_details:
        summary += f" ({format_details})"
    if missing_count:
        summary += f", {missing_count:,} missing"
    return ColumnInference(summary, Column(cells.name, kind, bool(missing_count), column_format), values)


def _is_identifier(name: str, values: Array) -> bool:
    """Return whether `values` are unique integers that either number the rows or have an ID-like column name."""
    if (values % 1 != 0).any() or not pd.Index(values).is_unique:
        return False
    minimum = values.min()
    is_increasing = (np.diff(values) > 0).all()
    is_age_or_year = 1 < minimum < 100 or 1500 < minimum < 2100
    is_counter = minimum in (0, 1) or (is_increasing and not is_age_or_year)
    is_row_number = is_counter and len(values) >= 10 and np.ptp(values) < 1.1 * len(values)
    return is_row_number or bool(ID_NAME_PATTERN.fullmatch(name))


def _infer_categorical_column(cells: RawColumn, table: Table) -> ColumnInference:
    """Return the schema of a categorical column, or drop the column if it is constant or nearly unique.

    Categories are sorted by descending frequency. Ties are broken by first occurrence, so that the order does not
    depend on the labels' text.
    """
    row_count = len(cells.row_labels)
    cell_counts = Counter(cells.values)
    min_frequency = np.clip(row_count // 100, min(2, row_count // 5), 10)
    literal_categories = find_literal_categories(cell_counts)
    # If missing values are written as empty cells, a frequent "NA" is a real category.
    if "" in cell_counts and cell_counts["NA"] >= min_frequency:
        literal_categories.add("na")
    category_counts = Counter[str]()
    for cell, count in cell_counts.items():
        category_counts[normalize_category(cell, table, literal_categories)] += count

    categories = [category for category, count in category_counts.most_common(MAX_CATEGORIES) if count >= min_frequency]
    has_missing = "" in category_counts
    frequent_count = sum(map(bool, categories))
    unique_count = len(category_counts) - has_missing
    if len(category_counts) == 1:
        return _CONSTANT_COLUMN if unique_count else _EMPTY_COLUMN
    if not frequent_count or (unique_count > 0.9 * row_count and unique_count > 10):
        return ColumnInference("excluded: an ID or free text, with almost no repeated values")

    column = Column(cells.name, "category", has_missing, categories=categories)
    # A literal that is too rare to be a category is normalized, as it will be at prediction time.
    literal_categories &= column.category_codes.keys()
    codes, _ = cells.parse_values(
        lambda cell: column.category_codes.get(normalize_category(cell, table, literal_categories), -1), -1
    )
    summary = f"{unique_count:,} categories"
    if unique_count > frequent_count:
        summary += f", {unique_count - frequent_count:,} of them pooled as rare"
    if has_missing:
        summary += f", {category_counts['']:,} missing"
    return ColumnInference(summary, column, codes)
