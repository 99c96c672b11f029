"""Backpropagation is the chain rule, applied from the loss back to the weights. Compute it for one neuron."""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import explain

x = 1.5  # input
y = 1.0  # target
w = 0.4
b = -0.5

# Forward pass: store each intermediate value.
z = w * x + b
a = np.tanh(z)
loss = (a - y) ** 2

# Backward pass: each line multiplies the upstream gradient by the derivative of one op.
dloss_da = 2 * (a - y)
dloss_dz = dloss_da * (1 - a**2)
analytic_grad = dloss_dz * x

# Autograd records the ops, and performs the same backward pass.
weight = mg.tensor(w, requires_grad=True)
bias = mg.tensor(b, requires_grad=True)
loss_tensor = ((weight * x + bias).tanh() - y) ** 2
loss_tensor.backward()
autograd_grad = float(weight.grad)


def compute_loss(w):
    """Return the loss as a function of the weight, in NumPy."""
    return (np.tanh(w * x + b) - y) ** 2


# Finite differences need no derivative rules, but cost two forward passes per weight.
eps = 1e-6
numerical_grad = (compute_loss(w + eps) - compute_loss(w - eps)) / (2 * eps)

print(explain.draw_graph(loss_tensor, {"w": weight, "b": bias, "loss": loss_tensor}))
print(f"\ndloss/dw: analytic {analytic_grad:.6f}, autograd {autograd_grad:.6f}, numerical {numerical_grad:.6f}")

updated_w = w - 0.2 * autograd_grad
updated_loss = compute_loss(updated_w)

figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
w_values = np.linspace(-1.5, 2.5, 200)
tangent_offsets = np.array([-0.6, 0.35])
axes.plot(w_values, compute_loss(w_values), label="loss")
axes.plot(w + tangent_offsets, loss + autograd_grad * tangent_offsets, label=f"tangent, of slope {autograd_grad:.2f}")
axes.plot([w, updated_w], [loss, updated_loss], "ko")
axes.annotate("initial w", (w, loss), (8, 4), textcoords="offset points")
axes.annotate("after one step at lr = 0.2", (updated_w, updated_loss), (6, 8), textcoords="offset points")
axes.set(xlabel="w", ylabel="loss", title="The gradient is the slope of the tangent")
axes.legend()
figure.savefig("backpropagation.png")
