"""Preparation of a training table: read it, infer its targets and feature columns, and find its split keys."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from minigrad.arrays import Array
from minigrad.display.formatting import truncate_names
from minigrad.tabular.io.numbers import is_number
from minigrad.tabular.io.options import ParseOptions, ensure_list
from minigrad.tabular.io.readers import TableSource, read_table
from minigrad.tabular.io.table import RawColumn, Table
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.preprocessing.column_inference import infer_schema, parse_time_column
from minigrad.tabular.preprocessing.columns import (
    Column,
    Features,
    get_category_counts,
    get_date_indices,
    normalize_category,
)
from minigrad.tabular.preprocessing.dataset import Dataset
from minigrad.tabular.preprocessing.integer_targets import LOW_CARDINALITY_LIMIT
from minigrad.tabular.preprocessing.leakage import IdentifierCandidate, find_repeated_identifier, is_time_column
from minigrad.tabular.preprocessing.outliers import find_target_outliers
from minigrad.tabular.preprocessing.target import Target, infer_targets

_NO_TARGET_WARNING = "Excluded {count} row{s} with no target: {rows}."
_MISSING_TARGET_WARNING = "For {column}, excluded {count} row{s} with no value: {rows}."
_CONSTANT_TARGET_WARNING = "In {column} the value is constant, so there is nothing to learn."
_IGNORED_COLUMN_SUMMARY = "excluded: listed in --ignore"
_GROUP_COLUMN_SUMMARY = (
    "the group key; excluded, since it has no information about an unseen group (--categorical keeps it)"
)


class SplitKey(NamedTuple):
    """A column by which rows are split for validation.

    Attributes:
        name: The column's name.
        values: Each row's group ID or time.
        is_explicit: True if the `group` or `time` argument named the column, and False if it was detected.
    """

    name: str
    values: Array
    is_explicit: bool


class PreparedTable(NamedTuple):
    """A training table after parsing and type inference.

    Attributes:
        targets: The schema of each target.
        columns: The schema of each feature column.
        features: The parsed values of `columns`.
        target_values: For each target, each row's value or class index, or NaN if it is missing.
        column_summaries: The name and summary line of every column in the table.
        notes: The warnings from reading the table.
        row_labels: The label of each row in messages: its number in the file, or its DataFrame index.
        group_key: The explicit or detected group column.
        time_keys: The explicit time column, or else all detected time columns.
    """

    targets: list[Target]
    columns: list[Column]
    features: Features
    target_values: list[Array]
    column_summaries: list[tuple[str, str]]
    notes: list[str]
    row_labels: Sequence[Any]
    group_key: SplitKey | None = None
    time_keys: Sequence[SplitKey] = ()

    def get_row_labels(self, mask: Array) -> list[Any]:
        """Return the labels of the rows that `mask` selects."""
        return list(itertools.compress(self.row_labels, mask))

    def make_dataset(self, target_index: int = 0) -> Dataset:
        """Return the dataset of one target, including the rows in which that target is missing."""
        classes = self.targets[target_index].classes
        return Dataset(
            features=self.features,
            category_counts=get_category_counts(self.columns),
            y=self.target_values[target_index],
            class_count=len(classes) if classes else None,
            groups=self.group_key.values if self.group_key and self.group_key.is_explicit else None,
            date_indices=get_date_indices(self.columns),
        )

    def find_usable_rows(self, target_index: int, warning_log: WarningLog) -> Array:
        """Return a mask of the rows whose target is neither missing nor an outlier, and warn about the others."""
        target = self.targets[target_index]
        y = self.target_values[target_index]
        has_target = ~np.isnan(y)
        warning_log.add(_MISSING_TARGET_WARNING, self.get_row_labels(~has_target), target.name)
        if target.classes is not None:
            return has_target
        is_outlier = find_target_outliers(y[has_target], target.name, self.get_row_labels(has_target), warning_log)
        is_usable = has_target.copy()
        is_usable[has_target] = ~is_outlier
        if y[is_usable].min() == y[is_usable].max():
            # The template names no rows, but a warning with an empty row list is discarded.
            warning_log.add(_CONSTANT_TARGET_WARNING, [0], target.name)
        return is_usable


def prepare_table(
    source: TableSource,
    target: str | Sequence[str],
    parse_options: ParseOptions,
    task: str | None = None,
    ignore: Iterable[str] = (),
    numeric: Iterable[str] = (),
    categorical: Iterable[str] = (),
    group: str | None = None,
    time: str | None = None,
) -> PreparedTable:
    """Read `source` and infer its schema. The other arguments are as for `tabular.train`."""
    target_names = ensure_list(target)
    full_table = read_table(source, list(map(str, target_names)), parse_options)
    if not len(full_table.row_labels):
        raise ValueError("the table has no rows below its header")
    inferences = infer_targets(target_names, full_table, task)
    has_target = np.isfinite([inference.y for inference in inferences]).any(axis=0)
    full_table.warning_log.add(_NO_TARGET_WARNING, full_table.filter_rows(~has_target).row_labels)
    table = full_table.filter_rows(has_target)

    target_columns = table.require_columns(target_names)
    ignored_columns = table.select_columns(ensure_list(ignore))
    numeric_columns = table.require_columns(ensure_list(numeric))
    categorical_columns = table.require_columns(ensure_list(categorical))
    group_column = _get_split_column(table, "group", group, target_columns)
    time_column = _get_split_column(table, "time", time, target_columns)

    # At this point `summaries` has exactly the columns that are not feature candidates.
    summaries = dict.fromkeys(ignored_columns, _IGNORED_COLUMN_SUMMARY)
    if group_column is not None and group_column not in (*numeric_columns, *categorical_columns):
        summaries[group_column] = _GROUP_COLUMN_SUMMARY
    for cells, inference in zip(target_columns, inferences, strict=True):
        summaries[cells] = _summarize_target(inference.target, inference.reason)
    candidates = [cells for cells in table.columns if cells not in summaries]
    schema = infer_schema(table, candidates, numeric_columns, categorical_columns)
    summaries |= schema.summaries

    prepared_table = PreparedTable(
        targets=[inference.target for inference in inferences],
        columns=schema.columns,
        features=schema.features,
        target_values=[inference.y[has_target] for inference in inferences],
        column_summaries=[(cells.name, summaries[cells]) for cells in table.columns],
        notes=list(full_table.warning_log),
        row_labels=table.row_labels,
    )
    if time_column is None:
        time_keys = _detect_time_keys(prepared_table)
    else:
        time_keys = [SplitKey(time_column.name, parse_time_column(time_column, table), is_explicit=True)]
    if group_column is None:
        group_key = _detect_group_key(prepared_table, table, target_columns)
    else:
        group_ids = _assign_group_ids(_factorize_cells(group_column, table))
        group_key = SplitKey(group_column.name, group_ids, is_explicit=True)
    return prepared_table._replace(group_key=group_key, time_keys=time_keys)


def _summarize_target(target: Target, reason: str) -> str:
    summary = f"the target: {target.task}"
    if target.classes:
        labels = ", ".join(truncate_names(list(map(repr, target.classes[:LOW_CARDINALITY_LIMIT])), 40))
        summary += f" into {len(target.classes):,} classes, {labels}"
        if len(target.classes) > LOW_CARDINALITY_LIMIT:
            summary += ", …"
    return f"{summary} ({reason})"


def _get_split_column(
    table: Table, parameter: str, name: str | None, target_columns: list[RawColumn]
) -> RawColumn | None:
    """Return the validated column that the `group` or `time` parameter names."""
    if name is None:
        return None
    names = ensure_list(name)
    if len(names) != 1:
        raise ValueError(f"{parameter} must be the name of one column, got {len(names):,} values")
    cells = table.require_columns(names)[0]
    if cells in target_columns:
        raise ValueError(f"{parameter} must name a column other than the target, got {name!r}")
    if not table.sample_values(cells, 1):
        raise ValueError(f"{parameter} names the column {cells.name!r}, which is empty")
    return cells


def _detect_time_keys(prepared_table: PreparedTable) -> list[SplitKey]:
    columns = prepared_table.columns
    return [
        SplitKey(column.name, values[:, 0], is_explicit=False)
        for column, values in zip(columns, prepared_table.features.split_by_column(columns), strict=True)
        if is_time_column(column, values[:, 0])
    ]


def _detect_group_key(prepared_table: PreparedTable, table: Table, target_columns: list[RawColumn]) -> SplitKey | None:
    """Return a repeated identifier. Dropped columns count too, since the features may still identify its groups."""
    columns = prepared_table.columns
    feature_columns = {column.name: column for column in columns}
    column_features = prepared_table.features.split_by_column(columns)
    feature_values = {column.name: values for column, values in zip(columns, column_features, strict=True)}
    has_target = ~np.isnan(prepared_table.target_values[0])

    def generate_candidates() -> Iterator[IdentifierCandidate]:
        for cells in table.columns:
            column = feature_columns.get(cells.name)
            if cells not in target_columns and (column is None or column.kind == "category"):
                has_text = any(isinstance(cell, str) and not is_number(cell) for cell in table.sample_values(cells, 9))
                codes = _factorize_cells(cells, table)
                yield IdentifierCandidate(cells.name, codes[has_target], is_text=has_text or column is not None)
            elif column is not None and column.kind == "number":
                yield IdentifierCandidate(cells.name, feature_values[cells.name][has_target, 0], is_text=False)

    identifier = find_repeated_identifier(prepared_table.make_dataset().take(has_target), generate_candidates())
    if identifier is None:
        return None
    values = np.full(len(has_target), np.nan)
    values[has_target] = identifier.values
    return SplitKey(identifier.name, _assign_group_ids(values), is_explicit=False)


def _factorize_cells(cells: RawColumn, table: Table) -> Array:
    """Return a code for each row's normalized category, or NaN for a missing value."""
    category_codes: dict[str, float] = {"": np.nan}
    codes, _ = cells.parse_values(
        lambda cell: category_codes.setdefault(normalize_category(cell, table, ()), len(category_codes))
    )
    return codes


def _assign_group_ids(codes: Array) -> Array:
    """Return an integer group ID for each code. Each NaN gets a unique ID."""
    group_ids = pd.factorize(codes)[0]
    return np.where(group_ids < 0, len(codes) + np.arange(len(codes)), group_ids)
