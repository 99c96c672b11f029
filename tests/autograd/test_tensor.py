"""`Tensor`: dtypes, memory ownership, `.grad` and in-place operators."""

import copy
import operator
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn
from tests.autograd.helpers import run_eager_and_compiled
from tests.helpers import make_leaf

INTEGER_MATRIX = np.array([[7, -3, 0], [2**60 + 1, 5, -8]])
INTEGER_VECTOR = np.array([2, -2, 3])


# Dtypes


@pytest.mark.parametrize(
    ("data", "expected_dtype"),
    [(np.float32([1]), np.float32), ([1.0], np.float64), (1, np.float64), (np.float16([1]), np.float64)],
)
def test_tensor_infers_default_dtype(data, expected_dtype):
    assert mg.tensor(data).dtype == expected_dtype


@pytest.mark.parametrize("data", ["one", None, [1j], [[1, 2], [3]]])
def test_tensor_rejects_non_real_data(data):
    with pytest.raises(ValueError, match="data must"):
        mg.tensor(data)


def test_float32_is_promoted_by_array_but_not_by_scalar():
    x = mg.tensor(np.float32([1, 2]))
    for result in (x + 0.1, 0.1 * x, 2 / x, x**0.5, x.clip(0, 1.5), mg.where(x > 1, x, 0.1), mg.maximum(x, 0.1)):
        assert result.dtype == np.float32
    assert (x + np.ones(2)).dtype == np.float64


def test_comparison_returns_boolean_array():
    x = make_leaf([1, 2, 3])
    assert_array_equal(x > 2, np.array([False, False, True]), strict=True)
    assert_array_equal(np.array([1, 0, 3]) == x, np.array([True, False, True]), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "xor")),
        *(getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")),
        lambda a, b: -abs(a) + b**2,
        lambda a, b: a * 0.5,
        lambda a, b: a.sum(1) + a.max() - a.min(1) + a.cumsum(0)[:, 0],
        lambda a, b: a.argmax(1) * 10 + a.argmin(),
        lambda a, b: a.mean(0),
        lambda a, b: a[:1] @ b,
        lambda a, b: a.clip(-1, 3),
        lambda a, b: (a.astype(bool) & ~b.astype(bool)[::-1] | (a > 2)).sum(),
        lambda a, b: a.any(0) ^ a.all(1)[0],
        lambda a, b: 1 - a.astype(bool),
    ],
)
def test_integer_and_boolean_ops_match_numpy(function):
    expected = np.asarray(function(INTEGER_MATRIX, INTEGER_VECTOR))
    assert_array_equal(run_eager_and_compiled(function, INTEGER_MATRIX, INTEGER_VECTOR), expected, strict=True)


def test_integers_and_booleans_do_not_promote_float32():
    x = make_leaf([1, 2, 3], np.float32)
    mask = INTEGER_VECTOR > 0
    for operand in (
        INTEGER_VECTOR,
        mask,
        mg.tensor(INTEGER_VECTOR, dtype=np.int64),
        mg.tensor(INTEGER_VECTOR, dtype=bool),
    ):
        results = (x * operand, operand - x, x @ operand, mg.where(mask, x, operand))
        assert {result.dtype for result in results} == {x.dtype}


def test_integer_and_boolean_tensors_have_no_gradient():
    x = make_leaf([1, 2, 3], np.float32)
    assert not any(result.requires_grad for result in (x.argmax(), x.astype(np.int64), x.astype(bool) * 1.0))
    with pytest.raises(ValueError, match="only a tensor of floats"):
        mg.tensor([1], requires_grad=True, dtype=np.int64)


def test_bitwise_operator_rejects_floats():
    x = make_leaf([1, 2, 3], np.float32)
    with pytest.raises(TypeError, match="booleans or integers"):
        x & x


def test_integer_list_becomes_float64():
    assert mg.tensor([1, 2]).dtype == np.float64


def test_integer_scalar_tensor_converts_to_python_int():
    index = make_leaf([1, 2, 3], np.float32).argmax()
    assert [5, 6, 7][index] == 7
    assert type(index.item()) is int


# Memory ownership


def test_tensor_and_detach_copy_their_data():
    array = np.ones(2)
    x = make_leaf(array)
    detached_x = x.detach()
    array[0] = x.data[1] = 5
    assert_array_equal(x.data, [1, 5])
    assert_array_equal(detached_x.data, [1, 1])
    assert not detached_x.requires_grad


def test_write_to_base_does_not_change_view():
    x = mg.tensor(np.zeros((2, 2)))
    views = [x.T, x[0], x.reshape(4), mg.broadcast(x, np.ones((3, 2, 2)))[0]]
    x.data += 1
    base = x * 0
    views.append(base.T)
    base.data += 1
    assert not any(view.data.any() for view in views)


@pytest.mark.parametrize("copy_tensor", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copied_leaf_has_independent_gradient(copy_tensor):
    x = make_leaf([1.0, 2.0])
    x_copy = copy_tensor(x)
    (x_copy * x_copy).sum().backward()
    assert_array_equal(x_copy.grad, [2, 4])
    assert x.grad is None


def test_numpy_conversion_raises_if_tensor_requires_grad():
    with pytest.raises(TypeError, match="gradient"):
        np.exp(make_leaf([1.0]))
    assert_array_equal(np.asarray(mg.tensor([1.0])), [1])


# Gradients


def test_backward_accumulates_only_in_leaves_and_retaining_tensors():
    x = make_leaf(3.0)
    intermediate = x * 2
    retaining_tensor = x * 5
    retaining_tensor.retain_grad()
    assert x.grad is None
    (intermediate + retaining_tensor * 4).backward()
    (x * x).backward()
    assert (x.grad, intermediate.grad, retaining_tensor.grad) == (28, None, 4)
    x.zero_grad()
    assert x.grad is None


def test_leaf_gradients_do_not_share_memory():
    a = make_leaf([1.0])
    b = make_leaf([1.0])
    (a + b).sum().backward()
    a.grad *= 5
    assert b.grad == 1


def test_backward_validates_gradient_shape():
    x = make_leaf([1.0, 2.0])
    with pytest.raises(ValueError, match="requires a scalar"):
        (x * x).backward()
    with pytest.raises(ValueError, match=r"\(2,\), got \(3,\)"):
        (x * x).backward(np.ones(3))
    (x * x).backward([1, 10])
    assert_array_equal(x.grad, [2, 40])


def test_second_backward_accumulates_same_gradient():
    x = make_leaf(1.0)
    z = (x * 2) * 3
    z.backward()
    z.backward()
    assert x.grad == 12


# In-place updates


def test_manual_update_requires_data_or_no_grad():
    p = make_leaf([1.0, 2.0])
    p.grad = np.array([10.0, 10.0])
    p.data -= 0.1 * p.grad
    assert_array_equal(p.data, [0, 1])
    with pytest.raises(RuntimeError, match=r"p\.data -= step"):
        p -= 1
    alias = p
    with mg.no_grad():
        alias -= 1
    assert_array_equal(p.data, [-1, 0])
    with pytest.raises(ValueError, match=r"\(2,\), got \(3,\)"):
        p.data = np.ones(3)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"])
@pytest.mark.parametrize(
    "make_tensor", [make_leaf, mg.tensor, lambda a: nn.Parameter(a, False), lambda a: mg.tensor(a) * 1]
)
def test_augmented_assignment_under_no_grad_modifies_leaf_in_place(name, make_tensor):
    initial_values = np.array([[5.0, 7], [9, 11]])
    operand = np.array([[2.0, 3], [4, 2]])
    p = make_tensor(initial_values)
    with mg.no_grad():
        assert getattr(operator, f"i{name}")(p, operand) is p
    assert_allclose(p.data, getattr(operator, name)(initial_values, operand))


def test_invalid_inplace_assignment_raises():
    frozen_parameter = nn.Parameter([1.0], False)
    integer_tensor = mg.tensor([1], dtype=np.int64)
    with pytest.raises(RuntimeError, match="no_grad"):
        frozen_parameter *= 0.5
    for x, operand in [(frozen_parameter, np.ones(2)), (integer_tensor, 0.5)]:
        with pytest.raises(ValueError, match="in place"), mg.no_grad():
            x += operand
