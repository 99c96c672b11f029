"""Overwrite protection: a command may replace only an empty file, or an earlier output of the same kind."""

import json
import mmap
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from minigrad.io.files import FilePath, check_writable, is_same_file

type OutputKind = Literal["html", "image", "table model", "onnx"]

# Written into every HTML page, image and ONNX graph. If it changes, earlier outputs are no longer recognized.
SIGNATURE = "Made by minigrad"

# Each pattern matches SIGNATURE (%b) only in the format's generator field, since a user's file may quote it elsewhere.
_SIGNATURE_PATTERNS = {
    "html": [rb'<!doctype html>.{0,200}<meta name="generator" content="%b">'],
    "onnx": [rb"\x08.\x12.%b"],  # An ONNX file starts with the fields ir_version and producer_name.
    "image": [
        rb"\x89PNG.{0,1000}tEXtCreator\0%b",
        rb"<\?xml.{0,1000}<dc:creator>\s*<cc:Agent>\s*<dc:title>%b<",
        rb"%%PDF.*/Creator \(%b\)",
    ],
}

_DISPLAY_NAMES = {"html": "HTML page", "image": "image", "table model": "table model", "onnx": "ONNX graph"}


def check_output(path: FilePath, kind: OutputKind, protected_paths: Iterable[FilePath | None] = ()) -> None:
    """Raise an error unless an output of `kind` can be written to `path` without destroying a user's file.

    Call it before a long computation, and again just before writing, since a file may be created in between.

    Args:
        path: The output path.
        kind: The type of the output.
        protected_paths: The command's inputs and other outputs. None entries are ignored.

    Raises:
        ValueError: `path` is the same file as one of `protected_paths`.
        FileExistsError: `path` exists, and is neither empty nor an earlier output of `kind`.
        OSError: `path` is not writable.
    """
    check_writable(path)
    output_path = Path(path)
    if output_path.is_char_device() or output_path.is_fifo():  # These store no data. An example is /dev/null.
        return
    kind_name = _DISPLAY_NAMES[kind]
    for protected_path in protected_paths:
        if protected_path is not None and is_same_file(path, protected_path):
            raise ValueError(f"the {kind_name} {path} would overwrite {protected_path}; use a different output path")
    if not output_path.exists():
        return
    is_replaceable = output_path.is_file() and (
        output_path.stat().st_size == 0 or _is_minigrad_output(output_path, kind)
    )
    if not is_replaceable:
        raise FileExistsError(
            f"{path} exists, and minigrad did not write it as an output of type {kind_name!r}; "
            "move the file, or use a different output path"
        )


def _is_minigrad_output(path: Path, kind: OutputKind) -> bool:
    """Return whether the metadata of the non-empty file `path` identifies it as a minigrad output of `kind`."""
    if kind == "table model":
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "numpy") as model_file:
                return json.loads(model_file.metadata()["minigrad"])["kind"] == "table model"
        except SafetensorError, LookupError, TypeError, ValueError:
            return False
    patterns = [pattern % SIGNATURE.encode() for pattern in _SIGNATURE_PATTERNS[kind]]
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(re.match(pattern, content, re.DOTALL) for pattern in patterns)
