"""Each experiment demonstrates what its description claims."""

import pytest

from minigrad.play.experiments import EXPERIMENTS
from tests.play.helpers import RecordingController


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment_name", "expected_kind", "suggested_changes"),
    [
        ("high_rate", "learning_rate_too_high", {"optimizer.lr": "0.01"}),
        ("low_rate", "learning_rate_too_low", {"optimizer.lr": "0.1"}),
        ("dead_units", "dead_units", {"activation": "leaky_relu"}),
        ("zero_weights", "identical_units", {"start": "random"}),
        ("overfitting", "overfitting", {"points": "2000"}),
        ("no_hidden_layer", "no_better_than_baseline", {"layers": "8"}),
    ],
)
def test_experiment_triggers_finding_and_suggestion_halves_loss(experiment_name, expected_kind, suggested_changes):
    controller = RecordingController(EXPERIMENTS[experiment_name].fields)
    controller.run_steps(1000)
    assert controller.compute_finding_kinds()[:1] == [expected_kind]
    original_loss = controller.get_state().test_metrics.loss
    controller.send_command("seek", step=0)
    controller.set_fields(suggested_changes)
    controller.run_steps(1500)
    assert controller.get_state().test_metrics.loss < original_loss / 2


@pytest.mark.slow
def test_default_config_has_no_findings():
    controller = RecordingController()
    for step_count in (30, 100, 500):
        controller.run_steps(step_count)
        assert controller.compute_finding_kinds() == []


@pytest.mark.parametrize(("experiment_name", "best_index"), [("momentum", 1), ("adam", 0)])
def test_comparison_experiment_has_threefold_loss_difference(experiment_name, best_index):
    controller = RecordingController(EXPERIMENTS[experiment_name].fields)
    controller.run_steps(1000)
    losses = [controller.get_state(trainer_index).test_metrics.loss for trainer_index in (0, 1)]
    assert losses[best_index] < losses[1 - best_index] / 3


def test_eight_experiments_have_question_and_two_sentence_description():
    experiments = [experiment for experiment in EXPERIMENTS.values() if experiment.label]
    assert [experiment.question[-1] for experiment in experiments] == ["?"] * 8
    assert [experiment.description.count(". ") + 1 for experiment in experiments] == [2] * 8
