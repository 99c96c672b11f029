"""A change between two calls takes effect at the next call, and causes a new recording only where necessary."""

import dataclasses
import functools
import itertools
import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler.cache import MAX_RECORDINGS
from tests.compiler.helpers import ONES, Trainer, X, Y, assert_compiled_matches_eager, get_cache_entries
from tests.helpers import make_leaf, make_small_mlp

SCALE = 1.0

MUTATIONS = {
    "weights updated in place": lambda trainer: trainer.model[0].weight.data.__imul__(0.5),
    "weights assigned": lambda trainer: setattr(trainer.model[0].weight, "data", trainer.model[0].weight.data / 2),
    "state loaded": lambda trainer: trainer.model.load_state_dict(
        make_small_mlp(dropout=0.2, norm="batch", seed=5).state_dict()
    ),
    "parameter replaced": lambda trainer: setattr(trainer.model[0], "weight", nn.Parameter(np.eye(8, 4))),
    "lr": lambda trainer: setattr(trainer.optimizer, "lr", trainer.optimizer.lr / 2),
    "group lr": lambda trainer: trainer.optimizer.param_groups[0].update(lr=0.3),
    "schedule": lambda trainer: setattr(trainer.optimizer, "lr", lambda t: 0.1 / t),
    "betas": lambda trainer: trainer.optimizer.param_groups[0].update(betas=(0.5, 0.6)),
    "hyperparameter attribute": lambda trainer: setattr(trainer.optimizer, "weight_decay", 0.5),
    "additional slot": lambda trainer: trainer.optimizer.param_groups[0].update(amsgrad=True),
    "optimizer reset": lambda trainer: trainer.optimizer.load_state_dict(
        optim.Adam(trainer.model.parameters()).state_dict()
    ),
    "optimizer replaced": lambda trainer: setattr(trainer, "optimizer", optim.SGD(trainer.model.parameters(), lr=0.1)),
    "training mode": lambda trainer: trainer.model.train(not trainer.model.training),
    "dropout probability": lambda trainer: setattr(trainer.model[3], "p", trainer.model[3].p * 1.3),
    "dropout seed": lambda trainer: trainer.model[3].reseed(4),
    "running mean replaced": lambda trainer: setattr(trainer.model[1], "running_mean", np.ones(8)),
    "eps": lambda trainer: setattr(trainer.model[1], "eps", 0.5),
    "requires_grad": lambda trainer: setattr(
        trainer.model[0].weight, "requires_grad", not trainer.model[0].weight.requires_grad
    ),
    "layer appended": lambda trainer: trainer.model.layers.append(nn.Tanh()),
    "layer replaced": lambda trainer: trainer.model.layers.__setitem__(2, nn.Sigmoid()),
    "method replaced": lambda trainer: setattr(trainer, "compute_loss", lambda x, y: trainer.model(x).tanh().mean()),
    "eager step": lambda trainer: trainer.step(X, Y),
    "fit": lambda trainer: mg.fit(trainer.model, X, Y, loss=nn.cross_entropy, optimizer=trainer.optimizer, epochs=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_takes_effect_at_next_call(name):
    def run_scenario(trainer, decorate):
        step = decorate(trainer.step)
        losses = []
        for _ in range(4):
            losses.append(step(X, Y))
            MUTATIONS[name](trainer)
        return losses

    assert_compiled_matches_eager(run_scenario, dropout=0.2, norm="batch")


@dataclasses.dataclass(slots=True)
class SlotsConfig:
    scale: float = 1.0


class PropertyConfig:
    factor = 1.0

    @property
    def scale(self):
        return self.factor


def scale_by_global(x):
    return x * SCALE


def set_global_scale(value):
    global SCALE
    SCALE = value


def make_dependency_cases():
    """Return, for each kind of dependency, a function that reads a scale factor and a function that sets it."""
    namespace = types.SimpleNamespace(inner=types.SimpleNamespace(scale=1.0))
    empty_namespace = types.SimpleNamespace()
    settings = {"a": {"scale": 1.0}}
    slots_config = SlotsConfig()
    items = [1.0]
    module = types.ModuleType("config")
    module.scale = 1.0
    config_class = type("Config", (PropertyConfig,), {})
    config = config_class()
    array = np.ones(3)
    closure_scale = 1.0

    def set_closure_scale(value):
        nonlocal closure_scale
        closure_scale = value

    def make_setter(target, name):
        return functools.partial(setattr, target, name)

    return {
        "global": (scale_by_global, set_global_scale),
        "global of callee": (lambda x: scale_by_global(x), set_global_scale),
        "decorated function": (mg.no_grad()(scale_by_global), set_global_scale),
        "compiled function": (mg.compile(scale_by_global), set_global_scale),
        "closure": (lambda x: x * closure_scale, set_closure_scale),
        "generator expression": (lambda x: sum(x * closure_scale / 2 for _ in range(2)), set_closure_scale),
        "nested object": (lambda x: x * namespace.inner.scale, make_setter(namespace.inner, "scale")),
        "nested dict": (lambda x: x * settings["a"]["scale"], lambda value: settings["a"].update(scale=value)),
        "partial": (
            functools.partial(lambda options, x: x * options.scale, slots_config),
            make_setter(slots_config, "scale"),
        ),
        "default argument": (lambda x, items=items: x * items[0], lambda value: items.__setitem__(0, value)),
        "class attribute": (lambda x: x * config.scale, make_setter(config_class, "factor")),
        "shadowed class attribute": (lambda x: x * config.scale, make_setter(config, "factor")),
        "module attribute": (lambda x: x * module.scale, make_setter(module, "scale")),
        "getattr": (lambda x: x * getattr(empty_namespace, "scale", 1.0), make_setter(empty_namespace, "scale")),
        "array": (lambda x: x * array, array.fill),
        "array element": (lambda x: x * array[0], array.fill),
        "array read by NumPy": (lambda x: x * np.sqrt(array * array), array.fill),
        "array read by NumPy and an op": (lambda x: (x * array + array.mean()) / 2, array.fill),
    }


@pytest.mark.parametrize("name", make_dependency_cases())
def test_guards_detect_changed_python_value(name, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    function, set_scale = make_dependency_cases()[name]
    function = mg.compile(function)
    assert_array_equal(function(ONES).data, 1)
    for value in (2.0, 3.0, 4.0, 5.0, 6.0, 2.0):
        set_scale(value)
        assert_array_equal(function(ONES).data, value)


@pytest.mark.parametrize("container", [[1.5], {0: 1.5}], ids=["list", "dict"])
def test_guards_accept_equal_value_in_new_object(container):
    config = types.SimpleNamespace(scale=2.5)
    function = mg.compile(lambda x: x * config.scale * container[0])
    for _ in range(6):
        config.scale = float("2.5")
        container[0] = float("1.5")
        assert_array_equal(function(ONES).data, 3.75)
    assert function.recordings == 1


def test_guards_detect_deleted_attribute():
    config = types.SimpleNamespace(scale=2.0)
    function = mg.compile(lambda x: x * getattr(config, "scale", 1.0))
    assert_array_equal(function(ONES).data, 2)
    del config.scale
    assert_array_equal(function(ONES).data, 1)


def test_captured_tensor_is_read_after_assignment_or_inplace_update():
    table = mg.tensor(ONES) * 1
    function = mg.compile(lambda x: x * table)
    for value in range(2, 12):
        table.data = np.full(3, value) if value % 3 else table.data.__iadd__(1)
        assert_array_equal(function(ONES).data, value)
    assert function.recordings <= 3


def test_per_call_values_reuse_recording():
    trainer = Trainer()
    buffer = np.zeros(3)
    config = types.SimpleNamespace(gain=2.0, episode_count=0)

    @mg.compile
    def step(x, y, weight, lr):
        trainer.optimizer.lr = lr
        return trainer.step(x, y) * (1 - weight) ** 2 + (mg.tensor(ONES) * buffer).sum() * config.gain

    for i in range(20):
        buffer[:] = i
        config.episode_count = i
        expected = trainer.compute_loss(X, Y).item() * (1 - i / 7) ** 2 + 6 * i
        assert step(X.copy(), Y.copy(), i / 7, 0.01 / (i + 1)).item() == pytest.approx(expected)
        assert trainer.optimizer.lr == 0.01 / (i + 1)
    assert step.recordings == 1


def test_unexecuted_method_with_same_name_is_not_guarded():
    class Agent:
        def __init__(self):
            self.trainer = Trainer()
            self.losses = []

        def step(self):
            self.losses.append(self.learn(X, Y))

        @mg.compile
        def learn(self, x, y):
            return self.trainer.step(x, y)

    agent = Agent()
    for _ in range(5):
        agent.step()
    assert Agent.learn.recordings == 1 or sys.gettrace()


def test_guards_detect_parameter_reached_only_through_parameters_method():
    model = nn.Module()
    model.first = nn.Parameter(1.0)
    sum_parameters = mg.compile(lambda: sum(parameter * 1 for parameter in model.parameters()))
    assert sum_parameters().item() == 1
    model.first = nn.Parameter(2.0)
    assert sum_parameters().item() == 2
    model.second = nn.Parameter(10.0)
    assert sum_parameters().item() == 12


@pytest.mark.parametrize("warmup_count", [0, 5], ids=["cache lookup", "fast path"])
def test_grad_mode_selects_recording(warmup_count):
    w = make_leaf(2.0)
    function = mg.compile(lambda: w * w)
    for _ in range(warmup_count):
        function()
    with mg.no_grad():
        assert not function().requires_grad
    assert function().requires_grad


@pytest.mark.slow
def test_cache_is_bounded_and_reuses_recordings():
    function = mg.compile(lambda x, term_count: sum(x * i for i in range(term_count)) + x)
    for term_count in [*range(40), 39, 38, 39]:
        assert_array_equal(function(ONES, term_count).data, 1 + term_count * (term_count - 1) / 2)
    assert (function.recordings, len(get_cache_entries(function))) == (40, MAX_RECORDINGS)


def test_periodic_verification_detects_unguarded_change(tmp_path):
    path = tmp_path / "scale"
    path.write_text("1")
    function = mg.compile(lambda x: x * int(path.read_text()))
    function(ONES)
    path.write_text("2")
    with pytest.raises(mg.CompileError, match="no guard detected the change"):
        list(map(function, itertools.repeat(ONES, 1000)))
    assert_array_equal(function(ONES).data, 2)
