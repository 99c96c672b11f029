"""The global random state, which is used by everything that has no seed of its own."""

import numpy as np

from minigrad.runtime.launch import raise_if_recording
from minigrad.validation import check_integer

type Seed = int | np.random.Generator | None

_global_generator = np.random.default_rng()
# The state of the generator behind `mg.randn`, `mg.rand` and `mg.randint`. Recordings refer to this array, so it must
# be updated in place.
global_counter = np.random.SeedSequence().generate_state(1, np.uint64)


def manual_seed(seed: int) -> None:
    """Seed random tensors, and every layer and `fit` call with `seed=None`. NumPy's global state is not changed."""
    global _global_generator
    raise_if_recording("it sets the seed, which a replay would not do")
    _global_generator = get_generator(check_integer("seed", seed, 0))
    global_counter[:] = np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64)


def get_generator(seed: Seed) -> np.random.Generator:
    """Return a new generator for an integer `seed`, the global one for None, and `seed` itself if it is a generator."""
    raise_if_recording("it builds or seeds a layer, which a replay would not do")
    if seed is None:
        return _global_generator
    if isinstance(seed, np.random.Generator):
        return seed
    return np.random.default_rng(check_integer("seed", seed, 0))
