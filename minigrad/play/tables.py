"""Loading a user's table, either uploaded from the page or named on the command line."""

import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import minigrad as mg
from minigrad.display.formatting import escape_unprintable, truncate_names
from minigrad.play import limits
from minigrad.play.datasets import Dataset

# Keyword arguments of `tabular.encode`. The form field of a list option has one item per line.
_SCALAR_OPTIONS = ("target", "task", "encoding", "sheet", "decimal", "percent", "date_order", "first_year", "zone")
_LIST_OPTIONS = ("ignore", "numeric", "categorical", "missing")
_COLUMN_OPTIONS = ("target", "task", "ignore", "numeric", "categorical")  # `tabular.column_names` does not take these
# The reader selects the format by file suffix, and reads any other file as text. Only the suffix of an uploaded file's
# name is used in a path.
_KNOWN_SUFFIXES = (".xlsx", ".xlsm", ".parquet", ".pq", ".gz", ".xls", ".xlsb", ".ods", ".numbers", ".zip")
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")
_MAX_DISPLAY_NAME_LENGTH = 60
_NO_TABLE_MESSAGE = "no table is loaded; drop a file on the page"


@dataclass
class TableFile:
    """The content of a table file, and the options for parsing it."""

    name: str
    content: bytes = field(repr=False)
    script_path: str  # the default path of the file in an exported script
    options: dict[str, Any] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    target: str = ""  # the target column of the last `load_dataset` call, whether explicit or inferred

    def __post_init__(self) -> None:
        _check_file_size(self.name, len(self.content))

    def to_fields(self) -> dict[str, str]:
        """Return the options as the text of the page's form fields."""
        scalar_fields = {name: str(self.options.get(name, "")) for name in _SCALAR_OPTIONS}
        list_fields = {name: "\n".join(self.options.get(name, ())) for name in _LIST_OPTIONS}
        return scalar_fields | list_fields | {"target": self.target}

    def update_options(self, fields: Mapping[str, str]) -> None:
        """Set options from the text of form fields. An empty field removes its option."""
        options = dict(self.options)
        if "sheet" in fields:
            options["target"] = ""  # a different sheet has different columns
        for name, text in fields.items():
            if name in _LIST_OPTIONS:
                options[name] = [line for line in text.splitlines() if line]
            elif name == "first_year" and text.strip().isdecimal():
                options[name] = int(text)
            elif name in _SCALAR_OPTIONS:
                options[name] = text
            else:
                raise ValueError(f"unknown table option {name!r}")
        self.options = {name: value for name, value in options.items() if value}

    def load_dataset(self) -> Dataset:
        """Parse and encode the table, and update `columns` and `target`."""
        parse_options = {name: value for name, value in self.options.items() if name not in _COLUMN_OPTIONS}
        with self._write_temporary_file() as path:
            try:
                column_names = mg.tabular.column_names(path, **parse_options)
                self.columns = [name for name in dict.fromkeys(column_names) if name]
            except ValueError:  # with an explicit target, `encode` may still identify the sheet or the header row
                if "target" not in self.options:
                    raise
            self.target = self.options.get("target") or self._get_default_target()
            encode_options: dict[str, Any] = {**self.options, "target": self.target}
            table = mg.tabular.encode(path, **encode_options)
        self.target = table.target
        self.columns = [name for name, _ in table.accounts if name]
        row_count = len(table.y) + len(table.y_test)
        _check_table_shape(row_count, len(table.input_names), len(table.classes or ()), table.target)
        return Dataset(
            table.X,
            table.y,
            table.X_test,
            table.y_test,
            input_names=_format_names(table.input_names),
            classes=_format_names(table.classes or []),
            source_code=self._generate_source_code(),
            target_name=_format_names([table.target])[0],
            table=table,
        )

    def _generate_source_code(self) -> str:
        options = self.options | {"target": self.target}
        keyword_arguments = "".join(f", {name}={value!r}" for name, value in options.items())
        return (
            "# To read the table from a different path, pass that path as the first command-line argument.\n"
            f"path = sys.argv[1] if len(sys.argv) > 1 else {self.script_path!r}\n"
            f"table = mg.tabular.encode(path{keyword_arguments})\n"
            "X, y, X_test, y_test = table.X, table.y, table.X_test, table.y_test"
        )

    def _get_default_target(self) -> str:
        """Return the name of the last column, which is the target until the user selects one."""
        numeric_name_count = sum(bool(_NUMBER_PATTERN.fullmatch(name)) for name in self.columns)
        if 2 * numeric_name_count > len(self.columns):
            raise ValueError(
                f"{self.name} appears to have no header, because its first row is numeric. Add a header row or, if "
                "those numbers are the column names, select the target column"
            )
        return self.columns[-1] if self.columns else ""

    @contextmanager
    def _write_temporary_file(self) -> Iterator[Path]:
        """Yield the path of a temporary file with `content`, and apply the playground's limits to the reader."""
        from minigrad.tabular.io.limits import override_limits

        suffix = next((suffix for suffix in _KNOWN_SUFFIXES if self.name.lower().endswith(suffix)), ".csv")
        with (
            tempfile.TemporaryDirectory() as directory,
            override_limits(limits.MAX_DECOMPRESSED_BYTES, limits.MAX_CELL_COUNT),
        ):
            path = Path(directory, f"table{suffix}")
            path.write_bytes(self.content)
            try:
                yield path
            except ValueError as error:
                raise ValueError(str(error).replace(str(path), self.name)) from None


LoadedTable = tuple[TableFile, Dataset]


class TableStore:
    """A session's tables: the active one, and the latest upload, which differs from it while it fails to load."""

    def __init__(self, initial_table: LoadedTable | None) -> None:
        self._active_file: TableFile | None = None
        self._dataset: Dataset | None = None
        if initial_table is not None:
            self._active_file, self._dataset = initial_table
        self._latest_file = self._active_file

    @property
    def is_reloading_active_file(self) -> bool:
        """Whether the latest upload has the same name as the active file."""
        if self._active_file is None or self._latest_file is None:
            return False
        return self._active_file.name == self._latest_file.name

    def get_dataset(self) -> Dataset:
        """Return the dataset of the active file."""
        if self._dataset is None:
            raise ValueError(_NO_TABLE_MESSAGE)
        return self._dataset

    def add_upload(self, name: str, content: bytes) -> None:
        """Store an uploaded file. A file that is uploaded again under the same name keeps its options."""
        base_name = name.replace("\\", "/").rpartition("/")[2][-200:]
        display_name = escape_unprintable(base_name)
        known_files = (self._latest_file, self._active_file)
        options = next((file.options for file in known_files if file and file.name == display_name), {})
        self._latest_file = TableFile(display_name, content, f"./{base_name}", options)

    def load_latest(self, fields: Mapping[str, str], validate_dataset: Callable[[Dataset], None]) -> None:
        """Load the latest upload with the options in `fields`, and activate it unless `validate_dataset` raises.

        The new options persist even if loading fails, because a file may need several.
        """
        if self._latest_file is None:
            raise ValueError(_NO_TABLE_MESSAGE)
        self._latest_file = copy(self._latest_file)
        self._latest_file.update_options(fields)
        dataset = self._latest_file.load_dataset()
        validate_dataset(dataset)
        self._active_file = self._latest_file
        self._dataset = dataset

    def discard_latest(self) -> None:
        """Discard an upload or an option change that failed to load."""
        self._latest_file = self._active_file

    def build_view(self) -> dict[str, Any]:
        """Return the state of the page's table form."""
        file = self._latest_file
        if file is None:
            return {"name": None}
        return {
            "name": file.name,
            "columns": [(name, escape_unprintable(name)) for name in file.columns],
            "fields": file.to_fields(),
            "activeName": self._active_file.name if self._active_file else None,
            "isRejected": file is not self._active_file,
        }


def load_table(path: Path, options: dict[str, Any]) -> LoadedTable:
    """Load the table at `path`. `options` are keyword arguments of `tabular.encode`."""
    _check_file_size(path.name, path.stat().st_size)
    with path.open("rb") as stream:
        content = stream.read(limits.MAX_FILE_BYTES + 1)  # bounded, because `st_size` is 0 for a pipe
    file = TableFile(escape_unprintable(path.name), content, str(path.resolve()), options)
    return file, file.load_dataset()


def _check_file_size(name: str, byte_count: int) -> None:
    if byte_count > limits.MAX_FILE_BYTES:
        raise ValueError(
            f"the file size limit is {limits.MAX_FILE_BYTES // 10**6} MB, but {name} is {byte_count / 10**6:,.1f} MB; "
            "use a sample of its rows, or minigrad train"
        )


def _check_table_shape(row_count: int, input_count: int, class_count: int, target: str) -> None:
    if class_count > limits.MAX_CLASS_COUNT:
        raise ValueError(
            f"the target must have at most {limits.MAX_CLASS_COUNT} classes, but {target!r} has {class_count:,}; "
            "select a different target column"
        )
    max_input_count = min(limits.MAX_INPUT_COUNT, limits.MAX_ENCODED_VALUES // row_count)
    if input_count > max_input_count:
        raise ValueError(
            f"a table of {row_count:,} rows must encode to at most {max_input_count:,} inputs, got {input_count:,}; "
            "--ignore some columns, such as those with many categories"
        )


def _format_names(names: list[Any]) -> list[str]:
    return truncate_names(list(map(escape_unprintable, names)), _MAX_DISPLAY_NAME_LENGTH)
