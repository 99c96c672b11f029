"""Detect the vector registers and the number of CPUs that kernels can use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from llvmlite.binding import get_process_triple
from numba import config
from numba.core.codegen import get_host_cpu_features


def get_vector_registers(triple: str, features: str) -> tuple[int, int]:
    """Return the size in bytes and the number of the vector registers, for an LLVM target triple and feature list."""
    if triple.startswith(("aarch64", "arm64")):  # NEON is always present, but LLVM lists no features on Apple silicon
        return 16, 32
    feature_flags = features.split(",")
    if "+avx512f" in feature_flags:
        return 64, 32
    return (32, 16) if "+avx" in feature_flags else (16, 16)


_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
VECTOR_BYTES, REGISTER_COUNT = get_vector_registers(get_process_triple(), _FEATURES)


def count_usable_cpus(root: Path = Path("/")) -> int:
    """Return `NUMBA_NUM_THREADS` if it is set, or else the CPU count allowed by the affinity mask and cgroup quota.

    A fractional quota is rounded down, since a spinning thread would consume the quota of a busy one. `root` is the
    directory that contains `proc` and `sys`.
    """
    quotas = [] if "NUMBA_NUM_THREADS" in os.environ else _read_cpu_quotas(root)
    return max(1, min([config.NUMBA_NUM_THREADS, *quotas]))


def _read_cpu_quotas(root: Path) -> Iterator[int]:
    """Yield the CPU quota, rounded down, of every limited cgroup (version 1 or 2) that contains this process."""
    try:
        memberships = (root / "proc/self/cgroup").read_bytes().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, path = os.fsdecode(membership).split(":", 2)
        if not controllers:
            mount = ""
            filenames = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount = "cpu"
            filenames = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # An ancestor's quota applies too. In a container, the mount point may be the process's own cgroup.
        cgroup = PurePosixPath(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            directory = root / "sys/fs/cgroup" / mount / ancestor
            with suppress(OSError):
                quota, period = b" ".join((directory / name).read_bytes() for name in filenames).split()
                if quota.isdigit():  # no limit is "max" or -1
                    yield int(quota) // int(period)
