"""Train an MLP on the handwritten digits with an explicit training loop. `mg.fit` runs the same steps, compiled."""

import numpy as np

import minigrad as mg
from minigrad import nn, optim

EPOCH_COUNT = 20
BATCH_SIZE = 32

(X, y), (X_test, y_test) = mg.datasets.split_digits()
model = nn.MLP([64, 64, 10], seed=0)
optimizer = optim.Adam(model.parameters(), lr=5e-3)
rng = np.random.default_rng(0)

for epoch in range(1, EPOCH_COUNT + 1):
    permutation = rng.permutation(len(X))
    loss_sum = 0.0
    for start in range(0, len(X), BATCH_SIZE):
        batch_indices = permutation[start : start + BATCH_SIZE]

        optimizer.zero_grad()  # gradients accumulate, so reset those of the previous step
        logits = model(X[batch_indices])  # forward pass: each op is recorded on the tape
        loss = nn.cross_entropy(logits, y[batch_indices])
        loss.backward()  # backward pass: traverse the tape in reverse, and set each parameter's .grad
        optimizer.step()  # the Adam kernel updates each parameter from its gradient

        loss_sum += loss.item() * len(batch_indices)
    print(f"epoch {epoch:2}  loss {loss_sum / len(X):.4f}")

accuracy = (model.predict(X_test).argmax(axis=1) == y_test).mean()
print(f"test accuracy {accuracy:.1%}")
