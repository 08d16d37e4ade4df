"""Resolving the paths of a data list, with each directory listed at most once."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from hybridseg.data.files import get_stem, group_channels
from hybridseg.data.naming import normalize_name


class PathResolver:
    """Finds files relative to ``root`` whose names differ in case or Unicode form from a list's."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._entries: dict[Path, dict[str, list[Path]]] = {}
        self._channel_groups: dict[Path, dict[Path, list[Path]]] = {}

    def resolve(self, name: str) -> Path:
        """Return ``root / name``, or the only existing path that is equal to it when normalized."""
        if (path := self._root / name).exists() or Path(name).is_absolute():
            return path
        matches = [self._root]
        for part in Path(name).parts:
            matches = [
                entry
                for directory in matches
                for entry in (
                    [directory / part]
                    if part == ".."
                    else self._get_entries(directory).get(normalize_name(part), [])
                )
            ]
        return matches[0] if len(matches) == 1 else path

    def find_channel_files(self, image: Path) -> list[Path]:
        """Return ``a_0000.nii``, ``a_0001.nii`` and so on for ``a.nii``, or an empty list."""
        if (directory := image.parent) not in self._channel_groups:
            files = [file for group in self._get_entries(directory).values() for file in group]
            self._channel_groups[directory] = {group[0]: group for group in group_channels(files)}
        first = directory / f"{get_stem(image)}_0000{image.name.removeprefix(get_stem(image))}"
        return self._channel_groups[directory].get(first, [])

    def _get_entries(self, directory: Path) -> dict[str, list[Path]]:
        if directory not in self._entries:
            self._entries[directory] = defaultdict(list)
            with suppress(OSError):  # The entry is then reported as missing.
                for entry in directory.iterdir():
                    self._entries[directory][normalize_name(entry.name)].append(entry)
        return self._entries[directory]
