"""Warnings about the rows of a table, aggregated so that their size does not depend on the row count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

_MAX_ROW_RANGES = 20  # listed in one warning
_MAX_EXAMPLE_LENGTH = 60


@dataclass
class _RowWarning:
    """The rows that one message template applies to in one column."""

    example: str
    row_count: int = 0
    unlisted_row_count: int = 0
    row_ranges: list[list[Any]] = field(default_factory=list)  # [first label, last label], inclusive

    def format_rows(self) -> str:
        """Return text such as "rows 1 to 3, 7 and 12 more"."""
        noun = "rows" if self.row_count > 1 else "row"
        ranges = ", ".join(f"{first}" if first is last else f"{first} to {last}" for first, last in self.row_ranges)
        if self.unlisted_row_count:
            return f"{noun} {ranges} and {self.unlisted_row_count:,} more"
        return f"{noun} {ranges}"


class WarningLog:
    """Collects row warnings across chunks. Iteration yields one message per template and column."""

    def __init__(self) -> None:
        self._warnings: dict[tuple[str, str], _RowWarning] = {}

    def add(self, template: str, row_labels: Sequence[Any], column: str = "", example: str = "") -> None:
        """Record a warning for `row_labels`, or do nothing if it is empty.

        `template` may use the fields {rows}, {count}, {s} (the plural suffix), {column} and {example}. Only the first
        `example` for a template and column is stored.
        """
        if not len(row_labels):
            return
        key = (template, column)
        if key not in self._warnings:
            self._warnings[key] = _RowWarning(example[:_MAX_EXAMPLE_LENGTH])
        warning = self._warnings[key]
        warning.row_count += len(row_labels)
        ranges = warning.row_ranges
        for index, label in enumerate(row_labels):
            if ranges and isinstance(label, int) and ranges[-1][1] == label - 1:
                ranges[-1][1] = label
            elif len(ranges) < _MAX_ROW_RANGES:
                ranges.append([label, label])
            else:
                warning.unlisted_row_count += len(row_labels) - index
                break

    def __iter__(self) -> Iterator[str]:
        for (template, column), warning in self._warnings.items():
            yield template.format(
                rows=warning.format_rows(),
                count=f"{warning.row_count:,}",
                s="s" if warning.row_count > 1 else "",
                column=repr(column),
                example=repr(warning.example),
            )
