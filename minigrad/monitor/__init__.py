"""Passive monitoring of a training loop, for `fit(monitor=True)` and `explain.watch`."""
