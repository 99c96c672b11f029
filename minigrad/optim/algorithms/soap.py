"""SOAP: Adam in the eigenbasis of Shampoo's preconditioners."""

import functools
from typing import Any

import numpy as np

from minigrad.arrays import Array, Shape
from minigrad.autograd.kernel_ops import launch_numpy
from minigrad.autograd.tensor import Tensor
from minigrad.optim.hyperparameters import PositiveInt
from minigrad.optim.rule import BelowOne, Betas, LearningRate, Slot
from minigrad.optim.shaped_rule import ShapedRule
from minigrad.optim.state import Slots
from minigrad.optim.traits import Traits


def _get_preconditioner_shape(axis: int, hyperparameters: Any, w: Tensor) -> Shape | None:
    """Return the shape of the preconditioner for `axis` of `w`, or None if that axis is not rotated."""
    if w.ndim == 2 and w.size and w.shape[axis] <= hyperparameters.max_precond_dim:
        return (w.shape[axis], w.shape[axis])
    return None


_get_left_shape = functools.partial(_get_preconditioner_shape, 0)
_get_right_shape = functools.partial(_get_preconditioner_shape, 1)


class SOAP(ShapedRule):
    """SOAP: Vyas and others, "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.

        G = QLᵀ·g·QR
        m ← β₁·m + (1 − β₁)·G
        V ← β₂·V + (1 − β₂)·G²
        w ← (1 − lr·weight_decay)·(w − lr·(√c₂/c₁)·QL·(m/(√V + eps))·QRᵀ)
        L ← β₂·L + (1 − β₂)·g·gᵀ,  R ← β₂·R + (1 − β₂)·gᵀ·g

    Adam's preconditioner is diagonal, so it does little for curvature that is not aligned with the coordinate axes. QL
    and QR hold the eigenvectors of L and R, so in the basis of G that curvature is approximately axis-aligned.

    As in the authors' code, the first step only computes QL and QR, and c₁ and c₂ count from the second step. The bases
    are then refreshed by one power iteration at a time: QL ← the Q of qr(L·QL). A parameter that is not a matrix is not
    rotated.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate, or a schedule.
        betas: The decay rates (β₁, β₂) of m and V, each in [0, 1).
        shampoo_beta: The decay rate of L and R, in [0, 1), or None for β₂.
        eps: The term that keeps the denominator positive.
        weight_decay: The decoupled weight decay coefficient.
        precondition_frequency: The number of steps between refreshes of QL and QR, at least 1.
        max_precond_dim: The length of the longest axis that is rotated.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 3e-3
    betas: Betas = (0.95, 0.95)
    shampoo_beta: BelowOne | None = None
    eps: float = 1e-8
    weight_decay: float = 0.01
    precondition_frequency: PositiveInt = 10
    max_precond_dim: int = 10_000

    slots = (
        Slot("m"),
        Slot("V"),
        Slot("L", shape=_get_left_shape),
        Slot("R", shape=_get_right_shape),
        Slot("QL", shape=_get_left_shape),
        Slot("QR", shape=_get_right_shape),
    )
    traits = Traits(tabular_lr=0.02)

    def update(self, w: Tensor, g: Tensor, state: Slots, t: int) -> Tensor:
        """Return the new w."""
        beta1, beta2 = self.betas
        QL = state.QL
        QR = state.QR
        # A compiled step cannot branch on t, so the first step is masked by multiplication.
        has_bases = t > 1
        adam_t = t - has_bases  # at least 1, so that the bias correction is nonzero
        G = _multiply_both_sides(None if QL is None else QL.T, g, QR)
        state.m = beta1 * state.m + has_bases * (1 - beta1) * G
        state.V = beta2 * state.V + has_bases * (1 - beta2) * G * G
        direction = _multiply_both_sides(QL, state.m / (state.V.sqrt() + self.eps), None if QR is None else QR.T)
        eta = self.lr * (1 - beta2**adam_t) ** 0.5 / (1 - beta1**adam_t) * direction

        beta = beta2 if self.shampoo_beta is None else self.shampoo_beta
        if QL is not None:
            state.L = beta * state.L + (1 - beta) * (g @ g.T)
        if QR is not None:
            state.R = beta * state.R + (1 - beta) * (g.T @ g)
        if QL is not None or QR is not None:
            is_refresh_step = (t - 1) % self.precondition_frequency == 0
            launch_numpy(update_bases, QL, QR, state.m, state.V, state.L, state.R, g, writes=4, when=is_refresh_step)
        return (1 - has_bases * self.lr * self.weight_decay) * (w - eta)


def _multiply_both_sides(left: Tensor | None, x: Tensor, right: Tensor | None) -> Tensor:
    """Return left·x·right, where None is the identity."""
    if left is not None:
        x = left @ x
    if right is not None:
        x = x @ right
    return x


@np.errstate(all="ignore")
def update_bases(QL: Array | None, QR: Array | None, m: Array, V: Array, L: Any, R: Any, g: Array) -> None:
    """Move QL and QR toward the eigenvectors of L and R in place, and transform m and V to the new bases."""
    for Q, preconditioner, m_view, V_view, g_view in ((QL, L, m, V, g), (QR, R, m.T, V.T, g.T)):
        # A preconditioner that is not finite means that training has diverged, which the weights will show.
        if Q is None or not np.isfinite(preconditioner).all():
            continue
        if not Q.any():
            # The SVD gives the eigenvectors of g·gᵀ, without rounding errors selecting those beyond its rank.
            Q[:] = np.linalg.svd(g_view.astype(np.float64), full_matrices=len(Q) > g_view.shape[1])[0]
            continue
        product = preconditioner @ Q
        order = np.argsort(-(Q * product).sum(axis=0), kind="stable")  # by decreasing estimated eigenvalue
        Q_next = np.linalg.qr(product[:, order])[0]
        m_view[:] = Q_next.T @ (Q @ m_view)
        V_view[:] = V_view[order]
        Q[:] = Q_next
