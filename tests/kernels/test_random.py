"""The distribution of the random number kernels."""

import numpy as np
from scipy import stats

from minigrad.kernels.random import fill_permutation


def test_fill_permutation_is_uniform(rng):
    permutations = np.empty((12_000, 4), np.int64)
    for permutation, seed in zip(permutations, rng.bit_generator.random_raw(len(permutations)), strict=True):
        fill_permutation(permutation, seed)
    assert (np.sort(permutations) == np.arange(4)).all()
    _, counts = np.unique(permutations, axis=0, return_counts=True)
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.001
