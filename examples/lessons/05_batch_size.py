"""Compare full-batch, mini-batch and stochastic gradient descent. A smaller batch gives cheaper but noisier steps."""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

rng = np.random.default_rng(0)
X = rng.normal(size=(1000, 10))
y = X @ rng.normal(size=10) + rng.normal(0, 0.5, 1000)
optimal_weights = np.linalg.lstsq(X, y)[0]


def measure_errors(batch_size, lr):
    """Return the squared distance from `optimal_weights` at initialization and after each epoch."""
    model = nn.Linear(10, 1, bias=False, gain=0, dtype=np.float64)
    optimizer = optim.SGD(model.parameters(), lr=lr)
    epoch_errors = [(optimal_weights**2).sum()]  # gain=0 initializes the weights to 0

    def record_error(history):
        epoch_errors.append(((model.weight.data - optimal_weights) ** 2).sum())

    options = {"epochs": 40, "batch_size": batch_size, "callback": record_error, "progress": False}
    mg.fit(model, X, y, loss=nn.mse_loss, optimizer=optimizer, **options)
    return epoch_errors


errors = {
    "full batch": measure_errors(batch_size=None, lr=0.1),
    "mini-batch of 32": measure_errors(batch_size=32, lr=0.03),
    "stochastic": measure_errors(batch_size=1, lr=0.01),
    "stochastic, decaying lr": measure_errors(batch_size=1, lr=optim.schedules.inverse_time(0.01, every_steps=100)),
}
for name, epoch_errors in errors.items():
    print(f"{name:26} error {epoch_errors[1]:.1e} after 1 epoch, {epoch_errors[-1]:.1e} after 40")

# If the samples are sorted by label and not shuffled, the model is biased toward the last class, 9.
(images, labels), (test_images, test_labels) = mg.datasets.split_digits()
sort_indices = np.argsort(labels, kind="stable")
images = images[sort_indices]
labels = labels[sort_indices]

accuracies = {}
last_class_fractions = {}
for name, shuffle in (("sorted", False), ("shuffled", True)):
    model = nn.MLP([64, 32, 10], seed=0)
    optimizer = optim.SGD(model.parameters(), lr=0.3)
    mg.fit(model, images, labels, loss=nn.cross_entropy, optimizer=optimizer, epochs=3, shuffle=shuffle, progress=False)
    predictions = model.predict(test_images).argmax(axis=1)
    accuracies[name] = (predictions == test_labels).mean()
    last_class_fractions[name] = (predictions == 9).mean()
    print(f"{name} digits: test accuracy {accuracies[name]:.0%}, {last_class_fractions[name]:.0%} of predictions are 9")

figure, (error_axes, accuracy_axes) = plt.subplots(1, 2, figsize=(10, 3.8), width_ratios=(5, 2), layout="constrained")
for name, epoch_errors in errors.items():
    error_axes.semilogy(epoch_errors, label=name)
error_axes.set(xlabel="epoch", ylabel="squared distance from the optimum", title="Gradient noise limits the precision")
error_axes.set_ylim(top=1e3)
error_axes.legend(ncols=2)
bars = accuracy_axes.bar(list(accuracies), accuracies.values(), color="0.6")
accuracy_axes.bar_label(bars, fmt="{:.0%}")
accuracy_axes.set(ylim=(0, 1.05), ylabel="test accuracy", title="Effect of shuffling")
figure.savefig("batch_size.png")
