"""Adam is not always the best optimizer.

It can underweight rare large gradients, it oscillates at a constant learning rate, and tuned SGD is as accurate.
"""

import contextlib

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim


def run_periodic_gradients(optimizer_class):
    """Return w at each step for the repeating gradients 3, −1, −1. They sum to 1, so the optimum in [−1, 1] is −1."""
    w = mg.tensor(0.0, requires_grad=True)
    optimizer = optimizer_class([w], lr=lambda t: 0.5 / t**0.5, betas=(0, 0.1))
    path = []
    for gradient in [3, -1, -1] * 300:
        w.grad = np.array(float(gradient))
        optimizer.step()
        w.data = w.data.clip(-1, 1)
        path.append(w.item())
    return path


periodic_paths = {"Adam": run_periodic_gradients(optim.Adam), "AMSGrad": run_periodic_gradients(optim.AMSGrad)}
for name, path in periodic_paths.items():
    print(f"{name:8} ends at w = {path[-1]:.2f}; the optimum is -1")

# Near a minimum V decays, so the effective learning rate grows until it exceeds the stability limit and |w| increases.
hyperparameters = {"Adam": {"lr": 0.1, "betas": (0.9, 0.99)}, "Adadelta": {"eps": 1e-3}, "SGD": {"lr": 0.1}}
distances = {}
for name in hyperparameters:
    result = mg.minimize(lambda w: 2 * w * w, 1.0, name, max_steps=2000, gtol=0, **hyperparameters[name])
    distances[name] = np.abs(result.path)
    print(f"{name:8} is up to {distances[name][-500:].max():.1e} from the minimum in its last 500 steps")

# Compare generalization: select each learning rate on a validation set, then test it with other seeds.
LEARNING_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)
(X, y), test_set = mg.datasets.split_digits()
validation_set = (X[:300], y[:300])
training_set = (X[300:], y[300:])


def measure_accuracy(optimizer_class, lr, seed, evaluation_set):
    """Train a model on `training_set`, and return its accuracy on `evaluation_set`."""
    model = nn.MLP([64, 64, 10], seed=seed)
    optimizer = optimizer_class(model.parameters(), lr=lr)
    with contextlib.suppress(mg.DivergenceError):  # a run that diverges is evaluated too, and has a low accuracy
        mg.fit(model, *training_set, loss=nn.cross_entropy, optimizer=optimizer, epochs=30, progress=False)
    images, labels = evaluation_set
    return (model.predict(images).argmax(axis=1) == labels).mean()


test_accuracies = {}
for name, optimizer_class in (("Adam", optim.Adam), ("SGD", optim.SGD)):
    validation_accuracies = {lr: measure_accuracy(optimizer_class, lr, 0, validation_set) for lr in LEARNING_RATES}
    best_lr = max(validation_accuracies, key=validation_accuracies.get)
    accuracies = 100 * np.array([measure_accuracy(optimizer_class, best_lr, seed, test_set) for seed in range(1, 9)])
    test_accuracies[name] = accuracies
    print(
        f"{name:8} at lr {best_lr}: test accuracy {accuracies.mean():.1f}%, "
        f"from {accuracies.min():.1f} to {accuracies.max():.1f}"
    )

figure, subplots = plt.subplots(1, 3, figsize=(10.5, 3.4), width_ratios=(3, 4, 2), layout="constrained")
path_axes, distance_axes, accuracy_axes = subplots
colors = {"Adam": "C0", "AMSGrad": "C1", "Adadelta": "C2", "SGD": "C3"}
for name, path in periodic_paths.items():
    path_axes.plot(path, colors[name], linewidth=0.8, label=name)
path_axes.set(xlabel="step", ylabel="w, optimum at −1", title="Gradients 3, −1, −1, …")
path_axes.legend()
for name, curve in distances.items():
    distance_axes.semilogy(curve, colors[name], linewidth=0.8, label=name)
distance_axes.set(xlabel="step", ylabel="distance from the minimum", ylim=(1e-30, 10), title="Constant learning rate")
distance_axes.legend(loc="lower right")
for name, accuracies in test_accuracies.items():
    accuracy_axes.plot([name] * len(accuracies), accuracies, "o", color=colors[name], alpha=0.5)
accuracy_axes.set(xlim=(-0.7, 1.7), ylabel="test accuracy, %", title="Digits, 8 seeds")
figure.savefig("is_adam_best.png")
