"""Tools for inspecting and debugging a training run: reports, diagnoses, step traces, graphs and optimizer races.

All displayed values come from the ops and kernels that train the model. No function here changes a parameter, a
gradient, a module's mode or a random state. Results print as text and render as HTML in Jupyter.
"""

from minigrad.explain.diagnosis.diagnose import diagnose
from minigrad.explain.diagnosis.findings import Diagnosis, Finding
from minigrad.explain.graph import Graph, draw_graph
from minigrad.explain.html_report import report
from minigrad.explain.nan_detection import detect_nan
from minigrad.explain.racing import Race, race
from minigrad.explain.trace import Trace, trace_minimize, trace_step
from minigrad.explain.watcher import Watch, watch

__all__ = [
    "Diagnosis",
    "Finding",
    "Graph",
    "Race",
    "Trace",
    "Watch",
    "detect_nan",
    "diagnose",
    "draw_graph",
    "race",
    "report",
    "trace_minimize",
    "trace_step",
    "watch",
]
