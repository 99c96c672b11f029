"""`encode`, which converts a table to arrays for a custom training loop."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from minigrad import nn, seeding
from minigrad.arrays import Array
from minigrad.nn.mlp import ACTIVATIONS
from minigrad.tabular.ensemble import Ensemble, Member, build_network
from minigrad.tabular.io.options import ParseOptions, ensure_list
from minigrad.tabular.io.readers import TableSource, get_source_path
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.model import TableModel
from minigrad.tabular.predictor import Predictor, TargetModel
from minigrad.tabular.preprocessing.columns import get_numeric_feature_names, get_range_warning_names
from minigrad.tabular.preprocessing.dataset import compute_mean_and_std
from minigrad.tabular.preprocessing.holdout import make_holdout_split
from minigrad.tabular.preprocessing.prepare import PreparedTable, prepare_table
from minigrad.tabular.preprocessing.ranges import record_range_warnings

MIN_ROWS = 10
# The relative sizes of the training set and the test set.
_FOLD_COUNTS = (4, 1)
_VALIDATION_METHOD = "These are the test rows, a random fifth of the table."


def encode(
    table: TableSource,
    target: str,
    *,
    task: str | None = None,
    ignore: Iterable[str] = (),
    numeric: Iterable[str] = (),
    categorical: Iterable[str] = (),
    seed: int = 0,
    **parse_options: Any,
) -> EncodedTable:
    """Read a table as `train` does, and encode it as training and test arrays.

    The rows are shuffled and a fifth is held out, stratified by class and without separating duplicate rows. Numeric
    features are standardized with statistics of the training rows only, and categories are one-hot encoded.

    Args:
        table: A file path or a DataFrame, with at least 10 distinct rows.
        target: The name of the column to predict.
        task: `"classification"` or `"regression"`. By default it is inferred, as in `train`.
        ignore: The names of columns to exclude.
        numeric: The names of columns to treat as numeric.
        categorical: The names of columns to treat as categorical.
        seed: The seed of the shuffle and the split.
        **parse_options: The parsing keywords of `train`, such as `encoding`, `decimal` and `missing`.

    Returns:
        The arrays, with the metadata that describes them.

    Raises:
        ValueError: If `target` is not one column, the table has too few rows, or it cannot be parsed.
    """
    if len(ensure_list(target)) != 1:
        raise ValueError(f"target must be the name of one column, got {target!r}")
    options = ParseOptions(**parse_options)
    prepared_table = prepare_table(table, target, options, task, ignore, numeric, categorical)
    return EncodedTable(prepared_table, options, seed, table)


class EncodedTable:
    """A table as training and test arrays. `tabular.encode` returns one.

    Attributes:
        y: The training targets: indices into `classes`, or float32 values of `(target - centre) / scale`.
        y_test: The test targets, encoded like `y`.
        input_names: A name for each column of `X`.
        target: The name of the target column.
        classes: The class labels as in the table, or None for regression.
        centre: The mean of a regression target over the training rows, or 0 for classification.
        scale: The standard deviation of a regression target over the training rows, or 1 for classification.
        test_rows: Each test row's number in the file, or its DataFrame index.
        accounts: The name of each column of the table, and a description of how it was used.
        notes: The warnings about the rows, such as which were dropped.
    """

    def __init__(
        self, prepared_table: PreparedTable, parse_options: ParseOptions, seed: int, source: TableSource
    ) -> None:
        warning_log = WarningLog()
        rng = seeding.get_generator(seed)
        is_usable = prepared_table.find_usable_rows(0, warning_log)
        dataset = prepared_table.make_dataset().take(is_usable)
        self._split = make_holdout_split(dataset, _FOLD_COUNTS, rng, min_row_count=MIN_ROWS, shuffle=True)
        self._training_set, self._test_set = self._split.subsets
        self._target = prepared_table.targets[0]
        self._columns = prepared_table.columns
        self._missing_markers = list(parse_options.missing)
        self._source_path = get_source_path(source)
        record_range_warnings(
            [self._split.ranges],
            prepared_table.features.numeric,
            get_range_warning_names(self._columns),
            prepared_table.row_labels,
            warning_log,
            outliers_only=True,
        )

        one_hot_names = [
            f"{column.name} is {category or 'missing'}" for column in self._columns for category in column.categories
        ]
        self.input_names = self._split.encoder.get_input_names(get_numeric_feature_names(self._columns), one_hot_names)
        self.target = self._target.name
        self.classes = self._target.classes
        self.centre, self.scale = (0.0, 1.0) if self.classes else compute_mean_and_std(self._training_set.y)
        self.y = self._training_set.encode_targets(self.centre, self.scale)
        self.y_test = self._test_set.encode_targets(self.centre, self.scale)
        row_labels = prepared_table.get_row_labels(is_usable)
        _, test_indices = self._split.row_indices
        self.test_rows = [row_labels[index] for index in test_indices]
        self.accounts = prepared_table.column_summaries
        self.notes = [*prepared_table.notes, *warning_log]

    @cached_property
    def X(self) -> Array:
        """The float32 training inputs, with shape (training rows, `len(input_names)`)."""
        return self._split.encode_inputs(self._training_set)

    @cached_property
    def X_test(self) -> Array:
        """The float32 test inputs, with shape (test rows, `len(input_names)`)."""
        return self._split.encode_inputs(self._test_set)

    def table_model(self, net: nn.MLP) -> TableModel:
        """Wrap a copy of a network in a `TableModel` that preprocesses new tables as this one was preprocessed.

        Args:
            net: An `nn.MLP` without dropout or normalization, trained on `X` and `y`.

        Returns:
            A model whose validation score is computed on the test rows. It has no importance or intervals.

        Raises:
            ValueError: If `net` is not such an MLP, or its input and output widths do not match the table.
        """
        layer_sizes, activation = _infer_architecture(net)
        actual_widths = [layer_sizes[0], layer_sizes[-1]]
        expected_widths = [len(self.input_names), self._target.output_count]
        if actual_widths != expected_widths:
            raise ValueError(f"net's input and output widths must be {expected_widths}, got {actual_widths}")
        network = build_network(net.state_dict(), layer_sizes, activation)
        member = Member(self._split.encoder, network, layer_sizes, activation)
        predictor = Predictor(Ensemble([member], self.centre, self.scale), self._split.ranges)

        accumulator = predictor.create_accumulator()
        outputs = predictor.compute_outputs(self._test_set.features)
        accumulator.add(self._test_set.y, outputs, predictor.decode_outputs(outputs))
        target_model = TargetModel(self._target, predictor, accumulator.compute_score(), _VALIDATION_METHOD)
        return TableModel(
            [target_model], self._columns, self.accounts, self.notes, self._missing_markers, self._source_path
        )


def _infer_architecture(network: nn.MLP) -> tuple[list[int], str]:
    """Return the layer sizes and the activation name, which are all that a model file records of an architecture."""
    linear_layers = [layer for layer in network if isinstance(layer, nn.Linear)] if type(network) is nn.MLP else []
    if linear_layers:
        layer_sizes = [linear_layers[0].in_features, *(layer.out_features for layer in linear_layers)]
        for activation in ACTIVATIONS:
            if repr(nn.MLP(layer_sizes, activation, seed=0)) == repr(network):
                return layer_sizes, activation
    raise ValueError(f"net must be an nn.MLP with no dropout and no norm, got {network!r}")
