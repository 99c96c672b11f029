"""The variable names in optimizer source code that have a meaning in a step trace.

A trace reads its equations from the source of an update rule, so these strings must match the local variables and slots
in `minigrad.optim`. A test fails if a symbol listed here no longer occurs in the equations of a built-in rule.
"""

from minigrad import optim

# If the gradient parameter of `update` has this name, the trace starts with the equation `g = grad`.
GRADIENT_SYMBOL = "g"
# A scalar assigned before a kernel's loop is normally inlined. This one gets its own equation.
EFFECTIVE_LR_SYMBOL = "rate"

# The label printed next to the equation that assigns each symbol. User-defined rules get no labels.
SYMBOL_LABELS = {
    GRADIENT_SYMBOL: "gradient",
    "m": "first moment",
    "v": "velocity",
    "V": "second moment",
    "V_max": "running maximum of V",
    "U": "mean square of past steps",
    "a": "mean gradient",
    "z": "sum of gradients",
    "c1": "bias correction of m",
    "c2": "bias correction of V",
    "P": "cumulative product of mu",
    "rho": "effective sample size of V",
    "r": "warm-up factor",
    EFFECTIVE_LR_SYMBOL: "effective learning rate",
    "eta": "step",
    "w": "new weight",
}

# Rules in which a symbol has a different meaning.
LABEL_OVERRIDES: dict[type[optim.Optimizer], dict[str, str]] = {
    optim.ScheduleFreeAdamW: {"z": "base iterate", "c": "averaging weight of z"}
}


def get_symbol_labels(rule: optim.Optimizer) -> dict[str, str]:
    """Return the label of every symbol in the equations of the built-in `rule`."""
    labels = dict(SYMBOL_LABELS)
    for rule_class, overrides in LABEL_OVERRIDES.items():
        if isinstance(rule, rule_class):
            labels |= overrides
    return labels
