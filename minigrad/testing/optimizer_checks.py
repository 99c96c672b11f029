"""The check suite for optimizers. A check that fails raises `CheckFailure` with the values that it observed."""

import copy
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from minigrad import nn
from minigrad.arrays import FLOAT_TYPES, Array
from minigrad.optim.attributes import get_user_attributes
from minigrad.runtime.launch import CompileError
from minigrad.runtime.user_kernels import use_launch_hook
from minigrad.testing.base import (
    CheckFailure,
    CheckOutcome,
    CheckSuite,
    Skipped,
    are_arrays_equal,
    format_overrides,
    make_compile_failure,
    sample_normal,
)
from minigrad.testing.bounds import check_call_bounds
from minigrad.testing.coverage import measure_coverage, run_uncompiled
from minigrad.testing.identification import check_identity
from minigrad.testing.optimizer_harness import MATRIX_SHAPES, RuleUnderTest, Trial
from minigrad.testing.optimizer_inputs import compute_step_count, iterate_overrides, iterate_test_steps
from minigrad.testing.reference_comparison import check_reference, matches_reference, run_reference_step
from minigrad.train.fit import fit
from minigrad.train.user_code import find_user_step

type OptimizerCheck = Callable[[RuleUnderTest], CheckOutcome]

_STEP_COUNT_HINT = "t counts from 1, so the first step's bias correction is 1 − β**t."
_MAX_DESCENT_UPDATES = 500
_MAX_IDLE_STEPS = 300  # a rule may accumulate many gradients before it updates the weights


def repeat_per_shape(check: OptimizerCheck) -> OptimizerCheck:
    """Decorate `check` to run once per parameter shape, and to prefix a failure with the shape."""

    @functools.wraps(check)
    def check_all_shapes(subject: RuleUnderTest) -> CheckOutcome:
        for shaped_subject in subject.expand_shapes():
            shape = shaped_subject.shape
            prefix = f"on a {MATRIX_SHAPES[shape]} matrix, {shape}: " if shape in MATRIX_SHAPES else ""
            try:
                outcome = check(shaped_subject)
            except CheckFailure as failure:
                raise CheckFailure(prefix + failure.message, failure.hint) from None
            except Exception as error:
                error.add_note(prefix)
                raise
        return outcome

    return check_all_shapes


@repeat_per_shape
def check_execution(subject: RuleUnderTest) -> None:
    """Check that the rule compiles and runs one step in float32 and in float64."""
    for dtype in FLOAT_TYPES:
        try:
            subject.create_trial(dtype=dtype).run_step(sample_normal(subject.size, seed=1))
        except ZeroDivisionError:
            check_step_count(subject)
            raise


def check_step_count(subject: RuleUnderTest) -> None:
    """Check that the rule treats `t` as counting from 1."""
    if not _is_finite_from_step(subject, 1) and _is_finite_from_step(subject, 2):
        raise CheckFailure("the rule divides by zero only at t = 1, so it counts t from 0.", _STEP_COUNT_HINT)
    if subject.reference is not None and not matches_reference(subject):
        for step_offset, label in ((1, "next"), (-1, "previous")):
            if matches_reference(subject, step_offset):
                raise CheckFailure(
                    f"each step equals the reference's {label} step, so the rule or the reference counts t from 0.",
                    _STEP_COUNT_HINT,
                )


@repeat_per_shape
def check_float_types(subject: RuleUnderTest) -> None:
    """Check that 8 steps give nearly the same weights in float32 and in float64."""
    initial_w = sample_normal(subject.size)
    gradients = sample_normal(8, subject.size)
    w_float32, w_float64 = (subject.create_trial(initial_w, dtype).run_steps(gradients)["w"] for dtype in FLOAT_TYPES)
    tolerance = 0.01 * np.abs(w_float64 - initial_w).max() + 1e-5
    is_close = np.abs(w_float32 - w_float64) <= tolerance
    if not is_close.all():
        i = is_close.argmin()
        raise CheckFailure(f"after 8 steps, w[{i}] is {w_float32[i]!s} in float32, and {w_float64[i]} in float64.")


def check_lengths(subject: RuleUnderTest) -> None:
    """Check that equal elements stay equal, at array lengths around each SIMD width."""
    for dtype, length in itertools.product(FLOAT_TYPES, subject.lengths):
        trial = subject.create_trial(np.full(length, 0.25), dtype)
        for name, array in trial.run_steps([0.5, -1.5, 2]).items():
            is_close = np.isclose(array, array[:1], rtol=1e-5, atol=0, equal_nan=True)
            if not is_close.all() and (name == "w" or not subject.is_shaped):
                i = is_close.argmin()
                raise CheckFailure(
                    f"with {length} equal {dtype} elements, {name}[{i}] became {array[i]}, "
                    f"but {name}[0] became {array[0]}."
                )


@repeat_per_shape
def check_normal_gradients(subject: RuleUnderTest) -> None:
    """Check that weights and state stay finite on standard normal gradients."""
    _assert_finite(subject, sample_normal(compute_step_count(subject), subject.size), "")


@repeat_per_shape
def check_zero_gradients(subject: RuleUnderTest) -> None:
    """Check that weights and state stay finite when every gradient is 0."""
    gradients = np.zeros((compute_step_count(subject), subject.size))
    _assert_finite(subject, gradients, "Is an eps missing from a denominator?")


@repeat_per_shape
def check_tiny_gradients(subject: RuleUnderTest) -> None:
    """Check that weights and state stay finite when the squared gradient underflows in float32."""
    _assert_finite(subject, 1e-30 * sample_normal(5, subject.size), "g**2 underflows to 0. Is an eps missing?")


@repeat_per_shape
def check_huge_gradients(subject: RuleUnderTest) -> None:
    """Check that weights and state stay finite when the squared gradient is near the float32 maximum."""
    _assert_finite(subject, 1e15 * sample_normal(5, subject.size), "Does a product overflow before it is divided?")


@repeat_per_shape
def check_sparse_gradients(subject: RuleUnderTest) -> None:
    """Check that weights and state stay finite when about 90% of the gradient elements are 0."""
    gradients = sample_normal(30, subject.size) * (sample_normal(30, subject.size, seed=1) > 1.3)
    _assert_finite(subject, gradients, "Most gradient elements were 0.")


@repeat_per_shape
def check_nan_propagation(subject: RuleUnderTest) -> None:
    """Check that a NaN gradient makes its weight NaN, which `fit` relies on to detect divergence."""
    step_count = 8 + compute_step_count(subject)
    indices = (2, subject.size - 1)  # one in the vectorized loop, and one in the remainder loop
    for dtype, index in itertools.product(FLOAT_TYPES, indices):
        trial = subject.create_trial(dtype=dtype)
        gradients = sample_normal(step_count, subject.size)
        gradients[7, index] = np.nan
        if not any(np.isnan(trial.run_steps([gradient])["w"][index]) for gradient in gradients):
            raise CheckFailure(
                f"g[{index}] was NaN at step 8, but w[{index}] is {trial.w.flat[index]} after step {step_count}.",
                "A comparison with NaN is false, so max, min and if can discard NaN, as can fastmath=True; "
                "np.maximum and np.sign propagate it.",
            )


@repeat_per_shape
def check_gradient_unchanged(subject: RuleUnderTest) -> None:
    """Check that a step does not write to the gradient."""
    for overrides in iterate_overrides(subject):
        trial = subject.create_trial(**overrides)
        for gradient in sample_normal(3, subject.size) * [[1], [1000], [0.001]]:
            trial.run_step(gradient)
            is_modified = (trial.g != trial.original_gradient) & ~np.isnan(trial.original_gradient)
            if is_modified.any():
                i = is_modified.argmax()
                raise CheckFailure(
                    f"g[{i}] changed from {trial.original_gradient.flat[i]} to {trial.g.flat[i]}"
                    f"{format_overrides(overrides)}."
                )


@repeat_per_shape
def check_weights_updated(subject: RuleUnderTest) -> None:
    """Check that every weight changes. Length 1 is exempt, since a rule may subtract the mean over the elements."""
    for length in reversed(subject.lengths):
        if length <= 1:
            continue
        is_updated = _find_updated_elements(subject, length, ["w"])["w"]
        unchanged_indices = np.flatnonzero(~is_updated).tolist()
        if not unchanged_indices:
            continue
        if not is_updated.any():
            hint = "" if subject.is_shaped else "`w = w - ...` only rebinds the name: write w[i] or w[:]."
        elif unchanged_indices == [0]:
            hint = "The loop starts at index 1."
        elif unchanged_indices == [length - 1]:
            hint = "The loop omits the last index."
        else:
            hint = "Does the loop cover range(w.size)?"
        raise CheckFailure(f"w[{unchanged_indices[0]}] of {length} never changed.", hint)


def check_state_updated(subject: RuleUnderTest) -> None:
    """Check that each state array changes: in every element, or for a shaped rule in some element of some shape."""
    masks_by_slot: dict[str, list[Array]] = {}
    for shaped_subject in subject.expand_shapes():
        slot_names = list(shaped_subject.create_trial().get_state())
        for name, mask in _find_updated_elements(shaped_subject, shaped_subject.size, slot_names).items():
            masks_by_slot.setdefault(name, []).append(mask)
    for name, masks in masks_by_slot.items():
        is_updated = np.concatenate(masks)
        if not (is_updated.any() if subject.is_shaped else is_updated.all()):
            assignment = f"state.{name} = ..." if subject.is_shaped else f"{name}[i] or {name}[:]"
            hint = "" if is_updated.any() else f"`{name} = ...` only rebinds the name: write {assignment}."
            raise CheckFailure(f"{name}[{is_updated.argmin()}] never changed.", hint)


@repeat_per_shape
def check_bounds(subject: RuleUnderTest) -> None:
    """Check that no kernel reads or writes outside its arrays."""
    for length in subject.lengths:
        trial = subject.create_trial(sample_normal(length), np.float32)
        step_count = compute_step_count(subject) if length == subject.lengths[-1] else 2
        for gradient in sample_normal(step_count, length):
            trial.set_gradient(gradient)
            if subject.kernel is not None:
                check_call_bounds(subject.kernel, trial.get_kernel_arguments())
            with use_launch_hook(check_call_bounds):
                trial.run_step(gradient)


def check_subnormals(subject: RuleUnderTest) -> None:
    """Check that decaying float32 state reaches 0 without becoming subnormal, which is slow on most CPUs."""
    for shaped_subject in subject.expand_shapes()[::3]:  # one matrix and the vector
        trial = shaped_subject.create_trial(np.zeros(shaped_subject.size), np.float32)
        trial.run_step(np.geomspace(1e-17, 1, shaped_subject.size))
        for step_count in range(50, 3001, 50):
            for name, array in trial.run_steps([0.0] * 50).items():
                is_subnormal = (array != 0) & (np.abs(array) < np.finfo(array.dtype).tiny)
                if name != "w" and is_subnormal.any():
                    i = is_subnormal.argmax()
                    raise CheckFailure(
                        f"after {step_count} zero gradients, {name}[{i}] is {array[i]!s}, a subnormal.",
                        f"After updating it, write {name}[i] = optim.flush({name}[i]).",
                    )


@repeat_per_shape
def check_resume(subject: RuleUnderTest) -> None:
    """Check that a new optimizer that loads the state dict continues with bit-identical results."""
    gradients = sample_normal(7 + compute_step_count(subject), subject.size)
    expected = subject.create_trial(dtype=np.float32).run_steps(gradients)
    original_trial = subject.create_trial(dtype=np.float32)
    initial_attributes = _serialize_user_attributes(original_trial)
    resumed_trial = subject.create_trial(original_trial.run_steps(gradients[:7])["w"], np.float32)
    resumed_trial.optimizer.load_state_dict(copy.deepcopy(original_trial.optimizer.state_dict()))

    original_attributes = _serialize_user_attributes(original_trial)
    resumed_attributes = _serialize_user_attributes(resumed_trial)
    for name, value in original_attributes.items():
        if initial_attributes.get(name) == resumed_attributes.get(name) != value:
            raise CheckFailure(
                f"a step modifies self.{name}, which cannot be saved.", "Store numbers and arrays, or use a Slot."
            )
    if not are_arrays_equal(resumed_trial.run_steps(gradients[7:]), expected):
        raise CheckFailure(
            f"7 steps, a reload and {len(gradients) - 7} more steps differ from {len(gradients)} uninterrupted steps.",
            "The rule depends on a value that is not in its declared state, such as a global or a random number.",
        )


def check_compiled_fit(subject: RuleUnderTest) -> CheckOutcome:
    """Check that compiled `fit` matches eager `fit`: exactly for a kernel, and up to rounding for tensor ops."""
    eager_reason = find_user_step(subject.create_trial().optimizer)
    if eager_reason is not None:
        return Skipped(f"{eager_reason}, so fit runs it eagerly by default")
    X = sample_normal(50, 4)
    y = X[:, :3].argmax(axis=1)
    final_weights = []
    for compile in (False, True):
        model = nn.MLP([4, 9, 3], seed=0, dtype=np.float64 if subject.is_shaped else np.float32)
        optimizer = subject.rule(model.parameters(), **subject.hyperparameters)
        try:
            fit(model, X, y, loss=nn.cross_entropy, epochs=3, progress=False, optimizer=optimizer, compile=compile)
        except CompileError as error:
            raise make_compile_failure(error) from None
        final_weights.append(np.concatenate([array.ravel() for array in model.state_dict().values()]))
    tolerance = 1e-7 if subject.is_shaped else 0.0
    if not np.allclose(final_weights[0], final_weights[1], rtol=0, atol=tolerance):
        raise CheckFailure(
            "compiled and eager fit give different weights for a small MLP.", "Does the rule have undeclared state?"
        )
    return None


@repeat_per_shape
def check_descent(subject: RuleUnderTest) -> None:
    """Check that, at some learning rate, 500 updates reduce a convex quadratic loss by 90%."""
    size = min(subject.size, 21)
    all_overrides: list[dict[str, Any]] = [{}]
    if "lr" in subject.create_trial().get_hyperparameters():
        all_overrides = [{"lr": 10.0**exponent} for exponent in (-1, -2, 0, -3, 1, -4)]
        all_overrides.insert(1, {})
    curvature = np.geomspace(0.3, 3, size)

    # The second minimizer has zero mean along each axis, since a rule may leave the mean weight unchanged.
    centered_minimizer = sample_normal(size).reshape(subject.shape if size == subject.size else -1)
    for axis in np.flatnonzero(np.array(centered_minimizer.shape) > 1).tolist():
        centered_minimizer = centered_minimizer - centered_minimizer.mean(axis, keepdims=True)
    minimizers = (1 + sample_normal(size) / 4, centered_minimizer.ravel())

    loss_ratios = []
    for minimizer, overrides in itertools.product(minimizers, all_overrides):
        trial = subject.create_trial(np.zeros(size), **overrides)
        loss_ratios.append(_minimize_quadratic(trial, curvature, minimizer))
        if loss_ratios[-1] < 0.1:
            return
    raise CheckFailure(
        f"after {_MAX_DESCENT_UPDATES} updates, the lowest loss is {np.fmin.reduce(loss_ratios):.3g} times the "
        "initial loss, expected less than 0.1.",
        "Is a sign wrong?",
    )


def check_coverage(subject: RuleUnderTest) -> CheckOutcome:
    """List the statements of the rule and of a user-defined reference that the checks do not execute."""
    user_reference = subject.get_user_reference()

    def run_traced_step(trial: Trial, gradient: Array) -> None:
        trial.set_gradient(gradient)
        if subject.kernel is not None:
            run_uncompiled(subject.kernel, trial.get_kernel_arguments())
        if user_reference is not None:
            with suppress(CheckFailure):
                run_reference_step(user_reference, trial, trial.w.dtype)
        with use_launch_hook(run_uncompiled):
            trial.run_step(gradient)

    def iterate_calls() -> Iterator[Callable[[], None]]:
        for shaped_subject in subject.expand_shapes():
            for value in (0.0, 1e-30, 1e15, np.nan):
                trial = shaped_subject.create_trial(np.zeros(shaped_subject.size))
                yield functools.partial(run_traced_step, trial, np.full(shaped_subject.size, value))
        for shaped_subject in subject.expand_shapes():
            for trial, gradient in iterate_test_steps(shaped_subject):
                yield functools.partial(run_traced_step, trial, gradient)

    return measure_coverage(subject.get_source_functions(), iterate_calls())


OPTIMIZER_CHECKS: CheckSuite = {
    "runs": check_execution,
    "reference": repeat_per_shape(check_reference),
    "identity": check_identity,
    "step_count": check_step_count,
    "float_types": check_float_types,
    "lengths": check_lengths,
    "finite": check_normal_gradients,
    "zero_gradients": check_zero_gradients,
    "tiny_gradients": check_tiny_gradients,
    "huge_gradients": check_huge_gradients,
    "sparse_gradients": check_sparse_gradients,
    "nan": check_nan_propagation,
    "gradient_unchanged": check_gradient_unchanged,
    "every_element": check_weights_updated,
    "every_state": check_state_updated,
    "bounds": check_bounds,
    "subnormals": check_subnormals,
    "resume": check_resume,
    "compiled": check_compiled_fit,
    "descent": check_descent,
    "branches": check_coverage,
}


def _is_finite_from_step(subject: RuleUnderTest, t: int) -> bool:
    trial = subject.create_trial()
    trial.t = t
    try:
        return all(np.isfinite(array).all() for array in trial.run_steps(sample_normal(3, subject.size)).values())
    except ZeroDivisionError:
        return False


def _assert_finite(subject: RuleUnderTest, gradients: Array, hint: str) -> None:
    for dtype in FLOAT_TYPES:
        trial = subject.create_trial(dtype=dtype)
        initial_arrays = trial.copy_arrays()
        for t, gradient in enumerate(gradients, start=1):
            for name, array in trial.run_steps([gradient]).items():
                is_invalid = ~np.isfinite(array) & (array != initial_arrays[name])  # a slot may be initialized to inf
                if is_invalid.any():
                    i = is_invalid.argmax()
                    g = gradient[i % len(gradient)] + 0  # adding 0 converts −0 to 0
                    raise CheckFailure(
                        f"in {dtype}, {name}[{i}] is {array[i]} after step {t}, where g was {g:.3g}.", hint
                    )


def _find_updated_elements(subject: RuleUnderTest, length: int, names: list[str]) -> dict[str, Array]:
    """Return a mask for each array in `names`, of the elements that change in any step."""
    trial = subject.create_trial(sample_normal(length))
    initial_arrays = trial.copy_arrays()
    masks = {name: np.zeros(initial_arrays[name].size, bool) for name in names}
    mean_gradient = sample_normal(length, seed=1)  # nonzero, as in real training
    for gradient in sample_normal(compute_step_count(subject), length) + mean_gradient:
        arrays = trial.run_steps([gradient])
        masks = {name: mask | (arrays[name] != initial_arrays[name]) for name, mask in masks.items()}
        if all(mask.all() for mask in masks.values()):
            break
    return masks


def _minimize_quadratic(trial: Trial, curvature: Array, minimizer: Array) -> float:
    """Minimize a diagonal quadratic from `w = 0`, and return the ratio of the final loss to the initial loss."""
    update_count = 0
    idle_step_count = 0
    while update_count < _MAX_DESCENT_UPDATES and idle_step_count < _MAX_IDLE_STEPS:
        previous_bytes = trial.w.tobytes()
        trial.run_step(curvature * (trial.w.ravel() - minimizer))
        if trial.w.tobytes() == previous_bytes:
            idle_step_count += 1
        else:
            update_count += 1
            idle_step_count = 0
    return float(curvature @ (trial.w.ravel() - minimizer) ** 2 / (curvature @ minimizer**2))


def _serialize_user_attributes(trial: Trial) -> dict[str, bytes]:
    serialized_attributes = {}
    for name, value in get_user_attributes(trial.optimizer).items():
        with suppress(Exception):  # a value that cannot be pickled cannot be compared
            serialized_attributes[name] = pickle.dumps(value)
    return serialized_attributes
