"""The functions that create, combine and index tensors."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from tests.autograd.helpers import SEEDS, assert_op_matches, make_inputs, run_eager_and_compiled


@pytest.mark.parametrize("name", ["concatenate", "stack"])
@given(shape=hnp.array_shapes(max_side=3), seed=SEEDS, data=st.data())
def test_concatenate_and_stack_match_numpy(name, shape, seed, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    assert_op_matches(
        lambda a, b: getattr(mg, name)([a, b, a], axis),
        lambda a, b: getattr(np, name)([a, b, a], axis),
        *make_inputs(seed, shape, shape),
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda library, x: library.expand_dims(x, (0, -1)),
        lambda library, x: library.expand_dims(x, 1).squeeze(),
        lambda library, x: x[:, :1].squeeze(1).mT.flatten(),
        lambda library, x: x.swapaxes(0, -1),
        lambda library, x: library.split(x, 2, axis=-1)[1],
        lambda library, x: library.concatenate(library.split(x, [1, 1, 5], 1)[::-1], 1),
        lambda library, x: library.take_along_axis(x, x.argmin(1, keepdims=True), 1),
        lambda library, x: library.take_along_axis(x, np.array([[[-1, 0, 0]]]), -1),
        lambda library, x: library.take_along_axis(x, np.array([23, 0]), None),
        lambda library, x: x + library.ones((3, 4)) * 2 + library.zeros(4),
        lambda library, x: library.sign(x) + library.log1p(library.abs(x)) + library.expm1(x),
    ],
)
def test_function_matches_numpy(function, rng):
    x = rng.normal(size=(2, 3, 4))
    assert_allclose(run_eager_and_compiled(lambda x: function(mg, x), x), function(np, x), rtol=1e-14, strict=True)
    assert mg.gradcheck(lambda x: function(mg, x) ** 2, x, order=2)


def test_one_hot_appends_class_axis():
    assert_array_equal(
        run_eager_and_compiled(lambda y: mg.one_hot(y, 3), np.array([[2], [0], [1]])),
        np.eye(3, dtype=int)[[[2], [0], [1]]],
        strict=True,
    )


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda: mg.one_hot([0, -1], 3), ValueError, "from 0 to 2, got -1"),
        (lambda: mg.one_hot([0.5], 3), TypeError, "must hold integers"),
        (lambda: mg.split(np.ones(5), 2), ValueError, "5 does not split into 2"),
        (lambda: mg.concatenate([np.ones((2, 1)), np.ones((2, 3))]), ValueError, r"\(2, 1\) and \(2, 3\)"),
        (lambda: mg.stack([]), ValueError, "one or more"),
        (lambda: mg.zeros(-1), ValueError, "size"),
        (lambda: mg.zeros(0).max(), ValueError, "size 0"),
        (lambda: mg.compile(3), TypeError, "requires a function"),
    ],
)
def test_invalid_argument_raises(function, error_type, message):
    with pytest.raises(error_type, match=message):
        function()
