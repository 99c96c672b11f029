"""The numeric training data for one target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.preprocessing.columns import Features

_MAX_ELEMENTS_PER_CHUNK = 2**18


@dataclass(frozen=True)
class Dataset:
    """The features and values of one target.

    Attributes:
        features: The parsed features of each row.
        category_counts: The number of categories of each categorical column.
        y: Each row's target value or class index.
        class_count: The number of classes, or None for regression.
        sample_weights: Each row's weight, which must be positive.
        groups: Each row's group ID. The rows of one group are never split between folds.
        date_indices: The index of each date in `features.numeric`.
    """

    features: Features
    category_counts: Sequence[int]
    y: Array
    class_count: int | None
    sample_weights: Array | None = None
    groups: Array | None = None
    date_indices: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.y)

    def take(self, selection: Array) -> Dataset:
        """Return the rows in `selection`, which is an array of indices or a boolean mask."""
        if selection.dtype == bool and selection.all():
            return self
        return replace(
            self,
            features=self.features.take(selection),
            y=self.y[selection],
            sample_weights=None if self.sample_weights is None else self.sample_weights[selection],
            groups=None if self.groups is None else self.groups[selection],
        )

    @property
    def has_skewed_target(self) -> bool:
        """Whether the target is a non-negative, right-skewed regression target, such as a count or a price."""
        return not self.class_count and is_nonnegative_skewed(self.y)

    def compute_target_scaling(self) -> tuple[float, float]:
        """Return the center and scale that standardize a regression target, or (0, 1) for classification.

        A skewed target is not centered, so that it stays non-negative for a log link.
        """
        if self.class_count:
            return 0.0, 1.0
        mean, std = compute_mean_and_std(self.y)
        center = 0.0 if self.has_skewed_target else mean
        return center, std

    def encode_targets(self, center: float, scale: float) -> Array:
        """Return the training targets: integer class indices, or `(y - center) / scale` as float32."""
        if self.class_count:
            return self.y.astype(np.intp)
        return (self.y / scale - center / scale).astype(np.float32)


def is_nonnegative_skewed(y: Array) -> bool:
    """Return whether `y` is non-negative, and either concentrated near 0 or long-tailed."""
    if y.min() < 0:
        return False
    mean, std = compute_mean_and_std(y)
    if std > 0.7 * mean > 0:
        return True
    return std > mean / 4 and bool((((y - mean) / std) ** 3).mean() > 1)


def compute_mean_and_std(values: Array) -> tuple[float, float]:
    """Return the mean and the standard deviation, which is replaced by a small positive value for a constant."""
    # Dividing by the largest magnitude keeps the squares from overflowing.
    magnitude = np.abs(values).max() or 1.0
    mean = (values / magnitude).mean() * magnitude
    std = (values / magnitude).std() * magnitude or 1e-9 * magnitude
    return float(mean), float(std)


def sample_indices(indices: Array, max_count: int) -> Array:
    """Return a deterministic random sample of at most `max_count` of `indices`, in shuffled order."""
    sample_size = min(max_count, len(indices))
    return indices[np.random.default_rng(0).choice(len(indices), sample_size, replace=False)]


def split_into_chunks(indices: Array, elements_per_index: int) -> Iterator[Array]:
    """Yield consecutive chunks of `indices`, sized to bound an array with `elements_per_index` elements per index."""
    chunk_size = max(1, _MAX_ELEMENTS_PER_CHUNK // elements_per_index)
    for start in range(0, len(indices), chunk_size):
        yield indices[start : start + chunk_size]
