"""`predict` uses evaluation mode in its own thread, without changing the mode of other threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad import nn
from tests.helpers import assert_same_state, fit_model, make_blobs, make_small_mlp

X = make_blobs(16)[0]
TIMEOUT_SECONDS = 60


class CallbackLayer(nn.Module):
    """Calls `callback` in the middle of the forward pass."""

    def __init__(self, callback):
        self.callback = callback

    def forward(self, x):
        self.callback()
        return x


def test_predict_stays_in_evaluation_mode_after_concurrent_call_returns():
    first_entered, second_entered, first_returned = (threading.Event() for _ in range(3))

    def synchronize_threads():
        is_second_call = first_entered.is_set()
        (second_entered if is_second_call else first_entered).set()
        assert (first_returned if is_second_call else second_entered).wait(TIMEOUT_SECONDS)

    layers = make_small_mlp(dropout=0.5, norm="batch")
    expected = layers.predict(X)
    model = nn.Sequential(CallbackLayer(synchronize_threads), layers)
    with ThreadPoolExecutor(2) as pool:
        first_future = pool.submit(model.predict, X)
        assert first_entered.wait(TIMEOUT_SECONDS)
        second_future = pool.submit(model.predict, X)
        assert_array_equal(first_future.result(), expected)
        first_returned.set()
        assert_array_equal(second_future.result(), expected)
    assert layers[1].num_batches_tracked == 0
    assert all(module.training for module in model.modules())


def test_predict_does_not_affect_training_in_another_thread():
    def train_in_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fit_model, layers).result()

    layers, reference_model = (make_small_mlp(dropout=0.5, norm="batch") for _ in range(2))
    fit_model(reference_model)
    actual = nn.Sequential(CallbackLayer(train_in_thread), layers).predict(X)
    assert_same_state(layers, reference_model)
    assert_array_equal(actual, reference_model.predict(X))


def test_other_threads_see_training_mode_during_predict():
    def read_modes():
        with ThreadPoolExecutor(1) as pool:
            modes.extend([model.training, pool.submit(getattr, model, "training").result()])

    modes = []
    model = CallbackLayer(read_modes)
    model.predict(X)
    assert modes == [False, True]


class MonteCarloDropout(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].train()
        return self


def test_predict_honors_overridden_train():
    assert (MonteCarloDropout(nn.Dropout(0.5)).predict(X) == 0).any()


class OffsetInTraining(nn.Module):
    offset = 1.0

    def train(self, mode=True):
        self.offset = float(mode)
        return super().train(mode)

    def forward(self, x):
        threading.Event().wait(0.001)  # lets another thread run
        return x + self.offset


def test_attributes_set_by_overridden_train_are_restored():
    model = nn.Sequential(OffsetInTraining())
    with ThreadPoolExecutor(4) as pool:
        for prediction in pool.map(model.predict, [X] * 20):
            assert_array_equal(prediction, X)
    assert_array_equal(model(X).data, X + 1)


def test_mode_is_restored_if_subclass_shadows_training():
    class ClassLevelFlag(nn.Dropout):
        training = True

    layer = ClassLevelFlag(0.5)
    assert_array_equal(layer.predict(X), X)
    assert layer.training


class CompiledForward(nn.Module):
    def __init__(self):
        self.dropout = nn.Dropout(1.0)

    @mg.compile
    def forward(self, x):
        return self.dropout(x)


def test_compiled_forward_follows_thread_local_mode():
    model = CompiledForward()
    for _ in range(6):  # enough calls for the generated call path
        with mg.no_grad():
            assert not model(X).data.any()
        assert_array_equal(model.predict(X), X)
        with model.use_eval_mode():
            assert not model.train()(X).data.any()
    assert CompiledForward.forward.recordings == 3


def test_compiled_step_can_call_predict():
    model = make_small_mlp(dropout=0.5)
    step = mg.compile(lambda x: (model.predict(x), model(x)))
    for _ in range(5):
        eval_output, training_output = step(X)
        assert_array_equal(eval_output.data, model.predict(X))
        assert not np.allclose(training_output.data, eval_output.data)
    assert step.recordings == 1


def test_error_in_predict_leaves_mode_unchanged():
    model = make_small_mlp()
    with pytest.raises(ValueError, match="shape"):
        model.predict(np.ones((2, 5)))
    assert model.training
