"""Datasets, models and assertions that several test files share."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numba import njit

import minigrad as mg
from minigrad import nn, optim

PROJECT_ROOT = Path(__file__).parent.parent
DATA_DIRECTORY = PROJECT_ROOT / "tests" / "data"
# The optimizers that need no closure, so a test can assign their gradients directly.
CLOSURE_FREE_RULES = {name: rule for name, rule in optim.rules().items() if name != "LBFGS"}
ELEMENTWISE_RULES = {name: rule for name, rule in optim.rules().items() if issubclass(rule, optim.Rule)}


@njit
def heavy_ball(w, g, m, lr, beta, t):
    for i in range(w.size):
        m[i] = beta * m[i] + g[i]
        m[i] *= abs(m[i]) > 1e-30  # flushes subnormal values to zero
        w[i] -= lr * m[i]


HeavyBall = optim.from_kernel(heavy_ball, state=("m",), lr=0.01, beta=0.9)


def make_leaf(data, dtype=None):
    return mg.tensor(data, requires_grad=True, dtype=dtype)


def make_blobs(row_count=50, seed=0):
    """Return four features per row, and labels of three classes that the features predict."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=row_count)
    return rng.normal(size=(row_count, 4)) + 2 * np.eye(4)[y], y


def make_small_mlp(**options):
    return nn.MLP([4, 8, 3], **{"seed": 0, "dtype": np.float64, **options})


def fit_model(model, data=None, **options):
    """Call `mg.fit`, with a default for each argument that `options` omits."""
    if "optimizer" not in options:
        options["optimizer"] = optim.Adam(model.parameters(), lr=0.01)
    defaults = {"loss": nn.cross_entropy, "epochs": 3, "batch_size": 16}
    return mg.fit(model, *(data or make_blobs()), **defaults | options)


def assert_same_state(actual, expected, atol=0.0):
    """Compare two models, optimizers or state dicts."""
    actual, expected = (x.state_dict() if hasattr(x, "state_dict") else x for x in (actual, expected))
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_same_state(actual[name], expected[name], atol)
    elif isinstance(expected, list):
        assert len(actual) == len(expected)
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_state(actual_item, expected_item, atol)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, equal_nan=False)
    else:
        assert actual == expected


def assert_same_run(actual, expected):
    """Compare two tuples of a model, its optimizer and optionally a history."""
    for actual_item, expected_item in zip(actual, expected, strict=True):
        assert_same_state(actual_item, expected_item)
    assert actual[0].epochs_trained == expected[0].epochs_trained


def run_python(*arguments, cwd=None, status=0, **environment):
    """Run a new interpreter, assert that it exits with `status`, and return the completed process."""
    command = [sys.executable, *map(str, arguments)]
    env = os.environ | {name: str(value) for name, value in environment.items()}
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert process.returncode == status, process.stdout + process.stderr
    return process


def require_program(*names):
    """Return the path of the first installed program in `names`. If there is none, skip the test, or fail in CI."""
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    for name in names:
        if path := shutil.which(name, path=search_path):
            return path
    abort_test = pytest.fail if os.environ.get("CI") else pytest.skip
    abort_test(f"{names[0]} is not installed")


def import_onnxruntime():
    """Import ONNX Runtime. Skip the test only on a Python that has no build of it, so a broken installation fails."""
    if sys.version_info >= (3, 15):
        return pytest.importorskip("onnxruntime", reason="ONNX Runtime has no build for Python 3.15")
    return importlib.import_module("onnxruntime")


def make_bird_table(row_count=120, seed=0):
    """Return a synthetic table with a column of each type. `length` depends on `kind`, and `mass` on `length`."""
    rng = np.random.default_rng(seed)
    kind = rng.integers(3, size=row_count)
    length = (30 + 10 * kind + rng.normal(size=row_count)).round(1)
    return pd.DataFrame(
        {
            "kind": np.array(["auk", "tern", "gull"])[kind],
            "island": rng.choice(["Île Verte", "Dream", "Far, Far"], row_count),
            "length": length,
            "depth": np.where(np.arange(row_count) % 17 == 3, np.nan, rng.normal(0, 3, row_count).round(2)),
            "mass": (90 * length + rng.normal(0, 40, row_count)).round().astype(int),
            "seen": pd.Timestamp("2007-11-01") + pd.to_timedelta(rng.integers(800, size=row_count), "D"),
        }
    )
