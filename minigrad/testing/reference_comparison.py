"""Step-by-step comparison of an optimizer with its NumPy reference.

Both start each step from the same arrays, so rounding errors do not accumulate, and a mismatch is reported at the step
that causes it.
"""

from typing import Any

import numpy as np

from minigrad.arrays import FLOAT_TYPES, Array
from minigrad.testing.base import CheckFailure, CheckOutcome, Skipped, sample_normal
from minigrad.testing.optimizer_harness import Reference, RuleUnderTest, Trial
from minigrad.testing.optimizer_inputs import iterate_test_steps

_FLUSH_TOLERANCE = 1e-29  # a kernel may flush smaller values to 0
_FLOAT32_EPS = np.finfo(np.float32).eps


def check_reference(subject: RuleUnderTest) -> CheckOutcome:
    """Check that steps match the reference, over gradient scales, lengths, hyperparameters and step numbers."""
    if subject.reference is None:
        return Skipped("no reference was provided, so the arithmetic is unchecked")
    for trial, gradient in iterate_test_steps(subject):
        _compare_step(trial, gradient, subject.reference)
    return None


def matches_reference(subject: RuleUnderTest, step_offset: int = 0) -> bool:
    """Return whether 8 steps match the reference when it is called with `t + step_offset`."""
    if subject.reference is None:
        return False
    trial = subject.create_trial()
    trial.t += abs(step_offset)
    try:
        for gradient in sample_normal(8, subject.size) * np.geomspace(1e-7, 10, subject.size):
            _compare_step(trial, gradient, subject.reference, step_offset)
    except CheckFailure:
        return False
    return True


def run_reference_step(
    reference: Reference, trial: Trial, dtype: np.dtype[Any], step_offset: int = 0
) -> dict[str, Array]:
    """Call `reference` on `dtype` copies of the trial's arrays, and return the updated `w` and state as flat arrays."""
    w, g, *state_and_hyperparameters, t = (
        argument.astype(dtype) if isinstance(argument, np.ndarray) else argument
        for argument in trial.get_kernel_arguments()
    )
    try:
        gradient_argument = trial.make_gradient_function() if trial.optimizer.needs_closure else g
        result = reference(w, gradient_argument, *state_and_hyperparameters, t + step_offset)
    except Exception as error:
        raise CheckFailure(f"the reference raised {type(error).__name__}: {error}") from None
    if result is not None:
        raise CheckFailure("the reference returns a value; like the kernel, it must update its arguments in place")
    state = {slot.name: array for slot, array in zip(trial.group.slots, state_and_hyperparameters, strict=False)}
    return {name: array.ravel() for name, array in {"w": w, **state}.items() if array is not None}


def _compare_step(trial: Trial, gradient: Array, reference: Reference, step_offset: int = 0) -> None:
    """Run one step of `trial`, and raise `CheckFailure` if it differs from the reference by more than rounding."""
    trial.set_gradient(gradient)
    inputs = trial.copy_arrays()
    t = trial.t
    hyperparameters = trial.get_hyperparameters()
    expected_float32, expected = (run_reference_step(reference, trial, dtype, step_offset) for dtype in FLOAT_TYPES)
    trial.run_step(gradient)
    actual = trial.copy_arrays()

    # The difference between the reference's float32 and float64 results estimates the conditioning of this step.
    float32_errors = {}
    for name, array in expected.items():
        differences = np.abs(expected_float32[name] - array)
        float32_errors[name] = differences.max(initial=0, where=np.isfinite(differences))
    if trial.w.ndim > 1 and any(
        float32_errors[name] > 0.01 * np.abs(array).max(initial=0) > 0 for name, array in expected.items()
    ):
        return  # the step is ill-conditioned, like the eigenvectors of a low-rank matrix

    eps = np.finfo(trial.w.dtype).eps
    mismatch_indices = {}
    for name, array in actual.items():
        is_close = _compare_arrays(array, expected[name], inputs[name], float32_errors[name], eps)
        if not is_close.all():
            mismatch_indices[name] = int(is_close.argmin())
    if mismatch_indices:
        index = min(mismatch_indices.values())
        raise CheckFailure(
            f"step {t}, element {index} of {trial.w.size}, {trial.w.dtype}: "
            f"the kernel and the reference differ in {' and '.join(mismatch_indices)}.\n"
            f"inputs:          {_format_elements({'g': gradient} | inputs, index)}\n"
            f"kernel:          {_format_elements(actual, index)}\n"
            f"reference:       {_format_elements(expected, index)}\n"
            f"hyperparameters: {', '.join(f'{name}={value}' for name, value in hyperparameters.items())}"
        )


def _compare_arrays(actual: Array, expected: Array, previous: Array, float32_error: Any, eps: Any) -> Array:
    """Return a mask of the elements of `actual` that match `expected`. `previous` is their value before the step."""
    rounding_error = eps * (16 * float32_error / _FLOAT32_EPS + 8 * np.maximum(np.abs(previous), np.abs(expected)))
    tolerance = eps ** (2 / 3) * np.abs(expected - previous) + rounding_error + _FLUSH_TOLERANCE
    return (np.abs(actual - expected) <= tolerance) | (actual == expected) | (np.isnan(actual) & np.isnan(expected))


def _format_elements(arrays: dict[str, Array], index: int) -> str:
    return ", ".join(f"{name}={array[min(index, array.size - 1)]!s}" for name, array in arrays.items())
