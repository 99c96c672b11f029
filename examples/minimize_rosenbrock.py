"""Minimize the Rosenbrock function with a line search, an optimizer, and SciPy's L-BFGS on minigrad's gradients.

This example requires `pip install scipy`.
"""

from scipy import optimize

import minigrad as mg


def rosenbrock(x):
    """Return the Rosenbrock function, which is ill-conditioned and has its minimum at (1, 1)."""
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


x0 = [-1.2, 1.0]
results = {
    "Armijo": mg.minimize(rosenbrock, x0, gtol=1e-2),
    "NAG": mg.minimize(rosenbrock, x0, "nag", lr=5e-4, gamma=0.97, gtol=1e-2),
    "L-BFGS": optimize.minimize(mg.value_and_grad(rosenbrock), x0, jac=True, method="L-BFGS-B", options={"gtol": 1e-2}),
}
for name, result in results.items():
    print(f"{name:7} {result.nit:5} steps to ({result.x[0]:.3f}, {result.x[1]:.3f})")
