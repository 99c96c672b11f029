"""The UCI handwritten digits. See DIGITS_LICENSE.md in this directory for the attribution and the license."""

from pathlib import Path

import numpy as np

from minigrad.arrays import Array
from minigrad.seeding import Seed, get_generator
from minigrad.validation import Range

_MAX_PIXEL_VALUE = 16


def load_digits() -> tuple[Array, Array]:
    """Load the 1,797 UCI handwritten digits, which are included in the package.

    Returns:
        `(X, y)`. `X` has shape `(1797, 64)` and dtype float32: each row is a flattened 8 × 8 image with pixels from 0
        to 1. `y` has shape `(1797,)` and dtype int64, with labels from 0 to 9.
    """
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype=np.float32)
    X = table[:, :-1] / _MAX_PIXEL_VALUE
    y = table[:, -1].astype(np.int64)
    return X, y


def split_digits(test_share: float = 0.25, seed: Seed = 0) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Load the handwritten digits, and split them randomly into a training set and a test set.

    Args:
        test_share: Fraction of the rows in the test set, strictly between 0 and 1.
        seed: Random seed of the split.

    Returns:
        `(X, y), (X_test, y_test)`, in the format of `load_digits`.

    Raises:
        ValueError: `test_share` is not in the interval (0, 1).
    """
    X, y = load_digits()
    test_fraction = Range(0, 1, "()").check("test_share", test_share)
    test_row_count = round(test_fraction * len(X))
    test_indices, train_indices = np.split(get_generator(seed).permutation(len(X)), [test_row_count])
    return (X[train_indices], y[train_indices]), (X[test_indices], y[test_indices])
