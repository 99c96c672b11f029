"""Each library's training loop, in its fastest known implementation.

A framework builds a model and returns two functions. `train(epochs)` shuffles, gathers each batch, steps, and
returns the last epoch's mean loss. `predict()` returns the class of each training row. Libraries are imported
only when used, so that one can be measured in isolation.
"""

import functools
import itertools
import os
from collections.abc import Callable

import numpy as np
from workloads import LR, Workload

TrainingLoop = tuple[Callable[[int], float], Callable[[], np.ndarray]]


def build_minigrad_loop(workload: Workload, X: np.ndarray, y: np.ndarray, compile: bool) -> TrainingLoop:
    """Build a loop that calls `fit`, so that the time includes its input validation and recording."""
    import minigrad as mg
    from minigrad import nn, optim

    model = nn.MLP(workload.sizes, workload.activation, norm=workload.norm, seed=0)
    optimizer = optim.Adam(model.parameters(), lr=LR)

    def train(epochs: int) -> float:
        options = {"epochs": epochs, "batch_size": workload.batch_size, "compile": compile, "progress": False}
        return mg.fit(model, X, y, loss=nn.cross_entropy, optimizer=optimizer, **options).loss[-1]

    return train, lambda: model.predict(X).argmax(axis=1)


def build_jax_loop(workload: Workload, X: np.ndarray, y: np.ndarray, flatten: bool) -> TrainingLoop:
    """Build a loop that runs each epoch as one jitted scan. NumPy shuffles, because it is faster at that than JAX."""
    import jax
    import jax.numpy as jnp
    import optax

    rng = np.random.default_rng(0)
    inputs = jnp.asarray(X)
    labels = jnp.asarray(y)
    params = []
    for fan_in, fan_out in itertools.pairwise(workload.sizes):
        weight = rng.normal(size=(fan_in, fan_out)) * np.sqrt(2 / fan_in)
        params.append((jnp.asarray(weight, jnp.float32), jnp.zeros(fan_out, jnp.float32)))
    optimizer = optax.flatten(optax.adam(LR)) if flatten else optax.adam(LR)
    carry = (params, optimizer.init(params))

    def forward(params, x):
        for weight, bias in params[:-1]:
            x = jax.nn.relu(x @ weight + bias)
        return x @ params[-1][0] + params[-1][1]

    def compute_loss(params, x, target):
        return optax.softmax_cross_entropy_with_integer_labels(forward(params, x), target).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def train_epoch(carry, inputs, labels, batches):
        def train_step(carry, indices):
            params, state = carry
            loss, grads = jax.value_and_grad(compute_loss)(params, inputs[indices], labels[indices])
            updates, state = optimizer.update(grads, state)
            return (optax.apply_updates(params, updates), state), loss

        carry, losses = jax.lax.scan(train_step, carry, batches)
        return carry, losses.mean()

    def train(epochs: int) -> float:
        nonlocal carry
        for _ in range(epochs):
            batches = rng.permutation(len(X)).astype(np.int32).reshape(-1, workload.batch_size)
            carry, loss = train_epoch(carry, inputs, labels, batches)
        return float(loss)

    return train, lambda: np.asarray(forward(carry[0], inputs)).argmax(axis=1)


def build_pytorch_loop(workload: Workload, X: np.ndarray, y: np.ndarray, thread_count: int) -> TrainingLoop:
    """Build an eager PyTorch loop with fused Adam."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = []
    for fan_in, fan_out in itertools.pairwise(workload.sizes):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    model = nn.Sequential(*layers[:-1])
    inputs = torch.from_numpy(X)
    labels = torch.from_numpy(y)
    optimizer = torch.optim.Adam(model.parameters(), lr=LR, fused=True)

    def train(epochs: int) -> float:
        torch.set_num_threads(thread_count)
        for _ in range(epochs):
            loss_sum = 0.0
            for indices in torch.randperm(len(X)).split(workload.batch_size):
                optimizer.zero_grad()
                logits = model(inputs.index_select(0, indices))
                loss = nn.functional.cross_entropy(logits, labels.index_select(0, indices))
                loss.backward()
                optimizer.step()
                loss_sum += loss.item()
        return loss_sum / workload.steps_per_epoch

    return train, torch.no_grad()(lambda: model(inputs).argmax(dim=1).numpy())


def build_sklearn_loop(workload: Workload, X: np.ndarray, y: np.ndarray) -> TrainingLoop:
    """Build a loop that calls `MLPClassifier.partial_fit` once per epoch."""
    from sklearn.neural_network import MLPClassifier

    options = {"alpha": 0, "batch_size": workload.batch_size, "learning_rate_init": LR, "random_state": 0}
    model = MLPClassifier(workload.sizes[1:-1], **options)
    classes = np.unique(y)

    def train(epochs: int) -> float:
        for _ in range(epochs):
            model.partial_fit(X, y, classes=classes)
        return model.loss_

    return train, lambda: model.predict(X)


# A library with several variants reports the fastest one for each workload.
FRAMEWORKS: dict[str, list[Callable[[Workload, np.ndarray, np.ndarray], TrainingLoop]]] = {
    "compiled": [functools.partial(build_minigrad_loop, compile=True)],
    "eager": [functools.partial(build_minigrad_loop, compile=False)],
    "JAX": [functools.partial(build_jax_loop, flatten=flatten) for flatten in (False, True)],
    "PyTorch": [
        functools.partial(build_pytorch_loop, thread_count=thread_count)
        for thread_count in sorted({1, os.cpu_count() or 1})
    ],
    "scikit-learn": [build_sklearn_loop],
}
