"""Muon: momentum that is orthogonalized by Newton-Schulz iteration."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Literal

from minigrad.autograd.functions import maximum
from minigrad.autograd.kernel_ops import launch
from minigrad.autograd.tensor import Tensor
from minigrad.optim.algorithms.adam import AdamW
from minigrad.optim.rule import Betas, Fraction, LearningRate, Slot
from minigrad.optim.shaped_rule import ShapedRule
from minigrad.optim.state import Slots
from minigrad.optim.traits import Traits


class Muon(ShapedRule):
    """Muon: Jordan and others, "Muon: An optimizer for hidden layers in neural networks", 2024.

        m ← μ·m + (1 − μ)·g
        X = μ·m + (1 − μ)·g, or m without `nesterov`;  X ← X/‖X‖
        X ← a·X + (b·A + c·A²)·X,  with A = X·Xᵀ, `ns_steps` times
        w ← (1 − lr·weight_decay)·w − lr·√max(1, rows/columns)·X

    A layer's gradient is approximately low-rank, so a few directions dominate each step, even in Adam. The
    Newton-Schulz iteration preserves the singular vectors of X and maps each singular value to about 1.

    Unlike PyTorch's Muon, it computes in the parameter's dtype instead of bfloat16, and updates a parameter that is not
    a matrix with AdamW, at the same `lr` and `weight_decay`.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        weight_decay: The decoupled weight decay coefficient.
        momentum: The decay rate μ of m, in [0, 1].
        nesterov: Whether to use Nesterov momentum.
        ns_coefficients: The coefficients (a, b, c) of the Newton-Schulz iteration.
        eps: The lower bound on ‖X‖ in the normalization.
        ns_steps: The number of Newton-Schulz iterations, below 100.
        adjust_lr_fn: None or "original" for the factor √max(1, rows/columns). "match_rms_adamw" uses
            0.2·√max(rows, columns) instead, so that AdamW's learning rate is suitable.
        adamw_betas: AdamW's `betas`, for parameters that are not matrices.
        adamw_eps: AdamW's `eps`, for parameters that are not matrices.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 1e-3
    weight_decay: float = 0.1
    momentum: Fraction = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: Literal[None, "original", "match_rms_adamw"] = None
    _: KW_ONLY
    adamw_betas: Betas = (0.9, 0.999)
    adamw_eps: float = 1e-8

    slots = (Slot("m"), Slot("V", shape=lambda hyperparameters, w: None if w.ndim == 2 else w.shape))
    traits = Traits(tabular_lr=0.02, playground_lr=0.03, decouples_weight_decay=True)

    def update(self, w: Tensor, g: Tensor, state: Slots, t: int) -> Tensor:
        """Return the new w."""
        if w.ndim != 2:
            # The last two values are decoupled_weight_decay and eps_in_sqrt. None disables the V_max slot.
            hyperparameters = (self.lr, self.adamw_betas, self.adamw_eps, self.weight_decay, True, False)
            launch(AdamW.kernel, w, g, state.m, state.V, None, *hyperparameters, t, writes=4, flat=True)
            return w
        mu = self.momentum
        a, b, c = self.ns_coefficients
        state.m = mu * state.m + (1 - mu) * g
        X = mu * state.m + (1 - mu) * g if self.nesterov else state.m
        X = X / maximum(X.norm(), self.eps)
        is_tall = w.shape[0] > w.shape[1]  # Xᵀ·X is then the smaller Gram matrix, and gives the same result
        for _ in range(self.ns_steps):
            A = X.T @ X if is_tall else X @ X.T
            B = b * A + c * (A @ A)
            X = a * X + (X @ B if is_tall else B @ X)
        return (1 - self.lr * self.weight_decay) * w - self.lr * self._compute_lr_scale(*w.shape) * X

    def _compute_lr_scale(self, row_count: int, column_count: int) -> float:
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(row_count, column_count))
        return math.sqrt(max(1, row_count / max(1, column_count)))

    def check_together(self, group: Mapping[str, Any]) -> None:
        """Raise a ValueError if `ns_steps` is 100 or more."""
        if group["ns_steps"] >= 100:
            raise ValueError(f"ns_steps must be below 100, got {group['ns_steps']}")
