"""Check names and `--json` keys are public: waivers, test IDs and scripts depend on their spelling."""

import json

import pytest

from minigrad.testing.function_checks import FUNCTION_CHECKS
from minigrad.testing.op_checks import OP_CHECKS
from minigrad.testing.optimizer_checks import OPTIMIZER_CHECKS

SOURCE = """
import numpy as np
from numba import njit

@njit
def double_first(x):
    return 2 * x[0]

def double_first_reference(x):
    return 2 * x[0]

def scale_tensor(x):
    return 2 * x

double_first_arguments = (np.arange(1.0, 5.0),)
double_first_waive = ["float_types", "lengths", "bounds", "branches"]
scale_tensor_arguments = (np.ones(2),)
scale_tensor_waive = ["gradients", "lengths", "float_types", "bounds", "compiled"]
"""


def test_optimizer_check_names_and_order():
    assert list(OPTIMIZER_CHECKS) == [
        "runs",
        "reference",
        "identity",
        "step_count",
        "float_types",
        "lengths",
        "finite",
        "zero_gradients",
        "tiny_gradients",
        "huge_gradients",
        "sparse_gradients",
        "nan",
        "gradient_unchanged",
        "every_element",
        "every_state",
        "bounds",
        "subnormals",
        "resume",
        "compiled",
        "descent",
        "branches",
    ]


def test_function_check_names_and_order():
    assert list(FUNCTION_CHECKS) == ["runs", "reference", "float_types", "lengths", "bounds", "branches"]


def test_op_check_names_and_order():
    assert list(OP_CHECKS) == ["runs", "gradients", "lengths", "float_types", "bounds", "inputs_unchanged", "compiled"]


@pytest.mark.slow
def test_kernels_command_json_keys(run_cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # restores `sys.path`, which the command modifies
    (tmp_path / "user_kernels.py").write_text(SOURCE, "utf-8")
    run_cli("kernels", "user_kernels.py", "--json")
    output = json.loads(run_cli.last_result.stdout)
    assert list(output) == ["kernels"]

    timed_entry, untimed_entry = output["kernels"]
    common_keys = ["name", "passed", "cause", "match", "ns_per_element", "checks"]
    speed_keys = ["timings", "compile_seconds", "vectorised", "widens", "allocates", "hints", "dtype"]
    assert list(untimed_entry) == common_keys
    assert list(timed_entry) == common_keys + speed_keys
    assert list(timed_entry["timings"][0]) == ["size", "kernel", "reference", "memory", "gigabytes_per_second"]
    for check in timed_entry["checks"] + untimed_entry["checks"]:
        assert list(check) == ["name", "passed", "detail", "skipped", "waived", "hint", "match"]
