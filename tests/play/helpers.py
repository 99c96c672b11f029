"""Test data and drivers shared by the playground's tests."""

import base64
import io
import os
import queue
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from unittest import mock

import pandas as pd
import pytest

from minigrad.play.controller import Controller
from minigrad.play.diagnosis_worker import DiagnosisWorker
from minigrad.play.optimizers import build_optimizer_specs
from tests.helpers import assert_same_state, make_bird_table

BUILTIN_SPECS = build_optimizer_specs({})

# Each string would be interpreted as markup, code or a template if it were not escaped.
INJECTION_STRINGS = [
    "<img src=x onerror=console.error(1)>",
    "'); raise SystemExit('ran') #",
    '"""\\',
    "{0.__class__} {{ x }}",
]

CUSTOM_OPTIMIZERS_SOURCE = """
from minigrad import optim


class DecayedSGD(optim.ShapedRule):
    lr: float = 0.05
    decay: float = 0.999

    def update(self, w, g, state, t):
        return self.decay * w - self.lr * g


class FailingSGD(optim.SGD):
    compiles = False

    def step(self, closure=None):
        if self.steps == 6:
            raise RuntimeError("simulated failure")
        return super().step(closure)
"""


def make_injection_table():
    """Return a table whose column names are `INJECTION_STRINGS`, and whose class labels contain HTML."""
    table = make_bird_table()[["length", "depth", "island", "kind"]].set_axis(INJECTION_STRINGS, axis=1)
    return table.replace({"auk": "<b>auk</b>", "tern": "</script>"})


@contextmanager
def run_server(*arguments, cwd=None, **environment):
    """Start `minigrad play`, and yield the process with the printed URL as its attribute `url`."""
    command = [sys.executable, "-m", "minigrad", "play", *map(str, arguments)]
    env = os.environ | {name: str(value) for name, value in environment.items()}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=cwd, env=env
    ) as process:
        try:
            process.url = process.stdout.readline().strip()
            assert process.url, process.stderr.read()
            yield process
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


class RecordingController(Controller):
    """A controller without a server, which stores the latest payload of each message type in `messages`."""

    def __init__(self, fields=None, specs=BUILTIN_SPECS):
        self.messages = {}
        super().__init__(specs, None, self.messages.__setitem__)
        self.send_command("loadConfig", fields=fields or {})

    def send_command(self, action, **arguments):
        """Handle the command `action` as if the page had sent it."""
        self.handle_command({"action": action, **arguments})

    def set_fields(self, fields):
        """Change fields of the configuration."""
        self.send_command("updateConfig", fields=fields)

    def upload_table(self, name, content):
        """Upload `content`, which is bytes or a DataFrame."""
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False).encode()
        self.send_command("uploadTable", name=name, content=base64.b64encode(content).decode())

    def download_file(self, action):
        """Return the content of the file that the command `action` exports."""
        self.send_command(action)
        return base64.b64decode(self.messages["file"]["content"])

    def get_state(self, trainer_index=0):
        """Return a trainer's state at the current checkpoint."""
        return self.run.checkpoint.records[trainer_index].state

    def get_trainer_view(self, trainer_index=0):
        """Return a trainer's part of a new frame."""
        return self.build_frame()["trainers"][trainer_index]

    def assert_script_reproduces_run(self):
        """Execute the exported script, check its losses and weights against the run's, and return its source."""
        script = self.download_file("exportScript").decode()
        namespace = {}
        with redirect_stdout(io.StringIO()) as stdout, mock.patch.multiple(sys, argv=["run.py"], path=[*sys.path]):
            exec(script, namespace)
        losses = [float(line.split()[-1]) for line in stdout.getvalue().splitlines()]
        view = self.get_trainer_view(self.trainer_index)
        assert losses == pytest.approx([view["trainingMetrics"]["loss"], view["testMetrics"]["loss"]], rel=6e-4)
        namespace["optimizer"].train()
        assert_same_state(namespace["model"].state_dict(), self.get_state(self.trainer_index).weights)
        return script

    def compute_finding_kinds(self, trainer_index=0):
        """Run a diagnosis worker up to the current checkpoint, and return the kinds of a trainer's findings."""
        report_queue = queue.SimpleQueue()
        worker = DiagnosisWorker(
            self.run, self.run.start_checkpoint, lambda _, index, report: report_queue.put((index, report))
        )
        worker.set_target(self.run.checkpoint, is_paused=True)
        reports = dict(report_queue.get(timeout=120) for _ in self.run.trainers)
        worker.cancel()
        return [finding.kind for finding in reports[trainer_index].findings]
