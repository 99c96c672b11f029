"""`DelegatingOptimizer`, the base class of `Wrapper` and `SyncReplicas`, and the package's lazy exports."""

import pytest

from minigrad import optim
from minigrad.optim.wrapper import DelegatingOptimizer
from tests.helpers import assert_same_state, make_leaf


def test_delegating_optimizer_forwards_hyperparameters_and_state():
    adam = optim.Adam([make_leaf(1.0)])
    sam = optim.SAM(adam)
    optimizer = DelegatingOptimizer(sam)
    optimizer.lr = 0.5
    optimizer.eps = 0.25
    optimizer.rho = 0.125
    optimizer.steps = 3
    assert (adam.lr, adam.eps, sam.rho, adam.steps) == (0.5, 0.25, 0.125, 3)
    assert (optimizer.eps, optimizer.display_name, optimizer.needs_closure) == (0.25, "SAM(Adam)", True)
    assert optimizer.unwrap_chain() == [adam, sam]
    assert_same_state(optimizer, sam)


def test_wrapper_rejects_delegating_optimizer():
    with pytest.raises(TypeError, match="DelegatingOptimizer must be outermost"):
        optim.SAM(DelegatingOptimizer(optim.SGD([make_leaf(1.0)])))


def test_optim_resolves_distributed_exports_lazily():
    assert issubclass(optim.SyncReplicas, DelegatingOptimizer)
    assert issubclass(optim.RankError, Exception)
    assert set(optim.__all__) <= set(dir(optim))
    assert not hasattr(optim, "Unknown")
