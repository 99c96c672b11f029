"""Momentum and NAG damp oscillation on an ill-conditioned function, and momentum can escape a shallow local minimum."""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg


def quadratic(point):
    """Return an ill-conditioned quadratic, with curvature 1 along x and 50 along y."""
    return (point[0] ** 2 + 50 * point[1] ** 2) / 2


def nonconvex_loss(w):
    """Return a function with its global minimum at w = 0 and a shallow local minimum near w = −2."""
    return w * w / 4 - 0.6 * (-8 * (w + 2) ** 2).exp()


# 2/(1 + 50) is the optimal learning rate for SGD. Momentum and NAG converge faster with half of it.
quadratic_results = {
    "SGD": mg.minimize(quadratic, [-4, 1], "SGD", lr=2 / 51, gtol=1e-3),
    "Momentum": mg.minimize(quadratic, [-4, 1], "Momentum", lr=0.02, gamma=0.75, gtol=1e-3),
    "NAG": mg.minimize(quadratic, [-4, 1], "NAG", lr=0.02, gamma=0.75, gtol=1e-3),
}
y_path_lengths = {}
for name, result in quadratic_results.items():
    y_path_lengths[name] = np.abs(np.diff(result.path[:, 1])).sum()
    print(f"{name:8} converges in {result.nit:3} steps, with a path length of {y_path_lengths[name]:4.1f} along y")

nonconvex_results = {name: mg.minimize(nonconvex_loss, -4.0, name, lr=0.05, gtol=1e-3) for name in ("SGD", "Momentum")}
for name, result in nonconvex_results.items():
    print(f"{name:8} converges to w = {result.x:.2f} on the nonconvex loss")

figure, (path_axes, loss_axes) = plt.subplots(1, 2, figsize=(10, 3.6), width_ratios=(3, 2), layout="constrained")
grid = np.meshgrid(np.linspace(-4.3, 0.7, 100), np.linspace(-1.2, 1.2, 100))
path_axes.contour(*grid, quadratic(grid), np.geomspace(0.1, 40, 9), colors="0.8", linewidths=0.7)
for name, result in quadratic_results.items():
    path_axes.plot(*result.path[:31].T, ".-", linewidth=0.7 if name == "SGD" else 1.6, label=name)
path_axes.set(xlabel="x", ylabel="y", title="The first 30 steps on an ill-conditioned quadratic")
path_axes.legend()

w_values = np.linspace(-4.2, 3, 300)
loss_axes.plot(w_values, nonconvex_loss(mg.tensor(w_values)).data, color="0.6")
for name, result in nonconvex_results.items():
    loss_axes.plot(result.x, result.fun, "o", markersize=10, label=f"{name}, final w")
loss_axes.plot(-4, nonconvex_loss(mg.tensor(-4.0)).item(), "ks", label="initial w")
loss_axes.set(xlabel="w", ylabel="loss", title="A shallow local minimum")
loss_axes.legend()
figure.savefig("momentum.png")
