"""`train`, the entry point that fits a `TableModel` on a table."""

import dataclasses
import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from minigrad.introspection import get_signature
from minigrad.io.files import FilePath
from minigrad.io.overwrite import check_output
from minigrad.tabular.io.options import ParseOptions
from minigrad.tabular.io.readers import TableSource, get_source_path
from minigrad.tabular.io.warning_log import WarningLog
from minigrad.tabular.model import TableModel
from minigrad.tabular.preprocessing.dataset import Dataset
from minigrad.tabular.preprocessing.prepare import prepare_table
from minigrad.tabular.preprocessing.validation_table import read_validation_table
from minigrad.tabular.training.class_weights import ClassWeight
from minigrad.tabular.training.config import Recipe
from minigrad.tabular.training.cross_validation import EnsembleTrainer
from minigrad.tabular.training.pipeline import train_target_model


def train(
    table: TableSource,
    target: str | Sequence[str],
    *,
    task: str | None = None,
    ignore: Iterable[str] = (),
    numeric: Iterable[str] = (),
    categorical: Iterable[str] = (),
    class_weight: ClassWeight = None,
    group: str | None = None,
    time: str | None = None,
    validation: TableSource | None = None,
    encoding: str = ParseOptions.encoding,
    sheet: str | None = None,
    decimal: str | None = None,
    percent: str | None = None,
    date_order: str | None = None,
    first_year: int | None = None,
    zone: str | None = None,
    missing: Sequence[Any] = (),
    seed: int = 0,
    out: FilePath | None = None,
    report: FilePath | None = None,
    progress: bool | None = None,
    **recipe: Any,
) -> TableModel:
    """Train an ensemble of small MLPs to predict the column `target` of a table from its other columns.

    Each column is inferred to hold numbers, dates or categories. Row numbers, IDs, free text and constant columns are
    dropped, and so are rows whose target is missing or an extreme outlier. By default, the validation score comes
    from five-fold cross-validation that keeps duplicate rows in one fold. A table of under 30 rows is not validated.

    The table is held in memory. It may have 100 million cells, 5,000 columns and 1,000 classes, and rows × network
    inputs may be 1,000 million. A target's magnitude may be at most 1e305.

    Args:
        table: A DataFrame, or the path of a CSV file, a workbook or another supported format.
        target: The name of the column to predict, or a list of numeric columns. Each target gets its own ensemble,
            trained on the rows that have that target, and no target is a feature of another.
        task: `"classification"` or `"regression"`. By default it is inferred from the target's values and name. It
            is required for an integer target that could hold either counts or class codes.
        ignore: The names of columns to exclude.
        numeric: The names of columns to treat as numeric.
        categorical: The names of columns to treat as categorical.
        class_weight: `"balanced"`, or a dict from label to weight. The predicted class maximizes weight times
            probability, and the probabilities are unchanged. With `"balanced"`, the score is the balanced accuracy.
        group: A column whose rows of equal value are always in the same fold. It is not a feature, unless `numeric`
            or `categorical` names it. A row with a missing value is a group of its own.
        time: A column of dates or numbers. The score is then computed on the latest fifth of the rows, predicted
            from the earlier rows. The final model is trained on all rows, so training takes twice as long. With
            `group`, the latest groups are held out, by their median time.
        validation: A separate table to compute the score on, which is never trained on. It excludes `time`.
        encoding: The text encoding of a file, such as `"cp1252"`.
        sheet: The name of a workbook's sheet.
        decimal: The decimal separator, `"."` or `","`, where the numbers are ambiguous.
        percent: Whether 10% is 0.1 (`"share"`) or 10 (`"points"`), where the numbers are ambiguous.
        date_order: `"dmy"`, `"mdy"` or `"ymd"`, where the dates are ambiguous.
        first_year: The first year of the century that two-digit years belong to, such as 1930.
        zone: The time zone of times that have none: a name such as `"Europe/Paris"`, or an offset such as `"+03:00"`.
        missing: Additional missing-value markers.
        seed: The random seed. The same seed and table give the same model on one machine.
        out: A path to save the model to. An existing file is overwritten only if it is a table model.
        report: A path for an HTML report. An existing file is overwritten only if it is a minigrad report.
        progress: Whether to show a progress bar. By default it is shown if standard error is a terminal.
        **recipe: The attributes of `Recipe`, such as `layers`, `optimizer`, `lr`, `batch_size` and `epochs`.

    Returns:
        The trained model.

    Raises:
        ValueError: If an argument is invalid, the table cannot be parsed or exceeds a limit, or the task is ambiguous.
        TypeError: If a keyword is unknown.
        DivergenceError: If training diverges.
    """
    _check_recipe_keywords(recipe)
    trainer = EnsembleTrainer(Recipe(**recipe), seed, progress)
    parse_options = ParseOptions(
        encoding=encoding,
        sheet=sheet,
        decimal=decimal,
        percent=percent,
        date_order=date_order,
        first_year=first_year,
        zone=zone,
        missing=missing,
    )
    if time is not None and validation is not None:
        raise ValueError("time and validation are mutually exclusive, since both select the validation rows")
    source_path = get_source_path(table)
    validation_path = get_source_path(validation)
    if out is not None:
        check_output(out, "table model", [source_path, validation_path, report])
    if report is not None:
        check_output(report, "html", [source_path, validation_path])

    prepared_table = prepare_table(table, target, parse_options, task, ignore, numeric, categorical, group, time)
    validation_sets: Sequence[Dataset | None] = [None] * len(prepared_table.targets)
    validation_warnings: list[str] = []
    if validation is not None:
        validation_sets, validation_warnings = read_validation_table(validation, prepared_table, parse_options)

    # Only the first target's training result is retained, for the report. The other targets are all numeric, so
    # they take no class weights.
    warning_log = WarningLog()
    first_result = train_target_model(prepared_table, 0, trainer, class_weight, validation_sets[0], warning_log)
    other_models = [
        train_target_model(prepared_table, index, trainer, None, validation_sets[index], warning_log).target_model
        for index in range(1, len(validation_sets))
    ]
    model = TableModel(
        target_models=[first_result.target_model, *other_models],
        columns=prepared_table.columns,
        column_summaries=prepared_table.column_summaries,
        notes=[*prepared_table.notes, *warning_log, *validation_warnings],
        missing_markers=list(parse_options.missing),
        source_path=source_path,
    )

    # The model is saved first, so that a failure in the report cannot lose it. Each path is checked again, since a
    # file may have been created there during training.
    if out is not None:
        check_output(out, "table model")
        model.save(out)
    if report is not None:
        from minigrad.tabular.training.html_report import build_table_report

        check_output(report, "html")
        build_table_report(model, first_result).save(report)
    return model


def _check_recipe_keywords(keywords: dict[str, Any]) -> None:
    """Raise `TypeError`, with the closest valid name, if a keyword is not a field of `Recipe`."""
    recipe_fields = [field.name for field in dataclasses.fields(Recipe)]
    unknown_keywords = keywords.keys() - recipe_fields
    if not unknown_keywords:
        return
    keyword = min(unknown_keywords)
    message = f"train has no keyword {keyword!r}"
    close_matches = difflib.get_close_matches(keyword, [*get_signature(train).parameters, *recipe_fields], 1)
    if close_matches:
        message += f"; did you mean {close_matches[0]}?"
    raise TypeError(message)
