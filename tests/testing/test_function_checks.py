"""`check_function` detects each fault and passes correct functions, and `bench_function` times them."""

import re

import numpy as np
import pytest
from numba import njit

from minigrad.testing import bench_function, check_function

RNG = np.random.default_rng(0)
x = RNG.normal(size=24)
A = RNG.normal(size=(4, 6))
B = RNG.normal(size=(6, 5))


@njit
def compute_sum(x):
    result = x.dtype.type(0)
    for value in x:
        result += value
    return result


@njit
def multiply_matrices(out, a, b):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            out[i, j] = (a[i] * b[:, j]).sum()


def multiply_matrices_reference(out, a, b):
    out[:] = a @ b


@njit
def compute_softmax_and_argmax(x):
    exponentials = np.exp(x - x.max())
    return exponentials / exponentials.sum(), x.argmax()


@njit
def count_labels(labels, class_count):
    result = np.zeros(class_count, np.int64)
    for label in labels:
        result[label] += 1
    return result


@njit
def compute_cross_component(a, b):
    return a[1] * b[2] - a[2] * b[1]


@njit
def apply_filter(x, taps):
    return np.array([(x[i : i + taps.size] * taps).sum() for i in range(x.size - taps.size + 1)])


def compute_cross_component_reference(a, b):
    """Raise `ValueError` unless both vectors have length 3."""
    _, a1, a2 = a
    _, b1, b2 = b
    return a1 * b2 - a2 * b1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "reference", "arguments"),
    [
        (compute_sum, np.sum, [x - x.mean()]),
        (compute_sum, np.sum, [np.float32(RNG.normal(size=100_000))]),
        (njit("float64(float64[:])")(compute_sum.py_func), np.sum, [x]),
        (multiply_matrices, multiply_matrices_reference, [np.zeros((4, 5)), A, B]),
        (compute_softmax_and_argmax, lambda x: (np.exp(x) / np.exp(x).sum(), np.argmax(x)), [x]),
        (
            count_labels,
            lambda labels, class_count: np.bincount(labels, minlength=class_count),
            [np.array([0, 2, 2, 1, 0]), 3],
        ),
        (njit(lambda x: ((x - x.mean()) ** 2).sum() / (x.size - 1)), lambda x: x.var(ddof=1), [x]),
        (njit(lambda x, indices: x[indices]), np.take, [x, np.array([23, 0, 7])]),
        (apply_filter, lambda x, taps: np.correlate(x, taps), [x, x[:3]]),
        (compute_cross_component, compute_cross_component_reference, [x[:3], x[3:6]]),
        (njit(lambda x: x.sort()), lambda x: x.sort(), [x]),
        (njit(lambda a, b: a * b + 1), lambda a, b: a * b + 1, [2.0, 3]),
    ],
)
def test_check_function_passes_correct_function_and_preserves_arguments(function, reference, arguments):
    original_arguments = [np.copy(argument) for argument in arguments]
    report = check_function(function, reference, *arguments)
    assert report, report
    assert all(map(np.array_equal, original_arguments, arguments, strict=True))


def omit_remainder(x):
    return x[: x.size // 8 * 8].sum()


def read_out_of_bounds(x):
    return x.sum() + 0 * x[x.size]


def sort_input(x):
    x.sort()
    return x.sum()


def add_relative_error(x):
    return x.sum() * (1 + 1e-9)


def add_float32_error(x):
    return x.sum() + (x.itemsize == 4) * 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "check_name", "message_pattern"),
    [
        (omit_remainder, "lengths", r"with \(float64\[1\]\), result is 0"),
        (read_out_of_bounds, "bounds", "index is out of bounds"),
        (sort_input, "reference", r"the argument x\[0\] is"),
        (add_relative_error, "reference", "result is"),
        (add_float32_error, "float_types", "float32"),
        (lambda x: (x.sum(), 1), "reference", "returns 2 values, expected 1 from the reference"),
        (lambda x: x.cumsum(), "reference", r"has shape \(24,\)"),
        (lambda x: x.summ(), "runs", "TypingError"),
    ],
)
def test_check_function_reports_expected_failure_first(function, check_name, message_pattern):
    first_failure = check_function(njit(function), np.sum, x).failures[0]
    assert first_failure.name == check_name
    assert re.search(message_pattern, first_failure.detail), first_failure.detail


@njit
def zero_large_input(x):
    if x.max() > 100:
        return x * 0
    return x


@pytest.mark.slow
def test_report_shows_uncovered_statement_and_waiver():
    report = check_function(zero_large_input, lambda x: x, x, waive={"bounds": "no indexing"})
    assert report
    assert re.search(
        r"with 1 waived(?s:.*)bounds +waived +no indexing(?s:.*)of zero_large_input, `return x \* 0`", str(report)
    )
    with pytest.raises(ValueError, match=r"waive must name checks among runs, .*got 'nan'"):
        check_function(zero_large_input, lambda x: x, x, waive="nan")


@pytest.mark.slow
def test_reference_check_notes_dependence_on_zeroed_output():
    def accumulate_product(out, a, b):
        out += (a[:, :, None] * b).sum(axis=1)

    arguments = (multiply_matrices_reference, np.zeros((4, 5)), A, B)
    assert "only if out is initially zero" in check_function(accumulate_product, *arguments)["reference"].detail
    assert check_function(multiply_matrices, *arguments)["reference"].detail == ""


@pytest.mark.slow
def test_bench_function_analyzes_code_and_resizes_example():
    scalar_speed = bench_function(njit(compute_sum.py_func, fastmath=False), np.sum, x, sizes=[5, 500])
    assert scalar_speed.vectorised is False
    assert "reassoc" in scalar_speed.hints[0]

    vectorized_speed = bench_function(njit(compute_sum.py_func, fastmath=True), np.sum, x, sizes=[5, 500])
    assert vectorized_speed.vectorised is True
    assert vectorized_speed.hints == []
    assert [timing.size for timing in vectorized_speed.timings] == [5, 500]

    (timing,) = bench_function(multiply_matrices, multiply_matrices_reference, np.zeros((4, 5)), A, B).timings
    assert timing.size == 30
    assert timing.kernel > 0
    assert timing.reference > 0
