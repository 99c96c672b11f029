"""Learning rate schedules: functions of the step t, which counts an optimizer's steps from 1.

Pass a schedule as `lr=`. Any other function of t works too, provided that it depends on t alone, because a compiled
step evaluates it for many steps in advance. To react to the loss, set `optimizer.lr` in a callback. The schedules
here are dataclasses, so that they can be printed, compared and pickled. Their constructors raise a `ValueError` for an
argument that is out of range.
"""

import math
from dataclasses import KW_ONLY, dataclass

from minigrad.validation import NON_NEGATIVE, Range, check_integer

__all__ = ["cosine", "exponential", "inverse_time", "step_decay"]

_FACTOR_RANGE = Range(0, 1, "(]")


@dataclass(frozen=True)
class _GeometricSchedule:
    lr: float
    factor: float = 0.1
    _: KW_ONLY
    every_steps: int

    def __post_init__(self) -> None:
        NON_NEGATIVE.check("lr", self.lr)
        _FACTOR_RANGE.check("factor", self.factor)
        check_integer("every_steps", self.every_steps, 1)


class step_decay(_GeometricSchedule):
    """Piecewise-constant decay: lr·factor^⌊(t − 1)/every_steps⌋.

    Args:
        lr: The initial learning rate, ≥ 0.
        factor: The multiplier that is applied after every `every_steps` steps, in (0, 1].
        every_steps: The number of steps between decays, at least 1.
    """

    def __call__(self, t: int) -> float:
        return self.lr * self.factor ** ((t - 1) // self.every_steps)


class exponential(_GeometricSchedule):
    """Continuous exponential decay: lr·factor^((t − 1)/every_steps).

    Args:
        lr: The initial learning rate, ≥ 0.
        factor: The decay over `every_steps` steps, in (0, 1].
        every_steps: The number of steps over which the learning rate decays by `factor`, at least 1.
    """

    def __call__(self, t: int) -> float:
        return self.lr * self.factor ** ((t - 1) / self.every_steps)


@dataclass(frozen=True)
class inverse_time:
    """Inverse time decay: lr/(1 + decay·(t − 1)/every_steps), which is slow enough for SGD to converge.

    Args:
        lr: The initial learning rate, ≥ 0.
        decay: The increase of the denominator per `every_steps` steps, ≥ 0.
        every_steps: The time scale in steps, at least 1.
    """

    lr: float
    decay: float = 1.0
    _: KW_ONLY
    every_steps: int = 1

    def __post_init__(self) -> None:
        NON_NEGATIVE.check("lr", self.lr)
        NON_NEGATIVE.check("decay", self.decay)
        check_integer("every_steps", self.every_steps, 1)

    def __call__(self, t: int) -> float:
        return self.lr / (1 + self.decay * (t - 1) / self.every_steps)


@dataclass(frozen=True)
class cosine:
    """Linear warmup to `lr`, followed by cosine annealing to `final_lr`.

    If `final_lr` is 0 and a run would go past `total_steps`, `fit` raises before its first step.

    Args:
        lr: The peak learning rate, ≥ 0.
        total_steps: The length of the schedule including the warmup, at least 1.
        warmup_steps: The length of the warmup, at most `total_steps`.
        final_lr: The learning rate of every step after `total_steps`, in [0, lr].
    """

    lr: float
    _: KW_ONLY
    total_steps: int
    warmup_steps: int = 0
    final_lr: float = 0.0

    def __post_init__(self) -> None:
        lr = NON_NEGATIVE.check("lr", self.lr)
        Range(0, lr, "[]").check("final_lr", self.final_lr)
        total_steps = check_integer("total_steps", self.total_steps, 1)
        if check_integer("warmup_steps", self.warmup_steps, 0) > total_steps:
            raise ValueError(f"warmup_steps must be at most total_steps, {total_steps}, got {self.warmup_steps}")

    def __call__(self, t: int) -> float:
        if t <= self.warmup_steps:
            return self.lr * t / self.warmup_steps
        if t > self.total_steps:
            return self.final_lr
        progress = (t - 1 - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.final_lr + (self.lr - self.final_lr) * math.cos(math.pi / 2 * progress) ** 2

    @property
    def last_step(self) -> float:
        """The step after which the learning rate is permanently 0, or infinity if `final_lr` is positive."""
        return self.total_steps if self.final_lr == 0 else math.inf
