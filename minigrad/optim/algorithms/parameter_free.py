"""Variants of Adam with less tuning: ScheduleFreeAdamW needs no schedule, and Prodigy no learning rate."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.functions import maximum, where, zeros
from minigrad.autograd.kernel_ops import launch
from minigrad.autograd.tensor import Tensor
from minigrad.kernels.scalar_math import flush
from minigrad.optim.algorithms.adam import compute_bias_correction
from minigrad.optim.rule import BelowOne, Betas, LearningRate, Real, Reals, Rule, Slot
from minigrad.optim.shaped_rule import ShapedRule
from minigrad.optim.state import Slots
from minigrad.optim.traits import Traits
from minigrad.runtime import jit
from minigrad.validation import POSITIVE


class ScheduleFreeAdamW(Rule):
    """Schedule-free AdamW: Defazio and others, "The Road Less Scheduled", 2024.

        V ← β₂·V + (1 − β₂)·g²
        z ← z − η,  with η = lr·(g/(√(V/c₂) + eps) + weight_decay·w), from z = w
        x ← (1 − c)·x + c·z,  with c = lr_max² / Σ lr_max², which is 1/t at a constant lr
        w = β₁·x + (1 − β₁)·z

    A schedule requires the length of the run in advance. Here z takes undecayed steps throughout, and its running mean
    x converges as it would under a decaying learning rate. The gradient is evaluated at the interpolation w. x is not
    stored, because it follows from w and z; `eval()` copies it into the parameters. lr_max is the largest learning rate
    so far. It follows optax.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        betas: The interpolation coefficient β₁, in (0, 1), and the decay rate β₂ of V, in [0, 1).
        eps: The term that keeps the denominator positive.
        weight_decay: The decoupled weight decay coefficient.
        warmup_steps: The number of steps over which the learning rate increases linearly from 0.
        weight_lr_power: The exponent of lr_max in c.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 0.0025
    betas: Betas = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    warmup_steps: int = 0
    weight_lr_power: float = 2

    slots = (Slot("z"), Slot("V"), Slot("lr_max", scalar=True), Slot("total", scalar=True))
    traits = Traits(is_schedule_free=True, tabular_lr=0.02, playground_lr=0.03)

    def constants(self, t: int, lr_max: Array, total: Array) -> Reals:  # type: ignore[override]
        """Update `lr_max` and `total`, the denominator of c, and return the last six arguments of `update`."""
        beta1, beta2 = self.betas
        lr_max[0] = max(lr_max[0], self.lr * (t / self.warmup_steps if t < self.warmup_steps else 1))
        total[0] += lr_max[0] ** self.weight_lr_power
        c = lr_max[0] ** self.weight_lr_power / total[0] if total[0] > 0 else 0.0
        c2 = compute_bias_correction(beta2, t)
        rate = self.lr * ((t - 1) / self.warmup_steps if t <= self.warmup_steps else 1)
        return t == 1, 1 - beta2, 1 / c2, rate, c, 1 - beta1 * (1 - c)

    def update(
        self,
        w: Real,
        g: Real,
        z: Real,
        V: Real,
        is_first_step: bool,
        one_minus_beta2: Real,
        inverse_c2: Real,
        rate: Real,
        c: Real,
        eta_coefficient: Real,
    ) -> Reals:
        """Return the new w, z and V."""
        _, beta2 = self.betas
        if is_first_step:
            z = w
        V = beta2 * V + one_minus_beta2 * g * g
        eta = rate * (g / (np.sqrt(V * inverse_c2) + self.eps) + self.weight_decay * w)
        w = w + c * (z - w) - eta_coefficient * eta
        return w, z - eta, V

    def evaluation_weights(self, w: Tensor, state: Slots) -> Tensor:
        """Return the running mean x, computed from w and z."""
        return w + (w - state.z) * (1 / self.betas[0] - 1)

    def check_together(self, group: Mapping[str, Any]) -> None:
        """Raise a ValueError if β₁ is 0, because x could then not be recovered from w and z."""
        POSITIVE.check("betas[0]", group["betas"][0])


class Prodigy(ShapedRule):
    """Prodigy: Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner", 2024.

        m ← β₁·m + (1 − β₁)·d·g
        V ← β₂·V + (1 − β₂)·(d·g)²
        s ← β₃·s + rate·(d/d₀)·g,  with rate = d·lr·√c₂/c₁
        r ← β₃·r + rate·(d/d₀)·⟨g, w₀ − w⟩,  summed over all parameters
        d ← max(d, r/Σ|s|)
        w ← w − rate·(m/(√V + d·eps) + weight_decay·w)

    The best learning rate depends on the unknown distance from the initial weights w₀ to the optimum. While the descent
    direction points away from w₀, that distance exceeds the distance traveled, so the estimate d increases toward it.
    It follows optax.

    Args:
        params: The parameters or parameter groups.
        lr: The factor on the estimated learning rate, or a schedule. Leave it at 1.
        betas: The decay rates (β₁, β₂) of m and V, each in [0, 1).
        beta3: The decay rate β₃ of s and r, in [0, 1), or None for √β₂.
        eps: The term that keeps the denominator positive.
        estim_lr0: The initial estimate d₀, greater than 0.
        estim_lr_coef: The factor on r in the update of d.
        weight_decay: The decoupled weight decay coefficient.
        safeguard_warmup: Whether to use d instead of `rate` in the update of s.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 1.0
    betas: Betas = (0.9, 0.999)
    beta3: BelowOne | None = None
    eps: float = 1e-8
    estim_lr0: Annotated[float, POSITIVE] = 1e-6
    estim_lr_coef: float = 1.0
    weight_decay: float = 0
    safeguard_warmup: bool = False

    slots = (
        Slot("m"),
        Slot("V"),
        Slot("s"),
        Slot("w0"),
        Slot("d", "estim_lr0", scalar=True, shared=True),
        Slot("r", scalar=True, shared=True),
    )
    traits = Traits(tabular_lr=1.0, playground_lr=1.0)

    def sums(self, w: Tensor, g: Tensor, state: Slots, t: int) -> tuple[Any, ...]:
        """Update m, V and s, and return this parameter's terms of the increment of r and of Σ|s|."""
        d = self.shared.d
        sums = zeros(2, dtype=np.float64)
        rate = d * self._compute_corrected_lr(t)
        d_ratio = d / self.estim_lr0
        s_coefficient = (d if self.safeguard_warmup else rate) * d_ratio
        scalars = (self.betas, self._effective_beta3, d, s_coefficient, t)
        launch(_update_moments, sums, state.m, state.V, state.s, state.w0, w, g, *scalars, writes=5, flat=True)
        return rate * d_ratio * sums[0], sums[1]

    def constants(self, t: int, r_increment: Tensor, s_norm: Tensor) -> tuple[Any, ...]:
        """Update r and d, and return the previous d."""
        shared = self.shared
        previous_d = shared.d
        shared.r = self._effective_beta3 * shared.r + r_increment
        shared.d = maximum(previous_d, where(s_norm == 0, 0, self.estim_lr_coef * shared.r / s_norm))
        return (previous_d,)

    def update(self, w: Tensor, g: Tensor, state: Slots, t: int, previous_d: float) -> Tensor:
        """Return the new w."""
        rate = previous_d * self._compute_corrected_lr(t)
        eta = rate * state.m / (state.V.sqrt() + self.shared.d * self.eps)
        return (1 - rate * self.weight_decay) * w - eta

    def _compute_corrected_lr(self, t: int) -> float:
        """Return lr·√c₂/c₁."""
        beta1, beta2 = self.betas
        return self.lr * (1 - beta2**t) ** 0.5 / (1 - beta1**t)

    @property
    def _effective_beta3(self) -> float:
        return self.betas[1] ** 0.5 if self.beta3 is None else self.beta3


@jit.reduction_kernel
def _update_moments(
    sums: Array,
    m: Array,
    V: Array,
    s: Array,
    w0: Array,
    w: Array,
    g: Array,
    betas: tuple[float, float],
    beta3: float,
    d: float,
    s_coefficient: float,
    t: int,
) -> None:
    """Update Prodigy's m, V and s, and set `sums` to ⟨g, w₀ − w⟩ and Σ|s|. Tensor ops would take sixteen passes."""
    real = w.dtype.type
    beta1, beta2 = betas
    m_decay = real(beta1)
    V_decay = real(beta2)
    s_decay = real(beta3)
    one_minus_beta1 = real(1 - beta1)
    one_minus_beta2 = real(1 - beta2)
    inner_product = 0.0
    s_norm = 0.0
    if t == 1:
        for i in range(w.size):
            w0[i] = w[i]
    for i in range(w.size):
        scaled_grad = real(d) * g[i]
        m[i] = flush(m_decay * m[i] + one_minus_beta1 * scaled_grad)
        V[i] = flush(V_decay * V[i] + one_minus_beta2 * scaled_grad * scaled_grad)
        s[i] = flush(s_decay * s[i] + real(s_coefficient) * g[i])
        inner_product += g[i] * (w0[i] - w[i])
        s_norm += abs(s[i])
    sums[0] = inner_product
    sums[1] = s_norm
