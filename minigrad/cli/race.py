"""The `minigrad race` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from minigrad.cli.common import OutputDirectory, exit_on_input_error, prepare_output_path
from minigrad.cli.optimizer_options import OPTIMIZER_HELP, OptimizerFiles, resolve_optimizers
from minigrad.io.overwrite import check_output
from minigrad.optim.minimize import LINE_SEARCHES

_FUNCTION_HELP = "valley, saddle, rosenbrock, minima, or a formula such as 'x**2 + 10*sin(y)**2'."
_OPTIMIZERS_HELP = f"{OPTIMIZER_HELP} Repeat it for each optimizer. If lr is omitted, it is tuned."


def race_optimizers(
    function: Annotated[str, typer.Argument(help=_FUNCTION_HELP)] = "valley",
    optimizer_specs: Annotated[list[str] | None, typer.Option("--optimizer", "-o", help=_OPTIMIZERS_HELP)] = None,
    optimizer_files: OptimizerFiles = None,
    start: Annotated[tuple[float, float] | None, typer.Option(metavar="X Y", help="Initial point.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Number of steps per optimizer.")] = None,
    output_directory: OutputDirectory = Path(),
) -> None:
    """Run optimizers on a function of two variables, and write their trajectories to race.png and race.html."""
    from minigrad.cli.formulas import parse_surface
    from minigrad.explain import racing
    from minigrad.explain.surfaces import SURFACES

    with exit_on_input_error():
        surface = parse_surface(function)
        optimizers = resolve_optimizers(optimizer_specs or racing.DEFAULT_OPTIMIZERS, optimizer_files, LINE_SEARCHES)
        input_paths = optimizer_files or []
        image_path = prepare_output_path(output_directory, "race.png", "image", *input_paths)
        html_path = prepare_output_path(output_directory, "race.html", "html", image_path, *input_paths)
        # A built-in surface is passed by name, so that `race` uses its default bounds and step count.
        objective = function if function.lower() in SURFACES else surface.f
        result = racing.race(objective, start or surface.start, optimizers, steps=steps, title=surface.title)
        check_output(image_path, "image")
        result.save(image_path)
        check_output(html_path, "html")
        result.save(html_path)
    Console(highlight=False).print(result)
    print(f"Wrote {image_path} and {html_path}.", file=sys.stderr)
