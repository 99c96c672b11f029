"""scikit-learn estimators that train the ensemble of `tabular.train`. They require the `sklearn` extra."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

try:
    from scipy import sparse
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_consistent_length, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError('minigrad.estimators requires scikit-learn 1.6 or later: pip install ".[sklearn]"') from error

from minigrad import optim
from minigrad.arrays import Array
from minigrad.tabular.io.limits import MAX_CELLS_PER_CHUNK
from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.io.readers import read_chunks, read_table
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.predictor import Predictor
from minigrad.tabular.preprocessing.column_inference import infer_schema
from minigrad.tabular.preprocessing.columns import (
    MISSING_VALUE_WARNING,
    Column,
    Features,
    get_category_counts,
    get_date_indices,
    get_range_warning_names,
    parse_features,
)
from minigrad.tabular.preprocessing.dataset import Dataset
from minigrad.tabular.preprocessing.encoder import MAX_INPUT_ELEMENTS
from minigrad.tabular.preprocessing.outliers import find_target_outliers
from minigrad.tabular.preprocessing.ranges import record_range_warnings
from minigrad.tabular.preprocessing.target import check_class_count
from minigrad.tabular.training.class_weights import ClassWeight, compute_class_weights
from minigrad.tabular.training.config import Recipe
from minigrad.tabular.training.cross_validation import EnsembleTrainer
from minigrad.tabular.training.pipeline import fit_predictor
from minigrad.train.data import validate_sample_weight
from minigrad.train.objective import Loss

__all__ = ["MLPClassifier", "MLPRegressor"]

_CHECK_ARRAY_OPTIONS = {"dtype": np.float64, "accept_sparse": "csr", "ensure_all_finite": "allow-nan"}


@dataclasses.dataclass(repr=False, eq=False)
class _BaseMLP(BaseEstimator):
    """The parameters, input validation, training and inference of both estimators."""

    hidden_layer_sizes: Sequence[int] | int | None = None
    _: dataclasses.KW_ONLY
    activation: str | None = None
    dropout: float | None = None
    optimizer: str | type[optim.Optimizer] | None = None
    lr: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    loss: str | Loss | None = None
    folds: int = Recipe.folds
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _validate_fit_arguments(
        self, X: Any, y: Any, sample_weight: ArrayLike | None
    ) -> tuple[Any, Array, Array | None]:
        if y is None:
            # scikit-learn's estimator checks require this wording.
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        X = self._validate_features(X, reset=True)
        if self.__sklearn_tags__().target_tags.multi_output:
            y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        else:
            y = column_or_1d(y, warn=True)
        check_consistent_length(X, y)
        sample_weights = None if sample_weight is None else validate_sample_weight(sample_weight, len(y))
        if sample_weights is not None and not sample_weights.any():
            raise ValueError("sample_weight must be above 0 for at least one row, got all zeros")
        return X, y, sample_weights

    def _validate_features(self, X: Any, reset: bool) -> Any:
        if isinstance(X, pd.DataFrame):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        if not reset and self.columns_ is not None:
            # The estimator was fitted on a DataFrame, so `X` may contain text.
            X = X.toarray() if sparse.issparse(X) else X
            return pd.DataFrame(validate_data(self, X, reset=False, dtype=None, ensure_all_finite="allow-nan"))
        return validate_data(self, X, reset=reset, **_CHECK_ARRAY_OPTIONS)

    def _build_trainer(self) -> EnsembleTrainer:
        layers = self.hidden_layer_sizes
        recipe = Recipe(
            layers=[layers] if isinstance(layers, int | np.integer) else layers,
            activation=self.activation,
            dropout=self.dropout,
            optimizer=self.optimizer,
            lr=self.lr,
            weight_decay=self.weight_decay,
            batch_size=self.batch_size,
            epochs=self.epochs,
            loss=self.loss,
            folds=self.folds,
        )
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        return EnsembleTrainer(recipe, int(seed))

    def _fit_predictors(
        self,
        X: Any,
        targets: Array,
        class_count: int | None,
        sample_weights: Array | None,
        class_weights: list[float] | None = None,
    ) -> None:
        """Train one predictor per target. `targets` has shape (targets, rows)."""
        trainer = self._build_trainer()
        columns: list[Column] | None = None
        if isinstance(X, pd.DataFrame):
            table = read_table(X, [], ParseOptions())
            # The caller selected the features, so no numeric column is dropped as an ID.
            numeric_columns = [cells for cells in table.columns if cells.kind in "iuf"]
            schema = infer_schema(table, table.columns, numeric=numeric_columns)
            columns = schema.columns
            features = schema.features
            self._column_names = [cells.name for cells in table.columns]
            for cells in schema.dropped_columns:
                warnings.warn(f"The column {cells.name!r} is {schema.summaries[cells]}.", stacklevel=3)
        else:
            features = _make_dense_features(X)
            self._feature_has_missing = np.isnan(features.numeric).any(axis=0)

        category_counts = get_category_counts(columns or [])
        date_indices = get_date_indices(columns or [])
        warning_log = WarningLog()
        predictors = []
        for y in targets:
            row_indices = np.arange(len(y)) if sample_weights is None else np.flatnonzero(sample_weights)
            if not class_count:
                row_indices = row_indices[~find_target_outliers(y[row_indices], "y", row_indices.tolist(), warning_log)]
            dataset = Dataset(features, category_counts, y, class_count, sample_weights, date_indices=date_indices)
            predictors.append(fit_predictor(dataset.take(row_indices), trainer, class_weights)[0])
        self.columns_ = columns
        self.predictors_ = predictors
        for message in warning_log:
            warnings.warn(message, stacklevel=3)

    def _iterate_feature_chunks(self, X: Any, warning_log: WarningLog) -> Iterator[Features]:
        """Yield the features of `X` in chunks, and record warnings for outliers and unexpected missing values."""
        ranges = [predictor.ranges for predictor in self.predictors_ if predictor.ranges is not None]
        if self.columns_ is not None:
            names = get_range_warning_names(self.columns_)
            for chunk in read_chunks(X.set_axis(self._column_names, axis=1), [], ParseOptions(), warning_log):
                features, _ = parse_features(chunk, self.columns_)
                yield features
                record_range_warnings(
                    ranges, features.numeric, names, chunk.row_labels, warning_log, outliers_only=True
                )
            return

        X = check_array(X, **_CHECK_ARRAY_OPTIONS)
        row_count, feature_count = X.shape
        feature_names = [f"x{index}" for index in range(feature_count)]
        chunk_size = max(1, MAX_CELLS_PER_CHUNK // feature_count)
        for start in range(0, row_count, chunk_size):
            features = _make_dense_features(X[start : start + chunk_size])
            yield features
            row_labels = range(start, start + chunk_size)
            record_range_warnings(ranges, features.numeric, feature_names, row_labels, warning_log, outliers_only=True)
            is_unexpected_nan = np.isnan(features.numeric) & ~self._feature_has_missing
            for index in np.flatnonzero(is_unexpected_nan.any(axis=0)):
                missing_rows = start + np.flatnonzero(is_unexpected_nan[:, index])
                warning_log.add(MISSING_VALUE_WARNING, missing_rows.tolist(), feature_names[index])

    def _predict_targets(
        self, X: Any, postprocess: Callable[[Predictor, Array], Array] = Predictor.decode_outputs
    ) -> Array:
        """Return `postprocess(predictor, outputs)` for each target, with shape (targets, rows, ...)."""
        check_is_fitted(self, "predictors_")
        X = self._validate_features(X, reset=False)
        warning_log = WarningLog()
        chunk_results = [
            [postprocess(predictor, predictor.compute_outputs(features)) for predictor in self.predictors_]
            for features in self._iterate_feature_chunks(X, warning_log)
        ]
        for message in warning_log:
            warnings.warn(message, stacklevel=3)
        return np.concatenate(chunk_results, axis=1)


def _make_dense_features(X: Any) -> Features:
    """Return an array or a sparse matrix as numeric features. Network inputs are dense, so zeros count as elements."""
    row_count, feature_count = X.shape
    if sparse.issparse(X):
        if row_count * feature_count > MAX_INPUT_ELEMENTS:
            raise ValueError(
                f"X has shape {row_count:,} × {feature_count:,}, expected at most {MAX_INPUT_ELEMENTS:,} elements "
                "including zeros"
            )
        X = X.toarray()
    return Features(X, np.empty((row_count, 0), np.int16))


@dataclasses.dataclass(repr=False, eq=False)
class MLPClassifier(ClassifierMixin, _BaseMLP):
    """A scikit-learn classifier that trains the ensemble of small MLPs of `tabular.train`.

    `X` may be an array with NaN for missing values, a sparse matrix or a DataFrame. Numeric features are scaled and
    imputed. A DataFrame may also have categorical and date columns, and none of its numeric columns is dropped as an
    ID. A dropped column and an outlier issue a warning, but a value that is only outside the training range does not.

    The estimator passes scikit-learn's estimator checks, except that a sample weight of 2 does not give exactly the
    same model as a repeated row. For each parameter up to `loss`, None keeps the default of `tabular.Recipe`.

    Args:
        hidden_layer_sizes: The widths of the hidden layers. An integer gives one hidden layer.
        activation: The name of the activation function.
        dropout: The dropout probability of the hidden units.
        optimizer: An optimizer's class or name.
        lr: The peak learning rate.
        weight_decay: The weight decay.
        batch_size: The number of rows per step.
        epochs: The number of passes over the training rows.
        loss: A function, or `"cross_entropy"`.
        folds: The number of cross-validation folds. 1 trains on every row.
        random_state: An integer seed, a `RandomState` or None. The default is 0.
        class_weight: `"balanced"`, or a dict from label to weight. It affects `predict`, but not `predict_proba`.

    Attributes:
        classes_: The sorted class labels, set by `fit`.
    """

    class_weight: ClassWeight = dataclasses.field(default=None, kw_only=True)

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train the ensemble.

        Args:
            X: The features, with shape (rows, features). Rows × network inputs may be at most 1,000 million.
            y: The class labels, with shape (rows,) and from 2 to 1,000 classes.
            sample_weight: A non-negative weight for each row. Rows with weight 0 are dropped.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a parameter is invalid, a label is missing, or all sample weights are 0.
        """
        X, y, sample_weights = self._validate_fit_arguments(X, y, sample_weight)
        is_missing = pd.isna(y)
        if is_missing.any():
            raise ValueError(f"y has a missing label (None or NaN) in row {is_missing.argmax()}")
        check_classification_targets(y)
        classes, class_indices = np.unique(y, return_inverse=True)
        check_class_count("y", classes)
        class_weights = compute_class_weights(self.class_weight, classes.tolist(), class_indices, sample_weights)
        self._fit_predictors(X, class_indices[None], len(classes), sample_weights, class_weights)
        self.classes_ = classes
        return self

    def predict_proba(self, X: Any) -> Array:
        """Predict the class probabilities.

        Args:
            X: The features, with the same columns as in `fit`.

        Returns:
            An array with shape (rows, classes), whose columns are in the order of `classes_`.
        """
        return self._predict_targets(X, lambda _, probabilities: probabilities)[0]

    def predict(self, X: Any) -> Array:
        """Predict the class with the largest product of class weight and probability.

        Args:
            X: The features, with the same columns as in `fit`.

        Returns:
            The class labels, with shape (rows,).
        """
        class_indices = self._predict_targets(X)[0]
        return self.classes_[class_indices]


class MLPRegressor(RegressorMixin, _BaseMLP):
    """A scikit-learn regressor that trains the ensemble of small MLPs of `tabular.train`, for one or more targets.

    It accepts the same inputs as `MLPClassifier`, and has the same parameters except for `class_weight`. Its `loss`
    is a function, or `"mse"`, `"l1"` or `"huber"`.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train one ensemble per target. Rows whose target is an extreme outlier are dropped with a warning.

        Args:
            X: The features, with shape (rows, features). Rows × network inputs may be at most 1,000 million.
            y: The finite targets, with shape (rows,) or (rows, targets).
            sample_weight: A non-negative weight for each row. Rows with weight 0 are dropped.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: If a parameter is invalid, a target is not finite, or all sample weights are 0.
        """
        X, y, sample_weights = self._validate_fit_arguments(X, y, sample_weight)
        self._fit_predictors(X, y.reshape(len(y), -1).T, None, sample_weights)
        return self

    def predict(self, X: Any) -> Array:
        """Predict the targets.

        Args:
            X: The features, with the same columns as in `fit`.

        Returns:
            An array with shape (rows, targets), or (rows,) for a single target, as in scikit-learn's `MLPRegressor`.
        """
        predictions = self._predict_targets(X)
        return predictions[0] if len(predictions) == 1 else predictions.T.copy()
