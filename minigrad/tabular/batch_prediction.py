"""Streams predictions for a table of any length to CSV that is safe to open in a spreadsheet."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TextIO

import numpy as np

from minigrad.arrays import Array
from minigrad.display.formatting import escape_unprintable
from minigrad.tabular.io.numbers import is_number
from minigrad.tabular.io.readers import TableSource
from minigrad.tabular.io.table import Table, format_cell
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.model import TableModel
from minigrad.tabular.predictor import TargetModel
from minigrad.tabular.preprocessing.columns import Features
from minigrad.tabular.summary import format_class_metrics

# For each target: the model's outputs, followed by the lower and upper interval bounds if they were requested.
type _ChunkResults = list[list[Array]]

_MAX_PENDING_CHUNKS = 3
# Decimal places of a probability, and of a regression prediction in units of the target's scale.
_DECIMAL_PLACES = 6

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NON_FORMULA_PATTERN = re.compile(r"-+|[-+][\d.,]+")
_NON_NUMERIC_MINUS_LINE_PATTERN = re.compile(r"\n-(?![\d.,]+(?:e[-+]?\d+)?\n)")
_CSV_SPECIAL_CHARACTER_PATTERN = re.compile(r'[,"\r\n]')


def write_predictions(
    file: TextIO, model: TableModel, source: TableSource, coverage: float | None = None, **parse_options: Any
) -> list[str]:
    """Write each row of `source` with its predictions to `file` as CSV, one chunk at a time.

    `coverage` adds prediction intervals with that coverage probability. Returns the messages for the user: the row
    warnings, followed by the score of each target that `source` contains.
    """
    if coverage is not None:
        model.check_coverage(coverage)
    warning_log = WarningLog()
    scorers = [_TargetScorer(target_model) for target_model in model.target_models]

    def predict_chunk(features: Features) -> _ChunkResults:
        results = []
        for target_model in model.target_models:
            outputs = target_model.predictor.compute_outputs(features)
            bounds = () if coverage is None else target_model.predictor.compute_interval(features, outputs, coverage)
            results.append([outputs, *bounds])
        return results

    written_row_count = 0
    try:
        chunks = model.read_chunks(source, warning_log, **parse_options)
        for chunk_index, (chunk, results) in enumerate(_predict_in_background(predict_chunk, chunks)):
            if chunk_index == 0:
                _write_header(file, model, chunk, has_intervals=coverage is not None)
            _write_rows(file, model, chunk, results)
            file.flush()
            written_row_count += len(chunk.row_labels)
            for scorer, target_results in zip(scorers, results, strict=True):
                scorer.add_chunk(chunk, target_results[0])
    except (ValueError, OSError) as error:
        if not written_row_count or isinstance(error, BrokenPipeError):
            raise
        raise ValueError(f"{error}\nThe output is incomplete: it stops after {written_row_count:,} rows.") from None

    messages = list(warning_log)
    for scorer in scorers:
        messages += scorer.format_messages(include_target_name=len(scorers) > 1)
    return messages


class _TargetScorer:
    """Accumulates the score of one target over the chunks that contain its column."""

    def __init__(self, target_model: TargetModel) -> None:
        self._target_model = target_model
        self._accumulator = target_model.predictor.create_accumulator()
        self._error_message: str | None = None

    def add_chunk(self, chunk: Table, outputs: Array) -> None:
        if self._error_message is not None:
            return
        target = self._target_model.target
        try:
            column = chunk.find_column(target.name)
            if column is not None:
                # The hints are copied so that the target's number format cannot affect the parsing of the inputs.
                y_true = target.parse_cells(column, replace(chunk, format_hints=replace(chunk.format_hints)))
                self._accumulator.add(y_true, outputs, self._target_model.predictor.decode_outputs(outputs))
        except ValueError as error:  # the predictions do not depend on the target column, so they remain valid
            self._error_message = f"No score: {error}"

    def format_messages(self, include_target_name: bool) -> list[str]:
        if self._error_message is not None:
            return [self._error_message]
        score = self._accumulator.compute_score()
        if score is None:
            return []
        target = self._target_model.target
        title = f"Score for {target.name!r}" if include_target_name else "Score"
        messages = [f"{title}: {score}.", *score.format_probability_metrics()]
        for label, _, recall, precision, _ in format_class_metrics(score, target.classes or ()):
            messages.append(f"{label}: recall {recall}, precision {precision}.")
        return messages


def _predict_in_background(
    predict_chunk: Callable[[Features], _ChunkResults], chunks: Iterator[tuple[Table, Features]]
) -> Iterator[tuple[Table, _ChunkResults]]:
    """Run `predict_chunk` on a worker thread, while this thread writes earlier chunks and reads later ones."""
    pending_chunks = deque[tuple[Table, Future[_ChunkResults]]]()
    read_error = None
    with ThreadPoolExecutor(1) as executor:
        try:
            for chunk, features in chunks:
                pending_chunks.append((chunk, executor.submit(predict_chunk, features)))
                if len(pending_chunks) > _MAX_PENDING_CHUNKS:
                    oldest_chunk, future = pending_chunks.popleft()
                    yield oldest_chunk, future.result()
        except (ValueError, OSError) as error:  # the preceding chunks are valid, so they are yielded first
            read_error = error
        for chunk, future in pending_chunks:
            yield chunk, future.result()
    if read_error is not None:
        raise read_error


def _write_header(file: TextIO, model: TableModel, table: Table, has_intervals: bool) -> None:
    input_names = [column.name for column in table.columns]
    prefixes = ["prediction"]
    if len(model.target_models) > 1:
        prefixes = [f"prediction_{target_model.target.name}" for target_model in model.target_models]
    suffixes = ("", "_low", "_high") if has_intervals else ("",)
    output_names = [prefix + suffix for prefix in prefixes for suffix in suffixes]
    output_names += [f"probability_{label}" for label in model.target.classes or ()]
    while set(input_names).intersection(output_names):
        output_names = [f"new_{name}" for name in output_names]
    file.write(",".join(_escape_cells([*input_names, *output_names], file)) + "\n")


def _write_rows(file: TextIO, model: TableModel, table: Table, results: _ChunkResults) -> None:
    """Write each row's original cells, then each prediction, followed by its interval or its class probabilities."""
    if table.csv_lines is not None:
        output_columns = [list(map(escape_unprintable, table.csv_lines)) if file.isatty() else table.csv_lines]
    else:
        to_string = str if table.delimiter else format_cell
        output_columns = [_escape_cells(map(to_string, column.values), file) for column in table.columns]
    for target_model, target_results in zip(model.target_models, results, strict=True):
        classes = target_model.target.classes
        if classes is None:
            scale_exponent = math.floor(math.log10(target_model.predictor.ensemble.target_scale))
            decimal_places = max(0, _DECIMAL_PLACES - scale_exponent)
            output_columns += [_format_numbers(values, decimal_places) for values in target_results]
        else:
            probabilities = target_results[0]
            labels = np.array(_escape_cells(map(str, classes), file), object)
            output_columns.append(labels[target_model.predictor.decode_outputs(probabilities)].tolist())
            output_columns.append(_format_probabilities(probabilities))
    file.write("\n".join([*map(",".join, zip(*output_columns, strict=True)), ""]))


def _format_numbers(values: Array, decimal_places: int) -> list[str]:
    """Format `values` with a single `%` operation, which is faster than one per value."""
    template = f"%.{decimal_places}f " * len(values)
    return (template % tuple(values.tolist())).split()


def _format_probabilities(probabilities: Array) -> list[str]:
    """Return each row of `probabilities` as comma-separated text.

    Computing one digit of all values at a time is several times faster than formatting each value.
    """
    scaled_probabilities = np.rint(probabilities * 10**_DECIMAL_PLACES).astype(np.int32)
    # Layout of one value: the integer digit, ".", the fractional digits, and "," or a newline.
    characters = np.empty((*probabilities.shape, _DECIMAL_PLACES + 3), np.uint8)
    for digit_index in (*range(_DECIMAL_PLACES + 1, 1, -1), 0):
        scaled_probabilities, characters[..., digit_index] = np.divmod(scaled_probabilities, 10)
    characters += ord("0")
    characters[..., 1] = ord(".")
    characters[..., -1] = ord(",")
    characters[:, -1, -1] = ord("\n")
    return characters.tobytes().decode().splitlines()


def _escape_cells(cells: Iterable[str], file: TextIO) -> list[str]:
    """Escape formulas, apply CSV quoting and, if `file` is a terminal, escape control characters."""
    cells = list(cells)
    is_terminal = file.isatty()
    # Most columns need at most quoting, which one scan of their concatenated text detects.
    column_text = "\n".join(["", *cells, ""])
    if not is_terminal and not _needs_escaping(column_text, len(cells)):
        if "," not in column_text:
            return cells
        return [f'"{cell}"' if "," in cell else cell for cell in cells]

    escaped_cells = {}
    for cell in set(cells):
        escaped_cell = _escape_formula(cell)
        escaped_cells[cell] = _quote_cell(escape_unprintable(escaped_cell) if is_terminal else escaped_cell)
    return list(map(escaped_cells.__getitem__, cells))


def _needs_escaping(column_text: str, cell_count: int) -> bool:
    """Return whether the newline-enclosed cells in `column_text` may contain a formula, a quote or a line break."""
    return (
        any(character in column_text for character in '"\r\t=@')
        or column_text.count("\n") != cell_count + 1
        or ("+" in column_text and "\n+" in column_text)  # the single-character search is faster, so it runs first
        or _NON_NUMERIC_MINUS_LINE_PATTERN.search(column_text) is not None
    )


def _escape_formula(cell: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `cell` as a formula. Numbers are unchanged."""
    if not cell.startswith(_FORMULA_PREFIXES) or _SIGNED_NON_FORMULA_PATTERN.fullmatch(cell) or is_number(cell):
        return cell
    return f"'{cell}"


def _quote_cell(cell: str) -> str:
    if _CSV_SPECIAL_CHARACTER_PATTERN.search(cell):
        return '"' + cell.replace('"', '""') + '"'
    return cell
