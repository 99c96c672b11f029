"""`tabular.encode`, `EncodedTable.table_model` and `tabular.column_names`."""

import numpy as np
import pandas as pd
import pytest

from minigrad import nn, tabular
from tests.helpers import make_bird_table


def test_encode_scales_with_training_statistics_and_stratifies():
    table = make_bird_table(200)[["length", "island", "kind"]]
    encoded_table = tabular.encode(table, "kind")
    test_table = table.loc[encoded_table.test_rows]
    training_table = table.drop(encoded_table.test_rows)
    z = (test_table.length - training_table.length.mean()) / training_table.length.std(ddof=0)

    np.testing.assert_allclose(encoded_table.X_test[:, 0], z / np.sqrt(1 + z**2 / 25), atol=1e-6)
    active_input_names = [encoded_table.input_names[1 + i] for i in encoded_table.X_test[:, 1:].argmax(axis=1)]
    assert active_input_names == list("island is " + test_table.island.str.lower())
    assert [encoded_table.classes[i] for i in encoded_table.y_test] == list(test_table.kind)
    assert len(encoded_table.X) == len(encoded_table.y) == len(training_table)
    assert len(test_table) == pytest.approx(40, abs=3)
    assert (test_table.kind.value_counts() - table.kind.value_counts() / 5).abs().max() < 3
    assert tabular.encode(table, "kind", seed=1).test_rows != encoded_table.test_rows


def test_encode_keeps_duplicate_rows_in_one_subset():
    test_rows = tabular.encode(pd.concat([make_bird_table(60)] * 2, ignore_index=True), "mass").test_rows
    assert sorted(test_rows) == sorted({row % 60 + offset for row in test_rows for offset in (0, 60)})


@pytest.mark.parametrize(("target", "output_count", "activation"), [("mass", 1, "tanh"), ("kind", 3, "relu")])
def test_table_model_matches_network_outputs(tmp_path, target, output_count, activation):
    table = make_bird_table()
    encoded_table = tabular.encode(table, target)
    network = nn.MLP([len(encoded_table.input_names), 8, output_count], activation, seed=0)
    encoded_table.table_model(network).save(tmp_path / "model.safetensors")
    model = tabular.load(tmp_path / "model.safetensors")
    outputs = network.predict(encoded_table.X_test)
    test_table = table.loc[encoded_table.test_rows]
    if encoded_table.classes:
        expected = np.exp(outputs) / np.exp(outputs).sum(axis=1, keepdims=True)
        np.testing.assert_allclose(model.predict_proba(test_table), expected, rtol=1e-4)
        assert model.validation_score == pytest.approx((outputs.argmax(axis=1) == encoded_table.y_test).mean())
    else:
        decoded_targets = encoded_table.y_test * encoded_table.scale + encoded_table.centre
        np.testing.assert_allclose(decoded_targets, test_table.mass, rtol=1e-6)
        expected = outputs[:, 0] * encoded_table.scale + encoded_table.centre
        np.testing.assert_allclose(model.predict(test_table), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (nn.MLP([1, 4, 2], seed=0), r"widths must be \[1, 3\], got \[1, 2\]"),
        (nn.MLP([1, 4, 3], norm="layer", seed=0), "no dropout and no norm"),
        (nn.Linear(1, 3), "must be an nn.MLP"),
    ],
    ids=["wrong_width", "layer_norm", "not_mlp"],
)
def test_table_model_rejects_incompatible_network(network, message):
    encoded_table = tabular.encode(make_bird_table()[["length", "kind"]], "kind")
    with pytest.raises(ValueError, match=message):
        encoded_table.table_model(network)


def test_encode_rejects_tiny_table_and_multiple_targets():
    with pytest.raises(ValueError, match="at least 10 distinct rows"):
        tabular.encode(make_bird_table(8), "mass")
    with pytest.raises(ValueError, match="one column"):
        tabular.encode(make_bird_table(), ["mass", "length"])


@pytest.mark.parametrize(
    "text",
    [
        "a,b c,d\n1,2,3\n4,5,6\n",
        "a,b c,d\n1,2,3,\n4,5,6,\n",
        "a;b c;d\n1,5;2,5;3,5\n4,5;5,5;6,5\n",
        "Sales, 2020\n\na;b c;d\n1;2;3\n4;5;6\n",
        "Sales,,\n,,\na,b c,d\nx;y,2,3\nx|z,5,6\n",
        "\ufeffa\tb c\td\r\nx, y\t2\t3\r\n",
    ],
)
def test_column_names_detects_header_without_known_names(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text.encode())
    assert tabular.column_names(tmp_path / "table.csv") == ["a", "b c", "d"]
