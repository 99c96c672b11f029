"""Shared setup for comparing a compiled function with its eager version."""

import numpy as np

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import assert_same_state, make_blobs, make_small_mlp

X, Y = make_blobs(16)
ONES = np.ones(3)


def keep_eager(function):
    """Return `function` unchanged. This is the eager counterpart of `mg.compile`."""
    return function


class Trainer:
    """A model, its optimizer and a standard training step."""

    def __init__(self, **model_options):
        self.model = make_small_mlp(**model_options)
        self.optimizer = optim.Adam(self.model.parameters(), lr=0.05)

    def compute_loss(self, x, y):
        return nn.cross_entropy(self.model(x), y)

    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = self.compute_loss(x, y)
        loss.backward()
        self.optimizer.step()
        return loss

    def get_state(self):
        grads = {name: parameter.grad for name, parameter in self.model.named_parameters()}
        flags = [parameter.requires_grad for parameter in self.model.parameters()]
        flags += [module.training for module in self.model.modules()]
        return {"model": self.model, "optimizer": self.optimizer, "grads": grads, "flags": flags}


def assert_compiled_matches_eager(run_scenario, **model_options):
    """Call `run_scenario(trainer, decorate)` compiled and eagerly, and compare the final states and the results."""
    final_states = []
    for decorate in (mg.compile, keep_eager):
        mg.manual_seed(0)
        trainer = Trainer(**model_options)
        results = [np.array(getattr(result, "data", result)) for result in run_scenario(trainer, decorate) or ()]
        final_states.append(trainer.get_state() | dict(enumerate(results)))
    assert_same_state(*final_states, atol=1e-12)


def get_cache_entries(compiled_function):
    """Return the cached recordings of `compiled_function`, most recently used first."""
    return compiled_function._recording_cache.entries
