"""The result types of a diagnosis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minigrad.display.sections import Displayable, Section

_MAX_LISTED_CASES = 5


@dataclass(frozen=True)
class Finding:
    """One problem detected in a model, its data or its training loop.

    Attributes:
        kind: The type of problem. One of `parameters_not_updated`, `gradients_not_reset`, `steps_go_uphill`,
            `softmax_twice`, `identical_units`, `badly_scaled_column`, `badly_scaled_target`, `learning_rate_too_high`,
            `learning_rate_too_low`, `not_finite`, `dead_units`, `saturated_units`, `vanishing_gradients`,
            `exploding_gradients`, `overfitting`, `no_better_than_baseline` and `evaluated_in_training_mode`.
        evidence: The measurements from the run that indicate the problem.
        remedy: The suggested fix. For a symptom of another finding, it only refers to that root cause.
    """

    kind: str
    evidence: str
    remedy: str

    @property
    def title(self) -> str:
        """`kind` as a heading, such as "Dead units"."""
        return self.kind.replace("_", " ").capitalize()

    def mark_as_symptom(self, root_cause: Finding) -> Finding:
        """Return a copy whose remedy refers to `root_cause`, because the original remedy would only mask that cause.

        Args:
            root_cause: The finding that explains this one.
        """
        remedy = f'This is most likely a symptom of "{root_cause.title}". Fix that first, then retrain from scratch.'
        return Finding(self.kind, self.evidence, remedy)


class Diagnosis(Displayable, list[Finding]):
    """A list of findings, with the most likely root cause first. It is empty if no problem was detected.

    Attributes:
        summary: A description of the checks that passed, printed if the list is empty.
        skipped_checks_warning: A description of any checks that could not run.
    """

    summary = ""
    skipped_checks_warning = ""

    def build_sections(self) -> Iterator[Section]:
        """Yield one section per finding, or the summary if there are none, followed by any skipped checks."""
        for finding in self:
            rows = [("Evidence", finding.evidence), ("Remedy", finding.remedy)]
            yield Section(finding.title, "", ("", ""), rows, is_prose=True)
        if not self:
            yield Section("No problems found", self.summary)
        if self.skipped_checks_warning:
            yield Section("Not checked", self.skipped_checks_warning)


def join_cases(cases: Sequence[str]) -> str:
    """Join the first few clauses of `cases` into one sentence, and count the remainder."""
    text = "; ".join(cases[:_MAX_LISTED_CASES])
    if len(cases) > _MAX_LISTED_CASES:
        text += f"; and {len(cases) - _MAX_LISTED_CASES:,} more"
    return f"{text[0].upper()}{text[1:]}."
