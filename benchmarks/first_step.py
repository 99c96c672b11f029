"""Print the duration in seconds of the first call to an example's training step in this process.

Usage: python first_step.py {minigrad,JAX} EXAMPLE BATCH_SIZE
"""

import runpy
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests" / "data"))
from example_inputs import EXAMPLES, make_batches  # noqa: E402, F401

if __name__ == "__main__":
    library = sys.argv[1]
    example = sys.argv[2]
    batch_size = int(sys.argv[3])
    namespace = runpy.run_path(str(ROOT / "examples" / f"{example}.py"))
    batch = [array[0, :batch_size] for array in make_batches(example, 1, np.float32)]
    if library == "JAX":
        import jax
        import jax_steps

        weights = jax_steps.convert_weights(namespace["model"])
        carry, jax_step, _ = jax_steps.build_train_step(example, weights, 1e-3, flatten=False)
        carry, batch = jax.device_put([carry, batch])
        start_time = time.perf_counter()
        jax.block_until_ready(jax_step(carry, batch))
    else:
        start_time = time.perf_counter()
        namespace["train_step"](*batch)
    print(time.perf_counter() - start_time)
