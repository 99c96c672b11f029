"""The symbol table matches the source of the built-in optimizers."""

import pytest

from minigrad import explain, optim
from minigrad.explain.symbols import LABEL_OVERRIDES, SYMBOL_LABELS
from tests.helpers import ELEMENTWISE_RULES


def collect_assigned_symbols(optimizer, **hyperparameters):
    # RAdam assigns its warm-up factor only from step 6.
    traces = explain.trace_minimize(lambda x: (x * x).sum(), [1.0, 2.0], optimizer, steps=6, lr=0.01, **hyperparameters)
    return {equation.name for trace in traces for equation in trace.update().equations}


def test_every_labeled_symbol_occurs_in_a_built_in_rule():
    # A rule with overrides uses some symbols in another sense, so it does not count.
    names = [name for name in ELEMENTWISE_RULES if optim.find_rule(name) not in LABEL_OVERRIDES]
    assigned_symbols = set().union(*map(collect_assigned_symbols, names))
    assigned_symbols |= collect_assigned_symbols(optim.RMSprop, centered=True)
    assert SYMBOL_LABELS.keys() - assigned_symbols == set()


@pytest.mark.parametrize("rule_class", LABEL_OVERRIDES)
def test_every_overridden_symbol_occurs_in_its_rule(rule_class):
    assert LABEL_OVERRIDES[rule_class].keys() - collect_assigned_symbols(rule_class) == set()
