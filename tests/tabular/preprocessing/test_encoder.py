"""Scaling and size limits of the input encoder."""

import numpy as np
import pytest

from minigrad import nn, tabular
from minigrad.tabular.preprocessing.columns import Features
from minigrad.tabular.preprocessing.encoder import fit_encoder
from tests.helpers import make_bird_table


def test_encoder_standardizes_feature_with_large_offset(rng):
    numeric = 1000 + 3 * rng.normal(size=(200, 1))
    z = (numeric - numeric.mean()) / numeric.std()
    encoder = fit_encoder(numeric, [], bin_count=0, bin_scale=1.0, is_robust=False)
    inputs = encoder(Features(numeric, np.zeros((200, 0))))
    np.testing.assert_allclose(inputs, z / np.sqrt(1 + (z / 5) ** 2), atol=1e-6)


@pytest.mark.parametrize("function", [tabular.train, tabular.compare])
def test_input_size_limit_counts_all_rows(function, monkeypatch):
    monkeypatch.setattr("minigrad.tabular.preprocessing.encoder.MAX_INPUT_ELEMENTS", 2 * 100)
    with pytest.raises(ValueError, match="has 120 rows of 2 inputs"):
        function(make_bird_table()[["length", "mass", "kind"]], "kind")


def test_scale_layer_multiplies_each_feature():
    layer = nn.Scale(2)
    layer.load_state_dict({"weight": np.array([2, -1])})
    layer([[1, 2], [3, 4]]).sum().backward()
    assert layer.predict([[1, 2]]).tolist() == [[2, -2]]
    assert layer.weight.grad.tolist() == [4, 6]
    with pytest.raises(ValueError, match=r"\(rows, 2\), got \(3, 1\)"):
        layer(np.ones((3, 1)))
