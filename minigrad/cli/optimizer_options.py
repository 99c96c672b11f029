"""The options `--optimizer` and `--with`: parsing of optimizer specifications, and their resolution to classes."""

import ast
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from minigrad import optim
from minigrad.cli.user_modules import load_optimizer_classes

OPTIMIZER_HELP = "Optimizer name and optional hyperparameters, such as sgd:lr=0.1,momentum=0.9 or sam+sgd:rho=0.1."

_FILES_HELP = "Also load the optimizers defined in this file. May be repeated."
OptimizerFiles = Annotated[list[Path] | None, typer.Option("--with", metavar="FILE.py", help=_FILES_HELP)]


def resolve_optimizers(
    specs: Iterable[str], files: list[Path] | None, extra_choices: dict[str, Any] | None = None
) -> list[tuple[Any, Any]]:
    """Return an (optimizer class, hyperparameters) pair for each of `specs`, then for each unused class in `files`.

    Args:
        specs: Values of `--optimizer`, such as "sgd:lr=0.1". They may name the classes in `files`.
        files: Values of `--with`.
        extra_choices: Other objects that `specs` may name, such as line search functions.
    """
    user_classes: dict[str, Any] = {}
    for file in files or ():
        file_classes = load_optimizer_classes(file)
        duplicate_names = file_classes.keys() & user_classes.keys()
        if duplicate_names:
            raise ValueError(f"{min(duplicate_names)} is defined in {file} and in an earlier --with file; rename one")
        user_classes |= file_classes

    parsed_specs = [parse_optimizer_spec(spec) for spec in specs]
    choices = user_classes | (extra_choices or {})
    optimizers = [(optim.find_rule(name, choices), hyperparameters) for name, hyperparameters in parsed_specs]

    used_classes = set()
    for optimizer_class, _ in optimizers:
        used_classes.add(optimizer_class)
        used_classes.update(getattr(optimizer_class, "parts", ()))  # The components of a wrapped optimizer.
    unused_classes = [user_class for user_class in user_classes.values() if user_class not in used_classes]
    return optimizers + [(optim.find_rule(user_class), {}) for user_class in unused_classes]


def parse_optimizer_spec(spec: str) -> tuple[str, dict[str, Any]]:
    """Parse a specification such as "adam:lr=0.1,betas=(0.8,0.9)" into a name and a dict of hyperparameters."""
    name, _, keyword_source = spec.partition(":")
    try:
        match ast.parse(f"f({keyword_source})", mode="eval").body:
            case ast.Call(ast.Name(), [], keywords):
                return name.strip(), {str(keyword.arg): _evaluate_literal(keyword.value) for keyword in keywords}
    except SyntaxError, ValueError:
        pass
    raise ValueError(
        f"--optimizer must be a name with optional hyperparameters, such as 'adam:lr=0.1,betas=(0.8,0.9)', got {spec!r}"
    )


def _evaluate_literal(node: ast.expr) -> Any:
    """Evaluate a Python literal. An identifier is treated as a string, because the shell removes quotes."""
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)
