"""Line-by-line tracing of `ShapedRule` methods during an optimizer step, using `sys.settrace`."""

import ast
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from numbers import Real
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.autograd.tensor import Tensor, get_array
from minigrad.optim import Optimizer, ShapedRule

# Limits the trace of a method that contains a long loop.
_MAX_STATEMENTS_PER_CALL = 60
_SIMPLE_STATEMENT_TYPES = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return)


class TracedStatement(NamedTuple):
    """One executed statement, with copies of the values that it assigned or returned."""

    rule: Optimizer
    parameter: Tensor | None  # None inside `constants`, which applies to all parameters
    source: str
    values: dict[str, Array]


@contextmanager
def trace_rule_methods(optimizer: Optimizer) -> Iterator[list[TracedStatement]]:
    """Yield a list that collects the statements executed by the overridden `ShapedRule` hooks of `optimizer`."""
    rules = [rule for rule in optimizer.unwrap_chain() if isinstance(rule, ShapedRule)]
    hook_name_by_code: dict[CodeType, str] = {}
    for rule in rules:
        for rule_class in type(rule).__mro__:
            for hook_name in ShapedRule.HOOKS:
                method = vars(rule_class).get(hook_name)
                if inspect.isfunction(method) and method is not getattr(ShapedRule, hook_name):
                    hook_name_by_code[method.__code__] = hook_name
    statements: list[TracedStatement] = []

    def create_frame_tracer(frame: FrameType, *_: Any) -> Any:
        hook_name = hook_name_by_code.get(frame.f_code)
        if hook_name is None:
            return None
        return _FrameTracer(frame, hook_name != ShapedRule.constants.__name__, statements)

    previous_tracer = sys.gettrace()
    sys.settrace(create_frame_tracer if hook_name_by_code else previous_tracer)
    try:
        yield statements
    finally:
        sys.settrace(previous_tracer)


class _FrameTracer:
    """The local trace function of one call. A statement is complete when the frame leaves its lines or returns."""

    def __init__(self, frame: FrameType, has_parameter: bool, statements: list[TracedStatement]) -> None:
        # The method's signature starts with (self, w), under any names.
        arguments = (frame.f_locals.get(name) for name in frame.f_code.co_varnames[:2])
        self.rule: Any = next(arguments, None)
        self.parameter = next(arguments, None) if has_parameter else None
        self.statements = statements
        self.remaining_count = _MAX_STATEMENTS_PER_CALL
        self.current_statement: ast.stmt | None = None

    def __call__(self, frame: FrameType, event: str, return_value: Any) -> Any:
        next_statement = map_lines_to_statements(frame.f_code).get(frame.f_lineno) if event == "line" else None
        statement = self.current_statement
        if statement is not None and next_statement is not statement and self.remaining_count:
            self.remaining_count -= 1
            copies = {name: _copy_to_array(value) for name, value in _iterate_results(statement, frame, return_value)}
            values = {name: array for name, array in copies.items() if array is not None}
            self.statements.append(TracedStatement(self.rule, self.parameter, ast.unparse(statement), values))
        self.current_statement = next_statement
        return self


def _iterate_results(statement: ast.stmt, frame: FrameType, return_value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of everything that a completed statement assigned or returned."""
    if isinstance(statement, ast.Return):
        elements = return_value if isinstance(return_value, tuple) else [return_value]
        for index, element in enumerate(elements, start=1):
            yield f"result {index}" if len(elements) > 1 else "result", element

    targets: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AugAssign | ast.AnnAssign):
        targets = [statement.target]
    for target in targets:
        for node in ast.walk(target):
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
                source = ast.unparse(node)
                with suppress(Exception):  # the target is unbound if the statement raised
                    yield source.rpartition(".")[2], eval(source, frame.f_globals, frame.f_locals)


@functools.lru_cache(maxsize=64)
def map_lines_to_statements(code: CodeType) -> dict[int, ast.stmt]:
    """Map the line numbers of `code` to its assignment, expression and return statements, excluding docstrings."""
    try:
        lines, first_line_number = inspect.getsourcelines(code)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except OSError, SyntaxError:  # no source is available for code typed into a REPL
        return {}
    statement_by_line: dict[int, ast.stmt] = {}
    for node in ast.walk(tree):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, _SIMPLE_STATEMENT_TYPES) and not is_docstring:
            for line_number in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                statement_by_line[first_line_number - 1 + line_number] = node
    return statement_by_line


def _copy_to_array(value: Any) -> Array | None:
    """Return a copy of a numeric value as an array, or None for any other type."""
    if isinstance(value, Tensor):
        return get_array(value).copy()
    return np.array(value) if isinstance(value, Real | np.bool_ | np.ndarray) else None
