"""The tape: its structure, the values that it saves, and fused ops."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import optim
from minigrad.nn.layers import Affine
from minigrad.nn.losses import CrossEntropy
from tests.helpers import make_leaf


def test_tape_lists_ops_in_order():
    x = make_leaf([1.0, 2.0])
    ops = [tensor.op for tensor in mg.tape((x * x).exp().sum())]
    assert [op and op.name for op in ops] == [None, "Multiply", "Exp", "Sum"]
    assert_array_equal(ops[2].values[0], [1, 4])


@pytest.mark.parametrize("write_method", ["assign", "in place", "earlier alias", "step"])
def test_overwriting_leaf_does_not_change_gradient(write_method):
    x = make_leaf([3.0])
    alias = x.data
    y = x * x
    if write_method == "assign":
        x.data = [5]
    elif write_method == "in place":
        x.data[0] = 5
    elif write_method == "earlier alias":
        alias[0] = 5
    else:
        x.grad = np.array([-2.0])
        optim.SGD([x], lr=1).step()
        x.zero_grad()
    assert x.data == 5
    y.backward()
    assert x.grad == 6


def test_overwriting_operand_index_or_result_does_not_change_gradient():
    x = make_leaf([0.0, 0.0])
    factor = np.array([2.0, 3.0])
    index = np.array([0, 0])
    mask = np.array([True, False])
    result = x.exp()
    y = (result * factor).sum() + x[index].sum() + mg.where(mask, x, 0).sum()
    factor[:] = 9
    index[:] = 1
    mask[:] = False
    result.data[:] = 9
    y.backward()
    assert_array_equal(x.grad, [5, 3])


def test_second_derivative_uses_saved_values():
    x = make_leaf(2.0)
    y = x**3 + x.exp() * 0
    x.data = 100
    assert mg.grad(mg.grad(y, x), x).item() == 12


@pytest.mark.slow
def test_long_tape_is_traversed_and_freed_without_recursion():
    x = y = make_leaf(1.0)
    for _ in range(100_000):
        y = y + 1
    y.backward()
    assert (y.item(), x.grad) == (100_001, 1)
    del y
    gc.collect()


def concatenate_output_and_grads(output, inputs):
    """Return `output` and its gradient with respect to each differentiable input, as one flat array."""
    output_grad = np.cos(np.arange(output.size)).reshape(output.shape)
    with mg.no_grad():
        grads = mg.grad(output, [x for x in inputs if x.requires_grad], output_grad)
    return np.concatenate([tensor.data.ravel() for tensor in (output, *grads)])


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-4), (np.float64, 1e-11)])
@pytest.mark.parametrize("row_count", [1, 7, 40])
def test_fused_kernel_matches_compose(row_count, dtype, rtol, rng):
    x, weight, bias = (make_leaf(rng.normal(size=shape), dtype) for shape in [(row_count, 19), (5, 19), (5,)])
    labels = mg.tensor(rng.integers(19, size=row_count), dtype=np.int64)
    cases = [(Affine(), (x, weight, bias)), (Affine(), (x, weight))]
    cases += [(CrossEntropy(smoothing), (x, labels)) for smoothing in (0.0, 0.3, 1.0)]
    for op, inputs in cases:
        expected = concatenate_output_and_grads(op.compose(*inputs), inputs)
        actual = concatenate_output_and_grads(op.apply(*inputs), inputs)
        assert_allclose(actual, expected, rtol=rtol, atol=rtol, strict=True)
