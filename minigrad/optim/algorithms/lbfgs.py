"""L-BFGS: a quasi-Newton method that estimates the curvature from the latest steps."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from minigrad.arrays import Array, Shape
from minigrad.autograd.tensor import Tensor
from minigrad.optim.algorithms.strong_wolfe import Trial, search_strong_wolfe
from minigrad.optim.hyperparameters import PositiveInt
from minigrad.optim.optimizer import Closure
from minigrad.optim.rule import LearningRate, Slot
from minigrad.optim.shaped_rule import ShapedRule
from minigrad.optim.traits import Traits
from minigrad.runtime import jit

# A pair (s, y) with a smaller y·s is dominated by rounding error, and is skipped.
_MIN_CURVATURE = 1e-10


def _get_vector_shape(hyperparameters: Any, params: list[Tensor]) -> Shape:
    return (sum(w.size for w in params),)


def _get_history_shape(hyperparameters: Any, params: list[Tensor]) -> Shape:
    return (hyperparameters.history_size, *_get_vector_shape(hyperparameters, params))


class LBFGS(ShapedRule):
    """L-BFGS: Liu and Nocedal, "On the limited memory BFGS method for large scale optimization", 1989.

        s = the last change of w,  y = the corresponding change of g,  ρ = 1/(y·s)
        H ← (I − ρ·s·yᵀ)·H·(I − ρ·y·sᵀ) + ρ·s·sᵀ,  over the last `history_size` pairs, from H = (y·s)/(y·y)
        w ← w − α·H·g,  with α from a line search that starts at lr

    First-order methods converge slowly near the minimum of an ill-conditioned problem. H approximates the inverse
    Hessian, and is never formed explicitly.

    LBFGS needs `step(closure)`, with the same loss function at every call: in `fit`, pass `batch_size=None` and no
    `clip_norm`. It branches on computed values, so compile its closure and not its step. Unlike PyTorch's, it uses the
    strong Wolfe line search by default, and backtracks from a loss that is not finite.

    Args:
        params: The parameters, or a single parameter group.
        lr: The initial step size of each line search, or a schedule.
        max_iter: The maximum number of iterations per `step`.
        max_eval: The approximate maximum number of loss evaluations per `step`, or None for 1.25·max_iter.
        tolerance_grad: A step ends once no element of the gradient exceeds this in magnitude.
        tolerance_change: A step ends once the change of the weights or of the loss is below this.
        history_size: The number of pairs (s, y) to store. They take 2·history_size copies of the weights.
        line_search_fn: "strong_wolfe", or None for a fixed step size.
        maximize: Whether to maximize the objective.
    """

    lr: LearningRate = 1.0
    max_iter: PositiveInt = 20
    max_eval: PositiveInt | None = None
    tolerance_grad: float = 1e-7
    tolerance_change: float = 1e-9
    history_size: PositiveInt = 100
    line_search_fn: Literal["strong_wolfe", None] = "strong_wolfe"

    compiles = False
    slots = (
        Slot("S", shape=_get_history_shape, shared=True),
        Slot("Y", shape=_get_history_shape, shared=True),
        Slot("rho", shape=lambda hyperparameters, params: (hyperparameters.history_size,), shared=True),
        Slot("last_move", shape=_get_vector_shape, shared=True),  # s of the previous iteration
        Slot("last_g", shape=_get_vector_shape, shared=True),
        Slot("moves", scalar=True, shared=True),  # the number of iterations so far
        Slot("pairs", scalar=True, shared=True),  # the number of pairs stored so far, including overwritten ones
        Slot("scale", 1.0, scalar=True, shared=True),  # the initial H, (y·s)/(y·y)
    )
    traits = Traits(uses_line_search=True, tabular_lr=1.0, playground_lr=1.0)

    @np.errstate(all="ignore")
    def probe(self, closure: Closure) -> Any:
        """Run up to `max_iter` iterations, and return the loss before the first."""
        loss = closure()
        objective = _LineObjective(self, closure)
        value = objective.convert_loss(loss)
        g = objective.get_flat_gradient()
        max_evaluations = self.max_eval or self.max_iter * 5 // 4
        tol = self.tolerance_change
        for remaining_iterations in reversed(range(self.max_iter)):
            if np.abs(g).max(initial=0) <= self.tolerance_grad:
                break
            is_first_iteration = self.shared.moves == 0
            direction = self._compute_direction(g)
            step = self.lr * (min(1.0, 1 / float(np.abs(g).sum(dtype=np.float64))) if is_first_iteration else 1.0)
            origin = objective.set_direction(direction, value, g)
            self.shared.last_g = g
            self.shared.last_move = step * direction
            if origin.derivative > -tol:
                break
            if not (math.isfinite(origin.derivative) and math.isfinite(value)):
                # Propagate NaN to the weights as other optimizers do, so that the divergence is detected.
                objective.set_step(math.nan)
                break
            if self.line_search_fn is not None:
                step_tol = tol / float(np.abs(direction).max())
                max_retries = max_evaluations - objective.evaluation_count
                step, value, _, g = search_strong_wolfe(objective.evaluate_step, origin, step, max_retries, step_tol)
            elif remaining_iterations:
                step, value, _, g = objective.evaluate_step(step)
            objective.set_step(step)
            s = step * direction
            self.shared.last_move = s
            has_converged = np.abs(s).max() <= tol or abs(value - origin.value) < tol
            if has_converged or objective.evaluation_count >= max_evaluations:
                break
        return loss

    def _compute_direction(self, g: Array) -> Array:
        """Add the latest pair (s, y) to the history, and return −H·g."""
        shared = self.shared
        S = shared.S.data
        Y = shared.Y.data
        rho = shared.rho.data
        history_size = len(rho)
        s = shared.last_move.data
        y = g - shared.last_g.data
        curvature = _dot(y, s)
        if curvature > _MIN_CURVATURE:
            oldest_row = int(shared.pairs) % history_size
            S[oldest_row] = s
            Y[oldest_row] = y
            rho[oldest_row] = 1 / curvature
            shared.pairs += 1
            shared.scale = curvature / np.float64(_dot(y, y))
        shared.moves += 1
        pair_count = int(shared.pairs)
        rows_newest_first = np.arange(pair_count - 1, max(pair_count - history_size, 0) - 1, -1) % history_size
        direction = -g
        _apply_inverse_hessian(direction, np.empty(history_size), S, Y, rho, rows_newest_first, shared.scale)
        return direction

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Add the only parameter group, or raise a ValueError if there already is one."""
        if self.param_groups:
            raise ValueError("LBFGS takes one group of parameters, because all share one search direction")
        super().add_param_group(group)


class _LineObjective:
    """The loss as a function of the step size along a search direction, with all parameters as one flat vector."""

    def __init__(self, optimizer: LBFGS, closure: Closure) -> None:
        self.closure = closure
        self.parameters = optimizer.parameters()
        self.sign = -1 if optimizer.maximize else 1
        self.dtype = optimizer.shared.last_g.dtype
        self.evaluation_count = 1
        offsets = itertools.accumulate((w.size for w in self.parameters), initial=0)
        self.index_ranges = list(itertools.pairwise(offsets))

    def convert_loss(self, loss: Any) -> float:
        """Return `loss` as a float to minimize."""
        if loss is None:
            raise TypeError("LBFGS requires the loss, but its closure returned None")
        return self.sign * float(loss)

    def get_flat_gradient(self) -> Array:
        """Return the concatenated gradients of the value to minimize, with zeros for a parameter that has none."""
        grads = []
        for w in self.parameters:
            g = w.get_checked_grad()
            grads.append(np.zeros(w.size) if g is None else g.ravel())
        flat_grad = np.concatenate(grads, dtype=self.dtype)
        return flat_grad if self.sign == 1 else -flat_grad

    def set_direction(self, direction: Array, value: float, g: Array) -> Trial:
        """Start a line at the current weights, and return its trial at step size 0."""
        self.origin = np.concatenate([w.data.ravel() for w in self.parameters])
        self.direction = direction
        return Trial(0.0, value, _dot(g, direction), g)

    def set_step(self, step: float) -> None:
        """Set the weights to origin + step·direction. Where the direction is 0, they are unchanged even by NaN."""
        point = np.where(self.direction, self.origin + step * self.direction, self.origin) if step else self.origin
        for w, (start, stop) in zip(self.parameters, self.index_ranges, strict=True):
            w.data[...] = point[start:stop].reshape(w.shape)

    def evaluate_step(self, step: float) -> Trial:
        """Evaluate the closure at step size `step`. If it raises, the weights are reset to the origin."""
        self.evaluation_count += 1
        try:
            self.set_step(step)
            value = self.convert_loss(self.closure())
            g = self.get_flat_gradient()
        except BaseException:
            self.set_step(0.0)
            raise
        derivative = _dot(g, self.direction)
        return Trial(step, value if math.isfinite(value + derivative) else math.inf, derivative, g)


@jit.reduction_kernel
def _dot(a: Array, b: Array) -> float:
    result = 0.0
    for i in range(a.size):
        result += np.float64(a[i]) * b[i]
    return result


@jit.kernel
def _apply_inverse_hessian(q: Array, alpha: Array, S: Array, Y: Array, rho: Array, rows: Array, scale: float) -> None:
    """Set q ← H·q by the two-loop recursion. `rows` indexes the history from newest to oldest; `alpha` is scratch."""
    for row in rows:
        alpha[row] = rho[row] * _dot(S[row], q)
        _add_scaled(q, -alpha[row], Y[row])
    for i in range(q.size):
        q[i] *= scale
    for row in rows[::-1]:
        _add_scaled(q, alpha[row] - rho[row] * _dot(Y[row], q), S[row])


@jit.register_jitable
def _add_scaled(q: Array, factor: float, x: Array) -> None:
    factor = q.dtype.type(factor)
    for i in range(q.size):
        q[i] += factor * x[i]
