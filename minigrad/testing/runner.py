"""The public check functions, which run a check suite in child processes and collect the results."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from minigrad import optim
from minigrad.display.formatting import escape_unprintable
from minigrad.testing.base import CheckFailure, CheckOutcome, CheckSuite, Note, Skipped, Subject
from minigrad.testing.function_checks import FUNCTION_CHECKS, FunctionUnderTest
from minigrad.testing.isolation import IsolatedRunner
from minigrad.testing.jobs import Crash, Timeout
from minigrad.testing.op_checks import OP_CHECKS, OpUnderTest
from minigrad.testing.optimizer_checks import OPTIMIZER_CHECKS
from minigrad.testing.optimizer_harness import Reference, RuleUnderTest
from minigrad.testing.report import CheckResult, KernelReport

type Waivers = str | Iterable[str] | Mapping[str, str]  # one check name, several, or a mapping from name to reason

_CHECK_SUITES: dict[type[Subject], CheckSuite] = {
    RuleUnderTest: OPTIMIZER_CHECKS,
    FunctionUnderTest: FUNCTION_CHECKS,
    OpUnderTest: OP_CHECKS,
}


def check_kernel(
    optimizer_class: type[optim.Optimizer],
    reference: Reference | None = None,
    *,
    waive: Waivers = (),
    **hyperparameters: Any,
) -> KernelReport:
    """Run all 21 optimizer checks on an optimizer class.

    | Check | Passes if |
    |---|---|
    | `runs` | The rule compiles and steps in float32 and float64. If it raises, the other checks are skipped |
    | `reference` | Each step matches `reference` up to rounding |
    | `identity` | The steps do not match a common mistake, unless `reference` has the same mistake |
    | `step_count` | The rule counts `t` from 1 |
    | `float_types` | float32 and float64 give nearly the same steps |
    | `lengths` | Equal elements stay equal, at array lengths around each SIMD width |
    | `finite` | Weights and state stay finite on standard normal gradients |
    | `zero_gradients`, `tiny_gradients`, `huge_gradients` | They stay finite on gradients of 0, 1e-30 and 1e15 |
    | `sparse_gradients` | They stay finite on gradients that are mostly 0 |
    | `nan` | A NaN gradient makes its weight NaN |
    | `gradient_unchanged` | The gradient is only read |
    | `every_element`, `every_state` | Every element of the weights changes, and so does each slot |
    | `bounds` | Nothing is read or written outside an array |
    | `subnormals` | No float32 state becomes subnormal during 3,000 zero gradients. See `optim.flush` |
    | `resume` | A new optimizer that loads the state dict continues bit for bit |
    | `compiled` | Compiled `fit` gives the same weights as eager `fit` |
    | `descent` | At some learning rate, 500 updates reduce a convex loss by 90% |
    | `branches` | Always. It lists the statements of the rule and the reference that no check executed |

    The `reference` check covers both float dtypes, three gradient scales, many lengths, and each hyperparameter changed
    alone and with the others. An integer in the hyperparameters or the code may be a period or a special step, so it
    also covers two cycles of any period up to 500, and the steps around each such integer.

    The `identity` check finds the built-in rules, the conventions of optax and TensorFlow 1, and up to two simultaneous
    common mistakes in SGD, momentum, Adagrad, Adadelta, RMSprop, Adam, Adamax and Lion.

    A shaped rule or a wrapper is checked on a tall, a wide and a one-row matrix, and on a vector. A wrapper is applied
    to SGD.

    Args:
        optimizer_class: A subclass of `optim.Rule`, `optim.ShapedRule` or `optim.Wrapper`, or a class returned by
            `optim.from_kernel`.
        reference: The same rule in NumPy, which updates its arguments in place and returns None. A built-in rule has a
            default. Without a reference, the arithmetic is unchecked. For a kernel or a `Rule`, its arguments are
            `w, g, *state, *hyperparameters, t`, with flat arrays. For a `ShapedRule`, arrays have their real shapes,
            slots and hyperparameters are in declaration order, a disabled slot is None, and a scalar slot is an array
            of one element. For a `Wrapper`, they are `w, g`, the wrapper's slots and hyperparameters, then `lr, t`, and
            the reference must also apply the SGD step. For a rule with a `probe` method, `g` is a function from weights
            to their gradient.
        waive: The checks to skip: a name, an iterable of names, or a mapping from name to a reason for the report.
        **hyperparameters: Arguments for the optimizer's constructor. `lr` is 0.01 if the rule has no default for it.

    Returns:
        The result of each check. A check whose process crashes, or uses 60 seconds of CPU time, is reported as failed.

    Raises:
        TypeError: If `optimizer_class` is not an optimizer class, `reference` is not callable, or the code must be sent
            to a new interpreter (as on macOS and Windows) and cannot be pickled.
        ValueError: If a hyperparameter is invalid, or `waive` has an unknown name.
    """
    return run_suite(RuleUnderTest.from_rule(optimizer_class, reference, hyperparameters), waive)


def check_function(
    function: Callable[..., Any], reference: Callable[..., Any], *arguments: Any, waive: Waivers = ()
) -> KernelReport:
    """Check an `@njit` function against a NumPy reference.

    | Check | Passes if |
    |---|---|
    | `runs` | The function compiles and runs on the example |
    | `reference` | On the example, its return values and its writes to arguments match the reference |
    | `float_types` | They also match in float64 and float32, or in the types of its explicit `@njit` signatures |
    | `lengths` | They also match at axis lengths from 1 to 129, except those that the reference rejects |
    | `bounds` | Nothing is read or written outside an array |
    | `branches` | Always. It lists the statements that no check executed |

    Axes of equal length are resized together, with any integer argument that equals that length. Resized arrays are
    filled with the example's values, so the example should have varied values, including large ones, and axes of
    unequal lengths. The rounding tolerance grows with the reference's sensitivity to small changes in its inputs. The
    report has a note if the two match only when an array is initially zero.

    Args:
        function: The function to check. A Python function is compiled with minigrad's numba flags.
        reference: A NumPy function with the same arguments.
        *arguments: Example arguments. They are copied, and never modified.
        waive: The checks to skip: a name, an iterable of names, or a mapping from name to a reason for the report.

    Returns:
        The result of each check.

    Raises:
        TypeError: If `function` or `reference` is not a function, or must be pickled and cannot be.
        ValueError: If `waive` has an unknown name.
    """
    return run_suite(FunctionUnderTest(function, reference, arguments), waive)


def check_op(op: Any, *arguments: Any, waive: Waivers = ()) -> KernelReport:
    """Check a differentiable op against finite differences.

    | Check | Passes if |
    |---|---|
    | `runs` | The forward and backward passes run |
    | `gradients` | The gradient of each float array matches finite differences on the example |
    | `lengths` | The gradients also match at other axis lengths |
    | `float_types` | float32 inputs give a float32 result that is close to the float64 result |
    | `bounds` | The op's kernels, and the functions that they call, stay inside their arrays |
    | `inputs_unchanged` | The op only reads its arguments |
    | `compiled` | Compiled outputs match eager outputs, including on new values. It is skipped for an `mg.Op` |

    Args:
        op: A function from `mg.op_from_kernels`, an `mg.Op`, `mg.Unary` or `mg.Binary`, or any function of tensors.
        *arguments: Example arguments, with at least one float array. Avoid points where the op has no derivative, such
            as 0 for relu.
        waive: The checks to skip: a name, an iterable of names, or a mapping from name to a reason for the report.

    Returns:
        The result of each check.

    Raises:
        TypeError: If `op` is neither an op nor callable, or must be pickled and cannot be.
        ValueError: If `arguments` has no float array, or `waive` has an unknown name.
    """
    return run_suite(OpUnderTest(op, arguments), waive)


def get_check_suite(subject: Subject) -> CheckSuite:
    """Return the checks that apply to `subject`."""
    return _CHECK_SUITES[type(subject)]


def run_suite(subject: Subject, waive: Waivers) -> KernelReport:
    """Run every check on `subject` that is not waived. After a fatal failure, the remaining checks are skipped."""
    waived_results = resolve_waivers(subject, waive)
    results: dict[str, CheckResult] = {}
    fatal_check = None
    with IsolatedRunner(precompile=True) as runner:
        for name in get_check_suite(subject):
            if name in waived_results:
                results[name] = waived_results[name]
            elif fatal_check is not None:
                results[name] = CheckResult(name, True, f"not run, because {fatal_check} failed", skipped=True)
            else:
                results[name], is_fatal = run_check(subject, name, runner)
                if is_fatal:
                    fatal_check = name
    cause = next((name for name in subject.root_cause_checks if not results[name].passed), None)
    checks = [result if cause in (None, name) else result.drop_hint() for name, result in results.items()]
    return KernelReport(subject.name, checks, cause)


def resolve_waivers(subject: Subject, waive: Waivers) -> dict[str, CheckResult]:
    """Return the result of each waived check by name. Raise `ValueError` for a name that is not in the suite."""
    if isinstance(waive, str):
        waive = [waive]
    reasons = waive if isinstance(waive, Mapping) else dict.fromkeys(waive, "")
    suite = get_check_suite(subject)
    results = {}
    for name, reason in reasons.items():
        if name not in suite:
            raise ValueError(f"waive must name checks among {', '.join(suite)}, got {name!r}")
        results[name] = CheckResult(name, True, escape_unprintable(reason), skipped=True, waived=True)
    return results


def run_check(subject: Subject, name: str, runner: IsolatedRunner | None = None) -> tuple[CheckResult, bool]:
    """Run one check. Return its result, and whether it is a fatal failure, which every other check would repeat."""
    if runner is None:
        with IsolatedRunner() as runner:
            return run_check(subject, name, runner)
    try:
        outcome = runner.run_job(functools.partial(_call_check, name), subject)
    except CheckFailure as failure:
        is_fatal = isinstance(failure, Timeout) or (name == "runs" and not isinstance(failure, Crash))
        return CheckResult(name, False, str(failure), hint=failure.hint, match=failure.match), is_fatal
    if isinstance(outcome, Note):
        return CheckResult(name, True, outcome.text, match=outcome.match), False
    if isinstance(outcome, Skipped):
        return CheckResult(name, True, outcome.reason, skipped=True), False
    return CheckResult(name, True), False


def _call_check(name: str, subject: Subject) -> CheckOutcome:
    return get_check_suite(subject)[name](subject)
