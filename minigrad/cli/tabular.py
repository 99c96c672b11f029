"""The commands `minigrad train`, `predict`, `export` and `compare`.

Typer derives each flag from the name of a parameter. `minigrad.tabular` is imported inside the functions, so that the
other commands do not import pandas. The keys of the `--json` output are a public interface, so they are string
literals that do not depend on attribute names.
"""

import io
import os
import sys
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from minigrad.cli import table_options
from minigrad.cli.common import AsJson, OutputDirectory, exit_on_input_error, prepare_output_path, print_json
from minigrad.cli.optimizer_options import OPTIMIZER_HELP, OptimizerFiles, resolve_optimizers
from minigrad.io.overwrite import check_output

if TYPE_CHECKING:
    from minigrad.tabular.comparison.results import Comparison, OptimizerResult
    from minigrad.tabular.model import TableModel
    from minigrad.tabular.predictor import TargetModel

_MODEL_HELP = "A model file written by minigrad train."
_OPTIMIZERS_HELP = f"{OPTIMIZER_HELP} Repeat it for each optimizer. The default is ten, from SGD to AMSGrad."


def train_model(
    file: Annotated[Path, typer.Argument(help=f"The training table: {table_options.FORMATS_HELP}")],
    target: Annotated[
        list[str], typer.Option(metavar="COLUMN", help="Column to predict. Repeat it for multiple numeric targets.")
    ],
    out: Annotated[Path, typer.Option(metavar="MODEL", help="Model file to write.")],
    task: table_options.Task = None,
    ignore: table_options.Ignore = None,
    numeric: table_options.Numeric = None,
    categorical: table_options.Categorical = None,
    class_weight: Annotated[str | None, typer.Option(help="balanced, or weights such as yes=5,no=1.")] = None,
    group: Annotated[str | None, typer.Option(metavar="COLUMN", help="Validate on held-out groups.")] = None,
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="Validate on the most recent rows.")] = None,
    validation: Annotated[Path | None, typer.Option(metavar="FILE", help="Validate on this table.")] = None,
    layers: table_options.Layers = None,
    optimizer: Annotated[str | None, typer.Option(help="Optimizer name. The default is Muon and AdamW.")] = None,
    lr: Annotated[float | None, typer.Option(help="Peak learning rate.")] = None,
    batch_size: table_options.BatchSize = None,
    epochs: table_options.Epochs = None,
    dropout: Annotated[float | None, typer.Option(help="Dropout probability of the hidden units.")] = None,
    seed: table_options.Seed = 0,
    report: Annotated[Path | None, typer.Option(metavar="HTML", help="HTML training report to write.")] = None,
    encoding: table_options.Encoding = "utf-8-sig",
    sheet: table_options.Sheet = None,
    decimal: table_options.Decimal = None,
    percent: table_options.Percent = None,
    date_order: table_options.DateOrder = None,
    first_year: table_options.FirstYear = None,
    zone: table_options.Zone = None,
    missing: table_options.Missing = None,
    as_json: AsJson = False,
) -> None:
    """Train a model on a table, and save it."""
    from minigrad import tabular

    with exit_on_input_error():
        options = table_options.drop_unset_options(
            out=out,
            task=task,
            ignore=ignore,
            numeric=numeric,
            categorical=categorical,
            layers=table_options.parse_layer_widths(layers),
            class_weight=table_options.parse_class_weight(class_weight),
            group=group,
            time=time,
            validation=validation,
            optimizer=optimizer,
            lr=lr,
            batch_size=batch_size,
            epochs=epochs,
            dropout=dropout,
            seed=seed,
            report=report,
            encoding=encoding,
            sheet=sheet,
            decimal=decimal,
            percent=percent,
            date_order=date_order,
            first_year=first_year,
            zone=zone,
            missing=missing,
        )
        start_time = perf_counter()
        model = tabular.train(file, target, **options)

    if as_json:
        print_json(_serialize_training_summary(model, out, perf_counter() - start_time))
    else:
        Console(highlight=False).print(model)
    print(f"Wrote {out} and {report}." if report else f"Wrote {out}.", file=sys.stderr)


def predict_table(
    model: Annotated[Path, typer.Argument(help=_MODEL_HELP)],
    file: Annotated[Path, typer.Argument(help=f"A table with the model's input columns: {table_options.FORMATS_HELP}")],
    interval: Annotated[
        float | None, typer.Option(metavar="COVERAGE", help="Add prediction intervals with this coverage, such as 0.9.")
    ] = None,
    encoding: table_options.Encoding = "utf-8-sig",
    sheet: table_options.Sheet = None,
    decimal: table_options.Decimal = None,
    percent: table_options.Percent = None,
    date_order: table_options.DateOrder = None,
    first_year: table_options.FirstYear = None,
    zone: table_options.Zone = None,
    missing: table_options.Missing = None,
) -> None:
    """Print a table as CSV with a prediction for each row. If it has the target, print the score to standard error."""
    from minigrad import tabular
    from minigrad.tabular.batch_prediction import write_predictions

    parse_options = table_options.drop_unset_options(
        encoding=encoding,
        sheet=sheet,
        decimal=decimal,
        percent=percent,
        date_order=date_order,
        first_year=first_year,
        zone=zone,
        missing=missing,
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    with exit_on_input_error():
        if _is_stdout_destination(file):
            raise ValueError(f"standard output is redirected to the input file {file}; redirect it to another file")
        messages = write_predictions(sys.stdout, tabular.load(model), file, interval, **parse_options)
    for message in messages:
        print(message, file=sys.stderr)


def export_model(
    model: Annotated[Path, typer.Argument(help=_MODEL_HELP)],
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="ONNX file to write.")],
) -> None:
    """Export a table model to ONNX, including its preprocessing and all networks of the ensemble."""
    from minigrad import tabular

    with exit_on_input_error():
        check_output(out, "onnx", [model])
        try:
            tabular.load(model).export(out)
        except ImportError as error:
            raise ValueError(error) from None
    print(f"Wrote {out}.", file=sys.stderr)


def compare_optimizers(
    file: Annotated[Path | None, typer.Argument(help="A table. The default is the handwritten digits dataset.")] = None,
    target: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Column to predict.")] = None,
    optimizers: Annotated[list[str] | None, typer.Option("--optimizer", "-o", help=_OPTIMIZERS_HELP)] = None,
    optimizer_files: OptimizerFiles = None,
    rates: Annotated[int, typer.Option(min=1, help="Number of learning rates to search per optimizer.")] = 7,
    seeds: Annotated[int, typer.Option(min=2, help="Number of runs to score at the best learning rate.")] = 5,
    jobs: Annotated[int, typer.Option(help="Number of concurrent runs. -1 means one per core.")] = -1,
    layers: table_options.Layers = None,
    batch_size: table_options.BatchSize = None,
    epochs: table_options.Epochs = None,
    seed: table_options.Seed = 0,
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
    output_directory: OutputDirectory = Path(),
    as_json: AsJson = False,
) -> None:
    """Rank optimizers on a table, each at its own best learning rate, and write compare.png."""
    from minigrad.tabular.comparison import search

    with exit_on_input_error():
        if (file is None) != (target is None):
            raise ValueError("pass both FILE and --target, or neither to use the digits dataset")
        candidates = resolve_optimizers(optimizers or search.DEFAULT_OPTIMIZERS, optimizer_files)
        options = table_options.drop_unset_options(
            rates=rates,
            seeds=seeds,
            n_jobs=jobs,
            layers=table_options.parse_layer_widths(layers),
            batch_size=batch_size,
            epochs=epochs,
            seed=seed,
            task=task,
            ignore=ignore,
            numeric=numeric,
            categorical=categorical,
            encoding=encoding,
            sheet=sheet,
            decimal=decimal,
            percent=percent,
            date_order=date_order,
            first_year=first_year,
            zone=zone,
            missing=missing,
        )
        table = file or search.load_digits_table()
        figure_path = prepare_output_path(output_directory, "compare.png", "image", file, *(optimizer_files or ()))
        comparison = search.compare(table, target or "digit", candidates, **options)
    if as_json:
        print_json(_serialize_comparison(comparison))
    else:
        Console(highlight=False).print(comparison)
    with exit_on_input_error():
        check_output(figure_path, "image")
        comparison.save(figure_path)
    print(f"Wrote {figure_path}.", file=sys.stderr)


def _is_stdout_destination(path: Path) -> bool:
    """Return whether standard output is redirected to the regular file at `path`, where "-" is standard input."""
    with suppress(OSError):
        stdout_stat = os.fstat(sys.stdout.fileno())
        return S_ISREG(stdout_stat.st_mode) and os.path.samestat(stdout_stat, os.stat(0 if str(path) == "-" else path))
    return False


def _serialize_training_summary(model: TableModel, model_path: Path, elapsed_seconds: float) -> dict[str, Any]:
    """Return the output of `train --json`. With multiple targets, each per-target key maps to a list."""
    target_summaries = [_serialize_target(target_model) for target_model in model.target_models]
    target_fields = target_summaries[0]
    if len(target_summaries) > 1:
        target_fields = {key: [summary[key] for summary in target_summaries] for key in target_fields}
    return {
        "model": str(model_path),
        **target_fields,
        "task": model.task,
        "classes": model.target.classes,
        "importance": model.importance,
        "columns": dict(model.column_summaries),
        "notes": model.notes,
        "seconds": elapsed_seconds,
    }


def _serialize_target(target_model: TargetModel) -> dict[str, Any]:
    from minigrad.tabular.serialization import serialize_score

    validation_score = target_model.validation
    return {
        "target": target_model.target.name,
        "validation": None if validation_score is None else serialize_score(validation_score),
        "stricter": {split_name: serialize_score(score) for split_name, score in target_model.split_scores.items()},
        "leaks": target_model.leaks,
    }


def _serialize_comparison(comparison: Comparison) -> dict[str, Any]:
    """Return the output of `compare --json`."""
    return {
        "ranking": [_serialize_optimizer_result(result) for result in comparison.ranking],
        "metric": comparison.metric,
        "method": comparison.method,
        "winner": comparison.winner,
        "verdict": comparison.verdict,
    }


def _serialize_optimizer_result(result: OptimizerResult) -> dict[str, Any]:
    return {
        "optimizer": result.optimizer,
        "lr": result.lr,
        "mean": result.mean,
        "spread": result.spread,
        "clearly_behind": result.clearly_behind,
        "at_edge": result.at_edge,
        "diverged": result.diverged,
        "scores": result.scores,
        "rates": result.rates,
        "rate_scores": result.rate_scores,
        "curves": result.curves,
    }
