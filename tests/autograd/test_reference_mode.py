"""`mg.reference_mode()` runs the readable rules, launches no op kernel, and agrees with the default mode."""

import functools
import sys
from pathlib import Path

import numpy as np
import pytest
from numba import njit

import minigrad as mg
from minigrad import nn, optim
from minigrad.autograd import elementwise, ops
from minigrad.nn.layers import Affine
from minigrad.nn.losses import CrossEntropy
from tests.helpers import assert_same_state, fit_model, make_blobs, make_leaf, make_small_mlp

PACKAGE_DIRECTORY = Path(mg.__file__).parent
MAX_STEP_FILES = 12


def collect_entered_code(function):
    """Return the code object of each Python function that runs during `function()`, as a debugger would see it."""
    code_objects = set()
    previous_trace = sys.gettrace()
    sys.settrace(lambda frame, event, argument: code_objects.add(frame.f_code))
    try:
        function()
    finally:
        sys.settrace(previous_trace)
    return code_objects


def make_train_step():
    model = nn.MLP([4, 8, 8, 3], seed=0)
    optimizer = optim.Adam(model.parameters())
    X, y = make_blobs(16)

    def train_step():
        optimizer.zero_grad()
        loss = nn.cross_entropy(model(X), y)
        loss.backward()
        optimizer.step()

    return train_step


def test_training_step_enters_at_most_twelve_files():
    train_step = make_train_step()
    with mg.reference_mode():
        paths = {Path(code.co_filename) for code in collect_entered_code(train_step)}
    files = sorted(str(path.relative_to(PACKAGE_DIRECTORY)) for path in paths if path.is_relative_to(PACKAGE_DIRECTORY))
    assert 5 < len(files) <= MAX_STEP_FILES, files


def test_training_step_enters_each_rule_only_in_reference_mode():
    relu_class = elementwise.relu.op_class
    rules = [Affine.compose, Affine.backward, CrossEntropy.compose, ops.MatMul.forward, ops.Sum.forward]
    rules += [ops.Sum.backward, elementwise.Elementwise.backward, relu_class.value, *relu_class.derivatives]
    rule_code = {rule.__code__ for rule in [*rules, optim.Adam.update]}
    train_step = make_train_step()
    train_step()
    assert not rule_code & collect_entered_code(train_step)
    with mg.reference_mode():
        assert rule_code <= collect_entered_code(train_step)


@pytest.mark.parametrize("norm", [None, "batch", "layer"])
def test_fit_matches_default_mode(norm):
    loss = functools.partial(nn.cross_entropy, label_smoothing=0.1)
    expected_model = make_small_mlp(norm=norm, dropout=0.2, activation="gelu")
    actual_model = make_small_mlp(norm=norm, dropout=0.2, activation="gelu")
    expected = fit_model(expected_model, loss=loss, optimizer=optim.SGD(expected_model.parameters(), lr=0.1))
    with mg.reference_mode():
        actual = fit_model(
            actual_model, loss=loss, optimizer=optim.SGD(actual_model.parameters(), lr=0.1), compile=True
        )
    assert expected.compiled
    assert not actual.compiled
    assert "reference_mode" in actual.eager_reason
    assert_same_state(actual_model, expected_model, atol=1e-12)


def test_compiled_function_runs_eagerly():
    calls = []

    def double_input(x):
        calls.append(x.shape)
        return x * 2

    compiled = mg.compile(double_input)
    with mg.reference_mode():
        assert [compiled(mg.tensor(value)).item() for value in (1.0, 2.0)] == [2, 4]
        assert compiled.scan(mg.tensor([3.0, 4.0])).data.tolist() == [6, 8]
    assert calls == [()] * 4


def test_entering_reference_mode_in_compiled_function_raises():
    with pytest.raises(mg.CompileError, match="reference_mode"):
        mg.compile(mg.reference_mode()(lambda x: x * 2))(mg.tensor(1.0))


@pytest.mark.parametrize("forward_in_reference_mode", [False, True])
def test_backward_works_on_tape_from_other_mode(forward_in_reference_mode):
    model = make_small_mlp(norm="batch")
    X, y = make_blobs()

    def compute_loss():
        return nn.cross_entropy(model(X).softmax(), y)

    compute_loss().backward()
    expected_grads = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    if forward_in_reference_mode:
        mg.reference_mode()(compute_loss)().backward()
    else:
        mg.reference_mode()(compute_loss().backward)()
    for parameter, expected in zip(model.parameters(), expected_grads, strict=True):
        np.testing.assert_allclose(parameter.grad, expected, atol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int32, bool])
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "argmax", "argmin", "cumsum", "std", "any"])
def test_reduction_matches_default_mode(name, dtype):
    x = mg.tensor(np.arange(24).reshape(2, 3, 4) % 5, dtype=dtype)
    for axis in (None, 0, -1):
        with mg.reference_mode():
            actual = getattr(x, name)(axis).data
        expected = getattr(x, name)(axis).data
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_norm_does_not_overflow():
    with mg.reference_mode():
        assert mg.tensor([3e200, 4e200]).norm().item() == pytest.approx(5e200)


def test_cross_entropy_rejects_invalid_label():
    with mg.reference_mode(), pytest.raises(ValueError, match="got 3 in row 1"):
        nn.cross_entropy(make_leaf(np.zeros((2, 3))), [0, 3])


def test_user_ops_run_as_python():
    visited_rules = set()

    class Cube(mg.Unary):
        @staticmethod
        def value(x):
            visited_rules.add("value")
            return x**3

        @staticmethod
        def slope(x, y):
            visited_rules.add("slope")
            return 3 * x * x

    @njit
    def double_forward(y, x):
        visited_rules.add("forward")
        y[:] = 2 * x

    @njit
    def double_backward(dx, dy, y, x):
        visited_rules.add("backward")
        dx[:] = 2 * dy

    x = make_leaf([1.0, 2.0])
    with mg.reference_mode():
        y = mg.op_from_kernels(double_forward, double_backward)(mg.apply(Cube(), x))
        y.sum().backward()
    assert y.data.tolist() == [2, 16]
    assert x.grad.tolist() == [6, 24]
    assert visited_rules == {"value", "slope", "forward", "backward"}


@pytest.mark.parametrize("row", [[np.inf, 0], [-np.inf, -np.inf], [0, -np.inf]])
def test_cross_entropy_matches_default_mode_on_infinite_logits(row):
    compute_loss_and_grad = mg.value_and_grad(lambda logits: nn.cross_entropy(logits, [0]))
    actual_loss, actual_grad = mg.reference_mode()(compute_loss_and_grad)([row])
    expected_loss, expected_grad = compute_loss_and_grad([row])
    np.testing.assert_array_equal(actual_loss, expected_loss)
    assert np.isnan(actual_grad).any() == np.isnan(expected_grad).any()
