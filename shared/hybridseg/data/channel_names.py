"""Reading the channel names that a ``dataset.json`` or a data list declares."""

import re
from collections.abc import Sequence
from pathlib import Path

from hybridseg.data.case import Case, get_image_paths
from hybridseg.data.data_lists import DESCRIPTION, is_data_list
from hybridseg.io.directory_entries import require_no_dangling_symlink
from hybridseg.io.json_file import read_description
from hybridseg.io.reading import translate_read_errors

CONFIG_PREFIXES = ("%", "$", "@")
"""MONAI parses a string with one of these prefixes as a macro, an expression or a reference."""
MAX_PARENT_LEVELS = 2
"""The distance from ``DATA/test/images`` to ``DATA/dataset.json``."""
# Common spellings, such as those of the Decathlon and BraTS, in lower case and without separators.
CONTRASTS = {
    "ct": (),
    "pet": ("pt", "suv"),
    "adc": (),
    "dwi": (),
    "t1": ("t1w", "t1n", "t1weighted"),
    "t1ce": ("t1c", "t1gd", "t1wce", "t1post"),
    "t2": ("t2w", "t2weighted"),
    "flair": ("t2f", "t2flair"),
}
COLORS = {"red": ("r",), "green": ("g",), "blue": ("b",)}
_ALIASES = {alias: name for name, aliases in (CONTRASTS | COLORS).items() for alias in aliases}


def canonicalize_name(name: str) -> str:
    """Drop case, separators and known spelling differences, so that ``T1_gd`` equals ``t1ce``."""
    compact = re.sub(r"[\s_.:#()-]", "", name.casefold())
    return _ALIASES.get(compact, compact)


def read_channel_names(path: Path) -> list[str]:
    """Return the names under ``channel_names`` or ``modality``, in channel order.

    Whitespace is stripped. A name with a MONAI config prefix is parenthesized, as in ``(%fat)``,
    because a run stores it in ``metadata.json``, which MONAI parses as config.
    """
    content = read_description(path)
    declared = content.get("channel_names") or content.get("modality") or []
    if isinstance(declared, dict):
        keys = [key for key in declared if key.strip().isdecimal()] or list(declared)
        declared = [declared[key] for key in sorted(keys, key=lambda key: key.strip().zfill(9))]
    values = declared if isinstance(declared, list) else [declared]
    names = ["" if value is None else str(value).strip() for value in values]
    return [f"({name})" if name.startswith(CONFIG_PREFIXES) else name for name in names]


def find_channel_names(
    dataset_dir: str | Path, cases: Sequence[Case] = ()
) -> dict[Path, list[str]]:
    """Return the channel names declared for an input, keyed by the file that declares them.

    A data list's own names take precedence. Otherwise the ``dataset.json`` nearest to each image
    applies, up to ``MAX_PARENT_LEVELS`` above ``dataset_dir``. The result has several entries only
    if ``dataset_dir`` contains several data sets, and none if no names are declared.

    Args:
        dataset_dir: an image, a directory or a data list.
        cases: its cases. Without them, subdirectories of ``dataset_dir`` are not searched.
    """
    path = Path(dataset_dir).absolute()
    if is_data_list(path) and (names := read_channel_names(path)):
        return {path: names}
    root = path if path.is_dir() else path.parent
    search_root = [root, *root.parents][: MAX_PARENT_LEVELS + 1][-1]
    declarations, visited = {}, set()
    for start in {get_image_paths(case)[0].absolute().parent for case in cases} or {root}:
        for directory in (start, *start.parents):
            if directory in visited or not directory.is_relative_to(search_root):
                break
            visited.add(directory)
            description = directory / DESCRIPTION
            if _has_channel_key(description) and (names := read_channel_names(description)):
                declarations[description] = names
                break
    return dict(sorted(declarations.items()))


def _has_channel_key(path: Path) -> bool:
    """Search the raw text, so that another program's ``dataset.json`` is never parsed."""
    if not path.is_file():
        require_no_dangling_symlink(path)
        return False
    with translate_read_errors(path):
        text = path.read_bytes().replace(b"\0", b"")  # The padding of UTF-16.
    return bool(re.search(rb"(?i)channel_names|modality", text))
