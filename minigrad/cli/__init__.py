"""The `minigrad` command. Results go to standard output; progress and messages go to standard error."""

import atexit
import gc
import io
import sys

import typer

from minigrad.cli.demo import run_demo
from minigrad.cli.explain import explain_step
from minigrad.cli.kernels import check_kernels
from minigrad.cli.play import play
from minigrad.cli.race import race_optimizers
from minigrad.cli.tabular import compare_optimizers, export_model, predict_table, train_model

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("demo")(run_demo)
app.command("play")(play)
app.command("train")(train_model)
app.command("predict")(predict_table)
app.command("export")(export_model)
app.command("compare")(compare_optimizers)
app.command("explain")(explain_step)
app.command("race")(race_optimizers)
app.command("kernels")(check_kernels)


# Typer uses the callback's docstring as the top-level help text.
@app.callback()
def describe_program() -> None:
    """A small autograd engine and MLP layers that feed numba optimizer kernels."""


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Column names may contain characters that stdout cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    # Scanning the objects of numba and pandas in garbage collections, including the one at exit, takes about 0.3 s.
    gc.freeze()
    atexit.register(gc.freeze)
    # On Windows, argument expansion would treat a formula such as "x*y" as a glob.
    app(prog_name="minigrad", windows_expand_args=False)
