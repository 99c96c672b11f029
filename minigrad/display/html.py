"""HTML rendering from the Jinja templates in `templates/`. All interpolated values are escaped."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import jinja2

from minigrad.io.files import FilePath, write_atomically
from minigrad.io.overwrite import SIGNATURE

_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("minigrad.display"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_template(template_name: str, /, **variables: object) -> str:
    """Render the template `template_name` with `variables`, and with `signature` set to `SIGNATURE`."""
    return _environment.get_template(template_name).render(signature=SIGNATURE, **variables)


class Tile(NamedTuple):
    """A metric in an HTML report: `value` in a large font, with `title` above it and `note` below it."""

    title: str
    value: str
    note: str


@dataclass
class HtmlPage:
    """A self-contained HTML document, which loads no other file and needs no network. Jupyter displays it inline.

    Attributes:
        html: The source of the document.
        path: The path to which it was last saved, or None.
    """

    html: str = field(repr=False)
    path: Path | None = None

    def save(self, path: FilePath) -> None:
        """Write the document atomically, encoded as UTF-8.

        Args:
            path: The output file. An existing file is replaced.
        """
        write_atomically(path, self.html.encode())
        self.path = Path(path)

    def _repr_html_(self) -> str:
        return render_template("frame.html", html=self.html)
