"""Generate the API reference from the docstrings: `python docs/build_api.py OUTPUT_DIRECTORY`."""

import importlib
import pkgutil
import sys
from pathlib import Path

import pdoc
import pdoc.doc
import pdoc.render

import minigrad as mg
from minigrad import torch_hints

# pdoc also documents the submodules in each `__all__`, such as `optim.schedules`.
PACKAGE_NAMES = ["datasets", "estimators", "explain", "nn", "optim", "tabular", "testing", "testing.plugin"]
MODULE_NAMES = ["minigrad", *(f"minigrad.{name}" for name in PACKAGE_NAMES)]

# Users receive instances of these classes but never import them, so no `__all__` lists them.
RESULT_CLASS_PATHS = {
    "minigrad": [
        "compiler.function:CompiledFunction",
        "compiler.listing:Listing",
        "compiler.listing:ListingLine",
        "monitor.step_log:LayerHistory",
    ],
    "minigrad.explain": [
        "explain.step_capture:ParameterTrace",
        "explain.trajectories:Run",
        "explain.weight_update:Update",
    ],
    "minigrad.optim": ["optim.state:Slots"],
    "minigrad.tabular": ["tabular.comparison.results:OptimizerResult", "tabular.metrics:Score"],
    "minigrad.testing": ["testing.benchmark:Timing"],
}

# These members have no leading underscore only because other packages of minigrad use them.
INTERNAL_MEMBER_NAMES = {
    *("add_gradients", "from_array", "get_checked_grad", "get_storage", "prepare_operands"),
    *("get_members", "get_state_arrays", "use_eval_mode"),
    *("create_group", "get_all_groups", "get_compiled_functions", "get_internal_attribute_names", "get_python_kernel"),
    *(
        "has_generated_kernel",
        "hyperparameter_groups",
        "unwrap_chain",
        "get_base_optimizer",
        "average_gradients",
        "broadcast_state",
    ),
    *(
        "make_process_group",
        "check_coverage",
        "read_chunks",
        "drop_hint",
        "mark_as_symptom",
        "render_page",
        "build_sections",
    ),
}


def resolve_lazy_exports(module_name: str) -> None:
    """Store every exported name in the module's namespace, because pdoc does not call a module's `__getattr__`."""
    module = importlib.import_module(module_name)
    for name in getattr(module, "__all__", ()):
        setattr(module, name, getattr(module, name))


def export_result_classes() -> None:
    """Add each of `RESULT_CLASS_PATHS` to its public module's exports, in this process only."""
    for module_name, class_paths in RESULT_CLASS_PATHS.items():
        module = importlib.import_module(module_name)
        for class_path in class_paths:
            result_class = pkgutil.resolve_name(f"minigrad.{class_path}")
            setattr(module, result_class.__name__, result_class)
            module.__all__.append(result_class.__name__)


def is_hidden(member: pdoc.doc.Doc) -> bool:
    """Return whether `member` is a class member that the reference omits."""
    class_name, _, name = member.qualname.partition(".")
    if name in ("", "__init__"):
        return False
    if class_name == "Tensor" and name in torch_hints.METHODS:  # these properties only raise a hint
        return True
    # The class docstring describes the other attributes. For a property without one, pdoc reports None's docstring.
    is_undocumented = member.docstring in ("", None.__doc__)
    is_sklearn_routing_method = name.startswith("set_") and name.endswith("_request")
    is_generated_kernel = name == "kernel"
    return is_undocumented or is_sklearn_routing_method or is_generated_kernel or name in INTERNAL_MEMBER_NAMES


def build_reference(output_directory: Path) -> None:
    """Write one HTML page per public module to `output_directory`."""
    for module_name in MODULE_NAMES:
        resolve_lazy_exports(module_name)
    export_result_classes()
    template_directory = Path(__file__).with_name("api_template")
    pdoc.render.configure(docformat="google", template_directory=template_directory)
    pdoc.render.env.globals["is_hidden"] = is_hidden
    # The other modules are in `minigrad.__all__`, and pdoc warns about a module that is listed twice.
    root_names = [name for name in MODULE_NAMES if name.removeprefix("minigrad.") not in mg.__all__]
    pdoc.pdoc(*root_names, output_directory=output_directory)


if __name__ == "__main__":
    build_reference(Path(sys.argv[1]))
