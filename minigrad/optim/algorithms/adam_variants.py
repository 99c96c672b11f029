"""Optimizers that each change one part of Adam. The symbols m, V, c₁ and c₂ have the same meaning as in `Adam`."""

import math

import numpy as np

from minigrad.arrays import Array
from minigrad.kernels.scalar_math import ONE, flush, sign
from minigrad.optim.algorithms.adam import apply_weight_decay, compute_bias_correction
from minigrad.optim.rule import Betas, LearningRate, Real, Reals, Rule, Slot
from minigrad.optim.traits import Traits


class Adamax(Rule):
    """Adamax: Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015, section 7.

        V ← max(β₂·V, |g| + eps)
        η = lr·(m/c₁)/V

    After many small gradients, Adam's mean square lags behind a large one, and the step can be several times lr. A
    decaying maximum responds immediately, and needs no bias correction.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        betas: The decay rates (β₁, β₂) of m and V, each in [0, 1).
        eps: The term that keeps V positive.
        weight_decay: The L2 coefficient: weight_decay·w is added to g first.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 2e-3
    betas: Betas = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0

    slots = (Slot("m"), Slot("V"))
    traits = Traits(tabular_lr=0.02, playground_lr=0.03, has_adam_betas=True)

    def constants(self, t: int) -> Reals:
        """Return 1 − β₁ and 1/c₁."""
        beta1, _ = self.betas
        c1 = compute_bias_correction(beta1, t)
        return 1 - beta1, 1 / c1

    def update(self, w: Real, grad: Real, m: Real, V: Real, one_minus_beta1: Real, inverse_c1: Real) -> Reals:
        """Return the new w, m and V."""
        beta1, beta2 = self.betas
        g = grad + self.weight_decay * w
        m = beta1 * m + one_minus_beta1 * g
        V = np.maximum(beta2 * V, abs(g) + self.eps)
        rate = self.lr / V
        eta = rate * (m * inverse_c1)
        return w - eta, m, V


class NAdam(Rule):
    """NAdam: Dozat, "Incorporating Nesterov Momentum into Adam", 2016.

        μₜ = β₁·(1 − 0.96^(t·momentum_decay)/2)
        P ← P·μₜ, from 1
        η = lr·[μₜ₊₁·m/(1 − P·μₜ₊₁) + (1 − μₜ)·g/(1 − P)] / (√(V/c₂) + eps)

    Adam's m overshoots as classical momentum does. NAdam uses the next step's m, as NAG does.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        betas: The decay rates (β₁, β₂) of m and V, each in [0, 1).
        eps: The term that keeps the denominator positive.
        weight_decay: The L2 coefficient: weight_decay·w is added to g first.
        momentum_decay: The speed at which μₜ increases to β₁.
        decoupled_weight_decay: Whether to scale w by 1 − lr·weight_decay instead of adding to g.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 2e-3
    betas: Betas = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    momentum_decay: float = 4e-3
    decoupled_weight_decay: bool = False

    slots = (Slot("m"), Slot("V"), Slot("P", start=1.0, scalar=True))
    traits = Traits(tabular_lr=0.02, has_adam_betas=True)

    def constants(self, t: int, P: Array) -> Reals:  # type: ignore[override]
        """Update P, and return 1 − β₁, 1 − β₂, 1/c₂ and the coefficients of m and g in η."""
        beta1, beta2 = self.betas
        mu = beta1 * (1 - 0.96 ** (t * self.momentum_decay) / 2)
        mu_next = beta1 * (1 - 0.96 ** ((t + 1) * self.momentum_decay) / 2)
        P[0] = flush(P[0] * mu)
        c2 = compute_bias_correction(beta2, t)
        return 1 - beta1, 1 - beta2, 1 / c2, mu_next / (1 - P[0] * mu_next), (1 - mu) / (1 - P[0])

    def update(
        self,
        w: Real,
        grad: Real,
        m: Real,
        V: Real,
        one_minus_beta1: Real,
        one_minus_beta2: Real,
        inverse_c2: Real,
        m_coefficient: Real,
        g_coefficient: Real,
    ) -> Reals:
        """Return the new w, m and V."""
        beta1, beta2 = self.betas
        w, g = apply_weight_decay(self, w, grad)
        m = beta1 * m + one_minus_beta1 * g
        V = beta2 * V + one_minus_beta2 * g * g
        rate = self.lr / (np.sqrt(V * inverse_c2) + self.eps)
        eta = rate * (m_coefficient * m + g_coefficient * g)
        return w - eta, m, V


class RAdam(Rule):
    """Rectified Adam: Liu and others, "On the Variance of the Adaptive Learning Rate and Beyond", 2020.

        R = 2/(1 − β₂) − 1
        ρ = R − 2·t·β₂ᵗ/c₂
        r² = (ρ − 4)·(ρ − 2)·R / ((R − 4)·(R − 2)·ρ)
        η = lr·(m/c₁)·r·√c₂/(√V + eps) if ρ > 5, else lr·m/c₁

    Adam's first steps have high variance, because V is estimated from few gradients. ρ is the effective number of
    those gradients. RAdam ignores V at first, and then warms up by the factor r.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        betas: The decay rates (β₁, β₂) of m and V, each in [0, 1).
        eps: The term that keeps the denominator positive.
        weight_decay: The L2 coefficient: weight_decay·w is added to g first.
        decoupled_weight_decay: Whether to scale w by 1 − lr·weight_decay instead of adding to g.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    decoupled_weight_decay: bool = False

    slots = (Slot("m"), Slot("V"))
    traits = Traits(tabular_lr=0.02, playground_lr=0.03, has_adam_betas=True)

    def constants(self, t: int) -> Reals:
        """Return 1 − β₁, 1 − β₂, 1/c₁ and the rectification term r·√c₂, which is 0 while ρ ≤ 5."""
        beta1, beta2 = self.betas
        c1 = compute_bias_correction(beta1, t)
        c2 = compute_bias_correction(beta2, t)
        R = 2 / (1 - beta2) - 1
        rho = R - 2 * t * beta2**t / c2
        r = math.sqrt((rho - 4) * (rho - 2) * R / ((R - 4) * (R - 2) * rho)) if rho > 5 else 0.0
        return 1 - beta1, 1 - beta2, 1 / c1, r * math.sqrt(c2)

    def update(
        self,
        w: Real,
        grad: Real,
        m: Real,
        V: Real,
        one_minus_beta1: Real,
        one_minus_beta2: Real,
        inverse_c1: Real,
        rectification: Real,
    ) -> Reals:
        """Return the new w, m and V."""
        beta1, beta2 = self.betas
        w, g = apply_weight_decay(self, w, grad)
        m = beta1 * m + one_minus_beta1 * g
        V = beta2 * V + one_minus_beta2 * g * g
        rate = self.lr * (rectification / (np.sqrt(V) + self.eps) if rectification else ONE)
        eta = rate * (m * inverse_c1)
        return w - eta, m, V


class Lion(Rule):
    """Lion: Chen and others, "Symbolic Discovery of Optimization Algorithms", 2023.

        η = lr·(sign(β₁·m + (1 − β₁)·g) + weight_decay·w)
        m ← β₂·m + (1 − β₂)·g
        w ← w − η

    Adam stores V only to normalize each step to about lr. The sign function does that without V. Lion's steps are
    larger than Adam's, so it needs about a tenth of the learning rate. It follows optax.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        betas: The coefficients (β₁, β₂) of m in the step and in the moving average, each in [0, 1).
        weight_decay: The decoupled weight decay coefficient.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 1e-4
    betas: Betas = (0.9, 0.99)
    weight_decay: float = 1e-3

    slots = (Slot("m"),)
    traits = Traits(tabular_lr=0.003, playground_lr=0.003)

    def constants(self, t: int) -> Reals:
        """Return 1 − β₁ and 1 − β₂."""
        beta1, beta2 = self.betas
        return 1 - beta1, 1 - beta2

    def update(self, w: Real, g: Real, m: Real, one_minus_beta1: Real, one_minus_beta2: Real) -> Reals:
        """Return the new w and m."""
        beta1, beta2 = self.betas
        rate = self.lr
        eta = rate * (sign(beta1 * m + one_minus_beta1 * g) + self.weight_decay * w)
        m = beta2 * m + one_minus_beta2 * g
        return w - eta, m
