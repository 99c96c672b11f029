"""After three calls, a compiled function skips the cache lookup. The fast path must detect every change too."""

import copy
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad import nn, optim
from tests.compiler.helpers import X, Y, get_cache_entries, keep_eager
from tests.helpers import assert_same_state, make_leaf, make_small_mlp


class ConfigurableTrainer:
    """A training step with each kind of argument and of captured state."""

    def __init__(self, decorate):
        self.model = make_small_mlp(dropout=0.2)
        self.optimizer = optim.Adam(self.model.parameters(), lr=0.05)
        self.config = {"scale": 1.0}
        self.offset = np.zeros(3)
        self.arguments = [X.copy(), Y.copy(), 0.5, 2]
        self.step = decorate(self.run_eager_step)

    def run_eager_step(self, x, y, weight, exponent):
        self.optimizer.zero_grad()
        loss = weight * nn.cross_entropy(self.model(x) * self.config["scale"] + self.offset, y) ** exponent
        loss.backward()
        self.optimizer.step()
        return loss

    def get_state(self):
        grads = [parameter.grad for parameter in self.model.parameters()]
        return {"model": self.model, "optimizer": self.optimizer, "grads": grads}


def make_argument_setter(index, value):
    return lambda trainer: trainer.arguments.__setitem__(index, value)


MUTATIONS = {
    "none": lambda trainer: None,
    "batch size": make_argument_setter(slice(2), [X[:5], Y[:5]]),
    "dtype": make_argument_setter(1, Y.astype(np.uint8)),
    "strides": make_argument_setter(0, np.asfortranarray(X)[::-1]),
    "array to tensor": make_argument_setter(0, mg.tensor(X)),
    "float value": make_argument_setter(2, 0.25),
    "float to integer": make_argument_setter(2, 3),
    "constant": make_argument_setter(3, 1),
    "captured dict": lambda trainer: trainer.config.update(scale=2.0),
    "captured array": lambda trainer: trainer.offset.__setitem__(0, 1),
    "lr": lambda trainer: setattr(trainer.optimizer, "lr", 0.2),
    "schedule": lambda trainer: setattr(trainer.optimizer, "lr", lambda t: 1 / t),
    "betas": lambda trainer: setattr(trainer.optimizer, "betas", (0.5, 0.9)),
    "optimizer state": lambda trainer: trainer.optimizer.state.clear(),
    "training mode": lambda trainer: trainer.model.eval(),
    "requires_grad": lambda trainer: setattr(trainer.model[0].weight, "requires_grad", False),
    "weights assigned": lambda trainer: setattr(trainer.model[0].weight, "data", 0.1),
    "layer replaced": lambda trainer: trainer.model.layers.__setitem__(1, nn.Sigmoid()),
    "eager step": lambda trainer: trainer.run_eager_step(*trainer.arguments),
}


@pytest.mark.parametrize("apply_mutation", MUTATIONS.values(), ids=list(MUTATIONS))
def test_fast_path_detects_mutation(apply_mutation):
    final_states = []
    for decorate in (mg.compile, keep_eager):
        trainer = ConfigurableTrainer(decorate)
        losses = []
        for call_index in range(11):
            if call_index == 5:
                assert decorate is keep_eager or get_cache_entries(trainer.step)[0].fast_path
                apply_mutation(trainer)
            losses.append(trainer.step(*trainer.arguments))
        final_states.append(trainer.get_state() | {"losses": np.array([loss.item() for loss in losses])})
    assert_same_state(*final_states, atol=1e-6)


def test_invalid_label_stops_fast_path_with_eager_state():
    final_states = []
    for decorate in (mg.compile, keep_eager):
        trainer = ConfigurableTrainer(decorate)
        for _ in range(5):
            trainer.step(*trainer.arguments)
        with pytest.raises(ValueError, match="got 7 in row 0"):
            trainer.step(X, Y * 0 + 7, 0.5, 2)
        final_states.append(trainer.get_state())
    assert_same_state(*final_states, atol=1e-6)


def test_fast_path_detects_aliased_arguments():
    w = mg.tensor(np.ones(3))

    @mg.compile
    def step(a, b):
        w.data += a
        return a * (2 if a is b else 1)

    for _ in range(5):
        step(np.ones(3), np.ones(3))
    array = np.ones(3)
    assert_array_equal(step(array, array).data, 2)
    with pytest.raises(mg.CompileError, match="shares memory"):
        step(w.data[::-1], array)


def test_reading_grad_copies_borrowed_gradient():
    w = make_leaf([1.0])

    @mg.compile
    def step(x):
        w.grad = None
        (w * x).sum().backward()

    grads = []
    for x in range(6):
        step(np.array([float(x)]))
        grads.append(w.grad)
    assert np.concatenate(grads).tolist() == list(range(6))
    assert type(w.grad) is np.ndarray
    assert w.grad is grads[-1]


def test_tensor_copy_keeps_gradient_after_next_call():
    w = make_leaf([1.0])
    step = mg.compile(lambda x: (w.zero_grad(), (w * x).sum().backward()))
    step(np.ones(1))
    w_copy = copy.copy(w)
    step(np.zeros(1))
    assert (w_copy.grad.tolist(), w.grad.tolist()) == ([1], [0])


def test_failed_step_preserves_gradient_not_yet_reassigned():
    w = make_leaf([1.0, 1.0])
    other = make_leaf([1.0, 1.0])

    @mg.compile
    def step(x, index):
        other.grad = None
        (other * x).sum().backward()
        selection = w[index]
        w.grad = other.grad
        return selection

    for _ in range(5):
        step(np.ones(2), np.array([0]))
    with pytest.raises(IndexError):
        step(np.full(2, 5.0), np.array([9]))
    assert (w.grad.tolist(), other.grad.tolist()) == ([1, 1], [5, 5])


def test_fast_path_keeps_no_reference_to_inputs():
    step = mg.compile(lambda a, b: a + b)
    x = np.ones(3)
    for _ in range(5):
        step(x, x)
        step(x, np.ones(3))
    x_ref = weakref.ref(x)
    del x
    gc.collect()
    assert x_ref() is None
