"""The `minigrad kernels` command. It imports `minigrad.testing` lazily, to keep the startup of other commands fast."""

import inspect
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from minigrad import optim
from minigrad.autograd.custom_ops import Op
from minigrad.autograd.tape import Operation
from minigrad.cli.common import AsJson, exit_on_input_error, print_json
from minigrad.cli.user_modules import find_optimizer_classes, load_namespace
from minigrad.io.overwrite import check_output
from minigrad.optim.registry import WRAPPERS
from minigrad.validation import get_choice

if TYPE_CHECKING:
    from minigrad.testing.base import Subject
    from minigrad.testing.summary import KernelSummary


def check_kernels(
    file: Annotated[Path | None, typer.Argument(help="A Python file. Default: the built-in optimizers.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Check only this name. Repeatable.")] = None,
    waive: Annotated[list[str] | None, typer.Option(metavar="CHECK", help="Skip this check. Repeatable.")] = None,
    timing: Annotated[bool, typer.Option("--timing/--no-timing", help="Whether to run the benchmarks too.")] = True,
    plot: Annotated[Path | None, typer.Option(metavar="IMAGE", help="Plot the timings to .png, .svg or .pdf.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check and time the optimizers, functions and ops in a file. The exit status is 1 if a check fails.

    For an object called NAME, the file may define NAME_reference (a NumPy function), NAME_arguments (example arguments)
    and NAME_waive (checks to skip). A function requires the first two, and an op requires NAME_arguments.
    """
    with exit_on_input_error():
        if plot is not None:
            from minigrad.display.plotting import get_image_format

            get_image_format(plot)
            check_output(plot, "image", [file])
            if not timing:
                raise ValueError("--plot requires timings, so it cannot be combined with --no-timing")
        namespace = {} if file is None else load_namespace(file)
        rules = optim.rules() | WRAPPERS if file is None else find_optimizer_classes(namespace)
        subjects = _collect_subjects(namespace, rules)
        if not subjects:
            raise ValueError(
                f"{file} defines no optimizer class, and no function or op with example arguments; define a class, as "
                "in Lion = optim.from_kernel(lion, ...), or add NAME_reference and NAME_arguments for a function NAME"
            )
        selected_names = [get_choice("--only", value, {name: name for name in subjects}) for value in only or subjects]
        subjects = {name: subjects[name] for name in selected_names}
        summary = _summarize_subjects(subjects, namespace, waive or [], is_timed=timing, is_builtin=file is None)
        if plot is not None and summary.speeds:
            from minigrad.display.plotting import save_figure
            from minigrad.testing.plots import plot_speeds

            check_output(plot, "image")
            save_figure(plot_speeds(list(summary.speeds.values())), plot)
    if as_json:
        print_json({"kernels": summary.to_json_data()})
    else:
        Console(highlight=False).print(summary)
    raise typer.Exit(0 if all(summary.reports.values()) else 1)


def _summarize_subjects(
    subjects: dict[str, Subject], namespace: dict[str, Any], waive: list[str], *, is_timed: bool, is_builtin: bool
) -> KernelSummary:
    """Check each subject, with the waivers from the command line and from the file's `NAME_waive`."""
    from minigrad.testing.runner import get_check_suite, resolve_waivers
    from minigrad.testing.summary import KernelSummary

    check_names = {name: name for subject in subjects.values() for name in get_check_suite(subject)}
    waived_checks = [get_choice("--waive", value, check_names) for value in waive]
    summary = KernelSummary(is_timed)
    for name in track(subjects, "Checking", console=Console(stderr=True), transient=True, auto_refresh=False):
        subject = subjects[name]
        waivers = {check: "" for check in waived_checks if check in get_check_suite(subject)}
        for result in resolve_waivers(subject, namespace.get(f"{name}_waive", ())).values():
            waivers[result.name] = result.detail
        summary.add_subject(name, subject, waivers, is_builtin)
    return summary


def _collect_subjects(namespace: dict[str, Any], rules: dict[str, type[optim.Optimizer]]) -> dict[str, Subject]:
    """Return a subject for each of `rules`, and for each function or op in `namespace` that has example arguments."""
    from minigrad.testing.optimizer_harness import RuleUnderTest

    subjects: dict[str, Subject] = {}
    rule_kernel_names = set()
    for name, rule in rules.items():
        kernel_names = [inspect.unwrap(rule.kernel).__name__] if hasattr(rule, "kernel") else []
        subjects[name] = RuleUnderTest.from_rule(rule, _find_rule_reference(namespace, [name, *kernel_names]), {})
        rule_kernel_names.update(kernel_names)
    for name in namespace:
        if name not in subjects and name not in rule_kernel_names:
            subject = _make_function_or_op_subject(namespace, name)
            if subject is not None:
                subjects[name] = subject
    return subjects


def _find_rule_reference(namespace: dict[str, Any], names: list[str]) -> Any:
    """Return the first `NAME_reference` in `namespace` for any of `names`, ignoring case and underscores."""

    def normalize_name(name: str) -> str:
        return name.replace("_", "").lower()

    reference_names = {normalize_name(f"{name}_reference") for name in names}
    return next((value for name, value in namespace.items() if normalize_name(name) in reference_names), None)


def _make_function_or_op_subject(namespace: dict[str, Any], name: str) -> Subject | None:
    """Return the subject for `namespace[name]`, or None if it has no example arguments."""
    from minigrad.testing.function_checks import FunctionUnderTest
    from minigrad.testing.op_checks import OpUnderTest

    value = namespace[name]
    reference = namespace.get(f"{name}_reference")
    arguments = namespace.get(f"{name}_arguments")
    is_kernel_op = inspect.isfunction(value) and hasattr(value, "kernels")
    is_operation = issubclass(value if isinstance(value, type) else type(value), Operation)
    if arguments is None:
        is_user_operation = is_operation and value.__module__ != Op.__module__  # excludes imported base classes
        if is_kernel_op or is_user_operation or reference:
            print(f"{name} is not checked, because it has no example: add {name}_arguments.", file=sys.stderr)
        return None
    if callable(arguments):
        arguments = arguments()
    if not isinstance(arguments, tuple):
        arguments = (arguments,)
    if is_kernel_op or is_operation or (reference is None and inspect.isfunction(value)):
        return OpUnderTest(value, arguments)
    if reference is None:
        raise ValueError(f"{name} has example arguments but no reference: add a NumPy function {name}_reference")
    return FunctionUnderTest(value, reference, arguments)
