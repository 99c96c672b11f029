"""The five examples' training steps in JAX and optax.

Each loss function takes the weights under minigrad's parameter names, an auxiliary input, and the batch.
"""

import functools

import jax
import jax.numpy as jnp
import optax

from minigrad import nn


def apply_linear(weights, name, x):
    """Apply the linear layer `name` to `x`."""
    return x @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def apply_mlp(weights, prefix, x, activation, layer_count):
    """Apply the MLP whose parameter names start with `prefix`. Its linear layers have the even indices."""
    last_index = 2 * layer_count - 2
    for index in range(0, last_index, 2):
        x = activation(apply_linear(weights, f"{prefix}{index}", x))
    return apply_linear(weights, f"{prefix}{last_index}", x)


def compute_character_model_loss(weights, _, contexts, targets):
    """Return the loss of examples/character_model.py."""
    embeddings = weights["0.weight"][contexts].reshape(len(contexts), -1)
    logits = apply_mlp(weights, "2.", embeddings, jnp.tanh, 2)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def compute_autoencoder_loss(weights, key, pixels):
    """Return the loss of examples/autoencoder.py."""
    mean, log_variance = jnp.split(apply_mlp(weights, "encoder.", pixels, jax.nn.relu, 2), 2, axis=1)
    latent = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
    logits = apply_mlp(weights, "decoder.", latent, jax.nn.relu, 2)
    reconstruction_loss = optax.sigmoid_binary_cross_entropy(logits, pixels).sum()
    kl_divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum() / 2
    return (reconstruction_loss + kl_divergence) / len(pixels)


def compute_q_learning_loss(weights, target_weights, states, actions, next_states, is_terminal):
    """Return the loss of examples/q_learning.py."""
    next_actions = apply_mlp(weights, "", next_states, jax.nn.relu, 3).argmax(axis=1, keepdims=True)
    target_outputs = apply_mlp(target_weights, "", next_states, jax.nn.relu, 3)
    next_q_values = jnp.take_along_axis(target_outputs, next_actions, axis=1)[:, 0]
    q_values = jnp.take_along_axis(apply_mlp(weights, "", states, jax.nn.relu, 3), actions[:, None], axis=1)[:, 0]
    return optax.huber_loss(q_values, jnp.where(is_terminal, -1, 0.98 * next_q_values)).mean()


def compute_physics_informed_loss(weights, _, points):
    """Return the loss of examples/physics_informed.py."""

    def u(x):
        return apply_mlp(weights, "", x, jnp.tanh, 3)

    du_dx = jax.grad(lambda x: u(x).sum())
    d2u_dx2 = jax.grad(lambda x: du_dx(x).sum())
    residual_loss = ((d2u_dx2(points) + jnp.sin(points)) ** 2).mean()
    boundary_loss = (u(jnp.array([[-jnp.pi], [jnp.pi]])) ** 2).mean()
    return residual_loss + boundary_loss


def compute_attention_loss(weights, _, tokens):
    """Return the loss of examples/attention.py."""
    x = weights["token.weight"][tokens[:, :-1]] + weights["position.weight"]
    scores = apply_linear(weights, "query", x) @ apply_linear(weights, "key", x).mT / 32**0.5
    attention = jax.nn.softmax(jnp.where(jnp.tri(15, dtype=bool), scores, -jnp.inf))
    logits = apply_linear(weights, "out", attention @ apply_linear(weights, "value", x))
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, -8:], tokens[:, -8:]).mean()


LOSS_FUNCTIONS = {
    "character_model": compute_character_model_loss,
    "autoencoder": compute_autoencoder_loss,
    "q_learning": compute_q_learning_loss,
    "physics_informed": compute_physics_informed_loss,
    "attention": compute_attention_loss,
}


def convert_weights(model):
    """Return copies of a minigrad model's parameters, with `Linear` weights transposed to JAX's (in, out) layout."""
    linear_weights = {layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)}
    weights = {}
    for name, parameter in model.named_parameters():
        array = parameter.data.T if parameter in linear_weights else parameter.data
        weights[name] = array.copy()
    return weights


def build_train_step(example, weights, lr, flatten):
    """Return the initial carry, a jitted step, and a jitted scan over steps. Both functions donate the carry."""
    compute_loss = LOSS_FUNCTIONS[example]
    optimizer = optax.flatten(optax.adam(lr)) if flatten else optax.adam(lr)
    weights = {name: jnp.array(array) for name, array in weights.items()}
    auxiliary_state = None
    if example == "autoencoder":
        auxiliary_state = jax.random.key(0)
    elif example == "q_learning":
        auxiliary_state = jax.tree.map(jnp.copy, weights)  # the target network

    def train_step(carry, batch):
        weights, optimizer_state, auxiliary_state = carry
        auxiliary_input = auxiliary_state
        if example == "autoencoder":
            auxiliary_state, auxiliary_input = jax.random.split(auxiliary_state)
        loss, grads = jax.value_and_grad(compute_loss)(weights, auxiliary_input, *batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        weights = optax.apply_updates(weights, updates)
        if example == "q_learning":
            auxiliary_state = optax.incremental_update(weights, auxiliary_state, 0.02)
        return (weights, optimizer_state, auxiliary_state), loss

    jitted_step = jax.jit(train_step, donate_argnums=0)
    jitted_scan = jax.jit(functools.partial(jax.lax.scan, train_step), donate_argnums=0)
    return (weights, optimizer.init(weights), auxiliary_state), jitted_step, jitted_scan
