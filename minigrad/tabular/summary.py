"""The sections of a table model's printed summary."""

from collections.abc import Iterator, Sequence

from minigrad.display.formatting import escape_unprintable, truncate_names, unescape_spaces
from minigrad.display.sections import Section
from minigrad.tabular.metrics import Score
from minigrad.tabular.predictor import TargetModel

MAX_DISPLAYED_CLASSES = 30
MAX_DISPLAYED_COLUMNS = 15
# A validation score on fewer rows is displayed with a warning.
MIN_RELIABLE_ROWS = 100
_CLASS_TABLE_HEADER = ("Class", "Rows", "Recall", "Precision", "Baseline precision")


def build_summary_sections(
    column_summaries: Sequence[tuple[str, str]], notes: Sequence[str], target_models: Sequence[TargetModel]
) -> Iterator[Section]:
    """Yield the section on the columns, then each target's scores, suspected leakage and feature importance."""
    table_rows = [(escape_unprintable(name), unescape_spaces(summary)) for name, summary in column_summaries]
    yield Section("Columns", " ".join(map(unescape_spaces, notes)), ("", ""), table_rows, is_prose=True)
    for target_model in target_models:
        suffix = f" for {escape_unprintable(target_model.target.name)}" if len(target_models) > 1 else ""
        yield _build_validation_section(f"Validation{suffix}", target_model)
        for split_name, score in target_model.time_split_scores.items():
            yield _build_split_section(f"Time-split score{suffix}", split_name, score, "--time")
        for split_name, score in target_model.group_split_scores.items():
            yield _build_split_section(f"Group-split score{suffix}", split_name, score, "--group")
        if target_model.leaks:
            yield _build_leakage_section(f"Possible target leakage{suffix}", target_model.leaks)
        if target_model.importance:
            yield build_importance_section(f"Importance{suffix}", target_model.importance)


def format_class_metrics(score: Score, class_labels: Sequence[object]) -> list[tuple[str, ...]]:
    """Return the label, row count, recall, precision and frequency of the most frequent classes, in class order."""
    indices_by_frequency = sorted(range(len(score.class_rows)), key=lambda i: -score.class_rows[i])
    class_indices = sorted(indices_by_frequency[:MAX_DISPLAYED_CLASSES])
    class_names = truncate_names([escape_unprintable(class_labels[i]) for i in class_indices], 40)
    return [
        (
            name,
            f"{score.class_rows[i]:,}",
            _format_percentage(score.recall[i]),
            _format_percentage(score.precision[i]),
            _format_percentage(score.class_rows[i] / score.rows),
        )
        for i, name in zip(class_indices, class_names, strict=True)
    ]


def build_importance_section(title: str, importance: dict[str, float]) -> Section:
    """Return a bar chart of the most important columns, with the remaining columns summed in its last row."""
    ranking = sorted(importance.items(), key=lambda item: -item[1])
    table_rows = [
        (escape_unprintable(name), f"{fraction:6.1%}", "█" * round(30 * fraction))
        for name, fraction in ranking[:MAX_DISPLAYED_COLUMNS]
    ]
    remaining_fractions = [fraction for _, fraction in ranking[MAX_DISPLAYED_COLUMNS:]]
    if remaining_fractions:
        table_rows.append((f"{len(remaining_fractions):,} more", f"{sum(remaining_fractions):6.1%}", ""))
    caption = "Permutation importance: the relative change in the predictions when a column is shuffled."
    return Section(title, caption, ("", "", ""), table_rows)


def _format_percentage(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def _format_score(score: Score) -> list[str]:
    return [f"{score}.", *score.format_probability_metrics()]


def _build_validation_section(title: str, target_model: TargetModel) -> Section:
    score = target_model.validation
    if score is None:
        return Section(title, "None: no rows were held out, since the table is too small to split, or folds is 1.")
    lines = [*_format_score(score), unescape_spaces(target_model.validation_method)]
    if score.rows < MIN_RELIABLE_ROWS:
        lines.append(f"With fewer than {MIN_RELIABLE_ROWS} rows, this estimate is noisy and likely optimistic.")
    if len(score.class_rows) > MAX_DISPLAYED_CLASSES:
        lines.append(f"The {MAX_DISPLAYED_CLASSES} most frequent classes:")
    table_rows = format_class_metrics(score, target_model.target.classes or ())
    return Section(title, "\n".join(lines), _CLASS_TABLE_HEADER, table_rows)


def _build_split_section(title: str, split_name: str, score: Score, flag: str) -> Section:
    lines = [*_format_score(score), f"Expect this score on such rows. {flag} makes it the validation score."]
    return Section(f"{title}, on {unescape_spaces(split_name)}", "\n".join(lines))


def _build_leakage_section(title: str, leaks: dict[str, str]) -> Section:
    lines = [unescape_spaces(f"{name!r} is a likely leak: {description}.") for name, description in leaks.items()]
    hint = "If such a column is unavailable at prediction time, exclude it with --ignore."
    return Section(title, "\n".join([*lines[:MAX_DISPLAYED_COLUMNS], hint]))
