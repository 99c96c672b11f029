"""The five examples' training steps in PyTorch, with fused kernels and minigrad's parameter names."""

import copy
import itertools
import math

import torch
from torch import nn
from torch.nn import functional as F


def build_mlp(sizes, activation):
    """Return linear layers of the given `sizes`, with `activation` between them."""
    layers = []
    for fan_in, fan_out in itertools.pairwise(sizes):
        layers += [nn.Linear(fan_in, fan_out), activation()]
    return nn.Sequential(*layers[:-1])


def build_character_model(initial_weights):
    """Return the model and the loss function of examples/character_model.py."""
    model = load_weights(
        nn.Sequential(nn.Embedding(28, 10), nn.Flatten(), build_mlp([30, 200, 28], nn.Tanh)), initial_weights
    )
    return model, lambda contexts, targets: F.cross_entropy(model(contexts), targets)


def build_autoencoder(initial_weights):
    """Return the model and the loss function of examples/autoencoder.py."""
    encoder = build_mlp([64, 64, 4], nn.ReLU)
    decoder = build_mlp([2, 64, 64], nn.ReLU)

    def compute_loss(pixels):
        mean, log_variance = encoder(pixels).chunk(2, dim=1)
        logits = decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        kl_divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        return (F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") + kl_divergence) / len(pixels)

    return load_weights(nn.ModuleDict({"encoder": encoder, "decoder": decoder}), initial_weights), compute_loss


def build_q_learning(initial_weights):
    """Return the model and the loss function of examples/q_learning.py."""
    model = load_weights(build_mlp([4, 64, 64, 2], nn.ReLU), initial_weights)
    target_model = copy.deepcopy(model)
    target_parameters = list(target_model.parameters())
    parameters = list(model.parameters())

    def compute_loss(states, actions, next_states, is_terminal):
        with torch.no_grad():
            # Updating the target network before each loss is equivalent to updating it after each step.
            torch._foreach_lerp_(target_parameters, parameters, 0.02)
            next_q_values = target_model(next_states).gather(1, model(next_states).argmax(dim=1, keepdim=True))[:, 0]
            targets = torch.where(is_terminal, -1, 0.98 * next_q_values)
        return F.huber_loss(model(states).gather(1, actions[:, None])[:, 0], targets)

    return model, compute_loss


def build_physics_informed(initial_weights):
    """Return the model and the loss function of examples/physics_informed.py."""
    model = load_weights(build_mlp([1, 32, 32, 1], nn.Tanh), initial_weights)
    boundary_points = torch.tensor([[-math.pi], [math.pi]])

    def compute_loss(points):
        x = points.detach().requires_grad_()
        (du_dx,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (d2u_dx2,) = torch.autograd.grad(du_dx.sum(), x, create_graph=True)
        return ((d2u_dx2 + x.sin()) ** 2).mean() + (model(boundary_points) ** 2).mean()

    return model, compute_loss


def build_attention(initial_weights):
    """Return the model and the loss function of examples/attention.py."""
    token = nn.Embedding(10, 32)
    position = nn.Embedding(15, 32)
    out = nn.Linear(32, 10)
    query, key, value = (nn.Linear(32, 32, bias=False) for _ in range(3))

    def compute_loss(tokens):
        x = token(tokens[:, :-1]) + position.weight
        attention_output = F.scaled_dot_product_attention(query(x), key(x), value(x), is_causal=True)
        return F.cross_entropy(out(attention_output)[:, -8:].flatten(0, 1), tokens[:, -8:].flatten())

    layers = {"token": token, "position": position, "out": out, "query": query, "key": key, "value": value}
    return load_weights(nn.ModuleDict(layers), initial_weights), compute_loss


def load_weights(model, initial_weights):
    """Load the NumPy arrays of `initial_weights` into `model`, and return `model`."""
    model.load_state_dict({name: torch.tensor(array) for name, array in initial_weights.items()})
    return model


MODEL_BUILDERS = {
    "character_model": build_character_model,
    "autoencoder": build_autoencoder,
    "q_learning": build_q_learning,
    "physics_informed": build_physics_informed,
    "attention": build_attention,
}


def build_train_step(example, initial_weights, lr):
    """Return a function that runs one training step of `example` and returns the loss."""
    model, compute_loss = MODEL_BUILDERS[example](initial_weights)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr, fused=True)

    def train_step(*batch):
        optimizer.zero_grad()
        loss = compute_loss(*batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return train_step
