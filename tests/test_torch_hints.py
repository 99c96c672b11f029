"""PyTorch names and keywords raise errors that give the minigrad equivalent."""

import re

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim, torch_hints
from tests.helpers import PROJECT_ROOT, make_leaf


@pytest.mark.parametrize(
    ("pytorch_call", "expected_hint"),
    [
        (lambda x: x.sum(dim=1), "axis="),
        (lambda x: x.mean(1, keepdim=True), "keepdims="),
        (lambda x: x.softmax(dim=1), "axis="),
        (lambda x: x.std(unbiased=True), "ddof=1"),
        (lambda x: x.flatten(1), r"nn\.Flatten"),
        (lambda x: x.norm(2), r"norm\(axis"),
        (lambda x: x.view(-1), "reshape"),
        (lambda x: x.unsqueeze(0), "expand_dims"),
        (lambda x: x.gather(1, x), "take_along_axis"),
        (lambda x: x.masked_fill(x > 0, 0), r"mg\.where"),
        (lambda x: x.clamp(0), "clip"),
        (lambda x: x.sum().backward(retain_graph=True), "always kept"),
        (lambda x: mg.grad(x.sum(), x, create_graph=True), "always be differentiated"),
        (lambda x: mg.cat([x]), "concatenate"),
        (lambda x: mg.stack([x], dim=1), "axis="),
        (lambda x: nn.CrossEntropyLoss(), r"nn\.cross_entropy"),
    ],
)
def test_pytorch_call_raises_with_hint(pytorch_call, expected_hint):
    with pytest.raises((AttributeError, TypeError), match=expected_hint):
        pytorch_call(make_leaf(np.ones((2, 2))))


def test_names_in_hints_and_migration_guide_exist():
    hint_tables = (torch_hints.KEYWORDS, torch_hints.METHODS, torch_hints.FUNCTIONS, torch_hints.LAYERS)
    hints = [hint for table in hint_tables for hint in table.values()]
    guide_lines = (PROJECT_ROOT / "docs" / "how-to/port-from-pytorch.md").read_text().splitlines()
    minigrad_cells = [line.split("|")[2] for line in guide_lines if line.startswith("|")]
    namespaces = {"mg": mg, "nn": nn, "np": np, "optim": optim, "x": make_leaf([[1.0]])}
    references = re.findall(r"\b(mg|nn|np|optim|x)\.(\w+)", " ".join(hints + minigrad_cells))
    assert len(references) > 100
    assert [(prefix, name) for prefix, name in references if not hasattr(namespaces[prefix], name)] == []
