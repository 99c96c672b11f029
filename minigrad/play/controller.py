"""The application logic of one page: it handles commands and builds frames, independently of threads and sockets."""

import base64
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import minigrad as mg
from minigrad.play import network_views, views
from minigrad.play.config import HyperparameterHistory, RunConfig
from minigrad.play.datasets import Dataset, load_builtin_dataset
from minigrad.play.experiments import EXPERIMENTS
from minigrad.play.optimizers import OptimizerSpec
from minigrad.play.run import Run
from minigrad.play.script_export import generate_model_statement, generate_script
from minigrad.play.tables import LoadedTable, TableStore
from minigrad.play.timeline import DiagnosisReport
from minigrad.play.views import View

SPEEDS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, None)  # in steps per second; None is unlimited
_WEIGHT_REFRESH_SECONDS = 0.25  # during training, the selected weight's values refresh slowly enough to be read

MessageSender = Callable[[str, View], None]  # takes a message's type and its payload


class Controller:
    """The state of one page. A command that raises an exception leaves the run unchanged."""

    run: Run

    def __init__(
        self, specs: Mapping[str, OptimizerSpec], initial_table: LoadedTable | None, send_message: MessageSender
    ) -> None:
        self.is_playing = False
        self.speed_index = SPEEDS.index(200)
        self._specs = specs
        self._send_message = send_message
        self._tables = TableStore(initial_table)
        self._requested_trainer_index = 0
        self._shows_gradients = False
        self._hyperparameter_history: HyperparameterHistory = {}
        self._weight_view: View = {}
        self._weight_view_expiry = 0.0
        fields = {"data": "table"} if initial_table else {"experiment": "spiral"}
        self._start_run(RunConfig.from_fields(fields, specs))

    @property
    def trainer_index(self) -> int:
        """The index of the trainer that the page inspects and exports."""
        return min(self._requested_trainer_index, len(self.run.trainers) - 1)

    def handle_command(self, command: Mapping[str, Any]) -> None:
        """Execute a command from the page. Raise `ValueError` if it is unknown or has invalid arguments."""
        self._weight_view_expiry = 0.0
        match command:
            case {"action": "play" | "pause" as action}:
                self.is_playing = action == "play"
            case {"action": "step"}:
                self.is_playing = False
                self.run_steps(1)
            case {"action": "reset"}:
                self.run = Run(self.run.config, self.run.dataset)
                self.is_playing = False
            case {"action": "setSpeed", "speedIndex": int(speed_index)} if speed_index in range(len(SPEEDS)):
                self.speed_index = speed_index
            case {"action": "seek", "step": int(step)}:
                self.run.seek_step(step)
                self.is_playing = False
            case {"action": "updateConfig", "fields": dict(fields)}:
                self._update_config(_validate_fields(fields))
            case {"action": "loadConfig", "fields": dict(fields)}:
                self._load_config(_validate_fields(fields))
                self.is_playing = False
            case {"action": "loadExperiment", "name": str(name)} if name in EXPERIMENTS:
                self._load_config(EXPERIMENTS[name].fields | {"experiment": name})
                self.is_playing = True
            case {
                "action": "selectWeight",
                "layerIndex": int(layer_index),
                "unitIndex": int(unit_index),
                "inputIndex": int(input_index),
            }:
                self._selection = network_views.WeightSelection(layer_index, unit_index, input_index)
            case {"action": "setView", "trainerIndex": 0 | 1 as trainer_index, "showsGradients": bool(shows_gradients)}:
                self._requested_trainer_index = trainer_index
                self._shows_gradients = shows_gradients
            case {"action": "uploadTable", "name": str(name), "content": str(content)}:
                self._tables.add_upload(name, base64.b64decode(content))
                self._load_table({})
            case {"action": "discardTable"}:
                self._tables.discard_latest()
                self._send_message("table", self._tables.build_view())
            case {"action": "setTableOptions", "fields": dict(fields)}:
                self._load_table(_validate_fields(fields))
            case {"action": "exportScript"}:
                self.is_playing = False  # so that the page keeps showing the loss that the script prints
                state = self.run.checkpoint.records[self.trainer_index].state
                script = generate_script(self.run.config, self.run.trainers[self.trainer_index], state)
                self._send_file("minigrad_run.py", script.encode())
            case {"action": "exportModel"}:
                self.is_playing = False
                self._send_file("model.safetensors", self._serialize_model())
            case _:
                raise ValueError("the page sent an unknown or malformed command")

    def run_steps(self, step_count: int) -> None:
        """Train for `step_count` steps, and pause if every trainer has failed."""
        self.run.run_steps(step_count)
        if self.run.has_failed:
            self.is_playing = False

    def send_dataset(self) -> None:
        """Send the view of the dataset and the state of the table form."""
        self._send_message("dataset", views.build_dataset_view(self.run.dataset))
        self._send_message("table", self._tables.build_view())

    def build_frame(self) -> View:
        """Return the page's state at the current checkpoint."""
        run = self.run
        trainer = run.trainers[self.trainer_index]
        layer_sizes = run.config.get_layer_sizes(run.dataset)
        selection = self._selection.clamp_indices(layer_sizes)
        if not self.is_playing or time.monotonic() > self._weight_view_expiry:
            past_checkpoints = run.timeline.checkpoints[: run.timeline.current_index + 1]
            states = [checkpoint.records[self.trainer_index].state for checkpoint in past_checkpoints]
            self._weight_view = network_views.build_weight_view(trainer, layer_sizes, selection, states)
            self._weight_view_expiry = time.monotonic() + _WEIGHT_REFRESH_SECONDS
        return {
            "isPlaying": self.is_playing,
            "speedIndex": self.speed_index,
            "fields": run.config.to_fields(),
            "step": run.checkpoint.step,
            "checkpointSteps": [checkpoint.step for checkpoint in run.timeline.checkpoints],
            "trainers": [self._build_trainer_view(trainer_index) for trainer_index in range(len(run.trainers))],
            "trainerIndex": self.trainer_index,
            "showsGradients": self._shows_gradients,
            "selection": selection.build_view(),
            "network": network_views.build_network_view(trainer, layer_sizes, selection, self._shows_gradients),
            "weight": self._weight_view,
            "modelStatement": generate_model_statement(run.config, run.dataset),
        }

    def _build_trainer_view(self, trainer_index: int) -> View:
        run = self.run
        record = run.checkpoint.records[trainer_index]
        states = [checkpoint.records[trainer_index].state for checkpoint in run.timeline.checkpoints]
        optimizer_names = [optimizer.spec.name for optimizer in run.config.optimizers]
        name = optimizer_names[trainer_index]
        if optimizer_names.count(name) > 1:
            name = f"{name} {trainer_index + 1}"
        return {
            "name": name,
            "step": record.state.step,
            "trainingMetrics": views.build_metrics_view(run.dataset, record.state.training_metrics),
            "testMetrics": views.build_metrics_view(run.dataset, record.state.test_metrics),
            "lossHistory": [(state.step, state.training_metrics.loss, state.test_metrics.loss) for state in states],
            "predictions": views.build_predictions_view(run.load_eval_model(trainer_index), run.dataset),
            "failure": record.failure,
            "report": None if record.report is None else _build_report_view(record.report),
        }

    def _load_config(self, fields: Mapping[str, str]) -> None:
        self._start_run(RunConfig.from_fields(fields, self._specs))
        self._hyperparameter_history = {}

    def _update_config(self, changes: Mapping[str, str]) -> None:
        self._hyperparameter_history |= self.run.config.get_hyperparameter_fields()
        config = self.run.config.apply_changes(changes, self._specs, self._hyperparameter_history)
        if config.can_continue_from(self.run.config):
            self.run.update_config(config)
        else:
            self._start_run(config)

    def _start_run(self, config: RunConfig) -> None:
        self.run = Run(config, self._load_dataset(config))
        self._selection = network_views.select_default_weight(self.run.trainers[0])
        self.send_dataset()

    def _load_dataset(self, config: RunConfig) -> Dataset:
        if config.dataset_name == "table":
            return self._tables.get_dataset()
        return load_builtin_dataset(config.dataset_name, config.point_count, config.noise, config.seed)

    def _load_table(self, fields: Mapping[str, str]) -> None:
        """Start a run on the latest upload. A reloaded table keeps the configuration; a new one gets the defaults."""
        if self.run.config.dataset_name == "table" and self._tables.is_reloading_active_file:
            config = self.run.config
        else:
            config = RunConfig.from_fields({"data": "table"}, self._specs)
        try:
            self._tables.load_latest(fields, config.check_limits)
        finally:
            self._send_message("table", self._tables.build_view())
        self._start_run(config)

    def _serialize_model(self) -> bytes:
        model = self.run.load_eval_model(self.trainer_index)
        table = self.run.dataset.table
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.safetensors")
            if table is None:
                mg.save(path, model)
            else:
                table.table_model(model).save(path)
            return path.read_bytes()

    def _send_file(self, name: str, content: bytes) -> None:
        self._send_message("file", {"name": name, "content": base64.b64encode(content).decode()})


def _build_report_view(report: DiagnosisReport) -> View:
    findings = [
        {"kind": finding.kind, "title": finding.title, "evidence": finding.evidence, "suggestion": finding.remedy}
        for finding in report.findings
    ]
    return {"step": report.step, "findings": findings}


def _validate_fields(fields: dict[Any, Any]) -> dict[str, str]:
    """Return `fields` if every value is a string of bounded length. Multiline values, which are lists, get more."""
    for name, text in fields.items():
        if not isinstance(text, str) or len(name) > 200 or len(text) > (20_000 if "\n" in text else 1000):
            raise ValueError(f"{name[:60]} must be a string of at most 1,000 characters")
    return fields
