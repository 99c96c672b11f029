"""Deterministic weights and batches for the five examples' training steps, shared by minigrad, PyTorch and JAX."""

import numpy as np

EXAMPLES = ("character_model", "autoencoder", "q_learning", "physics_informed", "attention")


def make_initial_weights(shapes):
    """Return random weights for `shapes`, a mapping from parameter name to shape."""
    rng = np.random.RandomState(0)  # unlike Generator, RandomState has the same stream in every NumPy version
    return {name: rng.normal(size=shapes[name]) / np.sqrt(shapes[name][-1]) for name in sorted(shapes)}


def make_batches(example, step_count, dtype=np.float64):
    """Return the arguments of the example's `train_step`, each stacked along a first axis of size `step_count`."""
    rng = np.random.RandomState(1)

    def sample_floats(low, high, *shape):
        return rng.uniform(low, high, (step_count, *shape)).astype(dtype)

    def sample_integers(high, *shape):
        return rng.randint(high, size=(step_count, *shape), dtype=np.int64)

    return {
        "character_model": lambda: (sample_integers(28, 32, 3), sample_integers(28, 32)),
        "autoencoder": lambda: (sample_floats(0, 1, 32, 64),),
        "q_learning": lambda: (
            sample_floats(-1, 1, 64, 4),
            sample_integers(2, 64),
            sample_floats(-1, 1, 64, 4),
            sample_integers(5, 64) == 0,
        ),
        "physics_informed": lambda: (sample_floats(-np.pi, np.pi, 64, 1),),
        "attention": lambda: (sample_integers(10, 16, 16),),
    }[example]()


def make_noise(step_count):
    """Return fixed samples that replace the autoencoder's `randn` calls."""
    return np.random.RandomState(2).normal(size=(step_count, 32, 2))


def summarize_array(array):
    """Return about eight evenly spaced elements of `array`, followed by a weighted sum of all its elements."""
    values = np.ravel(array)
    stride = max(1, len(values) // 8)
    checksum = float(values @ np.cos(np.arange(len(values))))
    return [*values[::stride].tolist(), checksum]
