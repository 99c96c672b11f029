"""The equations and state changes of one optimizer step for a single weight."""

import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.display.formatting import compute_rms, escape_unprintable, format_number
from minigrad.display.sections import Displayable, Section
from minigrad.explain.equations import Equation, extract_kernel_equations, extract_rule_equations
from minigrad.explain.step_capture import KernelCall, ParameterTrace
from minigrad.explain.symbols import get_symbol_labels
from minigrad.optim import NAG, Rule, ShapedRule
from minigrad.optim.eval_weights import find_optimizers_with_eval_weights
from minigrad.runtime.code_origin import is_minigrad_function
from minigrad.train.user_code import has_user_methods


class Update(Displayable):
    """The update of a single weight in one step, as returned by `Trace.update`.

    It prints the rule's equations and the state before and after the step. For a `ShapedRule` or a wrapper, it prints
    the equations in the class docstring and every executed line with its value: the element at this weight if the value
    has the parameter's shape, and otherwise its root mean square.

    Attributes:
        weight: The weight's name, such as `"0.weight[3, 17]"`.
        index: The weight's index in its parameter.
        parameter: The trace of that parameter.
        before: The values of `w` and of every slot before the step.
        after: The values of `w` and of every slot after the step.
    """

    def __init__(self, name: str, parameter: ParameterTrace, index: tuple[int, ...]) -> None:
        self.parameter = parameter
        self.index = index
        self.weight = f"{name}[{', '.join(map(str, index))}]" if index else name
        self.before = self._select_elements({"w": parameter.w, **parameter.state_before})
        self.after = self._select_elements({"w": parameter.w_next, **parameter.state})

    @cached_property
    def equations(self) -> list[Equation]:
        """The source lines of the rule's `update` method or kernel, evaluated for this weight.

        Constants are inlined. Branches that were not taken are omitted, as are terms that a hyperparameter of 0
        eliminates. In the built-in rules, `rate` is the weight's effective learning rate and `eta` is its step.

        A user-defined rule or kernel is supported if it is a simple loop or array arithmetic whose source reproduces
        the actual result for this weight. Otherwise, and for a `ShapedRule`, the list is empty.
        """
        call = self.parameter.call
        if call is None or isinstance(call.base_rule, ShapedRule):
            return []
        slot_names = [slot.name for slot in call.base_rule.slots]
        arrays = {name: np.array([value]) for name, value in self.before.items() if name in ("w", *slot_names)}
        g = np.array([call.g[self.index]])
        slots = [arrays.get(name) for name in slot_names]
        arguments = [arrays["w"], -g if call.maximize else g, *slots, *call.hyperparameter_values, call.t]

        if is_minigrad_function(_get_update_function(call)) and not has_user_methods(call.optimizer):
            return self._insert_kernel_results(_extract_equations(call, arguments))
        try:
            equations = _extract_equations(call, arguments)
        except Exception:  # a user-defined kernel can contain arbitrary code
            return []
        if all(self._matches_kernel_result(name, array[0]) for name, array in arrays.items()):
            return equations
        return []

    def build_sections(self) -> Iterator[Section]:
        """Yield the tables of equations and of state changes."""
        call = self.parameter.call
        if call is None:
            yield Section(f"Update of {self.weight}", "Not updated: it has no gradient, or is not in the optimizer.")
            return

        title = f"Update of {self.weight}: {escape_unprintable(call.optimizer.display_name)} at t = {call.t}"
        gradient_text = f"The gradient is {format_number(self.parameter.g[self.index])}"
        if call.optimizer.needs_closure:
            gradient_text += f" before the step, and {format_number(call.g[self.index])} at the last closure evaluation"
        if call.maximize:
            gradient_text += ", negated because maximize=True"

        shaped_rules = [rule for rule in call.optimizer.unwrap_chain() if isinstance(rule, ShapedRule)]
        if shaped_rules:
            yield Section(title, f"{gradient_text}.")
            for rule in reversed(shaped_rules):
                yield from self._describe_shaped_rule(rule, call)
            title = f"The wrapped rule: {escape_unprintable(call.base_rule.display_name)}"
            gradient_text = f"Its gradient is {format_number(call.g[self.index])}"

        if self.equations:
            labels = get_symbol_labels(call.base_rule) if is_minigrad_function(_get_update_function(call)) else {}
            rows = [
                (labels.get(equation.name, ""), equation.name, _format_derivation(equation))
                for equation in self.equations
            ]
            caption = f"{gradient_text}. These are the source lines of {_describe_update_function(call)}."
            yield Section(title, caption, ("", "", ""), rows)

        if self.equations or isinstance(call.base_rule, ShapedRule):
            yield self._build_change_table(call, "Before and after", "")
        else:
            caption = f"{gradient_text}. This rule cannot be traced for a single weight, so only its results are shown."
            yield self._build_change_table(call, title, caption)

    def _build_change_table(self, call: KernelCall, title: str, caption: str) -> Section:
        changes = [(name, self.before[name], self.after[name]) for name in self.before]
        iterates = (self.parameter.theta[self.index], self.parameter.theta_next[self.index])
        if isinstance(call.base_rule, NAG):
            caption = "NAG stores the look-ahead point w = theta + gamma * v, where it evaluates the gradient."
            changes.append(("theta", *iterates))
        if find_optimizers_with_eval_weights(call.optimizer):
            changes.append(("w for evaluation", *iterates))
        rows = [
            (
                name,
                format_number(old_value),
                format_number(new_value),
                format_number(float(new_value) - float(old_value)),
            )
            for name, old_value, new_value in changes
        ]
        return Section(title, caption, ("", "Before", "After", "Change"), rows)

    def _select_elements(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        """Reduce every array to a scalar: its element at `index`, or its RMS if it lacks the parameter's shape."""
        scalars = {}
        for name, array in arrays.items():
            if array.ndim and array.shape != self.parameter.w.shape:
                scalars[f"rms of {name} {array.shape}"] = compute_rms(array)
            else:
                scalars[name] = array[self.index if array.ndim else ()]
        return scalars

    def _describe_shaped_rule(self, rule: ShapedRule, call: KernelCall) -> Iterator[Section]:
        """Yield the docstring equations and the executed statements of a rule that has no per-weight kernel."""
        rule_name = escape_unprintable(type(rule).__name__)
        equations = _extract_docstring_equations(type(rule))
        if equations:
            yield Section(f"The equations of {rule_name}", "", ("",), [(equation,) for equation in equations])
        rows = [
            (statement.source, self._format_values(statement.values))
            for statement in call.statements
            if statement.rule is rule
        ]
        if rows:
            caption = "Arrays with the parameter's shape are shown at this weight's index."
            yield Section(f"The source lines of {rule_name}", caption, ("", ""), rows)

    def _format_values(self, values: Mapping[str, Array]) -> str:
        return ", ".join(f"{name} = {format_number(value)}" for name, value in self._select_elements(values).items())

    def _insert_kernel_results(self, equations: list[Equation]) -> list[Equation]:
        """Overwrite the final value of `w` and of every slot with the kernel's result.

        The compiled kernel uses fused multiply-adds, so it rounds differently from the interpreted source.
        """
        last_index_by_name = {equation.name: index for index, equation in enumerate(equations)}
        for name, index in last_index_by_name.items():
            if name in self.after:
                equations[index] = equations[index]._replace(value=float(self.after[name]))
        return equations

    def _matches_kernel_result(self, name: str, interpreted_value: Any) -> bool:
        """Return whether interpreting the source on this weight alone changed `name` as the kernel did."""
        old_value = self.before[name]
        new_value = self.after[name]
        with np.errstate(all="ignore"):
            tolerance = 1e-3 * abs(new_value - old_value) + 2 * np.spacing(abs(new_value))
            return bool(abs(interpreted_value - new_value) <= tolerance)


def _has_update_method(call: KernelCall) -> bool:
    """Return whether the kernel was generated from a `Rule.update` method."""
    return isinstance(call.base_rule, Rule) and call.base_rule.has_generated_kernel()


def _get_update_function(call: KernelCall) -> Callable[..., Any]:
    rule_class: Any = type(call.base_rule)
    return rule_class.update if _has_update_method(call) else inspect.unwrap(rule_class.kernel)


def _describe_update_function(call: KernelCall) -> str:
    function = _get_update_function(call)
    return function.__qualname__ if _has_update_method(call) else f"the kernel {function.__name__}"


def _extract_equations(call: KernelCall, arguments: list[Any]) -> list[Equation]:
    if _has_update_method(call):
        return extract_rule_equations(type(call.base_rule), arguments)
    return extract_kernel_equations(_get_update_function(call), arguments)


def _extract_docstring_equations(rule_class: type) -> list[str]:
    """Return the lines of the first docstring paragraph that is indented or has a ← on every line."""
    for paragraph in inspect.cleandoc(rule_class.__doc__ or "").split("\n\n"):
        if paragraph.startswith("    ") or all("←" in line for line in paragraph.split("\n")):
            return textwrap.dedent(paragraph).splitlines()
    return []


def _format_derivation(equation: Equation) -> str:
    """Return `= formula = numbers = value` without repeated forms, on three lines if all three differ."""
    value_text = format_number(equation.value)
    numeric_formula = value_text if equation.numbers == f"({value_text})" else equation.numbers
    forms = dict.fromkeys([equation.formula, numeric_formula, value_text])
    separator = " = " if len(forms) < 3 else "\n= "
    return "= " + separator.join(forms)
