"""Replace the learning rate with a line search along the gradient g: minimize φ(η) = f(x − η·g) at each step."""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad.optim import line_search


def record_evaluations(name, search):
    """Return each η at which `search` evaluates φ(η) = exp(η) − 3η, whose minimum is at ln 3."""
    etas = []

    def phi(eta):
        etas.append(eta)
        return np.exp(eta) - 3 * eta

    best_eta = search(phi, 0, 3, tol=1e-5)
    print(f"{name:14} finds {best_eta:.4f} in {len(etas)} evaluations")
    return etas


def quadratic(point):
    """Return a quadratic with curvature 1 along x and 8 along y."""
    return (point[0] ** 2 + 8 * point[1] ** 2) / 2


searches = {
    "golden_section": line_search.golden_section,
    "fibonacci": line_search.fibonacci,
    "parabolic": line_search.parabolic,
}
evaluations = {name: record_evaluations(name, search) for name, search in searches.items()}

# At the minimum along a line, the gradient is orthogonal to that line. So consecutive steps are orthogonal.
result = mg.minimize(quadratic, [-8, 1], line_search="parabolic", max_steps=12)
steps = np.diff(result.path, axis=0)
directions = steps / np.linalg.norm(steps, axis=1, keepdims=True)
cosines = (directions[1:] * directions[:-1]).sum(axis=1)
angles = np.degrees(np.arccos(cosines))
print(f"angle between consecutive steps: {angles.min():.2f} to {angles.max():.2f} degrees")

figure, (error_axes, path_axes) = plt.subplots(1, 2, figsize=(10, 3.4), width_ratios=(2, 3), layout="constrained")
for (name, etas), line_style in zip(evaluations.items(), ("o-", ".-", ".-"), strict=True):
    errors = np.abs(np.array(etas) - np.log(3))
    error_axes.semilogy(range(1, len(etas) + 1), errors, line_style, label=name)
error_axes.set(xlabel="evaluation", ylabel="distance from the minimum", title="Convergence of three line searches")
error_axes.legend()

grid = np.meshgrid(np.linspace(-9, 2, 100), np.linspace(-2.6, 2.6, 100))
path_axes.contour(*grid, quadratic(grid), result.values[::-1], colors="0.7", linewidths=0.7)
path_axes.plot(*result.path.T, "k.-")
path_axes.set(aspect="equal", xlabel="x", ylabel="y", title="Each step ends tangent to a contour")
figure.savefig("line_search.png")
