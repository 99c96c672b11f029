"""The `minigrad kernels` command and the pytest plugin, run on a user's files."""

import json
import re
import shutil

import pytest

from minigrad.testing.optimizer_checks import OPTIMIZER_CHECKS
from tests.helpers import PROJECT_ROOT, run_python

EXAMPLE_PATH = PROJECT_ROOT / "examples" / "custom_optimizer.py"

USER_SOURCE = """
import numpy as np, minigrad as mg
from numba import njit

@njit
def double_values(x):
    return 2 * x[:8]

def double_values_reference(x):
    return 2 * x

double_values_arguments = (np.arange(4.0),)
double_values_waive = {"lengths": "it is for short rows"}
square = mg.op_from_kernels(lambda y, x: y.fill(x[0] ** 2), lambda dx, dy, y, x: dx.fill(1.0))
square_arguments = (np.ones(1),)
op_without_example = mg.op_from_kernels(double_values, double_values)

class GradientDescent(mg.optim.ShapedRule):
    lr: float = 0.1

    def update(self, w, g, state, t):
        return w - self.lr * g
"""

PLUGIN_TEST_SOURCE = """
pytest_plugins = ["minigrad.testing.plugin"]

def test_rule(kernel_check):
    kernel_check(GradientDescent)

def test_function(function_check):
    function_check(double_values, double_values_reference, *double_values_arguments, waive=double_values_waive)

def test_speed(function_bench):
    assert function_bench(double_values, double_values_reference, *double_values_arguments).timings
"""


@pytest.mark.slow
def test_command_detects_edit_despite_numba_cache(tmp_path):
    source = EXAMPLE_PATH.read_text("utf-8").replace("@njit", "print('loading')\n@njit(cache=True)")
    source_path = tmp_path / "user_rules.py"
    source_path.write_text(source, "utf-8")
    for _ in range(2):
        output = run_python("-m", "minigrad", "kernels", source_path.name, "--json", cwd=tmp_path).stdout
        (entry,) = json.loads(output)["kernels"]
        assert (entry["name"], entry["passed"], entry["vectorised"]) == ("Lion", True, True)
    assert entry["ns_per_element"] == entry["timings"][1]["kernel"] > 0
    assert all(timing["reference"] > 0 and timing["memory"] > 0 for timing in entry["timings"])

    faulty_source = source.replace("w[i] -= ", "w[i] -= w.dtype.type(2) * ", 1)
    assert faulty_source != source
    source_path.write_text(faulty_source, "utf-8")
    output = run_python(
        "-m", "minigrad", "kernels", source_path.name, "--plot", "speed.png", cwd=tmp_path, status=1
    ).stdout
    assert "FAILED reference" in output
    assert (tmp_path / "speed.png").stat().st_size


@pytest.mark.slow
def test_documented_command_and_plugin_work_outside_repository(tmp_path):
    page_text = (PROJECT_ROOT / "docs" / "how-to/check-a-kernel.md").read_text("utf-8")
    for filename, language in (("my_rule.py", "python"), ("test_my_rule.py", "py")):
        (tmp_path / filename).write_text(re.search(f"```{language}\n(.*?)```", page_text, re.DOTALL)[1], "utf-8")
    output = run_python("-m", "minigrad", "kernels", "my_rule.py", cwd=tmp_path).stdout
    assert re.search(r"Signum +ok 21/21.*vector", output)
    assert f"{len(OPTIMIZER_CHECKS)} passed" in run_python("-m", "pytest", cwd=tmp_path).stdout
    rule_path = tmp_path / "my_rule.py"
    rule_path.write_text(rule_path.read_text("utf-8").replace("optim.flush", ""), "utf-8")
    assert (
        "FAILED test_my_rule.py::test_signum[subnormals]" in run_python("-m", "pytest", cwd=tmp_path, status=1).stdout
    )


@pytest.mark.slow
def test_command_selects_builtin_rule_by_name(run_cli):
    assert re.search(r"SGD +ok 21/21 +\d", run_cli("kernels", "--only", "sgd"))


@pytest.mark.parametrize(
    ("source", "flags", "expected_message"),
    [
        ("from minigrad.optim import Adam", [], "defines no optimizer class"),
        ("\n1 / 0", [], "line 2, raised ZeroDivisionError"),
        ("def (", [], "SyntaxError"),
        ("raise SystemExit", [], "SystemExit"),
        (None, ["--only", "unknown"], "Lion"),
        (None, ["--plot", "user_rules.py"], ".png"),
    ],
)
def test_command_reports_invalid_input(run_cli, tmp_path, monkeypatch, source, flags, expected_message):
    monkeypatch.syspath_prepend(tmp_path)  # restores `sys.path`, which the command modifies
    source_path = tmp_path / "user_rules.py"
    if source is None:
        shutil.copy(EXAMPLE_PATH, source_path)
    else:
        source_path.write_text(source, "utf-8")
    assert expected_message in run_cli("kernels", source_path.name, *flags, status=2)


@pytest.mark.slow
def test_command_handles_functions_ops_and_waivers(run_cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # restores `sys.path`, which the command modifies
    (tmp_path / "user_rules.py").write_text(USER_SOURCE, "utf-8")
    output = run_cli("kernels", "user_rules.py", "--no-timing", "--waive", "descent", status=1)
    for pattern in ("waived lengths +it is for short rows", "FAILED gradients", "waived descent", "steps match SGD"):
        assert re.search(pattern, output), output
    assert "op_without_example is not checked" in output
    assert "arithmetic is unchecked" in output
    assert "Cache" not in output

    run_cli("kernels", "user_rules.py", "--only", "double_values", "--json")
    (entry,) = json.loads(run_cli.last_result.stdout)["kernels"]
    assert entry["ns_per_element"] > 0
    assert [check["name"] for check in entry["checks"] if check["waived"]] == ["lengths"]
    assert "--waive must be one of" in run_cli("kernels", "user_rules.py", "--waive", "nans", status=2)


@pytest.mark.slow
def test_plugin_summary_lists_missing_reference_waiver_and_timings(tmp_path):
    (tmp_path / "test_user_rules.py").write_text(USER_SOURCE + PLUGIN_TEST_SOURCE, "utf-8")
    output = run_python("-m", "pytest", "-q", cwd=tmp_path).stdout
    expected_notes = (
        "the arithmetic is unchecked",
        "lengths waived: it is for short rows",
        "double_values: nanoseconds per",
    )
    for note in expected_notes:
        assert note in output, output
