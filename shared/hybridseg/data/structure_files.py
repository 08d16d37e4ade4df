"""Finding the masks of images that have one mask file for each structure."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from hybridseg.data import naming
from hybridseg.data.class_names import is_placeholder
from hybridseg.data.file_roles import find_role_directory
from hybridseg.data.files import get_stem
from hybridseg.data.label_pairs import PairingOptions, find_label_matches
from hybridseg.data.matching import Match
from hybridseg.errors import UserError

_LABEL_WORD = naming.ROLE_PATTERNS[naming.Role.LABEL]
_RATER_WORD = naming.compile_words(r"raters?|readers?|observers?|annotators?|experts?|copy")


def find_structure_masks(
    images: Mapping[Path, Path], masks: Mapping[Path, Path], options: PairingOptions
) -> dict[Path, dict[str, Path]]:
    """Return each image's masks by structure name, or nothing if they are ordinary labels.

    Unless ``options`` decide, every image needs a directory of masks with anatomical names, as
    TotalSegmentator writes. ``images`` and ``masks`` map each file to the path that it pairs by.
    """
    is_declared = options.structure_masks is True
    if not is_declared and (options.structure_masks is False or options.merge_labels):
        return {}
    if not is_declared and len({path.name for path in masks.values()}) == len(masks) <= len(images):
        return {}  # The usual case, which needs no matching.
    matches = find_label_matches(images, masks)
    names = {mask: _get_structure_name(mask, match) for mask, match in matches.items()}
    if is_declared:  # As in masks/liver/a.png.
        nested = {m: p.parent.parent / p.name for m, p in masks.items() if m not in matches}
        nested_matches = find_label_matches(images, nested)
        names |= {mask: _clean_name(mask.parent.name) for mask in nested_matches}
        matches |= nested_matches
    elif len({*names.values()}) < 2 or not all(
        match.affix.startswith("/") and _is_structure_name(names[mask])
        for mask, match in matches.items()
    ):
        return {}
    structures: dict[Path, dict[str, Path]] = defaultdict(dict)
    for mask, match in sorted(matches.items()):
        if len(match.images) > 1:
            raise UserError(f"{mask}: matches both {match.images[0]} and {match.images[1]}.")
        if not names[mask]:
            raise UserError(
                f'{mask}: "structure_masks" is true in dataset.json, but this path names no '
                'structure. Select the others with "label_pattern".'
            )
        if (other := structures[match.images[0]].setdefault(names[mask], mask)) != mask:
            raise UserError(f"{mask} and {other} are both the {names[mask]} of {match.images[0]}.")
    return structures if is_declared or max(map(len, structures.values())) > 1 else {}


def _get_structure_name(mask: Path, match: Match) -> str:
    if match.affix.startswith("/"):
        return _clean_name(get_stem(mask))
    directory = find_role_directory(mask)
    return _clean_name(match.affix) or (directory.parsed.qualifier if directory else "")


def _clean_name(text: str) -> str:
    """Return ``text`` without label words: ``_liver_mask`` gives ``liver``."""
    words = re.split(rf"({naming.SEPARATOR}+)", text)
    return "".join(w for w in words if not _LABEL_WORD.fullmatch(w.casefold())).strip(" ._-")


def _is_structure_name(name: str) -> bool:
    """Return False for the names of raters, slices and instances."""
    is_numbered = is_placeholder(name) or re.search(r"\d{3}|^(slice|frame|instance)\W?_?\d", name)
    return not is_numbered and not _RATER_WORD.search(naming.separate_words(name))
