"""Uploading tables, setting their parsing options and rejecting invalid files."""

import gzip
import io
import math

import numpy as np
import pandas as pd
import pytest

from tests.helpers import make_bird_table
from tests.play.helpers import RecordingController


def make_random_table(column_count):
    """Return 20 rows of normally distributed values."""
    return pd.DataFrame(np.random.default_rng(0).normal(size=(20, column_count)).round(2)).add_prefix("c")


def test_table_options_accumulate_across_failed_loads():
    controller = RecordingController()
    table = make_bird_table()[["island", "seen", "kind"]]
    table["seen"] = [f"0{1 + i % 9}/0{1 + i % 7}/2020" for i in range(len(table))]
    with pytest.raises(ValueError, match=r"cannot read old\.csv as utf-8.*--encoding"):
        controller.upload_table("old.csv", table.to_csv(index=False, sep=";").encode("cp1252"))
    with pytest.raises(ValueError, match="--date-order"):
        controller.send_command("setTableOptions", fields={"encoding": "cp1252"})
    controller.send_command("setTableOptions", fields={"date_order": "dmy"})
    assert "island is île verte" in controller.messages["dataset"]["inputNames"]


def test_sheet_option_survives_discarded_upload_and_reupload():
    controller = RecordingController()
    workbook = io.BytesIO()
    with pd.ExcelWriter(workbook) as writer:
        make_bird_table()[["length", "depth", "kind"]].to_excel(writer, sheet_name="A", index=False)
        make_bird_table()[["length", "mass"]].to_excel(writer, sheet_name="B", index=False)
    with pytest.raises(ValueError, match="each contain a table; choose one with --sheet"):
        controller.upload_table("book.xlsx", workbook.getvalue())
    for sheet, target in (("A", "kind"), ("B", "mass")):
        controller.send_command("setTableOptions", fields={"sheet": sheet})
        assert controller.messages["dataset"]["targetName"] == target
    original_view = controller.messages["table"]
    with pytest.raises(ValueError, match="empty"):
        controller.upload_table("other.csv", b"")
    controller.send_command("discardTable")
    assert controller.messages["table"] == original_view
    controller.set_fields({"layers": "3"})
    controller.upload_table("book.xlsx", workbook.getvalue())
    assert controller.messages["table"] == original_view
    assert controller.build_frame()["fields"]["layers"] == "3"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file_name", "make_content", "error_pattern"),
    [
        ("empty.csv", lambda: b"", "empty.csv is empty"),
        ("photo.png", lambda: b"\x89PNG\r\n\x1a\n\0", "cannot read photo.png"),
        ("broken.xlsx", lambda: b"PK", "broken.xlsx is corrupt"),
        ("big.csv", lambda: b"0" * (10**7 + 1), "file size limit is 10 MB"),
        ("bomb.csv.gz", lambda: gzip.compress(b"0" * (5 * 10**7 + 1), 1), "size limit of 50 MB"),
        ("long.csv", lambda: b"a,b\n" + b"1,2\n" * 500_001, "1,000,000 cells"),
        ("headerless.csv", lambda: b"1.5,2,x\n" * 20, "headerless.csv appears to have no header"),
        ("short.csv", lambda: make_bird_table(6)[["length", "mass"]], "at least 10 distinct rows"),
        ("classes.csv", lambda: make_bird_table().assign(y=[f"c{i % 31}" for i in range(120)]), "at most 30 classes"),
        ("wide.csv", lambda: make_random_table(1002), "1,000 inputs"),
    ],
)
def test_invalid_upload_raises_and_leaves_run_unchanged(file_name, make_content, error_pattern):
    controller = RecordingController()
    controller.upload_table("valid.csv", make_bird_table()[["length", "kind"]])
    controller.run_steps(2)
    original_frame = controller.build_frame()
    with pytest.raises(ValueError, match=error_pattern):
        controller.upload_table(file_name, make_content())
    assert controller.build_frame() == original_frame
    controller.set_fields({"layers": "3"})
    assert controller.messages["dataset"]["targetName"] == "kind"
    assert math.isfinite(controller.get_state().test_metrics.loss)
