"""Solve u″ = −sin x with u(−π) = u(π) = 0, using a physics-informed neural network.

The loss uses only the equation and the boundary conditions, not the exact solution, sin x.
Raissi, Perdikaris and Karniadakis, "Physics-informed neural networks", 2019.
"""

import matplotlib.pyplot as plt
import numpy as np

import minigrad as mg
from minigrad import nn, optim

BATCH_SIZE = 64
STEP_COUNT = 10_000
BOUNDARY_POINTS = np.array([[-np.pi], [np.pi]])

mg.manual_seed(0)
model = nn.MLP([1, 32, 32, 1], "tanh")
optimizer = optim.Adam(model.parameters(), lr=optim.schedules.cosine(0.005, total_steps=STEP_COUNT))


@mg.compile
def train_step(points):
    """Update the model on one batch of collocation points, and return the loss."""
    x = mg.tensor(points, requires_grad=True)
    # u[i] depends only on x[i], so the gradient of the sum holds the derivative at every point.
    du_dx = mg.grad(model(x).sum(), x)
    d2u_dx2 = mg.grad(du_dx.sum(), x)
    residual_loss = ((d2u_dx2 + x.sin()) ** 2).mean()
    boundary_loss = (model(BOUNDARY_POINTS) ** 2).mean()
    loss = residual_loss + boundary_loss
    optimizer.zero_grad()
    loss.backward()  # a third-order derivative: u″ with respect to the weights
    optimizer.step()
    return loss


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    losses = []
    for _ in range(STEP_COUNT):
        points = rng.uniform(-np.pi, np.pi, (BATCH_SIZE, 1)).astype(np.float32)
        losses.append(train_step(points).item())

    x = np.linspace(-np.pi, np.pi, 500)
    u = model.predict(x[:, None])[:, 0]
    max_error = np.abs(u - np.sin(x)).max()
    print(f"maximum error {max_error:.1e}, in {u.dtype}")

    figure, (solution_axes, loss_axes) = plt.subplots(1, 2, figsize=(8.6, 3.4), layout="constrained")
    solution_axes.plot(x, np.sin(x), color="lightgray", linewidth=6, label="sin x")
    solution_axes.plot(x, u, label="model")
    solution_axes.set(xlabel="x", ylabel="u", title="Solution")
    solution_axes.legend()
    loss_axes.semilogy(losses, linewidth=0.5)
    loss_axes.set(xlabel="step", ylabel="loss", title="Residual and boundary loss")
    figure.savefig("physics_informed.png")
