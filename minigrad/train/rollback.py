"""Rollback of the model and the optimizer to the start of an epoch, for when that epoch fails."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from minigrad import seeding
from minigrad.arrays import Array
from minigrad.optim import Optimizer
from minigrad.snapshot import Snapshot
from minigrad.train.objective import Objective
from minigrad.train.serialization import get_external_parameters


class RollbackPoint:
    """One saved copy of everything that an epoch can modify.

    Built-in code only writes into existing arrays. User code may also rebind arrays, set attributes, and advance the
    generator behind `mg.randn`, so those are saved only with `has_user_code`. Otherwise that generator must not be
    restored, because other threads may be using it.
    """

    def __init__(self, objective: Objective, optimizer: Optimizer, has_user_code: bool) -> None:
        self.objective = objective
        self.model = objective.model
        self.optimizer = optimizer
        self.has_user_code = has_user_code
        self.external_parameters = get_external_parameters(self.model, optimizer)
        self._random_counters = [counter for module in self.model.modules() for counter in module.get_random_counters()]
        self._namespaces: list[dict[str, Any]] = []
        if has_user_code:
            self._random_counters.append(seeding.global_counter)
            self._namespaces = self._collect_namespaces()
        self._cache_weights()
        self._snapshot = Snapshot()
        self._weights_at_save: dict[str, Array] = {}

    def get_weights(self) -> dict[str, Array]:
        """Return the current arrays of the parameters and buffers by name, without copying them."""
        if any(namespace.get(key) is not array for namespace, key, array in self._weight_bindings):
            self._cache_weights()
        return self._weights

    def get_saved_weight(self, name: str) -> Array | None:
        """Return the values that the parameter or buffer `name` had at `save_state`, or None if it did not exist."""
        array = self._weights_at_save.get(name)
        return None if array is None else self._snapshot.get_saved_array(array)

    def save_state(self) -> None:
        """Replace the saved state with the current one, reusing its buffers."""
        self._weights_at_save = self.get_weights()
        snapshot = Snapshot(previous=self._snapshot)
        unique_weights = {id(array): array for array in self._weights_at_save.values()}  # A tied weight is saved once.
        snapshot.save_arrays([*unique_weights.values(), *self._random_counters])
        snapshot.save_optimizer(self.optimizer)
        snapshot.save_attribute(self.model, "epochs_trained")
        for namespace in self._namespaces:
            snapshot.save_namespace(namespace)
        self._snapshot = snapshot

    def restore_state(self, all_attributes: bool = False) -> None:
        """Restore the saved state. By default, attributes other than arrays keep their values, to help debugging."""
        self._snapshot.restore(all_attributes)

    @contextmanager
    def use_saved_state(self) -> Iterator[None]:
        """Restore the saved state for the duration of the block, and then return to the current state."""
        current_point = RollbackPoint(self.objective, self.optimizer, self.has_user_code)
        current_point.save_state()
        try:
            self.restore_state(all_attributes=True)
            yield
        finally:
            current_point.restore_state(all_attributes=True)

    def _collect_namespaces(self) -> list[dict[str, Any]]:
        """Return every dict in which user code may rebind a value."""
        loss = self.objective.loss
        groups = self.optimizer.get_all_groups()
        parameters = [*self.model.parameters(), *self.external_parameters.values()]
        owners = [*self.model.modules(), *parameters, loss, *self.optimizer.unwrap_chain(), *groups]
        namespaces = [getattr(owner, "__dict__", {}) for owner in owners]
        namespaces += [group.data for group in groups]
        if isinstance(loss, functools.partial):
            namespaces += [loss.keywords, getattr(loss.func, "__dict__", {})]
        return namespaces

    def _cache_weights(self) -> None:
        """Cache the weight arrays, and where each is bound, so that `get_weights` can detect a rebinding."""
        external_weights = {name: parameter.data for name, parameter in self.external_parameters.items()}
        self._weights = self.model.get_state_arrays() | external_weights
        weight_ids = set(map(id, self._weights.values()))
        self._weight_bindings = [
            (namespace, key, value)
            for namespace in self._namespaces
            for key, value in namespace.items()
            if id(value) in weight_ids
        ]
