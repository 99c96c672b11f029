"""Train a neural network with NumPy alone: an autograd engine, an MLP, a loss and Adam. Results match minigrad's."""

from itertools import pairwise

import numpy as np


class Tensor:
    """An array that records its inputs, and a function from its own gradient to the gradients of those inputs."""

    def __init__(self, data, inputs=(), grad_fn=lambda grad: ()):
        self.data = np.asarray(data, float)
        self.grad = 0
        self.inputs = inputs
        self.grad_fn = grad_fn

    def __matmul__(self, other):
        return Tensor(self.data @ other.data, (self, other), lambda grad: (grad @ other.data.T, self.data.T @ grad))

    def __add__(self, bias):
        # The bias is broadcast over the rows, so its gradient is the sum over the rows.
        return Tensor(self.data + bias.data, (self, bias), lambda grad: (grad, grad.sum(axis=0)))

    def relu(self):
        """Return max(x, 0) elementwise. The derivative is 1 where x > 0, and 0 elsewhere."""
        return Tensor(np.maximum(self.data, 0), (self,), lambda grad: (grad * (self.data > 0),))

    def backward(self):
        """Apply the chain rule to compute `grad` for every tensor that this one depends on."""
        tape = []  # topological order: each tensor comes after its inputs

        def add_to_tape(tensor):
            if tensor not in tape:
                for input_tensor in tensor.inputs:
                    add_to_tape(input_tensor)
                tape.append(tensor)

        add_to_tape(self)
        self.grad = 1
        for tensor in reversed(tape):
            input_grads = tensor.grad_fn(tensor.grad)
            for input_tensor, input_grad in zip(tensor.inputs, input_grads, strict=True):
                input_tensor.grad = input_tensor.grad + input_grad  # accumulate: a tensor can be used more than once


def cross_entropy(logits, labels):
    """Return the mean of −log p, where p is the softmax probability of each row's label."""
    exponentials = np.exp(logits.data - logits.data.max(axis=1, keepdims=True))  # subtract the max to avoid overflow
    probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
    one_hot = np.eye(probabilities.shape[1], dtype=bool)[labels]
    loss = -np.log(probabilities[one_hot]).mean()
    return Tensor(loss, (logits,), lambda grad: (grad * (probabilities - one_hot) / len(labels),))


class MLP:
    """Linear layers with ReLU activations between them. Random initial weights break the symmetry between units."""

    def __init__(self, sizes, rng):
        self.weights = []
        self.biases = []
        for fan_in, fan_out in pairwise(sizes):
            self.weights.append(Tensor(rng.normal(0, np.sqrt(2 / fan_in), (fan_in, fan_out))))
            self.biases.append(Tensor(np.zeros(fan_out)))

    def __call__(self, x):
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            x = (x @ weight + bias).relu()
        return x @ self.weights[-1] + self.biases[-1]


class Adam:
    """The Adam optimizer (Kingma and Ba, 2015)."""

    def __init__(self, parameters, lr, beta1=0.9, beta2=0.999, eps=1e-8):
        self.parameters = parameters
        self.lr = lr
        self.beta1 = beta1
        self.beta2 = beta2
        self.eps = eps
        self.m = [0] * len(parameters)  # moving average of each gradient
        self.V = [0] * len(parameters)  # moving average of each squared gradient
        self.t = 0  # step count

    def zero_grad(self):
        """Reset the gradients, which `backward` accumulates."""
        for w in self.parameters:
            w.grad = 0

    def step(self):
        """Update each parameter from its gradient."""
        self.t += 1
        for i, w in enumerate(self.parameters):
            self.m[i] = self.beta1 * self.m[i] + (1 - self.beta1) * w.grad
            self.V[i] = self.beta2 * self.V[i] + (1 - self.beta2) * w.grad**2
            # Bias correction: m and V start at 0, so their early values are too small.
            m_hat = self.m[i] / (1 - self.beta1**self.t)
            V_hat = self.V[i] / (1 - self.beta2**self.t)
            w.data -= self.lr * m_hat / (np.sqrt(V_hat) + self.eps)


if __name__ == "__main__":
    # Three spirals, one per class. The first 600 points are the training set, and the last 300 the test set.
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=900)
    radius = rng.random(900)
    angle = 5 * radius + 2 * np.pi * labels / 3 + rng.normal(0, 0.2, 900)
    X = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])

    model = MLP([2, 32, 32, 3], rng)
    optimizer = Adam(model.weights + model.biases, lr=0.01)
    for step in range(1, 1001):
        batch_indices = rng.integers(600, size=32)
        optimizer.zero_grad()
        logits = model(Tensor(X[batch_indices]))
        loss = cross_entropy(logits, labels[batch_indices])
        loss.backward()
        optimizer.step()
        if step in (1, 10, 100, 1000):
            print(f"step {step:4}  loss {loss.data:.3f}")

    predictions = model(Tensor(X[600:])).data.argmax(axis=1)
    print(f"test accuracy {(predictions == labels[600:]).mean():.1%}")
