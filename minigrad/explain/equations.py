"""Extraction of an update rule's equations from the source of its `update` method or its kernel.

The statements are interpreted one at a time on a single weight, and every assignment becomes an equation. This avoids a
second copy of each rule that could go out of date, and it works for user-defined kernels.

The equations omit implementation details: casts, subnormal flushing, branches that were not taken, and terms that a
hyperparameter of 0 eliminates.
"""

import ast
import copy
import inspect
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from minigrad.display.formatting import format_number
from minigrad.explain.symbols import EFFECTIVE_LR_SYMBOL, GRADIENT_SYMBOL
from minigrad.introspection import get_signature
from minigrad.kernels.scalar_math import flush
from minigrad.optim.algorithms.adam import apply_weight_decay, compute_bias_correction, compute_denominator

# A call to one of these functions is displayed as its argument.
_OMITTED_FUNCTIONS = (flush, np.float32, np.float64, float)
# A call to one of these functions is displayed as its return expression.
_INLINED_FUNCTIONS = (compute_bias_correction, apply_weight_decay, compute_denominator)


class Equation(NamedTuple):
    """One assignment in an update rule, evaluated for one weight.

    Attributes:
        name: The variable that is assigned.
        formula: The right-hand side as a Python expression. A variable refers to its most recent value.
        numbers: `formula` with every variable replaced by its value.
        value: The result.
    """

    name: str
    formula: str
    numbers: str
    value: float


def extract_kernel_equations(kernel: Callable[..., None], arguments: Sequence[Any]) -> list[Equation]:
    """Interpret the source of `kernel` on one-element arrays, which are updated in place.

    Raise an exception if the source is unavailable, or has statements other than assignments, `if` and `for`.
    """
    interpreter = _Interpreter(kernel, arguments)
    with np.errstate(all="ignore"):
        interpreter.run_statements(interpreter.body, in_loop=False)
    return interpreter.equations


def extract_rule_equations(rule_class: Any, arguments: Sequence[Any]) -> list[Equation]:
    """Interpret the `constants` and `update` methods of a `Rule` subclass on the arguments of its generated kernel.

    The one-element arrays in `arguments` are updated in place. Every constant is inlined where `update` uses it.
    """
    parameter_names = get_signature(inspect.unwrap(rule_class.kernel)).parameters
    kernel_arguments = dict(zip(parameter_names, arguments, strict=True))
    flags = {name: eval(condition, kernel_arguments) for name, condition in rule_class.switches.items()}
    hyperparameters = SimpleNamespace(**kernel_arguments, **flags)
    array_names = ["w", *(slot.name for slot in rule_class.slots if not slot.scalar)]
    arrays = {name: kernel_arguments[name] for name in array_names}
    scalar_slots = [kernel_arguments[slot.name] for slot in rule_class.slots if slot.scalar]

    with np.errstate(all="ignore"):
        setup = _Interpreter(rule_class.constants, [hyperparameters, kernel_arguments["t"], *scalar_slots])
        constant_nodes = setup.run_until_return()

        w, *slot_values = (0.0 if array is None else array.item() for array in arrays.values())
        grad = kernel_arguments["grad"].item()
        update_inputs = [np.float64(value) for value in (w, grad, *slot_values, *map(setup.evaluate, constant_nodes))]
        interpreter = _Interpreter(rule_class.update, [hyperparameters, *update_inputs])
        # The signature is update(self, w, grad, *slots, *constants).
        constant_names = interpreter.parameter_names[3 + len(slot_values) :]
        interpreter.substitutions = dict(zip(constant_names, map(setup.build_formula, constant_nodes), strict=True))
        if interpreter.parameter_names[2] == GRADIENT_SYMBOL:
            interpreter.equations.append(Equation(GRADIENT_SYMBOL, "grad", format_number(float(grad)), float(grad)))

        return_nodes = zip(arrays, interpreter.run_until_return(), strict=True)
        output_nodes = {name: node for name, node in return_nodes if arrays[name] is not None}
        output_values = {name: interpreter.evaluate(node) for name, node in output_nodes.items()}
        for name in sorted(output_nodes, key=lambda name: name == "w"):  # the equation for w comes last
            formula = interpreter.build_formula(output_nodes[name])
            arrays[name][0] = output_values[name]
            interpreter.add_equation(name, formula, output_values[name])
    return setup.equations + interpreter.equations


@dataclass
class _Variable:
    """A variable in a formula, stored in an `ast.Constant` so that `ast.unparse` prints its name."""

    name: str
    value: Any

    def __repr__(self) -> str:
        return self.name


class _Interpreter:
    """Executes a function's source one statement at a time, and records an equation for every assignment."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        function = inspect.unwrap(function)
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        if not isinstance(definition, ast.FunctionDef):
            raise NotImplementedError(f"function must be defined with def, got {function.__name__}")
        has_docstring = ast.get_docstring(definition) is not None
        self.body = definition.body[1:] if has_docstring else definition.body
        self.parameter_names = list(get_signature(function).parameters)
        self.namespace = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
        self.global_names = set(self.namespace) - set(function.__code__.co_varnames)
        self.namespace |= zip(self.parameter_names, arguments, strict=True)
        self.substitutions: dict[str, ast.expr] = {}  # variables that are displayed as another formula
        self.equations: list[Equation] = []

    def evaluate(self, node: ast.expr) -> Any:
        """Return the current value of an expression."""
        return eval(ast.unparse(node), self.namespace)

    def run_until_return(self) -> list[ast.expr]:
        """Run a body whose last statement returns a tuple, and return the unevaluated elements of that tuple."""
        *statements, return_statement = self.body
        self.run_statements(statements, in_loop=True)
        return return_statement.value.elts  # type: ignore[attr-defined]

    def run_statements(self, statements: Iterable[ast.stmt], in_loop: bool) -> None:
        """Execute `statements`. A `for` loop must have exactly one iteration."""
        for statement in statements:
            match statement:
                case ast.If(condition, body, else_body):
                    self.run_statements(body if self.evaluate(condition) else else_body, in_loop)
                case ast.For(ast.Name(index_name), indices, body):
                    (self.namespace[index_name],) = self.evaluate(indices)
                    self.run_statements(body, in_loop=True)
                case ast.Assign(targets, expression):
                    self._run_assignment(statement, targets, expression, in_loop)
                case ast.AugAssign(target, operator, expression):
                    self._run_assignment(statement, [target], ast.BinOp(target, operator, expression), in_loop=True)
                case _:
                    raise NotImplementedError(f"unsupported statement: {ast.unparse(statement)}")

    def add_equation(self, name: str, formula: ast.expr, value: Any) -> None:
        """Record `name = formula`, unless the formula is just `name`."""
        formula_text = ast.unparse(formula)
        if formula_text != name:
            self.equations.append(Equation(name, formula_text, _substitute_values(formula), np.asarray(value).item()))

    def build_formula(self, node: ast.expr) -> ast.expr:
        """Return the simplified form of an expression, with the current value attached to every variable."""
        match node:
            case ast.IfExp(condition, if_true, if_false):
                return self.build_formula(if_true if self.evaluate(condition) else if_false)
            case ast.BinOp(left, operator, right):
                return _simplify_binary_op(self.build_formula(left), operator, self.build_formula(right))
            case ast.UnaryOp(unary_operator, operand):
                return ast.UnaryOp(unary_operator, self.build_formula(operand))
            case ast.Compare(left, operators, comparators):
                return ast.Compare(self.build_formula(left), operators, list(map(self.build_formula, comparators)))
            case ast.Tuple(elements):
                return ast.Tuple([self.build_formula(element) for element in elements])
            case ast.Call(callee, arguments, []):
                return self._build_call_formula(callee, arguments)
            case ast.Name(name) if name in self.substitutions:
                return self.substitutions[name]
        name = self._get_variable_name(node)
        value = self.evaluate(node)
        if isinstance(value, np.ndarray | np.generic):
            value = value.item()
        is_literal = isinstance(node, ast.Constant) or name in self.global_names
        if isinstance(value, Real) and (is_literal or (value == 0 and self._is_hyperparameter(name))):
            return _build_literal(value)
        return ast.Constant(_Variable(name, value))  # type: ignore[arg-type]

    def _run_assignment(
        self, statement: ast.stmt, targets: Sequence[ast.expr], expression: ast.expr, in_loop: bool
    ) -> None:
        formula = self.build_formula(expression)
        first_target, *aliases = targets
        exec(ast.unparse(statement), self.namespace)

        assignments: Iterable[tuple[ast.expr, ast.expr]]
        if not isinstance(first_target, ast.Tuple):
            assignments = [(first_target, formula)]
        elif isinstance(formula, ast.Tuple):
            assignments = zip(first_target.elts, formula.elts, strict=True)
        else:
            assignments = []  # unpacking such as `beta1, beta2 = betas` only introduces names

        for target, target_formula in assignments:
            name = self._get_variable_name(target)
            value = self.evaluate(target)
            self.substitutions.pop(name, None)
            # A hyperparameter that is cast before the loop is inlined wherever it is used.
            is_loop_constant = isinstance(target, ast.Name) and isinstance(value, np.floating) and not in_loop
            if is_loop_constant and name != EFFECTIVE_LR_SYMBOL:
                self.substitutions[name] = target_formula
            elif isinstance(value, Real | np.generic | np.ndarray):
                self.add_equation(name, target_formula, value)
        for alias in aliases:
            self.substitutions[self._get_variable_name(alias)] = self.build_formula(first_target)

    def _get_variable_name(self, node: ast.expr) -> str:
        """Return the display name of a variable: `m` for `m[i]`, and `lr` for `self.lr`."""
        if isinstance(node, ast.Attribute) and isinstance(self.evaluate(node.value), SimpleNamespace):
            return node.attr
        if isinstance(node, ast.Subscript) and isinstance(self.evaluate(node.value), np.ndarray):
            return ast.unparse(node.value)
        return ast.unparse(node)

    def _is_hyperparameter(self, name: str) -> bool:
        first_argument = self.namespace[self.parameter_names[0]]
        if isinstance(first_argument, SimpleNamespace):  # a `Rule` method reads its hyperparameters from `self`
            return name not in self.parameter_names and isinstance(getattr(first_argument, name, None), Real)
        return name in self.parameter_names and not isinstance(self.namespace[name], np.ndarray)

    def _build_call_formula(self, callee: ast.expr, arguments: Sequence[ast.expr]) -> ast.expr:
        function = self.evaluate(callee)
        argument_formulas = [self.build_formula(argument) for argument in arguments]
        if function in _OMITTED_FUNCTIONS:
            return argument_formulas[0]
        if function in _INLINED_FUNCTIONS:
            interpreter = _Interpreter(function, [self.evaluate(argument) for argument in arguments])
            interpreter.substitutions = dict(zip(interpreter.parameter_names, argument_formulas, strict=True))
            return_expression = interpreter.body[-1].value  # type: ignore[attr-defined]
            if function is compute_bias_correction:
                # Its first branch is a fast path that returns 1 for large t, which would hide the formula.
                return_expression = return_expression.orelse
            return interpreter.build_formula(return_expression)
        unqualified_name = ast.unparse(callee).rpartition(".")[2]
        return ast.Call(ast.Name(unqualified_name), argument_formulas, [])


def _build_literal(value: Any) -> ast.expr:
    if value < 0:
        return ast.UnaryOp(ast.USub(), _build_literal(-value))
    return ast.Constant(int(value) if value % 1 == 0 and value < 1e6 else value)


def _simplify_binary_op(left: ast.expr, operator: ast.operator, right: ast.expr) -> ast.expr:
    """Return `left operator right`, without identity operands and with `x * x` written as `x ** 2`."""
    match left, operator, right:
        case (ast.Constant(0), ast.Mult(), _) | (_, ast.Mult(), ast.Constant(0)):
            return ast.Constant(0)
        case (ast.Constant(0), ast.Add(), _) | (ast.Constant(1), ast.Mult(), _):
            return right
        case (_, ast.Add() | ast.Sub(), ast.Constant(0)) | (_, ast.Mult() | ast.Div(), ast.Constant(1)):
            return left
        # Kernels multiply by a reciprocal because division is slow. Display the division.
        case ast.BinOp(ast.Constant(1), ast.Div(), divisor), ast.Mult(), _:
            return ast.BinOp(right, ast.Div(), divisor)
        case _, ast.Mult(), ast.BinOp(ast.Constant(1), ast.Div(), divisor):
            return ast.BinOp(left, ast.Div(), divisor)
        case ast.BinOp(factor, ast.Mult(), x), ast.Mult(), _ if ast.dump(x) == ast.dump(right):
            return ast.BinOp(factor, ast.Mult(), _simplify_binary_op(x, operator, x))
        case _, ast.Mult(), _ if ast.dump(left) == ast.dump(right):
            return ast.BinOp(left, ast.Pow(), ast.Constant(2))
    return ast.BinOp(left, operator, right)


class _ValueSubstituter(ast.NodeTransformer):
    def visit_Constant(self, node: Any) -> ast.expr:
        """Replace a `_Variable` with its formatted value."""
        if not isinstance(node.value, _Variable):
            return node
        value = node.value.value
        # Print short decimals exactly, so that a beta of 0.9999999 does not appear as 1.
        digits = 10 if float(f"{value:.10g}") == value else 6
        text = format_number(value, digits)
        return ast.Name(f"({text})" if text.startswith("-") else text)


def _substitute_values(formula: ast.expr) -> str:
    return ast.unparse(_ValueSubstituter().visit(copy.deepcopy(formula)))
