"""Workbooks, Parquet and standard input parse to the same values as the equivalent CSV file."""

import datetime as dt
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from typer.testing import CliRunner

from minigrad import tabular
from minigrad.cli import app
from minigrad.tabular.io import limits, readers
from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.preprocessing.prepare import prepare_table
from tests.helpers import make_bird_table

TABLE = make_bird_table(300)
ROWS = [list(TABLE), *TABLE.astype(object).where(TABLE.notna(), None).to_numpy().tolist()]
TRAIN_FLAGS = ("--target", "kind", "--out", "model", "--epochs", "3")


@pytest.fixture(autouse=True)
def _reference_csv(run_cli):
    TABLE.to_csv("t.csv", index=False)


def write_workbook(number_formats=(), **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for column, number_format in dict(number_formats).items():
            for cell in sheet[column]:
                cell.number_format = number_format
    workbook.save("t.xlsx")
    return "t.xlsx"


def patch_sheet_xml(filename, transform):
    with zipfile.ZipFile(filename) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(filename, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, transform(content) if "worksheets/" in member else content)
    return filename


def assert_matches_csv(source, **parse_options):
    """Assert that `source` parses to the same data as t.csv, and return its warnings."""
    actual = prepare_table(source, "kind", ParseOptions(**parse_options))
    expected = prepare_table("t.csv", "kind", ParseOptions())
    assert (actual.targets, actual.column_summaries) == (expected.targets, expected.column_summaries)
    np.testing.assert_equal([actual.target_values, *actual.features], [expected.target_values, *expected.features])
    return actual.notes


def test_sheet_titles_units_margin_and_total_are_skipped():
    rows = [["Birds"], [], ROWS[0], [None, None, "mm", "mm", "g"], *ROWS[1:], [], ["Total", None, TABLE.length.sum()]]
    messages = assert_matches_csv(write_workbook(about=[["Counted in 2007"]], birds=[[None, *row] for row in rows]))
    assert [re.search(r"\d+( to \d+)?", message)[0] for message in messages] == ["1 to 2", "4", "305", "306"]


@pytest.mark.slow
def test_sheet_blank_row_is_skipped_but_row_of_missing_values_is_data(run_cli):
    assert "row 10: blank" in assert_matches_csv(write_workbook(birds=[*ROWS[:9], [], *ROWS[9:]]))[0]
    TABLE[:3].reindex([0, -1, 1]).to_excel("missing.xlsx", index=False, engine="openpyxl")
    with pytest.warns(UserWarning, match="no value in row 3"):
        assert len(tabular.train("t.csv", "kind", epochs=1).predict("missing.xlsx")) == 3


def test_sheet_with_understated_dimensions_is_read_completely():
    assert_matches_csv(
        patch_sheet_xml(write_workbook(birds=ROWS), lambda xml: xml.replace(b'ref="A1:F301"', b'ref="A1:B9"'))
    )


@pytest.mark.slow
def test_ambiguous_workbook_requires_sheet_option(run_cli):
    filename = write_workbook(old=ROWS[:20], birds=ROWS)
    assert "--sheet" in run_cli("train", filename, *TRAIN_FLAGS, status=2)
    assert "['old', 'birds']" in run_cli("train", filename, *TRAIN_FLAGS, "--sheet", "bird", status=2)
    assert_matches_csv(filename, sheet="Birds")
    run_cli("train", filename, *TRAIN_FLAGS, "--sheet", "birds")
    run_cli("predict", "model", filename, "--sheet", "old")
    assert run_cli.last_result.stdout.count("\n") == 20


def test_workbook_cells_retain_types():
    rows = [
        ["fraction", "time", "duration", "n", "y"],
        *([i / 8, dt.time(i), dt.timedelta(i), 1.234 * i, i / 3] for i in (1, 2, 3)),
    ]
    model = tabular.train(write_workbook({"A": "0.0%", "D": '0.0"%"'}, s=rows), "y", decimal=",", epochs=1)
    assert prepare_table("t.xlsx", "y", ParseOptions(decimal=",")).features.numeric[0].tolist() == [
        0.125,
        3600,
        86400,
        1.234,
    ]
    row = {"fraction": "12,5%", "time": "01:00", "duration": "24:00:00", "n": "1,234"}
    assert model.predict(row)[0] == pytest.approx(model.predict("t.xlsx")[0])


@pytest.mark.parametrize(
    ("cell", "message"), [("=1+1", "row 5, column C has a formula"), ("#DIV/0!", "row 5, column 'length'")]
)
def test_uncached_formula_or_error_cell_reports_location(cell, message):
    with pytest.raises(ValueError, match=message):
        prepare_table(write_workbook(birds=[*ROWS[:4], ["auk", "Dream", cell], *ROWS[4:]]), "kind", ParseOptions())


def test_size_limits_apply_to_uncompressed_workbook(monkeypatch):
    filename = write_workbook(birds=ROWS)
    for limit_name, limit, message in [
        ("MAX_CELLS", 1000, "1,000 cells"),
        ("MAX_BYTES", 2 * Path(filename).stat().st_size, "MB"),
    ]:
        monkeypatch.setattr(limits, limit_name, limit)
        with pytest.raises(ValueError, match=message):
            prepare_table(filename, "kind", ParseOptions())


def test_corrupt_file_error_reports_cause(run_cli):
    assert "corrupt" in run_cli(
        "train", patch_sheet_xml(write_workbook(birds=ROWS), lambda xml: xml[:-5000]), *TRAIN_FLAGS, status=2
    )
    for filename, message in [
        ("t.xlsx", "not an .xlsx"),
        ("t.parquet", "not a Parquet"),
        ("t.xls", "save the table as"),
    ]:
        Path(filename).write_bytes(Path("t.csv").read_bytes())
        assert message in run_cli("train", filename, *TRAIN_FLAGS, status=2)


def test_parquet_matches_csv_and_requires_pyarrow(monkeypatch):
    TABLE.set_axis(np.random.default_rng(0).permutation(999)[:300]).to_parquet("t.parquet")
    assert assert_matches_csv("t.parquet") == []
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ValueError, match=r"\[parquet\]"):
        prepare_table("t.parquet", "kind", ParseOptions())


@pytest.mark.slow
def test_predict_output_is_identical_for_all_formats(run_cli, monkeypatch):
    monkeypatch.setattr(readers, "MAX_CELLS_PER_CHUNK", 600)
    TABLE.to_parquet("t.parquet")
    TABLE[:0].to_parquet("empty.parquet")
    run_cli("train", "t.csv", *TRAIN_FLAGS)

    def run_predict(filename):
        run_cli("predict", "model", filename)
        return run_cli.last_result.stdout.replace(".0,", ",").replace(" 00:00:00", ""), run_cli.last_result.stderr

    assert run_predict("t.csv") == run_predict("t.parquet") == run_predict(write_workbook(birds=ROWS))
    assert run_predict("empty.parquet") == (run_predict("t.csv")[0].partition("\n")[0] + "\n", "")


@pytest.mark.slow
def test_train_and_predict_read_standard_input(run_cli):
    def run_with_stdin(*arguments):
        return CliRunner().invoke(app, arguments, input=Path("t.csv").read_bytes(), catch_exceptions=False).stdout

    assert run_with_stdin("train", "-", *TRAIN_FLAGS) == run_cli("train", "t.csv", *TRAIN_FLAGS).removesuffix(
        "Wrote model.\n"
    )
    run_cli("predict", "model", "t.csv")
    assert run_with_stdin("predict", "model", "-") == run_cli.last_result.stdout
