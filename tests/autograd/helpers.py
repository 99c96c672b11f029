"""Input generators and assertions that the tests of the built-in ops have in common."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from tests.helpers import make_leaf

SHAPES_WITH_AXES = hnp.array_shapes(min_dims=1, max_dims=4, max_side=3)
SEEDS = st.integers(0, 2**32)


def make_inputs(seed, *shapes, positive=False):
    """Return one array per shape.

    No element is close to another, to 0 or to ±1, so no finite difference crosses a non-differentiable point.
    """
    rng = np.random.default_rng(seed)
    sizes = [int(np.prod(shape)) for shape in shapes]
    values = rng.permutation(np.linspace(0.2003, 2.1, sum(sizes)))
    if not positive:
        values *= rng.choice([-1, 1], len(values))
    segments = np.split(values, np.cumsum(sizes)[:-1])
    return [segment.reshape(shape) for segment, shape in zip(segments, shapes, strict=True)]


def assert_op_matches(function, reference, *inputs):
    """Compare `function` with `reference`, in every execution mode, and check its first and second derivatives."""
    result = function(*map(mg.tensor, inputs))
    assert_allclose(result.data, reference(*inputs), rtol=1e-12, atol=1e-14, strict=True)
    assert_array_equal(mg.compile(function)(*map(mg.tensor, inputs)).data, result.data, strict=True)
    assert mg.gradcheck(function, *inputs)
    assert_reference_mode_matches(function, inputs)
    if result.size <= 16:
        # A linear op has a zero Hessian, so `sin` is needed to exercise the derivative of its backward rule.
        assert mg.gradcheck(lambda *leaves: function(*leaves).sin(), *inputs, order=2, atol=1e-7)


def assert_reference_mode_matches(function, inputs):
    """Compare the value and the gradients of `function` in reference mode with those in the default mode."""

    def compute_value_and_grads():
        leaves = [make_leaf(x) for x in inputs]
        output = function(*leaves)
        output.backward(np.linspace(1, 2, output.size).reshape(output.shape))
        return [output.data, *(x.grad for x in leaves)]

    actual_arrays = mg.reference_mode()(compute_value_and_grads)()
    for actual, expected in zip(actual_arrays, compute_value_and_grads(), strict=True):
        assert_allclose(actual, expected, rtol=1e-11, atol=1e-13, strict=True)


def run_eager_and_compiled(function, *arrays):
    """Return the eager result of `function` on `arrays`, after asserting that the compiled result is equal."""
    tensors = [mg.tensor(array, dtype=array.dtype) for array in arrays]
    result = np.asarray(function(*tensors))
    assert_array_equal(mg.compile(function)(*tensors).data, result, strict=True)
    return result


def compute_gradient(f, x):
    """Return the gradient of `f(x).sum()` at `x`."""
    return mg.value_and_grad(lambda x: f(x).sum())(x)[1]
