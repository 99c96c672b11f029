"""Fallback characters for an output stream that cannot encode all of Unicode, such as a pipe on Windows."""

import sys

# ASCII replacements for the symbols that minigrad prints.
_ASCII_SYMBOLS = {
    "█": "#",
    "−": "-",
    "×": "x",
    "·": "*",
    "±": "+/-",
    "≤": "<=",
    "≥": ">=",
    "←": "<-",
    "…": "...",
    "√": "sqrt ",
    "β": "beta",
    "γ": "gamma",
    "θ": "theta",
    "₁": "1",
    "₂": "2",
    "²": "^2",
    "ᵗ": "^t",
}


def get_stdout_encoding() -> str:
    """Return the encoding that `print` uses."""
    return getattr(sys.stdout, "encoding", None) or "utf-8"


def make_encodable(text: str, encoding: str) -> str:
    """Replace each character that `encoding` lacks with its ASCII equivalent, or else with a backslash escape."""
    for symbol, replacement in _ASCII_SYMBOLS.items():
        if symbol in text and not symbol.encode(encoding, "ignore"):
            text = text.replace(symbol, replacement)
    return text.encode(encoding, "backslashreplace").decode(encoding)
