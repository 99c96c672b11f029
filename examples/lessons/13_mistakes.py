"""Compare incorrect update rules from tutorials with the correct ones, on f = c·w²/2 from w = 1.

The incorrect kernels are working optimizers: `optim.from_kernel` compiles them like any other kernel.
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import optim

STEP_COUNT = 30


def adam_without_sqrt(w, g, m, V, lr, t):
    """Bug: divide by V instead of √V."""
    for i in range(w.size):
        m[i] = 0.9 * m[i] + 0.1 * g[i]
        V[i] = 0.999 * V[i] + 0.001 * g[i] ** 2
        w[i] -= lr * m[i] / (1 - 0.9**t) / (V[i] / (1 - 0.999**t) + 1e-8)


def adam_without_bias_correction(w, g, m, V, lr, t):
    """Bug: use m and V without dividing by 1 − βᵗ."""
    for i in range(w.size):
        m[i] = 0.9 * m[i] + 0.1 * g[i]
        V[i] = 0.999 * V[i] + 0.001 * g[i] ** 2
        w[i] -= lr * m[i] / (np.sqrt(V[i]) + 1e-8)


def rmsprop_with_stale_mean(w, g, V, lr, t):
    """Bug: update w before V, so the first step divides by eps alone."""
    for i in range(w.size):
        w[i] -= lr * g[i] / (np.sqrt(V[i]) + 1e-8)
        V[i] = 0.99 * V[i] + 0.01 * g[i] ** 2


def adagrad_with_stale_sum(w, g, V, lr, t):
    """Bug: update w before adding g² to V, so the first step divides by eps alone."""
    for i in range(w.size):
        w[i] -= lr * g[i] / (np.sqrt(V[i]) + 1e-10)
        V[i] += g[i] ** 2


def adagrad_with_sqrt_of_lr(w, g, lr, t):
    """Bug: divide by √lr instead of √V."""
    for i in range(w.size):
        w[i] -= lr * g[i] / np.sqrt(lr + 1e-10)


def compute_incorrect_nag_path(lr, gamma=0.9):
    """Return θ at each step of NAG with a bug: it evaluates the gradient at θ + v instead of θ + γ·v."""
    theta = 1.0
    v = 0.0
    path = [theta]
    for _ in range(STEP_COUNT):
        gradient = theta + v  # with c = 1, the gradient equals the point at which it is evaluated
        v = gamma * v - lr * gradient
        theta += v
        path.append(theta)
    return np.array(path)


def compute_path(optimizer_class, c=1, **hyperparameters):
    """Return w at each step of minimizing c·w²/2."""
    result = mg.minimize(lambda w: c * w * w / 2, 1.0, optimizer_class, max_steps=STEP_COUNT, gtol=0, **hyperparameters)
    return result.path


AdamWithoutSqrt = optim.from_kernel(adam_without_sqrt, state=("m", "V"), lr=0.001)
AdamWithoutBiasCorrection = optim.from_kernel(adam_without_bias_correction, state=("m", "V"), lr=0.001)
RMSpropWithStaleMean = optim.from_kernel(rmsprop_with_stale_mean, state=("V",), lr=0.01)
AdagradWithStaleSum = optim.from_kernel(adagrad_with_stale_sum, state=("V",), lr=0.01)
AdagradWithSqrtOfLr = optim.from_kernel(adagrad_with_sqrt_of_lr, state=(), lr=0.01)

# Each value is (incorrect path, correct path).
paths = {
    "Adam: V instead of √V (c = 100)": (compute_path(AdamWithoutSqrt, c=100), compute_path(optim.Adam, c=100)),
    "Adam: eps inside sqrt (c = 1e-6)": (
        compute_path(optim.Adam, c=1e-6, eps_in_sqrt=True),
        compute_path(optim.Adam, c=1e-6),
    ),
    "Adam: no bias correction": (compute_path(AdamWithoutBiasCorrection), compute_path(optim.Adam)),
    "RMSprop: V of the previous step": (compute_path(RMSpropWithStaleMean), compute_path(optim.RMSprop)),
    "AdaGrad: V of the previous step": (compute_path(AdagradWithStaleSum), compute_path(optim.Adagrad)),
    "AdaGrad: √lr instead of √V": (compute_path(AdagradWithSqrtOfLr), compute_path(optim.Adagrad)),
    "NAG: lookahead by v": (compute_incorrect_nag_path(lr=1.3), compute_path(optim.NAG, lr=1.3)),
    # Summing the loss over 21 identical samples multiplies the curvature by 21.
    "Sum over 21 samples, not mean": (compute_path(optim.SGD, c=21, lr=0.1), compute_path(optim.SGD, lr=0.1)),
}

print(f"{'':33}{'first step':^22}{f'w after {STEP_COUNT} steps':^22}")
print(f"{'':33}{'incorrect':>11}{'correct':>11}{'incorrect':>11}{'correct':>11}")
for mistake, (incorrect_path, correct_path) in paths.items():
    values = (1 - incorrect_path[1], 1 - correct_path[1], incorrect_path[-1], correct_path[-1])
    print(f"{mistake:33}" + "".join(f"{value:11.3g}" for value in values))

figure, subplots = plt.subplots(2, 4, figsize=(11, 5.2), sharex=True, layout="constrained")
for axes, (mistake, (incorrect_path, correct_path)) in zip(subplots.flat, paths.items(), strict=True):
    axes.plot(correct_path, "C0", label="correct")
    axes.plot(incorrect_path, "C3--", label="incorrect")
    axes.set_title(mistake, fontsize=9.5)
    if np.abs(incorrect_path).max() > 1000:
        axes.set(yscale="symlog", ylim=(-1e9, 1e9), yticks=[-1e8, -1e4, 0, 1e4, 1e8])
subplots[0, 0].legend()
figure.supxlabel("step", fontsize=10)
figure.supylabel("w", fontsize=10)
figure.savefig("mistakes.png")
