"""Serialization and comparison of learning rates for checkpoints.

A schedule is code, so a file stores its values at sampled steps. For a built-in schedule it also stores the arguments.
"""

import functools
import math
from typing import Any

import numpy as np

from minigrad.optim import schedules
from minigrad.optim.param_groups import LearningRate
from minigrad.train.layer_config import to_json_value

# The number of sampled steps with geometric spacing, and again with linear spacing.
_SAMPLES_PER_SPACING = 64
# The class and the argument names of each built-in schedule. The strings are part of the file format.
_BUILTIN_SCHEDULES: dict[str, tuple[type[Any], tuple[str, ...]]] = {
    "step_decay": (schedules.step_decay, ("lr", "factor", "every_steps")),
    "exponential": (schedules.exponential, ("lr", "factor", "every_steps")),
    "inverse_time": (schedules.inverse_time, ("lr", "decay", "every_steps")),
    "cosine": (schedules.cosine, ("lr", "total_steps", "warmup_steps", "final_lr")),
}


def serialize_lr(lr: LearningRate, last_step: int) -> Any:
    """Return a constant `lr` unchanged, or a JSON-compatible dict for a schedule, sampled up to `last_step`."""
    if not callable(lr):
        return lr
    steps = _select_sample_steps(last_step)
    samples = {"steps": steps, "rates": [_evaluate_lr(lr, step) for step in steps]}
    return samples | _serialize_builtin_schedule(lr)


def deserialize_lr(serialized_lr: Any) -> LearningRate | None:
    """Rebuild a constant or a built-in schedule from `serialize_lr`. Return None for a user-defined schedule."""
    if not isinstance(serialized_lr, dict):
        return serialized_lr
    if "schedule" not in serialized_lr:
        return None
    schedule_type, _ = _BUILTIN_SCHEDULES[serialized_lr["schedule"]]
    return schedule_type(**serialized_lr["arguments"])


def find_lr_mismatch(serialized_lr: Any, lr: LearningRate, last_step: int) -> tuple[str, str] | None:
    """Return the saved and the current learning rate as text if they differ, or None if they match."""
    saved_lr = deserialize_lr(serialized_lr)
    if saved_lr is not None:
        current_lr = deserialize_lr(_serialize_builtin_schedule(lr) if callable(lr) else lr)
        if current_lr is not None:
            return None if saved_lr == current_lr else (_format_lr(saved_lr), _format_lr(current_lr))

    # At least one of them is a user-defined schedule, so compare their values at the sampled steps.
    if not isinstance(serialized_lr, dict):
        steps = _select_sample_steps(last_step)
        serialized_lr = {"steps": steps, "rates": [serialized_lr] * len(steps)}
    for step, saved_value in zip(serialized_lr["steps"], serialized_lr["rates"], strict=True):
        current_value = _evaluate_lr(lr, step)
        if saved_value is None:
            continue
        # The tolerance allows for `cos` and `pow` rounding the last digit differently on another machine.
        if current_value is None or not math.isclose(saved_value, current_value, rel_tol=1e-12):
            return f"{saved_value} at step {step} of the schedule", str(current_value)
    return None


def _format_lr(lr: LearningRate) -> str:
    if not callable(lr):
        return str(lr)
    arguments = ", ".join(f"{name}={value}" for name, value in vars(lr).items())
    return f"the schedule {type(lr).__name__}({arguments})"


def _serialize_builtin_schedule(schedule: LearningRate) -> dict[str, Any]:
    """Return the name and the arguments of a built-in schedule, or an empty dict for a user-defined one."""
    for schedule_name, (schedule_type, argument_names) in _BUILTIN_SCHEDULES.items():
        if type(schedule) is schedule_type:
            arguments = {name: to_json_value(getattr(schedule, name)) for name in argument_names}
            return {"schedule": schedule_name, "arguments": arguments}
    return {}


@functools.lru_cache(maxsize=1)
def _select_sample_steps(last_step: int) -> list[int]:
    """Return steps up to `last_step`: geometrically spaced to cover a warmup, and linearly spaced to cover the rest."""
    geometric_steps = np.geomspace(1, float(last_step), _SAMPLES_PER_SPACING).tolist()
    linear_steps = np.linspace(1, float(last_step), _SAMPLES_PER_SPACING).tolist()
    return sorted({min(round(step), last_step) for step in geometric_steps + linear_steps})


def _evaluate_lr(lr: LearningRate, step: int) -> float | None:
    """Return the learning rate at `step`, or None if the schedule raises or its value is not finite."""
    try:
        value = float(lr(step) if callable(lr) else lr)
    except Exception:  # The run may never reach `step`. If it does, the optimizer raises the error then.
        return None
    return value if math.isfinite(value) else None
