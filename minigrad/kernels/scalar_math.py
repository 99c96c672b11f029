"""Scalar math functions that preserve float32 and vectorize. Both kernels and Python can call them.

A C library call processes one element at a time. So in float32 kernels, `exp`, `log`, `log1p`, `tanh` and `normal_cdf`
use polynomial approximations that are accurate to a few ulps. In float64 and in Python, they use NumPy or `math`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from minigrad.arrays import Array
from minigrad.runtime.jit import register_jitable, register_overload

type Real = Any  # a float32 or float64 scalar
type UnaryFunction = Callable[[Real], Real]

# In numba, a literal such as 1 or 0.5 promotes float32 arithmetic to float64. These are exact in both types.
ZERO: Real = np.float32(0)
HALF: Real = np.float32(0.5)
ONE: Real = np.float32(1)
TWO: Real = np.float32(2)

_FLUSH_INTERVAL_STEPS = 64


def cast_like(x: Real, value: float) -> Real:
    """Return `value` in the type of `x`. Outside kernels it is unchanged, since a Python float causes no promotion."""
    return value


register_overload(cast_like, lambda *_: lambda x, value: type(x)(value))


@register_jitable
def multiply_no_nan(a: Real, b: Real) -> Real:
    """Return `a * b`, or 0 if either factor is 0, even if the other is inf or NaN."""
    return ZERO if (a == ZERO) | (b == ZERO) else a * b


@register_jitable
def sign(x: Real) -> Real:
    """Return 1 for positive `x`, -1 for negative `x`, and `x` itself for 0 and NaN."""
    if x > ZERO:
        return ONE
    return -ONE if x < ZERO else x


def get_flush_threshold(x: Real) -> Real:
    """Return the magnitude below which `flush` returns 0: 8e-34 for a float32 `x`, and 1e-303 for a float64.

    It is 2¹⁶ times the smallest normal number, so that scaling by a small coefficient does not give a subnormal.
    """
    return np.finfo(type(x)).tiny * 2**16


def _overload_flush_threshold(x: Any) -> Any:
    # Evaluate at compile time, because loading a cached kernel that calls `np.finfo` would import SciPy.
    threshold = get_flush_threshold(np.dtype(x.name).type())
    return lambda x: threshold


register_overload(get_flush_threshold, _overload_flush_threshold)


@register_jitable
def flush(x: Real) -> Real:
    """Return 0 if `x` is close to the subnormal range, and `x` otherwise.

    A decaying moving average never reaches 0. It becomes subnormal, and most CPUs then compute much more slowly. Call
    `flush` on such optimizer state in a custom kernel, as in `m[i] = optim.flush(beta * m[i] + g[i])`.

    The threshold depends on the type of `x`. If a kernel computes in float64 and stores in float32, flush the stored
    value, as in `m[i] = optim.flush(m[i])`.

    Args:
        x: A float32 or float64 scalar.

    Returns:
        0 if `abs(x)` is below about 8e-34 in float32 or 1e-303 in float64, and otherwise `x`.
    """
    return ZERO if abs(x) < get_flush_threshold(x) else x


@register_jitable
def flush_weights(w: Array, t: int) -> None:
    """Flush the flat array `w` in place, if the step count `t` is a multiple of 64.

    Weight decay also makes unused weights subnormal, but slowly enough that a periodic pass is sufficient.
    """
    if t % _FLUSH_INTERVAL_STEPS == 0:
        for i in range(w.size):
            w[i] = flush(w[i])


# Polynomial approximations for float32.

_f32 = np.float32
_SMALLEST_NORMAL = np.finfo(_f32).tiny
_INF = _f32(math.inf)
_NAN = _f32(math.nan)
# Adding this rounds a float32 to an integer n, and leaves n plus the exponent bias, 127, in the low mantissa bits.
_ROUNDING_OFFSET = _f32(1.5 * 2**23 + 127)
# ln 2 in two parts. The high part has few significant bits, so that its integer multiples are exact.
_LN2_HIGH = _f32(355 / 512)
_LN2_LOW = _f32(math.log(2) - 355 / 512)
_EXPM1_COEFFICIENTS = tuple(_f32(1 / math.factorial(k)) for k in range(7, 0, -1))  # (eʳ − 1)/r = 1 + r/2 + …
_LOG_COEFFICIENTS = tuple(_f32(2 / k) for k in (9, 7, 5, 3, 1))  # ln((1 + s)/(1 − s))/s = 2 + 2s²/3 + …


def _use_for_float32(approximation: UnaryFunction) -> Callable[[UnaryFunction], UnaryFunction]:
    """Return a decorator that makes kernels call `approximation` instead of the function, for a float32 argument."""

    def register_function(function: UnaryFunction) -> UnaryFunction:
        register_overload(function, lambda x: approximation if x == types.float32 else function)
        return function

    return register_function


@intrinsic
def _compute_power_of_two(typing_context: Any, biased_exponent: Any) -> Any:
    """Return 2ⁿ for `biased_exponent = n + _ROUNDING_OFFSET`, by shifting its low bits into the exponent field."""

    def generate_ir(context: Any, builder: Any, _: Any, values: Any) -> Any:
        int32 = context.get_value_type(types.int32)
        return builder.bitcast(builder.shl(builder.bitcast(values[0], int32), int32(23)), values[0].type)

    return types.float32(types.float32), generate_ir


@intrinsic
def _decompose_float(typing_context: Any, x: Any) -> Any:
    """Return `(m, n)` such that x = m·2ⁿ and √½ ≤ m < √2, from the bits of a positive normal float32 `x`."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        int32 = context.get_value_type(types.int32)
        float32 = values[0].type
        bits = builder.bitcast(values[0], int32)
        sqrt_half_bits = int32(int(_f32(math.sqrt(0.5)).view(np.int32)))
        exponent = builder.ashr(builder.sub(bits, sqrt_half_bits), int32(23))
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, int32(23))), float32)
        return context.make_tuple(builder, signature.return_type, [mantissa, builder.sitofp(exponent, float32)])

    return types.UniTuple(types.float32, 2)(types.float32), generate_ir


@register_jitable
def _evaluate_polynomial(x: Real, coefficients: tuple[Real, ...]) -> Real:
    """Evaluate by Horner's rule. `coefficients` starts at the highest power."""
    result = coefficients[0]
    for i in range(1, len(coefficients)):
        result = result * x + coefficients[i]
    return result


@register_jitable
def _reduce_exp_argument(x: Real) -> tuple[Real, Real]:
    """Return `n + _ROUNDING_OFFSET` and eʳ − 1, where x = n·ln 2 + r and r is small enough for a Taylor series."""
    biased_exponent = x * _f32(1 / math.log(2)) + _ROUNDING_OFFSET
    n = biased_exponent - _ROUNDING_OFFSET
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return biased_exponent, r * _evaluate_polynomial(r, _EXPM1_COEFFICIENTS)


def _approximate_exp(x: Real) -> Real:
    is_underflow = x < _f32(-104)  # the result is 0, and computing it through subnormals would be slow
    if is_underflow:
        x = ZERO
    elif x > _f32(89):
        x = _f32(89)
    biased_exponent, expm1 = _reduce_exp_argument(x)
    # Apply 2ⁿ as two factors, because n may be outside the exponent range of float32.
    half_exponent = (biased_exponent - _ROUNDING_OFFSET) * HALF + _ROUNDING_OFFSET
    scale = _compute_power_of_two(half_exponent)
    if is_underflow:
        return ZERO
    return (expm1 * scale + scale) * _compute_power_of_two(biased_exponent - half_exponent + _ROUNDING_OFFSET)


@_use_for_float32(_approximate_exp)
def exp(x: Real) -> Real:
    """Return eˣ."""
    return np.exp(x)


def _approximate_tanh(x: Real) -> Real:
    biased_exponent, expm1 = _reduce_exp_argument(_f32(-20) if abs(x) > _f32(10) else -TWO * abs(x))
    scale = _compute_power_of_two(biased_exponent)
    t = expm1 * scale + (scale - ONE)  # exp(−2|x|) − 1, without cancellation near 0
    return np.copysign(t / (t + TWO), x)


@_use_for_float32(_approximate_tanh)
def tanh(x: Real) -> Real:
    """Return the hyperbolic tangent of `x`."""
    return np.tanh(x)


def _approximate_log(x: Real) -> Real:
    m, n = _decompose_float(x * _f32(2**24) if x < _SMALLEST_NORMAL else x)  # scale subnormals into the normal range
    n = n - _f32(24) if x < _SMALLEST_NORMAL else n
    s = (m - ONE) / (m + ONE)
    result = n * _LN2_HIGH + (s * _evaluate_polynomial(s * s, _LOG_COEFFICIENTS) + n * _LN2_LOW)
    if (x > ZERO) & (x < _INF):
        return result
    if x == ZERO:
        return -_INF
    return _NAN if x < ZERO else x


@_use_for_float32(_approximate_log)
def log(x: Real) -> Real:
    """Return the natural logarithm of `x`."""
    return np.log(x)


def _approximate_log1p(x: Real) -> Real:
    rounded_sum = ONE + x
    correction = (x - (rounded_sum - ONE)) / rounded_sum  # the relative rounding error of 1 + x
    return log(rounded_sum) + (correction if (rounded_sum > ZERO) & (rounded_sum < _INF) else ZERO)


@_use_for_float32(_approximate_log1p)
def log1p(x: Real) -> Real:
    """Return ln(1 + x), accurately for `x` near 0."""
    return np.log1p(x)


@register_jitable
def sigmoid(x: Real) -> Real:
    """Return the logistic function of `x`."""
    return ONE / (ONE + exp(-x))


@register_jitable
def normal_pdf(x: Real) -> Real:
    """Return the standard normal probability density at `x`."""
    return exp(-HALF * x * x) * cast_like(x, 1 / math.sqrt(2 * math.pi))


def _fit_mills_ratio() -> tuple[Real, ...]:
    """Return the polynomial in u = 1/(1 + x/4) that interpolates Φ(−x)/(pdf(x)·u) at Chebyshev nodes."""
    u = 0.6 + 0.4 * np.cos(np.pi * (np.arange(9) + 0.5) / 9)  # covers x from 0 to 16
    ratios = [math.sqrt(math.pi / 2) * math.erfc(x / math.sqrt(2)) * math.exp(x * x / 2) for x in 4 / u - 4]
    return tuple(np.polyfit(u, ratios / u, 8).astype(_f32))


_MILLS_RATIO_COEFFICIENTS = _fit_mills_ratio()


def _approximate_normal_cdf(x: Real) -> Real:
    u = ONE / (ONE + _f32(0.25) * abs(x))
    tail_probability = normal_pdf(x) * u * _evaluate_polynomial(u, _MILLS_RATIO_COEFFICIENTS)
    return ONE - tail_probability if x > ZERO else tail_probability


@_use_for_float32(_approximate_normal_cdf)
def normal_cdf(x: Real) -> Real:
    """Return Φ(x), the standard normal cumulative distribution function."""
    return type(x)(math.erfc(-x * math.sqrt(0.5)) / 2)
