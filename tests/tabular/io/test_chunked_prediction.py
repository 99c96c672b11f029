"""Each data row gets one prediction, which does not depend on other rows, the chunk size or the fast path."""

import csv
import io
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad import tabular
from minigrad.tabular.batch_prediction import write_predictions
from minigrad.tabular.io import csv_fast_path, readers
from minigrad.tabular.io.warning_log import WarningLog
from tests.helpers import run_python
from tests.tabular.io.helpers import make_shop_table

CELLS_BY_COLUMN = {
    "km": ["5.000", "800", "1.250", "2,5", "", "NA"],
    "day": ["02.11.2024", "03.25.24", "2024-11-02", "1 Feb 66", "2024-07-01 10:00+02:00", ""],
    "c": ["NA", "eu", "", "new", "-"],
    "unused": ["1.5", "3,5", "25/03/2024", "Total", "", "# x", "Source: y"],
}


@pytest.fixture(scope="module")
def mixed_format_model_and_path(tmp_path_factory):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.choice(cells[:4], 100) for name, cells in CELLS_BY_COLUMN.items()})
    table["y"] = rng.normal(size=100)
    path = tmp_path_factory.mktemp("mixed_formats") / "t.tsv"
    table.to_csv(path, sep="\t", index=False, decimal=",")
    return tabular.train(path, "y", ignore="unused", epochs=3, folds=2), path


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    st.lists(
        st.fixed_dictionaries({name: st.sampled_from(cells) for name, cells in CELLS_BY_COLUMN.items()}), max_size=12
    )
)
def test_prediction_is_independent_of_other_rows_and_unused_columns(mixed_format_model_and_path, rows):
    model, path = mixed_format_model_and_path
    rows = [*rows, {name: cells[0] for name, cells in CELLS_BY_COLUMN.items()}]
    pd.DataFrame(rows).to_csv(path, sep="\t", index=False)
    batch_predictions = model.predict(path)
    for row, expected in zip(rows, batch_predictions, strict=True):
        input_cells = {name: cell for name, cell in row.items() if name != "unused"}
        pd.DataFrame([input_cells]).to_csv(path, sep="\t", index=False)
        assert (
            model.predict(path).tolist() == model.predict(input_cells).tolist() == [pytest.approx(expected, abs=1e-6)]
        )


def predict_to_csv(model, source):
    """Return the output rows and the messages of `write_predictions`."""
    output = io.StringIO()
    messages = write_predictions(output, model, source)
    return list(csv.reader(io.StringIO(output.getvalue()))), messages


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(readers, "MAX_CELLS_PER_CHUNK", 2000)


IRREGULAR_LINES = [
    "Paris,,1,2",
    "Paris,NA,1e-05,",
    "=1+1,1,1,1",
    "-x,1,1,1",
    " Paris ,1,1,1",
    "Paris,1",
    ",,,",
    "",
    "c,a,b,y",
    '"a\nb",1,1,1',
    '"Paris",1,"1,200.5",1',
    "Paris,$5,(2),1",
    "Paris,1,?,1",
    "Paris,TRUE,1,1",
    '"x ""y""",1,1,1',
    "Total,,,",
    "Oslo,1,1,x",
]


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("irregular_line", IRREGULAR_LINES)
def test_fast_path_output_matches_full_parser(model, write_csv, irregular_line, monkeypatch):
    lines = make_shop_table(2500).to_csv(index=False).splitlines()
    path = write_csv(*lines[:400], irregular_line, *lines[400:], "Total,99999,,", "Source: a survey")
    assert any(chunk.csv_lines for chunk, _ in model.read_chunks(path, WarningLog()))
    fast_rows, fast_messages = predict_to_csv(model, path)
    monkeypatch.setattr(csv_fast_path.SimpleLines, "from_lines", lambda *_: None)
    expected_rows, expected_messages = predict_to_csv(model, path)
    assert fast_rows == expected_rows
    assert sorted(fast_messages) == sorted(expected_messages)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("options", [{}, {"sep": "\t"}, {"sep": ";", "decimal": ","}])
def test_chunked_file_predictions_match_dataframe(model, tmp_path, options):
    table = make_shop_table(3000, seed=1).round(2).replace("a, b", "Paris")
    table.to_csv(tmp_path / "t.csv", index=False, **options)
    (header, *rows), (score_message,) = predict_to_csv(model, tmp_path / "t.csv")
    predictions = model.predict(table)
    assert (header, [row[0] for row in rows]) == ([*table, "prediction"], table.c.tolist())
    np.testing.assert_allclose([float(row[-1]) for row in rows], predictions, atol=1e-5)
    rmse = np.sqrt(np.mean((predictions - table.y) ** 2))
    baseline_rmse = table.y.std(ddof=0)
    assert (
        score_message == f"Score: RMSE {rmse:.4g} on 3,000 rows; always predicting the mean gives {baseline_rmse:.4g}."
    )


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("invalid_line", ["Paris,1,x,1", "Paris,1,inf,1", "Paris,1,1,1,1", '"Paris,1,1,1'])
def test_error_in_later_chunk_reports_incomplete_output(model, run_cli, invalid_line):
    model.save("model")
    lines = make_shop_table(6000).to_csv(index=False).splitlines()
    Path("t.csv").write_text("\n".join([*lines[:5000], invalid_line, *lines[5000:]]))
    run_cli("predict", "model", "t.csv", status=2)
    row_count = run_cli.last_result.stdout.count("\n") - 1
    assert row_count > 0
    assert re.search(
        rf"row 5001\b.*\nThe output is incomplete: it stops after {row_count:,} rows", run_cli.last_result.stderr
    )


@pytest.mark.slow
def test_predict_rejects_stdout_redirected_to_input_file(model, run_cli):
    model.save("model")
    make_shop_table(5).to_csv("t.csv", index=False)
    original_content = Path("t.csv").read_bytes()
    code = """
import sys
from minigrad.cli import app
sys.stdout = open("t.csv", "a")
print(app(["predict", "model", "t.csv"], standalone_mode=False), file=sys.stderr)
"""
    assert re.search(r"redirect it to another file\n2", run_python("-c", code).stderr)
    assert Path("t.csv").read_bytes() == original_content


def test_predict_treats_dict_of_scalars_as_one_row(model):
    table = make_shop_table(20)
    np.testing.assert_allclose(
        [model.predict(row)[0] for row in table.to_dict("records")], model.predict(table), atol=1e-6
    )
    np.testing.assert_array_equal(model.predict(table.to_dict("list")), model.predict(table))
    with pytest.raises(ValueError, match="no column 'b'"):
        model.predict({"c": "Paris", "a": 1})
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        model.predict({"C": "Rome", "a": None, "b": "1.5"})
    assert [(str(warning.message)[:6], warning.filename) for warning in caught_warnings] == [
        ("In 'C'", __file__),
        ("In 'a'", __file__),
    ]


@pytest.mark.slow
def test_peak_memory_is_below_size_of_probability_matrix():
    code = """
import tracemalloc, numpy as np, pandas as pd
from minigrad import tabular
from minigrad.tabular.training import parallel
parallel.THREAD_COUNT = 1
table = pd.DataFrame({"x": np.random.default_rng(0).normal(size=20_000), "y": [f"k{i}" for i in range(1000)] * 20})
tabular.train(table[:2000], "y", epochs=1, layers=[4]).predict(table[:100])
tracemalloc.start()
tabular.train(table, "y", epochs=1, layers=[4]).predict(table)
print(tracemalloc.get_traced_memory()[1])
"""
    assert int(run_python("-c", code).stdout) < 20_000 * 1000 * 8  # bytes in a float64 probability matrix
