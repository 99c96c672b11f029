"""`op_from_kernels` and `launch`: results, compilation, validation of the kernels, and `check_op`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import nn
from minigrad.testing import check_op
from minigrad.testing.op_checks import OP_CHECKS
from tests.helpers import assert_same_state, fit_model, make_leaf

SHIFT = 1.0
EXAMPLE_INPUT = np.linspace(-1, 1.5, 6)


@njit
def scaled_tanh_forward(y, x, k):
    for i in range(x.size):
        y[i] = np.tanh(k * x[i])


@njit
def scaled_tanh_backward(dx, dy, y, x, k):
    for i in range(x.size):
        dx[i] = dy[i] * k * (1 - y[i] ** 2)


@njit
def embedding_bag_forward(y, table, indices, scale):
    for i in range(len(indices)):
        for j in range(indices.shape[1]):
            y[i] += scale[j] * table[indices[i, j]]


@njit
def embedding_bag_backward(dtable, dscale, dy, y, table, indices, scale):
    for i in range(len(indices)):
        for j in range(indices.shape[1]):
            dtable[indices[i, j]] += scale[j] * dy[i]
            dscale[j] += (dy[i] * table[indices[i, j]]).sum()


scaled_tanh = mg.op_from_kernels(scaled_tanh_forward, scaled_tanh_backward, flat=True)
embedding_bag = mg.op_from_kernels(
    embedding_bag_forward, embedding_bag_backward, shape=lambda table, indices, scale: (len(indices), table.shape[1])
)


def compute_value_and_grads(op, *arrays):
    """Return the output of `op`, and the gradient of its sum of squares with respect to each of `arrays`."""
    tensors = [mg.tensor(array, requires_grad=True) for array in arrays]
    (op(*tensors) ** 2).sum().backward()
    return [op(*tensors).detach(), *(x.grad for x in tensors)]


@pytest.mark.slow
@given(st.integers(0, 99), st.integers(1, 6), st.integers(0, 5))
def test_kernel_op_matches_tensor_ops_eager_and_compiled(seed, width, row_count):
    rng = np.random.default_rng(seed)
    arrays = (rng.normal(size=(width, 7)), rng.normal(size=3))
    indices = rng.integers(7, size=(row_count, 3))

    def run_kernel_ops(table, scale, indices):
        return compute_value_and_grads(
            lambda table, scale: scaled_tanh(embedding_bag(table.T, indices, scale).T, 0.5), table, scale
        )

    def run_tensor_ops(table, scale):
        return (0.5 * (table.T[indices] * scale.reshape(3, 1)).sum(axis=1).T).tanh()

    expected_results = compute_value_and_grads(run_tensor_ops, *arrays)
    for results in (run_kernel_ops(*arrays, indices), mg.compile(run_kernel_ops)(*arrays, indices)):
        for actual, expected in zip(results, expected_results, strict=True):
            assert_allclose(actual, expected, atol=1e-12)


def test_float_argument_does_not_rerecord_or_promote_float32():
    compiled_op = mg.compile(scaled_tanh)
    x = np.float32([0.5, -1])
    for k in (0.5, 2.0):
        assert_allclose(compiled_op(x, k), np.tanh(k * x), rtol=1e-6)
    assert (compiled_op.recordings, compiled_op(x, 1.0).dtype) == (1, np.float32)


def test_kernel_op_trains_in_compiled_fit():
    class TwoLayerModel(nn.Module):
        def __init__(self, activation):
            self.hidden_layer = nn.Linear(4, 8, seed=0)
            self.output_layer = nn.Linear(8, 3, seed=1)
            self.activation = activation

        def forward(self, x):
            return self.output_layer(self.activation(self.hidden_layer(x)))

    actual_model = TwoLayerModel(lambda x: scaled_tanh(x, 1))
    expected_model = TwoLayerModel(mg.tanh)
    assert fit_model(actual_model, compile=True).compiled
    fit_model(expected_model)
    assert_same_state(actual_model, expected_model, atol=1e-5)


def test_out_of_bounds_index_raises_without_changing_gradient(compile):
    table = make_leaf(np.ones((4, 2)))
    step_count = mg.tensor(0.0)

    def run_step(indices):
        step_count.data += 1
        embedding_bag(table, indices, np.ones(1)).sum().backward()

    step = mg.compile(run_step) if compile else run_step
    step(np.array([[3]]))
    with pytest.raises(
        IndexError, match=r"index out of bounds in kernel embedding_bag_forward; array shapes are \(1, 2\), \(4, 2\)"
    ):
        step(np.array([[4]]))
    assert (step_count.item(), table.grad.sum()) == (2, 2)


def write_input(y, x, k):
    x[0] = y[0] = k


def scale_input(y, x, k):
    x *= k


def return_result(y, x, k):
    return k * x


def omit_parameter(y, x):
    y[:] = x


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (write_input, "may write only to its first 1"),
        (scale_input, "may write only to its first 1"),
        (return_result, "returns a value"),
        (omit_parameter, r"takes \(y, x\), but would be called with 3"),
    ],
)
def test_kernel_contract_violation_raises(forward, message, compile):
    op = mg.op_from_kernels(njit(forward), scaled_tanh_backward)
    x = np.ones(3)
    with pytest.raises(ValueError, match=message):
        (mg.compile(op) if compile else op)(x, 2)
    assert (x == 1).all()


@pytest.mark.slow
def test_changed_global_and_second_derivative_raise(monkeypatch, compile):
    def add_shift(y, x, k):
        y[:] = x + SHIFT

    op = mg.op_from_kernels(add_shift, scaled_tanh_backward)
    op = mg.compile(op) if compile else op
    assert op(np.zeros(1), 1).item() == 1
    monkeypatch.setitem(globals(), "SHIFT", 2.0)
    with pytest.raises(RuntimeError, match=r"SHIFT, .* has changed"):
        op(np.zeros(1), 1)
    x = make_leaf([1.0])
    with pytest.raises(RuntimeError, match="scaled_tanh has no second derivative"):
        mg.grad(mg.grad(scaled_tanh(x, 1).sum(), x).sum(), x)


def test_launch_rejects_tensor_that_requires_grad():
    with pytest.raises(RuntimeError, match="no gradient passes through a launch"):
        mg.launch(scaled_tanh_forward, mg.zeros(2), make_leaf([1.0, 2.0]), 1.0)


# The checks of minigrad.testing


def test_check_suite_accepts_correct_op(op_check):
    op_check(scaled_tanh, EXAMPLE_INPUT.reshape(2, 3), 0.7)


class Cumsum(mg.Op):
    def forward(self, x):
        return np.cumsum(x)

    def backward(self, grad, x):
        return (np.cumsum(grad[::-1])[::-1],)


class Cube(mg.Unary):
    value = staticmethod(lambda x: x * x * x)
    slope = staticmethod(lambda x, y: 3 * x * x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (embedding_bag, (np.arange(10.0).reshape(5, 2), np.array([[0, 4, 4], [1, 2, 0]]), np.arange(3.0))),
        (scaled_tanh, (np.random.default_rng(0).normal(size=(300, 70)), 1)),
        (Cumsum(), (EXAMPLE_INPUT,)),
        (Cube, (EXAMPLE_INPUT,)),
        (lambda a, b: (a @ b).max(axis=0), (EXAMPLE_INPUT.reshape(3, 2) ** 3, EXAMPLE_INPUT[:4].reshape(2, 2))),
    ],
)
def test_check_op_accepts_every_kind_of_op(op, arguments):
    report = check_op(op, *arguments)
    assert report, report
    assert report["compiled"].skipped == isinstance(op, Cumsum)


def omit_scale_factor(dx, dy, y, x, k):
    dx[:] = dy * (1 - y**2)


def truncate_loop(dx, dy, y, x, k):
    for i in range(min(x.size, 8)):
        dx[i] = dy[i] * k * (1 - y[i] ** 2)


@njit
def read_out_of_bounds(x):
    return x[x.size]


def call_out_of_bounds_helper(dx, dy, y, x, k):
    dx[:] = dy * k * (1 - y**2) + 1e-12 * read_out_of_bounds(x)


def scale_by_itemsize(dx, dy, y, x, k):
    dx[:] = dy * k * (1 - y**2) * x.itemsize / 8


class InputMutatingCumsum(Cumsum):
    def backward(self, grad, x):
        x[:] = 0
        return super().backward(grad, x)


# For each check, an op that must fail it, and the op's arguments after the first.
FAULTY_OPS = {
    "runs": (mg.op_from_kernels(scaled_tanh_forward, write_input), 0.7),
    "gradients": (mg.op_from_kernels(scaled_tanh_forward, omit_scale_factor), 0.7),
    "lengths": (mg.op_from_kernels(scaled_tanh_forward, truncate_loop), 0.7),
    "bounds": (mg.op_from_kernels(scaled_tanh_forward, call_out_of_bounds_helper), 0.7),
    "float_types": (mg.op_from_kernels(scaled_tanh_forward, scale_by_itemsize), 0.7),
    "inputs_unchanged": (InputMutatingCumsum(),),
    "compiled": (lambda x: x * (2 if x.sum() > 0 else 3),),
}


def test_check_op_detects_kernels_that_write_no_output():
    op = mg.op_from_kernels(lambda y, x: None, lambda dx, dy, y, x: None)
    assert "only rebinds" in check_op(op, EXAMPLE_INPUT)["gradients"].detail


@pytest.mark.slow
@pytest.mark.parametrize("check_name", OP_CHECKS)
def test_check_detects_faulty_op(check_name):
    op, *extra_arguments = FAULTY_OPS[check_name]
    assert check_name in [failure.name for failure in check_op(op, EXAMPLE_INPUT, *extra_arguments).failures]
