"""Encoding of features as network inputs.

A numeric feature is scaled, and also gets a piecewise-linear encoding over quantile bins (Gorishniy, Rubachev and
Babenko, 2022), with which the first layer alone can represent an arbitrary function of that feature. A categorical
feature is one-hot encoded.

Standard scaling uses the mean and the standard deviation, and keeps a linear relation nearly linear. Robust scaling
uses the median and the median absolute deviation, and compresses long tails with asinh.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.tape import Operation
from minigrad.kernels import scalar_math
from minigrad.runtime import jit
from minigrad.runtime.launch import allocate_buffer, launch
from minigrad.tabular.preprocessing.columns import RELATIVE_TOLERANCE, Features
from minigrad.tabular.preprocessing.dataset import sample_indices

# Standard scaling approaches this magnitude asymptotically.
SOFT_CLIP_LIMIT = 5.0
# Z-scores are clipped to this magnitude before either nonlinearity.
MAX_Z_SCORE = 1e6
# Summed over all features.
MAX_BINS = 512
# Limits on rows × inputs: for all inputs, and for those of the bins.
MAX_INPUT_ELEMENTS = 10**9
_MAX_BIN_ELEMENTS = 10**8
_MAX_STATISTICS_ROWS = 50_000


class Encoder(NamedTuple):
    """The fitted parameters that map `Features` to network inputs. The kernel takes the fields in this order.

    Attributes:
        medians: The value that replaces a missing value, for each numeric feature.
        centers: The mean of each numeric feature, or its median with robust scaling.
        scales: The divisor of each numeric feature, which is infinite for a constant.
        bin_features: The index of each bin's numeric feature.
        bin_lower_edges: The value at which each bin's input starts to rise.
        bin_upper_edges: The value at which each bin's input saturates.
        bin_means: The training mean of each bin's input, which is subtracted from it.
        bin_scales: The factor that multiplies each bin's input.
        missing_indicator_features: The indices of the numeric features that get a missing-value indicator.
        category_counts: The number of categories of each categorical feature.
        is_robust: Whether robust scaling is used instead of standard scaling.
    """

    medians: Array
    centers: Array
    scales: Array
    bin_features: Array
    bin_lower_edges: Array
    bin_upper_edges: Array
    bin_means: Array
    bin_scales: Array
    missing_indicator_features: Array
    category_counts: Array
    is_robust: bool = False

    @property
    def width(self) -> int:
        """The number of network inputs per row."""
        one_hot_count = int(self.category_counts.sum())
        return len(self.centers) + len(self.bin_features) + len(self.missing_indicator_features) + one_hot_count

    def __call__(self, features: Features) -> Array:
        """Return the float32 network inputs, with shape (rows, `width`)."""
        return Encode(self).forward(*features.to_kernel_layout())

    def check_size(self, row_count: int) -> None:
        """Raise `ValueError` if encoding `row_count` rows would exceed `MAX_INPUT_ELEMENTS`."""
        if self.width * row_count > MAX_INPUT_ELEMENTS:
            raise ValueError(
                f"the encoded table has {row_count:,} rows of {self.width:,} inputs, expected at most "
                f"{MAX_INPUT_ELEMENTS:,} elements; use fewer rows, or --ignore columns with many categories"
            )

    def get_input_names(self, numeric_names: Sequence[str], one_hot_names: Sequence[str]) -> list[str]:
        """Return a name for each network input."""
        bins = zip(self.bin_features, self.bin_lower_edges, self.bin_upper_edges, strict=True)
        bin_names = [f"{numeric_names[i]} from {lower_edge:g} to {upper_edge:g}" for i, lower_edge, upper_edge in bins]
        indicator_names = [f"{numeric_names[i]} is missing" for i in self.missing_indicator_features]
        return [*numeric_names, *bin_names, *indicator_names, *one_hot_names]


def fit_encoder(
    numeric: Array, category_counts: Sequence[int], bin_count: int = 0, bin_scale: float = 0.0, is_robust: bool = False
) -> Encoder:
    """Fit an encoder on the numeric features of a training set, with at most `bin_count` bins per feature."""
    row_count, feature_count = numeric.shape
    sample_rows = sample_indices(np.arange(row_count), _MAX_STATISTICS_ROWS)
    max_total_bins = min(MAX_BINS, max(128, row_count // 3), _MAX_BIN_ELEMENTS // row_count)
    bin_count = min(bin_count, max_total_bins // max(1, feature_count))

    statistics = []
    bins: list[tuple[float, ...]] = []
    for feature_index, column in enumerate(numeric.T):
        sample_values = column[sample_rows]
        sorted_values = np.sort(sample_values[~np.isnan(sample_values)])
        if len(sample_rows) < row_count and not np.isnan(column).all():
            # Include the extremes, so that a feature does not look constant when the sample misses its rare values.
            sorted_values = np.concatenate([[np.nanmin(column)], sorted_values, [np.nanmax(column)]])
        if not sorted_values.size:
            sorted_values = np.zeros(1)
        statistics.append(_compute_scaling(sorted_values, is_robust))
        bins += [(feature_index, *parameters) for parameters in _compute_bins(sorted_values, bin_count)]

    medians, centers, scales = np.reshape(statistics, (-1, 3)).T.copy()
    bin_features, lower_edges, upper_edges, bin_means = np.reshape(bins, (-1, 4)).T.copy()
    encoder = Encoder(
        medians=medians,
        centers=centers,
        scales=scales,
        bin_features=bin_features.astype(np.int64),
        bin_lower_edges=lower_edges,
        bin_upper_edges=upper_edges,
        bin_means=bin_means,
        bin_scales=np.full(len(bins), bin_scale),
        missing_indicator_features=np.flatnonzero(np.isnan(numeric).any(axis=0)).astype(np.int64),
        category_counts=np.array(category_counts, np.int64),
        is_robust=is_robust,
    )
    encoder.check_size(row_count)
    return encoder


def _compute_scaling(sorted_values: Array, is_robust: bool) -> tuple[float, float, float]:
    """Return the median, center and scale of one feature."""
    median = sorted_values[len(sorted_values) // 2]
    # Dividing by the largest magnitude keeps differences and squares from overflowing.
    magnitude = max(-sorted_values[0], sorted_values[-1], 1e-300)
    normalized_values = sorted_values / magnitude
    if np.ptp(normalized_values) <= RELATIVE_TOLERANCE:
        return median, median, np.inf
    if not is_robust:
        return median, normalized_values.mean() * magnitude, normalized_values.std() * magnitude
    # Values equal to the median are excluded, since they may be the majority of a sparse feature.
    deviations = np.abs(normalized_values - median / magnitude)
    nonzero_deviations = deviations[deviations > RELATIVE_TOLERANCE * abs(median / magnitude) / 2]
    return median, median, np.median(nonzero_deviations) * magnitude


def _compute_bins(sorted_values: Array, max_bin_count: int) -> list[tuple[float, float, float]]:
    """Return the lower edge, upper edge and mean input of each bin.

    The edges are quantiles, or all unique values if there are at most `max_bin_count + 1`.
    """

    def drop_duplicates(values: Array) -> Array:
        return values[np.append(True, values[1:] > values[:-1] + RELATIVE_TOLERANCE * np.abs(values[:-1]))]

    edges = drop_duplicates(sorted_values)
    if len(edges) > max_bin_count + 1:
        quantile_indices = np.linspace(0, len(sorted_values) - 1, max_bin_count + 1).round().astype(int)
        edges = drop_duplicates(sorted_values[quantile_indices])
    if len(edges) <= 2:
        # A single bin would duplicate the scaled feature.
        return []
    sample_values = sorted_values[:: 1 + len(sorted_values) // 1000, None]
    means = np.clip((sample_values - edges[:-1]) / np.diff(edges), 0, 1).mean(axis=0)
    return list(zip(edges[:-1], edges[1:], means, strict=True))


@dataclass(eq=False)
class Encode(Operation):
    """An op that applies an encoder, so that encoding is compiled together with the network."""

    encoder: Encoder
    has_gradient = False

    def forward(self, numeric: Array, category_codes: Array) -> Array:
        """Return the float32 network inputs, with shape (rows, `encoder.width`)."""
        inputs = allocate_buffer((len(numeric), self.encoder.width), np.float32)
        imputed_values = allocate_buffer(self.encoder.centers.shape, np.float64)
        bin_values = allocate_buffer(self.encoder.bin_features.shape, np.float64)
        launch(_encode_rows, (inputs, imputed_values, bin_values, numeric, category_codes, *self.encoder), writes=3)
        return inputs


@jit.kernel
def _encode_rows(
    inputs: Array,
    imputed_values: Array,
    bin_values: Array,
    numeric: Array,
    category_codes: Array,
    medians: Array,
    centers: Array,
    scales: Array,
    bin_features: Array,
    bin_lower_edges: Array,
    bin_upper_edges: Array,
    bin_means: Array,
    bin_scales: Array,
    missing_indicator_features: Array,
    category_counts: Array,
    is_robust: bool,
) -> None:
    """Write each row of `inputs`: scaled features, bins, missing-value indicators, then one-hot categories.

    `imputed_values` and `bin_values` are scratch buffers for one row.
    """
    for row in range(len(inputs)):
        for i in range(imputed_values.size):
            imputed_values[i] = medians[i] if np.isnan(numeric[row, i]) else numeric[row, i]
            z = min(max((imputed_values[i] - centers[i]) / scales[i], -MAX_Z_SCORE), MAX_Z_SCORE)
            if is_robust:
                inputs[row, i] = np.copysign(scalar_math.log(np.float32(abs(z) + np.sqrt(1 + z * z))), z)
            else:
                inputs[row, i] = z / np.sqrt(1 + (z / SOFT_CLIP_LIMIT) ** 2)

        bin_inputs = inputs[row, imputed_values.size :]
        # The gather is a separate loop, so that the next loop vectorizes.
        for i in range(bin_features.size):
            bin_values[i] = imputed_values[np.uint64(bin_features[i])]
        for i in range(bin_features.size):
            fraction = (bin_values[i] - bin_lower_edges[i]) / (bin_upper_edges[i] - bin_lower_edges[i])
            bin_inputs[i] = bin_scales[i] * (min(max(fraction, 0.0), 1.0) - bin_means[i])

        indicators = inputs[row, imputed_values.size + bin_features.size :]
        indicators[:] = 0
        for i in range(missing_indicator_features.size):
            indicators[i] = np.isnan(numeric[row, missing_indicator_features[i]])
        offset = missing_indicator_features.size
        for i in range(category_counts.size):
            if category_codes[row, i] >= 0:
                indicators[offset + category_codes[row, i]] = 1
            offset += category_counts[i]
