"""The file format of models, checkpoints and table models.

A file is a safetensors file with three header entries:

- `minigrad_format_version`: `FORMAT_VERSION` at the time of writing. All earlier versions can be read.
- `minigrad`: the metadata, as a JSON object.
- `minigrad_crc32`: the CRC-32 of that JSON text, then of each array's name and bytes, sorted by name.
"""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minigrad.arrays import Array
from minigrad.io.files import FilePath, write_atomically
from minigrad.io.migrations import MIGRATIONS

FORMAT_VERSION = 4

_SUPPORTED_VERSIONS = [str(version) for version in range(1, FORMAT_VERSION + 1)]

# JSON has no NaN or infinity, so these are encoded as objects, such as {"not finite": "NaN"}.
_NON_FINITE_KEY = "not finite"


class FileContents(NamedTuple):
    """The contents of a file, or of one component within it.

    Attributes:
        arrays: The arrays, by name.
        metadata: JSON-compatible data. For a file that another program wrote, the only key is "metadata", which maps
            to the safetensors header entries.
    """

    arrays: dict[str, Array]
    metadata: dict[str, Any]

    def select_arrays(self, prefix: str) -> dict[str, Array]:
        """Return the arrays whose names start with `prefix`, with `prefix` removed from the names."""
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}


def add_prefix(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return `arrays` with `prefix` prepended to each name."""
    return {prefix + name: array for name, array in arrays.items()}


def write_file(path: FilePath, contents: FileContents, *, best_effort: bool = False) -> None:
    """Write `contents` to `path` atomically. See `write_atomically` for `best_effort`."""
    from safetensors.numpy import save

    arrays = {name: np.asarray(array, order="C") for name, array in contents.arrays.items()}
    metadata_json = _encode_metadata(contents.metadata)
    header = {
        "minigrad_format_version": str(FORMAT_VERSION),
        "minigrad": metadata_json,
        "minigrad_crc32": _compute_checksum(arrays, metadata_json),
    }
    write_atomically(path, save(arrays, header), best_effort=best_effort)


def read_file(path: FilePath) -> FileContents:
    """Read a safetensors file. If minigrad wrote it, verify the checksum and migrate the metadata to `FORMAT_VERSION`.

    Raises:
        OSError: The file cannot be opened.
        ValueError: The file is corrupt, has a newer format version, or contains a dtype that NumPy does not support.
    """
    from safetensors import SafetensorError, safe_open

    Path(path).open("rb").close()  # Raises Python's standard OSError, which includes the file name.
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            version = header.get("minigrad_format_version")
            if version is not None and version not in _SUPPORTED_VERSIONS:
                raise ValueError(
                    f"{path} has format version {version!r}, but the latest supported version is {FORMAT_VERSION}: "
                    "it requires a newer minigrad"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, corrupt or not a safetensors file: {error}") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{path} contains a dtype that NumPy does not support; save it in float32: {error}") from None

    if not any(key.startswith("minigrad") for key in header):
        return FileContents(arrays, {"metadata": header})
    if version is None or header.get("minigrad_crc32") != _compute_checksum(arrays, header.get("minigrad", "")):
        raise ValueError(f"{path} is corrupt: its array names, shapes or values do not match its checksum")
    with wrap_load_errors(path):
        metadata = json.loads(header["minigrad"], object_hook=_decode_non_finite)
        for migrate_metadata in MIGRATIONS[int(version) - 1 :]:
            metadata = migrate_metadata(metadata)
        return FileContents(arrays, metadata)


@contextmanager
def open_contents(path: FilePath) -> Iterator[FileContents]:
    """Yield the result of `read_file(path)`, and apply `wrap_load_errors` to the block that deserializes it."""
    contents = read_file(path)
    with wrap_load_errors(path):
        yield contents


@contextmanager
def wrap_load_errors(path: FilePath) -> Iterator[None]:
    """Convert the errors that invalid file contents cause in this block to a `ValueError` that names `path`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except (LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"cannot load {path}: its metadata is malformed: {error!r}") from error


def _encode_metadata(metadata: dict[str, Any]) -> str:
    """Serialize `metadata` as standard JSON, with each non-finite float encoded as an object."""
    metadata_json = json.dumps(metadata)
    if "NaN" in metadata_json or "Infinity" in metadata_json:
        finite_metadata = json.loads(metadata_json, parse_constant=lambda constant: {_NON_FINITE_KEY: constant})
        metadata_json = json.dumps(finite_metadata)
    return metadata_json


def _decode_non_finite(json_object: dict[str, Any]) -> float | dict[str, Any]:
    """Return the non-finite float that `json_object` encodes, or else `json_object` unchanged."""
    if len(json_object) == 1 and isinstance(json_object.get(_NON_FINITE_KEY), str):
        return float(json_object[_NON_FINITE_KEY])
    return json_object


def _compute_checksum(arrays: Mapping[str, Array], metadata_json: str) -> str:
    checksum = zlib.crc32(metadata_json.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return f"{checksum:08x}"
