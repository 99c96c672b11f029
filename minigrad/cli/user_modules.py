"""Execution of a user's Python file, and discovery of the optimizer classes that it defines."""

import contextlib
import sys
import traceback
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from minigrad import optim


def load_namespace(file: Path) -> dict[str, Any]:
    """Execute `file` as a module, and return its globals. It is compiled from source, to avoid stale bytecode.

    The file's directory is added to `sys.path`, and what the file prints is redirected to standard error.

    Raises:
        ValueError: The file raised an exception. The message includes the line number.
    """
    source = file.read_bytes()
    loader = SourceFileLoader(f"_kernels_in_{file.stem}", str(file.resolve()))
    module = module_from_spec(ModuleSpec(loader.name, loader))  # Without a spec, tracebacks warn on Python 3.15.
    module.__file__ = loader.path
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(file.resolve().parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(source, module.__file__, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == module.__file__]
        location = f"{file}, line {line_numbers[-1]}," if line_numbers else str(file)
        raise ValueError(f"{location} raised {type(error).__name__}: {error}") from None
    return vars(module)


def find_optimizer_classes(namespace: dict[str, Any]) -> dict[str, type[optim.Optimizer]]:
    """Return the user-defined optimizer classes in `namespace`, excluding base classes that implement no update."""
    builtin_classes = [value for value in vars(optim).values() if isinstance(value, type)]
    return {
        name: value
        for name, value in namespace.items()
        if isinstance(value, type)
        and value not in builtin_classes
        and issubclass(value, optim.Optimizer)
        and _has_update_implementation(value)
    }


def load_optimizer_classes(file: Path) -> dict[str, type[optim.Optimizer]]:
    """Execute `file`, and return its optimizer classes by name. Raise `ValueError` if it defines none."""
    optimizer_classes = find_optimizer_classes(load_namespace(file))
    if not optimizer_classes:
        raise ValueError(f"{file} defines no optimizer class; subclass optim.Rule or optim.ShapedRule")
    return optimizer_classes


def _has_update_implementation(optimizer_class: type[optim.Optimizer]) -> bool:
    defaults = (optim.Optimizer.step, optim.Optimizer.probe, optim.Rule.update, optim.ShapedRule.update, None)
    attribute_names = ("kernel", "parts", "step", "probe", "update")
    return any(getattr(optimizer_class, name, None) not in defaults for name in attribute_names)
