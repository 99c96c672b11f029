"""The inputs of an exported graph, one per column, and their conversion to features."""

from collections.abc import Sequence

import numpy as np

from minigrad.tabular.export.builder import GraphBuilder, Value
from minigrad.tabular.export.patterns import (
    build_category_pattern,
    build_normalized_pattern,
    build_padded_pattern,
    escape_literal,
)
from minigrad.tabular.io.options import MISSING_TOKENS, normalize_text
from minigrad.tabular.preprocessing.columns import Column
from minigrad.tabular.preprocessing.ranges import DAYS_PER_YEAR

# The number of days from 0001-01-01 to 1970-01-01.
_UNIX_EPOCH_DAY = 719_162.0


def build_features(
    graph: GraphBuilder, columns: Sequence[Column], missing_markers: Sequence[str]
) -> tuple[Value | None, Value | None]:
    """Add an input per column, and return the numeric features and the one-hot categories, each None if absent."""
    numeric_values: list[Value] = []
    one_hot_values: list[Value] = []
    for column in columns:
        if not column.name:
            raise ValueError("ONNX inputs require names, but one of the model's columns has an empty name")
        if column.kind == "category":
            one_hot_values.append(_build_one_hot(graph.add_input(column.name, object), column, missing_markers))
        elif column.kind == "date":
            numeric_values += _build_date_components(graph.add_input(column.name, np.float64))
        else:
            numeric_values.append(graph.add_input(column.name, np.float64))
    numeric = graph.concatenate_columns(numeric_values) if numeric_values else None
    one_hot = graph.concatenate_columns(one_hot_values) if one_hot_values else None
    return numeric, one_hot


def _build_date_components(days: Value) -> list[Value]:
    """Return the date, the day of the year, the weekday and the time of day, from days since 1970."""
    day = days.apply_op("Floor")
    # 1970-01-01 was a Thursday, which is weekday 3.
    weekday = day + 3.0 - ((day + 3.0) / 7.0).apply_op("Floor") * 7.0
    return [days, build_day_of_year(days), weekday, days - day]


def build_day_of_year(days: Value) -> Value:
    """Return the 1-based day of the year, from days since 1970."""

    def build_year_start(elapsed_years: Value) -> Value:
        leap_days = (
            (elapsed_years / 4.0).apply_op("Floor")
            - (elapsed_years / 100.0).apply_op("Floor")
            + (elapsed_years / 400.0).apply_op("Floor")
        )
        return elapsed_years * 365.0 + leap_days - _UNIX_EPOCH_DAY

    day = days.apply_op("Floor")
    # This estimate of the years elapsed since 0001-01-01 is either exact or too large by one.
    elapsed_years = ((day + (_UNIX_EPOCH_DAY + 2)) / DAYS_PER_YEAR).apply_op("Floor")
    is_overestimate = build_year_start(elapsed_years) > day
    year_start = is_overestimate.apply_op(
        "Where", build_year_start(elapsed_years - 1.0), build_year_start(elapsed_years)
    )
    return day - year_start + 1.0


def _build_category_rules(column: Column, missing_markers: Sequence[str]) -> list[tuple[str, int]]:
    """Return pairs of a regular expression and a category code, in ascending order of precedence."""
    codes = column.category_codes
    missing_code = codes.get("", -1)
    normalized_rules = [
        (build_category_pattern(category), code)
        for category, code in codes.items()
        if category and category == normalize_text(category)
    ]
    default_marker_patterns = [
        build_normalized_pattern(marker)
        for marker in sorted(MISSING_TOKENS)
        if marker and marker not in codes and marker != "none"
    ]
    literal_rules = [
        (build_padded_pattern([escape_literal(category)]), code)
        for category, code in codes.items()
        if category != normalize_text(category)
    ]
    custom_marker_patterns = [rf"{build_normalized_pattern(marker)}(?:[.,]00?)?" for marker in missing_markers]
    return [
        *normalized_rules,
        (build_padded_pattern(default_marker_patterns), missing_code),
        *literal_rules,
        (build_padded_pattern(["", *custom_marker_patterns]), missing_code),
    ]


def _build_one_hot(strings: Value, column: Column, missing_markers: Sequence[str]) -> Value:
    """Return the one-hot encoding of a string input. Each unique string gets the code of the last rule it matches."""
    graph = strings.graph
    unique_strings, _, inverse_indices = graph.add_multi_output_node(3, "Unique", strings.apply_op("Reshape", [-1]))
    unique_codes: Value | int = -1
    for pattern, code in _build_category_rules(column, missing_markers):
        is_match = unique_strings.apply_op("RegexFullMatch", pattern=pattern)
        unique_codes = is_match.apply_op("Where", code, unique_codes)
    row_codes = graph.add_node("Gather", unique_codes, inverse_indices).apply_op("Unsqueeze", [1])
    return row_codes.apply_op("Equal", np.arange(len(column.category_codes))).astype(np.float32)
