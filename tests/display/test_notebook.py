"""Execution of the example notebook in a Jupyter kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import PROJECT_ROOT

pytestmark = pytest.mark.slow

TABULAR_CELL_SOURCE = """
from minigrad import tabular
table = {"x": X[:60, 20], "y": X[:60, 21]}
_ = tabular.train(table, "y", task="regression", progress=True, folds=1, epochs=1, layers=[], optimizer="adam")
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning:jupyter_client")
def test_notebook_displays_rich_outputs_without_warnings(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(PROJECT_ROOT / "examples" / "notebook.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(TABULAR_CELL_SOURCE))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [output for cell in code_cells for output in cell.outputs if output.output_type == "stream"] == []
    mime_bundles_by_cell = [[output.data for output in cell.outputs] for cell in code_cells]
    (), (fit_progress, history), (trace,), (findings,), (race,), (tabular_progress,) = mime_bundles_by_cell
    assert '<progress value="5" max="5"' in fit_progress["text/html"]
    assert '<img src="data:image/svg+xml' in history["text/html"]
    assert "first moment" in trace["text/html"]
    assert "<h3>Gradients not reset</h3>" in findings["text/html"]
    assert race["image/png"].startswith("iVBOR")
    assert "<progress" in tabular_progress["text/html"]
