"""Option types and option parsers for the commands that read tables."""

from typing import Annotated, Any

import typer

FORMATS_HELP = "CSV or other delimited text, .xlsx, .parquet, or - for standard input."


def _create_column_option(help_text: str) -> Any:
    return typer.Option(metavar="COLUMN", help=f"{help_text} May be repeated.")


Task = Annotated[str | None, typer.Option(help="classification or regression. Inferred from the target by default.")]
Ignore = Annotated[list[str] | None, _create_column_option("Exclude this column.")]
Numeric = Annotated[list[str] | None, _create_column_option("Treat this column as numeric.")]
Categorical = Annotated[list[str] | None, _create_column_option("Treat this column as categorical.")]
Layers = Annotated[str | None, typer.Option(metavar="WIDTHS", help="Hidden layer widths, such as 64,64.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Number of rows per step.")]
Epochs = Annotated[int | None, typer.Option(min=1, help="Number of epochs for each network.")]
Seed = Annotated[int, typer.Option(min=0, help="Random seed for the split, the initial weights and shuffling.")]

# One option for each field of minigrad.tabular.io.options.ParseOptions.
Encoding = Annotated[str, typer.Option(help="Text encoding of the file, such as cp1252 or utf-16.")]
Sheet = Annotated[str | None, typer.Option(metavar="NAME", help="Worksheet to read from a workbook.")]
Decimal = Annotated[str | None, typer.Option(metavar="SEPARATOR", help="Decimal separator: . or ,")]
Percent = Annotated[str | None, typer.Option(metavar="MODE", help="share if 10% is 0.1, points if it is 10.")]
DateOrder = Annotated[str | None, typer.Option(metavar="ORDER", help="Field order of 01/02/03: dmy, mdy or ymd.")]
FirstYear = Annotated[int | None, typer.Option(metavar="YEAR", help="Earliest year that a two-digit year can denote.")]
Zone = Annotated[
    str | None, typer.Option(metavar="NAME", help="Zone of times without one, such as Europe/Paris or +03:00.")
]
Missing = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Extra missing-value token. May be repeated.")]


def drop_unset_options(**options: Any) -> dict[str, Any]:
    """Return `options` without the None values, so that the library's defaults apply to them."""
    return {name: value for name, value in options.items() if value is not None}


def parse_layer_widths(text: str | None) -> list[int] | None:
    """Parse the value of --layers: integers separated by commas or spaces."""
    if text is None:
        return None
    try:
        return [int(width) for width in text.replace(",", " ").split()]
    except ValueError:
        raise ValueError(f"--layers must be a list of integers such as 64,64, got {text!r}") from None


def parse_class_weight(text: str | None) -> str | dict[str, float] | None:
    """Parse the value of --class-weight. Text without "=", such as "balanced", is returned unchanged."""
    if text is None or "=" not in text:
        return text
    try:
        pairs = (assignment.rsplit("=", 1) for assignment in text.split(","))
        return {label.strip(): float(weight) for label, weight in pairs}
    except ValueError:
        raise ValueError(f"--class-weight must be balanced, or weights such as yes=5,no=1, got {text!r}") from None
