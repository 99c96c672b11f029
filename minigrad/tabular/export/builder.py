"""An ONNX graph builder whose values support Python's arithmetic operators."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minigrad.io.overwrite import SIGNATURE

try:
    from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
except ImportError as error:
    raise ImportError('ONNX export requires the onnx package: pip install ".[onnx]"') from error

# The first opset with RegexFullMatch, and its IR version.
OPSET_VERSION = 20
IR_VERSION = 9
# The size limit of a protobuf message.
MAX_FILE_BYTES = 2 * 10**9


def _make_operator(op_type: str, is_reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply_operator(self: Value, other: Any) -> Value:
        operands = (other, self) if is_reflected else (self, other)
        return self.graph.add_node(op_type, *operands)

    return apply_operator


@dataclass(eq=False)
class Value:
    """A symbolic tensor in a graph. A Python float operand becomes a float64 constant, and an int an int64 one."""

    graph: GraphBuilder
    name: str

    # This makes NumPy defer to the reflected operators when an array is the left operand.
    __array_ufunc__ = None

    __add__ = _make_operator("Add")
    __sub__ = _make_operator("Sub")
    __mul__ = _make_operator("Mul")
    __truediv__ = _make_operator("Div")
    __radd__ = _make_operator("Add", is_reflected=True)
    __rsub__ = _make_operator("Sub", is_reflected=True)
    __rmul__ = _make_operator("Mul", is_reflected=True)
    __lt__ = _make_operator("Less")
    __gt__ = _make_operator("Greater")
    __or__ = _make_operator("Or")

    def apply_op(self, op_type: str, *other_inputs: Any, **attributes: Any) -> Value:
        """Add a node with this value as its first input, and return its output."""
        return self.graph.add_node(op_type, self, *other_inputs, **attributes)

    def astype(self, dtype: DTypeLike) -> Value:
        """Cast to `dtype`."""
        return self.apply_op("Cast", to=_get_tensor_type(dtype))

    def clip(self, low: Any, high: Any) -> Value:
        """Clip to the interval from `low` to `high`, which may be arrays."""
        return self.apply_op("Max", low).apply_op("Min", high)

    def gather_columns(self, indices: Any) -> Value:
        """Select `indices` along axis 1."""
        return self.apply_op("Gather", indices, axis=1)


class GraphBuilder:
    """Collects the nodes of an ONNX graph. No generated or output name collides with `reserved_names`."""

    def __init__(self, reserved_names: Iterable[str]) -> None:
        self._reserved_names = set(reserved_names)
        self._value_count = 0
        self._nodes: list[NodeProto] = []
        self._initializers: list[TensorProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []

    def add_input(self, name: str, dtype: DTypeLike) -> Value:
        """Declare a graph input of shape (rows, 1)."""
        self._inputs.append(helper.make_tensor_value_info(name, _get_tensor_type(dtype), ["rows", 1]))
        return Value(self, name)

    def add_output(self, name: str, value: Value, dtype: DTypeLike, *trailing_shape: int) -> None:
        """Declare `value` as a graph output of shape (rows, *trailing_shape)."""
        name = self._make_unique_name(name)
        self._nodes.append(helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, _get_tensor_type(dtype), ["rows", *trailing_shape]))

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        """Add a node with one output, and return that output."""
        return self.add_multi_output_node(1, op_type, *inputs, **attributes)[0]

    def add_multi_output_node(self, output_count: int, op_type: str, *inputs: Any, **attributes: Any) -> list[Value]:
        """Add a node and return its outputs. An input that is not a `Value` becomes a constant."""
        input_names = [value.name if isinstance(value, Value) else self._add_constant(value) for value in inputs]
        output_names = [self._generate_name() for _ in range(output_count)]
        self._nodes.append(helper.make_node(op_type, input_names, output_names, **attributes))
        return [Value(self, name) for name in output_names]

    def concatenate_columns(self, values: Iterable[Value]) -> Value:
        """Concatenate `values` along axis 1."""
        return self.add_node("Concat", *values, axis=1)

    def to_bytes(self, metadata: dict[str, str]) -> bytes:
        """Serialize the graph as an ONNX model with the properties in `metadata`."""
        byte_count = sum(initializer.ByteSize() for initializer in self._initializers)
        if byte_count > MAX_FILE_BYTES:
            raise ValueError(
                f"the model's weights take {byte_count:,} bytes, over ONNX's limit of {MAX_FILE_BYTES:,} bytes"
            )
        graph = helper.make_graph(self._nodes, "table model", self._inputs, self._outputs, self._initializers)
        opsets = [helper.make_opsetid("", OPSET_VERSION)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name=SIGNATURE)
        helper.set_model_props(model, metadata)
        return model.SerializeToString()

    def _add_constant(self, value: Any) -> str:
        name = self._generate_name()
        self._initializers.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _generate_name(self) -> str:
        self._value_count += 1
        return self._make_unique_name(f"v{self._value_count}")

    def _make_unique_name(self, name: str) -> str:
        while name in self._reserved_names:
            name = f"new_{name}"
        return name


def _get_tensor_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
