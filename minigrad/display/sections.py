"""Structured output: a result defines its sections once, and they are rendered as terminal text or as HTML."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rich.console import Console, Group, RenderableType
from rich.constrain import Constrain
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from minigrad.display.encoding import get_stdout_encoding, make_encodable
from minigrad.display.html import render_template

_MAX_PROSE_WIDTH = 100
_REPR_WIDTH = 240


class Section(NamedTuple):
    """A heading, followed by an optional paragraph and an optional table.

    Attributes:
        title: The heading.
        note: The paragraph above the table.
        header: The column names. If all are empty, the header row is omitted.
        rows: The cells of the table.
        is_prose: Whether the cells contain sentences. Otherwise they contain names and numbers, in a monospace font.
    """

    title: str
    note: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    is_prose: bool = False


class Displayable:
    """Base class that implements `repr`, Rich output and Jupyter output from a result's list of sections."""

    def build_sections(self) -> Iterable[Section]:
        """Return the sections to display, in order."""
        raise NotImplementedError

    def __rich_console__(self, console: Console, _: object) -> Iterator[RenderableType]:
        return self._render_sections(console.encoding)

    def _render_sections(self, encoding: str) -> Iterator[RenderableType]:
        def make_text(content: str, style: str = "") -> Text:
            # Characters are substituted before Rich measures the text, so that the columns stay aligned.
            return Text(make_encodable(content, encoding), style)

        for index, section in enumerate(self.build_sections()):
            separator = "\n" if index > 0 else ""
            yield make_text(separator + section.title, style="bold")
            if section.note:
                yield Constrain(make_text(section.note), _MAX_PROSE_WIDTH)
            if section.rows:
                columns = [Column(make_text(name), overflow="fold") for name in section.header]
                table = Table(*columns, box=None, show_header=any(section.header), header_style="underline")
                for row in section.rows:
                    table.add_row(*map(make_text, row))
                max_width = _MAX_PROSE_WIDTH if section.is_prose else None
                yield Constrain(Padding(table, (1, 0, 0, 1), expand=False), max_width)

    def __repr__(self) -> str:
        buffer = io.StringIO()
        content = Group(*self._render_sections(get_stdout_encoding()))
        Console(file=buffer, width=_REPR_WIDTH, color_system=None, force_jupyter=False).print(content)
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # Otherwise IPython uses its list formatter for results that subclass list.

    def _repr_html_(self) -> str:
        return render_template("notebook.html", sections=self.build_sections())
