"""Atomic file writes: after a crash, a file has its old content or its complete new content."""

import errno
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from hybridseg.errors import DiskFullError, UserError

TEMPORARY_NAME = re.compile(r"\.\d+\..+\.partial")
MAX_NAME_CHARACTERS = 55  # Copied from the target's name. At 4 bytes each, this fits 255 bytes.


@contextmanager
def open_atomic(
    path: Path,
    *,
    text: bool = False,
    durable: bool = False,
    commit: Callable[[Path, Path], object] | None = None,
) -> Iterator[IO[Any]]:
    """Open a temporary file that replaces ``path`` if the block exits without an exception.

    Args:
        text: open in UTF-8 text mode instead of binary mode.
        durable: call ``fsync`` before the rename, so that the content survives a power failure.
        commit: performs the rename, given the closed temporary file and ``path``.

    Example:
        with open_atomic(path, text=True) as file:
            file.write("content")
    """
    temporary_path = path.with_name(
        f".{secrets.randbits(48)}.{path.name[-MAX_NAME_CHARACTERS:]}.partial"
    )
    text_options = {"mode": "w", "encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    options: dict[str, Any] = text_options if text else {"mode": "wb"}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open(**options) as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            (commit or Path.replace)(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise build_write_error(path, error) from error


def build_write_error(path: Path, error: OSError) -> UserError:
    message = f"{path}: cannot be written ({error.strerror})."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return DiskFullError(
            f"{message} Earlier results are intact. Free some space, and run it again."
        )
    return UserError(message)


def remove_temporary_files(directories: Iterable[Path]) -> None:
    """Delete a killed process's temporary files. ``directories`` must have no other writer."""
    for directory in set(directories):
        for path in directory.glob(".*.partial"):
            if TEMPORARY_NAME.fullmatch(path.name):
                path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with open_atomic(path, text=True) as file:
        file.write(text)


def write_json(path: Path, content: object) -> None:
    write_text(path, format_json(content))


def format_json(content: object) -> str:
    """Return ``content`` as indented JSON, with each list of numbers on one line."""
    text = json.dumps(content, indent=4, ensure_ascii=True, allow_nan=False)
    numbers = r"\[\n[-+.,e\d\s]+\]"  # Only outside strings does a line break follow a bracket.
    return re.sub(numbers, lambda match: json.dumps(json.loads(match[0])), text) + "\n"
