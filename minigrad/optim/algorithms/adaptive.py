"""Optimizers with a learning rate per weight, which divide the gradient by the square root of a second moment V."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from minigrad.kernels.scalar_math import ONE, ZERO
from minigrad.optim.algorithms.adam import compute_denominator
from minigrad.optim.rule import Fraction, LearningRate, Real, Reals, Rule, Slot
from minigrad.optim.traits import Traits, compute_momentum_limit


class Adagrad(Rule):
    """Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization", 2011.

        V ← V + g², from `initial_accumulator_value`
        η = lr/(1 + (t − 1)·lr_decay) · g/(√V + eps)

    SGD uses one learning rate for all weights, so the weight of a rare feature learns slowly. In AdaGrad, a weight's
    effective learning rate decreases only when its gradient is nonzero.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        lr_decay: The coefficient of the inverse time decay of lr.
        weight_decay: The L2 coefficient: weight_decay·w is added to g first.
        initial_accumulator_value: The initial value of V.
        eps: The term that keeps the denominator positive.
        eps_in_sqrt: Whether to divide by √(V + eps) instead.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 1e-2
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10
    _: KW_ONLY
    eps_in_sqrt: bool = False

    slots = (Slot("V", start="initial_accumulator_value"),)
    traits = Traits(tabular_lr=0.08, playground_lr=0.1)

    def constants(self, t: int) -> Reals:
        """Return lr after `lr_decay`."""
        return (self.lr / (1 + (t - 1) * self.lr_decay),)

    def update(self, w: Real, grad: Real, V: Real, decayed_lr: Real) -> Reals:
        """Return the new w and V."""
        g = grad + self.weight_decay * w
        V = V + g * g
        rate = decayed_lr / compute_denominator(self, V)
        eta = rate * g
        return w - eta, V

    def compute_stability_limit(self, group: Mapping[str, Any]) -> float | None:
        """Return the limit on lr·L, which is 2, or None with `lr_decay`."""
        return None if group["lr_decay"] else 2.0


class Adadelta(Rule):
    """AdaDelta: Zeiler, "ADADELTA: An Adaptive Learning Rate Method", 2012.

        V ← ρ·V + (1 − ρ)·g²
        d = g·√((U + eps)/(V + eps))
        U ← ρ·U + (1 − ρ)·d²
        η = lr·d

    AdaGrad's V only grows, so its steps vanish. A moving average discounts old gradients. U, the mean square of past
    steps, gives the step the units of w, so that lr can stay at 1.

    Args:
        params: The parameters or parameter groups.
        lr: The factor on each step, or a schedule.
        rho: The decay rate ρ of V and U, in [0, 1].
        eps: The term added to V and U, which also sets the size of the first steps.
        weight_decay: The L2 coefficient: weight_decay·w is added to g first.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 1.0
    rho: Fraction = 0.9
    eps: float = 1e-6
    weight_decay: float = 0

    slots = (Slot("V"), Slot("U"))
    traits = Traits(tabular_lr=1.0, playground_lr=1.0)

    def constants(self, t: int) -> Reals:
        """Return 1 − ρ."""
        return (1 - self.rho,)

    def update(self, w: Real, grad: Real, V: Real, U: Real, one_minus_rho: Real) -> Reals:
        """Return the new w, V and U."""
        g = grad + self.weight_decay * w
        V = self.rho * V + one_minus_rho * g * g
        ratio = np.sqrt((U + self.eps) / (V + self.eps))
        d = ratio * g
        U = self.rho * U + one_minus_rho * d * d
        rate = self.lr * ratio
        eta = rate * g
        return w - eta, V, U


class RMSprop(Rule):
    """RMSprop: Tieleman and Hinton, lecture 6.5 of "Neural Networks for Machine Learning", 2012.

        V ← α·V + (1 − α)·g²
        d = g/(√V + eps)
        η = lr·d

    Like AdaDelta, it replaces AdaGrad's sum with a moving average. AdaDelta's first steps are as small as √eps and grow
    slowly, whereas here lr sets the step size directly.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        alpha: The decay rate α of V, in [0, 1].
        eps: The term that keeps the denominator positive.
        weight_decay: The L2 coefficient: weight_decay·w is added to g first.
        momentum: The coefficient μ. If it is positive, m ← μ·m + d and η = lr·m.
        centered: Whether to track a ← α·a + (1 − α)·g, and replace V with the variance max(V − a², 0).
        eps_in_sqrt: Whether to divide by √(V + eps) instead.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 1e-2
    alpha: Fraction = 0.99
    eps: float = 1e-8
    weight_decay: float = 0
    momentum: float = 0
    centered: bool = False
    _: KW_ONLY
    eps_in_sqrt: bool = False

    slots = (Slot("m", when="momentum"), Slot("V"), Slot("a", when="centered"))
    traits = Traits(tabular_lr=0.005)

    def constants(self, t: int) -> Reals:
        """Return 1 − α."""
        return (1 - self.alpha,)

    def update(self, w: Real, grad: Real, m: Real, V: Real, a: Real, one_minus_alpha: Real) -> Reals:
        """Return the new w, m, V and a."""
        g = grad + self.weight_decay * w
        V = self.alpha * V + one_minus_alpha * g * g
        if self.centered:
            a = self.alpha * a + one_minus_alpha * g
        # Rounding can make V − a² negative.
        scale = ONE / compute_denominator(self, np.maximum(V - a * a, ZERO) if self.centered else V)
        rate = self.lr * scale
        if self.momentum:
            m = self.momentum * m + g * scale
        eta = self.lr * m if self.momentum else rate * g
        return w - eta, m, V, a

    def compute_stability_limit(self, group: Mapping[str, Any]) -> float | None:
        """Return the limit on lr·L, which is 2 + 2μ, or None with `centered`."""
        return None if group["centered"] else compute_momentum_limit(group["momentum"], 1, nesterov=False)
