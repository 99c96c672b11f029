"""Reader for delimited text, based on the `csv` module. The expected column names determine the delimiter."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import IO, TYPE_CHECKING, Any

from minigrad.tabular.io.csv_fast_path import SimpleLines
from minigrad.tabular.io.layout import HEADER_SEARCH_ROWS, ROWS_PER_BATCH, Header, RowBatches, find_header
from minigrad.tabular.io.limits import MAX_CHARACTERS_PER_CHUNK, wrap_decompression_errors
from minigrad.tabular.io.table import Row, Table
from minigrad.tabular.io.warning_log import WarningLog

if TYPE_CHECKING:
    from _csv import Reader

DELIMITERS = ",;\t|"
MAX_LINE_LENGTH = 10**7  # in characters; also the limit for one cell

_BLOCK_LENGTH = 2**16  # in characters
_ENCODING_HINT = "Specify the encoding, such as --encoding cp1252 or --encoding utf-16, or save as UTF-8 CSV or .xlsx"


def read_csv_rows(
    file: IO[bytes],
    filename: str,
    expected_names: Collection[str],
    table: Table,
    get_chunk_size: Callable[[int], int] | None,
) -> tuple[RowBatches, Header, str]:
    """Return all rows of `file` (including the header), the location of the header, and the delimiter.

    `table` supplies the encoding and the warning log. `get_chunk_size` maps the column count to the number of rows per
    chunk. It enables the fast path, whose batches are `SimpleLines`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    blocks = _read_text_blocks(file, filename, table.parse_options.encoding)
    lines = itertools.chain.from_iterable(map(io.StringIO, blocks))
    first_lines = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    delimiter, header = _detect_delimiter(first_lines, expected_names)
    chunk_size = get_chunk_size(header.width) if get_chunk_size else 0
    tokenizer = _CsvTokenizer(itertools.chain(first_lines, lines), delimiter, header, table.warning_log)
    return tokenizer.read_batches(chunk_size), header, delimiter


def _detect_delimiter(first_lines: list[str], expected_names: Collection[str]) -> tuple[str, Header]:
    """Return the delimiter whose header has the most expected names and then the most columns, and that header."""
    headers = {}
    for delimiter in DELIMITERS:
        with suppress(csv.Error):  # _CsvTokenizer reports the error later, with its row number
            rows: list[Any] = list(_create_reader(first_lines, delimiter))
            headers[delimiter] = find_header(rows, expected_names)
    if not headers:
        return ",", Header(0, 0, 0)
    text = "".join(first_lines)

    def score_delimiter(delimiter: str) -> tuple[int, int, bool]:
        # In a single-column file with cells such as 3,5 and 1,25, the comma is not a delimiter unless cells are quoted.
        preserves_cells = delimiter not in text or '"' in text
        return headers[delimiter].match_count, headers[delimiter].width, preserves_cells

    best_delimiter = max(headers, key=score_delimiter)
    return best_delimiter, headers[best_delimiter]


def _read_text_blocks(file: IO[bytes], filename: str, encoding: str) -> Iterator[str]:
    """Decode `file`, and yield blocks of complete lines with normalized newlines and no byte order marks."""
    try:
        with wrap_decompression_errors(filename), io.TextIOWrapper(file, encoding) as stream:
            while block := stream.read(_BLOCK_LENGTH) + stream.readline(MAX_LINE_LENGTH):
                if "\0" in block:
                    raise ValueError(f"{filename} contains null bytes, so it is not {encoding} text. {_ENCODING_HINT}")
                if len(block) == _BLOCK_LENGTH + MAX_LINE_LENGTH:
                    raise ValueError(f"a line in {filename} exceeds the limit of {MAX_LINE_LENGTH:,} characters")
                yield block.replace("\ufeff", "").removesuffix("\x1a")  # \x1a is the DOS end-of-file character
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"cannot read {filename} as {encoding}: {error}. {_ENCODING_HINT}") from None


def _create_reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Reader:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


class _CsvTokenizer:
    """Splits lines into numbered batches of rows, and rejects unmatched quotes that would merge several rows."""

    def __init__(self, lines: Iterator[str], delimiter: str, header: Header, warning_log: WarningLog) -> None:
        self._lines = lines
        self._delimiter = delimiter
        self._header = header
        self._warning_log = warning_log
        self._next_row_number = 1

    def read_batches(self, chunk_size: int) -> RowBatches:
        """Yield all rows. Chunks of about `chunk_size` lines use the fast path if they qualify; 0 disables it."""
        first_lines = list(itertools.islice(self._lines, ROWS_PER_BATCH))
        self._cell_boundary_pattern = self._compile_cell_boundary_pattern(first_lines)
        first_rows: list[Any] = self._tokenize_lines(first_lines, self._lines)
        yield self._assign_row_numbers(first_rows)

        names = first_rows[self._header.row_index]
        if len(names) != self._header.width or len(names) < 2:
            chunk_size = 0
        while chunk_lines := self._read_lines(chunk_size):
            if len(chunk_lines) > ROWS_PER_BATCH:
                simple_lines = SimpleLines.from_lines(chunk_lines, self._delimiter, names[0].strip(), len(names))
                if simple_lines:
                    # The last batch goes through the full parser, because it may contain a total or a footnote.
                    del simple_lines[-ROWS_PER_BATCH:]
                    del chunk_lines[:-ROWS_PER_BATCH]
                    yield self._assign_row_numbers(simple_lines)
            remaining_lines = iter(chunk_lines)
            while batch_lines := list(itertools.islice(remaining_lines, ROWS_PER_BATCH)):
                rows = self._tokenize_lines(batch_lines, itertools.chain(remaining_lines, self._lines))
                yield self._assign_row_numbers(rows)

    def _compile_cell_boundary_pattern(self, first_lines: list[str]) -> re.Pattern[str]:
        """Return a pattern for a delimiter between cells, as opposed to punctuation in quoted text.

        Punctuation is followed by a space. That distinguishes it unless the header pads its delimiters too.
        """
        header_index = self._header.row_index
        header_line = first_lines[header_index] if header_index < len(first_lines) else ""
        is_padded = header_line.count(f"{self._delimiter} ") >= self._header.width - 1
        return re.compile(re.escape(self._delimiter) + ("" if is_padded else "(?! )"))

    def _read_lines(self, chunk_size: int) -> list[str]:
        """Read batches of lines until they exceed `chunk_size` lines or `MAX_CHARACTERS_PER_CHUNK` characters."""
        chunk_lines: list[str] = []
        character_count = 0
        while batch_lines := list(itertools.islice(self._lines, ROWS_PER_BATCH)):
            chunk_lines += batch_lines
            if len(chunk_lines) > chunk_size:
                break
            character_count += sum(map(len, batch_lines))
            if character_count > MAX_CHARACTERS_PER_CHUNK:
                break
        return chunk_lines

    def _assign_row_numbers(self, rows: list[Any]) -> tuple[range, list[Any]]:
        first_row_number = self._next_row_number
        self._next_row_number += len(rows)
        return range(first_row_number, self._next_row_number), rows

    def _tokenize_lines(self, lines: list[str], following_lines: Iterator[str]) -> list[Row]:
        """Split `lines` into rows. A quoted cell that continues past the last line consumes `following_lines`."""
        with suppress(csv.Error):
            rows: list[Any] = list(_create_reader(lines, self._delimiter, strict=True))
            if len(rows) == len(lines):  # each line is a well-formed row, so no further check is needed
                return rows

        reader_lines, raw_lines = itertools.tee(itertools.chain(lines, following_lines))
        reader = _create_reader(reader_lines, self._delimiter)
        rows = []
        while reader.line_num < len(lines):
            start_line_number = reader.line_num
            row_number = self._next_row_number + len(rows)
            try:
                row = next(reader)
            except csv.Error as error:
                raise ValueError(f"row {row_number} has an unclosed quote or an oversized cell: {error}") from None
            rows.append(row)
            row_lines = list(itertools.islice(raw_lines, reader.line_num - start_line_number))
            if row_number > self._header.row_index and (len(row_lines) > 1 or len(row) < self._header.width):
                self._check_quotes(row_number, row_lines)
        return rows

    def _check_quotes(self, row_number: int, row_lines: list[str]) -> None:
        """Raise `ValueError` if the row has an unmatched quote, and log a warning if it is a multiline data row."""
        is_multiline = len(row_lines) > 1
        if self._has_unmatched_quote(row_lines):
            extent = f" that spans the next {len(row_lines) - 1:,} lines" if is_multiline else ""
            raise ValueError(
                f"row {row_number} has an unescaped or unclosed quote{extent}. "
                "Remove the quote, or double it and enclose the cell in quotes"
            )
        if is_multiline and row_number > self._header.row_index + 1:
            self._warning_log.add("A quoted cell spans multiple lines in {rows}.", [row_number])

    def _has_unmatched_quote(self, lines: list[str]) -> bool:
        """Return whether the quotes in `lines` are unbalanced, or most of the lines are valid rows by themselves."""
        delimiter_regex = re.escape(self._delimiter)
        unpadded_lines = (re.sub(rf'" +(?={delimiter_regex}|$)', '"', line) for line in lines)
        try:
            list(_create_reader(unpadded_lines, self._delimiter, strict=True))
        except csv.Error:
            return True

        width = self._header.width
        nonblank_lines = [line for line in lines if line.strip()]
        valid_row_count = 0
        for line in nonblank_lines:
            unquoted_line = re.sub(rf'(^|{delimiter_regex}) *"[^"]*" *(?={delimiter_regex}|$)', r"\1", line)
            cells = self._cell_boundary_pattern.split(unquoted_line)
            if len(cells) >= width and not "".join(cells[width:]).strip():
                valid_row_count += 1
        return len(nonblank_lines) > 1 and 2 * valid_row_count > len(nonblank_lines)
