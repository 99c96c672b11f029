"""Write pytorch_steps.json: PyTorch's float64 runs of the five examples' steps, and its second derivatives.

Run `python tests/data/record_pytorch_steps.py` with the `bench` extra installed. It does not import minigrad.
"""

import itertools
import json
import math
from pathlib import Path

import example_inputs
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

STEP_COUNT = 12


def build_mlp(sizes, activation):
    """Return linear layers of the given `sizes`, with `activation` between them."""
    layers = []
    for fan_in, fan_out in itertools.pairwise(sizes):
        layers += [nn.Linear(fan_in, fan_out), activation()]
    return nn.Sequential(*layers[:-1])


def build_character_model():
    """Return the model and the loss function of examples/character_model.py."""
    model = nn.Sequential(nn.Embedding(28, 10), nn.Flatten(), build_mlp([30, 200, 28], nn.Tanh))
    return model, lambda contexts, targets: F.cross_entropy(model(contexts), targets)


def build_autoencoder():
    """Return the model and the loss function of examples/autoencoder.py."""
    model = nn.ModuleDict({"encoder": build_mlp([64, 64, 4], nn.ReLU), "decoder": build_mlp([2, 64, 64], nn.ReLU)})
    noise = iter(torch.tensor(example_inputs.make_noise(STEP_COUNT)))

    def compute_loss(pixels):
        mean, log_variance = model.encoder(pixels).chunk(2, dim=1)
        posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
        logits = model.decoder(posterior.mean + posterior.stddev * next(noise))
        kl_divergence = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum()
        return (F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") + kl_divergence) / len(pixels)

    return model, compute_loss


def build_q_learning():
    """Return the model and the loss function of examples/q_learning.py."""
    model = build_mlp([4, 64, 64, 2], nn.ReLU)
    target_weights = {}

    def compute_loss(states, actions, next_states, is_terminal):
        with torch.no_grad():
            # Updating the target network before each loss is equivalent to updating it after each step.
            for name, parameter in model.named_parameters():
                if name in target_weights:
                    target_weights[name] = target_weights[name].lerp(parameter, 0.02)
                else:
                    target_weights[name] = parameter.clone()
            values = torch.func.functional_call(model, target_weights, next_states)
            next_q_values = values.gather(1, model(next_states).argmax(dim=1, keepdim=True)).squeeze(1)
        q_values = model(states).gather(1, actions.unsqueeze(1)).squeeze(1)
        return F.huber_loss(q_values, (0.98 * next_q_values).masked_fill(is_terminal, -1))

    return model, compute_loss


def build_physics_informed():
    """Return the model and the loss function of examples/physics_informed.py."""
    model = build_mlp([1, 32, 32, 1], nn.Tanh)

    def compute_loss(x):
        (du_dx,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        (d2u_dx2,) = torch.autograd.grad(du_dx.sum(), x, create_graph=True)
        return (d2u_dx2 + x.sin()).square().mean() + model(torch.tensor([[-math.pi], [math.pi]])).square().mean()

    return model, compute_loss


def build_attention():
    """Return the model and the loss function of examples/attention.py."""
    projections = {name: nn.Linear(32, 32, bias=False) for name in ("query", "key", "value")}
    model = nn.ModuleDict(
        {"token": nn.Embedding(10, 32), "position": nn.Embedding(15, 32), "out": nn.Linear(32, 10), **projections}
    )

    def compute_loss(tokens):
        x = model.token(tokens[:, :-1]) + model.position.weight
        attention_output = F.scaled_dot_product_attention(model.query(x), model.key(x), model.value(x), is_causal=True)
        return F.cross_entropy(model.out(attention_output)[:, -8:].flatten(0, 1), tokens[:, -8:].flatten())

    return model, compute_loss


MODEL_BUILDERS = {
    "character_model": build_character_model,
    "autoencoder": build_autoencoder,
    "q_learning": build_q_learning,
    "physics_informed": build_physics_informed,
    "attention": build_attention,
}


def record_steps(example):
    """Train `example` for `STEP_COUNT` steps, and return the losses and a summary of the final weights."""
    model, compute_loss = MODEL_BUILDERS[example]()
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    initial_weights = example_inputs.make_initial_weights(shapes)
    model.load_state_dict({name: torch.tensor(array) for name, array in initial_weights.items()})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for batch in zip(*example_inputs.make_batches(example, STEP_COUNT), strict=True):
        optimizer.zero_grad()
        loss = compute_loss(*map(torch.tensor, batch))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    summaries = {name: example_inputs.summarize_array(value.numpy()) for name, value in model.state_dict().items()}
    return {"losses": losses, "end": summaries}


X = np.random.RandomState(3).normal(size=(3, 4))
TARGET = torch.tensor(np.random.RandomState(4).uniform(size=(3, 4)))
LABELS = torch.tensor([2, 0, 3])
FUNCTIONS = {
    **{name: getattr(F, name) for name in ("tanh", "sigmoid", "silu", "gelu", "softplus", "leaky_relu")},
    "tanh_gelu": lambda x: F.gelu(x, approximate="tanh"),
    "layer_norm": lambda x: F.layer_norm(x, [4]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "softmax": lambda x: x.softmax(0),
    "log_softmax": lambda x: x.log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "std": lambda x: x.std(1, correction=1),
    "norm": lambda x: x.norm(dim=0),
    "products": lambda x: (x @ x.T).cumsum(1)[[0, 0, 2]],
    "power": lambda x: (1 + x * x) ** x,
    "cross_entropy": lambda x: F.cross_entropy(x, LABELS, label_smoothing=0.1),
    **{
        name: lambda x, name=name: getattr(F, name)(x, TARGET, reduction="none")
        for name in ("mse_loss", "huber_loss", "binary_cross_entropy_with_logits")
    },
}


def record_hessian(f):
    """Return the flattened Hessian of Σ sin f(x). The sine keeps the second derivatives from vanishing."""
    return torch.autograd.functional.hessian(lambda x: f(x).sin().sum(), torch.tensor(X)).flatten().tolist()


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    recording = {
        "source": f"PyTorch {torch.__version__}",
        "steps": {example: record_steps(example) for example in example_inputs.EXAMPLES},
        "x": X.tolist(),
        "target": TARGET.tolist(),
        "labels": LABELS.tolist(),
        "hessians": {name: record_hessian(f) for name, f in FUNCTIONS.items()},
    }
    Path(__file__).with_name("pytorch_steps.json").write_text(json.dumps(recording) + "\n")
