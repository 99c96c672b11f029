"""Type inference for feature columns."""

import re

import numpy as np
import pandas as pd
import pytest

from tests.helpers import make_bird_table
from tests.tabular.helpers import train_small


@pytest.mark.slow
def test_column_summaries_report_inferred_types(rng):
    table = make_bird_table().assign(
        counter=np.arange(1, 121),
        bird_id=rng.permutation(9999)[:120],
        ring=[f"R{i}" for i in range(120)],
        year=np.arange(1900, 2020),
        chicks=rng.choice(["1", "2", "3+"], 120),
        zone=rng.integers(4, size=120),
        constant=1,
        blank=None,
    )
    summaries = dict(train_small(table, "kind", ignore="MASS", categorical=["zone"]).column_summaries)
    assert {name: re.split("[:,]", summary)[0] for name, summary in summaries.items()} == {
        "kind": "the target",
        **dict.fromkeys(["length", "depth", "year"], "number"),
        **dict.fromkeys(["island", "chicks"], "3 categories"),
        "zone": "4 categories",
        "seen": "date",
        **dict.fromkeys(["mass", "counter", "bird_id", "ring", "constant", "blank"], "excluded"),
    }
    assert dict(train_small(table, "kind", numeric="counter").column_summaries)["counter"] == "number"


def test_summary_mentions_rare_categories_only_if_present():
    table = make_bird_table()
    assert "rare" not in str(train_small(table, "kind"))
    table.loc[0, "island"] = "Tiny"
    assert "4 categories, 1 of them pooled as rare" in str(train_small(table, "kind"))


def test_date_column_provides_weekday_feature(rng):
    days = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(1000), "D"))
    table = pd.DataFrame({"day": days.dt.strftime("%d %b %Y"), "weekend": days.dt.day_of_week >= 5})
    assert train_small(table, "weekend", epochs=20).validation.value > 0.97


@pytest.mark.slow
def test_pandas_extension_dtypes_match_numpy_dtypes():
    numpy_table = make_bird_table().assign(ringed=lambda table: table.depth > 0)
    expected = train_small(numpy_table, "kind").predict_proba(numpy_table)
    extension_table = numpy_table.convert_dtypes().astype({"island": "category", "kind": "category"})
    extension_table["seen"] = extension_table.seen.dt.tz_localize("UTC").dt.tz_convert("+02:00")
    reindexed_table = extension_table.set_index(extension_table.index[::-1])
    np.testing.assert_array_equal(train_small(extension_table, "kind").predict_proba(reindexed_table), expected)
