"""The arguments and results of a compiled function behave as those of the eager function do."""

import collections
import copy
import gc
import math
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minigrad as mg
from minigrad import nn
from minigrad.compiler.cache import MAX_RECORDINGS
from tests.compiler.helpers import ONES, Trainer, X, Y
from tests.helpers import assert_same_state, make_leaf


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x * a if a > 0 else x - a,
        lambda x, a: x * math.exp(a),
        lambda x, a: x * np.exp(a),
        lambda x, a: x * int(a * 3),
        lambda x, a: x * round(a) + a,
        lambda x, a: x * max(a, 0.5),
        lambda x, a: x * a.is_integer(),
        lambda x, a: x * isinstance(a, float) * a,
        lambda x, a: x * {-1.0: 5}.get(a, 2),
        lambda x, a: x * len(f"{a:g}{a}"),
        lambda x, a: x * np.array([a, 1, 2]),
        lambda x, a: x * np.cumsum(ONES * a),
        lambda x, a: x * (a or 7),
        lambda x, a: nn.huber_loss(x, 3 * ONES, delta=abs(a) + 1),
        lambda x, a: mg.where(x > a, x, a).clip(max=a + 1),
    ],
)
def test_float_argument_is_concretized_when_python_reads_it(function):
    x = mg.tensor(ONES)
    compiled_function = mg.compile(function)
    for a in (0.25, -1.0, 0.0, 2.0, 0.25):
        assert_allclose(compiled_function(x, a).data, function(x, a).data, strict=True)


def test_equal_constants_of_different_types_have_separate_recordings():
    function = mg.compile(lambda x, flag: x * len(repr(flag)))
    assert [function(ONES, flag).data[0] for flag in (1, True, 1.0, 0.0, -0.0, "1", None)] == [1, 4, 3, 3, 4, 3, 4]


def test_arguments_and_results_can_be_nested():
    Pair = collections.namedtuple("Pair", "a b")

    @mg.compile
    def process_batch(batch, *, layer):
        a, b = batch["pair"]
        c = batch["rest"][0]
        return {"sum": layer(a + b), "parts": [Pair(c > 0, None), (c.argmax(),)]}

    batch = {"pair": Pair(ONES, mg.tensor(-2 * ONES)), "rest": [np.array([0, 5])]}
    result = process_batch(batch, layer=nn.LeakyReLU(0.5))
    assert_array_equal(result["sum"].data, -0.5)
    assert_array_equal(result["parts"][0].a.data, np.array([False, True]), strict=True)
    assert (result["parts"][0].b, result["parts"][1][0].item()) == (None, 1)


@pytest.mark.parametrize(
    "convert_layout",
    [
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: a.astype(">f8"),
    ],
)
def test_result_is_independent_of_memory_layout(convert_layout):
    captured_array = convert_layout(X)
    function = mg.compile(lambda x: mg.tensor(x) * captured_array + captured_array.T.T)
    assert_array_equal(function(convert_layout(X)).data, X * X + X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, np.uint8, bool])
@pytest.mark.parametrize(
    "function",
    [
        lambda a: a / 3,
        lambda a: a * 200 + a * 100,
        lambda a: 1.5 - a,
        lambda a: a**3,
        lambda a: a * np.float32([1, 2, 3]),
        lambda a: np.arange(3) - a,
        lambda a: a[:, None] * a,
        lambda a: (a > 0) & ~(a == 2),
        lambda a: a.sum() / 2 + a.mean(),
        lambda a: a[::-1].reshape(1, 3).T.astype(np.float32),
    ],
)
def test_array_tracer_matches_numpy(function, dtype):
    array = np.array([0, 1, 2]).astype(dtype)
    assert_allclose(mg.compile(function)(array).data, np.asarray(function(array)), strict=True)


def test_later_call_does_not_overwrite_results_or_gradients():
    trainer = Trainer()
    step = mg.compile(lambda x, y: (trainer.step(x, y), trainer.model[0].weight, x))
    first_results = step(X, Y)
    first_grad = trainer.model[0].weight.grad
    expected_results = [result.data.copy() for result in first_results]
    expected_grad = copy.deepcopy(first_grad)
    step(X, Y)
    step(-X, Y)
    assert_same_state(dict(enumerate(result.data for result in first_results)), dict(enumerate(expected_results)))
    assert_array_equal(first_grad, expected_grad)


@pytest.mark.parametrize("differentiate", [lambda y, w: y.backward(), mg.grad])
def test_gradient_across_compiled_boundary_raises(differentiate):
    w = make_leaf(ONES)
    with pytest.raises(mg.CompileError, match="into or out of"):
        differentiate((mg.compile(lambda x: x * w)(ONES) * w).sum(), w)
    with pytest.raises(mg.CompileError, match="into or out of"):
        mg.compile(lambda h: differentiate((h * w).sum(), w))(w * 2)
    assert w.grad is None
    assert_array_equal(mg.compile(lambda h: mg.grad((h * h).sum(), h))(w * 2).data, 4)


def test_tensor_argument_receives_gradient_and_updates():
    @mg.compile
    def apply_gradient_step(w):
        (w * w).sum().backward()
        w.data -= 0.25 * w.grad

    for initial_value in (1.0, 4.0, 2.0, 8.0, 16.0):  # enough calls to reach the fast path
        w = make_leaf([initial_value])
        apply_gradient_step(w)
        apply_gradient_step(w)
        assert (w.data, w.grad) == (-0.25 * initial_value, 3 * initial_value)


def test_argument_that_is_also_captured_keeps_identity():
    w = make_leaf([3.0])
    other = make_leaf([5.0])
    function = mg.compile(lambda a, b: mg.grad((a * b * w).sum(), a))
    for a, b, expected in [(other, other, 30), (w, other, 30), (w, w, 27), (other, w, 9), (other, make_leaf([2.0]), 6)]:
        assert function(a, b).item() == expected


def test_argument_that_is_ancestor_of_captured_tensor_keeps_identity():
    w = make_leaf(3.0)
    twice_w = w * 2
    function = mg.compile(lambda a: mg.grad(a * twice_w, a))
    assert [function(a).item() for a in (make_leaf(1.0), w, make_leaf(1.0))] == [6, 12, 6]


@pytest.mark.slow
def test_evicted_recordings_release_their_arguments():
    @mg.compile
    def halve_weight(layer):
        layer.weight.data = layer.weight.data / 2

    weight_refs = []
    for _ in range(3 * MAX_RECORDINGS):
        layer = nn.Linear(1, 1)
        halve_weight(layer)
        weight_refs.append(weakref.ref(layer.weight))
    gc.collect()
    assert [weight_ref() for weight_ref in weight_refs[:MAX_RECORDINGS]] == [None] * MAX_RECORDINGS


def test_array_argument_can_be_updated_in_place():
    @mg.compile
    def update_array(a):
        view = a[:1]
        view *= 2
        a[a < 0] = 9

    vector = np.array([1.0, -1.0])
    matrix = np.ones((3, 2))
    update_array(vector)
    update_array(vector)
    update_array.scan(matrix)
    assert (vector.tolist(), matrix.tolist()) == ([4, 9], [[2, 1]] * 3)
    with pytest.raises(mg.CompileError, match="shares memory"):
        mg.compile(lambda a, b: (a.__iadd__(1), b + 1))(vector, vector[:])
