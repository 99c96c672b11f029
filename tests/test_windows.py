"""Files in use, narrow output encodings, ports and arguments on Windows. Other systems simulate the same conditions."""

import errno
import io
import os
import socket
import sys
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path

import pytest
from rich.console import Console

import minigrad as mg
from minigrad import cli
from minigrad.display.sections import Displayable, Section
from minigrad.io import files
from minigrad.play import server
from minigrad.tabular.summary import build_importance_section
from minigrad.testing import CheckResult, KernelReport
from minigrad.train import checkpoint
from tests.helpers import assert_same_state, fit_model, make_small_mlp


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RETRY_DELAYS_SECONDS", (0.001, 0.001))
    monkeypatch.setattr(checkpoint.Checkpointer, "is_due", True)
    return tmp_path / "run.safetensors"


@contextmanager
def hold_open(path):
    """Prevent `path` from being replaced, as an open handle does on Windows."""
    original_replace = Path.replace

    def replace_unless_open(source, target):
        if target == path.resolve():
            error = PermissionError(errno.EACCES, "Sharing violation")
            error.winerror = 32
            raise error
        return original_replace(source, target)

    with path.open("rb"), pytest.MonkeyPatch.context() as patch:
        if sys.platform != "win32":
            patch.setattr(Path, "replace", replace_unless_open)
        yield


def load_model(path):
    model = make_small_mlp(seed=1)
    mg.load(path, model)
    return model


def train_with_open_checkpoint(model, path, close_epoch=None):
    """Train for 6 epochs, with `path` open from epoch 2 to `close_epoch`. Return the saved epoch count after each."""
    saved_epochs = []
    with ExitStack() as handles:

        def record_saved_epoch(history):
            if len(history.loss) == 2:
                handles.enter_context(hold_open(path))
            if len(history.loss) == close_epoch:
                handles.close()
            saved_epochs.append(load_model(path).epochs_trained if path.exists() else 0)

        fit_model(model, epochs=6, checkpoint=path, callback=record_saved_epoch, compile=False)
    return saved_epochs


@pytest.mark.slow
def test_fit_saves_once_checkpoint_is_closed(path):
    model = make_small_mlp()
    assert train_with_open_checkpoint(model, path, close_epoch=4) == [0, 1, 1, 1, 4, 5]
    assert_same_state(load_model(path), model)
    assert list(path.parent.iterdir()) == [path]


def test_fit_writes_recovery_file_if_checkpoint_stays_open(path):
    model = make_small_mlp()
    with pytest.warns(RuntimeWarning, match="out of date.*open in another process") as recorded_warnings:
        train_with_open_checkpoint(model, path)
    (recovery_path,) = set(path.parent.iterdir()) - {path}
    assert recovery_path.name in str(recorded_warnings[0].message)
    assert load_model(path).epochs_trained == 1
    assert_same_state(load_model(recovery_path), model)


def test_fit_warns_once_if_checkpoint_stays_open_past_timeout(path, monkeypatch):
    monkeypatch.setattr(checkpoint, "IN_USE_WARNING_SECONDS", 0)
    with pytest.warns(RuntimeWarning, match="continues without checkpoints") as recorded_warnings:
        train_with_open_checkpoint(make_small_mlp(), path, close_epoch=5)
    assert len(recorded_warnings) == 1


@pytest.mark.parametrize("error_code", [errno.EACCES, errno.ENOSPC])
def test_fit_raises_other_write_errors(path, monkeypatch, error_code):
    def raise_os_error(source, target):
        raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(Path, "replace", raise_os_error)
    with pytest.raises(OSError, match=os.strerror(error_code)):
        fit_model(make_small_mlp(), checkpoint=path, compile=False)
    assert list(path.parent.iterdir()) == []


def test_save_retries_until_file_is_closed(path, monkeypatch):
    path.write_bytes(b"old")
    with ExitStack() as handles:
        handles.enter_context(hold_open(path))
        monkeypatch.setattr(files.time, "sleep", lambda seconds: handles.close())
        files.write_atomically(path, b"new")
    assert path.read_bytes() == b"new"
    assert list(path.parent.iterdir()) == [path]


def test_save_to_open_file_raises_and_preserves_content(path):
    path.write_bytes(b"old")
    model = make_small_mlp()
    with hold_open(path), pytest.raises(PermissionError, match="open in another process") as error_info:
        mg.save(path, model)
    (recovery_path,) = set(path.parent.iterdir()) - {path}
    assert recovery_path.name in str(error_info.value)
    assert path.read_bytes() == b"old"
    assert_same_state(load_model(recovery_path), model)


class NonAsciiResult(Displayable):
    def build_sections(self):
        return [build_importance_section("Importance", {"é": 0.9, "体重": 0.1}), Section("1 − β₁")]


def print_with_encoding(encoding, value, print_function=print):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    with redirect_stdout(stream):
        print_function(value)
    return stream.buffer.getvalue().decode(encoding)


@pytest.mark.parametrize("print_function", [print, lambda value: Console().print(value)], ids=["print", "rich"])
@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("cp1252", ["###", "é", r"\u4f53\u91cd", "1 - beta1"]),
        ("ascii", ["###", r"\xe9", "1 - beta1"]),
        ("utf-8", ["███", "é", "体重", "1 − β₁"]),
    ],
)
def test_results_print_in_any_encoding(encoding, expected, print_function):
    output = print_with_encoding(encoding, NonAsciiResult(), print_function)
    assert [text for text in expected if text not in output] == []


def test_check_results_print_in_cp1252():
    report = KernelReport("Rule", [CheckResult("identity", False, "V in place of √V")])
    for value in (report, report["identity"], report.failures):
        assert "V in place of sqrt V" in print_with_encoding("cp1252", value)


def test_port_in_use_names_cause(monkeypatch):
    monkeypatch.setattr(os, "strerror", lambda code: "Unknown error")
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(OSError, match="already in use"):
        server._create_listening_socket(listener.getsockname()[1])


def test_arguments_are_not_expanded_as_globs(monkeypatch):
    calls = []
    monkeypatch.setattr(cli, "app", lambda **options: calls.append(options))
    monkeypatch.setattr(cli.gc, "freeze", lambda: None)
    with redirect_stdout(io.StringIO()):
        cli.main()
    assert calls[0]["windows_expand_args"] is False
