"""Escape a saddle point. The loss (x² − y²)/2 decreases along y, but at y = 0.000001 that gradient is nearly 0."""

import matplotlib.pyplot as plt

import minigrad as mg
from minigrad import optim


def escape_saddle(optimizer_class):
    """Run the optimizer until y exceeds 1, and return y at each step."""
    point = mg.tensor([1, 1e-6], requires_grad=True)
    optimizer = optimizer_class([point], lr=0.01)
    y_values = [point.data[1]]
    while y_values[-1] <= 1:
        optimizer.zero_grad()
        loss = (point[0] ** 2 - point[1] ** 2) / 2
        loss.backward()
        optimizer.step()
        y_values.append(point.data[1])
    return y_values


# SGD's step is proportional to the gradient. Adam and RMSprop divide by √V, which cancels the gradient's magnitude.
paths = {
    "SGD": escape_saddle(optim.SGD),
    "Momentum": escape_saddle(optim.Momentum),
    "Adam": escape_saddle(optim.Adam),
    "RMSprop": escape_saddle(optim.RMSprop),
}
step_counts = {name: len(y_values) - 1 for name, y_values in paths.items()}
for name, step_count in step_counts.items():
    print(f"{name:8} exceeds y = 1 after {step_count:4} steps")

figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
for name, y_values in paths.items():
    axes.semilogy(y_values, label=f"{name}, {step_counts[name]} steps")
axes.set(xlabel="step", ylabel="y", title="Escaping a saddle point at lr = 0.01")
axes.legend()
figure.savefig("saddle.png")
