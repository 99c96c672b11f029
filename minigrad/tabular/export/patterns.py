"""Regular expressions that match every variant of a category, since ONNX has no Unicode normalization op."""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from minigrad.tabular.io.options import normalize_text

_WHITESPACE_PATTERN = r"[\s\pZ\x0b\x1c-\x1f\x85]"
# The code point ranges that are searched for uppercase letters, ligatures and full-width forms.
_VARIANT_CODE_POINT_RANGES = ((0x21, 0x2190), (0x2C00, 0x2E00), (0xA640, 0xA800), (0xF900, 0xFFEF))


def build_padded_pattern(alternatives: Iterable[str]) -> str:
    """Return a pattern that matches any of the patterns in `alternatives`, with optional surrounding whitespace."""
    return f"{_WHITESPACE_PATTERN}*(?:{'|'.join(alternatives)}){_WHITESPACE_PATTERN}*"


def escape_literal(text: str) -> str:
    """Return an RE2 pattern that matches exactly `text`."""
    return "".join(
        character if character.isascii() and character.isalnum() else rf"\x{{{ord(character):x}}}" for character in text
    )


def build_normalized_pattern(text: str) -> str:
    """Return a pattern for the strings that normalize to `text`: any case, spacing or Unicode normal form."""
    variants = _compute_character_variants()
    patterns = []
    start = 0
    while start < len(text):
        length = next(length for length in (3, 2, 1) if length == 1 or text[start : start + length] in variants)
        substring = text[start : start + length]
        start += length
        pattern = "".join(map(_build_character_pattern, substring))
        # One character can normalize to several, as ß does to ss.
        ligature_patterns = list(map(escape_literal, variants[substring])) if len(substring) > 1 else []
        if ligature_patterns:
            pattern = f"(?:{'|'.join([pattern, *ligature_patterns])})"
        patterns.append(pattern)
    return "".join(patterns)


def build_category_pattern(category: str) -> str:
    """Return a pattern for the cells that `normalize_category` maps to `category`."""
    alternatives = [rf"{build_normalized_pattern(category)}\.?"]
    if category.isascii() and category.isdigit():
        alternatives.append(rf"0*{category}(?:[.,]00?)?")
    return build_padded_pattern(alternatives)


def _build_character_pattern(character: str) -> str:
    if character == " ":
        return f"{_WHITESPACE_PATTERN}+"
    forms = {character, *_compute_character_variants().get(character, ())}
    forms |= {unicodedata.normalize("NFD", form) for form in forms}
    return f"(?:{'|'.join(map(escape_literal, sorted(forms)))})"


@functools.cache
def _compute_character_variants() -> dict[str, list[str]]:
    """Map each normalized string to the other single characters that normalize to it."""
    variants = defaultdict(list)
    for start, stop in _VARIANT_CODE_POINT_RANGES:
        for character in map(chr, range(start, stop)):
            normalized_text = normalize_text(character)
            if normalized_text and normalized_text != character and " " not in normalized_text:
                variants[normalized_text].append(character)
    return dict(variants)
