"""Command outputs: overwrite protection for files that minigrad did not write, and JSON encoding."""

import json
import os
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import minigrad as mg
from minigrad import tabular
from minigrad.cli.common import print_json
from minigrad.display.plotting import save_figure
from minigrad.io.overwrite import check_output
from minigrad.tabular.training import api, html_report
from tests.helpers import make_bird_table, make_small_mlp

TRAIN_COMMAND = ("train", "t.csv", "--target", "kind", "--epochs", 1)
OUTPUT_COMMANDS = [
    ("test.csv", (*TRAIN_COMMAND, "--out", "test.csv")),
    ("notes.html", (*TRAIN_COMMAND, "--out", "model", "--report", "notes.html")),
    ("figure.png", ("kernels", "--only", "sgd", "--plot", "figure.png")),
    ("compare.png", ("compare",)),
    ("race.png", ("race",)),
    ("race.html", ("race",)),
    ("report.html", ("demo",)),
]


@pytest.fixture(autouse=True)
def _training_csv(run_cli):
    make_bird_table().to_csv("t.csv", index=False)


@pytest.mark.parametrize("content", ["user content", "<!doctype html><p>Made by minigrad, with user comments"])
@pytest.mark.parametrize(("filename", "command"), OUTPUT_COMMANDS)
def test_command_rejects_user_file_before_training(run_cli, filename, command, content, monkeypatch):
    monkeypatch.setattr(api, "prepare_table", None)
    Path(filename).write_text(content)
    assert f"{filename} exists, and minigrad did not write it" in run_cli(*command, status=2)
    assert Path(filename).read_text() == content
    assert sorted(os.listdir()) == sorted([filename, "t.csv"])


@pytest.mark.slow
def test_train_overwrites_previous_outputs_and_empty_files(run_cli):
    Path("model").touch()
    output_contents = []
    for seed in (0, 1):
        run_cli(*TRAIN_COMMAND, "--seed", seed, "--out", "model", "--report", "page.html")
        output_contents += [Path("model").read_bytes(), Path("page.html").read_bytes()]
    assert len(set(output_contents)) == 4
    run_cli(*TRAIN_COMMAND, "--out", os.devnull, "--report", os.devnull)


@pytest.mark.slow
def test_train_rejects_existing_output_of_different_kind(run_cli):
    run_cli(*TRAIN_COMMAND, "--out", "model", "--report", "page.html")
    mg.save("weights", make_small_mlp())
    for flags in (("--out", "weights"), ("--out", "page.html"), ("--out", "new", "--report", "model")):
        assert "did not write it as an output of type" in run_cli(*TRAIN_COMMAND, *flags, status=2)


@pytest.mark.parametrize("filename", ["a.png", "a.svg", "a.pdf"])
def test_check_output_accepts_only_images_with_creator_signature(filename):
    figure = Figure()
    figure.text(0, 0, "Made by minigrad")
    figure.savefig(filename, metadata={"Title": "Made by minigrad"})
    with pytest.raises(FileExistsError):
        check_output(filename, "image")
    save_figure(figure, filename)
    check_output(filename, "image")


@pytest.mark.slow
@pytest.mark.parametrize("filename", ["model", "page.html"])
def test_train_preserves_file_created_during_training(run_cli, filename, monkeypatch):
    original_prepare_table = api.prepare_table

    def create_file_and_prepare(*arguments):
        Path(filename).write_text("user content")
        return original_prepare_table(*arguments)

    monkeypatch.setattr(api, "prepare_table", create_file_and_prepare)
    run_cli(*TRAIN_COMMAND, "--out", "model", "--report", "page.html", status=2)
    assert Path(filename).read_text() == "user content"


def test_train_saves_model_when_report_fails(run_cli, monkeypatch):
    monkeypatch.setattr(html_report, "build_table_report", lambda *_: 1 / 0)
    run_cli(*TRAIN_COMMAND, "--out", "model", "--report", "page.html", status=2)
    assert len(tabular.load("model").predict("t.csv")) == 120


def test_print_json_encodes_non_finite_floats_as_null(capsys):
    print_json({"a": [float("nan"), -float("inf"), 0.1], "NaN": "Infinity"})
    assert json.loads(capsys.readouterr().out) == {"a": [None, None, 0.1], "NaN": "Infinity"}
