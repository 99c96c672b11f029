"""With `compile=True`, user-defined code gives the eager result, or raises an error that names the cause."""

import functools
import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from tests.helpers import assert_same_state, fit_model, make_blobs, make_small_mlp


class UserModel(nn.Module):
    """Two linear layers, with the function `transform(model, h)` applied to the hidden activations `h`."""

    def __init__(self, transform):
        self.input_layer = nn.Linear(4, 6, seed=0, dtype=np.float64)
        self.hidden_layer = nn.Linear(6, 6, seed=0, dtype=np.float64)
        self.output_layer = nn.Linear(6, 3, seed=0, dtype=np.float64)
        self.gate = nn.Parameter(0.5)
        self.transform = transform
        self.call_counter = itertools.count(1)
        self.rng = np.random.default_rng(0)

    def forward(self, x):
        return self.output_layer(self.transform(self, self.input_layer(x).tanh()))


class Softplus(mg.Unary):
    @staticmethod
    def value(x):
        return np.log1p(np.exp(x))

    @staticmethod
    def slope(x, y):
        return 1 - np.exp(-y)


class Double(mg.Op):
    def forward(self, x):
        return 2 * x

    def backward(self, grad, x):
        return (2 * grad,)


RECORDABLE_TRANSFORMS = {
    "skip connection": lambda model, h: h + model.hidden_layer(h).relu(),
    "layer used twice": lambda model, h: model.hidden_layer(model.hidden_layer(h).tanh()),
    "tied transposed weight": lambda model, h: model.hidden_layer(h).tanh() @ model.hidden_layer.weight.T,
    "learned scalar": lambda model, h: model.gate * h + (1 - model.gate) * model.hidden_layer(h),
    "Python scalars": lambda model, h: (2 - h) ** 2 / 3 + abs(h),
    "constant array": lambda model, h: h * np.arange(6.0),
    "reductions": lambda model, h: h - h.mean(axis=0) + h.sum(axis=1, keepdims=True),
    "detach": lambda model, h: h * h.detach(),
    "batch size": lambda model, h: h / len(h),
    "mask": lambda model, h: h * (h > 0),
    "parameter data": lambda model, h: h * model.gate.data,
    "indexing": lambda model, h: mg.concatenate([h[:, :0:-1], h[:, [0]]], axis=1),
    "softmax": lambda model, h: h.softmax() - h.max(axis=1, keepdims=True),
    "custom op": lambda model, h: mg.apply(Softplus(), h),
}
NOT_RECORDABLE_TRANSFORMS = {
    "branch": (lambda model, h: h if h.sum() > 0 else -h, "branches"),
    "item": (lambda model, h: h * h.mean().item(), "reads a tensor's value"),
    "NumPy op": (lambda model, h: mg.apply(Double(), h), "Double is written in NumPy"),
    "noise": (lambda model, h: h + model.rng.normal(size=h.shape), "random"),
    "rare branch": (lambda model, h: -h if model.rng.random() < 1e-9 else h, "random"),
    "global noise": (lambda model, h: h + 0 * np.random.rand(), "random"),
    "counter": (lambda model, h: h / next(model.call_counter), "differ between two recordings"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDABLE_TRANSFORMS)
def test_user_module_compiles_to_eager_result(name):
    compiled_model = UserModel(RECORDABLE_TRANSFORMS[name])
    eager_model = UserModel(RECORDABLE_TRANSFORMS[name])
    assert fit_model(compiled_model, compile=True, clip_norm=1).compiled
    assert "UserModel has a user-defined forward" in fit_model(eager_model, clip_norm=1).eager_reason
    assert_same_state(compiled_model, eager_model)


@pytest.mark.parametrize("name", NOT_RECORDABLE_TRANSFORMS)
def test_unrecordable_module_raises_when_compiled_and_runs_eagerly_by_default(name):
    transform, message = NOT_RECORDABLE_TRANSFORMS[name]
    rejected_model = UserModel(transform)
    default_model = UserModel(transform)
    eager_model = UserModel(transform)
    with pytest.raises(mg.CompileError, match=message):
        fit_model(rejected_model, compile=True)
    assert_same_state(rejected_model, eager_model)
    assert not fit_model(default_model).compiled
    fit_model(eager_model, compile=False)
    assert_same_state(default_model, eager_model)


def compute_pinball_loss(prediction, target, sample_weight):
    error = target.reshape(-1, 1) - prediction
    return ((0.4 * error + 0.5 * error.abs()).sum(axis=1) * sample_weight).mean()


@pytest.mark.parametrize(
    "make_loss",
    [
        lambda model: compute_pinball_loss,
        lambda model: lambda logits, y, sample_weight: nn.cross_entropy(logits, y) + 0.1 * (model[0].weight ** 2).sum(),
    ],
)
def test_user_loss_compiles_to_eager_result(make_loss):
    models = make_small_mlp(), make_small_mlp()
    for model, compile in zip(models, (True, None), strict=True):
        history = fit_model(model, loss=make_loss(model), sample_weight=np.arange(50), compile=compile)
        assert history.compiled == bool(compile)
    assert_same_state(*models)


def test_wrapper_with_builtin_name_counts_as_user_code():
    wrapper = functools.wraps(nn.cross_entropy)(lambda logits, y: nn.cross_entropy(logits, y))
    assert not fit_model(make_small_mlp(), loss=wrapper).compiled


def test_layer_subclass_with_user_forward_runs_eagerly():
    class NoisyReLU(nn.ReLU):
        def forward(self, x):
            return x + np.random.default_rng(0).normal(size=x.shape)

    assert fit_model(nn.Sequential(nn.Linear(4, 3), NoisyReLU())).eager_reason.startswith(
        "NoisyReLU has a user-defined forward"
    )


def test_user_optimizer_step_is_never_skipped():
    class ProjectedSGD(optim.SGD):
        def step(self):
            super().step()
            for parameter in self.parameters():
                parameter.data = parameter.data.clip(0)

    default_model = make_small_mlp()
    compiled_model = make_small_mlp()
    assert (
        "user-defined step" in fit_model(default_model, optimizer=ProjectedSGD(default_model.parameters())).eager_reason
    )
    assert fit_model(compiled_model, optimizer=ProjectedSGD(compiled_model.parameters()), compile=True).compiled
    assert_same_state(compiled_model, default_model)
    assert compiled_model[0].weight.data.min() == 0


def test_replay_rejects_invalid_label_inside_user_loss():
    model = make_small_mlp()
    X, y = make_blobs()
    y[-1] = 3
    with pytest.raises(ValueError, match="labels"):
        fit_model(model, (X, y), loss=lambda logits, y: nn.cross_entropy(logits, y), shuffle=False, compile=True)
    assert_same_state(model, make_small_mlp())


def test_compiled_fit_does_not_call_forward_per_step():
    def count_forward_calls(row_count):
        model = UserModel(lambda model, h: h * (next(model.call_counter) > 0))
        fit_model(model, make_blobs(row_count), compile=True, epochs=row_count // 16)
        return next(model.call_counter)

    assert count_forward_calls(32) == count_forward_calls(320)
