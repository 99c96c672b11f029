"""Random programs of ops, gradients and updates must give the eager results when they are compiled or scanned."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler.cache import FIRST_VERIFICATION_CALL, SECOND_VERIFICATION_CALL
from tests.helpers import assert_same_state, make_leaf

# Every value is 4 by 4, so any instruction can follow any other.
OPS = [
    lambda a, b, i: a + b,
    lambda a, b, i: a * b,
    lambda a, b, i: a - 0.5 * b[0],
    lambda a, b, i: (a @ b.T).tanh(),
    lambda a, b, i: a.T,
    lambda a, b, i: a[::-1].reshape(2, 8).reshape(4, 4),
    lambda a, b, i: a[i],
    lambda a, b, i: a[i[:, None], i[::-1]],
    lambda a, b, i: mg.where(a > b, a, -b),
    lambda a, b, i: mg.concatenate([a[:, :1], b[:, 1:]], axis=1),
    lambda a, b, i: mg.stack([a, b]).max(axis=0),
    lambda a, b, i: a.softmax(0) + b.cumsum(1) / 4,
    lambda a, b, i: a / (1 + b.std(axis=1, keepdims=True)),
    lambda a, b, i: a * mg.one_hot(b.argmax(axis=1), 4),
    lambda a, b, i: a + mg.randn(4, 4),
    lambda a, b, i: a.detach(),
    lambda a, b, i: a * nn.cross_entropy(b, i),
]
ACTIONS = [
    "backward",
    "grad",
    "step",
    "zero_grad",
    "clip",
    "in place",
    "update data view",
    "assign",
    "gradient step",
    "read grad",
]
# Each function returns the value to assign to `target.data`.
ASSIGNMENTS = {
    "assign decayed": lambda target, a, other: 0.9 * target.data + 0.1 * a.tanh().data,
    "assign descent": lambda target, a, other: target.data if target.grad is None else target.data - 0.1 * target.grad,
    "assign transpose": lambda target, a, other: target.data.T,
    "assign other": lambda target, a, other: other.data,
    "assign constant": lambda target, a, other: np.eye(4),
    "assign scalar": lambda target, a, other: a.tanh().mean(),
}
operand_strategy = st.integers(0, 50)
instruction_strategy = st.tuples(
    st.sampled_from([*range(len(OPS)), *ACTIONS, *ASSIGNMENTS, "swap"]), operand_strategy, operand_strategy
)
assignment_strategy = st.tuples(st.sampled_from([*ASSIGNMENTS, "swap"]), operand_strategy, operand_strategy)
programs_with_assignment = st.tuples(st.lists(instruction_strategy, max_size=8), assignment_strategy).flatmap(
    lambda parts: st.permutations([*parts[0], parts[1]])
)


class Program:
    def __init__(self, instructions):
        self.instructions = instructions
        self.weights = [make_leaf(matrix) for matrix in np.random.default_rng(0).normal(size=(2, 4, 4))]
        self.optimizer = optim.SGD(self.weights, lr=lambda t: 0.05 / t, momentum=0.5)
        self.average = mg.tensor(np.full((4, 4), 0.5))

    def __call__(self, x, indices):
        tensors = [*self.weights, self.average]
        values = [*tensors, mg.tensor(x)]
        for instruction, first_operand, second_operand in self.instructions:
            a = values[-1 - first_operand % len(values)]
            b = values[second_operand % len(values)]
            w = self.weights[second_operand % 2]
            target = tensors[second_operand % 3]
            other = tensors[(second_operand + 1) % 3]
            if instruction == "swap":
                target.data, other.data = other.data, target.data
            elif instruction in ASSIGNMENTS:
                target.data = ASSIGNMENTS[instruction](target, a, other)
            else:
                result = (
                    self.run_action(instruction, a, w) if instruction in ACTIONS else OPS[instruction](a, b, indices)
                )
                if result is not None:
                    values.append(result)
        return values[3:]

    def run_action(self, name, a, w):
        if name == "backward":
            (a * w).sin().mean().backward()
        elif name == "grad":
            return mg.grad((a * w).sin().sum(), w)
        elif name in ("step", "zero_grad"):
            getattr(self.optimizer, name)()
        elif name == "clip":
            optim.clip_grad_norm(self.weights, 0.5)
        elif name == "in place":
            with mg.no_grad():
                w += 0.1 * a.tanh()
        elif name == "update data view":
            w.data[1:] = w.data.T[:-1]
        elif name == "assign":
            w.data = a.tanh()
        elif w.grad is not None and name == "gradient step":
            w.data -= 0.1 * w.grad
        elif w.grad is not None:
            return a + w.grad
        return None

    def get_state(self):
        tensors = {i: {"w": w.data, "g": w.grad} for i, w in enumerate([*self.weights, self.average])}
        return {"optimizer": self.optimizer, **tensors}


def assert_execution_modes_agree(instructions, call_count):
    generator = np.random.default_rng(1)
    inputs = generator.normal(size=(call_count, 4, 4))
    indices = generator.integers(4, size=(call_count, 4))
    # A scan cannot stack the results of "read grad", whose presence may differ between steps.
    is_scannable = all(name != "read grad" for name, *_ in instructions)
    final_states = []
    for mode in ("eager", "compiled", "scan", "alternating"):
        mg.manual_seed(0)
        program = Program(instructions)
        compiled_program = mg.compile(program)
        functions = {"eager": [program], "alternating": [compiled_program, program]}.get(mode, [compiled_program])
        if mode == "scan" and is_scannable:
            results = np.stack([output.data for output in compiled_program.scan(inputs, indices)], axis=1).ravel()
        else:
            calls = zip(itertools.cycle(functions), inputs, indices)
            results = np.concatenate([output.data.ravel() for function, *batch in calls for output in function(*batch)])
        final_states.append(program.get_state() | {"results": results})
    for state in final_states[1:]:
        assert_same_state(state, final_states[0])


@pytest.mark.slow
@settings(max_examples=150)
@given(st.lists(instruction_strategy, min_size=3, max_size=14))
def test_eager_compiled_and_scanned_runs_agree(instructions):
    assert_execution_modes_agree(instructions, call_count=4)


@pytest.mark.slow
@given(programs_with_assignment)
def test_data_assignments_agree_past_the_periodic_recording(instructions):
    assert_execution_modes_agree(instructions, call_count=FIRST_VERIFICATION_CALL + 4)


@pytest.mark.parametrize("call_count", [FIRST_VERIFICATION_CALL, SECOND_VERIFICATION_CALL])
def test_data_assignment_survives_periodic_recording(call_count):
    counter = mg.tensor(np.zeros(3))

    @mg.compile
    def increment_counter():
        counter.data = counter.data + 1

    for _ in range(call_count):
        increment_counter()
    assert counter.data.tolist() == [call_count] * 3


def test_data_assignment_survives_recording_after_captured_array_changes():
    weight = mg.tensor(np.zeros(3))
    increment = np.zeros(3)

    @mg.compile
    def step():
        weight.data = weight.data + increment

    for value in range(1, 7):
        increment[:] = value
        step()
    assert weight.data.tolist() == [21.0] * 3
