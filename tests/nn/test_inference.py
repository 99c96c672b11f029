"""`predict` and validation evaluate in chunks, with the same results as for the full batch."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from minigrad import nn
from tests.helpers import assert_same_state, fit_model, make_blobs, make_small_mlp


class TransformedInputModel(nn.Module):
    """An MLP whose input first passes through `transform`, which may combine rows."""

    def __init__(self, transform):
        self.mlp = make_small_mlp()
        self.transform = transform

    def forward(self, x):
        return self.mlp(self.transform(x))


def build_batch_statistics_model():
    norm = nn.BatchNorm1d(4, track_running_stats=False, dtype=np.float64)
    return nn.Sequential(norm, make_small_mlp())


MODEL_BUILDERS = {
    "batch statistics": build_batch_statistics_model,
    "mean subtraction": lambda: TransformedInputModel(lambda x: x - x.mean(axis=0)),
    "division by maximum": lambda: TransformedInputModel(lambda x: x / x.max()),
    "cumulative sum": lambda: TransformedInputModel(lambda x: x.cumsum(axis=0) / 100),
    "attention across rows": lambda: TransformedInputModel(lambda x: (x @ x.T).softmax() @ x),
    "independent rows": lambda: TransformedInputModel(lambda x: x),
}


def test_predict_uses_eval_mode_and_preserves_state():
    model = make_small_mlp(dropout=0.5, norm="batch")
    X, _ = make_blobs(1500)
    initial_state = model.state_dict()
    prediction = model.predict(X)
    assert all(module.training for module in model.modules())
    assert_same_state(model, initial_state)
    assert_allclose(prediction, model.eval()(X).data, atol=1e-14, strict=True)
    assert model.predict(X[:0]).shape == (0, 3)


@pytest.mark.parametrize("row_count", [512, 513, 1024, 1025])
@pytest.mark.parametrize("name", MODEL_BUILDERS)
def test_predict_and_validation_match_full_batch(name, row_count):
    model = MODEL_BUILDERS[name]()
    X, y = make_blobs(row_count, seed=1)
    history = fit_model(model, validation=(X, y), epochs=1)
    full_batch_output = model(X)
    assert_allclose(model.predict(X), full_batch_output.data, rtol=0, atol=1e-12)
    assert history.val_loss == pytest.approx([nn.cross_entropy(full_batch_output, y).item()], rel=1e-12)


def test_predict_uses_full_batch_if_model_requires_all_rows(rng):
    X, _ = make_blobs(600)
    adjacency_matrix = rng.random((600, 600))
    model = TransformedInputModel(lambda x: adjacency_matrix @ x)
    assert_array_equal(model.predict(X), model(X).data)


@given(st.integers(500, 1600), st.integers(1, 70), st.sampled_from([np.float32, np.float64]))
def test_predict_evaluates_independent_rows_in_chunks(row_count, width, dtype):
    batch_sizes = []
    X = make_blobs(row_count)[0]
    model = TransformedInputModel(lambda x: batch_sizes.append(len(x)) or x)
    model.mlp = nn.MLP([4, width, width], "tanh", norm="layer", seed=0, dtype=dtype)
    prediction = model.predict(X)
    assert max(batch_sizes) <= 512
    assert_allclose(prediction, model(X).data, atol=1e-5)


def test_predict_does_not_allocate_hidden_layer_for_all_rows():
    model = nn.MLP([2, 256, 1])
    X = np.ones((50_000, 2), np.float32)
    model.predict(X[:1])
    tracemalloc.start()
    model.predict(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(X) * 256 * 4 / 10


def test_predict_peak_memory_is_bounded_for_float64_input():
    model = nn.MLP([4, 512, 1])
    X = make_blobs(50_000)[0]
    model.predict(X[:600])
    tracemalloc.start()
    model.predict(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50_000 * 512 * 4 / 10


def test_predict_uses_full_batch_if_output_width_depends_on_row_count():
    class Gram(nn.Module):
        def forward(self, x):
            return x @ x.T

    X = make_blobs(600)[0]
    assert_allclose(Gram().predict(X), X @ X.T, atol=1e-12)
