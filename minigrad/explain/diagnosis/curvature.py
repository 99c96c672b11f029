"""The largest curvature of the loss, compared with the optimizer's stability limit.

Along a direction with curvature L, a gradient descent step multiplies the error by 1 − lr·L, so the error grows if
L > 2/lr. Momentum changes that limit. An adaptive optimizer divides every step by √V, so its limit applies to the
preconditioned Hessian (Cohen et al., "Adaptive Gradient Methods at the Edge of Stability", 2022).
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from minigrad import optim
from minigrad.arrays import Array
from minigrad.autograd.gradients import compute_gradient_arrays, grad
from minigrad.autograd.tensor import Tensor
from minigrad.display.formatting import format_number, format_quantity
from minigrad.explain.diagnosis.context import DiagnosisContext
from minigrad.explain.diagnosis.findings import Finding
from minigrad.explain.dry_run import clone_optimizer
from minigrad.optim.algorithms.adam import compute_bias_correction, compute_denominator
from minigrad.optim.traits import get_stability_limit
from minigrad.train.user_code import find_user_step

LANCZOS_ITERATIONS = 20


class Stability(NamedTuple):
    """The curvature of the loss and the optimizer's stability limit. Unknown values are NaN."""

    optimizer_name: str
    curvature: float  # L, the largest eigenvalue of the Hessian
    limit_ratio: float = math.nan  # the preconditioned curvature divided by its limit; stable below 1
    lr: float = math.nan  # NaN if the parameter groups differ in `lr` or `threshold`
    threshold: float = math.nan  # the largest stable value of lr·L; NaN in the same case
    has_fixed_limit: bool = False  # False for adaptive optimizers

    @property
    def curvature_limit(self) -> float:
        """The largest stable curvature at the current learning rate."""
        return self.threshold / self.lr

    @property
    def preconditioned_curvature(self) -> float:
        """The largest eigenvalue of the Hessian after the optimizer's per-weight scaling."""
        return self.limit_ratio * self.curvature_limit

    @property
    def description(self) -> str:
        """A comparison of the curvature with the limit, in full sentences."""
        prefix = f"The largest curvature of the loss at these weights is L = {format_quantity(self.curvature)}"
        if math.isnan(self.limit_ratio):
            return f"{prefix}. No stability limit is known for {self.optimizer_name}."
        if math.isnan(self.lr):
            return (
                f"{prefix}. The groups' learning rates are {format_quantity(self.limit_ratio)} "
                "times the stability limit."
            )
        if self.has_fixed_limit:
            return (
                f"{prefix}, so {self.optimizer_name} is stable below lr = {format_quantity(self.threshold)}/L = "
                f"{format_quantity(self.lr / self.limit_ratio)}. The learning rate is {format_number(self.lr)}."
            )
        return (
            f"{prefix}. {self.optimizer_name} divides each weight's step by sqrt(V), which gives a preconditioned "
            f"curvature of {format_quantity(self.preconditioned_curvature)}. At lr = "
            f"{format_quantity(self.lr)}, it is stable below "
            f"{format_quantity(self.threshold)}/lr = {format_quantity(self.curvature_limit)}."
        )

    def check_limit(self) -> Iterator[Finding]:
        """Yield a finding if the learning rate exceeds the stability limit."""
        if not self.limit_ratio > 1:
            return
        if math.isnan(self.lr):
            remedy = f"Multiply each group's learning rate by about {format_number(0.5 / self.limit_ratio, 2)}."
        else:
            remedy = (
                f"Lower the learning rate to about {format_number(self.lr / self.limit_ratio / 2, 2)}, "
                "half of the limit."
            )
        evidence = f"{self.description} Each step overshoots the minimum and increases the error."
        yield Finding("learning_rate_too_high", evidence, remedy)


def compute_stability_threshold(optimizer: optim.Optimizer, group: Mapping[str, Any]) -> float | None:
    """Return the value of lr·L above which `optimizer` is unstable for `group`, or None if it is unknown."""
    return None if find_user_step(optimizer) else get_stability_limit(optimizer, group)


def measure_stability(context: DiagnosisContext) -> Stability | None:
    """Measure the curvature at the final weights. Return None if it is not positive or an op lacks a Hessian."""
    optimizer = None
    group_by_parameter = {}
    if context.optimizer is not None:
        optimizer = clone_optimizer(context.optimizer, restore_peak_lr=True)
        group_by_parameter = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    parameters = [
        parameter
        for parameter in group_by_parameter or context.model.parameters()
        if parameter.requires_grad and parameter.size
    ]
    weight_count = sum(parameter.size for parameter in parameters)
    try:
        with context.use_weights():
            multiply_hessian = _build_hessian_product(context, parameters, group_by_parameter)
        curvature = compute_largest_eigenvalue(multiply_hessian, weight_count)
    except RuntimeError, NotImplementedError:
        return None
    if not curvature > 0:
        return None
    if optimizer is None:
        return Stability("a manual update", curvature)

    lr_threshold_pairs = []
    preconditioners = []
    for parameter in parameters:
        group = group_by_parameter[parameter]
        threshold = compute_stability_threshold(optimizer, group) if "lr" in group else None
        preconditioner = _compute_preconditioner(group, parameter) if threshold else None
        if threshold is None or preconditioner is None:
            return Stability(optimizer.display_name, curvature)
        lr_threshold_pairs.append((group.get_lr(optimizer.steps + 1), threshold))
        preconditioners.append(preconditioner)

    lr, threshold = lr_threshold_pairs[0] if len(set(lr_threshold_pairs)) == 1 else (math.nan, math.nan)
    has_fixed_limit = all(isinstance(preconditioner, float) for preconditioner in preconditioners)
    if lr == 0:
        return Stability(f"{optimizer.display_name} at a learning rate of 0", curvature)
    if has_fixed_limit and not math.isnan(lr):
        return Stability(optimizer.display_name, curvature, curvature * lr / threshold, lr, threshold, has_fixed_limit)

    # Scaling every weight by √(lr / threshold / preconditioner) puts the joint stability limit at a curvature of 1.
    squared_scales = [
        np.broadcast_to(group_lr / group_threshold / preconditioner, parameter.shape).ravel()
        for parameter, (group_lr, group_threshold), preconditioner in zip(
            parameters, lr_threshold_pairs, preconditioners, strict=True
        )
    ]
    scale = np.concatenate(squared_scales) ** 0.5
    limit_ratio = compute_largest_eigenvalue(lambda v: scale * multiply_hessian(scale * v), weight_count)
    return Stability(optimizer.display_name, curvature, limit_ratio, lr, threshold, has_fixed_limit)


def _compute_preconditioner(group: Any, parameter: Tensor) -> Array | float | None:
    """Return the divisor of every weight's step: 1.0 if not adaptive, and None before the first adaptive step."""
    state = group.get_named_state(parameter)
    t = group.states[parameter].t.value
    if "V" not in state:
        return 1.0
    if not t:
        return None
    correction = compute_bias_correction(group["betas"][1], t) if "betas" in group else 1
    V = state.get("V_max", state["V"]).astype(np.float64)
    # A weight with V = 0 has never had a gradient and does not move. Dividing by eps would make it dominate the result.
    return np.where(V > 0, compute_denominator(SimpleNamespace(**group.get_hyperparameters()), V / correction), np.inf)


def compute_largest_eigenvalue(multiply_matrix: Callable[[Array], Array], size: int) -> float:
    """Estimate the largest eigenvalue of a symmetric matrix H from products H·v, or return NaN if they are not finite.

    This is the Lanczos method. Like power iteration it multiplies by H repeatedly, but it then takes the best linear
    combination of all the resulting vectors, which converges faster.
    """
    basis: list[Array] = []
    projected_matrix = np.zeros((LANCZOS_ITERATIONS, LANCZOS_ITERATIONS))
    v = np.random.default_rng(0).normal(size=size)
    for iteration in range(min(LANCZOS_ITERATIONS, size)):
        original_norm = np.linalg.norm(v)
        for basis_vector in 2 * basis:  # orthogonalize twice, to remove the rounding error of the first pass
            v = v - (basis_vector @ v) * basis_vector
        if not np.linalg.norm(v) > 1e-9 * original_norm:
            break
        basis.append(v / np.linalg.norm(v))
        v = multiply_matrix(basis[-1])
        projected_matrix[iteration, : iteration + 1] = [basis_vector @ v for basis_vector in basis]
    projected_matrix = projected_matrix[: len(basis), : len(basis)]
    if not basis or not np.isfinite(projected_matrix).all():
        return math.nan
    return float(np.linalg.eigvalsh(projected_matrix)[-1])


def _build_hessian_product(
    context: DiagnosisContext, parameters: Sequence[Tensor], group_by_parameter: Mapping[Tensor, Mapping[str, Any]]
) -> Callable[[Array], Array]:
    """Return the exact product v ↦ H·v for the function that the optimizer minimizes, including weight decay."""
    losses = [batch.compute_loss("train_no_dropout") for batch in context.training_set.batches]
    gradients = grad(sum(losses[1:], losses[0]) / len(losses), parameters)
    split_indices = np.cumsum([parameter.size for parameter in parameters])[:-1]
    groups = [group_by_parameter.get(parameter, {}) for parameter in parameters]

    def multiply_hessian(v: Array) -> Array:
        segments = np.split(v, split_indices)
        dot_products = [
            (gradient * segment.reshape(gradient.shape)).sum()
            for gradient, segment in zip(gradients, segments, strict=True)
        ]
        loss_products = compute_gradient_arrays(sum(dot_products[1:], dot_products[0]), parameters)
        products = []
        for group, loss_product, segment in zip(groups, loss_products, segments, strict=True):
            sign = -1 if group.get("maximize") else 1
            products.append(sign * loss_product.ravel() + _get_regularization_curvature(group) * segment)
        return np.concatenate(products)

    return multiply_hessian


def _get_regularization_curvature(group: Mapping[str, Any]) -> float:
    """Return the effective curvature that regularization adds.

    Coupled weight decay lowers the stability limit. ProximalGD solves its `l2` term exactly, which raises the limit.
    """
    weight_decay = 0 if group.get("decoupled_weight_decay") else group.get("weight_decay", 0)
    return weight_decay - group.get("l2", 0)
