"""The commands `minigrad train` and `minigrad predict`, and the `--json` output of `train` and `compare`."""

import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minigrad import tabular
from tests.helpers import make_bird_table, run_python

TRAIN_COMMAND = ("train", "t.csv", "--out", "model", "--epochs", 8, "--target", "kind")


@pytest.fixture(autouse=True)
def _training_csv(run_cli):
    make_bird_table().to_csv("t.csv", index=False)


def run_predict(run_cli, *arguments):
    """Run `minigrad predict`, and return the rows of its output."""
    run_cli("predict", "model", *arguments)
    return list(csv.reader(io.StringIO(run_cli.last_result.stdout)))


@pytest.mark.slow
def test_predict_command_matches_python_api(run_cli):
    summary = run_cli(*TRAIN_COMMAND)
    assert all(text in summary for text in ("3 categories", "7 missing", "date", "majority class"))
    header, *rows = run_predict(run_cli, "t.csv")
    model = tabular.load("model")
    assert header == [
        *make_bird_table().columns,
        "prediction",
        "probability_auk",
        "probability_gull",
        "probability_tern",
    ]
    assert [row[:6] for row in rows] == list(csv.reader(Path("t.csv").read_text("utf-8").splitlines()))[1:]
    assert [row[6] for row in rows] == model.predict("t.csv").tolist()
    np.testing.assert_allclose(np.array([row[7:] for row in rows], float), model.predict_proba("t.csv"), atol=1e-6)
    assert f"accuracy {np.mean([row[0] == row[6] for row in rows]):.1%} on 120 rows" in run_cli.last_result.stderr


def test_train_flags_match_python_keywords_and_json_is_valid(run_cli):
    flags = ["--layers", "9,5", "--optimizer", "nag", "--lr", 0.05, "--batch-size", 16, "--seed", 3, "--ignore", "seen"]
    run_cli(*TRAIN_COMMAND, *flags, "--class-weight", "auk=2", "--json")
    result = json.loads(run_cli.last_result.stdout)
    options = {"layers": [9, 5], "optimizer": "nag", "lr": 0.05, "batch_size": 16, "seed": 3, "ignore": "seen"}
    expected = tabular.train("t.csv", "kind", epochs=8, class_weight={"auk": 2}, **options)
    np.testing.assert_array_equal(tabular.load("model").predict_proba("t.csv"), expected.predict_proba("t.csv"))
    assert (result["task"], result["validation"]["value"]) == ("classification", expected.validation.value)


@pytest.mark.slow
def test_predict_reads_file_with_different_encoding_and_delimiter(run_cli):
    run_cli(*TRAIN_COMMAND[:-1], "mass")
    test_table = make_bird_table(30, seed=1).drop(columns="mass")
    Path("new.csv").write_bytes(
        ("New birds\n\n" + test_table.to_csv(index=False, sep=";", decimal=",")).encode("cp1252")
    )
    assert "--encoding" in run_cli("predict", "model", "new.csv", status=2)
    _, *rows = run_predict(run_cli, "new.csv", "--encoding", "cp1252")
    assert rows[0][2] == str(test_table.length[0]).replace(".", ",")
    np.testing.assert_allclose([float(row[-1]) for row in rows], tabular.load("model").predict(test_table), atol=1e-3)
    assert run_cli.last_result.stderr == "Skipped rows 1 to 2, above the header.\n"


@pytest.mark.slow
def test_labels_and_names_are_escaped_in_terminal_html_and_csv(run_cli):
    labels = {"auk": "=1+1", "tern": "<script>", "gull": "[red]\x1b[2J"}
    table = make_bird_table()[["kind", "length", "depth"]].replace(labels)
    table = table.set_axis(["kind", "@len[/b]\x1b[2J", "prediction"], axis=1)
    table.to_csv("t.csv", index=False)
    summary = run_cli(*TRAIN_COMMAND, "--report", "report.html")
    assert r"@len[/b]\x1b[2J" in summary
    report_html = Path("report.html").read_text("utf-8")
    assert all(
        text in report_html for text in ("&lt;script&gt;", "Decision boundary", "Each layer over time", "Columns")
    )
    assert "<script" not in report_html

    header, *rows = run_predict(run_cli, "t.csv")
    assert header[1:4] == ["'@len[/b]\x1b[2J", "prediction", "new_prediction"]
    assert {row[0] for row in rows} == {row[3] for row in rows} == {"'=1+1", "<script>", "[red]\x1b[2J"}
    assert [float(row[2] or "nan") for row in rows] == pytest.approx(table.prediction.tolist(), nan_ok=True)


@pytest.mark.slow
def test_commands_handle_names_outside_stdout_encoding():
    make_bird_table().rename(columns={"mass": "質量"}).to_csv("t.csv", index=False)
    assert r"\u8cea" in run_python("-m", "minigrad", *TRAIN_COMMAND, PYTHONIOENCODING="ascii").stdout
    assert "質量" in run_python("-m", "minigrad", "predict", "model", "t.csv", PYTHONIOENCODING="ascii").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "./t.csv"], "overwrite"),
        (["--out", "link"], "overwrite"),
        (["--report", "t.csv"], "overwrite"),
        (["--report", "model"], "overwrite"),
        (["--out", "nowhere/model"], "directory nowhere does not exist"),
        (["--target", "knid"], "knid"),
        (["--target", "mass", "--target", "kind"], "must all be numeric"),
        (["--zone", "Mars/Olympus"], "zone must be a time zone"),
        (["--sheet", "birds"], "--sheet requires"),
        (["--layers", "wide"], "--layers"),
        (["--class-weight", "auk=x"], "--class-weight"),
        (["--optimizer", "adma"], "adma"),
        (["--encoding", "klingon"], "klingon"),
        (["--lr", "1e30", "--target", "mass"], "diverged"),
    ],
)
def test_train_reports_invalid_argument_and_writes_no_files(run_cli, arguments, message):
    original_content = Path("t.csv").read_bytes()
    os.link("t.csv", "link")
    assert message in run_cli(*(TRAIN_COMMAND[:-2] if "--target" in arguments else TRAIN_COMMAND), *arguments, status=2)
    assert (sorted(os.listdir()), Path("t.csv").read_bytes()) == (["link", "t.csv"], original_content)


@pytest.mark.slow
def test_predict_rejects_invalid_input_before_writing_output(run_cli):
    run_cli(*TRAIN_COMMAND)
    make_bird_table().drop(columns="length").to_csv("short.csv")
    for model, table, message in [
        ("model", "short.csv", "'length'"),
        ("t.csv", "model", "t.csv"),
        ("model", "no", "no"),
    ]:
        assert message in run_cli("predict", model, table, status=2)
        assert run_cli.last_result.stdout == ""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_sigint_stops_all_training_threads():
    code = """
import signal, threading
from minigrad import tabular
signal.signal(signal.SIGINT, signal.default_int_handler)
tabular.train("t.csv", "kind", epochs=1)
threading.Timer(0.5, print, ["training"], {"flush": True}).start()
tabular.train("t.csv", "kind", epochs=10**7)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


@pytest.mark.slow
def test_predict_warns_about_unseen_category(run_cli):
    run_cli(*TRAIN_COMMAND)
    make_bird_table(9).assign(island=["Dream"] * 7 + ["Draem"] * 2).to_csv("new.csv", index=False)
    assert len(run_predict(run_cli, "new.csv")) == 10
    assert "In 'island', 2 of the cells are new or rare, such as 'Draem'" in run_cli.last_result.stderr


TRAIN_JSON_KEYS = "model target validation stricter leaks task classes importance columns notes seconds"
SCORE_JSON_KEYS = "metric value baseline rows log_loss baseline_log_loss auc class_rows recall precision"
COMPARE_JSON_KEYS = "ranking metric method winner verdict"
RANKING_JSON_KEYS = "optimizer lr mean spread clearly_behind at_edge diverged scores rates rate_scores curves"


@pytest.mark.parametrize("targets", [["kind"], ["mass", "length"]], ids=["one target", "two targets"])
def test_train_json_has_stable_keys(run_cli, targets):
    target_flags = [f"--target={target}" for target in targets]
    run_cli("train", "t.csv", "--out", "model", "--epochs", 1, "--layers", 4, "--json", *target_flags)
    result = json.loads(run_cli.last_result.stdout)
    assert list(result) == TRAIN_JSON_KEYS.split()
    assert list(result["columns"]) == ["kind", "island", "length", "depth", "mass", "seen"]

    # With several targets, each per-target key holds a list in the order of the --target flags.
    per_target = {key: result[key] for key in ("target", "validation", "stricter", "leaks")}
    if len(targets) == 1:
        per_target = {key: [value] for key, value in per_target.items()}
    assert per_target["target"] == targets
    assert [type(leaks) for leaks in per_target["leaks"]] == [dict] * len(targets)
    for validation_score, split_scores in zip(per_target["validation"], per_target["stricter"], strict=True):
        assert list(validation_score) == SCORE_JSON_KEYS.split()
        assert list(split_scores) == ["the latest rows by 'seen'"]
        assert list(split_scores["the latest rows by 'seen'"]) == SCORE_JSON_KEYS.split()


def test_compare_json_has_stable_keys(run_cli):
    flags = ["--rates", 1, "--seeds", 2, "--epochs", 1, "-o", "sgd", "--json"]
    run_cli("compare", "t.csv", "--target", "mass", *flags)
    result = json.loads(run_cli.last_result.stdout)
    assert list(result) == COMPARE_JSON_KEYS.split()
    assert [list(entry) for entry in result["ranking"]] == [RANKING_JSON_KEYS.split()]
