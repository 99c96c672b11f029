"""Fast path for streaming a long CSV file at prediction time.

It applies to lines that are each a complete row, with no whitespace to strip and no formula to escape. pandas parses
only the required columns, and the lines are copied to the output unchanged.
"""

import io
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pandas as pd

from minigrad.tabular.io.table import RawColumn, Table, normalize_column_name

_SIMPLE_CELL_REGEX = (
    r'(?:[^\s",=@+-][^",\n]*+(?<!\s)'  # unquoted text that does not start like a formula
    r"|-[\d.]++(?:e[-+]?\d++)?+"  # a negative number
    r'|"[^\s"=@+-][^"\n]*+(?<!\s)"'  # quoted text on one line
    r'|""|)'  # an empty cell
)


class SimpleLines(list[Any]):
    """Comma-delimited lines, without line terminators, that qualify for the fast path."""

    @staticmethod
    def from_lines(lines: list[str], delimiter: str, first_column_name: str, column_count: int) -> SimpleLines | None:
        """Convert `lines`, or return None if any of them is blank, repeats the header or needs the full parser."""
        text = "".join(lines)
        if delimiter != "," and ("," in text or '"' in text):
            return None
        text = text.replace(delimiter, ",")
        not_blank_or_header_regex = rf'(?!,*+\n|"?{re.escape(first_column_name)}"?[,\n])'
        cells_regex = rf"{_SIMPLE_CELL_REGEX}(?>,{_SIMPLE_CELL_REGEX}){{{column_count - 1}}}"
        if not re.fullmatch(rf"(?:{not_blank_or_header_regex}{cells_regex}\n)*+", text):
            return None
        return SimpleLines(text.split("\n")[:-1])

    def to_table(
        self, empty_table: Table, names: list[str], row_numbers: Sequence[int], expected_names: Collection[str]
    ) -> Table:
        """Return a chunk with only the columns in `expected_names`, and the other fields of `empty_table`.

        Columns that earlier chunks added to `empty_table.float_column_names` are parsed directly as floats if possible.
        """
        expected_keys = set(map(normalize_column_name, expected_names))
        column_indices = [index for index, name in enumerate(names) if normalize_column_name(name) in expected_keys]
        content = "\n".join(self).encode()

        def parse_columns(float_indices: list[int]) -> Table:
            dtypes: Any = dict.fromkeys(column_indices, object) | dict.fromkeys(float_indices, float)
            na_values: Any = {index: ["", "NA"] for index in float_indices}
            options: dict[str, Any] = {
                "names": range(len(names)),
                "usecols": column_indices,
                "keep_default_na": False,
                "skip_blank_lines": False,
            }
            frame = pd.read_csv(io.BytesIO(content), dtype=dtypes, na_values=na_values, **options)
            columns = []
            for index in column_indices:
                cells = frame[index] if index in float_indices else frame[index].tolist()
                columns.append(RawColumn(names[index], cells, row_numbers))
            return replace(empty_table, columns=columns, row_labels=row_numbers, csv_lines=self)

        with suppress(ValueError):
            return parse_columns([index for index in column_indices if names[index] in empty_table.float_column_names])
        return parse_columns([])
