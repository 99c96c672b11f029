"""Atomic file writes: after a crash or on a full disk, the previous version of the file is intact."""

import os
import secrets
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

type FilePath = str | os.PathLike[str]

# Delays between attempts to replace a file that is in use. They sum to about two seconds.
RETRY_DELAYS_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.3, 0.5, 1.0)

# Windows API constants.
_ERROR_ACCESS_DENIED = 5
_ERROR_SHARING_VIOLATION = 32
_DELETE_ACCESS = 0x10000
_FILE_SHARE_ALL = 7  # FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE


class FileInUseError(PermissionError):
    """Windows cannot replace the file, because it is open. The content may have been saved to a recovery file."""


def write_atomically(path: FilePath, content: bytes, *, best_effort: bool = False) -> None:
    """Write `content` to a temporary file in the directory of `path`, then rename that file to `path`.

    If `path` is in use, retry briefly, then save `content` to a recovery file and raise a `FileInUseError` that names
    it. With `best_effort`, for a caller that will write again, raise that error immediately and save nothing.
    """
    check_writable(path)
    if Path(path).exists() and not Path(path).is_file():  # A rename would replace the device or pipe itself.
        Path(path).write_bytes(content)
        return
    target = Path(path).resolve()  # If `path` is a symlink, replace its target and preserve the link.
    random_suffix = secrets.token_hex(4)
    temporary_path = target.with_name(f".{target.name[:50]}.{random_suffix}.tmp")
    message = f"cannot replace {path}: it is open in another process, or elsewhere in this one"
    try:
        _write_new_file(temporary_path, content, target)
        if _replace_with_retries(temporary_path, target, () if best_effort else RETRY_DELAYS_SECONDS):
            return
        if not best_effort:
            recovery_path = target.with_name(f"{target.stem[:50]}.recovered-{random_suffix}{target.suffix}")
            if not _replace_with_retries(temporary_path, recovery_path, ()):  # A virus scanner may have it open.
                _write_new_file(recovery_path, content, target)
            message += f". The new content is in {recovery_path}; close {target.name}, then replace it with that file"
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None  # Report `path`, not `temporary_path`.
    finally:
        with suppress(PermissionError):
            temporary_path.unlink(missing_ok=True)
    raise FileInUseError(message)


def _write_new_file(path: Path, content: bytes, mode_source: Path) -> None:
    """Create `path` with the permissions of `mode_source`, if that exists, and flush `content` to disk."""
    with path.open("xb") as file:
        if mode_source.exists():
            shutil.copymode(mode_source, path)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _replace_with_retries(source: Path, target: Path, delays: tuple[float, ...]) -> bool:
    """Rename `source` to `target`. Return False if either file is still in use after the last of `delays`."""
    for delay in (*delays, None):
        try:
            source.replace(target)
            return True
        except PermissionError as error:
            if not _is_caused_by_open_handle(error, target):
                raise
        if delay is not None:
            time.sleep(delay)
    return False


def _is_caused_by_open_handle(error: PermissionError, target: Path) -> bool:
    """Return whether `error` is a Windows sharing violation, as opposed to missing permissions on `target`."""
    error_code = getattr(error, "winerror", None)
    if sys.platform == "win32" and error_code == _ERROR_ACCESS_DENIED:
        import _winapi

        # A rename reports both causes as ERROR_ACCESS_DENIED. Opening `target` with DELETE access distinguishes them.
        try:
            handle = _winapi.CreateFile(str(target), _DELETE_ACCESS, _FILE_SHARE_ALL, 0, _winapi.OPEN_EXISTING, 0, 0)
        except OSError as open_error:
            return open_error.winerror == _ERROR_SHARING_VIOLATION
        _winapi.CloseHandle(handle)
        return True
    return error_code == _ERROR_SHARING_VIOLATION


def check_writable(path: FilePath) -> None:
    """Raise an `OSError` if `path` is a directory, has no parent directory, or lacks write permission."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a directory")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: directory {target.parent} does not exist")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: permission denied")


def is_same_file(first_path: FilePath, second_path: FilePath) -> bool:
    """Return whether two paths refer to the same file, including through links. The files need not exist."""
    if os.path.exists(first_path) and os.path.exists(second_path):
        return os.path.samefile(first_path, second_path)
    return Path(first_path).resolve() == Path(second_path).resolve()
