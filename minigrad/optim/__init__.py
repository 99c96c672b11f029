"""Optimizers, learning rate schedules, line searches and gradient clipping.

Each optimizer is a small dataclass with one `update` method, and most follow the same scheme:

1. Take the gradient g at the weights w.
2. Update a first moment m and a second moment V from g.
3. Form the step η = lr·m/√V.
4. Set w ← w − η.

In the code of every optimizer, `rate` is the effective learning rate of one weight, lr/√V, and `eta` is η.

To write an optimizer, subclass `Rule` (elementwise), `ShapedRule` (tensor ops) or `Wrapper` (around another
optimizer), or pass a numba kernel to `from_kernel`.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from minigrad.kernels.scalar_math import flush
from minigrad.optim import line_search, schedules
from minigrad.optim.algorithms.adam import Adam, AdamW, AMSGrad
from minigrad.optim.algorithms.adam_variants import Adamax, Lion, NAdam, RAdam
from minigrad.optim.algorithms.adaptive import Adadelta, Adagrad, RMSprop
from minigrad.optim.algorithms.lbfgs import LBFGS
from minigrad.optim.algorithms.muon import Muon
from minigrad.optim.algorithms.parameter_free import Prodigy, ScheduleFreeAdamW
from minigrad.optim.algorithms.proximal import FTRL, AdagradDA, ProximalAdagrad, ProximalGD
from minigrad.optim.algorithms.sgd import NAG, SGD, Momentum
from minigrad.optim.algorithms.soap import SOAP
from minigrad.optim.algorithms.wrappers import SAM, Averaged
from minigrad.optim.clipping import clip_grad_norm
from minigrad.optim.kernel_optimizer import from_kernel
from minigrad.optim.optimizer import Optimizer
from minigrad.optim.param_groups import Slot
from minigrad.optim.registry import find_rule, rules
from minigrad.optim.rule import Rule
from minigrad.optim.shaped_rule import ShapedRule
from minigrad.optim.wrapper import Wrapper
from minigrad.validation import Range

__all__ = [
    "FTRL",
    "LBFGS",
    "NAG",
    "SAM",
    "SGD",
    "SOAP",
    "AMSGrad",
    "Adadelta",
    "Adagrad",
    "AdagradDA",
    "Adam",
    "AdamW",
    "Adamax",
    "Averaged",
    "Lion",
    "Momentum",
    "Muon",
    "NAdam",
    "Optimizer",
    "Prodigy",
    "ProximalAdagrad",
    "ProximalGD",
    "RAdam",
    "RMSprop",
    "Range",
    "RankError",
    "Rule",
    "ScheduleFreeAdamW",
    "ShapedRule",
    "Slot",
    "SyncReplicas",
    "Wrapper",
    "clip_grad_norm",
    "find_rule",
    "flush",
    "from_kernel",
    "line_search",
    "rules",
    "schedules",
]

# minigrad.distributed imports this package, so its two exports here are resolved on first access.
_LAZY_EXPORTS = {
    "RankError": "minigrad.distributed.communicator.RankError",
    "SyncReplicas": "minigrad.distributed.sync_replicas.SyncReplicas",
}

if TYPE_CHECKING:
    from minigrad.distributed.communicator import RankError
    from minigrad.distributed.sync_replicas import SyncReplicas
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_LAZY_EXPORTS[name])


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_EXPORTS})
