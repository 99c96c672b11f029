"""Tests that need a new interpreter: import side effects, and numba options that are read at startup."""

import json

import pytest

from tests.helpers import PROJECT_ROOT, run_python

pytestmark = pytest.mark.slow

FIT_SCRIPT = """
import numpy as np, minigrad as mg
from minigrad import nn, optim

model = nn.MLP([3, 4, 2], "gelu", dropout=0.2, norm="batch", seed=0, dtype=np.float64)
X = np.random.default_rng(0).normal(size=(10, 3))
optimizer = optim.Adam(model.parameters(), lr=0.1)
print(mg.fit(model, X, X[:, 0] > 0, loss=nn.cross_entropy, optimizer=optimizer, epochs=3, batch_size=4).loss)
"""


def test_import_loads_only_numpy_and_numba():
    script = """
import sys, numba, numpy
initial_modules = set(sys.modules)
import minigrad
print(*{name.partition(".")[0] for name in set(sys.modules) - initial_modules} - sys.stdlib_module_names)
"""
    assert set(run_python("-c", script).stdout.split()) <= {"minigrad", "numba", "numpy", "llvmlite"}


def test_fit_with_jit_disabled_gives_same_losses():
    actual_losses = json.loads(run_python("-W", "error", "-c", FIT_SCRIPT, NUMBA_DISABLE_JIT=1).stdout)
    expected_losses = json.loads(run_python("-c", FIT_SCRIPT).stdout)
    assert actual_losses == pytest.approx(expected_losses, rel=1e-7)


def test_trace_function_enters_kernels_with_jit_disabled():
    script = f"""
import sys
function_names = set()
sys.settrace(lambda frame, *_: function_names.add(frame.f_code.co_name))
{FIT_SCRIPT}
print("adam" in function_names)
"""
    assert run_python("-c", script, NUMBA_DISABLE_JIT=1).stdout.endswith("True\n")


def test_kernel_tests_pass_on_cpu_without_wide_simd_or_fma(tmp_path):
    filenames = ("test_matmul.py", "test_scalar_math.py", "test_random.py", "test_vector_loops.py")
    test_paths = [PROJECT_ROOT / "tests" / "kernels" / filename for filename in filenames]
    command = ("-m", "pytest", "-q", "-p", "no:cacheprovider", *test_paths)
    assert " passed" in run_python(*command, cwd=tmp_path, NUMBA_CPU_NAME="generic").stdout
