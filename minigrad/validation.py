"""Argument validators. Each error message gives the parameter name, the allowed values and the actual value."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np


class Validator(Protocol):
    """A constraint on the value of an argument."""

    def check(self, name: str, value: object) -> Any:
        """Return `value` in its canonical type, or raise a `ValueError` that mentions `name`."""


@dataclass(frozen=True)
class Range:
    """An interval of real numbers, with brackets as in mathematics: `Range(0, 1, "[)")`."""

    low: float
    high: float
    brackets: str

    def check(self, name: str, value: object) -> float:
        """Return `value` as a float, or raise `ValueError` if it is not a number in the interval."""
        if isinstance(value, (float, int, Real)) and not isinstance(value, bool):  # checking Real alone is slow
            minimum, maximum = self.closed_bounds
            number = float(value)
            if minimum <= number <= maximum:
                return number
        raise ValueError(f"{name} must be a number in {self}, got {value!r}")

    @functools.cached_property
    def closed_bounds(self) -> tuple[float, float]:
        """The smallest and the largest float in the interval."""
        minimum = self.low if self.brackets[0] == "[" else math.nextafter(self.low, math.inf)
        maximum = self.high if self.brackets[1] == "]" else math.nextafter(self.high, -math.inf)
        return minimum, maximum

    def __str__(self) -> str:
        return f"{self.brackets[0]}{self.low:g}, {self.high:g}{self.brackets[1]}"


@dataclass(frozen=True)
class TupleOf:
    """A fixed number of values that satisfy one validator, such as Adam's two betas."""

    length: int
    item_validator: Validator

    def check(self, name: str, value: object) -> tuple[float, ...]:
        """Return `value` as a tuple, or raise `ValueError` if its length or an item is invalid."""
        if not isinstance(value, tuple | list) or len(value) != self.length:
            raise ValueError(f"{name} must be {self.length} numbers in {self.item_validator}, got {value!r}")
        return tuple(self.item_validator.check(f"{name}[{i}]", item) for i, item in enumerate(value))


class Flag:
    """A boolean, or the integer 0 or 1."""

    def check(self, name: str, value: object) -> bool:
        """Return `value` as a bool, or raise `ValueError`."""
        if not isinstance(value, Integral | np.bool_) or value not in (False, True):
            raise ValueError(f"{name} must be True or False, got {value!r}")
        return bool(value)


@dataclass(frozen=True)
class Integer:
    """An integer of at least `minimum`."""

    minimum: int

    def check(self, name: str, value: object) -> int:
        """Return `value` as an int, or raise `ValueError`."""
        return check_integer(name, value, self.minimum)


@dataclass(frozen=True)
class OneOf:
    """One of a fixed set of strings, integers or None."""

    choices: tuple[Any, ...]

    def check(self, name: str, value: object) -> Any:
        """Return `value`, or raise `ValueError` if it is not in `choices`."""
        if not isinstance(value, str | int | None) or value not in self.choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, self.choices))}, got {value!r}")
        return value


@dataclass(frozen=True)
class NoneOr:
    """None, or a value that satisfies `validator`."""

    validator: Validator

    def check(self, name: str, value: object) -> Any:
        """Return None or the validated value, or raise `ValueError`."""
        return None if value is None else self.validator.check(name, value)

    def __str__(self) -> str:
        return f"{self.validator} or None"


FLAG = Flag()
FINITE = Range(-math.inf, math.inf, "()")
NON_NEGATIVE = Range(0, math.inf, "[)")
POSITIVE = Range(0, math.inf, "()")
FRACTION = Range(0, 1, "[]")
BELOW_ONE = Range(0, 1, "[)")


def get_choice[Choice](parameter: str, name: object, choices: Mapping[str, Choice]) -> Choice:
    """Return `choices[name]`, ignoring case, or raise a `ValueError` that lists the valid values of `parameter`."""
    for key, choice in choices.items():
        if isinstance(name, str) and name.lower() == key.lower():
            return choice
    raise ValueError(f"{parameter} must be one of {', '.join(choices)}, got {name!r}")


def check_integer(name: str, value: object, minimum: int) -> int:
    """Return `value` as an int, or raise `ValueError` if it is not an integer of at least `minimum`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)
