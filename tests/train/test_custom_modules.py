"""User-defined modules, losses and metrics in `fit`, eager and compiled."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minigrad as mg
from minigrad import explain, nn, optim
from tests.helpers import assert_same_state, fit_model, make_blobs, make_small_mlp


class MaskedLinear(nn.Linear):
    """A layer whose `weight` property samples a new mask in NumPy on every read."""

    weight = property(
        lambda self: self.unmasked_weight * (np.random.default_rng().random(self.unmasked_weight.shape) < 0.5),
        lambda self, value: setattr(self, "unmasked_weight", value),
    )


class ParameterSubclass(nn.Parameter):
    pass


def test_subclass_of_layer_or_parameter_disables_automatic_compilation():
    assert "MaskedLinear is a user-defined class; compile=True" in fit_model(MaskedLinear(4, 3)).eager_reason
    with pytest.raises(mg.CompileError, match="random"):
        fit_model(MaskedLinear(4, 3), compile=True)
    layer = nn.Linear(4, 3)
    layer.bias = ParameterSubclass(layer.bias)
    assert not fit_model(layer).compiled


class WarmupModel(nn.Module):
    def __init__(self):
        self.mlp = make_small_mlp()

    def forward(self, x):
        return self.mlp(x) * (1 if self.epochs_trained > 2 else 0.1 * self.epochs_trained)


def test_forward_that_reads_epochs_trained_matches_eager_when_compiled():
    compiled_model = WarmupModel()
    eager_model = WarmupModel()
    assert fit_model(compiled_model, epochs=4, compile=True).compiled
    assert not fit_model(eager_model, epochs=4, compile=False).compiled
    assert_same_state(compiled_model, eager_model)


def test_compiled_loss_that_reads_step_count_raises():
    model = make_small_mlp()
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(mg.CompileError, match="count of steps"):
        fit_model(model, optimizer=optimizer, loss=lambda p, y: nn.cross_entropy(p, y) * optimizer.steps, compile=True)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8, np.float32, np.float64, bool])
def test_loss_receives_same_target_eager_and_compiled(dtype):
    def compute_loss(prediction, target):
        assert isinstance(target, mg.Tensor if compile else np.ndarray)
        return ((prediction[:, 0] - target / 3 + (target - 1) * 200) ** 2).mean()

    X, y = make_blobs()
    models = []
    for compile in (False, True):
        models.append(make_small_mlp(dtype=np.float32))
        fit_model(models[-1], (X, y.astype(dtype)), loss=compute_loss, compile=compile)
    assert_same_state(*models)


class MultiOutputModel(nn.Module):
    """Adds input noise in training, and returns the logits, a value per row and a scalar penalty."""

    def __init__(self):
        self.mlp = make_small_mlp()

    def forward(self, x):
        logits = self.mlp(x * 2 + mg.randn(x.shape) * self.training)
        return logits, logits.sum(axis=1), (logits**2).mean()


def compute_multi_output_loss(outputs, target):
    return nn.cross_entropy(outputs[0], target) + 0.01 * outputs[2]


@pytest.mark.slow
def test_model_with_tuple_output_trains_predicts_and_reports(compile, tmp_path):
    model = MultiOutputModel()
    X, y = make_blobs(1100)
    options = {"loss": compute_multi_output_loss, "optimizer": optim.Adam(model.parameters(), lr=0.01)}
    history = fit_model(model, (X, y), **options, validation=(X, y), compile=compile)
    outputs = model.predict(X)
    assert type(outputs) is tuple
    assert history.val_loss[-1] < 0.5
    for actual, expected in zip(outputs, model(X), strict=True):
        assert_allclose(actual, expected.data, strict=True)
    explain.report(tmp_path / "report.html", model, X, y, **options, history=history)


def test_uint8_input_does_not_overflow_in_model(compile):
    float64_model = MultiOutputModel()
    uint8_model = MultiOutputModel()
    X, y = make_blobs()
    for model, dtype in ((float64_model, np.float64), (uint8_model, np.uint8)):
        mg.manual_seed(0)
        fit_model(model, ((X > 0).astype(dtype) * 200, y), loss=compute_multi_output_loss, compile=compile)
    assert_same_state(uint8_model, float64_model, atol=1e-5)


def test_resume_restores_metrics_and_random_state(compile, tmp_path):
    X, y = make_blobs(seed=1)
    options = {"loss": compute_multi_output_loss, "validation": (X, y), "compile": compile}
    options["metrics"] = {
        "accuracy": lambda outputs, y: (outputs[0].argmax(axis=1) == y).mean(),
        "row_count": lambda _, y: len(y),
    }
    uninterrupted_model = MultiOutputModel()
    expected_metrics = fit_model(uninterrupted_model, **options, epochs=4).metrics
    assert expected_metrics["accuracy"][-1] == (uninterrupted_model.predict(X)[0].argmax(axis=1) == y).mean()
    assert expected_metrics["row_count"] == [50] * 4
    for seed, epochs in ((0, 2), (9, 4)):
        mg.manual_seed(seed)
        resumed_model = MultiOutputModel()
        history = fit_model(resumed_model, **options, epochs=epochs, checkpoint=tmp_path / "run", resume=True)
    assert history.metrics == expected_metrics
    assert_same_state(resumed_model, uninterrupted_model)


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"metrics": {"a": np.add}}, ValueError, "requires validation"),
        ({"metrics": [np.add], "validation": make_blobs()}, TypeError, "map names to functions"),
        ({"metrics": {"a": lambda p, y: y}, "validation": make_blobs()}, ValueError, "'a' must return a scalar"),
    ],
)
def test_invalid_metrics_raise_without_changing_model(options, error_type, message):
    model = make_small_mlp()
    with pytest.raises(error_type, match=message):
        fit_model(model, **options)
    assert_same_state(model, make_small_mlp())
