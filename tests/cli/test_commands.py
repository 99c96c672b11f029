"""The commands `minigrad demo`, `explain` and `race`, and the options that select optimizers."""

import json

import pytest

from minigrad import cli, optim
from tests.helpers import PROJECT_ROOT, run_python


def test_commands_have_stable_names():
    names = [command.name for command in cli.app.registered_commands]
    assert names == ["demo", "play", "train", "predict", "export", "compare", "explain", "race", "kernels"]


@pytest.mark.slow
def test_demo_trains_compiled_and_prints_stable_json_keys(tmp_path):
    result = json.loads(run_python("-m", "minigrad", "demo", "--json", cwd=tmp_path).stdout)
    assert list(result) == ["test_accuracy", "compiled", "steps_per_second", "steps", "loss", "report"]
    assert result["test_accuracy"] >= 0.96
    assert result["compiled"] is True
    assert f"{result['test_accuracy']:.1%}" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_demo_reports_compilation_once_and_prints_summary(tmp_path):
    command = ("-m", "minigrad", "demo", "--epochs", 2, "--out", tmp_path / "new" / "directory")
    cold_cache_run = run_python(*command, NUMBA_CACHE_DIR=tmp_path)
    warm_cache_run = run_python(*command, NUMBA_CACHE_DIR=tmp_path)
    assert "Compiling kernels" in cold_cache_run.stderr
    assert "Compiling kernels" not in warm_cache_run.stderr
    assert "Test accuracy" in warm_cache_run.stdout
    assert "steps per second" in warm_cache_run.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "message"), [(["demo", "--epochs", "0"], "epochs"), (["dmeo"], "dmeo")])
def test_usage_error_exits_with_status_2(arguments, message):
    stderr = run_python("-m", "minigrad", *arguments, status=2).stderr
    assert message in stderr
    assert "Traceback" not in stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", optim.rules())
def test_explain_traces_every_builtin_optimizer(run_cli, name):
    output = run_cli("explain", "-o", name.lower(), "--step", "3", "--weight", "2.bias[4]")
    assert f"Update of 2.bias[4]: {name} at t = 3" in output
    has_kernel = hasattr(optim.rules()[name], "kernel")
    expected_text = "effective learning rate" if has_kernel else f"equations of {name}"
    assert expected_text in output


@pytest.fixture
def with_arguments(monkeypatch):
    """The `--with` arguments for a file that defines LAMB and Adafactor."""
    monkeypatch.syspath_prepend(PROJECT_ROOT / "examples")  # Restores sys.path afterward, since --with modifies it.
    return "--with", PROJECT_ROOT / "examples" / "shaped_rules.py"


@pytest.mark.slow
def test_explain_accepts_wrappers_and_user_optimizers(run_cli, with_arguments):
    assert "trust_ratio = " in run_cli("explain", *with_arguments)
    assert "SAM(Adafactor) at t = 2" in run_cli("explain", *with_arguments, "-o", "sam+adafactor:rho=0.1", "--step", 2)
    assert "Muon at t = 1" in run_cli("explain", "-o", "muon:adjust_lr_fn=original", "--step", 1)


@pytest.mark.slow
def test_race_accepts_wrappers_line_searches_and_user_optimizers(run_cli, with_arguments):
    optimizer_flags = ("-o", "lbfgs", "-o", "averaged", "-o", "armijo", "-o", "lamb:lr=0.1")
    output = run_cli("race", *with_arguments, *optimizer_flags, "--steps", 8)
    expected_labels = ("LBFGS", "Averaged(Adam), lr", "armijo", "LAMB", "Adafactor, lr")
    assert [output.count(label) for label in expected_labels] == [1] * 5
    assert "got 'armijo'" in run_cli("race", "-o", "sam+armijo", status=2)
    assert "rename one" in run_cli("race", *with_arguments, *with_arguments, status=2)


@pytest.mark.slow
def test_compare_accepts_wrappers_and_user_optimizers(run_cli, with_arguments):
    optimizer_flags = ("-o", "lbfgs", "-o", "sam", "-o", "soap", "-o", "schedulefreeadamw")
    size_flags = ("--rates", 1, "--seeds", 2, "--epochs", 2, "--layers", 8)
    run_cli("compare", *with_arguments, *optimizer_flags, *size_flags, "--json")
    scores = {entry["optimizer"]: entry["mean"] for entry in json.loads(run_cli.last_result.stdout)["ranking"]}
    assert scores.keys() == {"LBFGS", "SAM(Adam)", "SOAP", "ScheduleFreeAdamW", "LAMB", "Adafactor"}
    assert min(scores[name] for name in ("LBFGS", "SAM(Adam)", "SOAP", "ScheduleFreeAdamW")) > 0.5


@pytest.mark.slow
def test_explain_parses_hyperparameters_and_prints_to_ascii_pipe():
    command = ("-m", "minigrad", "explain", "-o", "adam:lr=0.25,betas=(0.5, 0.75)", "--step", 1)
    assert "1 - 0.75 ** 1" in run_python(*command, PYTHONIOENCODING="ascii").stdout


@pytest.mark.slow
def test_race_evaluates_formula_and_overwrites_previous_outputs(run_cli, tmp_path):
    for step_count in (20, 2):
        output = run_cli("race", "(x-1)^2 + y**2", "--start", "-3", "8", "--steps", step_count, "-o", "sgd:lr=0.25")
    assert "[0 2]" in output  # Each step halves the distance to the minimum at (1, 0).
    assert 'max="2"' in (tmp_path / "race.html").read_text("utf-8")
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_race_tunes_lr_of_each_default_optimizer(run_cli):
    assert run_cli("race", "--steps", "10").count("lr=") == 5


@pytest.mark.parametrize(
    ("command", "filename"), [("demo", "report.html"), ("race", "race.png"), ("race", "race.html")]
)
def test_command_rejects_user_file_as_output_or_output_directory(run_cli, tmp_path, command, filename):
    (tmp_path / filename).write_text("user content")
    assert filename in run_cli(command, status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]
    assert filename in run_cli(command, "--out", f"{filename}/subdirectory", status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "-o", "adma"], "adma"),
        (["explain", "-o", "adam:lr"], "--optimizer"),
        (["explain", "-o", "adam:rate=1"], "rate"),
        (["explain", "-o", "sgd:lr=1e30"], "diverged"),
        (["explain", "--weight", "0.weight[99, 0]"], "(16, 64)"),
        (["race", "vally"], "valley"),
        (["race", "x +"], "formula of x and y"),
        (["race", "x.data"], "x.data"),
        (["race", "x + 9**9**9"], "range"),
        (["race", "log(x)"], "finite"),
        (["race", "--steps", "1000000"], "10,000"),
    ],
)
def test_command_reports_invalid_argument_and_writes_no_files(run_cli, tmp_path, arguments, message):
    assert message in run_cli(*arguments, status=2)
    assert not list(tmp_path.iterdir())
