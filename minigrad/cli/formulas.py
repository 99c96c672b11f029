"""Parsing of the FUNCTION argument of `minigrad race`: a built-in surface, or a formula of x and y."""

import ast
import math
from collections.abc import Callable

from minigrad.autograd.tensor import Tensor, as_tensor
from minigrad.explain.surfaces import SURFACES, Surface

_FUNCTION_NAMES = ("exp", "log", "sqrt", "abs", "sin", "cos", "tanh", "sigmoid", "relu")
_EXPRESSION_NODE_TYPES = (ast.Expression, ast.BinOp, ast.UnaryOp, ast.Call, ast.Load)
_OPERATOR_NODE_TYPES = (ast.UAdd, ast.USub, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow)


def _wrap_tensor_method(method_name: str) -> Callable[[Tensor | float], Tensor]:
    """Return a function that converts its argument to a tensor and calls the method `method_name` on it."""
    return lambda x: getattr(as_tensor(x), method_name)()


_FORMULA_GLOBALS = {"pi": math.pi} | {name: _wrap_tensor_method(name) for name in _FUNCTION_NAMES}


def parse_surface(text: str) -> Surface:
    """Return the built-in surface named `text`, or else parse `text` as a formula, in which ^ means **."""
    if text.lower() in SURFACES:
        return SURFACES[text.lower()]
    expected = f"{', '.join(SURFACES)}, or a formula of x and y with + - * / **, pi, {', '.join(_FUNCTION_NAMES)}"
    try:
        syntax_tree = ast.parse(text.strip().replace("^", "**"), mode="eval")
    except SyntaxError as error:
        raise ValueError(f"FUNCTION must be {expected}; got {text!r}: {error.msg}") from None
    for node in ast.walk(syntax_tree):
        if isinstance(node, ast.Constant) and type(node.value) in (int, float):
            # With arbitrary-precision integers, evaluating 9**9**9 would hang. With floats it overflows.
            node.value = float(node.value)  # type: ignore[arg-type]
        elif not _is_allowed_node(node):
            raise ValueError(f"FUNCTION must be {expected}; got {ast.unparse(node) or text!r}")
    code = compile(syntax_tree, "<formula>", "eval")

    def evaluate_formula(point: Tensor) -> Tensor:
        try:
            return as_tensor(eval(code, {**_FORMULA_GLOBALS, "x": point[0], "y": point[1]}))
        except OverflowError:  # Its message is only an errno and the C library's description of it.
            raise ValueError(f"a constant in the formula {text!r} is outside the range of float64") from None

    return Surface(evaluate_formula, text, start=(-1.5, 1.0))


def _is_allowed_node(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id in _FORMULA_GLOBALS or node.id in ("x", "y")
    return isinstance(node, _EXPRESSION_NODE_TYPES + _OPERATOR_NODE_TYPES)
