"""Imports have no cycles, and each package imports only from lower layers."""

import ast
import graphlib

from tests.helpers import PROJECT_ROOT

LAYERS = ["runtime", "kernels", "autograd", "nn", "optim", "snapshot", "compiler", "display", "monitor", "train"]
LAYERS += ["distributed", "explain", "testing", "tabular", "estimators", "play", "cli"]
MODULE_PATHS = {
    ".".join(path.relative_to(PROJECT_ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PROJECT_ROOT.glob("minigrad/**/*.py")
}


def iterate_imports(node):
    """Yield the minigrad modules that `node` imports, also inside functions, but not under `if TYPE_CHECKING`."""
    if isinstance(node, ast.ImportFrom) and node.module in MODULE_PATHS:
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in MODULE_PATHS else node.module
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names if alias.name in MODULE_PATHS)
    is_typing_block = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_typing_block else ast.iter_child_nodes(node):
        yield from iterate_imports(child)


IMPORT_GRAPH = {name: set(iterate_imports(ast.parse(path.read_text("utf-8")))) for name, path in MODULE_PATHS.items()}


def get_layer_index(module_name):
    package = (*module_name.split("."), "")[1]
    return LAYERS.index(package) if package in LAYERS else None


def test_import_graph_has_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORT_GRAPH).static_order())) == len(MODULE_PATHS) > 100


def test_package_imports_only_from_lower_layers():
    edges = [(importer, imported) for importer in IMPORT_GRAPH for imported in IMPORT_GRAPH[importer]]
    edges = [edge for edge in edges if None not in map(get_layer_index, edge)]
    assert len(edges) > 100
    assert [edge for edge in edges if get_layer_index(edge[0]) < get_layer_index(edge[1])] == []
