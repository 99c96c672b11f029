"""`explain.draw_graph` and the `Graph` output formats."""

from xml.etree import ElementTree

import numpy as np
import pytest

import minigrad as mg
from minigrad import explain, nn
from tests.helpers import make_blobs, make_leaf, make_small_mlp, require_program

UNSAFE_NAME = '<script>"a"\\n &lt; [red]\x1b[2J'
ESCAPED_NAME = UNSAFE_NAME.replace("\x1b", r"\x1b")


@pytest.fixture
def graph():
    x = make_leaf(3.0)
    square = x * x
    return explain.draw_graph(square + square.sin(), {UNSAFE_NAME: x})


def extract_svg_text(svg):
    return " ".join(element.text for element in ElementTree.fromstring(svg).findall(".//{*}text"))


def test_draw_graph_gradients_follow_chain_rule(graph):
    assert [node.name for node in graph.nodes] == [ESCAPED_NAME, "z1", "z2", "result"]
    assert [node.value for node in graph.nodes] == pytest.approx([3, 9, np.sin(9), 9 + np.sin(9)])
    assert [node.grad for node in graph.nodes] == pytest.approx([6 * (1 + np.cos(9)), 1 + np.cos(9), 1, 1])


def test_draw_graph_copies_forward_values_and_does_not_modify_grad():
    model = make_small_mlp()
    X, y = make_blobs()
    loss = nn.cross_entropy(model(X), y)
    initial_state = model.state_dict()
    model[0].weight.data += 1
    graph = explain.draw_graph(loss, model)
    np.testing.assert_array_equal(graph["0.weight"].value, initial_state["0.weight"])
    assert model[0].weight.grad is None
    graph["z1"].value[:] = np.nan
    loss.backward()
    np.testing.assert_array_equal(graph["0.weight"].grad, model[0].weight.grad)


@pytest.mark.parametrize("tensor", [mg.tensor(1.0), make_leaf([1, 2]) * 2, make_leaf(np.empty((0, 2))).exp()])
def test_draw_graph_omits_backward_section_without_gradients(tensor):
    graph = explain.draw_graph(tensor)
    assert str(tensor.shape) in str(graph)
    assert "Backward" not in str(graph)
    assert "result" in extract_svg_text(graph._repr_html_())


def test_text_dot_and_html_output_do_not_require_graphviz(graph, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    graph.save(tmp_path / "graph.txt")
    graph.save(tmp_path / "graph.dot")
    assert f"z1 = Multiply({ESCAPED_NAME}, {ESCAPED_NAME})" in (tmp_path / "graph.txt").read_text()
    assert (tmp_path / "graph.dot").read_text().count("->") == 5
    assert ESCAPED_NAME in extract_svg_text(graph._repr_html_())


def test_graphviz_output_escapes_names(graph, tmp_path):
    require_program("dot")
    graph.save(tmp_path / "graph.svg")
    svg_text = extract_svg_text((tmp_path / "graph.svg").read_text("utf-8"))
    assert ESCAPED_NAME in svg_text
    assert f"{6 * (1 + np.cos(9)):.6g}" in svg_text


def test_long_tape_is_elided_in_text_and_rejected_by_graphviz():
    x = make_leaf(0.0)
    for _ in range(5000):
        x = x + 1
    graph = explain.draw_graph(x)
    assert "4,601 more" in str(graph)
    assert "4,601 more" in graph._repr_html_()
    with pytest.raises(ValueError, match="400 tensors, got 10,001"):
        graph.graphviz()


def test_draw_graph_and_save_reject_invalid_arguments(graph, tmp_path):
    with pytest.raises(TypeError, match="tensor must be a Tensor"):
        explain.draw_graph(np.ones(2))
    with pytest.raises(ValueError, match="must end in"):
        graph.save(tmp_path / "graph")
