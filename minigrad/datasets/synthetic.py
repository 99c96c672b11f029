"""Synthetic datasets with one or two features, so that a model's predictions can be plotted."""

import numpy as np

from minigrad.arrays import Array
from minigrad.seeding import Seed, get_generator
from minigrad.validation import NON_NEGATIVE, check_integer


def spiral(rows: int = 300, noise: float = 0.1, seed: Seed = 0) -> tuple[Array, Array]:
    """Generate two interleaved spiral arms of 1.5 turns, one per class.

    Args:
        rows: Number of points, at least 1.
        noise: Standard deviation of the Gaussian noise that is added to each coordinate.
        seed: Random seed.

    Returns:
        `(X, y)`. `X` has shape `(rows, 2)` and dtype float32, with values from about −2 to 2. `y` has shape `(rows,)`
        and dtype int64, with alternating labels 0 and 1.

    Raises:
        ValueError: `rows` is not a positive integer, or `noise` is negative.
    """
    rng, y = _create_rng_and_labels(rows, noise, seed)
    relative_radius = np.sqrt(rng.uniform(0.01, 1, rows))  # The square root makes the density along an arm uniform.
    points = _convert_polar_to_cartesian(2 * relative_radius, 3 * np.pi * relative_radius + np.pi * y)
    return _add_noise(points, noise, rng), y


def circles(rows: int = 300, noise: float = 0.1, seed: Seed = 0) -> tuple[Array, Array]:
    """Generate two concentric circles: class 0 at radius 1.7, and class 1 at radius 0.7.

    Args:
        rows: Number of points, at least 1.
        noise: Standard deviation of the Gaussian noise that is added to each coordinate.
        seed: Random seed.

    Returns:
        `(X, y)`. `X` has shape `(rows, 2)` and dtype float32, with values from about −2 to 2. `y` has shape `(rows,)`
        and dtype int64, with alternating labels 0 and 1.

    Raises:
        ValueError: `rows` is not a positive integer, or `noise` is negative.
    """
    rng, y = _create_rng_and_labels(rows, noise, seed)
    points = _convert_polar_to_cartesian(1.7 - y, rng.uniform(0, 2 * np.pi, rows))
    return _add_noise(points, noise, rng), y


def xor(rows: int = 300, noise: float = 0.1, seed: Seed = 0) -> tuple[Array, Array]:
    """Generate one square of points per quadrant. The class is 1 if exactly one coordinate is negative before noise.

    Args:
        rows: Number of points, at least 1.
        noise: Standard deviation of the Gaussian noise that is added to each coordinate.
        seed: Random seed.

    Returns:
        `(X, y)`. `X` has shape `(rows, 2)` and dtype float32, with values from about −2 to 2. `y` has shape `(rows,)`
        and dtype int64, with alternating labels 0 and 1.

    Raises:
        ValueError: `rows` is not a positive integer, or `noise` is negative.
    """
    rng, y = _create_rng_and_labels(rows, noise, seed)
    first_coordinate_signs = rng.choice([-1, 1], rows)
    signs = np.column_stack([first_coordinate_signs, first_coordinate_signs * (1 - 2 * y)])
    points = signs * rng.uniform(0.2, 1.9, (rows, 2))
    return _add_noise(points, noise, rng), y


def moons(rows: int = 300, noise: float = 0.1, seed: Seed = 0) -> tuple[Array, Array]:
    """Generate two interleaved half circles, one per class.

    Args:
        rows: Number of points, at least 1.
        noise: Standard deviation of the Gaussian noise that is added to each coordinate.
        seed: Random seed.

    Returns:
        `(X, y)`. `X` has shape `(rows, 2)` and dtype float32, with values from about −2 to 2. `y` has shape `(rows,)`
        and dtype int64, with alternating labels 0 and 1.

    Raises:
        ValueError: `rows` is not a positive integer, or `noise` is negative.
    """
    rng, y = _create_rng_and_labels(rows, noise, seed)
    upper_arc = _convert_polar_to_cartesian(1.3, rng.uniform(0, np.pi, rows)) - [0.65, 0.3]
    points = upper_arc * (1 - 2 * y)[:, None]  # Class 1 is reflected through the origin.
    return _add_noise(points, noise, rng), y


def curve(rows: int = 300, noise: float = 0.1, seed: Seed = 0) -> tuple[Array, Array]:
    """Generate a regression dataset with one feature: y = sin(3x) + x/2.

    Args:
        rows: Number of points, at least 1.
        noise: Standard deviation of the Gaussian noise that is added to each target.
        seed: Random seed.

    Returns:
        `(X, y)`, both float32. `X` has shape `(rows, 1)` and is uniform from −2 to 2. `y` has shape `(rows,)`.

    Raises:
        ValueError: `rows` is not a positive integer, or `noise` is negative.
    """
    rng, _ = _create_rng_and_labels(rows, noise, seed)
    x = rng.uniform(-2, 2, rows).astype(np.float32)
    return x[:, None], _add_noise(np.sin(3 * x) + x / 2, noise, rng)


def _create_rng_and_labels(row_count: int, noise: float, seed: Seed) -> tuple[np.random.Generator, Array]:
    """Validate the arguments, and return the generator and the labels, which alternate so that the classes balance."""
    NON_NEGATIVE.check("noise", noise)
    rng = get_generator(seed)
    labels = np.arange(check_integer("rows", row_count, 1), dtype=np.int64) % 2
    return rng, labels


def _convert_polar_to_cartesian(radius: Array | float, angle: Array) -> Array:
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])


def _add_noise(values: Array, noise_std: float, rng: np.random.Generator) -> Array:
    return (values + noise_std * rng.standard_normal(values.shape)).astype(np.float32)
