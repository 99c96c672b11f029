"""Diagram layouts for a computation graph: a Graphviz digraph, and two SVG layouts that do not require Graphviz."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import graphviz

from minigrad.arrays import Array
from minigrad.display.formatting import compute_rms, format_array_preview, format_number

if TYPE_CHECKING:
    from minigrad.explain.graph import Node

# A larger diagram is unreadable, and Graphviz takes minutes to lay it out.
MAX_NODES = 400

# Lengths are in SVG user units.
_BOX_HEIGHT = 40
_SPACING = 14
_CHARACTER_WIDTH = 7.3
_NARROW_INDENT = 40
_NARROW_LINE_LENGTH = 37  # in characters

_OP_COLOR = "#e3f0fb"
_CONSTANT_COLOR = "#f1f3f5"
_PARAMETER_COLOR = "#fdf0d5"


class Box(NamedTuple):
    """The rectangle and text of one node. The first `bold_line_count` lines are bold."""

    left: float
    top: float
    width: float
    lines: Sequence[str]
    fill_color: str
    bold_line_count: int = 1

    @property
    def height(self) -> int:
        """The height of the text lines plus padding."""
        return 10 + 15 * len(self.lines)


class Layout(NamedTuple):
    """A diagram: node boxes, edges as SVG path data, and the total (width, height)."""

    boxes: list[Box]
    edge_paths: list[str]
    size: tuple[float, float]


def build_digraph(nodes: Sequence[Node]) -> graphviz.Digraph:
    """Convert `nodes` to a Graphviz digraph. Raise ValueError if there are more than `MAX_NODES`."""
    if len(nodes) > MAX_NODES:
        raise ValueError(f"a diagram is limited to {MAX_NODES} tensors, got {len(nodes):,}; print the graph instead")
    style = {"shape": "box", "style": "filled,rounded", "fontname": "monospace", "fontsize": "10", "color": "#9aa5b1"}
    digraph = graphviz.Digraph(node_attr=style, edge_attr={"color": "#616e7c"}, graph_attr={"ranksep": "0.25"})
    node_ids = {node: f"n{index}" for index, node in enumerate(nodes)}
    for node in nodes:
        label = r"\n".join(graphviz.escape(line.replace("&", "&amp;")) for line in _format_label(node))
        digraph.node(node_ids[node], graphviz.nohtml(label), fillcolor=_get_fill_color(node))
        digraph.edges((node_ids[source], node_ids[node]) for source in node.inputs)
    return digraph


def build_wide_layout(nodes: Sequence[Node]) -> Layout:
    """Lay out ops in a right column, and every leaf in a left column next to the first op that uses it."""
    width = 20 + _CHARACTER_WIDTH * max(len(line) for node in nodes for line in _format_label(node))
    op_left = width + 4 * _SPACING
    op_right = op_left + width
    row_height = _BOX_HEIGHT + _SPACING

    boxes: dict[Node, Box] = {}
    top = 2.0
    leaf_count = 0  # since the previous op
    for node in nodes:
        if node.op is None:
            boxes[node] = Box(2, top + leaf_count * row_height, width, _format_label(node), _get_fill_color(node))
            leaf_count += 1
        else:
            row_count = max(leaf_count, 1)
            op_top = top + (row_count - 1) * row_height / 2
            boxes[node] = Box(op_left, op_top, width, _format_label(node), _get_fill_color(node))
            top = top + row_count * row_height + _SPACING / 2
            leaf_count = 0

    edge_paths = []
    previous_op_node = None
    for node in nodes:
        if node.op is None:
            continue
        end_y = boxes[node].top + _BOX_HEIGHT / 2
        for source in dict.fromkeys(node.inputs):
            start_y = boxes[source].top + _BOX_HEIGHT / 2
            if source.op is None:
                control_x = op_left - 2.5 * _SPACING
                edge_paths.append(
                    f"M{width + 2},{start_y} C{control_x},{start_y} {control_x},{end_y} {op_left},{end_y}"
                )
            elif source is previous_op_node:
                edge_paths.append(f"M{op_left + width / 2},{start_y + _BOX_HEIGHT / 2} V{boxes[node].top}")
            else:
                control_x = op_right + min(2 * _SPACING + (end_y - start_y) / 8, 6 * _SPACING)
                edge_paths.append(_format_skip_edge(op_right, control_x, start_y, end_y))
        previous_op_node = node
    return Layout(list(boxes.values()), edge_paths, (op_right + 5 * _SPACING, top + leaf_count * row_height))


def build_narrow_layout(nodes: Sequence[Node]) -> Layout:
    """Lay out all nodes in one column for small screens, with leaf edges on the left and op edges on the right."""
    width = 20 + _CHARACTER_WIDTH * _NARROW_LINE_LENGTH
    op_right = _NARROW_INDENT + width

    boxes: dict[Node, Box] = {}
    top = 2.0
    for node in nodes:
        title_lines, value_lines = (textwrap.wrap(line, _NARROW_LINE_LENGTH) for line in _format_label(node))
        left = _NARROW_INDENT if node.op else _NARROW_INDENT / 2
        boxes[node] = Box(left, top, width, title_lines + value_lines, _get_fill_color(node), len(title_lines))
        top += boxes[node].height + (_SPACING if node.op else _SPACING / 2)

    edge_paths = []
    previous_op_node = None
    for node in nodes:
        if node.op is None:
            continue
        end_y = boxes[node].top + boxes[node].height / 2
        for source in dict.fromkeys(node.inputs):
            start_y = boxes[source].top + boxes[source].height / 2
            if source.op is None:
                edge_paths.append(f"M{_NARROW_INDENT / 2},{start_y} H4 V{end_y} H{_NARROW_INDENT}")
            elif source is previous_op_node:
                edge_paths.append(f"M{op_right - 10},{boxes[source].top + boxes[source].height} V{boxes[node].top}")
            else:
                edge_paths.append(_format_skip_edge(op_right, op_right + 24, start_y, end_y))
        previous_op_node = node
    return Layout(list(boxes.values()), edge_paths, (op_right + 20, top))


def _format_skip_edge(x: float, control_x: float, start_y: float, end_y: float) -> str:
    """Return a Bézier curve that connects two non-adjacent ops and bypasses the boxes between them."""
    return f"M{x},{start_y + 6} C{control_x},{start_y + 6} {control_x},{end_y - 6} {x},{end_y - 6}"


def _format_label(node: Node) -> tuple[str, str]:
    """Return the title line and the value line of a node's box."""
    value_line = f"value {_summarize_array(node.value)}"
    if node.grad is not None:
        value_line += f"  grad {_summarize_array(node.grad)}"
    return f"{node.definition}  {node.value.shape}", value_line


def _summarize_array(array: Array) -> str:
    return format_array_preview(array) if array.size <= 2 else f"rms {format_number(compute_rms(array), 3)}"


def _get_fill_color(node: Node) -> str:
    if node.op is not None:
        return _OP_COLOR
    return _CONSTANT_COLOR if node.grad is None else _PARAMETER_COLOR
