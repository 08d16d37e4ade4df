"""Assigning every label file to its image, or refusing where the assignment is ambiguous."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from hybridseg.data import naming
from hybridseg.data.files import get_stem
from hybridseg.data.matching import ImageIndex, Match
from hybridseg.data.naming import Role, normalize_name
from hybridseg.errors import UserError, format_list
from hybridseg.io.json_file import read_description


@dataclass(frozen=True)
class PairingOptions:
    """The keys of ``dataset.json`` that decide between several masks of one image.

    Attributes:
        label_pattern: a glob pattern. Only masks whose name or relative path matches are labels.
        merge_labels: combine all masks of an image into one label.
        structure_masks: whether each mask is one structure. None infers it from the names.
    """

    label_pattern: str | None = None
    merge_labels: bool = False
    structure_masks: bool | None = None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        content = read_description(path) if path.is_file() else {}
        pattern, merge = content.get("label_pattern"), content.get("merge_labels", False)
        if not isinstance(pattern, str | None) or pattern == "":
            raise UserError(f'{path}: label_pattern must be like "*_rater1.*", not {pattern!r}.')
        if not isinstance(merge, bool):
            raise UserError(f"{path}: merge_labels must be true or false, not {merge!r}.")
        if not isinstance(structures := content.get("structure_masks"), bool | None):
            raise UserError(f"{path}: structure_masks must be true or false, not {structures!r}.")
        return cls(pattern, merge, structures)

    def matches_pattern(self, label: Path) -> bool:
        pattern = normalize_name(self.label_pattern or "*").replace("\\", "/").removeprefix("./")
        return fnmatchcase(normalize_name(label.as_posix()), pattern) or fnmatchcase(
            normalize_name(label.as_posix()), f"*/{pattern}"
        )


def find_label_matches(
    images: Mapping[Path, Path], masks: Mapping[Path, Path], role: Role = Role.LABEL
) -> dict[Path, Match]:
    """Return the match of each mask that has one, except for predictions and previews.

    ``images`` and ``masks`` map each file to the relative path that it pairs by.
    """
    if not masks:
        return {}
    index = ImageIndex(images, naming.REGION_WORDS if role is Role.REGION else "")
    excluded = [naming.ROLE_PATTERNS[other] for other in {Role.DERIVED, Role.REGION} - {role}]
    return {
        mask: match
        for mask, path in masks.items()
        if (match := index.find_match(path))
        if not any(pattern.search(match.affix) for pattern in excluded)
    }


def pair_masks(
    root: Path,
    images: Mapping[Path, Path],
    masks: Mapping[Path, Path],
    options: PairingOptions,
    role: Role = Role.LABEL,
) -> dict[Path, list[Path]]:
    """Return the masks of each image that has any, in the order of their names' lengths.

    An unknown affix, as in ``a_liver``, identifies a label only if all labels share it. Otherwise
    such a file may be the label of a missing image.

    Raises:
        UserError: a mask matches several images, or an image has masks that are not to be merged.
    """
    matches = find_label_matches(images, masks, role)
    _require_one_image_per_mask(root, matches)
    masks_by_image = defaultdict(list)
    for mask, match in matches.items():
        masks_by_image[match.images[0]].append(mask)
    accepts_any_affix = (
        options != PairingOptions() or len({match.affix for match in matches.values()}) == 1
    )
    pairs, conflicts = {}, []
    for image, candidates in masks_by_image.items():
        first, *others = sorted(candidates, key=lambda mask: (len(get_stem(mask)), mask))
        can_merge = role is Role.LABEL and (
            options.merge_labels or _is_numbered_sequence(first, others, matches)
        )
        if others and not can_merge:
            conflicts.append(f"{image} matches {' and '.join(map(str, candidates))}")
        elif accepts_any_affix or not matches[first].affix or matches[first].is_numbered:
            pairs[image] = [first, *others]
    if conflicts:
        advice = (
            '. In dataset.json, set "label_pattern" to select one, as in "*_rater1.*", '
            '"structure_masks": true if each is one structure, or "merge_labels": true to combine '
            "them"
        )
        heading = f"{root}: these images have several masks{advice * (role is Role.LABEL)}"
        raise UserError(format_list(heading, conflicts))
    return pairs


def _is_numbered_sequence(first: Path, others: list[Path], matches: Mapping[Path, Match]) -> bool:
    """Return whether the masks are ``a_mask``, ``a_mask_1`` and so on: one per lesion in BUSI."""
    pattern = rf"{re.escape(normalize_name(get_stem(first)))}_\d+"
    return not matches[first].affix and all(
        matches[mask].is_numbered and re.fullmatch(pattern, normalize_name(get_stem(mask)))
        for mask in others
    )


def _require_one_image_per_mask(root: Path, matches: Mapping[Path, Match]) -> None:
    if conflicts := [
        f"{mask} matches {' and '.join(map(str, match.images[:5]))}"
        for mask, match in matches.items()
        if len(match.images) > 1
    ]:
        heading = (
            f"{root}: these masks match several images. If those are channels, number them "
            "as in a_0000 and a_0001, or give a data list as --dataset_dir"
        )
        raise UserError(format_list(heading, conflicts))
