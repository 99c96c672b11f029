"""The `Optimizer` base class: parameter groups, learning rates and state dicts. Also gradient clipping."""

import numpy as np
import pytest

from minigrad import optim
from tests.helpers import assert_same_state, fit_model, make_leaf, make_small_mlp


def test_step_updates_tied_weight_once_with_summed_gradient():
    w = make_leaf(1.0)
    (0.25 * w + 0.75 * w).backward()
    optim.SGD([w, w], lr=0.1).step()
    assert w.data == 0.9


def test_param_groups_override_defaults():
    a = make_leaf(0.0)
    b = make_leaf(0.0)
    c = make_leaf(0.0)
    optimizer = optim.SGD([{"params": [a], "lr": 1}, {"params": b}], lr=2)
    optimizer.add_param_group({"params": [c], "maximize": True})
    (a + b + c).backward()
    optimizer.step()
    assert (a.data, b.data, c.data) == (-1, -2, 2)
    optimizer.zero_grad()
    assert a.grad is c.grad is None


def test_lr_accepts_number_or_schedule():
    w = make_leaf(0.0)
    w.grad = np.array(-1.0)
    optimizer = optim.SGD([w], lr=1)
    optimizer.step()
    optimizer.lr = 10
    optimizer.step()
    optimizer.lr = lambda t: 100 * t
    assert optimizer.lr == 300
    optimizer.step()
    assert w.data == 311
    with pytest.raises(ValueError, match="lr must"):
        optimizer.lr = -1
    optimizer.lr = lambda t: np.nan
    with pytest.raises(ValueError, match="lr at step 4"):
        optimizer.step()
    assert w.data == 311


@pytest.mark.parametrize(
    ("build_params", "error", "message"),
    [
        (lambda w: w, TypeError, "list of tensors"),
        (lambda w: make_small_mlp(), TypeError, r"model\.parameters\(\)"),
        (lambda w: [np.ones(2)], TypeError, "got ndarray"),
        (lambda w: [w * 2], ValueError, "leaf"),
        (lambda w: [{"lr": 1}], ValueError, '"params" entry'),
        (lambda w: [{"params": [w]}, {"params": [w]}], ValueError, "two groups"),
    ],
)
def test_constructor_rejects_invalid_params(build_params, error, message):
    with pytest.raises(error, match=message):
        optim.SGD(build_params(make_leaf([1.0, 2.0])))


@pytest.mark.parametrize(
    ("optimizer_class", "options", "message"),
    [
        (optim.Adam, {"betas": (0.9, 1)}, r"betas\[1\] must be a number in \[0, 1\), got 1"),
        (optim.Adam, {"betas": 0.9}, "betas must be 2 numbers"),
        (optim.NAG, {"lr": 1, "gamma": 1}, r"gamma .*\[0, 1\), got 1"),
        (optim.Adadelta, {"rho": 1.1}, r"rho .*\[0, 1\], got 1.1"),
        (optim.FTRL, {"lr": 1, "lr_power": 0.5}, r"lr_power .*\(-inf, 0\], got 0.5"),
        (optim.AdagradDA, {"lr": 0}, r"lr .*\(0, inf\), got 0"),
        (optim.ProximalAdagrad, {"lr": 1, "initial_accumulator_value": 0}, r"\(0, inf\), got 0"),
        (optim.SGD, {"nesterov": True}, "nesterov requires momentum"),
        (optim.SGD, {"dampening": 1.5}, r"\[0, 1\], got 1.5"),
    ],
)
def test_constructor_rejects_out_of_range_hyperparameters(optimizer_class, options, message):
    with pytest.raises(ValueError, match=message):
        optimizer_class([make_leaf(1.0)], **options)


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda state_dict: state_dict.update(optimizer="SGD"), "expected Adam, got SGD"),
        (lambda state_dict: state_dict["param_groups"][0]["params"].pop(), "groups of parameters"),
        (lambda state_dict: state_dict["param_groups"][0].update(eps=-1), "eps"),
        (lambda state_dict: state_dict["param_groups"][0].update(lr=None), "saved with a schedule"),
        (lambda state_dict: state_dict["state"][3].pop("V"), "state of parameter 3"),
        (lambda state_dict: state_dict["state"][3].update(V=np.ones(1)), "shape of V of parameter 3"),
    ],
)
def test_load_state_dict_rejects_mismatch_atomically(corrupt_state, message):
    model = make_small_mlp()
    trained_optimizer = optim.Adam(model.parameters())
    new_optimizer = optim.Adam(model.parameters())
    fit_model(model, optimizer=trained_optimizer)
    state_dict = trained_optimizer.state_dict()
    corrupt_state(state_dict)
    with pytest.raises(ValueError, match=message):
        new_optimizer.load_state_dict(state_dict)
    assert_same_state(new_optimizer, optim.Adam(model.parameters()))


@pytest.mark.parametrize(("scale", "expected"), [(1, [0.6, 0.8]), (1e25, [0.6, 0.8]), (0.1, [0.3, 0.4])])
def test_clip_grad_norm_limits_global_norm(scale, expected):
    a, b, unused_parameter = (make_leaf(0, np.float32) for _ in range(3))
    a.grad = 3 * scale
    b.grad = 4 * scale
    assert optim.clip_grad_norm([a, b, unused_parameter], 1) == pytest.approx(5 * scale)
    np.testing.assert_allclose([a.grad, b.grad], expected, rtol=1e-6)


@pytest.mark.parametrize("previous_step_count", [0, 1])
def test_param_group_inplace_union_takes_effect(previous_step_count):
    w = make_leaf([1.0])
    w.grad = np.ones(1)
    optimizer = optim.SGD([w], lr=0.125)
    for _ in range(previous_step_count):
        optimizer.step()
    optimizer.param_groups[0] |= {"lr": 0.5}
    optimizer.step()
    assert w.item() == 0.5 - 0.125 * previous_step_count
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.param_groups[0] |= {"lr": -1}


def test_subclass_can_assign_base_optimizer_attribute():
    class Delegating(optim.SGD):
        def __init__(self, params):
            super().__init__(params, lr=0.5)
            self.base_optimizer = optim.SGD(params, lr=0.25)

        def step(self):
            self.base_optimizer.step()

    w = make_leaf([1.0])
    w.grad = np.ones(1)
    Delegating([w]).step()
    assert w.item() == 0.75
