"""Inferring which files are images, labels and regions from the names in their paths."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hybridseg.data import naming
from hybridseg.data.files import get_stem
from hybridseg.data.naming import Role, parse_directory_name
from hybridseg.io.images import get_image_stem


@dataclass
class FileRoles:
    """The files of a data set by role, each with the relative path that it pairs by.

    Attributes:
        secondary_labels: the labels whose directory yields to another, as masks/ does to labels/.
        ignored: files that the layout defines but that are not used, such as a second observer's.
    """

    images: dict[Path, Path] = field(default_factory=dict)
    labels: dict[Path, Path] = field(default_factory=dict)
    regions: dict[Path, Path] = field(default_factory=dict)
    secondary_labels: set[Path] = field(default_factory=set)
    ignored: set[Path] = field(default_factory=set)


class RoleDirectory(NamedTuple):
    """The directory that gives the files below it their role."""

    parents: tuple[str, ...]
    name: str

    @property
    def parsed(self) -> naming.DirectoryName:
        return parse_directory_name(self.name)


def find_role_directory(file: Path) -> RoleDirectory | None:
    """Return the outermost parent that names only a role, or else the innermost that names one.

    A modality yields to any other role, so ``ct/masks`` contains labels.
    """
    parents = file.parts[:-1]
    names = list(map(parse_directory_name, parents))
    pure = [depth for depth, name in enumerate(names) if name.is_pure_role]
    pure.sort(key=lambda depth: bool(names[depth].qualifier))
    qualified = [depth for depth, name in enumerate(names) if name.role]
    depth = next(iter(pure or qualified[::-1]), None)
    return None if depth is None else RoleDirectory(parents[:depth], parents[depth])


def infer_roles(files: Sequence[Path]) -> FileRoles:
    """Return the roles of the image files among ``files``, which are relative paths.

    A directory such as ``images``, ``train_masks`` or ``gt`` decides. Where none does, as with a
    directory for each case, the file's own name decides.
    """
    directories = {file: find_role_directory(file) for file in files if get_image_stem(file)}
    role_directories = {directory for directory in directories.values() if directory}
    has_label_directory = any(d.parsed.role is Role.LABEL for d in role_directories)
    name_roles = _infer_name_roles(
        [
            file
            for file, directory in directories.items()
            if not directory or (directory.parsed.role is Role.IMAGE and not has_label_directory)
        ]
    )
    if not any(d.parsed.role is Role.IMAGE for d in role_directories):
        unassigned = [file for file, directory in directories.items() if not directory]
        directories |= _find_unnamed_image_directories(unassigned, role_directories)
    secondary = _find_secondary_directories(role_directories)
    image_parents = {
        d.parents for d in role_directories if d.parsed.role is Role.IMAGE and d.parsed.is_pure_role
    }
    roles = FileRoles()
    by_role = {Role.IMAGE: roles.images, Role.LABEL: roles.labels, Role.REGION: roles.regions}
    files_by_role = defaultdict(list)
    for file, directory in directories.items():
        role = name_roles.get(file) or (directory and directory.parsed.role)
        if role is Role.IMAGE and (
            directory in secondary or (not directory and file.parts[:-1] in image_parents)
        ):
            continue
        if role in by_role:
            files_by_role[role].append(file)
        if role is Role.LABEL and directory in secondary:
            roles.secondary_labels.add(file)
    image_qualifiers, label_qualifiers = (
        {d.parsed.qualifier for file in files_by_role[role] if (d := directories[file])}
        for role in (Role.IMAGE, Role.LABEL)
    )
    shared_qualifiers = image_qualifiers & label_qualifiers
    for role, members in files_by_role.items():
        for file in members:
            by_role[role][file] = _get_pairing_path(file, directories[file], shared_qualifiers)
    is_split = all(map(naming.get_path_split, roles.images))
    if is_split and not any(map(naming.get_path_split, roles.labels)):
        roles.images = _remove_split_directories(roles.images)
    return roles


def get_file_splits(images: Collection[Path]) -> dict[Path, str]:
    """Return the split of each image, given its relative path.

    File names decide only if no directory does and they name a training split and another, as
    ``train_1.bmp`` and ``testA_1.bmp`` do in GlaS.
    """
    splits = {image: naming.get_path_split(image) for image in images}
    if not any(splits.values()) and any("train" in image.name.lower() for image in images):
        by_name = {image: naming.get_split(get_stem(image)) for image in images}
        splits = by_name if "train" in by_name.values() else splits
    return {image: split or "train" for image, split in splits.items()}


def _infer_name_roles(files: Sequence[Path]) -> dict[Path, Role]:
    """Return each file's role by its name, ignoring words that all names have."""
    words = {
        file: [word.strip("0123456789") for word in re.split(r"[\W_]+", _get_words(file))]
        for file in files
    }
    common = set.intersection(*map(set, words.values())) if words else set()
    roles = {}
    for file, file_words in words.items():
        distinct = [word for word in file_words if word.isalpha() and word not in common]
        text = " ".join(distinct)
        matching = (role for role, pattern in naming.ROLE_PATTERNS.items() if pattern.search(text))
        roles[file] = next(matching, Role.IMAGE)
    return roles


def _get_words(file: Path) -> str:
    return naming.separate_words(get_stem(file))


def _find_unnamed_image_directories(
    files: Sequence[Path], role_directories: set[RoleDirectory]
) -> dict[Path, RoleDirectory]:
    """Take the only other directory beside a label directory, such as frames/, for the images'."""
    label_parents = {d.parents for d in role_directories if d.parsed.role is Role.LABEL}
    candidates = {
        file: RoleDirectory(file.parts[:depth], name)
        for file in files
        for depth, name in enumerate(file.parts[:-1])
        if file.parts[:depth] in label_parents
    }
    counts = Counter((d.parents, d.parsed.split) for d in set(candidates.values()))
    return {file: d for file, d in candidates.items() if counts[d.parents, d.parsed.split] == 1}


def _remove_split_directories(images: dict[Path, Path]) -> dict[Path, Path]:
    """Let images/train/a and images/test/b pair with labels/a and labels/b, if that is unique."""
    paths = {
        image: Path(*(name for name in path.parts[:-1] if not naming.get_split(name)), path.name)
        for image, path in images.items()
    }
    is_unique = len({path.parent / get_stem(path) for path in paths.values()}) == len(paths)
    return paths if is_unique else images


def _find_secondary_directories(directories: set[RoleDirectory]) -> set[RoleDirectory]:
    """Return those that have a sibling of the same role and split with a more usual name."""
    siblings = defaultdict(list)
    for directory in directories:
        siblings[directory.parents, directory.parsed.role, directory.parsed.split].append(directory)
    secondary = set()
    for group in siblings.values():
        names = [naming.separate_words(directory.name) for directory in group]
        # Beside gt/ or manual/, masks/ may contain predictions or fields of view.
        preferred = {"images", "labels"} & set(names) or (
            {"masks"} & set(names) if not any(map(naming.REFERENCE.search, names)) else set()
        )
        if preferred:
            secondary |= {d for d, name in zip(group, names, strict=True) if name not in preferred}
    return secondary


def _get_pairing_path(
    file: Path, directory: RoleDirectory | None, shared_qualifiers: set[str]
) -> Path:
    """Return the path by which ``file`` is paired.

    ``benign_images`` pairs only with ``benign_masks``, but ``liver_masks`` with ``images``.
    """
    if directory is None:
        return file
    _, split, qualifier = directory.parsed
    name = " ".join(filter(None, (split, qualifier if qualifier in shared_qualifiers else "")))
    return Path(*directory.parents, name, *file.parts[len(directory.parents) + 1 :])
