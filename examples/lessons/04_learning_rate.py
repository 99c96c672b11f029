"""Find the largest stable learning rate. On f = L·w²/2, each gradient descent step multiplies w by 1 − lr·L."""

import matplotlib.pyplot as plt

import minigrad as mg

L = 4.0  # curvature
GAMMA = 0.9  # default momentum coefficient of Momentum and NAG


def compute_path(optimizer_name, lr, step_count):
    """Return w at each step of minimizing f from w = 1."""
    result = mg.minimize(lambda w: L * w * w / 2, 1.0, optimizer_name, lr=lr, max_steps=step_count, gtol=0)
    return list(result.path)


def find_max_stable_lr(optimizer_name):
    """Return the largest learning rate at which |w| ends below its initial value, by bisection."""
    stable_lr = 0.0
    unstable_lr = 2.0
    for _ in range(12):
        lr = (stable_lr + unstable_lr) / 2
        iterates = compute_path(optimizer_name, lr, 300)[1:]
        if max(abs(w) for w in iterates[-10:]) < 1:
            stable_lr = lr
        else:
            unstable_lr = lr
    return stable_lr


behaviors = {0.02: "converges slowly", 0.2: "converges", 0.45: "oscillates", 0.52: "diverges"}
paths = {lr: compute_path("sgd", lr, 15) for lr in behaviors}
error_factors = {lr: path[-1] / path[-2] for lr, path in paths.items()}
for lr, factor in error_factors.items():
    print(f"lr {lr:<4} multiplies the error by {factor:5.2f} per step")

theoretical_limits = {"SGD": 2 / L, "Momentum": (2 + 2 * GAMMA) / L, "NAG": (2 + 2 * GAMMA) / ((1 + 2 * GAMMA) * L)}
measured_limits = {name: find_max_stable_lr(name) for name in theoretical_limits}
for name, limit in measured_limits.items():
    print(f"{name:8} is stable up to lr {limit:.3f}; the theoretical limit is {theoretical_limits[name]:.3f}")

figure, subplots = plt.subplots(1, 4, figsize=(10, 2.8), sharey=True, layout="constrained")
for axes, (lr, path) in zip(subplots, paths.items(), strict=True):
    axes.axhline(0, color="0.8")
    axes.plot(path, ".-")
    axes.set(xlabel="step", title=f"lr·L = {lr * L:.3g}\n{behaviors[lr]}")
subplots[0].set(ylabel="w")
figure.savefig("learning_rate.png")
