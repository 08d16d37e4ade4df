"""Names for new files that are unused and within the file system's length limit."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

MAX_NAME_BYTES = 255  # ext4, XFS and Btrfs count bytes; NTFS and APFS allow at least as much.
PREFIX_BYTES, SUFFIX_BYTES = 180, 60


def shorten_name(path: Path) -> Path:
    """Replace the middle of a name longer than ``MAX_NAME_BYTES`` with a digest of that name."""
    if len(encoded := os.fsencode(path.name)) <= MAX_NAME_BYTES:
        return path
    prefix = encoded[:PREFIX_BYTES].decode(errors="ignore")
    suffix = encoded[-SUFFIX_BYTES:].decode(errors="ignore")
    return path.with_name(f"{prefix}~{hashlib.sha256(encoded).hexdigest()[:12]}~{suffix}")


def find_free_path(directory: Path, names: Iterable[str]) -> Path:
    """Return the path of the first of ``names`` that does not exist in ``directory``."""
    paths = (shorten_name(directory / name) for name in names)
    return next(path for path in paths if not path.exists(follow_symlinks=False))
