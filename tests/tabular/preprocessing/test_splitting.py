"""Assignment of duplicate rows, groups and times to folds."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad import tabular
from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.preprocessing.columns import Features
from minigrad.tabular.preprocessing.dataset import Dataset
from minigrad.tabular.preprocessing.prepare import prepare_table
from minigrad.tabular.preprocessing.splitting import assign_validation_folds, compute_split_groups, find_latest_rows
from tests.tabular.helpers import make_noise_table, train_medium


@pytest.mark.slow
def test_duplicated_noise_scores_at_chance_level(rng):
    table = pd.concat([make_noise_table(rng, 500, 10).assign(y=rng.integers(2, size=500))] * 2)
    assert tabular.train(table, "y").validation_score == pytest.approx(0.5, abs=0.07)
    assert tabular.compare(pd.concat([table] * 3), "y", ["adam"], rates=1, seeds=2).ranking[0].mean < 0.65


def test_split_groups_merge_oversampled_rows_and_groups_with_duplicates(rng):
    table = make_noise_table(rng, 315).assign(y=np.arange(315) >= 300)
    table = pd.concat([table, *[table[300:]] * 19], ignore_index=True)
    assert compute_split_groups(prepare_table(table, "y", ParseOptions()).make_dataset()).max() + 1 == 315

    table = pd.concat([make_noise_table(rng, 100).assign(y=rng.random(100))] * 2).assign(batch=np.arange(200) // 5)
    split_groups = compute_split_groups(prepare_table(table, "y", ParseOptions(), group="batch").make_dataset())
    assert split_groups.tolist() == (np.arange(200) % 100 // 5).tolist()


def test_rows_that_repeat_by_chance_are_split_across_folds(rng):
    table = pd.DataFrame({"city": rng.choice(list("abcdefgh"), 400)})
    table = table.assign(code=table.city.map(ord), y=table.city.isin(list("adeh")))
    assert train_medium(table, "y").validation_score == 1


@given(seed=st.integers(0, 999), repeat_count=st.integers(1, 5), fold_count=st.integers(2, 6), has_groups=st.booleans())
def test_validation_folds_are_stratified_and_keep_split_groups_together(seed, repeat_count, fold_count, has_groups):
    rng = np.random.default_rng(seed)
    group_ids = rng.permutation(np.arange(60).repeat(repeat_count))
    numeric = rng.normal(size=(len(group_ids), 3)) if has_groups else rng.normal(size=(60, 3))[group_ids]
    features = Features(np.where(numeric > 1.5, np.nan, numeric), np.empty((len(group_ids), 0), int))
    dataset = Dataset(features, [], group_ids % 3.0, 3, groups=group_ids if has_groups else None)
    fold_indices = assign_validation_folds(dataset, compute_split_groups(dataset), fold_count, rng)
    assert (pd.Series(fold_indices).groupby(group_ids).nunique() == 1).all()
    class_counts = pd.crosstab(fold_indices, dataset.y).to_numpy()
    assert len(class_counts) == fold_count
    assert np.ptp(class_counts, axis=0).max() <= repeat_count


def test_find_latest_rows_keeps_ties_and_groups_together():
    times = np.array([1, 1, 2, 2, 3, np.nan, 3, 3, 3, 0])
    groups = np.array([0, 0, 1, 1, 1, 2, 2, 3, 3, 3])
    assert np.flatnonzero(find_latest_rows(times, None)).tolist() == [4, 6, 7, 8]
    assert np.flatnonzero(find_latest_rows(times, groups)).tolist() == [5, 6, 7, 8, 9]
