"""Train one model on several MPI processes with synchronous data parallelism.

Install the `mpi` extra, then run: mpiexec -n 3 python examples/sync_replicas.py
"""

import time

import numpy as np

import minigrad as mg
from minigrad import nn, optim

(X, y), (X_test, y_test) = mg.datasets.split_digits()


def print_result(label, model, optimizer):
    """Print the test accuracy and the number of dropped gradients, on rank 0 only."""
    if optimizer.rank == 0:
        accuracy = (model.predict(X_test).argmax(axis=1) == y_test).mean()
        print(f"{label}: test accuracy {accuracy:.1%}, {optimizer.dropped} gradients dropped")


# With `fit`, every rank passes the same data and processes one shard of each batch.
model = nn.MLP([64, 64, 10], seed=0)
optimizer = optim.SyncReplicas(optim.Adam(model.parameters(), lr=0.01))
world_size = optimizer.size
mg.fit(model, X, y, loss=nn.cross_entropy, optimizer=optimizer, epochs=10, batch_size=96)
print_result(f"fit on {world_size} ranks", model, optimizer)

# In a custom loop, each rank samples its own batches, and a step does not wait for the slowest rank.
model = nn.MLP([64, 64, 10], seed=0)
optimizer = optim.SyncReplicas(optim.Adam(model.parameters(), lr=0.01), replicas_to_aggregate=max(1, world_size - 1))
rng = np.random.default_rng(optimizer.rank)
is_straggler = world_size > 1 and optimizer.rank == world_size - 1
while optimizer.steps < 200:
    batch_indices = rng.integers(len(X), size=48)
    optimizer.zero_grad()
    loss = nn.cross_entropy(model(X[batch_indices]), y[batch_indices])
    loss.backward()
    if is_straggler:
        time.sleep(0.03)  # simulate a slow machine
    optimizer.step()
print_result("custom loop, with a slow rank", model, optimizer)
