"""NumPy transcriptions of the equations of the built-in optimizers, used only to check their implementations.

Each function takes the arguments of the corresponding kernel, and updates `w` and the state arrays in place. A disabled
state array is None. The reference of a wrapper includes the step of the SGD optimizer that it wraps.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad import optim
from minigrad.arrays import Array
from minigrad.runtime.code_origin import is_minigrad_function

type Betas = tuple[float, float]


def apply_sgd(
    w: Array,
    g: Array,
    m: Array | None,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    t: int,
) -> None:
    """Apply one step of `optim.SGD`."""
    g = g + weight_decay * w
    if m is not None:
        m[:] = g if t == 1 else momentum * m + (1 - dampening) * g
        g = g + momentum * m if nesterov else m
    w -= lr * g


def apply_momentum(w: Array, g: Array, v: Array, m: Array | None, lr: float, gamma: float, t: int) -> None:
    """Apply one step of `optim.Momentum`. Only one of `v` and `m` is enabled."""
    if m is None:
        v[:] = gamma * v - lr * g
        w += v
    else:
        m[:] = gamma * m + (1 - gamma) * g
        w -= lr * m


def apply_nag(w: Array, g: Array, v: Array, lr: float, gamma: float, average: bool, t: int) -> None:
    """Apply one step of `optim.NAG`, where `w` holds the lookahead point θ + γv."""
    theta = w - gamma * v
    v[:] = gamma * v - (lr * (1 - gamma) if average else lr) * g
    w[:] = (theta + v) + gamma * v


def apply_adagrad(
    w: Array, g: Array, V: Array, lr: float, lr_decay: float, weight_decay: float, eps: float, eps_in_sqrt: bool, t: int
) -> None:
    """Apply one step of `optim.Adagrad`."""
    g = g + weight_decay * w
    V += g**2
    w -= lr / (1 + (t - 1) * lr_decay) * g / _compute_denominator(V, eps, eps_in_sqrt)


def apply_adadelta(
    w: Array, g: Array, V: Array, U: Array, lr: float, rho: float, eps: float, weight_decay: float, t: int
) -> None:
    """Apply one step of `optim.Adadelta`."""
    g = g + weight_decay * w
    V[:] = rho * V + (1 - rho) * g**2
    direction = np.sqrt(U + eps) / np.sqrt(V + eps) * g
    U[:] = rho * U + (1 - rho) * direction**2
    w -= lr * direction


def apply_rmsprop(w: Array, g: Array, m: Array | None, V: Array, a: Array | None, *scalars: Any) -> None:
    """Apply one step of `optim.RMSprop`."""
    lr, alpha, eps, weight_decay, momentum, eps_in_sqrt, _ = scalars
    g = g + weight_decay * w
    V[:] = alpha * V + (1 - alpha) * g**2
    if a is not None:
        a[:] = alpha * a + (1 - alpha) * g
    direction = g / _compute_denominator(V if a is None else np.maximum(V - a**2, 0), eps, eps_in_sqrt)
    if m is not None:
        direction = momentum * m + direction
        m[:] = direction
    w -= lr * direction


def apply_adam(w: Array, g: Array, m: Array, V: Array, V_max: Array | None, *scalars: Any) -> None:
    """Apply one step of `optim.Adam`, `optim.AdamW` or `optim.AMSGrad`."""
    lr, betas, eps, weight_decay, is_decoupled, eps_in_sqrt, t = scalars
    _update_moments(w, g, m, V, lr, betas, weight_decay, is_decoupled)
    if V_max is not None:
        V = np.maximum(V_max, V)
        V_max[:] = V
    w -= lr * m / (1 - betas[0] ** t) / _compute_denominator(V / (1 - betas[1] ** t), eps, eps_in_sqrt)


def apply_adamax(
    w: Array, g: Array, m: Array, V: Array, lr: float, betas: Betas, eps: float, weight_decay: float, t: int
) -> None:
    """Apply one step of `optim.Adamax`."""
    g = g + weight_decay * w
    m[:] = betas[0] * m + (1 - betas[0]) * g
    V[:] = np.maximum(betas[1] * V, np.abs(g) + eps)
    w -= lr * m / ((1 - betas[0] ** t) * V)


def apply_nadam(w: Array, g: Array, m: Array, V: Array, mu_product: Array, *scalars: Any) -> None:
    """Apply one step of `optim.NAdam`."""
    lr, betas, eps, weight_decay, momentum_decay, is_decoupled, t = scalars
    g = _update_moments(w, g, m, V, lr, betas, weight_decay, is_decoupled)
    mu, next_mu = (betas[0] * (1 - 0.96 ** (step * momentum_decay) / 2) for step in (t, t + 1))
    mu_product *= mu
    m_hat = next_mu * m / (1 - mu_product * next_mu) + (1 - mu) * g / (1 - mu_product)
    w -= lr * m_hat / _compute_denominator(V / (1 - betas[1] ** t), eps)


def apply_radam(w: Array, g: Array, m: Array, V: Array, *scalars: Any) -> None:
    """Apply one step of `optim.RAdam`."""
    lr, betas, eps, weight_decay, is_decoupled, t = scalars
    _update_moments(w, g, m, V, lr, betas, weight_decay, is_decoupled)
    update = lr * m / (1 - betas[0] ** t)
    c2 = 1 - betas[1] ** t
    rho_inf = 2 / (1 - betas[1]) - 1
    rho = rho_inf - 2 * t * betas[1] ** t / c2
    if rho > 5:
        squared_rectification = (rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)
        update *= (squared_rectification * c2) ** 0.5 / _compute_denominator(V, eps)
    w -= update


def apply_proximal_gd(w: Array, g: Array, lr: float | Array, l1: float, l2: float, t: int) -> None:
    """Apply one step of `optim.ProximalGD`."""
    w[:] = _apply_soft_threshold(w - lr * g, lr * l1) / (1 + lr * l2)


def apply_proximal_adagrad(w: Array, g: Array, V: Array, lr: float, l1: float, l2: float, t: int) -> None:
    """Apply one step of `optim.ProximalAdagrad`."""
    V += g**2
    apply_proximal_gd(w, g, lr / np.sqrt(V), l1, l2, t)


def apply_adagrad_da(w: Array, g: Array, z: Array, V: Array, lr: float, l1: float, l2: float, t: int) -> None:
    """Apply one step of `optim.AdagradDA`."""
    z += g
    V += g**2
    w[:] = -lr * _apply_soft_threshold(z, t * l1) / (t * lr * l2 + np.sqrt(V))


def apply_ftrl(
    w: Array, g: Array, z: Array, V: Array, lr: float, lr_power: float, l1: float, l2: float, t: int
) -> None:
    """Apply one step of `optim.FTRL`."""
    # The subtraction amplifies last-bit errors in the powers, and with AVX-512 NumPy's ** differs from libm's `pow`.
    new_power = np.float_power(V + g**2, -lr_power).astype(V.dtype)
    old_power = np.float_power(V, -lr_power).astype(V.dtype)
    z += g - w * (new_power - old_power) / lr
    V += g**2
    w[:] = np.where(np.abs(z) <= l1, 0, -_apply_soft_threshold(z, l1) / (new_power / lr + 2 * l2))


def apply_lion(w: Array, g: Array, m: Array, lr: float, betas: Betas, weight_decay: float, t: int) -> None:
    """Apply one step of `optim.Lion`."""
    w -= lr * (np.sign(betas[0] * m + (1 - betas[0]) * g) + weight_decay * w)
    m[:] = betas[1] * m + (1 - betas[1]) * g


def apply_schedule_free_adamw(
    w: Array, g: Array, z: Array, V: Array, max_lr: Array, weight_sum: Array, *scalars: Any
) -> None:
    """Apply one step of `optim.ScheduleFreeAdamW`."""
    lr, (beta1, beta2), eps, weight_decay, warmup_steps, lr_power, t = scalars
    previous_lr = lr * (min(1, (t - 1) / warmup_steps) if warmup_steps else 1)
    current_lr = lr * (min(1, t / warmup_steps) if warmup_steps else 1)
    if t == 1:
        z[:] = w
    x = (w - (1 - beta1) * z) / beta1
    V[:] = beta2 * V + (1 - beta2) * g**2
    z -= previous_lr * (g / _compute_denominator(V / (1 - beta2**t), eps) + weight_decay * w)
    max_lr[:] = max(max_lr[0], current_lr)
    weight_sum += max_lr**lr_power
    c = np.nan_to_num(max_lr**lr_power / weight_sum)
    w[:] = beta1 * ((1 - c) * x + c * z) + (1 - beta1) * z


def apply_prodigy(
    w: Array, g: Array, m: Array, V: Array, s: Array, w0: Array, d: Array, r: Array, *scalars: Any
) -> None:
    """Apply one step of `optim.Prodigy`."""
    lr, (beta1, beta2), beta3, eps, d0, d_coefficient, weight_decay, safeguard_warmup, t = scalars
    if beta3 is None:
        beta3 = beta2**0.5
    effective_lr = d * lr * (1 - beta2**t) ** 0.5 / (1 - beta1**t)
    if t == 1:
        w0[:] = w
    _update_moments(w, d * g, m, V, lr, (beta1, beta2), 0, False)
    s[:] = beta3 * s + (d if safeguard_warmup else effective_lr) * d / d0 * g
    r[:] = beta3 * r + effective_lr * d / d0 * np.vdot(g, w0 - w)
    if s.any():
        d[:] = np.maximum(d, d_coefficient * r / np.abs(s).sum())
    w -= effective_lr * (m / _compute_denominator(V, d * eps) + weight_decay * w)


def apply_muon(w: Array, g: Array, m: Array, V: Array, *scalars: Any) -> None:
    """Apply one step of `optim.Muon`."""
    lr, weight_decay, momentum, nesterov, (a, b, c), eps, iteration_count, lr_adjustment, betas, adamw_eps, t = scalars
    if w.ndim != 2:
        apply_adam(w, g, m, V, None, lr, betas, adamw_eps, weight_decay, True, False, t)
        return
    m[:] = momentum * m + (1 - momentum) * g
    # The Newton-Schulz iteration is an odd polynomial of the matrix, so it can be applied to the singular values.
    U, sigma, Vt = np.linalg.svd(momentum * m + (1 - momentum) * g if nesterov else m, full_matrices=False)
    sigma /= max(np.linalg.norm(sigma), eps)
    for _ in range(iteration_count):
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    lr_scale = 0.2 * max(w.shape) ** 0.5 if lr_adjustment == "match_rms_adamw" else max(1, len(w) / w.shape[1]) ** 0.5
    w[:] = (1 - lr * weight_decay) * w - lr * lr_scale * (U * sigma) @ Vt


def apply_soap(
    w: Array, g: Array, m: Array, V: Array, L: Array, R: Array, QL: Array | None, QR: Array | None, *scalars: Any
) -> None:
    """Apply one step of `optim.SOAP`."""
    lr, (beta1, beta2), shampoo_beta, eps, weight_decay, frequency, _, t = scalars
    if shampoo_beta is None:
        shampoo_beta = beta2
    w, g, m, V = (array if array.ndim == 2 else array.reshape(1, -1) for array in (w, g, m, V))
    left_basis = np.eye(w.shape[0], dtype=w.dtype) if QL is None else QL
    right_basis = np.eye(w.shape[1], dtype=w.dtype) if QR is None else QR
    if t > 1:
        _update_moments(w, left_basis.T @ g @ right_basis, m, V, lr, (beta1, beta2), 0, False)
        effective_lr = lr * (1 - beta2 ** (t - 1)) ** 0.5 / (1 - beta1 ** (t - 1))
        w -= effective_lr * left_basis @ (m / _compute_denominator(V, eps)) @ right_basis.T
        w *= 1 - lr * weight_decay
    unrotated_m = left_basis @ m @ right_basis.T
    for covariance, Q, G, V_view in ((L, QL, g, V), (R, QR, g.T, V.T)):
        if Q is not None:
            covariance[:] = shampoo_beta * covariance + (1 - shampoo_beta) * G @ G.T
            if t == 1:
                Q[:] = np.linalg.svd(G.astype(np.float64))[0]
            elif (t - 1) % frequency == 0:
                order = np.argsort(-np.diag(Q.T @ covariance @ Q), kind="stable")
                Q[:] = np.linalg.qr(covariance @ Q[:, order])[0]
                V_view[:] = V_view[order]
    if (t - 1) % frequency == 0:
        m[:] = left_basis.T @ unrotated_m @ right_basis


def apply_sam(w: Array, compute_gradient: Callable[[Array], Array], rho: float, lr: float, t: int) -> None:
    """Apply one step of `optim.SAM` around SGD."""
    g = compute_gradient(w)
    w -= lr * compute_gradient(w + rho * g / (np.linalg.norm(g) + 1e-12))


def apply_averaged(w: Array, g: Array, average: Array, decay: float, bias_correction: bool, lr: float, t: int) -> None:
    """Apply one step of `optim.Averaged` around SGD."""
    w -= lr * g
    correction = 1 - decay**t if bias_correction else 1
    average[:] = w if t == 1 else average + (w - average) * (1 - decay) / correction


def _update_moments(
    w: Array, g: Array, m: Array, V: Array, lr: float, betas: Betas, weight_decay: float, is_decoupled: bool
) -> Array:
    """Apply weight decay and update Adam's moments. Return `g`, with the weight decay added if it is coupled."""
    if is_decoupled:
        w *= 1 - lr * weight_decay
    else:
        g = g + weight_decay * w
    m[:] = betas[0] * m + (1 - betas[0]) * g
    V[:] = betas[1] * V + (1 - betas[1]) * g**2
    return g


def _compute_denominator(V: Array, eps: float | Array, eps_in_sqrt: bool = False) -> Array:
    return np.sqrt(V + eps) if eps_in_sqrt else np.sqrt(V) + eps


def _apply_soft_threshold(x: Array, threshold: float | Array) -> Array:
    return np.sign(x) * np.maximum(np.abs(x) - threshold, 0)


# A subclass that inherits the kernel of one of these classes, such as AdamW, uses the same reference.
_KERNEL_RULE_REFERENCES: dict[type[optim.Optimizer], Callable[..., None]] = {
    optim.SGD: apply_sgd,
    optim.Momentum: apply_momentum,
    optim.NAG: apply_nag,
    optim.Adagrad: apply_adagrad,
    optim.Adadelta: apply_adadelta,
    optim.RMSprop: apply_rmsprop,
    optim.Adam: apply_adam,
    optim.Adamax: apply_adamax,
    optim.NAdam: apply_nadam,
    optim.RAdam: apply_radam,
    optim.ProximalGD: apply_proximal_gd,
    optim.ProximalAdagrad: apply_proximal_adagrad,
    optim.AdagradDA: apply_adagrad_da,
    optim.FTRL: apply_ftrl,
    optim.Lion: apply_lion,
    optim.ScheduleFreeAdamW: apply_schedule_free_adamw,
}


def find_builtin_reference(rule: type[optim.Optimizer]) -> Callable[..., None] | None:
    """Return the reference for `rule`, or None if it has none or any part of its step is user-defined."""
    if not hasattr(rule, "kernel"):
        shaped_rule_references: dict[type[optim.Optimizer], Callable[..., None]] = {
            optim.Prodigy: apply_prodigy,
            optim.Muon: apply_muon,
            optim.SOAP: apply_soap,
            optim.SAM.around(optim.SGD): apply_sam,
            optim.Averaged.around(optim.SGD): apply_averaged,
        }
        return shaped_rule_references.get(rule)
    if is_minigrad_function(rule.step) and is_minigrad_function(rule.probe):
        for builtin_rule, reference in _KERNEL_RULE_REFERENCES.items():
            if rule.kernel is builtin_rule.kernel:
                return reference
    return None
