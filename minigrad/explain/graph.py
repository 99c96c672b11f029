"""The computation graph of a tensor, with a name, a value and a gradient for every node."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import graphviz
import numpy as np
from graphviz import Digraph

from minigrad import nn
from minigrad.arrays import Array
from minigrad.autograd.grad_mode import enable_grad
from minigrad.autograd.hooks import Hook, use_hooks
from minigrad.autograd.tape import Operation, backpropagate, tape
from minigrad.autograd.tensor import Tensor, get_array, make_initial_gradient
from minigrad.display.formatting import compute_rms, escape_unprintable, format_array_preview, format_number
from minigrad.display.html import render_template
from minigrad.display.sections import Displayable, Section
from minigrad.explain import op_types
from minigrad.explain.graph_layout import MAX_NODES, Layout, build_digraph, build_narrow_layout, build_wide_layout
from minigrad.io.files import FilePath, write_atomically

_CONSTANT_PREFIX = "const"

# For ops with a data input: the index of that input and its conventional name.
_DATA_INPUT_BY_OP: dict[type, tuple[int, str]] = {
    op_types.Affine: (0, "X"),
    op_types.DropoutMask: (1, "mask"),
    op_types.CrossEntropy: (1, "y"),
    op_types.LogisticLoss: (1, "y"),
}


@dataclass(eq=False)
class Node:
    """One tensor in a `Graph`.

    Attributes:
        name: The user's name for the tensor, or a generated one such as `z1`, `leaf1` or `const1`.
        value: A copy of the tensor's value in the forward pass.
        grad: The gradient of the graph's result with respect to `value`, or None if none was computed.
        op: The op that computed the tensor, or None for a leaf.
        inputs: The nodes of the op's inputs.
    """

    name: str
    value: Array
    grad: Array | None
    op: Operation | None = None
    inputs: Sequence[Node] = ()

    @property
    def definition(self) -> str:
        """The node as an assignment, such as `z1 = Affine(X, 0.weight, 0.bias)`, or only the name for a leaf."""
        if self.op is None:
            return self.name
        return f"{self.name} = {self.op.name}({', '.join(source.name for source in self.inputs)})"

    def __repr__(self) -> str:
        return f"Node({self.definition})"


class Graph(Displayable):
    """A computation graph with values and gradients, as returned by `draw_graph`.

    `graph[name]` returns the `Node` with that name. The graph prints as tables and renders as a diagram in Jupyter.
    A diagram is limited to 400 tensors, and the tables omit the middle of a longer tape.

    Attributes:
        nodes: The nodes in topological order, so the result is last.
    """

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes

    def __getitem__(self, name: str) -> Node:
        return {node.name: node for node in self.nodes}[name]

    def build_sections(self) -> Iterable[Section]:
        """Yield the table of forward values and, if there are gradients, the table of gradients."""
        caption = "One row per tensor: an input, or an op applied to earlier rows. rms is the root mean square."
        # A scalar constant is named by its value, so it needs no row.
        forward_nodes = [node for node in self.nodes if node.name != format_array_preview(node.value)]
        rows = _format_rows(forward_nodes, lambda node: node.value)
        yield Section("Forward", caption, ("Tensor", "Shape", "Value", "rms"), rows)

        backward_nodes = [node for node in reversed(self.nodes) if node.grad is not None]
        if backward_nodes:
            caption = f"The tape in reverse: the gradient of {backward_nodes[0].name} with respect to each tensor."
            rows = _format_rows(backward_nodes, lambda node: node.grad)
            yield Section("Backward", caption, ("Tensor", "Shape", "Gradient", "rms"), rows)

    def graphviz(self) -> Digraph:
        """Convert the graph to a `graphviz.Digraph`.

        Returns:
            The digraph. Reading its `source` needs no external program; rendering it needs Graphviz's `dot`.

        Raises:
            ValueError: If the graph has more than 400 tensors.
        """
        return build_digraph(self.nodes)

    def save(self, path: FilePath) -> None:
        """Write the graph to a file, in the format selected by the file extension.

        Args:
            path: The output file. `.txt`, `.dot` and `.gv` need no external program. Image formats such as `.svg`,
                `.png` and `.pdf` need Graphviz's `dot`.

        Raises:
            ValueError: If the extension is unsupported, or if the graph has more than 400 tensors and the extension
                is not `.txt`.
        """
        extension = Path(path).suffix[1:].lower()
        if extension == "txt":
            content = f"{self}\n".encode()
        elif extension in ("dot", "gv"):
            content = self.graphviz().source.encode()
        elif extension in graphviz.FORMATS:
            content = self.graphviz().pipe(extension)
        else:
            raise ValueError(f"path must end in .txt, .dot or an image extension such as .svg, got {str(path)!r}")
        write_atomically(path, content)

    def _repr_html_(self) -> str:
        layouts = build_layouts(self)
        return render_template("graph.svg", layouts=layouts) if layouts else super()._repr_html_()


def draw_graph(tensor: Tensor, names: nn.Module | Mapping[str, Tensor] | None = None) -> Graph:
    """Build the computation graph of `tensor` from its tape, without changing any `.grad`.

    Values are those of the forward pass. The exception is a large input that the backward pass does not read, which
    the tape does not copy, so call this function before the optimizer step.

    Args:
        tensor: The result of a computation. If it has one element, the graph includes gradients.
        names: A mapping from names to tensors, or a model whose parameter names are used. Other tensors are numbered.

    Returns:
        The graph, with the shape, value and gradient of every tensor.

    Raises:
        TypeError: If `tensor` is not a `Tensor`.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a Tensor, such as a loss, got {type(tensor).__name__}")
    recorder = _GraphRecorder(())
    for result in tape(tensor):
        op = result.op
        if op is not None:
            recorder.op_calls[result] = _OpCall(op, op.inputs, op.values, op.output)
    named_tensors = dict(names.named_parameters() if isinstance(names, nn.Module) else names or {})

    has_hidden_inputs = any(call.op.has_hidden_inputs for call in recorder.op_calls.values())
    if tensor.requires_grad and tensor.size == 1 and not has_hidden_inputs:
        with use_hooks(recorder):
            leaf_grads = backpropagate(tensor, make_initial_gradient(tensor, None))
        recorder.grads |= leaf_grads
    return recorder.build_graph(tensor, {"result": tensor} | named_tensors)


def record_graph(forward_backward: Callable[[], Tensor], result_name: str, names: Mapping[str, Tensor]) -> Graph:
    """Run a function that computes and backpropagates a result, and return its graph, including frozen layers."""
    recorder = _GraphRecorder(names.values())
    with enable_grad(), use_hooks(recorder):
        result = forward_backward()
    recorder.grads |= {tensor: tensor.grad for tensor in tape(result) if tensor.op is None and tensor.grad is not None}
    return recorder.build_graph(result, {result_name: result, **names})


def record_batch_graph(model: nn.Module, compute_loss: Callable[[], Tensor], X: Tensor | None = None) -> Graph:
    """Run the forward and backward pass of one batch and return its graph. The gradients remain in `.grad`."""

    def run_forward_backward() -> Tensor:
        loss = compute_loss()
        if loss.requires_grad:
            loss.backward()
        return loss

    model.zero_grad()
    names = dict(model.named_parameters())
    if X is not None:
        names["X"] = X
    graph = record_graph(run_forward_backward, "loss", names)
    for node in graph.nodes:
        if type(node.op) in _DATA_INPUT_BY_OP:
            input_index, name = _DATA_INPUT_BY_OP[type(node.op)]
            data_node = node.inputs[input_index]
            if data_node.name.startswith(_CONSTANT_PREFIX):
                data_node.name = _make_unique_name(name, graph)
    return graph


def name_constants(graph: Graph, arrays: Mapping[str, Array]) -> None:
    """Name every unnamed constant that equals one of `arrays`.

    The comparison is by value because a loss function wraps its target in a new tensor.
    """
    for node, (name, array) in itertools.product(graph.nodes, arrays.items()):
        if node.name.startswith(_CONSTANT_PREFIX) and np.array_equal(node.value.ravel(), array.ravel()):
            node.name = _make_unique_name(name, graph)


def build_layouts(graph: Graph) -> dict[str, Layout]:
    """Return the SVG layouts by CSS class, or an empty dict for a large graph. A media query displays one of them."""
    if len(graph.nodes) > MAX_NODES:
        return {}
    return {"wide": build_wide_layout(graph.nodes), "narrow": build_narrow_layout(graph.nodes)}


def _make_unique_name(base_name: str, graph: Graph) -> str:
    existing_names = {node.name for node in graph.nodes}
    candidates = itertools.chain([base_name], (f"{base_name}{suffix}" for suffix in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in existing_names)


class _OpCall(NamedTuple):
    op: Operation
    inputs: Sequence[Tensor]
    input_values: Sequence[Array]
    output_value: Array


class _GraphRecorder(Hook):
    """An op hook that records gradients, and the ops that depend on `roots` or on a tensor that requires a gradient."""

    observes_ops = True

    def __init__(self, roots: Iterable[Tensor]) -> None:
        self.roots = set(roots)
        self.op_calls: dict[Tensor, _OpCall] = {}
        self.grads: dict[Tensor, Array] = {}

    def on_forward(self, op: Operation, inputs: Sequence[Tensor], values: Sequence[Array], result: Tensor) -> None:
        """Record the call if one of its inputs is tracked."""
        if any(source.requires_grad or source in self.roots or source in self.op_calls for source in inputs):
            self.op_calls[result] = _OpCall(op, inputs, values, get_array(result))

    def on_backward(self, op: Operation, result: Tensor, grad: Array, input_grads: Sequence[Array | None]) -> None:
        """Record the gradient of `result`."""
        self.grads[result] = grad

    def build_graph(self, result: Tensor, names: Mapping[str, Tensor]) -> Graph:
        """Return the graph of the recorded calls that `result` depends on."""
        name_generator = _NameGenerator(names)
        nodes: dict[Tensor, Node] = {}

        def add_node(
            tensor: Tensor, value: Array, prefix: str, op: Operation | None = None, inputs: Sequence[Tensor] = ()
        ) -> None:
            if tensor in nodes:
                return
            grad = self.grads[tensor].copy() if tensor in self.grads else None
            name = name_generator.generate_name(tensor, value, prefix)
            nodes[tensor] = Node(name, value.copy(), grad, op, [nodes[source] for source in inputs])

        for tensor, call in self._find_dependencies(result):
            for source, value in zip(call.inputs, call.input_values, strict=True):
                add_node(source, value, "leaf" if source.requires_grad else _CONSTANT_PREFIX)
            add_node(tensor, call.output_value, "z", call.op, call.inputs)
        add_node(result, get_array(result), _CONSTANT_PREFIX)  # has an effect only if `result` is a leaf
        return Graph(list(nodes.values()))

    def _find_dependencies(self, result: Tensor) -> list[tuple[Tensor, _OpCall]]:
        dependencies = {result}
        for tensor, call in reversed(self.op_calls.items()):
            if tensor in dependencies:
                dependencies.update(call.inputs)
        return [(tensor, call) for tensor, call in self.op_calls.items() if tensor in dependencies]


class _NameGenerator:
    """Generates node names that do not collide with the user's names."""

    def __init__(self, names: Mapping[str, Tensor]) -> None:
        self.reserved_names = set(names)
        self.name_by_tensor = {tensor: escape_unprintable(name) for name, tensor in names.items()}
        self.last_suffix: Counter[str] = Counter()

    def generate_name(self, tensor: Tensor, value: Array, prefix: str) -> str:
        """Return the user's name for `tensor`, the value of a scalar constant, or `prefix` with the next suffix."""
        if tensor in self.name_by_tensor:
            return self.name_by_tensor[tensor]
        if prefix == _CONSTANT_PREFIX and value.ndim == 0:
            return format_number(value.item())
        while True:
            self.last_suffix[prefix] += 1
            name = f"{prefix}{self.last_suffix[prefix]}"
            if name not in self.reserved_names:
                return name


def _format_rows(nodes: Sequence[Node], select_array: Callable[[Node], Array | None]) -> list[tuple[str, ...]]:
    """Return one table row per node, eliding the middle if there are more than `MAX_NODES`."""
    omitted_count = len(nodes) - MAX_NODES
    if omitted_count > 0:
        head = _format_rows(nodes[: MAX_NODES // 2], select_array)
        tail = _format_rows(nodes[-(MAX_NODES // 2) :], select_array)
        return [*head, (f"... {omitted_count:,} more", "", "", ""), *tail]
    rows: list[tuple[str, ...]] = []
    for node in nodes:
        array = select_array(node)
        if array is not None:
            rows.append(
                (node.definition, str(array.shape), format_array_preview(array), format_number(compute_rms(array), 3))
            )
    return rows
