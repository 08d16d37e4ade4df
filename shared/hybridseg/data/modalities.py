"""Grouping image files whose paths differ only in a modality, as BraTS's do, into channels."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from hybridseg.data import naming
from hybridseg.data.channel_names import canonicalize_name
from hybridseg.data.files import get_stem
from hybridseg.data.label_pairs import find_label_matches
from hybridseg.errors import UserError, format_list

ModalityGroup = dict[str, Path]
"""The file of each channel, by the channel's name and in channel order."""

_MODALITY = re.compile(naming.MODALITY.pattern, re.IGNORECASE)


def group_modalities(files: Iterable[Path]) -> dict[Path, ModalityGroup]:
    """Return the groups of two or more files in alphabetical order of their modalities.

    The key is the path without the modality, as ``p1/p1.nii`` for ``p1/p1_t1.nii``.
    """
    members = defaultdict(list)
    for file in files:
        if words := _MODALITY.findall(file.as_posix()):
            members[_remove_word(file, words[-1])].append((canonicalize_name(words[-1]), file))
    return {
        path: {name.upper(): file for name, file in sorted(group)}
        for path, group in members.items()
        if 1 < len(group) == len(dict(group))
    }


def find_channel_groups(
    root: Path, images: Mapping[Path, Path], labels: Mapping[Path, Path], declared: Sequence[str]
) -> list[ModalityGroup]:
    """Return the modality groups that are one case each, because a label belongs to a whole group.

    Args:
        images, labels: map each file to the relative path that it pairs by.
        declared: the channel names in ``dataset.json``, which set the order.

    Raises:
        UserError: the groups have different modalities, or others than ``declared``.
    """
    if not (groups := list(group_modalities(images).values())):
        return []
    matched = {frozenset(match.images) for match in find_label_matches(images, labels).values()}
    labeled = [group for group in groups if frozenset(group.values()) in matched]
    if not labeled:
        return []
    # A case with only one of the modalities is no group, and must not pass for a complete one.
    grouped = {file for group in groups for file in group.values()}
    labeled += [
        {canonicalize_name(word).upper(): file}
        for (file, *others) in sorted(map(sorted, matched))
        if not others and file not in grouped
        for word in _MODALITY.findall(file.as_posix())[-1:]
    ]
    expected = max((list(group) for group in labeled), key=len)
    if declared:
        expected = [canonicalize_name(name).upper() for name in declared]
    if conflicts := [
        f"{min(group.values())}: {', '.join(group)}"
        for group in labeled
        if sorted(group) != sorted(expected)
    ]:
        heading = (
            f"{root}: each case needs the channels {', '.join(expected)}"
            f"{', which dataset.json declares' * bool(declared)}. To select files, give a data "
            "list as --dataset_dir. These cases have other channels"
        )
        raise UserError(format_list(heading, conflicts))
    return [
        {name: group[name] for name in expected}
        for group in groups
        if sorted(group) == sorted(expected)
        if not any(frozenset([file]) in matched for file in group.values())
    ]


def _remove_word(file: Path, word: str) -> Path:
    """Return ``file`` without ``word``. If that empties its stem, it takes its directory's name."""
    pattern = naming.compile_words(rf"{re.escape(word)}(?![a-z])").pattern
    names = [*file.parts[:-1], get_stem(file)]
    *parents, stem = (
        re.sub(rf"^{pattern}{naming.SEPARATOR}*|{naming.SEPARATOR}*{pattern}", "", name)
        for name in names
    )
    parent = Path(*parents)
    return parent / f"{stem or parent.name or 'image'}{file.name[len(get_stem(file)) :]}"
