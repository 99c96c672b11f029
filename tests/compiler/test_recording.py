"""A step that a replay could not reproduce raises `CompileError` with the user's line, and changes nothing."""

import copy
import gc
import random
import time
import types
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.compiler.helpers import ONES, Trainer, X, Y
from tests.helpers import assert_same_state, make_leaf

CALL_COUNT = 0
EMBEDDING = nn.Embedding(3, 2, seed=0)
GENERATOR = np.random.default_rng(0)
LOG = []
STATE = types.SimpleNamespace(call_count=0, counts={"calls": 0})
VELOCITY = np.zeros(3)


def assert_compile_error(function, *arguments, cause, line):
    with pytest.raises(mg.CompileError, match=cause) as error_info:
        mg.compile(function)(*arguments)
    assert Path(__file__).name in str(error_info.value)
    assert line in str(error_info.value)


def increment_global(x):
    global CALL_COUNT
    CALL_COUNT += 1
    return x


def increment_attribute(x):
    STATE.call_count += 1
    return x


def increment_dict_entry(x):
    STATE.counts["calls"] += 1
    return x


def store_tensor(x):
    STATE.last_output = x * 2
    return x


def add_tensor_to_array(x):
    velocity = VELOCITY
    velocity += x
    return x


def increment_array_element(x):
    VELOCITY[0] += 1
    return x


def modify_array_after_read(x):
    mask = np.zeros(3)
    first = x * mask
    mask[0] = 1
    return first + x * mask


def catch_compile_error(x):
    try:
        return x * float(x.sum())
    except ValueError:
        return x


UNSUPPORTED_STEPS = [
    (lambda x: x * x.sum().item(), "reads a tensor's value", ".item()"),
    (lambda x: x if x.sum() > 0 else -x, "branches", "x.sum() > 0"),
    (lambda x: np.exp(x), "np.exp", "np.exp(x)"),
    (lambda x: np.exp(mg.tensor(x)), "NumPy", "np.exp("),
    (lambda x: np.concatenate([x, x]), "NumPy", "np.concatenate"),
    (lambda x: np.sum(x), "TypeError", "np.sum"),
    (lambda x: X[x.argmax()], "value|NumPy", "X[x.argmax()]"),
    (lambda x: x[x > 0], "depends on values", "x[x > 0]"),
    (lambda x: x + np.random.rand(), "random", "np.random.rand"),
    (lambda x: x + 0 * random.random(), "random", "random.random"),
    (lambda x: -x if GENERATOR.random() < 1e-9 else x, "random", "GENERATOR"),
    (lambda x: x + np.random.default_rng().normal(size=3), "two recordings", "default_rng"),
    (lambda x: x * time.perf_counter(), "two recordings", "perf_counter"),
    (lambda x: nn.Dropout(0.5)(x), "builds", "nn.Dropout"),
    (lambda x: optim.SGD([make_leaf(x)]), "builds an optimizer", "optim.SGD"),
    (lambda x: LOG.append(1), "changes a list", "LOG.append"),
    (lambda x: copy.deepcopy(EMBEDDING)(x.argmax()), "copies", "deepcopy"),
    (lambda x: "text", "returns a str", "text"),
    (increment_global, "changes CALL_COUNT", "CALL_COUNT += 1"),
    (increment_attribute, "changes call_count", "STATE.call_count += 1"),
    (increment_dict_entry, "changes a dict", '["calls"] += 1'),
    (store_tensor, "changes last_output", "STATE.last_output"),
    (add_tensor_to_array, "updates a NumPy array", "velocity += x"),
    (increment_array_element, "changes a NumPy array", "VELOCITY[0] += 1"),
    (modify_array_after_read, "after an op has read it", "first = x * mask"),
    (catch_compile_error, "reads a tensor's value", "float(x.sum())"),
]


@pytest.mark.parametrize(("function", "cause", "line"), UNSUPPORTED_STEPS)
def test_unsupported_step_reports_line_and_restores_state(function, cause, line):
    assert_compile_error(function, ONES, cause=cause, line=line)
    assert (CALL_COUNT, LOG, VELOCITY.any()) == (0, [], False)
    assert vars(STATE) == {"call_count": 0, "counts": {"calls": 0}}


def test_appending_to_list_argument_raises():
    assert_compile_error(lambda x, log: log.append(x), ONES, [], cause="changes a list", line="log.append")


def test_compile_error_leaves_model_and_optimizer_unchanged():
    trainer = Trainer(norm="batch")
    assert_compile_error(
        lambda: trainer.step(X, Y) * trainer.optimizer.steps, cause="count of steps", line="optimizer.steps"
    )
    assert_same_state(trainer.get_state(), Trainer(norm="batch").get_state())


def test_compile_error_does_not_report_line_of_gc_callback():
    thresholds = gc.get_threshold()
    gc.callbacks.append(eval("lambda *_: None"))
    gc.set_threshold(1, 10**6, 10**6)
    try:
        assert_compile_error(lambda x: x * time.perf_counter(), X, cause="two recordings", line="perf_counter")
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
    assert gc.isenabled()
