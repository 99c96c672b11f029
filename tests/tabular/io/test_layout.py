"""Each line of a file is parsed as data, reported in a warning, or rejected with an error."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.preprocessing.prepare import prepare_table


def read_rows_and_warnings(model, path):
    """Return the numbers of the data rows in `path`, and the warning messages."""
    warning_log = WarningLog()
    row_numbers = [row_number for chunk, _ in model.read_chunks(path, warning_log) for row_number in chunk.row_labels]
    return row_numbers, list(warning_log)


def parse_skipped_rows(messages):
    """Return the row numbers that `messages` report as skipped."""
    row_numbers = []
    for message in messages:
        if message.startswith("Skipped"):
            for first, last in re.findall(r"(\d+)(?: to (\d+))?", message):
                row_numbers += range(int(first), int(last or first) + 1)
    return row_numbers


def test_row_of_missing_values_is_data(model, write_csv):
    path = write_csv("c,a,b", "Paris,1,1", ",,", "Paris,2,2", "New York,,")
    with pytest.warns(UserWarning, match="no missing value in training"):
        file_predictions, frame_predictions = model.predict(path), model.predict(pd.read_csv(path))
    assert len(file_predictions) == 4
    np.testing.assert_array_equal(file_predictions, frame_predictions)
    assert read_rows_and_warnings(model, write_csv("c,a,b", ",,"))[0] == [2]


@pytest.mark.parametrize(
    "row",
    [
        "New York",
        "Rio de Janeiro,,",
        "#1 shop,,",
        "#fff,,",
        "Total,4,1",
        "Total,50,1",
        "NA,,",
        "-,,",
        "Oslo,NA,NA",
        "?,?,?",
    ],
)
def test_data_row_is_not_classified_as_footnote_or_units(model, write_csv, row):
    assert read_rows_and_warnings(model, write_csv("c,a,b", row, "Paris,1,1", "Paris,2,2"))[0] == [2, 3, 4]
    assert read_rows_and_warnings(model, write_csv("c,a,b", "Paris,1,1", "Paris,2,2", row))[0] == [2, 3, 4]


TITLE_LINES = ["Shops, by town", "", "# exported", ',"Title\nline two\nline three",', "Target:,y"]
INTERLEAVED_LINES = ["", "  ", "# checked", "c,a,b"]
FOOTER_LINES = ["", ",,", "Source: a survey", "Notes: none,,", "```", "made by our office"]


@given(
    *(st.lists(st.sampled_from(lines), max_size=4) for lines in (TITLE_LINES, INTERLEAVED_LINES, FOOTER_LINES)),
    st.booleans(),
    st.randoms(),
)
def test_every_row_is_data_or_reported_as_skipped(
    model, tmp_path_factory, title_lines, interleaved_lines, footer_lines, has_units, random
):
    body = ["Paris,1,1", "New York,,", ",,", '"a, b",2,-3', *interleaved_lines]
    random.shuffle(body)
    units_lines = [",kg,m"] if has_units else []
    lines = [*title_lines, "c,a,b", *units_lines, "Paris,3,3", *body, "Paris,4,4", *footer_lines]
    path = tmp_path_factory.mktemp("rows") / "t.csv"
    path.write_text("\n".join(lines) + "\n")
    data_row_numbers, messages = read_rows_and_warnings(model, path)
    expected_lines = ["Paris,3,3", *(line for line in body if line not in INTERLEAVED_LINES), "Paris,4,4"]
    assert [lines[row_number - 1] for row_number in data_row_numbers] == expected_lines
    header_row_number = len(title_lines) + 1
    all_row_numbers = [header_row_number, *data_row_numbers, *parse_skipped_rows(messages)]
    assert sorted(all_row_numbers) == list(range(1, len(lines) + 1))


@pytest.mark.parametrize("total_line", ["Total,3,2.5", "TOTAL:,,9", "Sum,3,7"])
def test_total_row_is_skipped(model, write_csv, total_line):
    path = write_csv("c,a,b", "Paris,1,1", "Paris,2,1.5", ",,", total_line)
    data_row_numbers, messages = read_rows_and_warnings(model, path)
    assert (data_row_numbers, parse_skipped_rows(messages)) == ([2, 3], [4, 5])


def test_total_row_followed_by_footnote_is_skipped(model, write_csv):
    path = write_csv("c,a,b", "Paris,1,1", "Paris,2,1.5", "Total,3,2.5", "Provisional,,")
    assert read_rows_and_warnings(model, path)[0] == [2, 3]


BOX_LINES = [f"box {i % 3},{i % 7},{i}.5" for i in range(300)]


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t"])
@pytest.mark.parametrize(
    "replaced_lines",
    [
        {250: 'pipe 12",1,2.5'},
        {11: 'pipe 12",1,2.5'},
        {250: 'pipe,1,2.5"'},
        {20: '"a b",1,2.5'},
        {290: 'pipe 12",1,2.5'},
        {},
    ],
)
def test_unmatched_quote_raises_instead_of_merging_rows(write_csv, replaced_lines, delimiter):
    lines = ["c,a,y", *BOX_LINES]
    for line_number, line in {10: '"Big box,1,2.5', **replaced_lines}.items():
        lines[line_number - 1] = line
    with pytest.raises(ValueError, match="row 10 has an unescaped or unclosed quote"):
        prepare_table(write_csv(*(line.replace(",", delimiter) for line in lines)), "y", ParseOptions())


@pytest.mark.parametrize("row_index", [9, 248])
@pytest.mark.parametrize(
    "cell", ['"12 High St, Flat 2\nLeeds, UK"', '"a\n\nb ""c"""', 'pipe 12"', '"box 1"  ', '"Big" box']
)
def test_valid_quoted_cell_is_one_row(write_csv, cell, row_index):
    path = write_csv("c,a,y", *BOX_LINES[:row_index], f"{cell},1,0.25", *BOX_LINES[row_index:])
    data = prepare_table(path, "y", ParseOptions())
    assert (len(data.row_labels), data.target_values[0][row_index], data.row_labels[-1]) == (301, 0.25, 302)


@pytest.mark.parametrize("row", ["spam,9.5,hello, there", "spam,a b,hello, there"])
def test_data_row_containing_target_name_is_not_header(write_csv, row):
    rows = [f"{'spam' if i % 2 else 'ham'},{i}.5,x{i % 3}" for i in range(99)]
    with pytest.raises(ValueError, match="row 61, column 4"):
        prepare_table(write_csv("spam,a,b", *rows[:59], row, *rows[59:]), "spam", ParseOptions())


def test_warning_log_truncates_row_ranges():
    warning_log = WarningLog()
    for start in range(0, 10**5, 1000):
        warning_log.add("{count} in {column}: {rows}", range(start, start + 1000, 2), "{x}")
    assert list(warning_log) == [f"50,000 in '{{x}}': rows {', '.join(map(str, range(0, 40, 2)))} and 49,980 more"]
