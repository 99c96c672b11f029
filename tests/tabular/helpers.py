"""Synthetic tables and reduced training budgets for the tests of table models."""

import functools

import numpy as np
import pandas as pd

from minigrad import tabular

train_small = functools.partial(tabular.train, epochs=8, folds=2)
train_medium = functools.partial(tabular.train, epochs=25, folds=3)


def make_normal_table(rng, row_count, column_names="abc"):
    """Return independent standard normal columns, one for each of `column_names`."""
    return pd.DataFrame(rng.normal(size=(row_count, len(column_names))), columns=list(column_names))


def make_noise_table(rng, row_count, column_count=4):
    """Return independent standard normal columns named x0, x1, and so on."""
    return pd.DataFrame(rng.normal(size=(row_count, column_count))).add_prefix("x")


def compute_rms(values):
    """Return the root mean square along axis 0."""
    return np.sqrt(np.mean(np.square(values), axis=0))


def write_csv(table, directory):
    """Write `table` to table.csv in `directory`, and return the path."""
    path = directory / "table.csv"
    table.to_csv(path, index=False)
    return path
