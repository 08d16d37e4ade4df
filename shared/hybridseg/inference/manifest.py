"""The digests of the tables and reports in an output directory, which protect users' edits."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from hybridseg.data.predictions import STATE_DIRECTORY
from hybridseg.errors import UserError
from hybridseg.io.atomic import open_atomic, write_json
from hybridseg.io.file_names import find_free_path

log = logging.getLogger(__name__)

SIGNATURE_BYTES = 1024


class OutputManifest:
    """Writes the files of one command, and never overwrites content that it did not write.

    An edited file stays in place while the command's own content is unchanged. Otherwise it is
    renamed to ``STEM.backup-N.SUFFIX``, so that the documented name holds the current results.

    Args:
        directory: the output directory.
        command: the name of the command, which owns the files that it writes.

    Example:
        >>> OutputManifest(Path("masks"), "inference").write_text("measurements.csv", "image\\n")
    """

    def __init__(self, directory: Path, command: str) -> None:
        self.directory, self.command = directory, command
        self._path = directory / STATE_DIRECTORY / "manifest.json"

    def require_owned(self, signatures: Mapping[str, str]) -> None:
        """Raise ``UserError`` if one of the named files exists and is not from this command.

        ``signatures`` maps a file name to text near its start. It identifies files that have no
        manifest entry, such as those of an earlier release.
        """
        entries = self._read_entries()
        for name, signature in signatures.items():
            path = self.directory / name
            if not path.is_file() or entries.get(name, {}).get("command") == self.command:
                continue
            with path.open("rb") as file:
                if signature.encode() not in file.read(SIGNATURE_BYTES):
                    raise UserError(
                        f"{path}: is not from this command, and would be replaced. "
                        "Move it, or choose another --output_dir."
                    )

    def is_unedited(self, name: str) -> bool:
        """Return whether the output ``name`` exists, with the content that was last written."""
        path, entry = self.directory / name, self._read_entries().get(name, {})
        return path.is_file() and _hash_file(path) in entry.get("sha256", [])

    @contextmanager
    def open(self, name: str, *, text: bool = False) -> Iterator[IO[Any]]:
        """Open the output with the relative path ``name`` for an atomic write."""
        path = self.directory / name
        with open_atomic(path, text=text, commit=partial(self._commit, name)) as file:
            yield file

    def write_text(self, name: str, text: str) -> None:
        with self.open(name, text=True) as file:
            file.write(text)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self.open(name) as file:
            file.write(content)

    def _commit(self, name: str, temporary_path: Path, path: Path) -> None:
        entries = self._read_entries()
        recorded_digests = entries.get(name, {}).get("sha256", [])
        digests = [_hash_file(temporary_path)]
        if path.is_file() and (current_digest := _hash_file(path)) != digests[0]:
            if current_digest in recorded_digests:
                digests.append(current_digest)  # The file stays unedited if the rename fails.
            elif recorded_digests[:1] == digests:
                log.info(f"{path} was edited, and is left as it is: the results have not changed.")
                return
            else:
                _back_up_file(path)
        write_json(self._path, entries | {name: {"command": self.command, "sha256": digests}})
        temporary_path.replace(path)

    def _read_entries(self) -> dict[str, dict[str, Any]]:
        try:
            return json.loads(self._path.read_bytes())
        except FileNotFoundError, ValueError:
            return {}


def _back_up_file(path: Path) -> None:
    names = (f"{path.stem}.backup-{number}{path.suffix}" for number in count(1))
    backup_path = path.rename(find_free_path(path.parent, names))
    log.warning(f"{path} may hold your edits, so it was renamed to {backup_path.name}.")


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
