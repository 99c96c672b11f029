"""Under an L1 penalty, proximal methods produce weights that are exactly zero."""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import optim

L1_STRENGTH = 0.1

# Only the first 5 of 40 features affect the target.
rng = np.random.default_rng(0)
X = rng.normal(size=(400, 40))
y = X[:, :5] @ [2, -1.5, 1, -0.7, 0.5] + rng.normal(0, 0.3, 400)


def compute_loss(w):
    """Return half the mean squared error."""
    return ((X @ w - y) ** 2).mean() / 2


def compute_penalized_loss(w):
    """Return the loss plus the L1 penalty."""
    return compute_loss(w) + L1_STRENGTH * w.abs().sum()


# With the penalty in the loss, SGD oscillates around zero. The proximal step soft-thresholds weights to exactly zero.
results = {
    "SGD": mg.minimize(compute_penalized_loss, np.zeros(40), optim.SGD, lr=0.2, max_steps=200),
    "ProximalGD": mg.minimize(compute_loss, np.zeros(40), optim.ProximalGD, lr=0.2, l1=L1_STRENGTH, max_steps=200),
}
for name, result in results.items():
    zero_count = (result.x == 0).sum()
    loss = compute_penalized_loss(mg.tensor(result.x))
    print(f"{name:10} has {zero_count:2} weights of exactly 0, and a penalized loss of {loss:.4f}")

figure, subplots = plt.subplots(1, 2, figsize=(10, 3.2), sharey=True, layout="constrained")
for axes, (name, result) in zip(subplots, results.items(), strict=True):
    axes.plot(result.path[:40, 5:], linewidth=0.7)
    axes.set(xlabel="step", title=name)
subplots[0].set(ylabel="weights of the 35 irrelevant features")
figure.savefig("sparsity.png")
