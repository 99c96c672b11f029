"""The benchmark workloads. Each is a float32 MLP classifier, with ReLU, cross-entropy and Adam at lr 0.001."""

import itertools
from dataclasses import dataclass

import numpy as np

LR = 1e-3


@dataclass(frozen=True)
class Workload:
    """An MLP architecture, a batch size and a dataset size."""

    sizes: tuple[int, ...]
    batch_size: int
    steps_per_epoch: int
    activation: str = "relu"
    norm: str | None = None

    def generate_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Return overlapping Gaussian clusters, one per class: training converges quickly, to a nonzero loss."""
        rng = np.random.default_rng(0)
        row_count = self.batch_size * self.steps_per_epoch
        centers = rng.normal(size=(self.sizes[-1], self.sizes[0]))
        centers -= centers.mean(axis=0)
        centers *= 2 / np.linalg.norm(centers, axis=1, keepdims=True)
        y = rng.integers(len(centers), size=row_count)
        return (centers[y] + rng.normal(size=(row_count, self.sizes[0]))).astype(np.float32), y

    @property
    def flops_per_step(self) -> int:
        """The FLOPs of three matrix products per layer, minus the first layer's unused input gradient."""
        product_flops = [2 * self.batch_size * fan_in * fan_out for fan_in, fan_out in itertools.pairwise(self.sizes)]
        return 3 * sum(product_flops) - product_flops[0]

    def __str__(self) -> str:
        return f"{'-'.join(map(str, self.sizes))}, batch {self.batch_size}"


WORKLOADS = {
    "tiny": Workload((2, 16, 16, 2), 32, 512),
    "online": Workload((64, 32, 10), 1, 2048),
    "digits": Workload((64, 64, 10), 32, 256),
    "table": Workload((32, 128, 128, 4), 128, 128),
    "mnist": Workload((784, 256, 128, 10), 128, 128),
}
# Sizes that are not multiples of a SIMD width or tile size. Each is named after the workload closest to it in FLOPs.
UNALIGNED_WORKLOADS = {
    "odd tiny": Workload((3, 17, 13, 3), 27, 512),
    "odd online": Workload((57, 37, 7), 1, 2048),
    "odd digits": Workload((50, 100, 7), 20, 256),
    "odd table": Workload((37, 150, 101, 5), 115, 128),
    "odd mnist": Workload((700, 300, 100, 11), 100, 128),
}
# Larger models, to find the size at which another library becomes faster.
LARGE_WORKLOADS = {"wide": Workload((784, 1024, 1024, 10), 256, 16), "wider": Workload((784, 2048, 2048, 10), 1024, 4)}
ALL_WORKLOADS = WORKLOADS | UNALIGNED_WORKLOADS | LARGE_WORKLOADS
