"""Detection of non-finite losses, weights and optimizer state during `fit`."""

import math
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from minigrad.arrays import Array
from minigrad.optim import Optimizer
from minigrad.optim.algorithms.adam import compute_bias_correction
from minigrad.optim.param_groups import ParamGroup
from minigrad.train.history import DivergenceError, History
from minigrad.train.objective import Objective
from minigrad.train.rollback import RollbackPoint
from minigrad.train.serialization import get_parameter_names

# Above this absolute value in X or y, the error message reports the scale of the data as a likely cause.
_LARGE_DATA_MAGNITUDE = 100
_MAX_FLOAT = {np.dtype(float_type): float(np.finfo(float_type).max) for float_type in (np.float32, np.float64)}


@dataclass
class DivergenceDetector:
    """Raises `DivergenceError`, with suggested fixes, when a value of the run is no longer finite."""

    objective: Objective
    optimizer: Optimizer
    history: History
    rollback_point: RollbackPoint
    restores_best_weights: bool

    def check_loss(self, name: str, value: float) -> None:
        """Raise if `value` is not finite. `name` identifies the loss in the message."""
        if not math.isfinite(value):
            self._raise_divergence(f"the {name} is {value}")

    def check_arrays(self) -> None:
        """Raise if a parameter or a buffer became non-finite in this epoch, or if an optimizer slot overflowed."""
        for name, array in self.rollback_point.get_weights().items():
            if array.size and not math.isfinite(array.item(array.argmax()) - array.item(array.argmin())):
                # A mask may be initialized with −inf, so only changed elements count.
                is_unchanged = array == self.rollback_point.get_saved_weight(name)
                if not (np.isfinite(array) | is_unchanged).all():
                    self._raise_divergence(f"{name} is no longer finite")
        for group in self.optimizer.get_all_groups():
            self._check_slots(group)

    def _check_slots(self, group: ParamGroup) -> None:
        """Detect slot overflow. An infinite mean square gives updates of 0, so the weights stay finite but stall."""
        for parameter, state in group.states.items():
            range_fraction = _compute_usable_range_fraction(group, state.t.value)
            for slot, array in zip(group.slots, state.arrays, strict=True):
                if array is None or not array.size:
                    continue
                if array.item(array.argmax()) <= _MAX_FLOAT[array.dtype] * range_fraction:
                    continue
                if math.isfinite(group.get_initial_value(slot)):  # A running minimum may be initialized with inf.
                    names = get_parameter_names(self.objective.model, self.optimizer)
                    name = dict(zip(self.optimizer.parameters(), names, strict=True))[parameter]
                    self._raise_divergence(
                        f"the optimizer's {slot.name} for {name} has overflowed {array.dtype}, "
                        "because the gradients are too large"
                    )

    def _raise_divergence(self, cause: str) -> NoReturn:
        symptom = f"training diverged in epoch {len(self.history.loss) + 1}: {cause}"
        sentences = [f"{symptom}."]
        max_input = _compute_max_abs(self.objective.training.X)
        max_target = _compute_max_abs(self.objective.training.y)
        if max(max_input, max_target) > _LARGE_DATA_MAGNITUDE:
            sentences.append(f"The scale of the data is large: max |X| = {max_input:.3g}, max |y| = {max_target:.3g}.")
        sentences.append("Lower the learning rate, pass clip_norm, or standardize X and y.")
        if self.restores_best_weights and self.history.best_epoch is not None:
            sentences.append(f"The model has the weights of the best epoch, {self.history.best_epoch}.")
        else:
            sentences.append("The model and the optimizer were restored to their state before that epoch.")
        raise DivergenceError(" ".join(sentences), self.history, symptom)


def _compute_usable_range_fraction(group: ParamGroup, t: int) -> float:
    """Return the fraction of the largest float that a slot may reach at step `t`.

    Adam and its variants divide V by its bias correction, so V must stay below the largest float by that factor.
    """
    match group.data.get("betas"):
        case (_, beta2) if 0 <= beta2 < 1:
            return compute_bias_correction(beta2, max(t, 1))
    return 1.0


def _compute_max_abs(array: Array) -> float:
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))
