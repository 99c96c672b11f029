"""A pytest plugin whose fixtures turn each check into a test case.

```python
pytest_plugins = ["minigrad.testing.plugin"]


def test_lion(kernel_check):
    kernel_check(Lion, lion_reference)


def test_compute_sum(function_check):
    function_check(compute_sum, np.sum, np.arange(5.0))


def test_soft_threshold(op_check):
    op_check(soft_threshold, np.arange(5.0), 0.5)
```

Waivers, uncovered statements and missing references do not fail a test, and are listed in pytest's terminal summary.
"""

from collections.abc import Callable, Container, Iterator
from typing import Any

import pytest

from minigrad import optim
from minigrad.testing.base import Subject
from minigrad.testing.benchmark import KernelSpeed, bench_function
from minigrad.testing.function_checks import FUNCTION_CHECKS, FunctionUnderTest
from minigrad.testing.isolation import IsolatedRunner
from minigrad.testing.op_checks import OP_CHECKS, OpUnderTest
from minigrad.testing.optimizer_checks import OPTIMIZER_CHECKS
from minigrad.testing.optimizer_harness import Reference, RuleUnderTest
from minigrad.testing.report import CheckResult
from minigrad.testing.runner import Waivers, resolve_waivers, run_check

_NOTE_PROPERTY = "minigrad"  # the key of notes in a test report's `user_properties`


@pytest.fixture(scope="module")
def _minigrad_runner() -> Iterator[IsolatedRunner]:
    """Share one runner between test cases, so that the checks of one subject can reuse a spawned worker."""
    with IsolatedRunner(precompile=True) as runner:
        yield runner


@pytest.fixture(params=list(OPTIMIZER_CHECKS))
def kernel_check(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Parametrize the test over the optimizer checks.

    Returns:
        A function that takes the arguments of `check_kernel`, and runs one check.
    """

    def run_optimizer_check(
        optimizer_class: type[optim.Optimizer],
        reference: Reference | None = None,
        waive: Waivers = (),
        **hyperparameters: Any,
    ) -> None:
        _run_test_case(request, RuleUnderTest.from_rule(optimizer_class, reference, hyperparameters), waive)

    return run_optimizer_check


@pytest.fixture(params=list(FUNCTION_CHECKS))
def function_check(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Parametrize the test over the function checks.

    Returns:
        A function that takes the arguments of `check_function`, and runs one check.
    """

    def run_function_check(
        function: Callable[..., Any], reference: Callable[..., Any], *arguments: Any, waive: Waivers = ()
    ) -> None:
        _run_test_case(request, FunctionUnderTest(function, reference, arguments), waive)

    return run_function_check


@pytest.fixture(params=list(OP_CHECKS))
def op_check(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Parametrize the test over the op checks.

    Returns:
        A function that takes the arguments of `check_op`, and runs one check.
    """

    def run_op_check(op: Any, *arguments: Any, waive: Waivers = ()) -> None:
        _run_test_case(request, OpUnderTest(op, arguments), waive)

    return run_op_check


@pytest.fixture
def function_bench(request: pytest.FixtureRequest) -> Callable[..., KernelSpeed]:
    """Benchmark a function, and add its table to the terminal summary. Timings never fail the test.

    Returns:
        A function with the arguments and result of `bench_function`.
    """

    def run_benchmark(*arguments: Any, **options: Any) -> KernelSpeed:
        speed = bench_function(*arguments, **options)
        request.node.user_properties.append((_NOTE_PROPERTY, str(speed)))
        return speed

    return run_benchmark


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Print the distinct notes of passed and skipped test cases."""
    notes = [
        text
        for outcome in ("passed", "skipped")
        for report in terminalreporter.stats.get(outcome, ())
        for key, text in getattr(report, "user_properties", ())
        if key == _NOTE_PROPERTY
    ]
    if notes:
        terminalreporter.section("minigrad")
        terminalreporter.line("\n".join(dict.fromkeys(notes)))


def _run_test_case(request: pytest.FixtureRequest, subject: Subject, waive: Waivers) -> None:
    name = request.param
    waived_results = resolve_waivers(subject, waive)
    runner = request.getfixturevalue("_minigrad_runner")
    result = waived_results.get(name) or run_check(subject, name, runner)[0]
    if _needs_summary_note(subject, result):
        note = f"{subject.name}, {name} {result.status}: {result.detail}".strip(": ")
        request.node.user_properties.append((_NOTE_PROPERTY, note))
    if result.skipped:
        pytest.skip(f"waived {result.detail}" if result.waived else result.detail)
    if not result.passed:
        prefix = ""
        cause = _find_root_cause(subject, name, waived_results, runner)
        if cause is not None:
            prefix = f"Fix {cause.name} first: {cause.detail}\n"
            result = result.drop_hint()
        pytest.fail(f"{prefix}{subject.name} fails the check {name}: {result.detail}", pytrace=False)


def _needs_summary_note(subject: Subject, result: CheckResult) -> bool:
    lacks_reference = isinstance(subject, RuleUnderTest) and subject.reference is None
    if not result.passed:
        return False
    if result.skipped:
        return result.waived or (result.name == "reference" and lacks_reference)
    return bool(result.detail) and (result.name != "identity" or lacks_reference)


def _find_root_cause(
    subject: Subject, failed_name: str, waived_names: Container[str], runner: IsolatedRunner
) -> CheckResult | None:
    """Run the root-cause checks with a higher priority than `failed_name`, and return the first failure."""
    for name in subject.root_cause_checks:
        if name == failed_name:
            break
        if name not in waived_names:
            result, _ = run_check(subject, name, runner)
            if not result.passed:
                return result
    return None
