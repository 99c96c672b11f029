"""The accuracy, options and input validation of `tabular.train`."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_friedman1

import minigrad as mg
from minigrad import optim, tabular
from minigrad.tabular.training import members
from tests.helpers import HeavyBall, make_bird_table
from tests.tabular.helpers import compute_rms, make_normal_table, train_medium, train_small


@pytest.mark.slow
def test_regression_error_approaches_noise_level():
    # A linear model has an RMSE of 2.6 on this data set.
    X, y = make_friedman1(3000, noise=1, random_state=0)
    table = pd.DataFrame(X).assign(y=1e6 + 1000 * y)
    model = tabular.train(table[:2000], "y")
    assert compute_rms(model.predict(table[2000:]) - table.y[2000:]) < 1200
    assert model.validation.value == pytest.approx(1100, rel=0.1)
    assert model.validation.baseline == pytest.approx(table.y[:2000].std(ddof=0))


@pytest.mark.slow
def test_regression_fits_noiseless_function_precisely(rng):
    table = pd.DataFrame(rng.uniform(-1, 1, (4000, 5)), columns=list("abcde")).eval("y = sin(3*a)*b + c*c + exp(d*e)")
    errors = tabular.train(table[:3000], "y", folds=4).predict(table[3000:]) - table.y[3000:]
    assert compute_rms(errors) < 0.005 * table.y.std()


def test_count_predictions_are_unbiased_and_ambiguous_name_requires_task(rng):
    table = make_normal_table(rng, 6000).assign(claims=lambda table: rng.poisson(0.3 * np.exp(table.a / 2)))
    predictions = train_medium(table[:3000], "claims", epochs=8).predict(table[3000:])
    assert predictions.min() >= 0
    assert predictions.mean() == pytest.approx(0.34, rel=0.1)
    assert compute_rms(predictions - 0.3 * np.exp(table.a[3000:] / 2)) < 0.06
    with pytest.raises(ValueError, match=r"from 0 to \d.*--task regression.*--task classification"):
        tabular.train(table.rename(columns={"claims": "y"}), "y")


@pytest.mark.slow
def test_heavy_tailed_predictions_are_positive_and_near_conditional_mean(rng):
    table = make_normal_table(rng, 4000)
    conditional_mean = np.exp(11 + table.a + 0.7 * table.b + 0.5 * table.c)
    table["price"] = conditional_mean * rng.lognormal(-0.045, 0.3, 4000)
    predictions = tabular.train(table[:3000], "price").predict(table[3000:])
    assert predictions.min() > 0
    assert compute_rms(predictions - table.price[3000:]) < 1.2 * compute_rms((conditional_mean - table.price)[3000:])


@pytest.mark.slow
@pytest.mark.parametrize("magnitude", [1e-300, 1, 1e300])
def test_train_handles_extreme_magnitudes_and_constant_target(rng, magnitude):
    table = make_normal_table(rng, 60, "ab").eval("y = 2 * a") * magnitude
    with warnings.catch_warnings(action="error"):
        model = train_medium(table, "y")
        constant_model = train_medium(table.assign(y=magnitude), "y", task="regression", epochs=2)
    assert compute_rms(model.predict(table) / magnitude - table.y / magnitude) < 0.3
    constant_outputs = [constant_model.predict(table), *constant_model.predict_interval(table)]
    np.testing.assert_allclose(constant_outputs, magnitude, rtol=1e-6)


def test_train_handles_singleton_class_and_tiny_table():
    table = make_bird_table()
    table.loc[0, "kind"] = "dodo"
    model = train_small(table, "kind")
    assert "dodo" in model.classes
    assert model.validation.rows == 119
    assert "single row" in str(model)
    tiny_model = tabular.train(table[:5], "kind")
    assert "too small to split" in str(tiny_model)
    assert tiny_model.predict(table[:5]).tolist() == table.kind[:5].tolist()


@pytest.mark.slow
def test_class_weight_shifts_decision_boundary_but_not_probabilities(rng):
    y = rng.random(4000) < 0.04
    table = pd.DataFrame({"x": rng.normal(size=4000) + 2 * y, "y": y})
    grid = pd.DataFrame({"x": np.arange(-10, 40) / 10})
    # The log-odds are log(0.04/0.96) + 2x − 2. The boundary is where the log ratio of the weights cancels them.
    for class_weight, expected_boundary in [(None, 2.59), ("balanced", 1), ({True: 24}, 1), ({"False": 0.2}, 1.78)]:
        model = train_small(table, "y", class_weight=class_weight)
        assert grid.x[model.predict(grid).argmax()] == pytest.approx(expected_boundary, abs=0.35)
        assert model.predict_proba(table)[:, 1].mean() == pytest.approx(y.mean(), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [*optim.rules(), HeavyBall])
def test_every_optimizer_converges_at_default_learning_rate(optimizer):
    score = tabular.train(make_bird_table(300), "mass", optimizer=optimizer, folds=2, epochs=40).validation
    assert score.value < score.baseline / 4


def test_layers_option_applies_to_every_member():
    (target_model,) = train_small(make_bird_table(), "kind", layers=[7, 5]).target_models
    assert {tuple(member.layer_sizes[1:]) for member in target_model.predictor.ensemble.members} == {(7, 5, 3)}


def test_batch_size_and_epochs_are_passed_to_fit(monkeypatch):
    batch_sizes = set()
    epoch_counts = set()

    def record_fit_call(*arguments, **options):
        batch_sizes.add(options["batch_size"])
        epoch_counts.add(options["epochs"])
        return mg.fit(*arguments, **options)

    monkeypatch.setattr(members, "fit", record_fit_call)
    train_small(make_bird_table(), "kind", batch_size=7)
    assert batch_sizes == {7}
    assert max(epoch_counts) == 8


def test_divergence_error_suggests_lower_learning_rate():
    with pytest.raises(mg.DivergenceError, match="Lower the learning rate"):
        tabular.train(make_bird_table(), "mass", lr=1e30)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (make_bird_table(), {"target": "knid"}, "no column 'knid'.*'kind'"),
        (make_bird_table(), {"ignore": ["wings"]}, "no column 'wings'"),
        (make_bird_table(), {"task": "ranking"}, "task must be"),
        (make_bird_table(), {"task": "regression"}, "row 0, column 'kind'.*not a number"),
        (make_bird_table(), {"class_weight": {"dodo": 2}}, "dodo"),
        (make_bird_table(), {"target": "mass", "class_weight": "balanced"}, "regression"),
        (make_bird_table(), {"layers": [0]}, "layers"),
        (make_bird_table(), {"layers": [10**5, 10**5]}, "50,000,000 weights"),
        (make_bird_table(), {"loss": "mse"}, "cross_entropy"),
        (make_bird_table()[:0], {}, "no rows"),
        (make_bird_table().assign(kind="auk"), {}, "only one class"),
        (make_bird_table()[["kind"]], {}, "no usable feature column"),
        (make_bird_table(1500).assign(kind=lambda table: "k" + table.index.astype(str)), {}, "1,000 classes"),
    ],
)
def test_train_rejects_invalid_input(table, options, message):
    with pytest.raises(ValueError, match=message):
        tabular.train(table, **{"target": "kind"} | options)


def test_train_suggests_correction_for_misspelled_keyword():
    with pytest.raises(TypeError, match="no keyword 'groups'; did you mean group"):
        tabular.train(make_bird_table(), "kind", groups="island")
