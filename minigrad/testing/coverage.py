"""Statement coverage of the checks. Machine code cannot be traced, so the same calls are repeated in Python."""

import ast
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from minigrad.explain.line_tracing import map_lines_to_statements
from minigrad.runtime.code_origin import is_library_code, is_library_frame, is_minigrad_function
from minigrad.testing.base import CheckOutcome, Note, Skipped

_MAX_REPORTED_STATEMENTS = 4


def measure_coverage(functions: Iterable[Any], calls: Iterable[Callable[[], object]]) -> CheckOutcome:
    """Return a note that lists the statements that no call in `calls` executes, or None if there are none.

    It covers `functions` and the user-defined functions that they call, and stops once every statement has executed.
    """
    uncovered_lines: dict[CodeType, dict[int, ast.stmt]] = {}

    def register_code(code: CodeType) -> None:
        if code not in uncovered_lines:
            statements = {} if code.co_name.startswith("<") else map_lines_to_statements(code)
            code_lines = {line for _, _, line in code.co_lines()}
            uncovered_lines[code] = {line: statement for line, statement in statements.items() if line in code_lines}

    def trace_frame(frame: FrameType, event: str, _: Any) -> Any:
        code = frame.f_code
        if event == "call" and code not in uncovered_lines:
            if is_library_frame(frame) or "-packages" in code.co_filename:
                return None
            register_code(code)
        elif event == "line" and frame.f_lineno in uncovered_lines[code]:
            # A statement may span several lines, and one of them covers it.
            current_statement = uncovered_lines[code][frame.f_lineno]
            uncovered_lines[code] = {
                line: statement
                for line, statement in uncovered_lines[code].items()
                if statement is not current_statement
            }
        return trace_frame if uncovered_lines[code] else None

    for function in map(inspect.unwrap, functions):
        if inspect.isfunction(function):
            register_code(function.__code__)
    previous_trace_function = sys.gettrace()
    for call in calls:
        if not any(uncovered_lines.values()):
            break
        sys.settrace(trace_frame)
        try:
            call()
        except Exception as error:
            return Skipped(f"the uncompiled code raised {type(error).__name__}, so coverage cannot be measured")
        finally:
            sys.settrace(previous_trace_function)
    return _make_coverage_note(uncovered_lines)


def run_uncompiled(kernel: Any, arguments: Sequence[Any]) -> None:
    """Call the Python function of `kernel` on copies of `arguments`."""
    _get_python_function(kernel)(*copy.deepcopy(arguments))


def _make_coverage_note(uncovered_lines: dict[CodeType, dict[int, ast.stmt]]) -> Note | None:
    # Lines are in descending order, so that the entry of a multi-line statement ends up with its first line.
    descriptions = {
        statement: f"line {line} of {code.co_name}, `{ast.unparse(statement)}`"
        for code, statements in uncovered_lines.items()
        for line, statement in sorted(statements.items(), reverse=True)
    }
    if not descriptions:
        return None
    entries = sorted(descriptions.values())[:_MAX_REPORTED_STATEMENTS]
    if len(descriptions) > _MAX_REPORTED_STATEMENTS:
        entries.append(f"{len(descriptions) - _MAX_REPORTED_STATEMENTS} more")
    return Note(f"No check executed {'; '.join(entries)}.")


@functools.cache
def _get_python_function(kernel: Any) -> Any:
    """Return the Python function of `kernel`, with the user-defined `@njit` functions that it calls uncompiled too."""
    function = getattr(kernel, "py_func", kernel)
    if not inspect.isfunction(function) or is_library_code(function.__code__):
        return function
    namespace = dict(function.__globals__)
    for name in function.__code__.co_names:
        callee = namespace.get(name)
        if hasattr(callee, "py_func") and not is_minigrad_function(callee):
            namespace[name] = functools.partial(_call_python_function, callee)
    return FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)


def _call_python_function(kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Resolve the Python function at call time, since a kernel may be recursive."""
    return _get_python_function(kernel)(*arguments, **keywords)
