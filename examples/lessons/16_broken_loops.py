"""Inject common mistakes into a training loop, and diagnose them with `explain.watch`.

Edit `train_model` to try other mistakes.
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import explain, nn, optim

MISTAKES = [
    "no mistake",
    "no zero_grad()",
    "no step()",
    "lr 100 times too high",
    "lr 100 times too low",
    "equal weights",
    "softmax twice",
    "shuffled labels",
    "no eval()",
    "only 40 samples",
]

(X, y), (X_test, y_test) = mg.datasets.split_digits()


def train_model(mistake):
    """Run a training loop that is correct except for `mistake`. Return the `Watch` and the test accuracy."""
    rng = np.random.default_rng(0)
    dropout = 0.3 if mistake == "no eval()" else 0
    model = nn.MLP([64, 32, 32, 10], dropout=dropout, seed=0)
    if mistake == "equal weights":
        for parameter in model.parameters():
            parameter.data[...] = 0.1

    lr = 0.01
    if mistake == "lr 100 times too high":
        lr = 1
    elif mistake == "lr 100 times too low":
        lr = 1e-4
    optimizer = optim.Adam(model.parameters(), lr=lr)
    labels = rng.permutation(y) if mistake == "shuffled labels" else y
    sample_count = 40 if mistake == "only 40 samples" else len(X)

    with explain.watch(model, optimizer, validation=(X_test, y_test)) as watch:
        for _ in range(400):
            batch_indices = rng.integers(sample_count, size=32)
            if mistake != "no zero_grad()":
                optimizer.zero_grad()
            outputs = model(X[batch_indices])
            if mistake == "softmax twice":
                outputs = outputs.softmax()  # cross_entropy expects logits, and applies softmax itself
            loss = nn.cross_entropy(outputs, labels[batch_indices])
            loss.backward()
            if mistake != "no step()":
                optimizer.step()
        if mistake != "no eval()":
            model.eval()
        accuracy = (model(X_test).data.argmax(axis=1) == y_test).mean()
    return watch, accuracy


runs = {mistake: train_model(mistake) for mistake in MISTAKES}
for mistake, (watch, accuracy) in runs.items():
    print(f"\n=== With {mistake}, the test accuracy is {accuracy:.1%} ===")
    print(watch.findings)

baseline_watch, _ = runs["no mistake"]
figure, subplots = plt.subplots(5, 2, figsize=(5.6, 8), sharex=True, sharey=True, layout="constrained")
for axes, (mistake, (watch, accuracy)) in zip(subplots.flat, runs.items(), strict=True):
    axes.plot(list(baseline_watch.losses), list(baseline_watch.losses.values()), color="0.75")
    axes.plot(list(watch.losses), list(watch.losses.values()))
    annotation = f"accuracy {accuracy:.0%}"
    if not watch.steps:
        annotation += ", no steps"
    axes.text(0.97, 0.82, annotation, ha="right", transform=axes.transAxes)
    axes.set(title=mistake, yscale="log", ylim=(2e-4, 300))
figure.supxlabel("step")
figure.supylabel("training loss")
figure.savefig("broken_loops.png")
