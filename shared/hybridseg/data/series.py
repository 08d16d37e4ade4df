"""Listing a directory so that each DICOM series in it counts as one file."""

from itertools import groupby
from pathlib import Path

from hybridseg.data import naming
from hybridseg.data.case import Case, get_image_paths
from hybridseg.io import photos
from hybridseg.io.dicom import Content, classify_file
from hybridseg.io.dicom_stack import is_series_member, is_slice
from hybridseg.io.directory_entries import is_dangling_symlink
from hybridseg.io.images import SERIES, VOLUME


def group_series(root: Path, files: list[Path], image_kind: str | None) -> list[Path]:
    """Return ``files`` with each directory's slices replaced by its name plus ``SERIES``.

    So is a directory with one 2D mask for each slice.
    """
    if image_kind not in (VOLUME, None):
        return files
    listed = []
    for directory, group in groupby(
        sorted(files, key=lambda f: f.parent), lambda file: file.parent
    ):
        entries = list(group)
        if first := next((root / file for file in entries if is_slice(root / file)), None):
            others = [file for file in entries if not _is_in_series(root / file, first)]
            entries = [directory.parent / f"{directory.name}{SERIES}", *others]
        listed += entries
    return sorted(_group_slice_masks(listed))


def is_label_name(name: str) -> bool:
    """Return whether a file or directory name has a label word, or is CHAOS's ``Ground``."""
    words = naming.separate_words(name)
    return words == "ground" or bool(naming.ROLE_PATTERNS[naming.Role.LABEL].search(words))


def _group_slice_masks(files: list[Path]) -> list[Path]:
    """Replace each directory of 2D masks by one entry, if the images are mostly series."""
    series = {get_disk_path(file) for file in files if file.name.endswith(SERIES)}
    images_2d = [f for f in files if series and f.name.lower().endswith(photos.SUFFIXES)]
    masks = {f for f in images_2d if f.parent not in series and any(map(is_label_name, f.parts))}
    masks -= {file for file in masks if len(file.parts) == 1}
    if len(masks) <= 2 * (len(images_2d) - len(masks)):
        return files
    directories = {mask.parent.with_name(f"{mask.parent.name}{SERIES}") for mask in masks}
    return [*directories, *(file for file in files if file not in masks)]


def _is_in_series(path: Path, slice_path: Path) -> bool:
    """Return whether ``path`` belongs to the series of ``slice_path``.

    A multi-frame file is a separate scan. Only large files are opened to check for that.
    """
    if is_dangling_symlink(path):  # It may be a slice, so reading the series fails.
        return True
    if not is_series_member(path):
        return False
    is_large = path.stat().st_size > 1.5 * slice_path.stat().st_size
    return not is_large or classify_file(path) is not Content.VOLUME


def get_disk_path(listed: Path) -> Path:
    return listed.parent / listed.name.removesuffix(SERIES)


def get_listed_name(case: Case) -> Path:
    """Return the case's id as listed, so that a dot in a directory name starts no suffix."""
    return Path(case["id"] + SERIES * get_image_paths(case)[0].is_dir())
