"""Elementwise ops, each defined by a formula for its value and one for each partial derivative.

A derivative is a function of the operands and of the result y. Backward multiplies it by the output gradient, which is
the chain rule. Derivatives are written with these same ops, which accept both scalars and tensors. On scalars a
derivative compiles into one loop. On tensors it is recorded on the tape, and can be differentiated again.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from minigrad.arrays import BOOL, Array, DType
from minigrad.autograd.tape import ArrayGradients, Gradients, Operation
from minigrad.kernels import scalar_math
from minigrad.kernels.elementwise_loop import Formula, build_elementwise_function
from minigrad.kernels.scalar_math import HALF, ONE, TWO, ZERO
from minigrad.runtime import jit

if TYPE_CHECKING:
    from minigrad.autograd.tensor import Tensor


class Elementwise(Operation):
    """An op that applies the scalar formula `value` to each element of its operands."""

    value: ClassVar[Formula]
    derivatives: ClassVar[tuple[Any, ...]]  # one per operand: a formula, or the constant 0 or 1
    result_dtype: ClassVar[DType | None] = None  # None means the dtype of the operands
    uses_result = True
    options: tuple[float, ...] = ()  # constants that each formula receives as its last arguments

    def forward(self, *values: Array) -> Array:
        return map_elements(type(self).value, values, self.options, self.result_dtype)

    def backward(self, grad: Tensor, *operands_and_result: Tensor) -> Gradients:
        input_grads = []
        for derivative, needs_grad in zip(self.derivatives, self.needs_grad, strict=True):
            if needs_grad and callable(derivative):
                input_grads.append(multiply_no_nan(grad, derivative(*operands_and_result, *self.options)))
            else:
                input_grads.append(grad if derivative == 1 else None)
        return input_grads

    # The same two rules, with each formula compiled into a loop.

    def launch_forward(self, *values: Array) -> Array:
        return build_elementwise_function(type(self).value, len(values), False, self.result_dtype)(values, self.options)

    def launch_backward(self, grad: Array, *values: Array) -> ArrayGradients:
        input_grads: list[Array | None] = []
        arrays = (grad, *values, self.output)
        for derivative, needs_grad in zip(self.derivatives, self.needs_grad):  # noqa: B905 (strict is slow)
            if needs_grad and callable(derivative):
                input_grads.append(build_elementwise_function(derivative, len(arrays), True)(arrays, self.options))
            else:
                input_grads.append(grad if derivative == 1 else None)
        return input_grads


def map_elements(
    formula: Formula, arrays: Sequence[Array], options: Sequence[float] = (), dtype: DType | None = None
) -> Array:
    """Return `formula(*elements, *options)` for each tuple of elements of `arrays`, computed in a Python loop."""
    formula = getattr(formula, "py_func", formula)
    operand_dtype = arrays[0].dtype
    constants = tuple(map(operand_dtype.type, options))
    element_tuples = np.broadcast(*arrays)
    with np.errstate(all="ignore"):
        results = [formula(*elements, *constants) for elements in element_tuples]
        return np.array(results).astype(dtype or operand_dtype).reshape(element_tuples.shape)


def define_op(
    name: str, value: Formula, *derivatives: Formula | int, kinds: str = "f", result_dtype: DType | None = None
) -> Callable[..., Any]:
    """Create an `Elementwise` op, and return the function that applies it to tensors or to scalars.

    Args:
        name: The name of the op in traces.
        value: The scalar formula of the result.
        derivatives: The partial derivative with respect to each operand.
        kinds: The dtype kinds that the op computes in: b for bool, i for integer, f for float. Others are promoted.
        result_dtype: The dtype of the result, if it is not that of the operands.
    """
    jit.name_lambdas(name, value, *derivatives)
    members = {
        "value": value,
        "derivatives": derivatives,
        "has_gradient": any(derivatives),
        "result_dtype": result_dtype,
    }
    op_class: Callable[[], Elementwise] = type(name, (Elementwise,), members)
    operand_count = len(derivatives)

    def apply_op(*arguments: Any) -> Any:
        operands = arguments[:operand_count]
        for x in operands:
            if hasattr(x, "requires_grad"):  # x is a tensor
                op = op_class()
                op.options = arguments[operand_count:]
                if operand_count == 1 and x._array.dtype.kind in kinds and not x.is_array_tracer:
                    return op.apply(x)
                return op.apply(*x.prepare_operands(operands, kinds))
        return value(*arguments)

    apply_op.__name__ = apply_op.__qualname__ = name.lower()
    vars(apply_op).update(value=value, op_class=op_class)
    jit.register_alias(apply_op, value)
    return apply_op


# ZERO, HALF, ONE and TWO are float32, because in a kernel the literal 1 would promote float32 to float64.
# fmt: off

# Returns 0 if either factor is 0, even if the other is inf or NaN. So an unselected branch cannot propagate a NaN.
multiply_no_nan = define_op("MultiplyNoNan", scalar_math.multiply_no_nan, lambda a, b, y: b, lambda a, b, y: a)

#                                 value                ∂y/∂a                    ∂y/∂b
add      = define_op("Add",       lambda a, b: a + b,  1,                       1,                          kinds="bif")
subtract = define_op("Subtract",  lambda a, b: a - b,  1,                       lambda a, b, y: -ONE,       kinds="if")
multiply = define_op("Multiply",  lambda a, b: a * b,  lambda a, b, y: b,       lambda a, b, y: a,          kinds="bif")
divide   = define_op("Divide",    lambda a, b: a / b,  lambda a, b, y: ONE / b, lambda a, b, y: -y / b)
modulo   = define_op("Modulo",    lambda a, b: a % b,  1,                       lambda a, b, y: -(a // b),  kinds="if")
floor_divide = define_op("FloorDivide", lambda a, b: a // b, 0, 0, kinds="if")

#                                 value                     dy/dx
negative = define_op("Negative",  lambda x: -x,             lambda x, y: -ONE,        kinds="if")
absolute = define_op("Abs",       lambda x: abs(x),         lambda x, y: sign(x),     kinds="if")
sign     = define_op("Sign",      scalar_math.sign,              lambda x, y: ZERO,        kinds="if")
exp      = define_op("Exp",       scalar_math.exp,           lambda x, y: y)
expm1    = define_op("Expm1",     lambda x: np.expm1(x),    lambda x, y: exp(x))
log      = define_op("Log",       scalar_math.log,           lambda x, y: ONE / x)
log1p    = define_op("Log1p",     scalar_math.log1p,         lambda x, y: ONE / (ONE + x))
sqrt     = define_op("Sqrt",      lambda x: np.sqrt(x),     lambda x, y: HALF / y)
sin      = define_op("Sin",       lambda x: np.sin(x),      lambda x, y: cos(x))
cos      = define_op("Cos",       lambda x: np.cos(x),      lambda x, y: -sin(x))
tanh     = define_op("Tanh",      scalar_math.tanh,          lambda x, y: one_minus_square(y))
sigmoid  = define_op("Sigmoid",   scalar_math.sigmoid,       lambda x, y: y * (ONE - y))
# A single op for 1 − x² halves the tape length of higher derivatives of tanh.
one_minus_square = define_op("OneMinusSquare", lambda x: ONE - x * x, lambda x, y: -TWO * x)

# Comparisons and logical ops have no gradient.
less        = define_op("Less",      lambda a, b: a < b,   0, 0, kinds="bif", result_dtype=BOOL)
less_equal  = define_op("LessEqual", lambda a, b: a <= b,  0, 0, kinds="bif", result_dtype=BOOL)
equal       = define_op("Equal",     lambda a, b: a == b,  0, 0, kinds="bif", result_dtype=BOOL)
not_equal   = define_op("NotEqual",  lambda a, b: a != b,  0, 0, kinds="bif", result_dtype=BOOL)
bitwise_and = define_op("And",       lambda a, b: a & b,   0, 0, kinds="bi")
bitwise_or  = define_op("Or",        lambda a, b: a | b,   0, 0, kinds="bi")
bitwise_xor = define_op("Xor",       lambda a, b: a ^ b,   0, 0, kinds="bi")
invert      = define_op("Not",       lambda x: ~x,         0,    kinds="bi")

# Indicator functions for derivatives. `is_positive` and `is_greater` give 1 for NaN, so that the gradient propagates.
is_positive = define_op("IsPositive", lambda x: ZERO if x <= ZERO else ONE, 0)
is_zero     = define_op("IsZero",     lambda x: ONE if x == ZERO else ZERO, 0)
is_greater  = define_op("IsGreater",  lambda a, b, tie_value: tie_value if a == b else ZERO if a < b else ONE, 0, 0)

relu = define_op(
    "Relu",
    lambda x: ZERO if x <= ZERO else x,
    lambda x, y: is_positive(y),
)
softplus = define_op(
    "Softplus",
    lambda x: relu(x) + log1p(exp(-abs(x))),  # the argument of exp is never positive, so it cannot overflow
    lambda x, y: sigmoid(x),
)
power = define_op(
    "Power",
    lambda a, b: a * a if b == TWO else a if b == ONE else a**b,  # the general power is slow
    lambda a, b, y: multiply_no_nan(b, power(a, b - ONE)),
    lambda a, b, y: multiply_no_nan(y, log(a + is_zero(a))),  # at a = 0 the limit is 0
    kinds="if",
)
# `tie_fraction` is the fraction of the gradient that goes to a where a == b.
maximum = define_op(
    "Maximum",
    lambda a, b, tie_fraction: np.maximum(a, b),
    lambda a, b, y, tie_fraction: is_greater(a, b, tie_fraction),
    lambda a, b, y, tie_fraction: is_greater(b, a, ONE - tie_fraction),
    kinds="if",
)
minimum = define_op(
    "Minimum",
    lambda a, b, tie_fraction: np.minimum(a, b),
    lambda a, b, y, tie_fraction: is_greater(b, a, tie_fraction),
    lambda a, b, y, tie_fraction: is_greater(a, b, ONE - tie_fraction),
    kinds="if",
)
where = define_op(
    "Where",
    lambda condition, a, b: a if condition else b,
    0,
    lambda condition, a, b, y: condition,
    lambda condition, a, b, y: ONE - condition,
    kinds="bif",
)
# These two return 0 instead of NaN for inf − inf and for 0/0. `row_max` is treated as a constant.
safe_subtract = define_op("SafeSubtract", lambda x, row_max: ZERO if x == row_max else x - row_max, 1, 0)
safe_divide = define_op(
    "SafeDivide",
    lambda a, b: ZERO if a == ZERO else a / b,
    lambda a, b, y: ONE / b,
    lambda a, b, y: -safe_divide(y, b),
)
# fmt: on
