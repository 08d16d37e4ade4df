"""Reading the label of a DICOM series from a directory with one 2D mask for each slice."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from hybridseg.errors import UserError
from hybridseg.io import dicom, photos
from hybridseg.io.dicom_plane import Plane
from hybridseg.io.dicom_stack import is_slice, read_stack
from hybridseg.io.directory_entries import is_system_name
from hybridseg.io.geometry import format_size
from hybridseg.io.limits import require_volume_size
from hybridseg.io.stored_mask import StoredMask, list_unique_values, read_stored_mask

SLICE_ORDER_KEY = "slice_order"


def _split_numbers(name: str) -> list[Any]:
    """Return a sort key by which ``a2`` precedes ``a10``."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]


SLICE_ORDERS: dict[str, Callable[[int, Plane], Any]] = {
    "position": lambda index, _: index,
    "reverse_position": lambda index, _: -index,
    "instance_number": lambda _, plane: (int(plane.header.get("InstanceNumber") or 0), plane.frame),
    "file_name": lambda _, plane: (_split_numbers(plane.path.name.casefold()), plane.frame),
}
"""The sort key of each order, given a slice's index by ascending position, and the slice."""


def list_slice_masks(directory: Path) -> list[Path]:
    """Return the 2D image files in ``directory``, with the numbers in their names ascending."""
    files = (file for file in directory.iterdir() if not is_system_name(file.name))
    masks = (file for file in files if file.name.lower().endswith(photos.SUFFIXES))
    return sorted(masks, key=lambda file: _split_numbers(file.name.casefold()))


def is_slice_mask_directory(path: Path, image: Path | None = None) -> bool:
    """Return whether the label ``path`` consists of 2D masks, which may be among the slices."""
    if not path.is_dir() or not list_slice_masks(path):
        return False
    return path == image or not any(map(is_slice, path.iterdir()))


def stack_masks(files: list[Path]) -> StoredMask:
    """Read ``files`` as the slices of one (x, y, z) mask."""
    masks = [read_stored_mask(files[0])]
    require_volume_size(files[0].parent, (*masks[0].values.shape, len(files)))
    for file in files[1:]:
        masks.append(mask := read_stored_mask(file))
        if mask.values.shape != masks[0].values.shape:
            raise UserError(
                f"{file}: is {format_size(mask.values.shape)}, but {files[0].name} is "
                f"{format_size(masks[0].values.shape)}."
            )
    drawn = [mask for mask in masks if mask.palette is not None or mask.values.any()]
    palette = _merge_palettes(masks) if any(m.palette is not None for m in drawn) else None
    slices = [mask.get_levels() if palette is None else mask.values for mask in masks]
    return StoredMask(
        np.stack([values.T for values in slices]).T,
        palette,
        lossy=any(mask.lossy for mask in masks),
        exact=all(mask.exact for mask in drawn),
    )


def _merge_palettes(masks: list[StoredMask]) -> Any:
    """Return one palette for all ``masks``, or None if an index has several colors."""
    palette = next(mask.palette for mask in masks if mask.palette is not None).astype(np.int32)
    levels: dict[int, int] = {}
    for mask in masks:
        for index in list_unique_values(mask.values):
            level = index if mask.palette is None else int(mask.palette[index])
            if index >= len(palette) or levels.setdefault(index, level) != level:
                return None
    palette[list(levels)] = list(levels.values())
    return palette


def read_slice_masks(directory: Path, series: Path, slice_order: str | None) -> StoredMask:
    """Return the masks in ``directory``, ordered as the acquired slices of ``series``.

    Args:
        slice_order: a key of ``SLICE_ORDERS``, in which the masks are numbered. If it is None, the
            masks must be named after the slices, or all plausible orders must agree.
    """
    if not series.is_dir() and not dicom.is_dicom(series):
        raise UserError(
            f"{directory}: holds 2D masks, which can label only a DICOM series, and {series.name} "
            "is not one. Save the label as a volume."
        )
    phases, files = read_stack(series).phases, list_slice_masks(directory)
    if len(files) != len(phases[0]):
        raise UserError(
            f"{directory}: has {len(files)} masks, but {series.name} has {len(phases[0])} slices. "
            "Each slice needs exactly one mask, even if that is empty."
        )
    if not slice_order:
        for planes in phases:
            if matched := _match_by_name(files, planes):
                return stack_masks(matched)
    order = _find_order(phases[0], slice_order, directory)
    return stack_masks([files[rank] for rank in np.argsort(order)])


def _match_by_name(files: list[Path], planes: list[Plane]) -> list[Path] | None:
    """Return each plane's mask if the masks have the numbers of the slices' names or UIDs."""

    def list_numbers(name: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", name)))

    stems = [p.path.name if dicom.has_no_suffix(p.path) else p.path.stem for p in planes]
    uids = [str(plane.header.get("SOPInstanceUID")) for plane in planes]
    for names in (stems, uids):
        if all(matches := [[f for f in files if f.stem.startswith(name)] for name in names]):
            shortest = [min(candidates, key=lambda f: len(f.name)) for candidates in matches]
            is_exact = all(
                not file.stem[len(name) :][:1].isdigit()
                for file, name in zip(shortest, names, strict=True)
            )
            if is_exact and len(set(shortest)) == len(files):
                return shortest
    by_number = {list_numbers(file.stem)[-1:]: file for file in files}
    numbers = [list_numbers(stem)[-1:] for stem in stems]
    is_bijection = len(by_number) == len(files) and by_number.keys() == set(numbers)
    return [by_number[number] for number in numbers] if is_bijection else None


def _find_order(planes: list[Plane], slice_order: str | None, directory: Path) -> tuple[int, ...]:
    """Return the index of the slice that each mask belongs to."""
    orders = {
        name: tuple(sorted(range(len(planes)), key=lambda index: get_key(index, planes[index])))
        for name, get_key in SLICE_ORDERS.items()
    }
    if slice_order:
        return orders[slice_order]
    if orders["position"] == orders["instance_number"] == orders["file_name"]:
        return orders["position"]
    choices = '", "'.join(SLICE_ORDERS)
    raise UserError(
        f"{directory}: its masks are not named after the slices, whose orders by position, "
        f'InstanceNumber and file name differ. Set "{SLICE_ORDER_KEY}" in dataset.json to the '
        f'order in which the masks are numbered: one of "{choices}".'
    )
