"""The classes of the built-in ops that this package recognizes on a tape.

Compare them with `type(op)`, not with `isinstance`: `LogSoftmax` is a subclass of `Softmax`, and `Mean` of `Sum`.
"""

from collections.abc import Callable
from typing import Any

from minigrad.autograd import elementwise, ops
from minigrad.autograd.tape import Operation
from minigrad.nn import activation_ops, layers, losses


def _get_op_class(function: Callable[..., Any]) -> type[Operation]:
    """Return the class of the op that a function from `define_op` records."""
    return vars(function)["op_class"]


Add = _get_op_class(elementwise.add)
Subtract = _get_op_class(elementwise.subtract)
Multiply = _get_op_class(elementwise.multiply)
Divide = _get_op_class(elementwise.divide)
Power = _get_op_class(elementwise.power)
Abs = _get_op_class(elementwise.absolute)
Exp = _get_op_class(elementwise.exp)
Log = _get_op_class(elementwise.log)
Sqrt = _get_op_class(elementwise.sqrt)

Relu = _get_op_class(elementwise.relu)
Tanh = _get_op_class(elementwise.tanh)
Sigmoid = _get_op_class(elementwise.sigmoid)
Gelu = _get_op_class(activation_ops.gelu)
TanhGelu = _get_op_class(activation_ops.tanh_gelu)
Silu = _get_op_class(activation_ops.silu)
Softmax = ops.Softmax
LogSoftmax = ops.LogSoftmax

Broadcast = ops.Broadcast
Cast = ops.Cast
Reshape = ops.Reshape
Slice = ops.Slice
Transpose = ops.Transpose
Sum = ops.Sum
Mean = ops.Mean

CrossEntropy = losses.CrossEntropy
LogisticLoss = _get_op_class(losses.logistic_loss)
Huber = _get_op_class(losses.huber)
Square = _get_op_class(losses.square)

Affine = layers.Affine
DropoutMask = _get_op_class(layers.apply_dropout_mask)

# The ops that count as a layer. Input 0 is the layer's input, and input 1 is its weight.
LAYER_OPS = (Affine, ops.MatMul)
