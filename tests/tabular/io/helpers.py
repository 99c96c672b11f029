"""Test data for the table readers."""

import numpy as np
import pandas as pd


def make_shop_table(row_count, seed=0):
    """Return a regression table whose categories include a total label and a delimiter."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"c": rng.choice(["Paris", "New York", "Total", "a, b"], row_count)})
    table["a"] = rng.integers(9, size=row_count)
    table["b"] = rng.normal(0, 3, row_count).round(3)
    return table.assign(y=(table.a + table.b + 5 * (table.c == "Paris")).round(2))
