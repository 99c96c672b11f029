"""The results of a check suite."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from minigrad.display.encoding import get_stdout_encoding, make_encodable
from minigrad.display.formatting import escape_unprintable
from minigrad.display.sections import Displayable, Section


@dataclass(frozen=True)
class CheckResult:
    """The result of one check.

    Attributes:
        name: The name of the check, as used in `waive`.
        passed: False if the check found a defect. It is True for a skipped or waived check.
        detail: The failure message, a note, or the reason that the check was skipped or waived.
        skipped: Whether the check was not run. It is also True for a waived check.
        waived: Whether the caller waived the check.
        hint: The suffix of `detail` that suggests a cause of the failure, or an empty string.
        match: The known rule that the `identity` check matched, or None.
    """

    name: str
    passed: bool
    detail: str = ""
    skipped: bool = False
    waived: bool = False
    hint: str = ""
    match: str | None = None

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return make_encodable(f"CheckResult({arguments})", get_stdout_encoding())

    @property
    def status(self) -> str:
        """One of "ok", "FAILED", "skipped" and "waived"."""
        if self.waived:
            return "waived"
        if self.skipped:
            return "skipped"
        return "ok" if self.passed else "FAILED"

    def drop_hint(self) -> CheckResult:
        """Return a copy with no `hint`, and with the hint removed from `detail`."""
        return replace(self, detail=self.detail.removesuffix(self.hint).rstrip(), hint="")


@dataclass(repr=False)
class KernelReport(Displayable):
    """The results of all checks on one optimizer, function or op.

    A report is truthy if no check failed, and prints as a table. Iterating over it yields each `CheckResult`, and
    `report["nan"]` returns the result of the check with that name.

    Attributes:
        name: The name of the optimizer, function or op.
        checks: The result of each check, in execution order.
        cause: The name of the failed check that most likely explains the other failures, or None. If it is set, the
            other failures have no hints.
    """

    name: str
    checks: list[CheckResult]
    cause: str | None = None

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return not self.failures

    @property
    def failures(self) -> list[CheckResult]:
        """The results of the failed checks, starting with `cause`."""
        return sorted((check for check in self.checks if not check.passed), key=lambda check: check.name != self.cause)

    @property
    def match(self) -> str | None:
        """The known rule, convention or mistake with the same steps, such as "Adam, with no bias correction".

        It is None if nothing matches, which is not a failure.
        """
        return next((check.match for check in self.checks if check.match), None)

    @property
    def executed_count(self) -> int:
        """The number of checks that were neither skipped nor waived."""
        return sum(not check.skipped for check in self.checks)

    @property
    def passed_count(self) -> int:
        """The number of executed checks that passed."""
        return self.executed_count - len(self.failures)

    @property
    def tally(self) -> str:
        """The numbers of passed and executed checks, such as "20 of 21"."""
        return f"{self.passed_count} of {self.executed_count}"

    def __bool__(self) -> bool:
        return self.passed

    def __iter__(self) -> Iterator[CheckResult]:
        return iter(self.checks)

    def __getitem__(self, name: str) -> CheckResult:
        return {check.name: check for check in self.checks}[name]

    def build_sections(self) -> Iterator[Section]:
        """Yield the table of results for display, with the failures first."""
        ordered_checks = [*self.failures, *(check for check in self.checks if check.passed)]
        rows = [(check.name, check.status, check.detail) for check in ordered_checks]
        title = f"{escape_unprintable(self.name)} passed {self.tally} checks"
        waived_count = sum(check.waived for check in self.checks)
        if waived_count:
            title += f", with {waived_count} waived"
        note = ""
        if self.cause and len(self.failures) > 1:
            note = f"Fix {self.cause} first. It may cause the other failures."
        yield Section(title, note, ("", "", ""), rows, is_prose=True)
