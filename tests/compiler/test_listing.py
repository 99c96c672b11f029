"""`.program` lists and times the kernel calls, and leaves all training state unchanged."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import profiler
from tests.compiler.helpers import X, Y
from tests.helpers import assert_same_state, make_small_mlp


@pytest.fixture(autouse=True)
def _short_profile_duration(monkeypatch):
    monkeypatch.setattr(profiler, "PROFILE_SECONDS", 0.02)


class NoisyTrainer:
    """A compiled step that uses dropout, batch statistics, random noise and a schedule."""

    def __init__(self, optimizer_class=optim.Adam):
        self.model = make_small_mlp(dropout=0.2, norm="batch")
        self.optimizer = optimizer_class(self.model.parameters(), lr=lambda t: 0.05 / t)

    @mg.compile
    def step(self, x, y):
        self.optimizer.zero_grad()
        loss = nn.cross_entropy(self.model(x + mg.randn(x.shape)), y)
        loss.backward()
        self.optimizer.step()
        return loss


@pytest.mark.parametrize("optimizer_class", [optim.Adam, optim.SOAP])
def test_program_does_not_change_training_run(optimizer_class):
    final_states = []
    for is_profiled in (True, False):
        mg.manual_seed(0)
        trainer = NoisyTrainer(optimizer_class)
        for _ in range(2):
            trainer.step(X, Y)
            trainer.step(X[::-1], Y[::-1])
            if is_profiled:
                trainer.step.program(X, Y[::-1])
        final_states.append(vars(trainer) | {"grads": [parameter.grad for parameter in trainer.model.parameters()]})
    assert_same_state(*final_states)


def test_program_lists_calls_with_parameter_names():
    model = nn.MLP([4, 8, 3])
    program = mg.compile(lambda x: model(x)).program(np.ones((5, 4), np.float32))
    assert [(line.text, line.size) for line in program.after] == [
        ("t1 = argument 0", ""),
        ("t2 = relu(t1 @ 0.weight.T + 0.bias)", "5x4x8"),
        ("t3 = t2 @ 2.weight.T + 2.bias", "5x8x3"),
        ("result 0 = t3", ""),
    ]
    assert sum("Relu(" in line.text for line in program.before) == 1
    optimized_rows = repr(program).split("As it runs")[1].splitlines()[1:]
    percentages = [float(row.split("%")[0]) for row in optimized_rows]
    assert len(percentages) == 4
    assert sum(percentages) == pytest.approx(100, abs=0.3)


def test_program_raises_step_error_and_restores_state():
    trainer = NoisyTrainer()
    initial_state = trainer.model.state_dict()
    with pytest.raises(ValueError, match="got 9 in row 0"):
        trainer.step.program(X, Y * 0 + 9)
    assert_same_state(trainer.model.state_dict(), initial_state)
