"""`TableModel`, a trained model that predicts from raw tables, and `load`."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.display.sections import Displayable, Section
from minigrad.io import storage
from minigrad.io.files import FilePath, is_same_file, write_atomically
from minigrad.io.overwrite import check_output
from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.io.readers import TableSource, read_chunks
from minigrad.tabular.io.table import Table
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.predictor import Predictor, TargetModel
from minigrad.tabular.preprocessing.columns import Column, Features, get_range_warning_names, parse_features
from minigrad.tabular.preprocessing.ranges import record_range_warnings
from minigrad.tabular.preprocessing.target import Target
from minigrad.tabular.serialization import ModelState, deserialize_model, serialize_model
from minigrad.tabular.summary import build_summary_sections


@dataclass(repr=False, eq=False)
class TableModel(Displayable):
    """A trained ensemble together with the preprocessing of its table. `tabular.train` and `tabular.load` return one.

    Printing the model shows how each column was used, the validation scores, suspected target leakage and the
    feature importance.

    Attributes:
        target_models: The predictor and evaluation results of each target.
        columns: The schema of each feature column.
        column_summaries: The name of each column of the training table, and a description of how it was used.
        notes: The warnings from training, such as which rows were dropped.
        missing_markers: The additional missing-value markers of the training table, which also apply in prediction.
        source_path: The path of the training table, which `save` and `export` never overwrite. It is not saved.
    """

    target_models: list[TargetModel]
    columns: list[Column]
    column_summaries: list[tuple[str, str]]
    notes: list[str]
    missing_markers: list[str]
    source_path: Path | None = None

    @property
    def target(self) -> Target:
        """The schema of the first target. With multiple targets, all are regression targets."""
        return self.target_models[0].target

    @property
    def task(self) -> str:
        """`"classification"` or `"regression"`."""
        return self.target.task

    @property
    def classes(self) -> Array:
        """The class labels as in the training table, in the order of the columns of `predict_proba`.

        Labels such as `1` or `True` are numbers or booleans, and text labels have dtype `object`.

        Raises:
            AttributeError: If the model is a regression model.
        """
        labels = self.target.classes
        if labels is None:
            raise AttributeError(f"the regression model for {self.target.name!r} has no classes")
        has_numeric_dtype = {type(label) for label in labels} in ({int}, {float}, {bool})
        return np.array(labels, None if has_numeric_dtype else object)

    @property
    def validation(self) -> Any:
        """The validation `Score`, or None if no rows were held out. With multiple targets, a list of these."""
        scores = [target_model.validation for target_model in self.target_models]
        return scores[0] if len(scores) == 1 else scores

    @property
    def validation_score(self) -> Any:
        """The validation accuracy, from 0 to 1, or the root mean squared error in the target's units.

        With `class_weight="balanced"` it is the balanced accuracy. It is None if no rows were held out. With
        multiple targets, it is an array with one value per target.
        """
        scores = [target_model.validation for target_model in self.target_models]
        values = [None if score is None else score.value for score in scores]
        return values[0] if len(values) == 1 else np.array(values, float)

    @property
    def importance(self) -> dict[str, float]:
        """The permutation importance of each feature column, in descending order and normalized to sum to 1.

        It is proportional to the mean squared change in the predictions when the column is shuffled, on up to 2,000
        held-out rows. Redundant columns divide their importance. With multiple targets, it is the mean over the
        targets. It is empty for a model from `EncodedTable.table_model` or from file format 3 or earlier.
        """
        mean_importance = {
            name: float(np.mean([target_model.importance[name] for target_model in self.target_models]))
            for name in self.target_models[0].importance
        }
        return dict(sorted(mean_importance.items(), key=lambda item: -item[1]))

    def predict(self, table: TableSource, **parse_options: Any) -> Array:
        """Predict the target for each row of a table.

        Columns are matched by name and parsed as in training. A row's prediction does not depend on other rows or on
        unused columns. A file is read in chunks, so it may have any length.

        A number beyond a margin around its training range is clipped, unless the target is linear in that column,
        in which case the prediction is extrapolated. A number over 100 range widths away is treated as missing.
        These cases issue a `UserWarning`, as do an unknown category and a missing value in a column that had none.

        Args:
            table: A file path, a DataFrame, or a dict with one row or with a sequence per column.
            **parse_options: The parsing keywords of `tabular.train`, such as `encoding`, `decimal` and `missing`.

        Returns:
            Class labels or numbers with shape (rows,), or with shape (rows, targets) for multiple targets.

        Raises:
            ValueError: If a feature column is absent or a cell cannot be parsed.
        """
        predictions = self._predict_in_chunks(
            table, parse_options, lambda predictor, _, outputs: predictor.decode_outputs(outputs)
        )
        return predictions if self.target.classes is None else self.classes[predictions]

    def predict_proba(self, table: TableSource, **parse_options: Any) -> Array:
        """Predict the class probabilities for each row of a table. `class_weight` does not affect them.

        Args:
            table: As for `predict`.
            **parse_options: As for `predict`.

        Returns:
            An array with shape (rows, classes), whose columns are in the order of `classes`.

        Raises:
            ValueError: If the model is a regression model, or for the same reasons as `predict`.
        """
        if self.target.classes is None:
            raise ValueError(f"predict_proba requires a classifier, but {self.target.name!r} is a regression target")
        return self._predict_in_chunks(table, parse_options, lambda _predictor, _features, outputs: outputs)

    def predict_interval(self, table: TableSource, coverage: float = 0.9, **parse_options: Any) -> tuple[Array, Array]:
        """Predict a conformal interval for each row of a table.

        An interval always contains the prediction and need not be symmetric. For a non-negative skewed target, its
        lower bound is at least 0. The coverage holds on average over rows distributed like the held-out rows, not
        for each subpopulation and not outside the training range.

        Args:
            table: As for `predict`.
            coverage: The fraction of new rows whose target should lie in the interval. With n held-out rows it can
                be at most (n − 1) / (n + 1), and never over 0.9995.
            **parse_options: As for `predict`.

        Returns:
            `(low, high)`, each with the shape of the result of `predict`.

        Raises:
            ValueError: If the model is a classifier, it has no held-out errors, or `coverage` is out of range.
        """
        self.check_coverage(coverage)

        def compute_bounds(predictor: Predictor, features: Features, outputs: Array) -> Array:
            return np.column_stack(predictor.compute_interval(features, outputs, coverage))

        bounds = self._predict_in_chunks(table, parse_options, compute_bounds)
        return bounds[:, 0].copy(), bounds[:, 1].copy()

    def check_coverage(self, coverage: float) -> None:
        """Raise `ValueError` unless `predict_interval` supports `coverage` for every target."""
        if self.target.classes is not None:
            raise ValueError(
                f"prediction intervals require a regression model, but {self.target.name!r} is a classification target"
            )
        for target_model in self.target_models:
            interval_model = target_model.predictor.interval_model
            if interval_model is None:
                raise ValueError(
                    f"the model has no held-out errors of {target_model.target.name!r} to compute intervals from; "
                    "retrain it with at least 30 rows and 2 folds"
                )
            interval_model.compute_quantiles(coverage)

    def save(self, path: FilePath) -> None:
        """Write the model to a safetensors file, which `tabular.load` and `minigrad predict` read.

        The file reveals some training data: the column names, the class labels, the frequent categories, and the
        extremes and quantiles of the numeric columns.

        Args:
            path: The file to write.

        Raises:
            ValueError: If `path` is the training table.
        """
        if self.source_path is not None and is_same_file(path, self.source_path):
            raise ValueError(f"path {path} is the table that this model was trained on; choose another path")
        state = ModelState(self.target_models, self.columns, self.column_summaries, self.notes, self.missing_markers)
        storage.write_file(path, serialize_model(state))

    def export(self, path: FilePath) -> None:
        """Write the model as an ONNX graph of opset 20. This requires the `onnx` extra.

        The graph includes the feature encoding, the networks, the linear extrapolation and the class weights, but no
        intervals or warnings. Each feature column is an input of shape (rows, 1) with the column's name:

        - A number is float64 in parsed units (12% is 0.12, and a time is in seconds), with NaN for a missing value.
        - A date is float64 days since 1970 in the column's time zone, with NaN for a missing value.
        - A category is a string in any variant that `predict` accepts, with `""` for a missing value.

        The first output, `prediction`, has the shape of the result of `predict`. A classifier has a second output,
        `probabilities`, and lists its `classes` in the file's metadata.

        Args:
            path: The file to write. An existing file is overwritten only if it is a graph that minigrad exported.

        Raises:
            ImportError: If the `onnx` package is not installed.
            ValueError: If a column has no name, or the weights exceed ONNX's limit of 2 GB.
        """
        from minigrad.tabular.export.model import export_onnx

        check_output(path, "onnx", [self.source_path])
        write_atomically(path, export_onnx(self.target_models, self.columns, self.missing_markers))

    def read_chunks(
        self, table: TableSource, warning_log: WarningLog, **parse_options: Any
    ) -> Iterator[tuple[Table, Features]]:
        """Yield each chunk of `table` with its parsed features, and record warnings in `warning_log`."""
        options = ParseOptions(**parse_options)
        options.missing = [*options.missing, *self.missing_markers]
        columns = self.columns
        expected_names = [column.name for column in columns]
        target_ranges = []
        for target_model in self.target_models:
            expected_names.append(target_model.target.name)
            if target_model.predictor.ranges is not None:
                target_ranges.append(target_model.predictor.ranges)
        # Outputs beyond the first prediction column count toward the chunk size.
        extra_column_count = len(self.target.classes or self.target_models[1:])
        for chunk in read_chunks(table, expected_names, options, warning_log, outputs_per_row=extra_column_count):
            features, columns = parse_features(chunk, columns)
            feature_names = get_range_warning_names(columns)
            record_range_warnings(target_ranges, features.numeric, feature_names, chunk.row_labels, warning_log)
            yield chunk, features

    def _predict_in_chunks(
        self,
        table: TableSource,
        parse_options: dict[str, Any],
        postprocess: Callable[[Predictor, Features, Array], Array],
    ) -> Array:
        """Concatenate `postprocess(predictor, features, outputs)` over the chunks. Targets stack on the last axis."""
        warning_log = WarningLog()
        predictors = [target_model.predictor for target_model in self.target_models]
        chunk_results = []
        for _, features in self.read_chunks(table, warning_log, **parse_options):
            results = [
                postprocess(predictor, features, predictor.compute_outputs(features)) for predictor in predictors
            ]
            chunk_results.append(results[0] if len(results) == 1 else np.stack(results, axis=-1))
        for message in warning_log:
            warnings.warn(message, stacklevel=3)
        return np.concatenate(chunk_results)

    def build_sections(self) -> Iterator[Section]:
        """Yield the sections of the printed summary."""
        return build_summary_sections(self.column_summaries, self.notes, self.target_models)


def load(path: FilePath) -> TableModel:
    """Load a table model.

    Args:
        path: A file from `TableModel.save` or `minigrad train`, of the current or any earlier format version.

    Returns:
        The model. One from format 3 or earlier has no feature ranges, prediction intervals or importance.

    Raises:
        ValueError: If the file is corrupt, is not a table model, or has a newer format version.
    """
    with storage.open_contents(path) as contents:
        return TableModel(*deserialize_model(contents))
