"""AdaGrad works well on sparse features, but stalls on a nonstationary objective.

A weight's effective learning rate decreases only when its gradient is nonzero, and never increases.
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

# Sparse features and a noisy target. Frequent features need a small learning rate, and rare features a large one.
rng = np.random.default_rng(0)
feature_frequencies = np.geomspace(0.5, 0.002, 60)
true_weights = rng.normal(size=60)
is_nonzero = rng.random((10_000, 60)) < feature_frequencies
X = is_nonzero * rng.choice([-1.0, 1.0], (10_000, 60))
y = X @ true_weights + rng.normal(0, 1, 10_000)


def measure_weight_error(optimizer_class, lr):
    """Train a linear model for one epoch, and return the mean squared error of its weights."""
    model = nn.Linear(60, 1, bias=False, gain=0, dtype=np.float64)
    optimizer = optimizer_class(model.parameters(), lr=lr)
    mg.fit(model, X, y, loss=nn.mse_loss, optimizer=optimizer, epochs=1, batch_size=1, progress=False)
    return ((model.weight.data - true_weights) ** 2).mean()


learning_rates = {"SGD": np.geomspace(0.001, 0.1, 13), "Adagrad": np.geomspace(0.03, 3, 13)}
weight_errors = {
    "SGD": [measure_weight_error(optim.SGD, lr) for lr in learning_rates["SGD"]],
    "Adagrad": [measure_weight_error(optim.Adagrad, lr) for lr in learning_rates["Adagrad"]],
}
for name, errors in weight_errors.items():
    print(f"{name:8} at its best learning rate: mean squared error of the weights {min(errors):.3f}")

# A nonstationary objective: the target changes at every step.
targets = 3 * np.sin(np.arange(3000) / 100)


def track_targets(optimizer_class):
    """Take one step on (w − target)² for each target, and return w after each step."""
    w = mg.tensor(0.0, requires_grad=True)
    optimizer = optimizer_class([w], lr=0.1)
    path = []
    for target in targets:
        optimizer.zero_grad()
        loss = (w - target) ** 2
        loss.backward()
        optimizer.step()
        path.append(w.item())
    return np.array(path)


paths = {"Adagrad": track_targets(optim.Adagrad), "RMSprop": track_targets(optim.RMSprop)}
tracking_errors = {name: np.abs(path - targets)[-1000:].mean() for name, path in paths.items()}
for name, error in tracking_errors.items():
    print(f"{name:8} has a mean tracking error of {error:.2f} in the last 1000 steps")

figure, (error_axes, path_axes) = plt.subplots(1, 2, figsize=(10, 3.6), width_ratios=(2, 3), layout="constrained")
for name, errors in weight_errors.items():
    error_axes.loglog(learning_rates[name], errors, ".-", label=name)
error_axes.set(xlabel="learning rate", ylabel="mean squared error of the weights", title="Sparse features")
error_axes.legend()
path_axes.plot(targets, color="0.8", linewidth=6, label="target")
path_axes.plot(paths["Adagrad"], "C1", label="Adagrad")
path_axes.plot(paths["RMSprop"], "C2", linewidth=0.8, label="RMSprop")
path_axes.set(xlabel="step", ylabel="w", ylim=(-3.5, 4.8), title="A nonstationary target")
path_axes.legend(ncols=3)
figure.savefig("adagrad.png")
