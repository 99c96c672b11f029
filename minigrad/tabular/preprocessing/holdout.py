"""A random holdout split, with clipping and encoding fitted on its training subset."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.tabular.preprocessing.dataset import Dataset
from minigrad.tabular.preprocessing.encoder import Encoder, fit_encoder
from minigrad.tabular.preprocessing.ranges import FeatureRanges, clip_dataset
from minigrad.tabular.preprocessing.splitting import assign_folds, compute_split_groups


class HoldoutSplit(NamedTuple):
    """The subsets of a dataset, and the transforms that were fitted on the first.

    Attributes:
        subsets: The training subset, followed by the held-out subsets. Their features are not clipped.
        row_indices: For each subset, the indices of its rows in the full dataset.
        ranges: The feature ranges of the training subset.
        encoder: An encoder with standard scaling and no bins.
    """

    subsets: list[Dataset]
    row_indices: list[Array]
    ranges: FeatureRanges
    encoder: Encoder

    def encode_inputs(self, subset: Dataset) -> Array:
        """Clip and encode the features of `subset`, and return float32 network inputs."""
        return self.encoder(self.ranges.clip_features(subset.features))


def make_holdout_split(
    dataset: Dataset, fold_counts: Sequence[int], rng: np.random.Generator, *, min_row_count: int, shuffle: bool = False
) -> HoldoutSplit:
    """Split `dataset`, stratified by class and without separating duplicate rows.

    Args:
        dataset: The rows to split.
        fold_counts: The relative size of each subset, training first. `(3, 1, 1)` gives 60%, 20% and 20%.
        rng: The source of randomness.
        min_row_count: The minimum number of distinct rows.
        shuffle: Whether to shuffle the rows within each subset.

    Raises:
        ValueError: If `dataset` has fewer than `min_row_count` distinct rows.
    """
    split_groups = compute_split_groups(dataset)
    group_count = split_groups.max() + 1
    if group_count < min_row_count:
        raise ValueError(
            f"the table requires at least {min_row_count} distinct rows to split into {len(fold_counts)} subsets, "
            f"got {group_count}"
        )
    order = rng.permutation(len(dataset)) if shuffle else np.arange(len(dataset))
    fold_indices = assign_folds(dataset, split_groups, sum(fold_counts), rng)
    subset_indices = np.repeat(np.arange(len(fold_counts)), fold_counts)[fold_indices[order]]
    row_indices = [order[subset_indices == index] for index in range(len(fold_counts))]
    subsets = [dataset.take(indices) for indices in row_indices]

    ranges, clipped_subset = clip_dataset(subsets[0])
    encoder = fit_encoder(clipped_subset.features.numeric, dataset.category_counts)
    return HoldoutSplit(subsets, row_indices, ranges, encoder)
