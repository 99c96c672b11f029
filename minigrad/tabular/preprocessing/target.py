"""The schema of a target column, and the inference of its task and class labels."""

import ast
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.io.numbers import NOT_A_NUMBER, parse_number, parse_number_column
from minigrad.tabular.io.options import ColumnFormat, normalize_text
from minigrad.tabular.io.table import Cell, RawColumn, Table, convert_to_cell, format_cell
from minigrad.tabular.preprocessing.column_inference import find_literal_categories, is_text_column
from minigrad.tabular.preprocessing.columns import normalize_category
from minigrad.tabular.preprocessing.integer_targets import LOW_CARDINALITY_LIMIT, infer_integer_task
from minigrad.validation import get_choice

MAX_CLASSES = 1000
TASKS = {task: task for task in ("classification", "regression")}

# Larger integers are not compared by value, since float64 could map distinct codes to one number.
_MAX_NUMERIC_LABEL = 1e15
_MERGED_LABEL_WARNING = "The label {example} was merged into {column}, in {rows}."
_MULTI_TARGET_HINT = (
    "Multiple targets must all be numeric; for classification, train one model per target and --ignore the others."
)


@dataclass
class Target:
    """The schema of a target column.

    Attributes:
        name: The column's name in the header.
        classes: The class labels as they appear in the training table, or None for regression.
        column_format: How a regression target's numbers are formatted.
    """

    name: str
    classes: list[Any] | None
    column_format: ColumnFormat = ColumnFormat()  # noqa: RUF009

    @property
    def task(self) -> str:
        """`"classification"` or `"regression"`."""
        return "regression" if self.classes is None else "classification"

    @property
    def output_count(self) -> int:
        """The width of a network's output layer: the number of classes, or 1 for regression."""
        return len(self.classes) if self.classes else 1

    def parse_cells(self, cells: RawColumn, table: Table) -> Array:
        """Return each row's value or class index, with NaN for a missing value and -1 for an unknown class."""
        if self.classes is None:
            values, parse_errors, _ = parse_number_column(cells, self.column_format, table)
            if parse_errors:
                raise cells.make_parse_error(parse_errors)
            return values

        def get_class_index(cell: Cell) -> float:
            for key in _get_lookup_keys(cell):
                if key in self._class_indices:
                    return self._class_indices[key]
            return math.nan if table.parse_options.is_missing(cell) else -1

        class_indices, _ = cells.parse_values(get_class_index)
        return class_indices

    @cached_property
    def _class_indices(self) -> dict[Any, int]:
        return {
            key: index
            for index, label in enumerate(self.classes or ())
            for key in _get_lookup_keys(convert_to_cell(label))
        }


class TargetInference(NamedTuple):
    """The result of task inference for one target column.

    Attributes:
        target: The inferred schema.
        y: Each row's value or class index, as `Target.parse_cells` returns them.
        reason: Why the task was selected, for the model summary.
    """

    target: Target
    y: Array
    reason: str


def infer_targets(names: Sequence[object], table: Table, task: str | None) -> list[TargetInference]:
    """Infer the schema of each named target column. Multiple targets must all be numeric."""
    target_columns = [cells for name in names for cells in table.require_columns([name])]
    if len(target_columns) == 1:
        return [_infer_single_target(target_columns[0], table, task)]
    if len(set(target_columns)) != len(target_columns) or not target_columns:
        raise ValueError(f"target must name at least one column, without duplicates, got {list(names)}")
    if task is not None and get_choice("task", task, TASKS) != "regression":
        raise ValueError(_MULTI_TARGET_HINT)

    inferences = []
    for cells in target_columns:
        values, parse_errors, column_format = parse_number_column(cells, ColumnFormat(), table)
        if parse_errors:
            raise cells.make_parse_error(parse_errors, _MULTI_TARGET_HINT)
        if np.isnan(values).all():
            check_class_count(cells.name, ())
        if task is None and _has_zero_padded_codes(cells, table) and not (values % 1 > 0).any():
            raise ValueError(
                f"target {cells.name!r} holds zero-padded class codes; pass --task regression to treat them as "
                f"numbers. {_MULTI_TARGET_HINT}"
            )
        inferences.append(TargetInference(Target(cells.name, None, column_format), values, "one of several"))
    return inferences


def check_class_count(name: str, labels: Collection[Any]) -> None:
    """Raise `ValueError` unless the target `name` has between 2 and `MAX_CLASSES` labels."""
    if len(labels) > MAX_CLASSES:
        raise ValueError(f"target {name!r} has {len(labels):,} classes, expected at most {MAX_CLASSES:,} classes")
    if len(labels) == 1:
        raise ValueError(f"target {name!r} has only one class, {list(map(str, labels))}, expected at least 2")
    if len(labels) == 0:
        raise ValueError(f"target {name!r} has no values")


def _infer_single_target(cells: RawColumn, table: Table, task: str | None) -> TargetInference:
    if task is not None:
        task = get_choice("task", task, TASKS)
    values, parse_errors, column_format = parse_number_column(cells, ColumnFormat(), table)
    unique_values = np.unique(values[np.isfinite(values)])
    unique_count = len(unique_values)
    is_integer = not (unique_values % 1).any()
    is_low_cardinality = unique_count <= min(LOW_CARDINALITY_LIMIT, max(2, len(values) / 2))
    is_text = (
        is_text_column(cells, table, parse_errors)
        or not (unique_count or parse_errors)
        or (is_integer and unique_count <= MAX_CLASSES and _has_zero_padded_codes(cells, table))
    )
    if parse_errors and task != "classification" and (task or not is_text):
        is_type_mismatch = next(iter(parse_errors.values())) == NOT_A_NUMBER
        hint = "If the column holds classes, pass --task classification." if is_type_mismatch else ""
        raise cells.make_parse_error(parse_errors, hint)

    is_regression = task == "regression"
    if task is None and not is_text:
        is_regression = not (is_low_cardinality and (is_integer or unique_count == 2))
        if is_integer and (is_low_cardinality or LOW_CARDINALITY_LIMIT < unique_count <= MAX_CLASSES):
            integer_task = infer_integer_task(cells.name, values[~np.isnan(values)])
            if integer_task == "ambiguous":
                raise ValueError(
                    f"the task is ambiguous: target {cells.name!r} has {unique_count} unique integers, from "
                    f"{unique_values[0]:g} to {unique_values[-1]:g}. For counts or measurements, pass "
                    "--task regression; for class codes, pass --task classification"
                )
            is_regression = is_regression or integer_task == "regression"

    if is_regression:
        if not unique_count:
            check_class_count(cells.name, ())
        target = Target(cells.name, None, column_format)
        y = values
        value_type = "integers" if is_integer else "numbers"
        reason = f"it has {unique_count:,} distinct {value_type}; --task classification overrides"
    else:
        numeric_values = None if is_text or parse_errors else values
        target, y = _infer_classes(cells, table, numeric_values, merge_equal_numbers=task is None)
        if is_text:
            reason = "it holds text"
        else:
            reason = f"it has only {unique_count} distinct numbers; --task regression overrides"
    return TargetInference(target, y, "as asked" if task else reason)


def _has_zero_padded_codes(cells: RawColumn, table: Table) -> bool:
    """Return whether the column holds integers that are zero-padded to one length, such as 007 and 120."""
    texts = list(map(format_cell, table.sample_values(cells, MAX_CLASSES)))
    if len(set(map(len, texts))) != 1:
        return False
    padded_count = sum(bool(re.fullmatch(r"0\d+", text)) for text in texts)
    return 20 * padded_count > len(texts)


def _infer_classes(
    cells: RawColumn, table: Table, numeric_values: Array | None, merge_equal_numbers: bool
) -> tuple[Target, Array]:
    """Return a classification target and each row's class index.

    Labels that differ only in case, whitespace or a trailing period are one class. With `merge_equal_numbers`, so
    are labels with equal numeric values.
    """
    cell_counts = Counter(cells.values)
    cell_values = {} if numeric_values is None else dict(zip(cells.values, numeric_values.tolist(), strict=True))
    literal_categories = {"none", *find_literal_categories(cell_counts)}

    def get_class_key(cell: Cell) -> Any:
        # Conversion to a number would drop the leading zeros of 007, and merge long codes.
        is_exact_number = abs(cell_values.get(cell, math.nan)) < _MAX_NUMERIC_LABEL
        if merge_equal_numbers and is_exact_number and not re.match(r"0\d", format_cell(cell)):
            return cell_values[cell]
        return cell if cell in literal_categories else _normalize_label(cell)

    def get_sort_key(cell: Cell) -> tuple[float, str]:
        return np.nan_to_num(cell_values.get(cell, 0), nan=np.inf), format_cell(cell)

    labels = [cell for cell, _ in cell_counts.most_common() if not table.parse_options.is_explicitly_missing(cell)]
    class_keys = {cell: get_class_key(cell) for cell in labels if normalize_category(cell, table, literal_categories)}
    if len(set(class_keys.values())) < 2:
        # A default missing-value marker, such as "-", must be the second class.
        class_keys = {cell: get_class_key(cell) for cell in labels}
    # The most frequent variant of each class is its canonical label.
    canonical_labels = {key: cell for cell, key in reversed(class_keys.items())}
    check_class_count(cells.name, canonical_labels.values())

    merged_labels = [cell for cell, key in class_keys.items() if canonical_labels[key] != cell]
    for cell in merged_labels[:LOW_CARDINALITY_LIMIT]:
        canonical_text = format_cell(canonical_labels[class_keys[cell]])[:60]
        table.warning_log.add(_MERGED_LABEL_WARNING, cells.find_rows([cell]), canonical_text, format_cell(cell))

    sorted_labels = sorted(canonical_labels.values(), key=get_sort_key)
    class_indices = {class_keys[cell]: index for index, cell in enumerate(sorted_labels)}
    target = Target(cells.name, _restore_label_types(cells, sorted_labels))
    y, _ = cells.parse_values(lambda cell: class_indices.get(class_keys.get(cell), math.nan))
    return target, y


def _restore_label_types(cells: RawColumn, labels: list[Cell]) -> list[Any]:
    """Return `labels` as a DataFrame's original values, or as a file's text.

    A file's labels become numbers or booleans only if all have one type and convert back to exactly the same text.
    """
    texts = list(map(format_cell, labels))
    if not isinstance(cells.source, list):
        source_values = dict(zip(cells.values, cells.source.tolist(), strict=True))
        values = [source_values[label] for label in labels]
        values = [value.item() if hasattr(value, "item") else value for value in values]
        return values if all(isinstance(value, str | int | float) for value in values) else texts
    with suppress(ValueError, SyntaxError):
        values = [ast.literal_eval(text) for text in texts if re.fullmatch(r"-?[\d.]{1,18}|True|False", text)]
        if list(map(str, values)) == texts and len(set(map(type, values))) == 1:
            return values
    return texts


def _normalize_label(cell: Cell) -> str:
    return normalize_text(format_cell(cell)).removesuffix(".")


def _get_lookup_keys(cell: Cell) -> list[Any]:
    """Return the keys by which `cell` can match a class label: exact text, normalized text, then numeric value."""
    parsed_values = (parse_number(cell, decimal_separator)[0] for decimal_separator in ".,")
    numeric_keys = [value for value in parsed_values if abs(value) < _MAX_NUMERIC_LABEL]
    # The exact text is wrapped in a tuple so that it cannot collide with another label's normalized text.
    return [(format_cell(cell),), _normalize_label(cell), *numeric_keys[:1]]
