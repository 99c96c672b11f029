"""Optimizers that minimize f(w) + l1·|w| + l2·w²/2, and can make a weight exactly zero. They follow TensorFlow 1.

In their equations, S(x, k) = sign(x)·max(|x| − k, 0) is the soft threshold.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from minigrad.kernels.scalar_math import ONE, TWO, ZERO, flush, get_flush_threshold
from minigrad.optim.rule import LearningRate, Real, Reals, Rule, Slot
from minigrad.optim.traits import Traits
from minigrad.runtime import jit
from minigrad.validation import POSITIVE, Range

PositiveFloat = Annotated[float, POSITIVE]
PositiveLearningRate = Annotated[LearningRate, POSITIVE]


@jit.register_jitable
def soft_threshold(x: Real, k: Real) -> Real:
    """Return S(x, k) = sign(x)·max(|x| − k, 0)."""
    if abs(x) <= k:
        return ZERO
    return x - k if x > ZERO else x + k


class ProximalGD(Rule):
    """Proximal gradient descent: Duchi and Singer, "Efficient Learning using Forward-Backward Splitting", 2009.

        η = lr·g
        w ← S(w − η, lr·l1)/(1 + lr·l2),  with S(x, k) = sign(x)·max(|x| − k, 0)

    With an L1 penalty in the loss, SGD oscillates around zero. This takes a gradient step on the loss alone and then
    minimizes the penalty exactly, which can give a weight of exactly zero.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        l1: The coefficient of the penalty |w|.
        l2: The coefficient of the penalty w²/2.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate
    l1: float = 0
    l2: float = 0

    traits = Traits(tabular_lr=0.4, playground_lr=0.1, needs_clipping=True)

    def constants(self, t: int) -> Reals:
        """Return the L2 shrinkage factor 1/(1 + lr·l2)."""
        return (1 / (1 + self.lr * self.l2),)

    def update(self, w: Real, g: Real, shrinkage_factor: Real) -> Reals:
        """Return the new w."""
        rate = self.lr
        eta = rate * g
        return (shrinkage_factor * soft_threshold(w - eta, rate * self.l1),)

    def compute_stability_limit(self, group: Mapping[str, Any]) -> float | None:
        """Return the limit on lr·L, which is 2."""
        return 2.0


class ProximalAdagrad(Rule):
    """Duchi, Hazan and Singer's AdaGrad (2011), in its composite mirror descent form.

        V ← V + g², from `initial_accumulator_value`
        η = rate·g,  with rate = lr/√V
        w ← S(w − η, rate·l1)/(1 + rate·l2),  with S(x, k) = sign(x)·max(|x| − k, 0)

    ProximalGD uses one learning rate for common and rare features. This adds AdaGrad's learning rate per weight.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        initial_accumulator_value: The initial value of V. It must be positive, because there is no eps.
        l1: The coefficient of the penalty |w|.
        l2: The coefficient of the penalty w²/2.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate
    initial_accumulator_value: PositiveFloat = 0.1
    l1: float = 0
    l2: float = 0

    slots = (Slot("V", start="initial_accumulator_value"),)
    traits = Traits(tabular_lr=0.4, playground_lr=0.2)

    def update(self, w: Real, g: Real, V: Real) -> Reals:
        """Return the new w and V."""
        V = V + g * g
        rate = self.lr / np.sqrt(V)
        eta = rate * g
        return soft_threshold(w - eta, rate * self.l1) / (ONE + rate * self.l2), V


class AdagradDA(Rule):
    """Xiao's regularized dual averaging (2010), with the adaptive learning rates of Duchi, Hazan and Singer (2011).

        z ← z + g
        V ← V + g², from `initial_accumulator_value`
        w ← −lr·S(z, t·l1)/(t·lr·l2 + √V),  with S(x, k) = sign(x)·max(|x| − k, 0)

    A proximal step compares l1 with the latest gradient, so gradient noise makes weights nonzero. Dual averaging
    compares it with the mean of all gradients. There is no step η: w is recomputed from the sums, and its initial value
    is discarded. It is intended for linear models that are initialized to zero, such as `nn.Linear(n, 1, gain=0)`.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule. It must be positive, because 0 would zero the weights.
        initial_accumulator_value: The initial value of V, greater than 0.
        l1: The coefficient of the penalty |w|.
        l2: The coefficient of the penalty w²/2.
        maximize: Whether to maximize the objective.
    """

    lr: PositiveLearningRate
    initial_accumulator_value: PositiveFloat = 0.1
    l1: float = 0
    l2: float = 0

    slots = (Slot("z"), Slot("V", start="initial_accumulator_value"))
    traits = Traits(rebuilds_weights=True, tabular_lr=0.4, playground_lr=0.2)

    def constants(self, t: int) -> Reals:
        """Return the L1 threshold t·l1 and the L2 term t·lr·l2."""
        return t * self.l1, t * self.lr * self.l2

    def update(self, w: Real, g: Real, z: Real, V: Real, l1_threshold: Real, l2_term: Real) -> Reals:
        """Return the new w, z and V."""
        z = z + g
        V = V + g * g
        rate = self.lr / (l2_term + np.sqrt(V))
        return rate * soft_threshold(-z, l1_threshold), z, V


class FTRL(Rule):
    """Follow the regularized leader: McMahan and others, "Ad Click Prediction: a View from the Trenches", 2013.

        V′ = V + g², from `initial_accumulator_value`
        z ← z + g − w·(V′ᵖ − Vᵖ)/lr,  with p = −lr_power
        V ← V′
        w ← −S(z, l1)/(Vᵖ/lr + 2·l2),  with S(x, k) = sign(x)·max(|x| − k, 0)

    Dual averaging regularizes every weight toward the origin. FTRL regularizes it toward its own previous values, and
    is equally sparse. It also recomputes w from its sums, and is intended for linear models that are initialized to
    zero. Its penalties are relative to the sum of all steps' losses, not their mean, so it needs a far larger `l1`.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, greater than 0, or a schedule.
        lr_power: The exponent of V in the effective learning rate, ≤ 0.
        initial_accumulator_value: The initial value of V.
        l1: The coefficient of the penalty |w|.
        l2: The coefficient of the penalty w².
        maximize: Whether to maximize the objective.
    """

    lr: PositiveLearningRate
    lr_power: Annotated[float, Range(-math.inf, 0, "(]")] = -0.5
    initial_accumulator_value: float = 0.1
    l1: float = 0
    l2: float = 0

    slots = (Slot("z"), Slot("V", start="initial_accumulator_value"))
    traits = Traits(rebuilds_weights=True, tabular_lr=0.4, playground_lr=0.2)

    def constants(self, t: int) -> Reals:
        """Return 1/lr, the exponent p, and whether p is 1/2."""
        return 1 / self.lr, -self.lr_power, self.lr_power == -0.5

    def update(self, w: Real, g: Real, z: Real, V: Real, inverse_lr: Real, p: Real, is_sqrt: bool) -> Reals:
        """Return the new w, z and V."""
        V_next = flush(V + g * g)
        if is_sqrt:  # unlike a general power, a square root is one vector instruction
            root = np.sqrt(V)
            root_next = np.sqrt(V_next)
        else:
            root = V**p
            root_next = V_next**p
        z = z + (g - w * (root_next - root) * inverse_lr)
        curvature = root_next * inverse_lr + TWO * self.l2
        rate = ZERO if curvature < get_flush_threshold(p) else ONE / curvature
        return rate * soft_threshold(-z, self.l1), z, V_next
