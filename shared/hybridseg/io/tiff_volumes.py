"""Reading TIFF stacks as volumes, with the voxel size from nnU-Net's spacing file or the TIFF."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from hybridseg.errors import UserError
from hybridseg.io.geometry import LPS_TO_RAS, Geometry, Volume, format_size
from hybridseg.io.json_file import read_description
from hybridseg.io.limits import require_volume_size
from hybridseg.io.reading import translate_read_errors
from hybridseg.io.tiff import has_trailing_channels, require_complete_pages

SUFFIXES = (".tif", ".tiff")
SOURCE = "TIFF"
MAX_INFERRED_CHANNELS = 4
MM_PER_UNIT = {"nm": 1e-6, "um": 1e-3, "micron": 1e-3, "microns": 1e-3, "mm": 1.0, "cm": 10.0}
_UNDECLARED_AXES = "QI"  # tifffile's codes for an unknown axis and a sequence of pages.

Spacing = tuple[float, ...]
"""The voxel size in mm along x, y and z."""


def has_tiff_suffix(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def is_tiff_volume(path: Path) -> bool:
    """Return whether ``path`` is a TIFF with several slices. An unreadable file is not."""
    if not has_tiff_suffix(path) or not path.is_file():
        return False
    status = path.stat()
    axes = _read_axes(path, status.st_mtime_ns, status.st_size)
    # Some writers store a stack of 3 or 4 slices as the planes of an RGB image.
    return bool(set(axes) & {"Z", *_UNDECLARED_AXES}) or (
        axes == "SYX" and find_spacing_file(path) is not None
    )


def find_spacing_file(path: Path) -> Path | None:
    """Return nnU-Net's ``a.json`` for ``a.tif`` or ``a_0000.tif``, if it states a spacing."""
    stems = dict.fromkeys((path.stem, re.sub(r"_\d{4}$", "", path.stem)))
    for stem, suffix in product(stems, (".json", ".JSON")):
        if (candidate := path.with_name(stem + suffix)).is_file():
            with translate_read_errors(candidate):
                if b"spacing" in candidate.read_bytes().replace(b"\0", b"").lower():
                    return candidate
    return None


def list_spacing_files(root: Path, files: Iterable[Path]) -> set[Path]:
    """Return the spacing files of the TIFF stacks among ``files``, relative to ``root``."""
    stacks = (file for file in files if is_tiff_volume(root / file))
    return {
        file.with_name(path.name) for file in stacks if (path := find_spacing_file(root / file))
    }


def build_stack_error(path: Path, conflict: str) -> UserError:
    """Return the error for a stack whose pages may be meant as the channels of a 2D image."""
    return UserError(
        f"{path}: has several pages, which are read as the slices of a volume, but {conflict}. If "
        "they are channels, save them with the axes CYX, as OME-TIFF or an ImageJ hyperstack."
    )


def read_tiff_volume(path: Path) -> Volume:
    """Read a stack as (channel, x, y, z). Its directions are placeholders, as in ITK."""
    import tifffile

    with translate_read_errors(path), tifffile.TiffFile(path) as file:
        if _is_truncated_stack(file):
            raise EOFError("some of its pages are missing")
        stacks, axes, shape = _select_stacks(file)
        require_volume_size(path, shape)
        order, warnings = _get_axis_order(axes, shape, path)
        for stack in stacks:
            require_complete_pages(stack, file, path)
        arrays = [stack.asarray() for stack in stacks]
        values = (arrays[0] if len(arrays) == 1 else np.stack(arrays)).reshape(shape)
        spacing = _read_spacing_file(path) or _read_stored_spacing(file)
    values = values.transpose(order)
    values = values.reshape(-1, *values.shape[-3:])
    values = values.astype(np.uint8) if values.dtype == bool else values
    if values.dtype.kind not in "iuf":
        raise UserError(f"{path}: has samples of type {values.dtype}, which is not supported.")
    affine = LPS_TO_RAS @ np.diag([*(spacing or (1, 1, 1)), 1])
    geometry = Geometry(
        values.shape[1:], affine, source=SOURCE, has_spacing=bool(spacing), has_orientation=False
    )
    return Volume(values, geometry, [*geometry.warnings, *warnings])


def adopt_scan_geometry(mask: Volume, scan: Geometry) -> Volume:
    """Put a TIFF mask on the grid of a TIFF scan of its shape, unless both state a voxel size."""
    grid = mask.geometry
    is_same_grid = grid.source == scan.source == SOURCE and grid.shape == scan.shape
    if not is_same_grid or (grid.has_spacing and scan.has_spacing):
        return mask
    return Volume(mask.values, scan, [note for note in mask.notes if note not in grid.warnings])


@lru_cache(maxsize=2**16)
def _read_axes(path: Path, modified_ns: int, byte_count: int) -> str:
    """Return the axes that are longer than 1. The last two arguments are only cache keys."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as file:
            if _is_truncated_stack(file):
                return "ZYX"  # So that it is refused, and its first page is not read as an image.
            _, axes, shape = _select_stacks(file)
    except Exception:  # Reading it as a 2D image reports the cause.
        return ""
    return "YXC" if has_trailing_channels(axes, shape) else axes


def _is_truncated_stack(file: Any) -> bool:
    """Return whether pages are missing, in which case tifffile returns only the others."""
    page_count, first = len(file.pages), file.pages.first
    if metadata := file.imagej_metadata:
        plane_count = max(metadata.get("images", 1), metadata.get("slices", 1))
        return plane_count > 1 and file.series[0].size * first.samplesperpixel < (
            plane_count * first.size
        )
    file.filehandle.seek(file.pages.next_page_offset)
    has_next_page = any(file.filehandle.read(file.tiff.offsetsize))
    return has_next_page and (page_count > 1 or file.is_shaped or file.is_ome)


def _select_stacks(file: Any) -> tuple[list[Any], str, tuple[int, ...]]:
    """Return the series that form the volume, and its axes and shape without axes of size 1."""
    stacks = [series for series in file.series if not series.keyframe.is_reduced]
    first = stacks[0]
    sizes = [(a, n) for a, n in zip(first.axes, first.shape, strict=True) if n > 1 or a in "YX"]
    if len(stacks) > 1:  # Slices that were appended one at a time are a series each.
        layouts = {(series.shape, series.dtype) for series in stacks}
        if file.is_ome or len(layouts) > 1 or not {axis for axis, _ in sizes} <= set("YXS"):
            raise ValueError("it contains several unrelated images")
        sizes.insert(0, ("I", len(stacks)))
    return stacks, "".join(axis for axis, _ in sizes), tuple(size for _, size in sizes)


def _get_axis_order(axes: str, shape: tuple[int, ...], path: Path) -> tuple[list[int], list[str]]:
    """Return the permutation to (channels..., x, y, z), and a warning if it is inferred."""
    warnings = []
    spatial = [i for i, axis in enumerate(axes) if axis not in "CS" or axes == "SYX"]
    if len(spatial) == len(axes) == 4 and set(axes[:2]) <= set(_UNDECLARED_AXES):
        short_axes = [axis for axis in spatial if shape[axis] <= MAX_INFERRED_CHANNELS]
        if len(short_axes) == 1:
            spatial.remove(short_axes[0])
            warnings.append("The TIFF declares no axes, so its shortest axis is read as channels.")
    if len(spatial) != 3 or "T" in axes:
        raise UserError(
            f"{path}: has axes {axes} of size {format_size(shape)}, and more than one could be the "
            "slices or the channels. Save it with the axes ZYX or ZCYX, as OME-TIFF or an ImageJ "
            "hyperstack, or save a file for each channel: a_0000.tif, a_0001.tif."
        )
    return [axis for axis in range(len(axes)) if axis not in spatial] + spatial[::-1], warnings


def _read_spacing_file(path: Path) -> Spacing | None:
    if (source := find_spacing_file(path)) is None:
        return None
    if (stated := read_description(source).get("spacing")) is None:
        return None
    try:
        spacing = tuple(map(float, stated if isinstance(stated, list) else ()))
    except ValueError, TypeError:
        spacing = ()
    if not _is_valid_spacing(spacing):
        raise UserError(
            f'{source}: "spacing" must be three numbers above 0, for slices, rows and columns, as '
            f"in [2.5, 0.8, 0.8], not {stated}."
        )
    return spacing[::-1]


def _read_stored_spacing(file: Any) -> Spacing | None:
    """Return the voxel size in the metadata of OME-TIFF or ImageJ, if it has all axes and units."""
    import tifffile

    if file.is_ome:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        sizes = [pixels.get(f"PhysicalSize{axis}", 0) for axis in "XYZ"]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "XYZ"]
    elif metadata := file.imagej_metadata:
        # ImageJ omits a slice step of 1 unit.
        sizes = [*(r and 1 / r for r in file.pages.first.resolution), metadata.get("spacing", 1)]
        units = [metadata.get(f"{axis}unit", metadata.get("unit")) for axis in ("x", "y", "z")]
    else:
        return None
    names = (re.sub(r"[\u00b5\u03bc]|\\u00[bB]5", "u", str(unit)) for unit in units)
    spacing = tuple(abs(size) * MM_PER_UNIT.get(n, 0) for size, n in zip(sizes, names, strict=True))
    return spacing if _is_valid_spacing(spacing) else None


def _is_valid_spacing(spacing: Spacing) -> bool:
    return len(spacing) == 3 and all(0 < size < math.inf for size in spacing)
