"""A replay has the side effects of the eager function, including when a step raises or a scan is interrupted."""

import signal

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.compiler.helpers import ONES, Trainer, X, Y, assert_compiled_matches_eager, get_cache_entries
from tests.helpers import assert_same_state, make_blobs, make_small_mlp


def accumulate_gradients(trainer, x, y):
    trainer.compute_loss(x, y).backward()


def update_weights_in_place(trainer, x, y):
    trainer.compute_loss(x, y).backward()
    for parameter in trainer.model.parameters():
        parameter.data -= 0.1 * parameter.grad
        parameter.grad *= 0.5


def assign_weights(trainer, x, y):
    parameters = trainer.model.parameters()
    for parameter, grad in zip(parameters, mg.grad(trainer.compute_loss(x, y), parameters), strict=True):
        parameter.data = parameter.data - 0.1 * grad.detach()


def perturb_and_restore_weights(trainer, x, y):
    saved_arrays = [parameter.data for parameter in trainer.model.parameters()]
    for parameter in trainer.model.parameters():
        parameter.data = 1.1 * parameter.data
    trainer.optimizer.zero_grad()
    trainer.compute_loss(x, y).backward()
    for parameter, saved_array in zip(trainer.model.parameters(), saved_arrays, strict=True):
        parameter.data = saved_array
    trainer.optimizer.step()


def run_backward_after_update(trainer, x, y):
    earlier_loss = (trainer.model(x) ** 2).mean()
    transposed_weight = trainer.model[0].weight.T
    trainer.step(x, y)
    earlier_loss.backward()
    trainer.optimizer.step()
    return transposed_weight


def clip_noisy_gradients(trainer, x, y):
    trainer.optimizer.zero_grad()
    trainer.compute_loss(x + mg.randn(x.shape) * mg.rand(), (y + mg.randint(0, 3, y.shape)) % 3).backward()
    norm = optim.clip_grad_norm(trainer.model.parameters(), 0.1)
    trainer.optimizer.step()
    return mg.tensor(norm)


def switch_modes(trainer, x, y):
    trainer.model.train()
    trainer.model[0].weight.requires_grad = False
    trainer.step(x, y)
    trainer.model[0].weight.requires_grad = True
    return trainer.model.eval()(x)


def update_local_accumulator(trainer, x, y):
    accumulator = mg.zeros(3)
    with mg.no_grad():
        accumulator += trainer.model(x).mean(axis=0)
        trainer.model[4].bias -= accumulator
    return accumulator


def train_on_predictions(trainer, x, y):
    return trainer.step(x, trainer.model.predict(x).argmax(axis=1))


def decay_lr(trainer, x, y):
    trainer.step(x, y)
    trainer.optimizer.lr *= 0.5


def swap_gradients(trainer, x, y):
    layer = trainer.model[1]
    trainer.compute_loss(x, y).backward()
    layer.weight.grad, layer.bias.grad = layer.bias.grad, layer.weight.grad


STEP_FUNCTIONS = [
    Trainer.step,
    accumulate_gradients,
    update_weights_in_place,
    assign_weights,
    perturb_and_restore_weights,
    run_backward_after_update,
    train_on_predictions,
    clip_noisy_gradients,
    switch_modes,
    update_local_accumulator,
    decay_lr,
    swap_gradients,
]


@pytest.mark.parametrize("use_scan", [False, True], ids=["calls", "scan"])
@pytest.mark.parametrize("function", STEP_FUNCTIONS)
def test_replay_effects_match_eager(function, use_scan):
    def run_scenario(trainer, decorate):
        if function is not decay_lr:
            trainer.optimizer.lr = lambda t: 0.1 / t
        step = decorate(function)
        batches = (X.reshape(4, 4, 4), Y.reshape(4, 4))
        if use_scan and decorate is mg.compile:
            stacked_results = step.scan(trainer, *batches)
            results = [] if stacked_results is None else list(stacked_results.detach())
        else:
            # Two epochs, so that the later calls take the fast path.
            epoch_count = 1 if use_scan else 2
            results = [step(trainer, *batch) for batch in list(zip(*batches, strict=True)) * epoch_count]
            results = [result for result in results if result is not None]
        return [*results, trainer.step(X, Y), mg.rand(2)]

    assert_compiled_matches_eager(run_scenario, dropout=0.2, norm="batch")


@pytest.mark.slow
def test_periodic_verification_accepts_deterministic_steps():
    def run_scenario(trainer, decorate):
        steps = [decorate(function) for function in STEP_FUNCTIONS if function is not decay_lr]
        trainer.optimizer.lr = 0.001
        for step in steps * 3:
            if decorate is mg.compile:
                for entry in get_cache_entries(step):
                    entry.next_verification_call = 0
            step(trainer, X, Y)

    assert_compiled_matches_eager(run_scenario, dropout=0.2, norm="batch")


def test_nested_compiled_function_with_two_optimizers_matches_eager():
    def run_scenario(trainer, decorate):
        critic = make_small_mlp(seed=1)
        critic_optimizer = optim.NAdam(critic.parameters(), lr=lambda t: 0.1 / t)
        inner_step = decorate(trainer.step)

        @decorate
        def step(x, y):
            critic_optimizer.zero_grad()
            nn.mse_loss(critic(x), trainer.model(x).detach()).backward()
            critic_optimizer.step()
            return inner_step(x, y) + inner_step(X[:5], Y[:5])

        return [step(X, Y), inner_step(X, Y), step(X, Y), critic[0].weight]

    assert_compiled_matches_eager(run_scenario)


# Errors and interrupts

EMBEDDING = nn.Embedding(3, 2, seed=0)
# Each of these raises if `y` contains a value that is out of range.
VALIDATING_OPS = {
    "label": lambda trainer, x, y: trainer.compute_loss(x, y),
    "index": lambda trainer, x, y: trainer.model(x)[np.arange(4), y],
    "unused index": lambda trainer, x, y: mg.tensor(ONES)[y][:0],
    "embedding": lambda trainer, x, y: EMBEDDING(y),
    "one_hot": lambda trainer, x, y: mg.one_hot(y, 3),
    "probability": lambda trainer, x, y: nn.binary_cross_entropy_with_logits(x[:, 0], y / 2),
    "weight": lambda trainer, x, y: nn.mse_loss(x, x, 2 - y),
}


@pytest.mark.parametrize("failing_step", [0, 2])
@pytest.mark.parametrize("name", VALIDATING_OPS)
def test_invalid_data_stops_scan_with_eager_state_and_error(name, failing_step):
    errors = []

    def run_scenario(trainer, decorate):
        def step(x, y):
            trainer.step(X, Y)
            trainer.model[0].bias.grad = None
            trainer.model.eval()
            VALIDATING_OPS[name](trainer, x, y)
            trainer.model.train()
            trainer.step(X, Y)

        def scan_eagerly(*stacked_arrays):
            return list(map(step, *stacked_arrays, strict=True))

        labels = Y.reshape(4, 4).copy()
        labels[failing_step, 1] = 10**9
        trainer.model.train()
        scan = mg.compile(step).scan if decorate is mg.compile else scan_eagerly
        with pytest.raises((ValueError, IndexError)) as error_info:
            scan(X.reshape(4, 4, 4), labels)
        errors.append((error_info.type, str(error_info.value)))

    assert_compiled_matches_eager(run_scenario, norm="batch")
    assert errors[0] == errors[1]


def test_invalid_constant_index_stops_step_with_eager_state():
    def run_scenario(trainer, decorate):
        with pytest.raises(IndexError, match="index 99"):
            decorate(lambda x, y: (trainer.step(x, y), x[99]))(X, Y)

    assert_compiled_matches_eager(run_scenario)


def test_keyboard_interrupt_stops_scan_between_steps():
    def interrupt_at_step_20(t):
        if t == 20:
            signal.raise_signal(signal.SIGINT)
        return 0.05

    trainer = Trainer()
    eager_trainer = Trainer()
    x, y = make_blobs(100_000)
    trainer.optimizer.lr = interrupt_at_step_20
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            mg.compile(trainer.step).scan(x[:, None], y[:, None])
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert 20 <= trainer.optimizer.steps < 10_000
    for row in range(trainer.optimizer.steps):
        eager_trainer.step(x[row : row + 1], y[row : row + 1])
    assert_same_state(trainer.model, eager_trainer.model)
