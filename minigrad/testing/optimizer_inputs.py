"""The hyperparameter values, step numbers and gradients at which an optimizer is tested.

Defaults alone are not enough: a coefficient of 0 disables a term, and a period of 16 delays a branch.
"""

import dis
import inspect
from collections.abc import Iterator
from numbers import Real
from types import CodeType
from typing import Any

import numpy as np

from minigrad.arrays import FLOAT_TYPES, Array
from minigrad.introspection import get_signature, iterate_code_objects
from minigrad.runtime.code_origin import is_minigrad_function
from minigrad.runtime.references import iterate_references
from minigrad.testing.base import sample_normal
from minigrad.testing.optimizer_harness import RuleUnderTest, Trial
from minigrad.validation import OneOf

_LATE_STEP = 5000
_MIN_PERIOD = 34
_MAX_PERIOD = 500
_MAX_MILESTONES = 12
_MAX_PARAMETER_SIZE = 37


def iterate_overrides(subject: RuleUnderTest) -> Iterator[dict[str, Any]]:
    """Yield hyperparameter overrides: none, then one at a time, then all together, since some interact."""
    yield {}
    trial = subject.create_trial()
    hyperparameters = trial.get_hyperparameters()
    combined_overrides: dict[str, Any] = {}
    for name, value in hyperparameters.items():
        if name not in get_signature(subject.rule).parameters:
            continue
        alternatives = _get_alternative_values(value, trial.optimizer.limits.get(name))
        is_type_ambiguous = type(value) is int or value is None
        for alternative in alternatives:
            if _are_overrides_valid(subject, {name: alternative}, is_type_ambiguous):
                yield {name: alternative}
        for alternative in alternatives:
            if _are_overrides_valid(subject, combined_overrides | {name: alternative}, is_type_ambiguous):
                combined_overrides[name] = alternative
                break
    if len(combined_overrides) > 1:
        yield combined_overrides

    # A flag that is missing from the combination conflicts with another override, so try it without each of those.
    negated_flags = {name: not value for name, value in hyperparameters.items() if type(value) is bool}
    for flag_name in negated_flags.keys() - combined_overrides.keys():
        for omitted_name in combined_overrides:
            overrides = {name: value for name, value in combined_overrides.items() if name != omitted_name}
            overrides[flag_name] = negated_flags[flag_name]
            if _are_overrides_valid(subject, overrides):
                yield overrides


def _get_alternative_values(value: Any, constraint: Any) -> list[Any]:
    if isinstance(constraint, OneOf):
        return [choice for choice in constraint.choices if choice != value]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, tuple):
        return [tuple(0.75 * item if item else 0.02 for item in value)]
    if isinstance(value, float):
        return [0.75 * value or 0.02]
    if not value:
        return [0.02, 3]  # 0 or None may be the default of a real number or of a count
    if isinstance(value, int):
        return [2 if value == 4 else 4]
    return []


def _are_overrides_valid(subject: RuleUnderTest, overrides: dict[str, Any], is_type_ambiguous: bool = False) -> bool:
    """Return whether the constructor accepts `overrides`.

    If `is_type_ambiguous`, three steps must also give finite results: the code may need a length, or a fraction.
    """
    try:
        trial = subject.create_trial(**overrides)
    except ValueError, TypeError:
        return False
    if not is_type_ambiguous:
        return True
    try:
        arrays = trial.run_steps(sample_normal(3, subject.size))
        return all(np.isfinite(array).all() for array in arrays.values())
    except Exception:
        return False


def collect_numeric_constants(subject: RuleUnderTest) -> list[Any]:
    """Return the distinct finite numbers in the hyperparameters, and in the code of the rule and of its reference."""
    hyperparameters = subject.create_trial().get_hyperparameters()
    constants = [item for value in hyperparameters.values() for item in np.ravel(value).tolist()]
    pending_functions = subject.get_source_functions()
    visited_functions = set()
    while pending_functions:
        function = inspect.unwrap(pending_functions.pop())
        if inspect.isfunction(function) and function not in visited_functions:
            visited_functions.add(function)
            referents = list(iterate_references(function))
            constants += _flatten_constants((*_iterate_literals(function.__code__), *referents))
            pending_functions += [
                value for value in referents if hasattr(value, "py_func") and not is_minigrad_function(value)
            ]
    numbers = (value for value in constants if isinstance(value, Real) and not isinstance(value, bool))
    return list(dict.fromkeys(value for value in numbers if np.isfinite(float(value))))


def _iterate_literals(function_code: CodeType) -> Iterator[Any]:
    """Read the bytecode, because small integers are instruction operands and are missing from `co_consts`."""
    for code in iterate_code_objects(function_code):
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                yield instruction.argval


def _flatten_constants(value: Any) -> Iterator[Any]:
    """Unpack containers, because Python folds `t in (7, 9)`, `t in {7, 9}` and `w[7:9]` into one constant each."""
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, tuple | frozenset):
        for item in value:
            yield from _flatten_constants(item)
    else:
        yield value


def find_milestones(subject: RuleUnderTest) -> list[int]:
    """Return the integer constants that may be a period, or a step number at which the rule changes its behavior."""
    milestones = [int(value) for value in collect_numeric_constants(subject) if value % 1 == 0 and 2 < value < 10**12]
    return milestones[:_MAX_MILESTONES]


def compute_step_count(subject: RuleUnderTest) -> int:
    """Return a step count that covers two cycles of any period in the rule, for periods up to `_MAX_PERIOD`."""
    periods = [milestone for milestone in find_milestones(subject) if milestone <= _MAX_PERIOD]
    return 2 * max([_MIN_PERIOD, *periods]) + 2


def iterate_test_steps(subject: RuleUnderTest) -> Iterator[tuple[Trial, Array]]:
    """Yield pairs of a trial and its next gradient. The caller must run that step before it requests the next pair."""
    size = min(subject.size, _MAX_PARAMETER_SIZE)
    step_count = compute_step_count(subject)
    milestone_steps = sorted(milestone * multiple for milestone in find_milestones(subject) for multiple in (1, 2))
    for dtype in reversed(FLOAT_TYPES):  # float64 is first because it detects smaller errors
        for overrides in iterate_overrides(subject):
            for scale in (1, 1e-6, 1e4):
                trial = subject.create_trial(sample_normal(size), dtype, **overrides)
                gradients = scale * sample_normal(16, size, seed=1)
                gradients[8:11] *= sample_normal(3, size) > 0.5
                gradients[11:13] = 0
                for step, gradient in enumerate(gradients):
                    if step == 14:
                        trial.t = _LATE_STEP
                    yield trial, gradient

        trial = subject.create_trial(sample_normal(size), dtype)
        for gradient in sample_normal(step_count, size, seed=2):
            yield trial, gradient
        for t in milestone_steps:
            if t - 1 > trial.t:
                trial.t = t - 1
            for gradient in sample_normal(3, size, seed=t):
                yield trial, gradient

        for length in subject.lengths:
            trial = subject.create_trial(sample_normal(length), dtype)
            for gradient in sample_normal(2, length):
                yield trial, gradient
