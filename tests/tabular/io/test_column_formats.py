"""A column's format is inferred in training. At prediction, a cell is parsed with that format or raises an error."""

import datetime as dt
import string

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad import tabular
from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.preprocessing.prepare import prepare_table


def to_epoch_days(*datetime_fields):
    return (dt.datetime(*datetime_fields) - dt.datetime(1970, 1, 1)) / dt.timedelta(days=1)


def make_table(cells, **other_columns):
    return pd.DataFrame({"x": cells, **other_columns, "y": np.arange(len(cells)) + 0.5})


def prepare_column(cells, **parse_options):
    return prepare_table(make_table(cells), "y", ParseOptions(**parse_options))


@pytest.fixture
def train_parser(tmp_path):
    """A function that trains, saves and reloads a model on column x, and returns a parser for new cells of x.

    The parser returns the first feature of each cell, wrapped in `pytest.approx`. With `sep`, a table is written to a
    file with that delimiter; otherwise it is passed as a DataFrame.
    """

    def make_source(table, sep):
        if sep is None:
            return table
        table.to_csv(tmp_path / "t.csv", sep=sep, index=False)
        return tmp_path / "t.csv"

    def train_model(cells, sep=None, other_columns=None, **options):
        table = make_table(cells, **(other_columns or {})).assign(y=lambda table: table.index * 2)
        model_path = tmp_path / "model"
        tabular.train(make_source(table, sep), "y", task="regression", epochs=1, layers=[], out=model_path, **options)
        model = tabular.load(model_path)

        def parse_cells(*cells, sep=sep, other_columns=None, **parse_options):
            parse_cells.warning_log = WarningLog()
            source = make_source(pd.DataFrame({"x": cells, **(other_columns or {})}), sep)
            ((_, features),) = model.read_chunks(source, parse_cells.warning_log, **parse_options)
            return pytest.approx(features.numeric[:, 0].tolist(), rel=1e-13, nan_ok=True)

        parse_cells.summary = str(model)
        return parse_cells

    return train_model


def test_decimal_separator_from_training_applies_at_prediction(train_parser):
    parse_cells = train_parser(["5.000", "12.300", "800"], "\t", {"w": ["3,5", "4", "1,25"]})
    assert parse_cells("5.000", other_columns={"w": ["3"]}) == [5000]
    assert "decimal comma" in parse_cells.summary
    assert train_parser(["5.000", "12.300"], "\t", decimal=",")("5.000", "1,500") == [5000, 1.5]
    assert train_parser(["5", "12", "9"], ";", {"w": list("aab")}, decimal=".")(
        "5.125", other_columns={"w": ["a"]}
    ) == [5.125]
    assert train_parser(["5", "12", "9"], "\t", {"w": ["3,5", "4", "1"]})("5.000", other_columns={"w": [3]}) == [5000]
    assert train_parser(["5.5", "1,200.5"], "\t")("5.000", "5,000", other_columns={"unused": ["3,5", "1,25"]}) == [
        5,
        5000,
    ]


def test_unambiguous_number_ignores_saved_separator(train_parser):
    assert train_parser(["5,5", "1.200"], ";")(1.234, "3.5", sep=None) == [1.234, 3.5]
    parse_cells = train_parser(["5.5", "1.25"], ",")
    assert parse_cells("3,5", "1.234,5", sep=";") == [3.5, 1234.5]
    assert parse_cells("1.234", "3,5", sep=";", decimal=",") == [1234, 3.5]


@pytest.mark.parametrize(
    ("training_cells", "cells", "sep"),
    [
        (["5.5", "1.25"], ["1.234", "3,5"], "\t"),  # 3,5 conflicts with the training format
        (["5.5", "1.25"], ["1,234"], ";"),
        (["5", "12", "9"], ["1,234"], ","),
        (["5", "12", "9"], ["1.234"], ";"),
    ],
)
def test_ambiguous_number_without_saved_separator_raises(train_parser, training_cells, cells, sep):
    with pytest.raises(ValueError, match=r"row 2, column 'x'.*--decimal"):
        train_parser(training_cells, ",")(*cells, sep=sep, other_columns={"unused": "a"})


def test_percent_sign_must_match_training(train_parser):
    parse_unitless = train_parser(["10", "25", "3"])
    parse_percent = train_parser(["10%", "2.5 %", "0"])
    assert parse_percent("10%", "0") == [0.1, 0]
    for parse_cells, cell in [(parse_unitless, "10%"), (parse_percent, "10"), (parse_percent, 0.1)]:
        with pytest.raises(ValueError, match=r"row 0, column 'x'.*--percent"):
            parse_cells(cell)
    assert (parse_unitless("10%", percent="points"), parse_unitless("10%", percent="share")) == ([10], [0.1])
    assert (parse_percent("10", percent="points"), parse_percent("0.1", percent="share")) == ([0.1], [0.1])
    with pytest.raises(ValueError, match=r"row 2, column 'x'.*--percent"):
        train_parser(["10%", "25%", "3"])
    assert train_parser(["10%", "25%", "3"], percent="points")("7") == [0.07]


def test_date_order_from_training_applies_at_prediction(train_parser):
    parse_cells = train_parser(["03.25.2024", "04.01.2024"])
    assert parse_cells("02.11.2024", "2024-11-02", "2 Nov 2024") == [
        to_epoch_days(2024, 2, 11),
        to_epoch_days(2024, 11, 2),
        to_epoch_days(2024, 11, 2),
    ]
    with pytest.raises(ValueError, match=r"row 1, column 'x'.*--date-order"):
        parse_cells("02.11.2024", "25.03.2024")
    assert parse_cells("02.11.2024", date_order="dmy") == [to_epoch_days(2024, 11, 2)]
    assert train_parser(["2024-03-25", "2024-04-01"], date_order="mdy")("02/11/2024") == [to_epoch_days(2024, 2, 11)]


def test_date_order_is_not_inferred_at_prediction(train_parser):
    parse_cells = train_parser(["2024-03-25", "2024-04-01"])
    assert parse_cells("25/03/2024", "03/25/2024") == [to_epoch_days(2024, 3, 25)] * 2
    with pytest.raises(ValueError, match=r"row 1, column 'x'.*--date-order"):
        parse_cells("25/03/2024", "02/11/2024")


def test_date_order_is_inferred_from_dots_or_other_column(train_parser):
    assert train_parser(["01.02.2024", "03.04.2024"])("05.06.2024") == [to_epoch_days(2024, 6, 5)]
    other_columns = {"end": ["01/25/2024", "03/04/2024"]}
    assert train_parser(["01/02/2024", "03/04/2024"], other_columns=other_columns)(
        "05/06/2024", other_columns={"end": [""]}
    ) == [to_epoch_days(2024, 5, 6)]


@pytest.mark.parametrize(
    ("cells", "years"),
    [
        (["25/03/70", "25-Mar-70", "26/03/71"], [1970, 1970, 1971]),
        (["25/03/66", "25/03/41", "25/03/88", "25/03/04"], [1966, 1941, 1988, 2004]),
        (["25/03/35", "25/03/66", "25/03/50"], [1935, 1966, 1950]),
        (["25/03/24", "25/03/31", "25/03/19"], [2024, 2031, 2019]),
        (["25/03/1866", "25/03/71", "25/03/02"], [1866, 1871, 1902]),
    ],
)
def test_two_digit_years_use_one_century_window(train_parser, cells, years):
    parse_cells = train_parser(cells)
    for cell, year in zip(cells, years, strict=True):
        assert parse_cells(cell) == [to_epoch_days(year, 3, int(cell[:2]))]


def test_first_year_option_sets_century_and_appears_in_summary(train_parser):
    parse_cells = train_parser(["25/03/30", "25/03/66"], first_year=2000)
    assert parse_cells("25/03/66") == [to_epoch_days(2066, 3, 25)]
    assert parse_cells("25/03/66", first_year=1900) == [to_epoch_days(1966, 3, 25)]
    assert "years 2000 to 2099" in parse_cells.summary


MONDAYS = pd.Series(pd.date_range("2024-01-01 20:00", periods=50, freq="7D")).dt.tz_localize("America/Los_Angeles")


@pytest.mark.slow
@pytest.mark.parametrize(
    "cells", [MONDAYS, MONDAYS.astype(str), MONDAYS.astype(object)], ids=["datetime64", "str", "object"]
)
def test_timestamps_are_converted_to_column_time_zone(train_parser, cells):
    assert set(map(tuple, prepare_column(cells).features.numeric[:, 2:])) == {(0, 20 / 24)}
    parse_cells = train_parser(cells)
    winter_time = to_epoch_days(2024, 2, 5, 10)
    summer_time = to_epoch_days(2024, 7, 1, 10)
    assert parse_cells("2024-02-05 10:00", "2024-02-05T18:00Z", "2024-07-01 19:00+02:00") == [
        winter_time,
        winter_time,
        summer_time,
    ]
    assert parse_cells(pd.Timestamp("2024-07-01 17:00", tz="UTC")) == [summer_time]
    assert parse_cells(pd.Timestamp("2024-07-01 10:00")) == [summer_time]
    assert parse_cells("2024-07-01 13:00", zone="America/New_York") == [summer_time]
    assert "America/Los_Angeles time" in parse_cells.summary


def test_fixed_offset_column_accepts_daylight_saving_offset(train_parser):
    parse_cells = train_parser(MONDAYS[:8].astype(str))
    assert parse_cells("2024-07-01 10:00-07:00", "2024-02-05 18:00Z") == [
        to_epoch_days(2024, 7, 1, 10),
        to_epoch_days(2024, 2, 5, 10),
    ]


def test_mixed_offsets_retain_local_times():
    data = prepare_column(["2024-01-01 20:00-08:00", "2024-01-01 20:00+09:00", "2024-01-02 20:00"])
    assert data.features.numeric[:, 2:].tolist() == [[0, 20 / 24], [0, 20 / 24], [1, 20 / 24]]


@pytest.mark.parametrize(
    "time", ["12:00 UTC+03:00", "12:00 GMT+3", "12:00:00 +0300", "4:00 am -05:00", "09:00 UTC", "9:00"]
)
def test_utc_offset_uses_iso_sign_convention(train_parser, time):
    assert train_parser(["2024-01-01T10:00Z", "2024-02-01T11:00Z"])(f"2024-03-05 {time}") == [
        to_epoch_days(2024, 3, 5, 9)
    ]


def test_offset_absent_in_training_logs_warning(train_parser):
    parse_cells = train_parser(["2024-01-01 10:00", "2024-02-01 11:00"])
    assert parse_cells("2024-03-05 12:00+03:00", "2024-03-05 12:00") == [
        to_epoch_days(2024, 3, 5, 9),
        to_epoch_days(2024, 3, 5, 12),
    ]
    assert "converted to UTC in row 0; --zone" in "".join(parse_cells.warning_log)
    assert parse_cells("2024-03-05 12:00+03:00", zone="Europe/Paris") == [to_epoch_days(2024, 3, 5, 10)]


def test_maximum_date_is_parsed(train_parser):
    parse_cells = train_parser(["31/12/9999", "25/03/2024", "9999-12-31"])
    assert parse_cells("31/12/9999", "9999-12-31", "25/03/24") == [
        to_epoch_days(9999, 12, 31),
        to_epoch_days(9999, 12, 31),
        to_epoch_days(2024, 3, 25),
    ]


@given(
    st.datetimes(dt.datetime(1900, 1, 1), dt.datetime(2099, 1, 1)).map(
        lambda timestamp: timestamp.replace(microsecond=0)
    ),
    st.sampled_from(
        ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%d %b %Y", "%a, %d %B %Y", "%B %d, %Y", "%Y%m%d"]
    ),
    st.sampled_from([" %H:%M:%S", "T%H:%M:%S.000", ", %I:%M:%S %p", " at %H.%M.%S", "T%H%M%S"]),
)
def test_date_parsing_round_trips_formatted_timestamp(timestamp, date_format, time_format):
    data = prepare_column([timestamp.strftime(date_format + time_format), "1600-01-01"], date_order="dmy")
    day_fraction = (timestamp - timestamp.replace(hour=0, minute=0, second=0)) / dt.timedelta(days=1)
    expected = [
        to_epoch_days(*timestamp.timetuple()[:6]),
        timestamp.timetuple().tm_yday,
        timestamp.weekday(),
        day_fraction,
    ]
    assert data.features.numeric[0].tolist() == pytest.approx(expected, rel=1e-13)


def test_time_of_day_and_duration_are_parsed_as_seconds(train_parser):
    parse_cells = train_parser(["14:05:10", "09:00:00", "23:59:59"])
    assert parse_cells("14:05:10", "2:05:10 PM", "00:01", dt.time(0, 2), "12:00 am") == [50710, 50710, 60, 120, 0]
    durations = pd.to_timedelta([90.5, 200_000, -30], "s")
    for cells in (durations, durations.astype(str), list(map(str, durations.to_pytimedelta()))):
        assert prepare_column(cells).features.numeric[:, 0].tolist() == [90.5, 200_000, -30]
    with pytest.raises(ValueError, match="wrong unit for a column of times"):
        parse_cells("0.587")


@pytest.mark.parametrize("missing", ["-999", "-999.0", -999, [-999.0]])
def test_numeric_missing_token_matches_by_value(train_parser, missing):
    parse_cells = train_parser(["-999.0", "2.5", "1"], missing=missing)
    assert parse_cells("-999", "-999.000000", "-9.99e2", -999.0, "5") == [np.nan] * 4 + [5]
    assert "1 missing" in parse_cells.summary


def test_numeric_missing_token_accepts_either_decimal_separator(train_parser):
    assert train_parser(["-9,5", "2,5", "1"], missing="-9.5")("-9,50", "3") == [np.nan, 3]


def test_arrow_date_dtype_is_parsed_as_dates():
    cells = pd.Series([dt.date(2024, 1, 1), dt.date(2024, 1, 2)], dtype="date32[pyarrow]")
    assert prepare_column(cells).features.numeric[:, 0].tolist() == [
        to_epoch_days(2024, 1, 1),
        to_epoch_days(2024, 1, 2),
    ]


def test_colon_is_missing_value(train_parser):
    assert train_parser([":", "2.5", "1"])(":", "3") == [np.nan, 3]


@pytest.mark.parametrize("template", ["about {}", "E{}"])
def test_mostly_numeric_column_with_invalid_cells_raises(template):
    with pytest.raises(ValueError, match=r"row 0, column 'x' \(and 49 more\)"):
        prepare_column([f"{i}.5" if i % 6 else template.format(i) for i in range(300)])


def test_ticket_code_column_is_dropped_as_identifier():
    tickets = [str(1000 + 7 * i) if i % 4 else f"PC {i}" for i in range(300)]
    assert dict(prepare_table(make_table(tickets, z=np.arange(300) % 7), "y", ParseOptions()).column_summaries)[
        "x"
    ].startswith("excluded: an ID")


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        (["NA", "EU", ""], ["na", "eu", ""]),
        (["NA", "EU", "EU"], ["eu", "na"]),
        (["NA", "Asia", ""], ["na", "asia", ""]),
        (["NA", "YES", "NO"], ["", "yes", "no"]),
        (["-", "+", "?"], ["-", "+", ""]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["Y", "y", "n"], ["y", "n"]),
        (["Jr.", "jr", "Sr"], ["jr", "sr"]),
    ],
)
def test_category_normalization_preserves_distinct_values(cells, categories):
    data = prepare_column(cells * 10)
    assert data.columns[0].categories == categories
    assert len(set(data.features.categorical[:3, 0])) == len(categories)


@pytest.mark.parametrize("cells", [[0.3, 0.1 + 0.2], ["0.3", "0.30000000000000004"], ["1", "1.0"], ["Yes", "yes"]])
def test_column_differing_only_by_rounding_or_formatting_is_constant(cells):
    with pytest.raises(ValueError, match="excluded: constant"):
        prepare_column(cells * 20)


@pytest.mark.slow
def test_model_ignores_rounding_differences():
    table = pd.DataFrame({"x": [0.3, 0.1 + 0.2, np.nan] * 40, "z": [0.3, 0.1 + 0.2, 7] * 40, "y": [0, 50, 25] * 40})
    first_prediction, second_prediction = tabular.train(table, "y", task="regression", epochs=20).predict(table[:2])
    assert first_prediction == pytest.approx(second_prediction, abs=1e-3)


def prepare_labels(cells, **options):
    return prepare_table(pd.DataFrame({"x": np.arange(len(cells)) % 7, "y": cells}), "y", ParseOptions(), **options)


def test_explicit_classification_preserves_numeric_label_text():
    assert prepare_labels(["1.10", "1.1", "1.2"] * 5, task="classification").targets[0].classes == [
        "1.1",
        "1.10",
        "1.2",
    ]
    assert prepare_labels(["10", "9", "10.0"] * 5).targets[0].classes == ["9", "10"]


def test_labels_are_normalized_like_categories():
    data = prepare_labels(["Yes", "yes", "no", "yes", "NA", "no"])
    assert (data.targets[0].classes, data.target_values[0].tolist()) == (["no", "yes"], [1, 1, 0, 1, 0])
    assert "2 classes, 'no', 'yes'" in dict(data.column_summaries)["y"]
    assert data.notes == ["The label 'Yes' was merged into 'yes', in row 0.", "Excluded 1 row with no target: row 4."]
    assert prepare_labels([">50K", "<=50K", ">50K", ">50K."]).targets[0].classes == ["<=50K", ">50K"]
    assert prepare_labels(["AA", "Aa", "aa"]).targets[0].classes == ["AA", "Aa", "aa"]
    assert len(prepare_labels(list(string.ascii_letters)).targets[0].classes) == 52
    assert prepare_labels(["+", "-", "?"] * 3).targets[0].classes == ["+", "-"]
    assert prepare_labels(["x", "-"] * 3).targets[0].classes == ["-", "x"]


@pytest.mark.parametrize("upper_bound", [99, 260])
def test_one_zero_padded_target_does_not_imply_classification(upper_bound, rng):
    assert prepare_labels(["05", *map(str, rng.integers(10, upper_bound, 599))]).targets[0].task == "regression"
    assert (
        prepare_labels([f"{code:03}" for code in rng.integers(upper_bound, size=600)]).targets[0].task
        == "classification"
    )
