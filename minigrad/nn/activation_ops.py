"""The elementwise ops behind the activation layers that are not also `Tensor` methods."""

import math

from minigrad.autograd.elementwise import define_op, is_positive, multiply_no_nan, sigmoid
from minigrad.kernels import scalar_math
from minigrad.kernels.scalar_math import ONE, ZERO, Real, cast_like
from minigrad.runtime import jit

leaky_relu = define_op(
    "LeakyRelu",
    lambda x, negative_slope: x if x > ZERO else negative_slope * x,
    lambda x, y, negative_slope: is_positive(x) + negative_slope * (ONE - is_positive(x)),
)


@jit.register_jitable
def _compute_gated_derivative(x: Real, gate: Real, du_dx: Real) -> Real:
    """Return the derivative of x·σ(u), where `gate` is σ(u)."""
    return gate + multiply_no_nan(gate * (ONE - gate), x * du_dx)


silu = define_op(
    "Silu", lambda x: multiply_no_nan(sigmoid(x), x), lambda x, y: _compute_gated_derivative(x, sigmoid(x), ONE)
)

_normal_pdf = define_op("NormalDensity", scalar_math.normal_pdf, lambda x, y: multiply_no_nan(-x, y))
_normal_cdf = define_op("NormalCdf", scalar_math.normal_cdf, lambda x, y: _normal_pdf(x))
gelu = define_op(
    "Gelu",
    lambda x: multiply_no_nan(_normal_cdf(x), x),
    lambda x, y: _normal_cdf(x) + multiply_no_nan(_normal_pdf(x), x),
)

# (1 + tanh(u))/2 equals σ(2u). With u = √(2/π)·(x + 0.044715x³), these are the coefficients of x and x³ in 2u.
_LINEAR_COEFFICIENT = 2 * math.sqrt(2 / math.pi)
_CUBIC_COEFFICIENT = 0.044715 * _LINEAR_COEFFICIENT


@jit.register_jitable
def _compute_tanh_gate(x: Real) -> Real:
    return sigmoid(x * (cast_like(x, _LINEAR_COEFFICIENT) + cast_like(x, _CUBIC_COEFFICIENT) * x * x))


tanh_gelu = define_op(
    "TanhGelu",
    lambda x: multiply_no_nan(_compute_tanh_gate(x), x),
    lambda x, y: _compute_gated_derivative(
        x, _compute_tanh_gate(x), cast_like(x, _LINEAR_COEFFICIENT) + cast_like(x, 3 * _CUBIC_COEFFICIENT) * x * x
    ),
)
