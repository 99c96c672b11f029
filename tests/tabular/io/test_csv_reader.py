"""Every CSV dialect parses to the same values as the reference file, or raises an error that identifies the cause."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad.tabular.io import limits
from minigrad.tabular.io.numbers import parse_number
from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.preprocessing.prepare import prepare_table
from tests.helpers import make_bird_table

TABLE = make_bird_table()
REFERENCE_CSV = TABLE.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = REFERENCE_CSV.splitlines(keepends=True)
BODY = "".join(ROWS)


@pytest.fixture
def read_csv(tmp_path):
    """A function that writes `content` to a file, and returns the parsed labels, columns and features."""

    def write_and_read(content, filename="table.csv", **parse_options):
        path = tmp_path / filename
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        data = prepare_table(path, "kind", ParseOptions(**parse_options))
        labels = [data.targets[0].classes[int(class_index)] for class_index in data.target_values[0]]
        return labels, data.columns, data.features

    return write_and_read


def assert_matches_reference(result):
    labels, columns, (numbers, categories) = result
    assert labels == TABLE.kind.tolist()
    days_since_epoch = (TABLE.seen - pd.Timestamp("1970-01-01")).dt.days
    expected = [
        TABLE.length,
        TABLE.depth,
        TABLE.mass,
        days_since_epoch,
        TABLE.seen.dt.day_of_year,
        TABLE.seen.dt.day_of_week,
        0 * days_since_epoch,
    ]
    np.testing.assert_allclose(numbers, np.transpose(expected), rtol=1e-14)
    assert [columns[0].categories[i] for i in categories[:, 0]] == TABLE.island.str.lower().tolist()


def format_csv(table=TABLE, **options):
    return table.to_csv(**{"index": False} | options)


def format_csv_with_column(column, format_value, **options):
    return format_csv(TABLE.assign(**{column: TABLE[column].map(format_value, na_action="ignore")}), **options)


DATE_FORMATS = [
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%m/%d/%y",
    "%d-%m-%Y",
    "%Y/%m/%d",
    "%Y%m%d",
    "%d-%b-%y",
    "%d %B %Y",
]
DATE_FORMATS += ["%b %d, %Y", "%A, %B %d, %Y", "%Y-%m-%dT00:00:00Z", "%Y-%m-%d 00:00:00+02:00", "%m/%d/%Y 12:00 AM"]
CSV_VARIANTS = {
    "reference": REFERENCE_CSV,
    "semicolons and decimal commas": format_csv(sep=";", decimal=","),
    "semicolons and decimal points": format_csv(sep=";"),
    "commas and decimal commas": format_csv(decimal=","),
    "tabs": format_csv(sep="\t"),
    "vertical bars": format_csv(sep="|"),
    "quotes": format_csv(quoting=csv.QUOTE_ALL),
    "byte-order mark": "\ufeff" + format_csv(quoting=csv.QUOTE_ALL),
    **{f"line terminator {newline!r}": REFERENCE_CSV.replace("\n", newline) for newline in ("\r\n", "\r", "\r\r\n")},
    "no final newline": REFERENCE_CSV.rstrip(),
    "blank rows": "\n\n" + HEADER + ",,,,,\n" + "  \n".join(ROWS) + ",,,,,\n\n",
    "titles": 'Birds; by kind,,,,,\n"Counted in 2007,\nand later"\nTarget:,kind\n\n' + REFERENCE_CSV,
    "Excel sep= line": "sep=;\n" + format_csv(sep=";", decimal=","),
    "empty margin columns": "".join(f",{line[:-1]},,\n" for line in [HEADER, *ROWS]),
    "trailing delimiter": HEADER + BODY.replace("\n", ",\n"),
    "70 trailing delimiters": HEADER + BODY.replace("\n", "," * 70 + "\n"),
    "70 trailing delimiters including header": REFERENCE_CSV.replace("\n", "," * 70 + "\n"),
    "multiline title": ',"Title\nline two\nline three",\n' + REFERENCE_CSV,
    **{
        f"units {units}": f"{HEADER}{units}\n{BODY}" for units in (",,mm,mm,g,", "name,name,m/s²,cm,[g],date", ",,,,g,")
    },
    "concatenated files with byte-order marks": "\ufeff"
    + HEADER
    + "".join(ROWS[:50])
    + "\ufeff"
    + HEADER
    + "".join(ROWS[50:]),
    "padded names": " KIND , Island,LENGTH\u00a0,depth ,Mass,seen\n" + BODY,
    "padded cells": format_csv(sep=";").replace(";", " ; "),
    "index column": format_csv(index=True),
    "concatenated files": HEADER + "".join(ROWS[:50]) + HEADER + "".join(ROWS[50:]),
    "comment and footnotes": HEADER + "# checked\n" + BODY + "\nSource: a survey, 2009\n```\n",
    "totals": REFERENCE_CSV + "Total,,4800.1,3,99999,\n",
    **{f"missing as {token}": format_csv(na_rep=token) for token in ("NA", "#N/A", "null", "?", "-")},
    "thousands with commas": format_csv_with_column("mass", "{:,}".format),
    "thousands with points": format_csv_with_column("mass", lambda x: f"{x:,}".replace(",", "."), sep=";", decimal=","),
    "thousands with spaces": format_csv_with_column("mass", lambda x: f"{x:,}".replace(",", "\u202f")),
    "currency": format_csv_with_column("depth", lambda x: f"${x:.2f}" if x >= 0 else f"(${-x:.2f})"),
    "percent": format_csv_with_column("depth", "{:.0%}".format),
    "Unicode minus sign": REFERENCE_CSV.replace(",-", ",−"),
    "decomposed accents": REFERENCE_CSV.replace("Î", "I\u0302"),
    **{f"dates as {date_format}": format_csv(date_format=date_format) for date_format in DATE_FORMATS},
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_parses_to_reference_values(read_csv, variant):
    assert_matches_reference(read_csv(CSV_VARIANTS[variant]))


def test_gzip_file_is_decompressed_and_truncation_raises(read_csv):
    assert_matches_reference(read_csv(gzip.compress(REFERENCE_CSV.encode()), "table.csv.gz"))
    with pytest.raises(ValueError, match="cannot decompress"):
        read_csv(gzip.compress(REFERENCE_CSV.encode())[:-20], "table.csv.gz")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_non_utf8_file_requires_encoding_option(read_csv, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read_csv(REFERENCE_CSV.encode(encoding))
    assert_matches_reference(read_csv(REFERENCE_CSV.encode(encoding), encoding=encoding))


@pytest.mark.parametrize(
    ("content", "flag", "expected_by_option"),
    [
        ("kind;x\na;1.234\nb;5.678\n", "decimal", {".": 1.234, ",": 1234}),
        ('kind,x\na,"1,234"\nb,12\n', "decimal", {".": 1234, ",": 1.234}),
        ("kind,x\na,01/02/1970\nb,03/04/1970\n", "date_order", {"dmy": 31, "mdy": 1}),
        ("kind,x\na,13-01-02\nb,14-01-03\n", "date_order", {"dmy": 11700, "ymd": 15707}),
    ],
)
def test_ambiguous_cell_error_names_resolving_flag(read_csv, content, flag, expected_by_option):
    with pytest.raises(ValueError, match=f"row 2, column 'x'.*--{flag.replace('_', '-')}"):
        read_csv(content)
    for value, expected in expected_by_option.items():
        assert read_csv(content, **{flag: value})[2].numeric[0, 0] == expected


def make_csv_with_cell(column, text):
    table = TABLE.astype(str)
    table.loc[40, column] = text
    return "Title\n" + format_csv(table)


@pytest.mark.parametrize(
    ("column", "text"),
    [
        *(("length", text) for text in ("12..5", "inf", "1e999", "39,1", "1_0", "about 3")),
        *(("seen", text) for text in ("2008-02-30", "0001-01-01", "2008-01-01 10:00 EST")),
    ],
)
def test_invalid_cell_error_reports_row_and_column(read_csv, column, text):
    with pytest.raises(ValueError, match=f"row 43, column '{column}': '{text}' is not a"):
        read_csv(make_csv_with_cell(column, text))
    assert np.isnan(read_csv(make_csv_with_cell(column, text), missing=text)[2].numeric[40]).any()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (BODY, "no column 'kind'"),
        (format_csv(sep=" "), "no column 'kind'"),
        (REFERENCE_CSV.replace('"Far, Far"', "Far, Far"), r"row \d+.*beyond the header"),
        (REFERENCE_CSV + "auk,Dream,1,2,3,2008-01-01,x,y,z,1,2,3\n", "row 122.*unquoted delimiter"),
        (REFERENCE_CSV + 'auk,"Dream,1,2,3,2008-01-01\n', "unclosed quote"),
        (REFERENCE_CSV.replace("depth", "length"), "2 columns are named 'length'"),
        (REFERENCE_CSV.replace("Dream", "Dr\0eam"), "null bytes"),
        ("kind" + ",x" * 6000 + "\n", "5,000 columns"),
        ("kind" + ",x" * 4000 + "\na" * 100_000, "100,000,000 cells"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_csv_error_reports_cause(read_csv, content, message):
    with pytest.raises(ValueError, match=message):
        read_csv(content)


def test_size_limit_applies_to_uncompressed_bytes(read_csv, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 3000)
    for content, filename in [(REFERENCE_CSV, "table.csv"), (gzip.compress(REFERENCE_CSV.encode()), "table.csv.gz")]:
        with pytest.raises(ValueError, match="MB"):
            read_csv(content, filename)


@given(
    st.floats(-1e12, 1e12), st.sampled_from([".,", ",.", ", ", ".'"]), st.sampled_from(["{:,.2f}", "{:.4f}", "{:e}"])
)
def test_parse_number_round_trips_formatted_number(value, separators, template):
    text = template.format(value)
    assert parse_number(text.translate(str.maketrans(".,", separators)), separators[0])[0] == float(
        text.replace(",", "")
    )
