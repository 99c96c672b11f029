"""Matplotlib helpers. Figures are created without pyplot, so they need no display and modify no global state."""

import base64
import io
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from minigrad.arrays import Array
from minigrad.display.formatting import truncate_names
from minigrad.io.files import FilePath, write_atomically
from minigrad.io.overwrite import SIGNATURE

_COLORMAP_INDICES = {"tab10": range(10), "Dark2": range(8), "tab20b": range(0, 20, 2)}
_COLORS = [to_hex(matplotlib.colormaps[name](i)) for name, indices in _COLORMAP_INDICES.items() for i in indices]
_IMAGE_FORMATS = ("png", "svg", "pdf")

# Legend dimensions, in characters.
_LEGEND_WIDTH = 44
_LEGEND_HANDLE_WIDTH = 6
_MAX_LEGEND_LABEL_WIDTH = 34


class NotebookFigure(Figure):
    """A figure that Jupyter always displays. It displays a standard `Figure` only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return _render_figure(self, "png")


def create_axes(height: float = 3.2) -> Axes:
    """Return the axes of a new figure, `height` inches tall, that is narrow enough to be legible on a phone."""
    return NotebookFigure(figsize=(4.4, height), layout="constrained").subplots()


def truncate_to_width(names: Sequence[str], max_width: int) -> list[str]:
    """Truncate `names` to the width of `max_width` Latin characters. CJK characters and emoji are twice as wide."""
    has_wide_characters = any(unicodedata.east_asian_width(character) in "WF" for name in names for character in name)
    return truncate_names(names, max_width // 2 if has_wide_characters else max_width)


def add_legend(axes: Axes, handles: Sequence[Artist] = (), names: Sequence[str] = ()) -> None:
    """Add a legend below `axes`, so that it covers no data. `handles` defaults to the lines that have labels."""
    handles = handles or [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
    names = names or [str(handle.get_label()) for handle in handles]
    labels = truncate_to_width(names, _MAX_LEGEND_LABEL_WIDTH)
    column_width = _LEGEND_HANDLE_WIDTH + max(map(len, labels), default=0)
    column_count = max(1, _LEGEND_WIDTH // column_width)
    # Matplotlib omits labels that start with "_", so create the legend with placeholders and then replace them.
    legend = axes.figure.legend(
        handles, ["name"] * len(handles), loc="outside lower center", ncols=column_count, frameon=False, columnspacing=1
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(escape_mathtext(label))


def get_color(index: int) -> str:
    """Return the hex color of series `index`. The palette repeats cyclically."""
    return _COLORS[index % len(_COLORS)]


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, which Matplotlib would parse as the delimiters of a formula."""
    return text.replace("$", r"\$")


def style_axes(axes: Axes, title: str = "", xlabel: str = "", ylabel: str = "") -> Figure:
    """Set the title and the axis labels, hide the top and right spines, and return the figure of `axes`."""
    axes.set_title(escape_mathtext(title), loc="left", fontsize=11, fontweight="bold")
    axes.set(xlabel=escape_mathtext(xlabel), ylabel=escape_mathtext(ylabel))
    axes.spines[["top", "right"]].set_visible(False)
    return cast(Figure, axes.figure)


def mask_for_log_axis(values: ArrayLike) -> Array:
    """Return `values` in float64, with NaN in place of each value that a logarithmic axis cannot display."""
    array = np.asarray(values, np.float64)
    return np.where((array > 1e-100) & (array < 1e100), array, np.nan)


def get_image_format(path: FilePath) -> str:
    """Return "png", "svg" or "pdf" according to the suffix of `path`. Raise `ValueError` for any other suffix."""
    image_format = Path(path).suffix[1:].lower()
    if image_format not in _IMAGE_FORMATS:
        raise ValueError(f"the image path must end in .png, .svg or .pdf, got {str(path)!r}")
    return image_format


def save_figure(figure: Figure, path: FilePath) -> None:
    """Write `figure` to `path` atomically, in the format that the suffix of `path` specifies."""
    write_atomically(path, _render_figure(figure, get_image_format(path)))


def encode_data_url(figure: Figure) -> str:
    """Return `figure` as an SVG data URL. Text is stored as text, so the browser's fonts render any language."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        svg = _render_figure(figure, "svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _render_figure(figure: Figure, image_format: str) -> bytes:
    buffer = io.BytesIO()
    # A user's "tight" setting would crop the figure, and race.html depends on the coordinates of the axes.
    with matplotlib.rc_context({"savefig.bbox": "standard"}):
        figure.savefig(buffer, format=image_format, dpi=130, metadata={"Creator": SIGNATURE})
    return buffer.getvalue()
