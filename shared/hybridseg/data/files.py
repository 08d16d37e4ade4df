"""Listing the files below a directory, and parsing their names."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from hybridseg.errors import UserError, format_list
from hybridseg.io.dicom import has_no_suffix
from hybridseg.io.directory_entries import (
    describe_dangling_symlink,
    is_dangling_symlink,
    is_system_name,
    require_no_dangling_symlink,
)
from hybridseg.io.images import get_image_stem

CHANNEL = re.compile(r"(.+)_(\d{4})")
BUNDLE_METADATA = Path("configs/metadata.json")
BUNDLE_DIRECTORIES = ("configs", "models", "docs", "checkpoints", "logs", "hybridseg")


@dataclass
class DirectoryListing:
    """The entries below a directory, as sorted relative paths.

    Attributes:
        files: includes the ``dangling_symlinks``, each of which may also stand for a directory.
    """

    files: list[Path] = field(default_factory=list)
    empty_directories: list[Path] = field(default_factory=list)
    dangling_symlinks: list[Path] = field(default_factory=list)


def require_directory(directory: Path) -> None:
    if not directory.is_dir():
        require_no_dangling_symlink(directory)
        raise UserError(
            f"{directory}: {'is not a folder' if directory.exists() else 'no such folder'}."
        )


def list_directory(root: Path) -> DirectoryListing:
    """List ``root`` recursively, except for system files and the content of runs.

    Symlinks are followed, unless they lead back to a directory above them.
    """
    require_directory(root)
    result = DirectoryListing()
    pending = [(Path(), {path.resolve() for path in (root, *root.parents)}, root.resolve())]
    while pending:
        directory, ancestors, resolved = pending.pop()
        entries = _scan_directory(root / directory)
        if not entries:
            result.empty_directories.append(directory)
        is_bundle = (root / directory / BUNDLE_METADATA).is_file()
        for entry in entries:
            path, is_symlink = directory / entry.name, entry.is_symlink()
            if is_system_name(entry.name) or (is_bundle and entry.name in BUNDLE_DIRECTORIES):
                continue
            if (root / path).is_dir() if is_symlink else entry.is_dir():
                target = (root / path).resolve() if is_symlink else resolved / entry.name
                if target not in ancestors:
                    pending.append((path, ancestors | {target}, target))
                continue
            result.files.append(path)
            if is_symlink and is_dangling_symlink(root / path):
                result.dangling_symlinks.append(path)
    for paths in (result.files, result.empty_directories, result.dangling_symlinks):
        paths.sort()
    return result


def list_files(root: Path) -> list[Path]:
    """Return the files that ``list_directory`` finds. Raise ``UserError`` for dangling symlinks."""
    result = list_directory(root)
    if dangling := [describe_dangling_symlink(root / link) for link in result.dangling_symlinks]:
        heading = f"{root}: data is missing. Fetch or mount these targets, or delete the symlinks"
        raise UserError(format_list(heading, dangling))
    return result.files


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return list(entries)
    except OSError as error:
        raise UserError(f"{directory}: cannot be listed ({error.strerror}).") from error


def get_stem(path: Path) -> str:
    return get_image_stem(path) or (path.name if has_no_suffix(path) else path.stem)


def get_stem_with_format(path: Path) -> str:
    """Return ``a_png`` for ``a.png``, to name a mask where the stem alone is ambiguous."""
    return get_stem(path) + re.sub(r"\W+", "_", path.name[len(get_stem(path)) :]).rstrip("_")


def get_map_name(mask: Path, class_id: int, suffix: str | None = None) -> Path:
    """Return the path of a class's probability map, or for ``class_id`` 0 the uncertainty map."""
    kind = f"probability_{class_id}" if class_id else "uncertainty"
    return mask.with_name(f"{get_stem(mask)}_{kind}{suffix or mask.name[len(get_stem(mask)) :]}")


def group_channels(files: Iterable[Path]) -> list[list[Path]]:
    """Group ``a_0000``, ``a_0001`` and so on, up to the highest number and including gaps."""
    numbered: dict[tuple[Path, str], set[int]] = defaultdict(set)
    for file in files:
        if match := CHANNEL.fullmatch(get_stem(file)):
            numbered[file.with_name(match[1]), file.name[match.end() :]].add(int(match[2]))
    return [
        [base.with_name(f"{base.name}_{n:04}{suffix}") for n in range(max(numbers) + 1)]
        for (base, suffix), numbers in numbered.items()
        if 0 in numbers
    ]


def find_numbered_channels(first: Path) -> list[Path]:
    """Return the channel files that start with the existing ``a_0000``, or an empty list."""
    siblings = first.parent.glob(f"{glob.escape(get_stem(first)[:-4])}*")
    return next((group for group in group_channels(siblings) if group[0] == first), [])
