"""The input stage of an exported graph computes the same features as `TableModel.predict`."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad import tabular
from minigrad.tabular.export.builder import GraphBuilder
from minigrad.tabular.export.inputs import build_features
from minigrad.tabular.io.warning_log import WarningLog
from tests.tabular.export.helpers import run_onnx

# "-9" is declared as a missing-value marker.
CATEGORIES = ["Straße", "São Paulo", "7", "10", "1.5", "a.b", "a+b", "(x)", "None", "NA", "EU", "AA", "Aa", "aa"]
CATEGORIES += ["µg", "", "-9"]
UNSEEN_STRINGS = ["STRASSE", "007", "7.0", "10,00", "axb", "?", "N/A", "ＥＵ", "-9.0"]


def build_feature_graph(training_table, **parse_options):
    """Train a minimal model, and return it with a serialized graph that outputs its features."""
    table = training_table.assign(y=np.arange(len(training_table)) / 7)
    model = tabular.train(table, "y", epochs=1, folds=1, layers=[], **parse_options)
    graph = GraphBuilder(training_table.columns)
    numeric, one_hot = build_features(graph, model.columns, model.missing_markers)
    graph.add_output("features", (numeric or one_hot).astype(np.float64), np.float64, None)
    return model, graph.to_bytes({})


@pytest.fixture(scope="module")
def category_graph():
    return build_feature_graph(pd.DataFrame({"word": CATEGORIES * 12}), missing=["-9"])


@pytest.mark.slow
@given(
    words=st.lists(st.sampled_from([*CATEGORIES, *UNSEEN_STRINGS]), min_size=20),
    transform=st.sampled_from([str, str.upper, str.lower, str.title, " {}\xa0".format, "{}.".format]),
)
def test_one_hot_accepts_same_category_variants_as_predict(category_graph, words, transform):
    model, graph_bytes = category_graph
    table = pd.DataFrame({"word": list(map(transform, words))})
    (one_hot,) = run_onnx(graph_bytes, table)
    actual_codes = np.where(one_hot.any(axis=1), one_hot.argmax(axis=1), -1)
    _, features = next(model.read_chunks(table, WarningLog()))
    expected_codes = features.categorical[:, 0]
    assert dict(zip(table.word, actual_codes, strict=True)) == dict(zip(table.word, expected_codes, strict=True))


def test_date_components_match_pandas_over_four_centuries():
    table = pd.DataFrame({"day": pd.date_range("1800-01-01", "2200-12-31", freq="23h")})
    _, graph_bytes = build_feature_graph(table[:40])
    (components,) = run_onnx(graph_bytes, table)
    expected = [table.day.dt.day_of_year, table.day.dt.day_of_week, table.day.dt.hour / 24]
    np.testing.assert_allclose(components[:, 1:], np.transpose(expected), atol=1e-9)
