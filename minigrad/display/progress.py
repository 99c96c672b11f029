"""Progress bars for standard error and for Jupyter. Import this module lazily, because Rich is slow to load."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from numba.core import event
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, track

from minigrad.display.html import render_template

_MIN_NOTEBOOK_REFRESH_SECONDS = 0.1


def is_in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel."""
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


@contextmanager
def open_notebook_bar(total: float) -> Iterator[Callable[[float, str], None]]:
    """Show an HTML progress bar that needs no widgets, and yield a function `update_bar(completed_count, status)`."""
    display_handle = sys.modules["IPython.display"].DisplayHandle()
    latest_count = 0.0
    latest_status = ""
    next_refresh_time = 0.0

    def render_mime_bundle() -> dict[str, str]:
        html = render_template("progress.html", completed=latest_count, total=total, text=latest_status)
        return {"text/html": html, "text/plain": latest_status}

    def update_bar(completed_count: float, status: str) -> None:
        nonlocal latest_count, latest_status, next_refresh_time
        latest_count = completed_count
        latest_status = status
        if time.monotonic() >= next_refresh_time:
            display_handle.update(render_mime_bundle(), raw=True)
            next_refresh_time = time.monotonic() + _MIN_NOTEBOOK_REFRESH_SECONDS

    display_handle.display(render_mime_bundle(), raw=True)
    try:
        yield update_bar
    finally:
        display_handle.update(render_mime_bundle(), raw=True)


@contextmanager
def open_training_bar(
    epochs: int, format_status: Callable[[], str], eager_reason: str | None
) -> Iterator[Callable[[float], None]]:
    """Show the progress bar of `fit`, and yield a function that takes the number of completed epochs.

    That number may be fractional. `format_status` returns the text beside the bar. `eager_reason` is None for a
    compiled run.
    """
    execution_mode = "compiled" if eager_reason is None else "eager"
    if is_in_notebook():
        mode_label = execution_mode if eager_reason is None else f"{execution_mode}: {eager_reason}"
        with open_notebook_bar(epochs) as update_bar:
            yield lambda completed_epochs: update_bar(completed_epochs, f"{format_status()}  ({mode_label})")
        return

    console = Console(stderr=True, markup=False, highlight=False)
    if eager_reason is not None:
        console.print(f"Running eagerly: {eager_reason}.")
    progress = Progress(
        TextColumn(execution_mode, style="bold"),
        BarColumn(bar_width=20),
        TextColumn("{task.description}"),
        TimeElapsedColumn(),
        console=console,
        redirect_stdout=sys.stdout.isatty(),  # Redirecting a piped stdout would send a callback's output to stderr.
    )
    task_id = progress.add_task(format_status(), total=epochs)
    with progress, event.install_listener("numba:compile", _CompileListener(console)):
        yield lambda completed_epochs: progress.update(task_id, completed=completed_epochs, description=format_status())


def track_progress[Item](items: Iterable[Item], title: str, item_count: int, progress: bool | None) -> Iterable[Item]:
    """Wrap `items` in a progress bar. With `progress=None`, show it only if standard error is a terminal."""
    if progress and is_in_notebook():
        return _track_in_notebook(items, title, item_count)
    console = Console(stderr=True, force_jupyter=False)
    is_enabled = console.is_terminal if progress is None else progress
    return track(items, title, total=item_count, console=console) if is_enabled else items


def _track_in_notebook[Item](items: Iterable[Item], title: str, item_count: int) -> Iterator[Item]:
    with open_notebook_bar(item_count) as update_bar:
        update_bar(0, title)
        for completed_count, item in enumerate(items, start=1):
            update_bar(completed_count, title)
            yield item


class _CompileListener(event.Listener):
    """Prints a notice at the first `numba:compile` event, which numba emits only on a cache miss."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.has_printed = False

    def on_start(self, compile_event: event.Event) -> None:
        if not self.has_printed:
            self.has_printed = True
            self.console.print("Compiling kernels for the first time. This takes a few seconds, and is cached.")

    def on_end(self, compile_event: event.Event) -> None:
        pass
