"""The `minigrad explain` command."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import minigrad as mg
from minigrad import nn, optim
from minigrad.cli.common import exit_on_input_error
from minigrad.cli.optimizer_options import OPTIMIZER_HELP, OptimizerFiles, resolve_optimizers
from minigrad.optim.registry import requires_lr

LAYER_SIZES = [64, 16, 10]
BATCH_SIZE = 16
FALLBACK_LR = 0.1  # For an optimizer class whose lr has no default.

_OPTIMIZER_HELP = f"{OPTIMIZER_HELP} The default is the first optimizer in the --with file, or else Adam."
_WEIGHT_HELP = "Parameter element whose update to trace, such as '0.weight[3, 20]'."


def explain_step(
    optimizer_spec: Annotated[str | None, typer.Option("--optimizer", "-o", help=_OPTIMIZER_HELP)] = None,
    optimizer_files: OptimizerFiles = None,
    step: Annotated[int, typer.Option(min=1, max=100, help="Step to trace. The preceding steps are run first.")] = 10,
    weight: Annotated[str | None, typer.Option(help=_WEIGHT_HELP)] = None,
    seed: Annotated[int, typer.Option(min=0, help="Random seed for the initial weights.")] = 0,
) -> None:
    """Trace one training step on the handwritten digits, and print its intermediate values."""
    from minigrad.explain import trace_step

    X, y = mg.datasets.load_digits()
    model = nn.MLP(LAYER_SIZES, seed=seed)
    batch_start = (step - 1) * BATCH_SIZE
    with exit_on_input_error():
        optimizer = _create_optimizer(model, optimizer_spec, optimizer_files)
        if batch_start > 0:
            mg.fit(
                model,
                X[:batch_start],
                y[:batch_start],
                loss=nn.cross_entropy,
                optimizer=optimizer,
                epochs=1,
                batch_size=BATCH_SIZE,
                shuffle=False,
                compile=False,
                progress=False,
            )
        batch = slice(batch_start, batch_start + BATCH_SIZE)
        trace = trace_step(model, X[batch], y[batch], loss=nn.cross_entropy, optimizer=optimizer, weight=weight)
    console = Console(highlight=False)
    console.print(f"Step {step} of a {'-'.join(map(str, LAYER_SIZES))} MLP, on a batch of {BATCH_SIZE} digits.\n")
    console.print(trace)


def _create_optimizer(model: nn.Module, spec: str | None, files: list[Path] | None) -> optim.Optimizer:
    """Create the optimizer that `spec` names, or else the first one in `files`, or else Adam."""
    if not spec and not files:
        spec = "adam"
    optimizer_class, hyperparameters = resolve_optimizers([spec] if spec else [], files)[0]
    if requires_lr(optimizer_class):
        hyperparameters = {"lr": FALLBACK_LR} | hyperparameters
    return optimizer_class(model.parameters(), **hyperparameters)
