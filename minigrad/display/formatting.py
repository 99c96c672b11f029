"""Formatting of numbers, arrays and user-supplied names for display."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minigrad.arrays import Array
from minigrad.kernels.reductions import compute_l2_norm

_MAX_PREVIEW_VALUES = 3

# Python classifies these as non-printable, but Persian text and some emoji sequences require them.
_ZERO_WIDTH_JOINERS = "\u200c\u200d"

# Matches the escape sequence of a non-ASCII space. It also consumes escaped backslashes, so that they start no match.
_ESCAPED_SPACE_PATTERN = re.compile(r"\\(\\|xa0|u1680|u200[0-9a]|u202f|u205f|u3000)")


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with control characters escaped, so that a terminal does not interpret them."""
    return "".join(map(_escape_character, str(value)))


def _escape_character(character: str) -> str:
    if character.isprintable() or character in _ZERO_WIDTH_JOINERS:
        return character
    if unicodedata.category(character) == "Zs":  # A non-ASCII space.
        return " "
    return repr(character)[1:-1]


def unescape_spaces(text: str) -> str:
    """Replace the escape sequences that `repr` generates for non-ASCII spaces, such as no-break spaces, with " ".

    Control characters in `text` are escaped, as in `escape_unprintable`.
    """
    return escape_unprintable(_ESCAPED_SPACE_PATTERN.sub(lambda match: match[0] if match[1] == "\\" else " ", text))


def truncate_names(names: Sequence[str], max_length: int) -> list[str]:
    """Truncate each name to `max_length` characters with an ellipsis in the middle, then number any duplicates."""
    prefix_length = max_length // 2
    suffix_length = max_length - prefix_length - 1
    labels = [name if len(name) <= max_length else f"{name[:prefix_length]}…{name[-suffix_length:]}" for name in names]
    label_counts = Counter(labels)
    occurrence_counts = Counter[str]()
    for index, label in enumerate(labels):
        if label_counts[label] > 1:
            occurrence_counts[label] += 1
            labels[index] = f"{label} ({occurrence_counts[label]})"
    return labels


def format_number(value: Any, digits: int = 6) -> str:
    """Format a float with `digits` significant digits. Python integers and booleans are formatted exactly."""
    if isinstance(value, int | np.bool_):
        return str(value)
    return f"{value + 0.0:.{digits}g}"  # Adding 0.0 converts -0.0 to 0.0.


def format_quantity(value: Any, digits: int = 3) -> str:
    """Format a number for prose, with thousands separators: 23,840 where `format_number` returns 2.38e+04."""
    if 10**digits - 0.5 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value + 0.0:,.{digits}g}"


def format_json(data: object) -> str:
    """Serialize `data` as standard JSON, with null in place of NaN and infinity."""
    try:
        return json.dumps(data, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None))


def format_array_preview(array: Array) -> str:
    """Format at most the first `_MAX_PREVIEW_VALUES` elements of `array`, with an ellipsis if there are more."""
    if array.ndim == 0:
        return format_number(array.item())
    is_truncated = array.size > _MAX_PREVIEW_VALUES
    digits = 3 if is_truncated else 6
    elements = [format_number(value, digits) for value in array.flat[:_MAX_PREVIEW_VALUES]]
    if is_truncated:
        elements.append("...")
    return f"[{' '.join(elements)}]"


def compute_rms(array: Array) -> float:
    """Return the root mean square of the elements of `array`, or 0 if it is empty."""
    return compute_l2_norm(np.asarray(array, np.float64).ravel(), (0,), max(array.size, 1), 0).item()


def resolve_feature_names(names: Iterable[object] | None, X: object, feature_count: int) -> list[str] | None:
    """Apply `validate_names` to `names`. If `names` is None and `X` is a DataFrame, use its column names."""
    if names is None:
        names = getattr(X, "columns", None)
    return validate_names("feature_names", names, feature_count)


def validate_names(parameter_name: str, names: Iterable[object] | None, expected_count: int) -> list[str] | None:
    """Check that there are `expected_count` names, and return them escaped for display. A string is one name."""
    if names is None:
        return None
    if isinstance(names, str):
        names = [names]
    labels = [escape_unprintable(name) for name in names]
    if len(labels) != expected_count:
        raise ValueError(f"{parameter_name} must contain {expected_count} names, got {len(labels)}")
    return labels
