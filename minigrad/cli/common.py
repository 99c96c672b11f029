"""Options, error handling and output helpers that several commands use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from minigrad.display.formatting import format_json
from minigrad.io.overwrite import OutputKind, check_output

OutputDirectory = Annotated[Path, typer.Option("--out", file_okay=False, metavar="DIR", help="Output directory.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Print an input error and exit with status 2. The message names the cause, so the traceback is omitted."""
    try:
        yield
    except BrokenPipeError:  # Raised by a pipe into `head`, for example. Typer handles it without a message.
        raise
    except (ValueError, TypeError, OSError, ArithmeticError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(2) from None


def print_json(result: object) -> None:
    """Print `result` as one line of JSON, with null in place of NaN and infinity."""
    print(format_json(result))


def prepare_output_path(output_directory: Path, filename: str, kind: OutputKind, *protected_paths: Path | None) -> Path:
    """Create `output_directory`, and return the path of `filename` in it after validating it with `check_output`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    output_path = output_directory / filename
    check_output(output_path, kind, protected_paths)
    return output_path
