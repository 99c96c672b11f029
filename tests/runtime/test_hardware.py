"""The vector registers of each target, and the CPUs that a container may use."""

import pytest
from numba import config

from minigrad.runtime.hardware import count_usable_cpus, get_vector_registers


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        ("arm64-apple-darwin24.0.0", "", (16, 32)),
        ("aarch64-unknown-linux-gnu", "+neon,+lse", (16, 32)),
        ("aarch64-pc-windows-msvc", "", (16, 32)),
        ("x86_64-unknown-linux-gnu", "+avx,+avx2,+avx512f", (64, 32)),
        ("x86_64-pc-windows-msvc", "+avx,+avx2,-avx512f", (32, 16)),
        ("x86_64-apple-darwin24.0.0", "", (16, 16)),
    ],
)
def test_vector_registers_match_architecture(triple, features, expected):
    assert get_vector_registers(triple, features) == expected


CGROUP_V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.fixture
def make_root(tmp_path, monkeypatch):
    """Simulate eight CPUs, and return a function that writes cgroup files under a temporary root directory."""
    monkeypatch.setattr(config, "NUMBA_NUM_THREADS", 8)
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)

    def write_files(membership, cgroup_files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in cgroup_files.items()}
        files["proc/self/cgroup"] = membership
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return write_files


@pytest.mark.parametrize(
    ("membership", "cgroup_files", "expected"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {}, 8),
        ("0::/a.slice/b:c", {"a.slice/cpu.max": "300000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": "200000"} | CGROUP_V1_PERIOD, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1"} | CGROUP_V1_PERIOD, 8),
    ],
)
def test_cpu_count_follows_cgroup_quota(make_root, membership, cgroup_files, expected):
    assert count_usable_cpus(make_root(membership, cgroup_files)) == expected


def test_explicit_thread_count_overrides_quota(make_root, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "8")
    assert count_usable_cpus(make_root("0::/", {"cpu.max": "100000 100000"})) == 8


def test_cpu_count_without_cgroups(tmp_path):
    assert count_usable_cpus(tmp_path) == config.NUMBA_NUM_THREADS
