"""Learning rate schedules, alone and in `fit`."""

import pickle

import numpy as np
import pytest

from minigrad import optim
from minigrad.optim.schedules import cosine, exponential, inverse_time, step_decay
from tests.helpers import assert_same_state, fit_model, make_blobs, make_small_mlp


@pytest.mark.parametrize(
    ("schedule", "expected_lrs"),
    [
        (step_decay(8, 0.5, every_steps=2), [8, 8, 4, 4, 2]),
        (exponential(8, 0.25, every_steps=2), [8, 4, 2, 1]),
        (inverse_time(12), [12, 6, 4, 3]),
        (inverse_time(12, 1, every_steps=2), [12, 8, 6]),
        (cosine(4, total_steps=3), [4, 3, 1, 0, 0]),
        (cosine(6, total_steps=6, warmup_steps=3, final_lr=2), [2, 4, 6, 6, 5, 3, 2, 2]),
        (cosine(2, total_steps=2, warmup_steps=2), [1, 2, 0]),
    ],
)
def test_schedule_returns_expected_lrs_and_pickles(schedule, expected_lrs):
    assert [schedule(t) for t in range(1, len(expected_lrs) + 1)] == pytest.approx(expected_lrs)
    assert pickle.loads(pickle.dumps(schedule)) == schedule


@pytest.mark.parametrize(
    ("build_schedule", "error", "message"),
    [
        (lambda: cosine(0.1, 100), TypeError, "positional"),
        (lambda: step_decay(0.1, 0.5, 100), TypeError, "positional"),
        (lambda: cosine(0.1, total_steps=0), ValueError, "total_steps"),
        (lambda: cosine(0.1, total_steps=9, warmup_steps=10), ValueError, "at most total_steps, 9, got 10"),
        (lambda: cosine(0.1, total_steps=9, final_lr=1), ValueError, r"final_lr .*\[0, 0.1\], got 1"),
        (lambda: exponential(0.1, 1.5, every_steps=1), ValueError, r"factor .*\(0, 1\], got 1.5"),
        (lambda: inverse_time(-1), ValueError, "lr"),
    ],
)
def test_schedule_rejects_invalid_arguments(build_schedule, error, message):
    with pytest.raises(error, match=message):
        build_schedule()


def test_compiled_epoch_follows_long_schedule():
    models = make_small_mlp(), make_small_mlp()
    for model, compile in zip(models, (True, False), strict=True):
        optimizer = optim.SGD(model.parameters(), lr=cosine(0.1, total_steps=5000, warmup_steps=99))
        fit_model(model, make_blobs(5000), optimizer=optimizer, epochs=1, batch_size=1, compile=compile)
    assert_same_state(*models)


def test_fit_rejects_run_past_end_of_schedule(compile):
    model = make_small_mlp()
    optimizer = optim.SGD(model.parameters(), lr=cosine(0.1, total_steps=12))
    with pytest.raises(ValueError, match=r"zero after step 12.*total_steps=16"):
        fit_model(model, optimizer=optimizer, epochs=4, compile=compile)
    assert_same_state(model, make_small_mlp())
    assert fit_model(model, optimizer=optimizer, epochs=3, callback=lambda _: None, compile=compile).lr[-1] > 0
    with pytest.raises(ValueError, match="12 completed steps"):
        fit_model(model, optimizer=optimizer, epochs=1, compile=compile)
    optimizer.lr = cosine(0.1, total_steps=12, final_lr=0.01)
    assert fit_model(model, optimizer=optimizer, epochs=1, compile=compile).lr == [0.01]


@pytest.mark.parametrize("invalid_lr", [-1, np.nan, np.inf, None])
def test_fit_reports_invalid_lr_from_user_schedule(invalid_lr, compile):
    model = make_small_mlp()
    with pytest.raises(ValueError, match=f"lr at step 3 must be .*got {invalid_lr}"):
        fit_model(
            model, optimizer=optim.SGD(model.parameters(), lr=lambda t: invalid_lr if t == 3 else 0.1), compile=compile
        )
    assert_same_state(model, make_small_mlp())


def test_load_state_dict_resumes_schedule():
    model = make_small_mlp()
    trained_optimizer, loaded_optimizer = (optim.SGD(model.parameters(), lr=inverse_time(0.13)) for _ in range(2))
    fit_model(model, optimizer=trained_optimizer)
    loaded_optimizer.load_state_dict(trained_optimizer.state_dict())
    assert loaded_optimizer.lr == pytest.approx(0.01)
