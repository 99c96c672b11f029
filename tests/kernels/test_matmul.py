"""Matrix multiplication: exactness, memory safety and partitioning."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minigrad.kernels.matmul import multiply_batched, multiply_matrices
from minigrad.runtime.launch import CallRecorder, record_launches
from tests.helpers import run_python

# Small sizes, and sizes around the boundaries of a vector, a tile and a panel.
SIZES = (
    st.just(1)
    | st.integers(0, 20)
    | st.integers(1, 140)
    | st.sampled_from([31, 32, 33, 63, 64, 65, 95, 96, 97, 128, 129, 255, 256, 257, 300, 530])
)
PADDING = 65  # an odd element count, so that the padded data is not vector-aligned


def pad_with_nan(values):
    """Return a misaligned copy of `values`, as a view into a buffer with NaN before and after it."""
    padded_buffer = np.full(values.size + 2 * PADDING, np.nan, values.dtype)
    padded_buffer[PADDING:-PADDING] = values.ravel()
    return padded_buffer[PADDING:-PADDING].reshape(values.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=300)
@given(m=SIZES, k=SIZES, n=SIZES, transpose_a=st.booleans(), transpose_b=st.booleans(), has_bias=st.booleans())
def test_matmul_is_exact_for_integer_values(dtype, m, k, n, transpose_a, transpose_b, has_bias):
    rng = np.random.default_rng([m, k, n])
    a, b, bias = (rng.integers(-9, 10, shape).astype(dtype) for shape in [(m, k), (k, n), n])
    c = multiply_matrices(
        pad_with_nan(a.T if transpose_a else a),
        pad_with_nan(b.T if transpose_b else b),
        pad_with_nan(bias) if has_bias else None,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
    )
    np.testing.assert_array_equal(c, a @ b + (bias if has_bias else 0), strict=True)


@given(m=SIZES, k=SIZES, n=SIZES, transpose_b=st.booleans())
def test_matmul_does_not_write_outside_output(m, k, n, transpose_b):
    with record_launches(CallRecorder()) as calls:
        multiply_matrices(np.ones((m, k)), np.ones((n, k) if transpose_b else (k, n)), transpose_b=transpose_b)
    (call,) = calls
    c = pad_with_nan(np.zeros((m, n)))
    call.kernel(c, *call.arguments[1:])
    assert np.isnan(c.base).sum() == 2 * PADDING
    assert (c == k).all()


@settings(max_examples=200)
@given(m=SIZES, k=SIZES, n=SIZES, transpose_a=st.booleans(), transpose_b=st.booleans(), thread_count=st.integers(2, 4))
def test_partitions_cover_output_once_and_are_bit_identical(m, k, n, transpose_a, transpose_b, thread_count):
    rng = np.random.default_rng([m, k, n])
    a = rng.standard_normal((k, m) if transpose_a else (m, k), np.float32)
    b = rng.standard_normal((n, k) if transpose_b else (k, n), np.float32)
    expected = multiply_matrices(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    with record_launches(CallRecorder()) as calls:
        c = multiply_matrices(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    (call,) = calls
    write_counts = np.zeros(c.shape)
    for arguments in call.partition_arguments(thread_count):
        c[:] = np.nan
        call.kernel(*arguments)
        is_written = ~np.isnan(c)
        np.testing.assert_array_equal(c[is_written], expected[is_written])
        write_counts += is_written
    assert (write_counts == 1).all()


@settings(max_examples=100)
@given(batch_count=st.integers(0, 5), m=SIZES, k=SIZES, n=SIZES, transpose_a=st.booleans(), transpose_b=st.booleans())
def test_batched_matmul_is_exact_with_and_without_partitioning(batch_count, m, k, n, transpose_a, transpose_b):
    rng = np.random.default_rng([m, k, n])
    a, b = (rng.integers(-9, 10, (batch_count, *shape)).astype(np.float32) for shape in [(m, k), (k, n)])
    a = pad_with_nan(a.mT).mT if transpose_a else pad_with_nan(a)
    b = pad_with_nan(b.mT).mT if transpose_b else pad_with_nan(b)
    np.testing.assert_array_equal(multiply_batched(a, b), a @ b, strict=True)
    with record_launches(CallRecorder()) as calls:
        c = multiply_batched(a, b)
    c[:] = np.nan
    for call in calls:
        for arguments in call.partition_arguments(3):
            call.kernel(*arguments)
    np.testing.assert_array_equal(c, a @ b)


@given(m=SIZES.filter(lambda m: m > 2), k=SIZES, n=SIZES, transpose_b=st.booleans())
def test_output_row_is_independent_of_batch_size_above_one(m, k, n, transpose_b):
    rng = np.random.default_rng([m, k, n])
    a = rng.standard_normal((m, k), np.float32)
    b = rng.standard_normal((n, k) if transpose_b else (k, n), np.float32)
    expected = multiply_matrices(a, b, transpose_b=transpose_b)[-2:]
    np.testing.assert_array_equal(multiply_matrices(a[-2:], b, transpose_b=transpose_b), expected)


@pytest.mark.parametrize("m", [1, 3])
def test_matmul_is_accurate_for_long_float32_sum(m):
    c = multiply_matrices(np.ones((m, 200_000), np.float32), np.full((200_000, 3), 0.1, np.float32))
    np.testing.assert_allclose(c, 20_000, rtol=1e-4)  # a single accumulator would have a relative error of 2e-3


def test_matmul_rejects_integer_dtype():
    with pytest.raises(TypeError, match="float32 or float64, got int64"):
        multiply_matrices(np.ones((2, 2), np.int64), np.ones((2, 2), np.int64))


def test_non_finite_value_affects_only_its_row_or_column():
    a = np.ones((9, 7))
    b = np.ones((7, 21))
    a[8, 6] = np.nan
    b[6, 20] = np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(multiply_matrices(a, b), a @ b)


def test_matmul_runs_on_small_thread_stack():
    script = """
import threading
import numpy as np
from minigrad.kernels.matmul import multiply_matrices

def print_product():
    print(multiply_matrices(matrix, matrix, transpose_a=True, transpose_b=True).min())

matrix = np.ones((600, 600), np.float32)
print_product()
threading.stack_size(128 * 1024)
threading.Thread(target=print_product).start()
"""
    assert run_python("-c", script).stdout.split() == ["600.0", "600.0"]


def test_matmul_frees_scratch_buffer():
    matrix = np.ones((200, 200))
    multiply_matrices(matrix, matrix)
    tracemalloc.start()
    multiply_matrices(matrix, matrix)
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes > 1.5 * matrix.nbytes
    assert retained_bytes < matrix.nbytes / 10
