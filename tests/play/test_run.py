"""Training, seeking, comparing optimizers and divergence, driven through the controller."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.play import timeline
from tests.helpers import assert_same_state
from tests.play.helpers import RecordingController


def test_run_steps_matches_numpy_sgd():
    controller = RecordingController(
        {"data": "curve", "layers": "", "optimizer": "SGD", "batch_size": "8", "seed": "5"}
    )
    X, y = mg.datasets.curve(300, 0.06, seed=5)
    rng = np.random.default_rng(5)
    w, b = (array.item() for array in controller.get_state().weights.values())
    for lr, step_count in ((0.1, 7), (0.02, 30)):
        controller.set_fields({"optimizer.lr": str(lr)})
        controller.run_steps(step_count)
        for _ in range(step_count):
            row_indices = rng.integers(300, size=8)
            residuals = w * X[row_indices, 0] + b - y[row_indices]
            w -= lr * 2 * (residuals * X[row_indices, 0]).mean()
            b -= lr * 2 * residuals.mean()
    expected_loss = ((w * X[:, 0] + b - y) ** 2).mean()
    assert controller.get_trainer_view()["trainingMetrics"]["loss"] == pytest.approx(expected_loss, 1e-5)


def test_seek_restores_exact_state_and_keeps_later_checkpoints_until_training():
    controller = RecordingController()
    for _ in range(5):
        controller.run_steps(10)
    final_state = controller.get_state()
    controller.send_command("seek", step=20)
    controller.set_fields({"optimizer": "SGD"})
    controller.set_fields({"optimizer": "Adam"})  # must restore Adam's m and V
    frame = controller.build_frame()
    assert (frame["step"], frame["checkpointSteps"]) == (20, [0, 10, 20, 30, 40, 50])
    controller.run_steps(30)
    assert controller.build_frame()["checkpointSteps"] == [0, 10, 20, 50]
    assert_same_state(controller.get_state().weights, final_state.weights)


@pytest.mark.parametrize(("max_bytes", "expected_count"), [(timeline.MAX_TIMELINE_BYTES, 150), (100_000, 23), (1, 4)])
def test_timeline_bounds_checkpoint_count_and_spacing(monkeypatch, max_bytes, expected_count):
    monkeypatch.setattr(timeline, "MAX_TIMELINE_BYTES", max_bytes)  # 354 weights, with m and V, take 4,248 bytes
    controller = RecordingController()
    for _ in range(300):
        controller.run_steps(1)
    steps = controller.build_frame()["checkpointSteps"]
    assert (len(steps), steps[0], steps[-1]) == (expected_count, 0, 300)
    assert np.diff(steps).max() < 5 * 300 / expected_count


def test_comparison_uses_same_initial_weights_and_batches():
    controller = RecordingController(
        {"optimizer": "SGD", "optimizer.lr": "0.05", "rival": "ProximalGD", "rival.lr": "0.05"}
    )
    initial_loss = controller.get_state().training_metrics.loss
    controller.run_steps(40)
    assert_same_state(controller.get_state(0).weights, controller.get_state(1).weights, atol=1e-5)
    assert controller.get_state().training_metrics.loss < initial_loss - 0.2


def test_comparison_restarts_on_new_optimizer_and_continues_when_second_is_removed():
    controller = RecordingController({"rival": "Adam"})
    controller.run_steps(5)
    assert [view["name"] for view in controller.build_frame()["trainers"]] == ["Adam 1", "Adam 2"]
    controller.set_fields({"rival": "SGD"})
    assert controller.build_frame()["checkpointSteps"] == [0]
    controller.run_steps(7)
    controller.set_fields({"rival": ""})
    controller.run_steps(1)
    frame = controller.build_frame()
    assert (frame["checkpointSteps"], len(frame["trainers"])) == ([0, 7, 8], 1)


def test_large_initial_loss_is_not_divergence():
    controller = RecordingController({"data": "curve", "start": "huge", "layers": "64 " * 6})
    assert controller.get_state().training_metrics.loss > 1e12
    controller.run_steps(3)
    assert controller.get_state().step == 3


def test_diverging_trainer_stops_at_last_valid_step():
    controller = RecordingController(
        {"data": "curve", "layers": "", "batch_size": "all", "optimizer": "SGD", "optimizer.lr": "2", "rival": "Adam"}
    )
    X, y = mg.datasets.curve(300, 0.06)
    A = np.c_[X, np.ones(300)]
    w = np.array([array.item() for array in controller.get_state().weights.values()])
    losses = []
    for _ in range(20):
        w -= 2 * 2 * A.T @ (A @ w - y) / 300
        losses.append(((A @ w - y) ** 2).mean())
    with np.errstate(all="ignore"):
        controller.send_command("play")
        controller.run_steps(200)
    divergence_step = 1 + int(np.argmax(np.array(losses) > 1e12))
    assert controller.run.checkpoint.records[0].failure.startswith(f"diverged at step {divergence_step}:")
    assert (controller.get_state(0).step, controller.get_state(1).step) == (divergence_step - 1, 200)
    assert controller.is_playing
    assert controller.compute_finding_kinds()[0] == "learning_rate_too_high"
    controller.assert_script_reproduces_run()

    controller.send_command("seek", step=0)
    controller.set_fields({"optimizer.lr": "0.1"})
    controller.run_steps(200)
    least_squares_loss = np.linalg.lstsq(A, y)[1].item() / 300
    assert controller.get_state().training_metrics.loss == pytest.approx(least_squares_loss, rel=1e-4)
