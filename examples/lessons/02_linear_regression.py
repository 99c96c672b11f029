"""Fit a line h = θ₁·x + θ₀ by gradient descent, and compare it with the closed-form least-squares solution."""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg

rng = np.random.default_rng(0)
x = rng.uniform(0, 3, 50)
y = 2 * x + 1 + rng.normal(0, 0.6, 50)


def compute_loss(theta):
    """Return half the mean squared error of the line with intercept `theta[0]` and slope `theta[1]`."""
    predictions = theta[1] * x + theta[0]
    return ((predictions - y) ** 2).mean() / 2


result = mg.minimize(compute_loss, [-2, -1], lr=0.1)

# Setting the gradient to zero gives the normal equations, XᵀX·θ = Xᵀy.
X = np.column_stack([np.ones_like(x), x])
closed_form_theta = np.linalg.solve(X.T @ X, X.T @ y)

print(f"gradient descent, {result.nit} steps: h = {result.x[1]:.4f} x + {result.x[0]:.4f}")
print(f"closed form:                 h = {closed_form_theta[1]:.4f} x + {closed_form_theta[0]:.4f}")

figure, (line_axes, loss_axes) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
line_axes.plot(x, y, ".", color="0.5")
for step in (0, 1, 3, result.nit):
    intercept, slope = result.path[step]
    line_axes.plot([0, 3], [intercept, intercept + 3 * slope], label=f"step {step}")
    loss_axes.plot(intercept, slope, "o", zorder=3)
line_axes.set(xlabel="x", ylabel="y", title="Fitted line by step")
line_axes.legend()

intercepts, slopes = np.meshgrid(np.linspace(-3, 4, 80), np.linspace(-1.5, 4, 80))
losses = ((slopes[..., None] * x + intercepts[..., None] - y) ** 2).mean(axis=-1) / 2
loss_axes.contour(intercepts, slopes, losses, np.geomspace(0.2, 40, 10), colors="0.7", linewidths=0.7)
loss_axes.plot(*result.path.T, "k.-", markersize=3, linewidth=0.8)
loss_axes.set(xlabel="intercept θ₀", ylabel="slope θ₁", title="Path on the loss contours")
figure.savefig("linear_regression.png")
