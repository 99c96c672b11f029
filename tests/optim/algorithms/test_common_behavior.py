"""Behavior common to all registered optimizers: the checks of `minigrad.testing`, and the public interface."""

import copy
import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from minigrad import optim
from minigrad.testing import bench_kernel, check_kernel
from tests.helpers import CLOSURE_FREE_RULES, HeavyBall, assert_same_state, fit_model, make_leaf, make_small_mlp

OPTIMIZER_CLASSES = [*CLOSURE_FREE_RULES.values(), HeavyBall]


parametrize_optimizers = pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)

# The reference check varies one hyperparameter at a time. These enable additional slots, or must be set together.
EXTRA_CONFIGURATIONS = [
    (optim.SGD, {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.Momentum, {"average": True}),
    (optim.RMSprop, {"momentum": 0.9, "centered": True, "eps_in_sqrt": True}),
    (optim.FTRL, {"l1": 0.01, "l2": 0.01, "initial_accumulator_value": 0}),
]
CONFIGURATIONS = [
    *((optimizer_class, {}) for optimizer_class in (*optim.rules().values(), optim.SAM, optim.Averaged)),
    *EXTRA_CONFIGURATIONS,
]


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer_class", "hyperparameters"), CONFIGURATIONS)
def test_check_kernel_passes_and_identifies_optimizer(optimizer_class, hyperparameters):
    report = check_kernel(optimizer_class, **hyperparameters)
    assert report, report
    assert hyperparameters or report["branches"].detail == ""
    assert report["reference"].skipped == (optimizer_class is optim.LBFGS)
    assert report.match == {optim.LBFGS: None, optim.SAM: None, optim.Averaged: "SGD"}.get(
        optimizer_class, optimizer_class.__name__
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer_class", "hyperparameters"),
    [configuration for configuration in CONFIGURATIONS if hasattr(configuration[0], "kernel")],
)
def test_kernel_is_vectorized_in_float32(optimizer_class, hyperparameters):
    benchmark = bench_kernel(optimizer_class, sizes=[100], **hyperparameters)
    assert (benchmark.vectorised, benchmark.widens, benchmark.allocates, benchmark.hints) == (True, False, False, [])


def apply_gradients(optimizer, grads):
    for grad in grads:
        for parameter in optimizer.parameters():
            parameter.grad = grad
        optimizer.step()


def compute_final_weights(optimizer_class, initial_weights, grads, dtype=None, **options):
    w = make_leaf(initial_weights, dtype)
    apply_gradients(optimizer_class([w], **{"lr": 0.05, **options}), grads)
    return w.data


@parametrize_optimizers
def test_groups_and_schedules_compile(optimizer_class):
    runs = []
    for compile in (True, False):
        model = make_small_mlp()
        groups = [{"params": model[0].parameters(), "lr": lambda t: 0.05 / t}, {"params": model[2].parameters()}]
        optimizer = optimizer_class(groups, lr=0.05)
        fit_model(model, optimizer=optimizer, compile=compile)
        runs.append({"model": model, "optimizer": optimizer})
    assert_same_state(*runs)
    assert (model[0].weight.data != make_small_mlp()[0].weight.data).any()


@pytest.mark.parametrize(
    "optimizer_class",
    [
        optimizer_class
        for optimizer_class in OPTIMIZER_CLASSES
        if "weight_decay" in inspect.signature(optimizer_class).parameters
    ],
)
def test_weight_decay_flushes_subnormal_weights(optimizer_class):
    assert (
        compute_final_weights(optimizer_class, np.full(20, 1e-40), np.zeros((64, 20)), np.float32, weight_decay=1e-30)
        == 0
    ).all()


@parametrize_optimizers
def test_copied_optimizer_trains_copied_model(optimizer_class):
    model = make_small_mlp()
    optimizer = optimizer_class(model.parameters(), lr=0.05)
    fit_model(model, optimizer=optimizer)
    copies = [copy.deepcopy((model, optimizer)), pickle.loads(pickle.dumps((model, optimizer)))]
    fit_model(model, optimizer=optimizer)
    for model_copy, optimizer_copy in copies:
        fit_model(model_copy, optimizer=optimizer_copy)
        assert_same_state(model_copy, model)


@parametrize_optimizers
def test_duplicate_parameter_is_updated_once(optimizer_class):
    w = make_leaf([1.0])
    apply_gradients(optimizer_class([w, w], lr=0.05), [np.ones(1)])
    assert w.data == compute_final_weights(optimizer_class, [1.0], [np.ones(1)])


@parametrize_optimizers
def test_step_skips_parameter_without_gradient(optimizer_class, rng):
    used_parameter = make_leaf([1.0])
    unused_parameter = make_leaf([1.0])
    grads = rng.normal(size=(3, 1))
    optimizer = optimizer_class([used_parameter, unused_parameter], lr=0.05)
    for grad in grads:
        used_parameter.grad = grad
        optimizer.step()
    assert (unused_parameter.data, optimizer.state[unused_parameter]["t"]) == (1, 0)
    apply_gradients(optimizer, grads)
    assert unused_parameter.data == compute_final_weights(optimizer_class, [1.0], grads)


@parametrize_optimizers
def test_multiple_optimizers_update_same_model(optimizer_class, compile):
    model = make_small_mlp()
    first_optimizer, last_optimizer = (optimizer_class(model[i].parameters(), lr=0.05) for i in (0, 2))
    for optimizer in (first_optimizer, last_optimizer, optimizer_class(model.parameters(), lr=0.05), first_optimizer):
        predictions_before = model.predict(np.eye(4))
        fit_model(model, optimizer=optimizer, compile=compile)
        assert (model.predict(np.eye(4)) != predictions_before).any()


@parametrize_optimizers
@pytest.mark.parametrize("shape", [(2,), (3, 2), (6,), (1, 3), ()])
def test_step_rejects_wrong_gradient_shape_atomically(optimizer_class, shape):
    valid_parameter = make_leaf(np.ones(2))
    invalid_parameter = make_leaf(np.ones((2, 3)))
    optimizer = optimizer_class([valid_parameter, invalid_parameter], lr=0.05)
    state_before = optimizer.state_dict()
    valid_parameter.grad = np.ones(2)
    invalid_parameter.grad = np.ones(shape)
    with pytest.raises(ValueError, match=r"shape \(2, 3\), got"):
        optimizer.step()
    assert_array_equal(valid_parameter.data, 1)
    assert_same_state(optimizer, state_before)


@parametrize_optimizers
@pytest.mark.parametrize(
    "convert_gradient",
    [np.asfortranarray, lambda g: np.repeat(g, 2, axis=1)[:, ::2], np.float32, np.int64, np.ndarray.tolist],
)
def test_step_is_independent_of_gradient_layout(optimizer_class, convert_gradient, rng):
    grads = rng.integers(-5, 5, size=(3, 2, 3)).astype(np.float64)
    initial_weights = np.asfortranarray(rng.normal(size=(2, 3)))
    assert_array_equal(
        compute_final_weights(optimizer_class, initial_weights, map(convert_gradient, grads)),
        compute_final_weights(optimizer_class, initial_weights.copy(order="C"), grads),
    )


@parametrize_optimizers
def test_step_handles_scalar_and_empty_parameters(optimizer_class):
    assert compute_final_weights(optimizer_class, 1.0, [2.0, 3.0]) == compute_final_weights(
        optimizer_class, [1.0], [[2.0], [3.0]]
    )
    assert compute_final_weights(optimizer_class, np.ones((0, 3)), np.ones((2, 0, 3))).shape == (0, 3)


@parametrize_optimizers
def test_maximize_equals_negated_gradients(optimizer_class, rng):
    grads = rng.normal(size=(8, 3))
    assert_array_equal(
        compute_final_weights(optimizer_class, np.ones(3), grads, maximize=True),
        compute_final_weights(optimizer_class, np.ones(3), -grads),
    )


@parametrize_optimizers
@pytest.mark.parametrize("value", [np.nan, np.inf, "0.1", None])
def test_constructor_validates_every_hyperparameter(optimizer_class, value):
    for name, parameter in list(inspect.signature(optimizer_class).parameters.items())[1:]:
        if value is None and parameter.default is None:
            continue
        with pytest.raises(ValueError, match=rf"{name} must be .*got {value!r}"):
            optimizer_class([make_leaf(1.0)], **{"lr": 0.1, name: value})


@parametrize_optimizers
def test_constructor_rejects_invalid_arguments(optimizer_class):
    with pytest.raises(ValueError, match=r"lr must be a number in .0, inf\), got -0.1"):
        optimizer_class([make_leaf(1.0)], lr=-0.1)
    with pytest.raises(TypeError, match="learning_rate"):
        optimizer_class([make_leaf(1.0)], lr=0.1, learning_rate=0.1)
    with pytest.raises(ValueError, match="learning_rate"):
        optimizer_class([{"params": [make_leaf(1.0)], "learning_rate": 0.1}], lr=0.1)
    with pytest.raises(ValueError, match="no parameters"):
        optimizer_class([], lr=0.1)
