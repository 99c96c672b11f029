"""The `minigrad play` command, which starts the playground's server."""

import os
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from minigrad.cli import table_options
from minigrad.cli.common import exit_on_input_error
from minigrad.cli.optimizer_options import OptimizerFiles
from minigrad.cli.user_modules import load_optimizer_classes

_PORT_HELP = "The port to listen on. Default: 8642, or any free port if that is in use."


def play(
    file: Annotated[Path | None, typer.Argument(help="A table to load. Or drop one on the page.")] = None,
    target: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, metavar="N", help=_PORT_HELP)] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Print the URL; do not open a browser.")] = False,
    optimizer_files: OptimizerFiles = None,
    task: table_options.Task = None,
    ignore: table_options.Ignore = None,
    numeric: table_options.Numeric = None,
    categorical: table_options.Categorical = None,
    encoding: table_options.Encoding = "utf-8-sig",
    sheet: table_options.Sheet = None,
    decimal: table_options.Decimal = None,
    percent: table_options.Percent = None,
    date_order: table_options.DateOrder = None,
    first_year: table_options.FirstYear = None,
    zone: table_options.Zone = None,
    missing: table_options.Missing = None,
) -> None:
    """Open a web page that visualizes a model during training, including each weight's update. Ctrl-C stops it."""
    import asyncio
    import webbrowser

    from minigrad.play.optimizers import build_optimizer_specs
    from minigrad.play.server import Server
    from minigrad.play.tables import load_table

    arguments: dict[str, Any] = {
        "target": target,
        "task": task,
        "encoding": encoding,
        "sheet": sheet,
        "decimal": decimal,
        "percent": percent,
        "date_order": date_order,
        "first_year": first_year,
        "zone": zone,
        "ignore": ignore,
        "numeric": numeric,
        "categorical": categorical,
        "missing": missing,
    }
    options = {name: value for name, value in arguments.items() if value not in (None, "utf-8-sig")}
    with exit_on_input_error():
        if (file is None) != (target is None):
            raise ValueError("FILE and --target must be specified together")
        if options and file is None:
            raise ValueError(f"--{min(options).replace('_', '-')} is a table option and requires FILE")
        table = None if file is None else load_table(file, options)
        specs = build_optimizer_specs({path: load_optimizer_classes(path) for path in optimizer_files or ()})
        server = Server(port, specs, table)
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # a shell starts a background job with SIGINT ignored
        signal.signal(signal_number, signal.default_int_handler)
    # A table is written to a temporary file while it is parsed. Setting `tempfile.tempdir` to this directory ensures
    # that every such file is deleted when the server exits.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tempfile.tempdir, suppress(KeyboardInterrupt):
        print(server.access_control.url, flush=True)
        print("The playground is running at that URL, for this machine only. Ctrl-C stops it.", file=sys.stderr)
        if not no_browser:
            # `webbrowser.open` runs in a thread, because with some browsers it blocks until they exit.
            browser_url = server.access_control.create_single_use_url()
            threading.Thread(target=webbrowser.open, args=[browser_url], daemon=True).start()
        # With the default interval, a session waits 5 ms for the GIL after each kernel while another thread is busy.
        sys.setswitchinterval(0.0005)
        asyncio.run(server.serve_forever())
    sys.stdout.flush()
    os._exit(0)  # a thread may be inside numba's compiler, where it can be neither joined nor interrupted
