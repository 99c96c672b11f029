"""Define LAMB and Adafactor, two update rules that are not elementwise, each with a NumPy reference.

python examples/shaped_rules.py              # trains both on the digits
minigrad kernels examples/shaped_rules.py    # checks each against its reference
"""

import math
from typing import Annotated

import numpy as np

import minigrad as mg
from minigrad import nn, optim

DecayRate = Annotated[float, optim.Range(0, 1, "[)")]


class LAMB(optim.ShapedRule):
    """Adam's update, rescaled per parameter to a norm of lr·‖w‖. Matches `optax.lamb`.

    You et al. (2020), "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes".

        m ← β₁·m + (1 − β₁)·g                 m̂ = m/(1 − β₁ᵗ)
        V ← β₂·V + (1 − β₂)·g²                V̂ = V/(1 − β₂ᵗ)
        u = m̂/(√V̂ + eps) + weight_decay·w
        w ← w − lr·trust_ratio·u              trust_ratio = ‖w‖/‖u‖, or 1 if either norm is 0
    """

    lr: float = 0.001
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: float = 1e-6
    weight_decay: float = 0.0

    slots = (optim.Slot("m"), optim.Slot("V"))

    def update(self, w, g, state, t):
        """Update the moments in `state`, and return the new weights."""
        beta1, beta2 = self.betas
        state.m = beta1 * state.m + (1 - beta1) * g
        state.V = beta2 * state.V + (1 - beta2) * g * g
        m_hat = state.m / (1 - beta1**t)
        V_hat = state.V / (1 - beta2**t)
        u = m_hat / (V_hat.sqrt() + self.eps) + self.weight_decay * w

        w_norm = w.norm()
        u_norm = u.norm()
        # Without the fallback to 1, a bias initialized to 0 would never be updated.
        trust_ratio = mg.where((w_norm > 0) & (u_norm > 0), w_norm / u_norm, 1)
        return w - self.lr * trust_ratio * u


def compute_rms(x):
    """Return the root mean square of the elements of `x`."""
    return x.norm() / math.sqrt(x.size)


class Adafactor(optim.ShapedRule):
    """RMSprop with a matrix's second moment factored into row and column means. Matches `torch.optim.Adafactor`.

    Shazeer and Stern (2018), "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost".

        R ← R + s·(row means of g² − R)       s = t^beta2_decay
        C ← C + s·(column means of g² − C)
        V = R·C/max(mean R, eps1)             but for a vector, V ← V + s·(g² − V)
        u = g/max(√V, eps1)
        w ← (1 − lr·weight_decay)·w − min(lr, 1/√t)·max(RMS w, eps2)·u/max(1, RMS u/d)

    PyTorch's `eps` is (eps1, eps2). An eps1 of None is the machine epsilon of the weights' dtype.
    """

    lr: float = 0.01
    beta2_decay: Annotated[float, optim.Range(-math.inf, 0, "(]")] = -0.8
    eps1: float | None = None
    eps2: float = 0.001
    d: Annotated[float, optim.Range(1, math.inf, "[)")] = 1.0
    weight_decay: float = 0.0

    slots = (
        optim.Slot("R", shape=lambda rule, w: (*w.shape[:-1], 1) if w.ndim > 1 else None),
        optim.Slot("C", shape=lambda rule, w: (*w.shape[:-2], 1, w.shape[-1]) if w.ndim > 1 else None),
        optim.Slot("V", shape=lambda rule, w: None if w.ndim > 1 else w.shape),
    )

    def update(self, w, g, state, t):
        """Update the second moments in `state`, and return the new weights."""
        eps1 = float(np.finfo(w.dtype).eps) if self.eps1 is None else self.eps1
        s = t**self.beta2_decay
        g_squared = g * g
        if w.ndim > 1:
            state.R = (1 - s) * state.R + s * g_squared.mean(axis=-1, keepdims=True)
            state.C = (1 - s) * state.C + s * g_squared.mean(axis=-2, keepdims=True)
            # Dividing first keeps R·C, a fourth power of g, from overflowing.
            V = state.R / mg.maximum(state.R.mean(axis=-2, keepdims=True), eps1) * state.C
        else:
            state.V = (1 - s) * state.V + s * g_squared
            V = state.V
        u = g / mg.maximum(V.sqrt(), eps1)
        step_size = mg.minimum(self.lr, t**-0.5).astype(w.dtype) * mg.maximum(compute_rms(w), self.eps2)
        return (1 - self.lr * self.weight_decay) * w - step_size / mg.maximum(compute_rms(u) / self.d, 1) * u


def lamb_reference(w, g, m, V, lr, betas, eps, weight_decay, t):
    """Apply one LAMB update in place, in NumPy."""
    beta1, beta2 = betas
    m[...] = beta1 * m + (1 - beta1) * g
    V[...] = beta2 * V + (1 - beta2) * g**2
    u = m / (1 - beta1**t) / (np.sqrt(V / (1 - beta2**t)) + eps) + weight_decay * w
    w_norm = np.linalg.norm(w)
    u_norm = np.linalg.norm(u)
    trust_ratio = w_norm / u_norm if w_norm > 0 and u_norm > 0 else 1
    w -= lr * trust_ratio * u


def adafactor_reference(w, g, R, C, V, lr, beta2_decay, eps1, eps2, d, weight_decay, t):
    """Apply one Adafactor update in place, in NumPy."""
    if eps1 is None:
        eps1 = np.finfo(w.dtype).eps
    s = t**beta2_decay
    if w.ndim > 1:
        R += s * (np.mean(g**2, axis=-1, keepdims=True) - R)
        C += s * (np.mean(g**2, axis=-2, keepdims=True) - C)
        V = R @ C / np.maximum(np.mean(R, axis=-2, keepdims=True), eps1)
    else:
        V += s * (g**2 - V)
    u = g / np.maximum(np.sqrt(V), eps1)
    u /= max(1, np.sqrt(np.mean(u**2)) / d)
    step_size = min(lr, 1 / np.sqrt(t)) * max(np.sqrt(np.mean(w**2)), eps2)
    w[...] = (1 - lr * weight_decay) * w - step_size * u


if __name__ == "__main__":
    (X, y), (X_test, y_test) = mg.datasets.split_digits()
    for optimizer_class in (LAMB, Adafactor):
        model = nn.MLP([64, 64, 10], seed=0)
        optimizer = optimizer_class(model.parameters(), lr=0.01)
        mg.fit(model, X, y, loss=nn.cross_entropy, optimizer=optimizer, epochs=20)
        accuracy = (model.predict(X_test).argmax(axis=1) == y_test).mean()
        print(f"{optimizer_class.__name__}: test accuracy {accuracy:.1%}")
