"""Declared traits and stability limits, and how subclasses and wrappers inherit them."""

import pytest

from minigrad import optim
from minigrad.optim.traits import Traits, get_stability_limit, get_traits
from tests.helpers import make_leaf


def test_every_builtin_optimizer_declares_tabular_lr():
    assert all(get_traits(optimizer_class).tabular_lr for optimizer_class in optim.rules().values())


def test_get_traits_unwraps_wrapper_classes_and_instances():
    assert get_traits(optim.find_rule("averaged+sam+momentum")) is optim.Momentum.traits
    assert get_traits(optim.SAM(optim.SGD([make_leaf(1.0)]))) is optim.SGD.traits


def test_subclass_inherits_algorithm_traits_but_not_tuning():
    class UserLBFGS(optim.LBFGS):
        pass

    assert get_traits(UserLBFGS) == Traits(uses_line_search=True)


@pytest.mark.parametrize(
    ("optimizer_class", "hyperparameters", "expected"),
    [
        (optim.SGD, {}, 2),
        (optim.SGD, {"momentum": 0.5, "dampening": 0.5}, 6),
        (optim.SGD, {"momentum": 0.5, "dampening": 1}, None),
        (optim.NAG, {"gamma": 0.5}, 1.5),
        (optim.AdamW, {"betas": (0.5, 0.9)}, 6),
        (optim.RMSprop, {"centered": True}, None),
        (optim.Lion, {}, None),
        (optim.Averaged.around(optim.SGD), {}, None),
    ],
)
def test_get_stability_limit_returns_known_values(optimizer_class, hyperparameters, expected):
    optimizer = optimizer_class([make_leaf(1.0)], lr=0.1, **hyperparameters)
    assert get_stability_limit(optimizer, optimizer.param_groups[0]) == expected


def test_get_stability_limit_is_none_for_subclass_with_different_update():
    class ScaledSGD(optim.SGD):
        def constants(self, t):
            return (0.5,)

    optimizer = ScaledSGD([make_leaf(1.0)])
    assert get_stability_limit(optimizer, optimizer.param_groups[0]) is None
