"""Define a custom optimizer from a numba kernel.

The update rule is Lion: Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.
Run this file to train with it. `minigrad kernels custom_optimizer.py` tests and benchmarks the kernel.
"""

import numpy as np
from numba import njit

import minigrad as mg
from minigrad import nn, optim


@njit
def lion(w, g, m, lr, beta1, beta2, weight_decay, t):
    """Update `w` in place by `lr` times the sign of an interpolation between the momentum `m` and the gradient `g`."""
    # Cast the scalars to the dtype of w: a Python float would promote float32 arithmetic to float64.
    cast = w.dtype.type
    step_size = cast(lr)
    decay = cast(weight_decay)
    b1 = cast(beta1)
    b2 = cast(beta2)
    one_minus_b1 = cast(1 - beta1)
    one_minus_b2 = cast(1 - beta2)
    for i in range(w.size):
        direction = np.sign(b1 * m[i] + one_minus_b1 * g[i])
        update = step_size * (direction + decay * w[i])
        # Where g stays 0, m decays to subnormal values, which are slow. `flush` rounds them to 0.
        m[i] = optim.flush(b2 * m[i] + one_minus_b2 * g[i])
        w[i] -= update


Lion = optim.from_kernel(lion, state=("m",), lr=1e-3, beta1=0.9, beta2=0.99, weight_decay=0.0)


def lion_reference(w, g, m, lr, beta1, beta2, weight_decay, t):
    """Apply the paper's equations in NumPy. `minigrad kernels` compares the kernel with this function."""
    w -= lr * (np.sign(beta1 * m + (1 - beta1) * g) + weight_decay * w)
    m[:] = beta2 * m + (1 - beta2) * g


if __name__ == "__main__":
    (X, y), (X_test, y_test) = mg.datasets.split_digits()
    model = nn.MLP([64, 64, 10], seed=0)
    optimizer = Lion(model.parameters())
    history = mg.fit(model, X, y, loss=nn.cross_entropy, optimizer=optimizer, epochs=20)
    accuracy = (model.predict(X_test).argmax(axis=1) == y_test).mean()
    mode = "compiled" if history.compiled else "eager"
    print(f"test accuracy {accuracy:.1%}, {mode}")
