"""The geometry, noise and argument validation of the synthetic datasets."""

import numpy as np
import pytest

from minigrad import datasets

GENERATORS = [datasets.spiral, datasets.circles, datasets.xor, datasets.moons, datasets.curve]


def test_noiseless_points_satisfy_generating_equations():
    X, y = datasets.spiral(noise=0)
    angle = 1.5 * np.pi * np.hypot(*X.T) + np.pi * y
    np.testing.assert_allclose(X / np.hypot(*X.T)[:, None], np.c_[np.cos(angle), np.sin(angle)], atol=1e-5)
    X, y = datasets.circles(noise=0)
    np.testing.assert_allclose(np.hypot(*X.T), np.where(y, 0.7, 1.7), atol=1e-6)
    X, y = datasets.xor(noise=0)
    assert ((X[:, 0] < 0) ^ (X[:, 1] < 0)).tolist() == y.tolist()
    X, y = datasets.moons(noise=0)
    np.testing.assert_allclose(np.hypot(*(X - np.where(y[:, None], [0.65, 0.3], [-0.65, -0.3])).T), 1.3, atol=1e-6)
    X, y = datasets.curve(noise=0)
    np.testing.assert_allclose(y, np.sin(3 * X[:, 0]) + X[:, 0] / 2, atol=1e-6)


@pytest.mark.parametrize("generate_dataset", GENERATORS)
def test_noise_sets_standard_deviation_and_seed_determines_points(generate_dataset):
    noisy_index = 1 if generate_dataset is datasets.curve else 0  # curve adds noise to y, and the others to X.
    clean_dataset = generate_dataset(4000, 0, seed=3)
    noisy_dataset = generate_dataset(4000, 0.3, seed=3)
    assert np.std(noisy_dataset[noisy_index] - clean_dataset[noisy_index]) == pytest.approx(0.3, rel=0.05)
    np.testing.assert_array_equal(noisy_dataset[1 - noisy_index], clean_dataset[1 - noisy_index])
    assert not np.array_equal(generate_dataset(seed=0)[0], generate_dataset(seed=1)[0])


@pytest.mark.parametrize(
    ("arguments", "message"), [({"rows": 0}, "rows"), ({"noise": -1}, "noise"), ({"seed": 0.5}, "seed")]
)
def test_spiral_rejects_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        datasets.spiral(**arguments)
