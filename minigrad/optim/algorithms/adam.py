"""Adam, AMSGrad and AdamW, and the three terms of Adam's update that other optimizers reuse."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field
from typing import Any

import numpy as np

from minigrad.kernels.scalar_math import ONE, ZERO
from minigrad.optim.rule import Betas, LearningRate, Real, Reals, Rule, Slot
from minigrad.optim.traits import Traits, compute_momentum_limit
from minigrad.runtime import jit

# `explain` inlines these three functions in the equations that it prints, so each must be a single `return`.
# `rule` is the `self` of an `update` method, which has only the hyperparameters.


@jit.register_jitable
def compute_bias_correction(beta: float, t: int) -> float:
    """Return 1 − βᵗ, the total weight of the first t terms of a moving average that is initialized to 0."""
    return 1.0 if t * (1 - beta) > 40 else 1 - beta**t  # for large t, βᵗ is lost to rounding and slow to compute


@jit.register_jitable
def apply_weight_decay(rule: Any, w: Real, grad: Real) -> tuple[Real, Real]:
    """Return w and g after weight decay, which scales w if it is decoupled and otherwise adds to g."""
    return (
        (ONE - rule.lr * rule.weight_decay if rule.decoupled_weight_decay else ONE) * w,
        grad + (ZERO if rule.decoupled_weight_decay else rule.weight_decay) * w,
    )


@jit.register_jitable
def compute_denominator(rule: Any, V: Real) -> Real:
    """Return √V + eps, or √(V + eps) with `eps_in_sqrt`."""
    return np.sqrt(V + (rule.eps if rule.eps_in_sqrt else ZERO)) + (ZERO if rule.eps_in_sqrt else rule.eps)


class Adam(Rule):
    """Adam: Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

        m ← β₁·m + (1 − β₁)·g
        V ← β₂·V + (1 − β₂)·g²
        η = lr·(m/c₁) / (√(V/c₂) + eps),  with c₁ = 1 − β₁ᵗ and c₂ = 1 − β₂ᵗ
        w ← w − η

    RMSprop's V is initialized to 0, so its first steps are too large. Dividing by c₁ and c₂ removes that bias, and
    Adam's first step has size lr at any gradient scale.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        betas: The decay rates (β₁, β₂) of m and V, each in [0, 1).
        eps: The term that keeps the denominator positive.
        weight_decay: The L2 coefficient: weight_decay·w is added to g first.
        amsgrad: Whether to replace V with its running maximum in the denominator.
        decoupled_weight_decay: Whether to scale w by 1 − lr·weight_decay instead of adding to g.
        eps_in_sqrt: Whether to divide by √(V/c₂ + eps) instead.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False
    _: KW_ONLY
    decoupled_weight_decay: bool = False
    eps_in_sqrt: bool = False

    slots = (Slot("m"), Slot("V"), Slot("V_max", when="amsgrad"))
    traits = Traits(tabular_lr=0.02, has_adam_betas=True)

    def constants(self, t: int) -> Reals:
        """Return 1 − β₁, 1 − β₂, 1/c₁ and 1/c₂. `update` multiplies by the inverses, because division is slow."""
        beta1, beta2 = self.betas
        c1 = compute_bias_correction(beta1, t)
        c2 = compute_bias_correction(beta2, t)
        return 1 - beta1, 1 - beta2, 1 / c1, 1 / c2

    def update(
        self,
        w: Real,
        grad: Real,
        m: Real,
        V: Real,
        V_max: Real,
        one_minus_beta1: Real,
        one_minus_beta2: Real,
        inverse_c1: Real,
        inverse_c2: Real,
    ) -> Reals:
        """Return the new w, m, V and V_max."""
        beta1, beta2 = self.betas
        w, g = apply_weight_decay(self, w, grad)
        m = beta1 * m + one_minus_beta1 * g
        V = beta2 * V + one_minus_beta2 * g * g
        if self.amsgrad:
            V_max = np.maximum(V_max, V)
        rate = self.lr / compute_denominator(self, (V_max if self.amsgrad else V) * inverse_c2)
        eta = rate * (m * inverse_c1)
        return w - eta, m, V, V_max

    def compute_stability_limit(self, group: Mapping[str, Any]) -> float | None:
        """Return the limit on lr·L, which is 2(1 + β₁)/(1 − β₁)."""
        beta1 = group["betas"][0]
        return compute_momentum_limit(beta1, 1 - beta1, nesterov=False)


class AMSGrad(Adam):
    """AMSGrad: Reddi, Kale and Kumar, "On the Convergence of Adam and Beyond", 2018.

        V_max ← max(V_max, V)
        η = lr·(m/c₁) / (√(V_max/c₂) + eps)

    In Adam, the contribution of a rare large gradient to V decays, and the small gradients that follow can undo its
    step. V_max never decreases. This class is `Adam(amsgrad=True)`, and takes the other arguments of `Adam`.
    """

    amsgrad: bool = field(default=True, init=False)

    traits = Adam.traits


class AdamW(Adam):
    """AdamW: Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.

        w ← (1 − lr·weight_decay)·w − η,  with Adam's η

    Adam adds the decay to g, where it is divided by √V, so weights with large gradients are barely decayed. AdamW
    decays all weights by the same factor. This class is `Adam(decoupled_weight_decay=True)` with a default
    `weight_decay` of 0.01, and takes the other arguments of `Adam`.
    """

    weight_decay: float = 1e-2
    decoupled_weight_decay: bool = field(default=True, init=False)

    traits = Traits(tabular_lr=0.02, has_adam_betas=True, decouples_weight_decay=True)
