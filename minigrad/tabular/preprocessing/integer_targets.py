"""Heuristics that decide whether an integer target holds counts or class codes."""

import re
from typing import Literal

import numpy as np

from minigrad.arrays import Array

# An integer target with at most this many unique values is a candidate for classification.
LOW_CARDINALITY_LIMIT = 20

_COUNT_NAME_PATTERN = re.compile(r"(n|nb|nr|num|no of|number of|count of|#) .+|(.+ )?(count|counts|cnt|qty|quantity)")
_COUNTABLE_NOUN_PATTERN = re.compile(
    r"(.+ )?((absence|accident|admission|arrival|article|award|bathroom|bedroom|bug|call|case|citation|claim|click"
    r"|complaint|customer|day|death|defect|error|event|failure|fire|goal|guest|incident|item|kid|night|order|passenger"
    r"|patent|purchase|return|room|sale|sibling|ticket|trip|unit|view|visit|visitor|vote)s|children|crashes|injuries)"
    r"( (per .+|sold|made|scored|filed))?"
)
_CLASS_NAME_PATTERN = re.compile(
    r"(.+ )?(class(es)?|label|categor(y|ies)|type|kind|group|cluster|code|digit|grade|stage|level|rating|star|rank|tier"
    r"|segment|state|status|species|diagnosis|severity|quality|id)s?"
)
_HIGH_CARDINALITY_CLASS_NAME_PATTERN = re.compile(r"(.+ )?(class|label|category|type|cluster|code|species|id)")


def normalize_column_name(name: str) -> str:
    """Return the words of `name` in lowercase, separated by single spaces. Camel case is split into words."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def infer_integer_task(name: str, values: Array) -> Literal["regression", "classification", "ambiguous"]:
    """Infer the task for an integer target from its column name and its distribution.

    Class codes that were assigned by frequency are distributed like counts, so with few unique values the
    distribution alone never selects regression.
    """
    normalized_name = normalize_column_name(name)
    unique_values, frequencies = np.unique(values, return_counts=True)
    if len(unique_values) <= 2:
        return "classification"

    # A count has no maximum, so its tail decays: extrapolating the last two frequencies predicts almost no rows for
    # the next value. The last frequency is first reduced by its Poisson standard deviation.
    last_frequency = frequencies[-1] - np.sqrt(frequencies[-1])
    has_decaying_tail = (
        frequencies[-1] <= frequencies.max() / 3
        and last_frequency**2 < 6 * frequencies[-2]
        and _is_unimodal(frequencies[unique_values != 0])
    )
    if len(unique_values) > LOW_CARDINALITY_LIMIT:
        has_repeats = 4 * len(unique_values) <= len(values)
        if _HIGH_CARDINALITY_CLASS_NAME_PATTERN.fullmatch(normalized_name) and has_repeats and not has_decaying_tail:
            return "ambiguous"
        return "regression"

    minimum = unique_values[0]
    has_count_name = _COUNT_NAME_PATTERN.fullmatch(normalized_name) or _COUNTABLE_NOUN_PATTERN.fullmatch(
        normalized_name
    )
    if minimum >= 0 and has_count_name:
        return "regression"
    has_count_range = minimum == 0 or (minimum > 0 and len(unique_values) >= 10)
    has_class_name = _CLASS_NAME_PATTERN.fullmatch(normalized_name)
    if has_decaying_tail and has_count_range and len(values) >= 30 and not has_class_name:
        return "ambiguous"
    return "classification"


def _is_unimodal(frequencies: Array) -> bool:
    """Return whether `frequencies` decrease on both sides of the mode, within three standard deviations."""
    mode_index = frequencies.argmax()
    for tail in (frequencies[mode_index:], frequencies[mode_index::-1]):
        running_minimum = np.minimum.accumulate(tail)
        if (tail - running_minimum > 3 * np.sqrt(tail + running_minimum)).any():
            return False
    return True
