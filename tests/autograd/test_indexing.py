"""`x[key]` follows NumPy in values, errors and gradients."""

import operator

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

import minigrad as mg
from tests.autograd.helpers import (
    SEEDS,
    SHAPES_WITH_AXES,
    assert_op_matches,
    compute_gradient,
    make_inputs,
    run_eager_and_compiled,
)
from tests.helpers import make_leaf


@st.composite
def generate_keys(draw):
    """Generate index tuples of every kind for an array of shape (3, 4, 2, 3). Some indices are out of bounds."""
    index_arrays = hnp.arrays(np.int64, st.sampled_from([(), (2,), (1, 2), (2, 1), (0,)]), elements=st.integers(-3, 2))
    masks = hnp.arrays(bool, st.sampled_from([(), (3,), (2,), (4, 2)]))
    items = st.one_of(
        st.integers(-2, 2),
        st.slices(3),
        st.none(),
        st.just(...),
        index_arrays,
        index_arrays.map(np.ndarray.tolist),
        masks,
    )
    return tuple(draw(st.lists(items, max_size=5)))


@given(shape=SHAPES_WITH_AXES, seed=SEEDS, data=st.data())
def test_indexing_has_correct_values_and_derivatives(shape, seed, data):
    key = data.draw(
        hnp.basic_indices(shape, allow_newaxis=True) | hnp.integer_array_indices(shape) | hnp.arrays(bool, shape)
    )
    assert_op_matches(operator.itemgetter(key), operator.itemgetter(key), *make_inputs(seed, shape))


@pytest.mark.slow
@settings(max_examples=600)
@given(generate_keys())
@example((0, np.array([], np.int64), 2))
def test_mixed_index_tuple_matches_numpy(key):
    array = np.arange(72.0).reshape(3, 4, 2, 3)
    x = make_leaf(array)
    try:
        expected = np.asarray(array[key])
    except IndexError, DeprecationWarning:
        with pytest.raises(IndexError):
            x[key]
        return
    assert_array_equal(run_eager_and_compiled(lambda x: x[key], array), expected, strict=True)
    selection_counts = np.bincount(expected.astype(int).ravel(), minlength=72)
    assert_array_equal(mg.grad(x[key].sum(), x).data.ravel(), selection_counts)


def test_repeated_index_accumulates_gradient():
    assert_array_equal(compute_gradient(lambda x: x[[0, 0, 2]], np.ones(3)), [2, 0, 1])


@pytest.mark.parametrize("index", [mg.tensor([True, False, True]), mg.tensor([0, 2]), np.array([0.0, 2.0])])
def test_float_index_raises(index):
    with pytest.raises(IndexError, match=r"dtype=np\.int64 or dtype=bool"):
        mg.tensor([10.0, 20, 30])[index]


def test_boolean_tensor_indexes_as_mask():
    assert_array_equal(mg.tensor([10.0, 20, 30])[mg.tensor([True, False, True], dtype=bool)].data, [10, 30])
