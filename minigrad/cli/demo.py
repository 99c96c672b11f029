"""The `minigrad demo` command. The keys of its `--json` output are a public interface."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

import minigrad as mg
from minigrad import nn, optim
from minigrad.cli.common import AsJson, OutputDirectory, exit_on_input_error, prepare_output_path, print_json
from minigrad.io.overwrite import check_output

LAYER_SIZES = [64, 128, 10]


def run_demo(
    epochs: Annotated[int, typer.Option(min=1, help="Number of epochs.")] = 60,
    seed: Annotated[int, typer.Option(min=0, help="Random seed for the split, the initial weights and shuffling.")] = 0,
    as_json: AsJson = False,
    output_directory: OutputDirectory = Path(),
) -> None:
    """Train an MLP on handwritten digits, print its test accuracy and its speed, and write report.html."""
    from minigrad.explain import report

    with exit_on_input_error():
        report_path = prepare_output_path(output_directory, "report.html", "html")
    (X, y), (X_test, y_test) = mg.datasets.split_digits(seed=seed)
    model = nn.MLP(LAYER_SIZES, dropout=0.2, seed=seed)
    optimizer = optim.Adam(model.parameters(), lr=3e-3)

    Console(stderr=True, highlight=False).print(
        f"Training a {'-'.join(map(str, LAYER_SIZES))} MLP with Adam on {len(X):,} UCI handwritten digits."
    )
    options: dict[str, Any] = {"loss": nn.cross_entropy, "optimizer": optimizer, "validation": (X_test, y_test)}
    history = mg.fit(model, X, y, **options, epochs=epochs, seed=seed, progress=True, monitor=True)
    accuracy = float((model.predict(X_test).argmax(axis=1) == y_test).mean())
    steps_per_second = history.steps / history.seconds

    if as_json:
        print_json(
            {
                "test_accuracy": accuracy,
                "compiled": history.compiled,
                "steps_per_second": steps_per_second,
                "steps": history.steps,
                "loss": history.loss,
                "report": str(report_path),
            }
        )
    else:
        Console().print(_build_summary_table(accuracy, len(X_test), steps_per_second, history))
    with exit_on_input_error():
        check_output(report_path, "html")
        report(report_path, model, X, y, **options, history=history, title="Handwritten digits")
    print(f"Wrote {report_path}. Open it in a browser to inspect this run.", file=sys.stderr)


def _build_summary_table(accuracy: float, test_row_count: int, steps_per_second: float, history: mg.History) -> Table:
    losses = history.loss
    execution_mode = "compiled" if history.compiled else "eager"
    table = Table(show_header=False)
    table.add_row("Test accuracy", f"{accuracy:.1%} on {test_row_count} held-out digits")
    table.add_row("Training loss", f"{losses[0]:.3f} in epoch 1, {losses[-1]:.3f} in epoch {len(losses)}")
    table.add_row("Speed", f"{steps_per_second:,.0f} steps per second, {execution_mode}")
    return table
