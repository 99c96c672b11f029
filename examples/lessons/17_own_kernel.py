"""Write an optimizer as a numba kernel, check it against a NumPy reference, and train a model with it."""

import matplotlib.pyplot as plt
import numpy as np
from numba import njit

import minigrad as mg
from minigrad import nn, optim
from minigrad.testing import check_kernel


def corrected_rmsprop_reference(w, g, V, lr, rho, t):
    """Apply RMSprop with Adam's bias correction, in NumPy. A reference favors readability over speed."""
    V[:] = rho * V + (1 - rho) * g**2
    w -= lr * g / (np.sqrt(V / (1 - rho**t)) + 1e-8)


@njit
def corrected_rmsprop(w, g, V, lr, rho, t):
    """Apply the same update in one pass over the arrays, without allocating temporaries."""
    # Cast the scalars to the dtype of w: a Python float would promote float32 arithmetic to float64.
    cast = w.dtype.type
    step_size = cast(lr)
    decay = cast(rho)
    one_minus_decay = cast(1 - rho)
    eps = cast(1e-8)
    bias_correction = cast(1 / (1 - rho**t))
    for i in range(w.size):
        # Where g stays 0, V decays to subnormal values, which are slow. `flush` rounds them to 0.
        V[i] = optim.flush(decay * V[i] + one_minus_decay * g[i] * g[i])
        w[i] -= step_size * g[i] / (np.sqrt(V[i] * bias_correction) + eps)


CorrectedRMSprop = optim.from_kernel(corrected_rmsprop, state=("V",), lr=0.003, rho=0.999)
report = check_kernel(CorrectedRMSprop, corrected_rmsprop_reference)
print(report)

(X, y), _ = mg.datasets.split_digits()


def train_model(optimizer_class, **hyperparameters):
    """Train an MLP on the digits, and return a history that includes per-layer statistics."""
    model = nn.MLP([64, 32, 10], seed=0)
    optimizer = optimizer_class(model.parameters(), lr=0.003, **hyperparameters)
    return mg.fit(model, X, y, loss=nn.cross_entropy, optimizer=optimizer, epochs=10, monitor=True)


histories = {"RMSprop": train_model(optim.RMSprop, alpha=0.999), "custom kernel": train_model(CorrectedRMSprop)}
for name, history in histories.items():
    first_update_norm = history.layers["2"].update_norm[0]
    print(f"{name}: first update norm of the output layer {first_update_norm:.3f}, final loss {history.loss[-1]:.2f}")

figure, axes = plt.subplots(figsize=(5, 3.4), layout="constrained")
for name, history in histories.items():
    output_layer = history.layers["2"]
    axes.loglog(output_layer.step, output_layer.update_norm, label=name)
axes.set(xlabel="step", ylabel="update norm of the output layer", title="With and without bias correction")
axes.legend()
figure.savefig("own_kernel.png")
