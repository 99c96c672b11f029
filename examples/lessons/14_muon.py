"""Measure the effect of Muon's orthogonalized update. With `ns_steps=0`, Muon skips the orthogonalization."""

import math

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

(X, y), (X_test, y_test) = mg.datasets.split_digits()

EPOCH_COUNT = 10
BATCH_SIZE = 64
STEP_COUNT = EPOCH_COUNT * math.ceil(len(X) / BATCH_SIZE)
LEARNING_RATES = [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3]
SEEDS = [1, 2, 3]
OPTIMIZER_FACTORIES = {
    "Adam": lambda matrices, lr: optim.Adam(matrices, lr),
    "Muon, ns_steps=0": lambda matrices, lr: optim.Muon(matrices, lr, weight_decay=0, ns_steps=0),
    "Muon": lambda matrices, lr: optim.Muon(matrices, lr, weight_decay=0),
}


def train_model(optimizer_name, lr, seed, epochs=EPOCH_COUNT):
    """Return the model, optimizer and history of a run. Biases are frozen, to isolate the update rule for matrices."""
    model = nn.MLP([64, 64, 64, 10], seed=seed)
    matrices = [w for w in model.parameters() if w.ndim == 2]
    schedule = optim.schedules.cosine(lr, total_steps=STEP_COUNT)
    optimizer = OPTIMIZER_FACTORIES[optimizer_name](matrices, schedule)
    options = {"epochs": epochs, "batch_size": BATCH_SIZE, "seed": seed, "progress": False}
    history = mg.fit(model, X, y, loss=nn.cross_entropy, optimizer=optimizer, **options)
    return model, optimizer, history


def select_lr(optimizer_name):
    """Return the learning rate with the lowest final training loss on seed 0."""
    final_losses = {}
    for lr in LEARNING_RATES:
        _, _, history = train_model(optimizer_name, lr, seed=0)
        final_losses[lr] = history.loss[-1]
    return min(final_losses, key=final_losses.get)


def compute_update_spectrum(optimizer_name, lr):
    """Return the singular values of the middle layer's update after one epoch, divided by the largest."""
    model, optimizer, _ = train_model(optimizer_name, lr, seed=0, epochs=1)
    trace = mg.explain.trace_step(model, X[:BATCH_SIZE], y[:BATCH_SIZE], loss=nn.cross_entropy, optimizer=optimizer)
    singular_values = np.linalg.svd(trace.parameters["2.weight"].step, compute_uv=False)
    return singular_values / singular_values[0]


losses = {}
accuracies = {}
spectra = {}
for name in OPTIMIZER_FACTORIES:
    lr = select_lr(name)
    runs = [train_model(name, lr, seed) for seed in SEEDS]
    losses[name] = np.median([history.loss for _, _, history in runs], axis=0)
    accuracies[name] = np.mean([model.predict(X_test).argmax(axis=1) == y_test for model, _, _ in runs])
    spectra[name] = compute_update_spectrum(name, lr)
    effective_rank = (spectra[name] > 0.25).sum()
    microseconds_per_step = min(history.seconds for _, _, history in runs) / STEP_COUNT * 1e6
    print(
        f"{name:16} at lr {lr:<4}: {effective_rank:2} of 64 singular values above a quarter of the largest; "
        f"loss {losses[name][-1]:.1e}, test accuracy {accuracies[name]:.1%}, {microseconds_per_step:.0f} µs per step"
    )

figure, (spectrum_axes, loss_axes) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
for name in OPTIMIZER_FACTORIES:
    spectrum_axes.plot(range(1, 65), spectra[name], label=name)
    loss_axes.semilogy(range(1, EPOCH_COUNT + 1), losses[name])
spectrum_axes.set(xlabel="index", ylabel="normalized singular value", title="One update of the middle layer")
loss_axes.set(xlabel="epoch", ylabel="training loss", title="With tuned learning rates")
figure.legend(loc="outside upper center", ncols=3, frameon=False)
figure.savefig("muon.png")
