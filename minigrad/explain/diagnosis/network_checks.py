"""Checks of the network's computation graph: double softmax, symmetric weights, inactive units and gradient flow."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.gradients import value_and_grad
from minigrad.display.formatting import compute_rms, format_number
from minigrad.explain import op_types
from minigrad.explain.diagnosis.context import DiagnosisContext
from minigrad.explain.diagnosis.findings import Finding, join_cases
from minigrad.explain.graph import Graph, Node
from minigrad.explain.layer_names import OUTPUT_LAYER_NAME, get_display_name
from minigrad.monitor.step_log import compute_global_norm, get_layer_name

# A tanh or sigmoid is saturated where its derivative is below this fraction of its maximum.
SATURATION_THRESHOLD = 0.02
# A layer is reported if this fraction of its units is dead, or of its outputs is saturated.
MAX_INACTIVE_FRACTION = 2 / 3
# Limits on the gradient norm at the first layer's output, divided by the norm at the last layer's output.
VANISHING_RATIO = 0.005
EXPLODING_RATIO = 100

_RELU_LIKE_OPS = (op_types.Relu, op_types.Gelu, op_types.TanhGelu, op_types.Silu)
_SATURATING_OPS = (op_types.Tanh, op_types.Sigmoid)
# For every op that expects logits: the function that the user calls, and the activation that it applies.
_LOGIT_CONSUMERS: dict[type, tuple[str, str]] = {
    op_types.CrossEntropy: ("nn.cross_entropy", "softmax"),
    op_types.Softmax: ("softmax", "softmax"),
    op_types.LogSoftmax: ("log_softmax", "softmax"),
    op_types.LogisticLoss: ("nn.binary_cross_entropy_with_logits", "sigmoid"),
}
# Ops that are skipped when searching for the op that produced a loss's input.
_PASSTHROUGH_OPS = (op_types.Reshape, op_types.Cast, op_types.Transpose, op_types.Slice, op_types.DropoutMask)


def find_layer_nodes(graph: Graph) -> list[Node]:
    """Return the nodes of linear layers and matrix products. Input 0 is the layer's input, and input 1 its weight."""
    return [node for node in graph.nodes if isinstance(node.op, op_types.LAYER_OPS)]


def _format_layer_name(layer: Node, display_names: dict[str, str]) -> str:
    name = get_display_name(get_layer_name(layer.inputs[1].name), display_names)
    return f"the {name}" if name == OUTPUT_LAYER_NAME else name


def check_double_softmax(graph: Graph) -> Iterator[Finding]:
    """Detect probabilities that are passed to an op that expects logits, after the last layer."""
    layers = find_layer_nodes(graph)
    start_index = graph.nodes.index(layers[-1]) if layers else 0
    for node in graph.nodes[start_index:]:
        if type(node.op) not in _LOGIT_CONSUMERS:
            continue
        first_activation = _find_probability_activation(node.inputs[0])
        if first_activation is None:
            continue
        function_name, second_activation = _LOGIT_CONSUMERS[type(node.op)]
        clause = "" if function_name == second_activation else f", which applies a {second_activation} itself"
        yield Finding(
            "softmax_twice",
            f"The output of a {first_activation} is passed to {function_name}{clause}. With logits between 0 and 1, "
            "the model cannot make a confident prediction: the loss has a high lower bound, and gradients are small.",
            f"Remove the {first_activation} before {function_name}, and pass the last layer's raw outputs, the logits. "
            f"Apply the {first_activation} only where you need probabilities.",
        )
        return


def _find_probability_activation(node: Node) -> str | None:
    """Return "softmax" or "sigmoid" if that function computed `node`, and otherwise None."""
    while type(node.op) in _PASSTHROUGH_OPS:
        node = node.inputs[0]
    op_type = type(node.op)
    x = node.value
    is_manual_softmax = (
        op_type in (op_types.Divide, op_types.Exp)
        and x.ndim > 1
        and x.shape[-1] > 1
        and (x >= 0).all()
        and np.allclose(x.sum(axis=-1), 1, atol=1e-3)
    )
    if op_type is op_types.Softmax or is_manual_softmax:
        return "softmax"
    return "sigmoid" if op_type is op_types.Sigmoid else None


def check_weight_symmetry(context: DiagnosisContext) -> Iterator[Finding]:
    """Detect hidden layers in which half of the units are initialized as duplicates.

    Units with equal incoming and outgoing weights always receive equal gradients. If only the incoming weights are
    equal, training can break the symmetry, so the layer is reported only if they are still equal at the end.
    """
    final_layers = find_layer_nodes(context.final_graphs[0])
    initial_layer_pairs = itertools.pairwise(find_layer_nodes(context.initial_graphs[0]))
    cases = []
    for (layer, next_layer), final_layer in zip(initial_layer_pairs, final_layers, strict=False):
        incoming_weights = _get_weight_matrix(layer)
        outgoing_weights = _get_weight_matrix(next_layer).T
        if incoming_weights.ndim != 2 or layer.inputs[1].op is not None:
            continue
        unit_count = len(incoming_weights)
        duplicate_count = _count_duplicate_rows(incoming_weights)
        if duplicate_count < unit_count / 2:
            continue
        is_symmetric = (
            len(outgoing_weights) == unit_count
            and _count_duplicate_rows(np.hstack([incoming_weights, outgoing_weights])) >= unit_count / 2
        )
        if is_symmetric or (
            context.snapshot_batches and _count_duplicate_rows(_get_weight_matrix(final_layer)) >= unit_count / 2
        ):
            name = _format_layer_name(layer, context.layer_display_names)
            identical_count = min(duplicate_count + 1, unit_count)
            cases.append(f"in {name}, {identical_count} of {unit_count} units have the same initial weights as another")
    if cases:
        yield Finding(
            "identical_units",
            f"{join_cases(cases)} Such units compute the same output and receive the same gradient, so the layer has "
            "the capacity of a single unit.",
            "Initialize the weights randomly, as nn.Linear and nn.MLP do by default. Only biases may start equal.",
        )


def _get_weight_matrix(layer: Node) -> Array:
    """Return the layer's weight with one row per output unit."""
    weight = layer.inputs[1].value
    return weight if isinstance(layer.op, op_types.Affine) else weight.T


def _count_duplicate_rows(matrix: Array) -> int:
    # Adding 0.0 converts −0.0 to 0.0, so that equal rows have equal bytes.
    return len(matrix) - len({row.tobytes() for row in matrix + 0.0})


def check_gradient_flow(graphs: Sequence[Graph], display_names: dict[str, str]) -> list[Finding]:
    """Detect dead or saturated units. If there are none to explain it, detect a vanishing or exploding gradient."""
    return list(_check_activations(graphs, display_names)) or list(_check_gradient_norms(graphs[0], display_names))


def _check_activations(graphs: Sequence[Graph], display_names: dict[str, str]) -> Iterator[Finding]:
    # Keyed by layer name, activation type and layer width.
    pre_activations: defaultdict[tuple[str, type, int], list[Array]] = defaultdict(list)
    for graph in graphs:
        for layer, activation in _iterate_hidden_activations(graph):
            x = activation.inputs[0].value
            width = x.shape[-1]
            key = (_format_layer_name(layer, display_names), type(activation.op), width)
            pre_activations[key].append(x.reshape(-1, width))

    dead_cases = []
    saturated_cases = []
    for (name, op_type, width), batches in pre_activations.items():
        derivatives = _compute_derivative(op_type, np.concatenate(batches))
        if op_type in _RELU_LIKE_OPS:
            is_dead = (np.abs(derivatives) < 1e-3).all(axis=0)
            # Random initialization can leave half of the units dead, with a standard deviation of 1/(2√width).
            if is_dead.mean() >= np.clip(0.5 + 1 / math.sqrt(width), MAX_INACTIVE_FRACTION, 1):
                dead_cases.append(f"in {name}, {is_dead.sum()} of {width} units are inactive for every input")
        else:
            max_derivative = _compute_derivative(op_type, np.zeros(()))
            saturated_fraction = (derivatives < SATURATION_THRESHOLD * max_derivative).mean()
            if saturated_fraction > MAX_INACTIVE_FRACTION:
                saturated_cases.append(
                    f"in {name}, {saturated_fraction:.0%} of the {op_type.__name__} outputs are saturated"
                )
    if dead_cases:
        yield Finding(
            "dead_units",
            f"{join_cases(dead_cases)} No gradient flows through such a unit, so it cannot recover.",
            "Reinitialize the weights, and train with standardized inputs and a lower learning rate. "
            'Or use activation="leaky_relu", whose derivative is never 0.',
        )
    if saturated_cases:
        yield Finding(
            "saturated_units",
            f"{join_cases(saturated_cases)} The derivative there is below {SATURATION_THRESHOLD:.0%} of its maximum, "
            "so little gradient flows through.",
            "Standardize the inputs, and retrain from nn.MLP's default initialization with a lower learning rate.",
        )


def _check_gradient_norms(graph: Graph, display_names: dict[str, str]) -> Iterator[Finding]:
    """Compare the gradient norms at the first and last layers. A well-initialized layer scales the norm by about 1."""
    layers = [layer for layer in find_layer_nodes(graph) if layer.grad is not None]
    layer_descendants: set[Node] = set()
    for node in graph.nodes:
        if any(source in layer_descendants or source in layers for source in node.inputs):
            layer_descendants.add(node)
    layer_ancestors: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in layer_ancestors or node in layers:
            layer_ancestors.update(node.inputs)

    # A model can have several inputs or heads, and a loss can call it several times.
    first_layers = [layer for layer in layers if layer not in layer_descendants]
    last_layers = [layer for layer in layers if layer not in layer_ancestors]
    first_norm = compute_global_norm(layer.grad for layer in first_layers if layer.grad is not None)
    last_norm = compute_global_norm(layer.grad for layer in last_layers if layer.grad is not None)
    # A zero-initialized output layer blocks the gradient only until its first update.
    is_zero_initialized = all(compute_rms(layer.inputs[1].value) < 1e-3 for layer in last_layers)
    if len(layers) < 2 or last_norm == 0 or is_zero_initialized:
        return

    evidence = (
        f"The gradient norm is {format_number(last_norm, 3)} at "
        f"{_format_layer_name(last_layers[-1], display_names)} and "
        f"{format_number(first_norm, 3)} at {_format_layer_name(first_layers[0], display_names)}, "
        f"a ratio of {format_number(first_norm / last_norm, 3)}."
    )
    if first_norm < VANISHING_RATIO * last_norm:
        yield Finding(
            "vanishing_gradients",
            f"{evidence} The early layers learn very slowly.",
            'Use activation="relu" with nn.MLP\'s default initialization, or fewer layers, or skip connections.',
        )
    elif first_norm > EXPLODING_RATIO * last_norm:
        yield Finding(
            "exploding_gradients",
            f"{evidence} A small change in an early layer causes a large change in the output.",
            "Use smaller initial weights, such as nn.MLP's defaults, or fewer layers. "
            "If the weights grew during training, lower the learning rate or pass clip_norm.",
        )


def _iterate_hidden_activations(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Yield (layer, activation) for every activation between two layers. An output activation is free to saturate."""
    layer_indices = map(graph.nodes.index, find_layer_nodes(graph))
    for start, stop in itertools.pairwise(layer_indices):
        for node in graph.nodes[start:stop]:
            if type(node.op) in (*_RELU_LIKE_OPS, *_SATURATING_OPS) and node.value.ndim:
                yield graph.nodes[start], node


def _compute_derivative(op_type: type, x: Array) -> Array:
    """Return the elementwise derivative of an activation at `x`, using the op's backward rule."""
    _, derivative = value_and_grad(lambda leaf: op_type().apply(leaf).sum())(x)
    return derivative
