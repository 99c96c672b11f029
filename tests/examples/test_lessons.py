"""Check that each lesson runs, saves its figure, and demonstrates the effect that it describes."""

import itertools
import re
import runpy
import time
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from minigrad import nn, optim
from tests.helpers import PROJECT_ROOT

LESSONS = {path.stem[3:]: path for path in sorted(PROJECT_ROOT.glob("examples/lessons/*.py"))}
TESTED_LESSONS = {"engine"}  # lesson 0 saves no figure, so its tests do not call `use_lesson`

plt.switch_backend("agg")


def use_lesson(name):
    """Return a test decorator that selects the lesson for the `lesson` fixture."""
    TESTED_LESSONS.add(name)
    return pytest.mark.parametrize("lesson", [name], indirect=True)


@pytest.fixture
def lesson(request, tmp_path, monkeypatch, capsys):
    """The global variables of the lesson selected by `use_lesson`, after it has run."""
    name = request.param
    monkeypatch.chdir(tmp_path)
    variables = runpy.run_path(str(LESSONS[name]))
    plt.close("all")
    assert plt.imread(f"{name}.png").std() > 0
    assert capsys.readouterr().out
    return SimpleNamespace(**variables)


def test_every_lesson_is_tested_and_documented():
    page_text = (PROJECT_ROOT / "docs" / "tutorial/lessons.md").read_text("utf-8")
    for name, path in LESSONS.items():
        assert name in TESTED_LESSONS
        assert path.name in page_text
        assert f"pictures/{name}.png" in page_text or name == "engine"


@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.integers(0, 1000))
def test_engine_matches_minigrad(sizes, seed):
    engine = SimpleNamespace(**runpy.run_path(LESSONS["engine"]))
    rng = np.random.default_rng(seed)
    engine_model = engine.MLP(sizes, rng)
    model = nn.MLP(sizes, dtype=np.float64)
    engine_parameters = itertools.chain(*zip(engine_model.weights, engine_model.biases, strict=True))
    pairs = list(zip(model.parameters(), engine_parameters, strict=True))
    for parameter, engine_parameter in pairs:
        parameter.data = engine_parameter.data.T
    optimizers = (
        optim.Adam(model.parameters(), lr=0.01),
        engine.Adam([engine_parameter for _, engine_parameter in pairs], lr=0.01),
    )
    for _ in range(10):
        X = rng.normal(size=(5, sizes[0]))
        labels = rng.integers(sizes[-1], size=5)
        losses = nn.cross_entropy(model(X), labels), engine.cross_entropy(engine_model(engine.Tensor(X)), labels)
        for optimizer, loss in zip(optimizers, losses, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        assert losses[0].data == approx(losses[1].data, rel=1e-9)
        for parameter, engine_parameter in pairs:
            np.testing.assert_allclose(parameter.grad, engine_parameter.grad.T, atol=1e-9)
            np.testing.assert_allclose(parameter.data, engine_parameter.data.T, atol=1e-7)


def test_engine_is_short_imports_only_numpy_and_prints_documented_output(capsys):
    source = LESSONS["engine"].read_text("utf-8")
    assert len(source.splitlines()) < 130
    assert re.findall(r"(?m)^(?:from|import) (\w+)", source) == ["itertools", "numpy"]
    runpy.run_path(LESSONS["engine"], run_name="__main__")
    assert f"```text\n{capsys.readouterr().out}```" in (PROJECT_ROOT / "docs" / "tutorial/lessons.md").read_text(
        "utf-8"
    )


@pytest.mark.slow
@use_lesson("broken_loops")
def test_broken_loops_reports_documented_findings(lesson):
    (baseline_watch, accuracy), *faulty_runs = lesson.runs.values()
    documented_kinds = re.findall(
        r"(?m)\| `(\w+)` \|$", (PROJECT_ROOT / "docs" / "tutorial/lessons.md").read_text("utf-8")
    )
    assert (baseline_watch.findings, accuracy > 0.95) == ([], True)
    assert [watch.findings[0].kind for watch, _ in faulty_runs] == documented_kinds
    assert min(lesson.runs["softmax twice"][0].losses.values()) > np.log(1 + 9 / np.e) > 1.46


@pytest.mark.slow
@use_lesson("own_kernel")
def test_own_kernel_passes_checks_and_corrects_bias(lesson):
    assert lesson.report.passed
    uncorrected_norm, corrected_norm = (history.layers["2"].update_norm[0] for history in lesson.histories.values())
    assert uncorrected_norm / corrected_norm == approx(1000**0.5, rel=0.01)
    assert lesson.histories["custom kernel"].loss[-1] < 0.3


@use_lesson("backpropagation")
def test_backpropagation_gradients_agree(lesson):
    assert lesson.analytic_grad == approx(lesson.autograd_grad) == lesson.numerical_grad
    assert lesson.compute_loss(lesson.updated_w) < lesson.loss


@use_lesson("linear_regression")
def test_linear_regression_matches_closed_form(lesson):
    assert lesson.result.x == approx(np.polyfit(lesson.x, lesson.y, 1)[::-1], abs=1e-4) == lesson.closed_form_theta


@use_lesson("line_search")
def test_line_search_converges_with_orthogonal_steps(lesson):
    assert (
        len(lesson.evaluations["parabolic"])
        < len(lesson.evaluations["fibonacci"])
        <= len(lesson.evaluations["golden_section"])
    )
    assert [etas[-1] for etas in lesson.evaluations.values()] == approx([np.log(3)] * 3, abs=1e-5)
    assert lesson.angles == approx(90, abs=0.01)


@pytest.mark.slow
@use_lesson("learning_rate")
def test_learning_rate_limits_match_theory(lesson):
    assert lesson.error_factors == approx({lr: 1 - 4 * lr for lr in (0.02, 0.2, 0.45, 0.52)})
    assert lesson.measured_limits == approx({"SGD": 2 / 4, "Momentum": 3.8 / 4, "NAG": 3.8 / 2.8 / 4}, rel=0.01)


@use_lesson("batch_size")
def test_batch_size_trades_speed_for_noise(lesson):
    batch_errors, mini_batch_errors, stochastic_errors, decay_errors = lesson.errors.values()
    assert stochastic_errors[1] < mini_batch_errors[1] < batch_errors[1]
    assert np.mean(stochastic_errors[-20:]) > np.mean(stochastic_errors[1:21]) / 2  # the error has plateaued
    assert max(batch_errors[-1], decay_errors[-1]) < min(mini_batch_errors[-20:]) < min(stochastic_errors[-20:])
    assert lesson.accuracies["sorted"] < 0.5 < 0.85 < lesson.accuracies["shuffled"]
    assert lesson.last_class_fractions["sorted"] > 0.5


@use_lesson("momentum")
def test_momentum_damps_oscillation_and_escapes_local_minimum(lesson):
    step_counts = {name: result.nit for name, result in lesson.quadratic_results.items()}
    assert step_counts["SGD"] > 3 * max(step_counts["Momentum"], step_counts["NAG"])
    assert lesson.y_path_lengths["SGD"] > 5 * lesson.y_path_lengths["Momentum"] > 25 * lesson.y_path_lengths["NAG"]
    assert [result.x for result in lesson.nonconvex_results.values()] == approx([-1.9, 0], abs=0.05)


@use_lesson("saddle")
def test_saddle_escape_takes_documented_step_counts(lesson):
    assert lesson.step_counts == {"SGD": 1389, "Momentum": 226, "Adam": 77, "RMSprop": 17}


@pytest.mark.slow
@use_lesson("adagrad")
def test_adagrad_fits_sparse_features_but_stalls(lesson):
    assert min(lesson.weight_errors["Adagrad"]) < 0.7 * min(lesson.weight_errors["SGD"])
    # The best learning rate of each optimizer is in the interior of its search range.
    assert all(0 < np.argmin(errors) < len(errors) - 1 for errors in lesson.weight_errors.values())
    assert lesson.tracking_errors["Adagrad"] > 10 * lesson.tracking_errors["RMSprop"]


@use_lesson("adadelta")
def test_adadelta_is_invariant_to_units(lesson):
    adadelta = lesson.distances["Adadelta"]
    rmsprop = lesson.distances["RMSprop"]
    assert adadelta["millimeters"] == approx(adadelta["meters"])
    assert max(adadelta["meters"][-1], rmsprop["meters"][-1]) < 0.05
    assert min(rmsprop["millimeters"][-1], adadelta["millimeters, with unscaled eps"][-1]) > 0.99


@pytest.mark.slow
@use_lesson("adam")
def test_adam_step_size_equals_lr(lesson):
    assert np.array(lesson.first_steps["Adam"]) == approx(0.001, rel=1e-3)
    assert np.array(lesson.first_steps["SGD"]) == approx(0.001 * lesson.gradients)
    assert lesson.corrected_steps == approx(1)
    assert lesson.uncorrected_steps[[0, 11]] == approx([3.16, 6.57], abs=0.005)


@pytest.mark.slow
@use_lesson("is_adam_best")
def test_is_adam_best_shows_failure_modes(lesson):
    assert [path[-1] for path in lesson.periodic_paths.values()] == approx([1, -1], abs=0.05)
    max_distances = {name: distances[-500:].max() for name, distances in lesson.distances.items()}
    assert max_distances["SGD"] < 1e-30 < 1e-4 < min(max_distances["Adam"], max_distances["Adadelta"])
    assert np.median(lesson.test_accuracies["SGD"]) > np.median(lesson.test_accuracies["Adam"]) - 1 > 95


@use_lesson("sparsity")
def test_sparsity_zeroes_irrelevant_weights(lesson):
    assert np.flatnonzero(lesson.results["ProximalGD"].x).tolist() == [0, 1, 2, 3, 4]
    assert lesson.results["SGD"].x.all()


@pytest.mark.slow
@use_lesson("muon")
def test_muon_increases_update_rank_and_lowers_loss(lesson):
    effective_ranks = {name: (values > 0.25).sum() for name, values in lesson.spectra.items()}
    assert max(effective_ranks["Adam"], effective_ranks["Muon, ns_steps=0"]) < 16 < 40 < effective_ranks["Muon"]
    assert 3 * lesson.losses["Muon"][-1] < min(lesson.losses["Adam"][-1], lesson.losses["Muon, ns_steps=0"][-1])
    assert np.ptp(list(lesson.accuracies.values())) < 0.02


@pytest.fixture
def _fake_clock(monkeypatch):
    """Advance `time.monotonic` by 0.1 s per call, so that the results do not depend on the machine's speed."""
    monkeypatch.setattr(time, "monotonic", itertools.count(step=0.1).__next__)


@pytest.mark.slow
@pytest.mark.usefixtures("_fake_clock")
@use_lesson("digits_of_accuracy")
def test_digits_of_accuracy_ranks_soap_above_adam(lesson):
    assert min(lesson.median_digits.values()) > 2
    assert lesson.median_digits["SOAP", 1] > lesson.median_digits["Adam", 1] + 0.5


@pytest.mark.slow
@use_lesson("mistakes")
def test_mistakes_produce_expected_paths(lesson):
    incorrect_paths, correct_paths = np.array(list(lesson.paths.values())).transpose(1, 0, 2)
    assert 1 - incorrect_paths[:, 1] == approx([1e-5, 1e-5, 3.16e-3, 1e6, 1e8, 0.1, 1.3, 2.1], rel=0.02)
    assert 1 - correct_paths[:, 1] == approx([1e-3, 1e-3, 1e-3, 0.1, 0.01, 0.01, 1.3, 0.1], rel=0.02)
    assert (abs(incorrect_paths[-2:, -1]) > 1).all()  # the last two diverge
    assert (abs(correct_paths[:, -1]) < 1).all()
    assert lesson.compute_incorrect_nag_path(lr=0.1)[2] == approx(0.73)
