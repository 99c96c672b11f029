"""`CompiledFunction` as a Python callable: scans, nesting, methods, copies and threads."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import explain, nn
from tests.compiler.helpers import ONES, X


class ScaledTanh(nn.Module):
    gain = 1.0

    @mg.compile
    def forward(self, x):
        return x.tanh() * self.gain


def test_compiled_method_supports_copying_pickling_and_threads():
    model = ScaledTanh()
    model_copy = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    model_copy.gain = 3.0
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: (model, model_copy)[i % 2].forward(np.full(3, i / 100)).data[0], range(200)))
    assert_allclose(results, [np.tanh(i / 100) * (1, 3)[i % 2] for i in range(200)])
    assert_allclose(model_copy.forward.scan(np.ones((2, 3))).data, 3 * np.tanh(1))


def test_python_code_runs_only_during_recording(capsys):
    function = mg.compile(lambda x: print("marker", x * 2) or x)
    for _ in range(100):
        function(ONES)
    assert capsys.readouterr().out.count("marker") == 2


def test_detect_nan_observes_ops_of_compiled_function():
    with pytest.raises(FloatingPointError, match="Log"), explain.detect_nan():
        mg.compile(lambda x: x.log())(mg.tensor(-1.0))


def test_scan_can_be_nested_in_compiled_function():
    sum_squares = mg.compile(lambda row: (row * row).sum())
    assert_allclose(mg.compile(lambda x: sum_squares.scan(x) + 1)(X).data, (X * X).sum(axis=1) + 1)


def test_scan_validates_lengths_and_accepts_zero_steps():
    function = mg.compile(lambda a, b, scale: a * b * scale)
    assert function.scan(np.ones((0, 3)), np.ones(0), 2.0).shape == (0, 3)
    result = function.scan(np.ones((5000, 1), np.float32), np.arange(5000), 2.0)
    assert_array_equal(result.data[:, 0], range(0, 10_000, 2))
    for arguments in [(ONES, np.ones(2), 1.0), (1.0, 2.0, 3.0), (ONES, np.ones(()), 1.0)]:
        with pytest.raises(ValueError, match="first axes have equal length"):
            function.scan(*arguments)


def test_scan_rejects_outputs_that_change_shape():
    layer = nn.Tanh()

    @mg.compile
    def step(x):
        result = x if layer.training else x[:1]
        layer.eval()
        return result

    with pytest.raises(ValueError, match=r"step 0 returned \[\(\(3,\).*step 1 returned \[\(\(1,\)"):
        step.scan(np.ones((2, 3)))
