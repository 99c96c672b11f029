"""Checkpoints: model files that also hold everything that `fit` needs to resume a run exactly."""

import bisect
import dataclasses
import math
import os
import time
import warnings
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from minigrad import seeding
from minigrad.arrays import Array
from minigrad.io import storage
from minigrad.io.files import FileInUseError, FilePath, check_writable
from minigrad.io.storage import FileContents
from minigrad.monitor.step_log import LayerHistory
from minigrad.train.history import History
from minigrad.train.rollback import RollbackPoint
from minigrad.train.run_config import Attributes, OverrideTracker, RunConfig
from minigrad.train.serialization import RESERVED_PREFIX, deserialize_model, serialize_model
from minigrad.train.trainer import Trainer

# The interval between saves is at least this long, and long enough to limit saving to this fraction of the run time.
MIN_SAVE_INTERVAL_SECONDS = 0.5
MAX_SAVE_TIME_FRACTION = 0.05
# Warn once the file has been in use for this long, because a crash would lose the epochs since the last save.
IN_USE_WARNING_SECONDS = 60.0

# With `patience`, the unprefixed tensor names hold the best weights, and the last weights have this prefix.
_LAST_WEIGHTS_PREFIX = "minigrad/last/"


class _RunState(NamedTuple):
    """A copy of everything that a callback can modify."""

    model_contents: FileContents
    config_values: dict[str, Any]
    attributes: Attributes


class Checkpointer:
    """Saves and resumes the run of a `Trainer`. Every rank has an instance, but only rank 0 accesses the file."""

    def __init__(self, path: FilePath, trainer: Trainer, epochs: int, has_callback: bool) -> None:
        self.path = os.path.join(os.getcwd(), path)  # Absolute, because a callback may change the working directory.
        self.trainer = trainer
        self.has_callback = has_callback
        self.config = RunConfig(trainer, epochs)
        self.override_tracker = OverrideTracker(self.config)
        self.is_callback_pending = False  # True if the resumed run's last callback did not return.
        self._is_rank_zero = trainer.process_group.rank == 0
        self._state_before_callback: _RunState | None = None
        self._has_unsaved_changes = False
        self._next_save_time = 0.0
        self._warning_time: float | None = None  # None unless the last save found the file in use.

    def load_if_present(self, resume: bool, use_saved_seed: bool) -> None:
        """Restore the run from the file, if it exists. If this raises, the model and the optimizer are unchanged."""
        trainer = self.trainer
        contents = trainer.process_group.broadcast(self._read_file(resume) if self._is_rank_zero else None)
        if contents is None:
            return
        rollback_point = RollbackPoint(trainer.objective, trainer.optimizer, has_user_code=True)
        rollback_point.save_state()
        try:
            with storage.wrap_load_errors(self.path):
                self._restore_run(contents, use_saved_seed)
        except BaseException:
            rollback_point.restore_state(all_attributes=True)
            raise

    def on_epoch_end(self) -> None:
        """Copy the state before the callback. If the callback raises, that state is saved, and a resume reruns it."""
        self._has_unsaved_changes = True
        if self.has_callback and self._is_rank_zero:
            self._state_before_callback = self._capture_state()

    def on_callback_end(self) -> None:
        """Discard the state from before the callback, so that the next save includes the callback's changes."""
        self._has_unsaved_changes = True
        self._state_before_callback = None

    @property
    def is_due(self) -> bool:
        """Whether the interval since the last save has elapsed."""
        return time.perf_counter() >= self._next_save_time

    def save_checkpoint(self, is_final: bool = False) -> None:
        """Write the state after the last completed epoch, unless the file is up to date.

        If the file is in use, the next save tries again. The final save writes a recovery file instead, and warns.
        """
        if not self._has_unsaved_changes or not self._is_rank_zero:
            return
        start_time = time.perf_counter()
        with self.trainer.rollback_point.use_saved_state() if self.trainer.is_mid_epoch else nullcontext():
            contents = self._serialize_run()
        try:
            storage.write_file(self.path, contents, best_effort=not is_final)
        except FileInUseError as error:
            self._report_file_in_use(error, is_final)
        else:
            self._has_unsaved_changes = False
            self._warning_time = None
        end_time = time.perf_counter()
        interval_seconds = max(MIN_SAVE_INTERVAL_SECONDS, (end_time - start_time) / MAX_SAVE_TIME_FRACTION)
        self._next_save_time = end_time + interval_seconds

    def _report_file_in_use(self, error: FileInUseError, is_final: bool) -> None:
        current_time = time.perf_counter()
        if self._warning_time is None:
            self._warning_time = current_time + IN_USE_WARNING_SECONDS
        if is_final:
            warnings.warn(f"the checkpoint is out of date: {error}", RuntimeWarning, stacklevel=2)
        elif current_time >= self._warning_time:
            self._warning_time = math.inf
            warnings.warn(f"training continues without checkpoints: {error}", RuntimeWarning, stacklevel=2)

    def _capture_state(self) -> _RunState:
        model_contents = serialize_model(self.trainer.model, self.trainer.optimizer)
        if self.has_callback or self.trainer.rollback_point.has_user_code:
            model_contents.metadata["random_stream"] = int(seeding.global_counter[0])
        return _RunState(model_contents, self.config.collect_values(), self.config.collect_attributes())

    def _serialize_run(self) -> FileContents:
        """Return the file's contents. The unprefixed names hold the final weights, so `mg.load` reads the best ones."""
        state = self._state_before_callback or self._capture_state()
        arrays, model_metadata = state.model_contents
        best_weights = self.trainer.best_weights
        if best_weights is not None:
            last_weights = _select_weights(arrays, best_weights)
            other_arrays = {name: array for name, array in arrays.items() if name not in last_weights}
            arrays = other_arrays | best_weights | storage.add_prefix(_LAST_WEIGHTS_PREFIX, last_weights)
        run_metadata = {
            "kind": "checkpoint",
            "history": _serialize_history(self.trainer.history),
            "owes_callback": self._state_before_callback is not None,
        }
        config_metadata = self.override_tracker.serialize_config(state.config_values, state.attributes)
        return FileContents(arrays, model_metadata | run_metadata | config_metadata)

    def _read_file(self, resume: bool) -> FileContents | None:
        check_writable(self.path)
        if not os.path.exists(self.path):
            return None
        if not resume:
            raise FileExistsError(
                f"{self.path} exists: pass resume=True to continue that run, or choose another checkpoint path"
            )
        return storage.read_file(self.path)

    def _restore_run(self, contents: FileContents, use_saved_seed: bool) -> None:
        trainer = self.trainer
        metadata = contents.metadata
        if metadata.get("kind") != "checkpoint":
            raise ValueError("the file is not a checkpoint from fit; use mg.load to read a model file")
        if use_saved_seed:
            trainer.seed = metadata["settings"]["seed"]
        saved_history = _deserialize_history(metadata["history"], trainer.history)
        last_weights = contents.select_arrays(_LAST_WEIGHTS_PREFIX)
        arrays = contents.arrays
        if last_weights:
            reserved_arrays = storage.add_prefix(RESERVED_PREFIX, contents.select_arrays(RESERVED_PREFIX))
            arrays = reserved_arrays | last_weights

        with self.override_tracker.apply_overrides(metadata, self.has_callback):
            deserialize_model(FileContents(arrays, metadata), trainer.model, trainer.optimizer, check_layers=False)

        if "random_stream" in metadata and self._is_rank_zero:
            seeding.global_counter[0] = np.uint64(metadata["random_stream"])
        vars(trainer.history).update(vars(saved_history))
        if last_weights:
            trainer.best_weights = _select_weights(contents.arrays, last_weights)
        self.is_callback_pending = self.has_callback and metadata.get("owes_callback", False)


def _select_weights(arrays: dict[str, Array], reference_weights: dict[str, Array]) -> dict[str, Array]:
    """Return the model's weights from `arrays`, with the external parameters that `reference_weights` contains."""
    return {
        name: array
        for name, array in arrays.items()
        if name in reference_weights or not name.startswith(RESERVED_PREFIX)
    }


def _serialize_history(history: History) -> dict[str, Any]:
    layers = {}
    for name, layer in history.layers.items():
        # Omit the measurements from an incomplete epoch.
        measurement_count = bisect.bisect_right(layer.step, history.steps)
        if measurement_count:
            layers[name] = {
                "step": layer.step[:measurement_count],
                "grad_norm": layer.grad_norm[:measurement_count],
                "update_norm": layer.update_norm[:measurement_count],
                "weight_norm": layer.weight_norm[:measurement_count],
            }
    return {
        "loss": history.loss,
        "val_loss": history.val_loss,
        "lr": history.lr,
        "best_epoch": history.best_epoch,
        "steps": history.steps,
        "seconds": history.seconds,
        "layers": layers,
        "metrics": history.metrics,
    }


def _deserialize_history(serialized_history: dict[str, Any], current_history: History) -> History:
    """Return the saved history, with the `compiled` and `eager_reason` of `current_history`."""
    layers = {
        name: LayerHistory(
            step=layer["step"],
            grad_norm=layer["grad_norm"],
            update_norm=layer["update_norm"],
            weight_norm=layer["weight_norm"],
        )
        for name, layer in serialized_history["layers"].items()
    }
    return dataclasses.replace(
        current_history,
        loss=serialized_history["loss"],
        val_loss=serialized_history["val_loss"],
        lr=serialized_history["lr"],
        best_epoch=serialized_history["best_epoch"],
        steps=serialized_history["steps"],
        seconds=serialized_history["seconds"],
        layers=layers,
        metrics=serialized_history["metrics"],
    )
