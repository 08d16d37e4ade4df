"""Reading 2D DICOM images and cine loops, as ultrasound scanners and cameras write them.

Arrays are indexed (channel, x, y), with a loop's frames last. The only tags that this module
returns are the pixel spacing and BurnedInAnnotation.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hybridseg.errors import UserError
from hybridseg.io import dicom
from hybridseg.io.byte_range import to_byte_range
from hybridseg.io.dicom import Content
from hybridseg.io.dicom_values import apply_palette, fill_padding, find_padding, to_modality_units
from hybridseg.io.limits import require_image_size, require_volume_size
from hybridseg.io.raster import Image2D, to_network_dtype
from hybridseg.io.reading import translate_read_errors

SPATIAL_FORMAT_2D, UNIT_CENTIMETERS = 1, 3  # The codes in an ultrasound region.


def read_dicom(path: Path) -> Image2D:
    """Return a 2D image or a cine loop: gray in modality units, or RGB."""
    with translate_read_errors(path):
        dataset, frames = _open_frames(path)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            frames = (apply_palette(frame, dataset) for frame in frames)
        stored = _stack_frames(frames, _count_images(dataset))
        values, display = _convert_gray(stored, dataset) if stored.ndim == 3 else (stored, stored)
        pixel_mm = _get_pixel_spacing(dataset)
    values = to_network_dtype(values, path)
    values = values if len(values) > 1 else values[0]
    display = to_byte_range(display).reshape(values.shape) if values.dtype != np.uint8 else values
    return Image2D.from_samples(values, display)._replace(
        pixel_mm=pixel_mm, has_burned_in_annotation=dicom.has_burned_in_annotation(dataset)
    )


def read_stored(path: Path) -> Image.Image:
    """Return the stored values of a single frame, which in a mask are class ids."""
    with translate_read_errors(path):
        dataset, frames = _open_frames(path)
        if _count_images(dataset) > 1:
            raise UserError(f"{path}: has several frames; save each as its own file.")
        return Image.fromarray(next(frames))


def _open_frames(path: Path) -> tuple[Any, Iterator[NDArray]]:
    content = dicom.classify_header(header := dicom.read_dataset(path))
    if content not in (Content.IMAGE_2D, Content.LOOP) and not dicom.is_localizer(header):
        raise UserError(f"{path}: {dicom.explain_content(header)}.")
    require_image_size(path, shape := (header.Columns, header.Rows))
    if dicom.is_tiled(header):
        _require_full_tiling(path, header)
    elif dicom.count_frames(header) > 1:
        require_volume_size(path, (*shape, dicom.count_frames(header)))
    dataset = dicom.read_dataset(path, pixels=True)
    frames = dicom.decode_frames(path, dataset)
    return dataset, iter([_join_tiles(frames, dataset)]) if dicom.is_tiled(header) else frames


def _count_images(header: Any) -> int:
    return 1 if dicom.is_tiled(header) else dicom.count_frames(header)


def _stack_frames(frames: Iterable[NDArray], frame_count: int) -> NDArray:
    stack = np.empty(0)
    for index, frame in enumerate(frames):
        if index == 0:
            stack = np.empty((frame_count, *frame.shape), frame.dtype.newbyteorder("="))
        stack[index] = frame
    return stack


def _convert_gray(stored: NDArray, dataset: Any) -> tuple[NDArray, NDArray]:
    """Return frames in modality units, and before rescaling, both with a channel axis."""
    values = np.stack([to_modality_units(f, dataset, index) for index, f in enumerate(stored)])
    masks = [find_padding(frame, dataset) for frame in stored]
    unscaled = dicom.invert_monochrome1(stored, dataset)
    for frames in (values, unscaled):
        fill_padding(frames, masks)
    return values[..., None], unscaled[..., None]


def _get_tile_grid(header: Any) -> tuple[int, int]:
    """Return the number of tile rows and of tile columns."""
    return (
        math.ceil(header.TotalPixelMatrixRows / header.Rows),
        math.ceil(header.TotalPixelMatrixColumns / header.Columns),
    )


def _require_full_tiling(path: Path, header: Any) -> None:
    require_image_size(path, (header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows))
    tile_count = math.prod(_get_tile_grid(header))
    is_ordered = tile_count == 1 or header.get("DimensionOrganizationType") == "TILED_FULL"
    if not is_ordered or dicom.count_frames(header) != tile_count:
        raise UserError(
            f"{path}: is a slide whose tiles are sparse, in several files, or of several focal "
            "planes or optical paths, which is not supported. Export a region as TIFF."
        )


def _join_tiles(tiles: Iterable[NDArray], header: Any) -> NDArray:
    """Return the total pixel matrix of TILED_FULL ``tiles``, which come row by row."""
    grid = _get_tile_grid(header)
    stack = _stack_frames(tiles, math.prod(grid))
    joined = stack.reshape(*grid, *stack.shape[1:]).swapaxes(1, 2)
    joined = joined.reshape(grid[0] * header.Rows, grid[1] * header.Columns, *stack.shape[3:])
    return joined[: header.TotalPixelMatrixRows, : header.TotalPixelMatrixColumns]


def _get_pixel_spacing(dataset: Any) -> tuple[float, float] | None:
    """Return (width, height) in mm. Ultrasound regions must lie inside the image and agree."""
    planes = [
        region
        for region in dataset.get("SequenceOfUltrasoundRegions") or []
        if region.get("RegionSpatialFormat") == SPATIAL_FORMAT_2D
        and region.get("PhysicalUnitsXDirection") == UNIT_CENTIMETERS
    ]
    scales: set[tuple[float, ...]]
    scales = {tuple(10 * abs(r.get(f"PhysicalDelta{a}") or 0) for a in "XY") for r in planes}
    limits = {"RegionLocationMaxX1": dataset.Columns, "RegionLocationMaxY1": dataset.Rows}
    if any((r.get(tag) or 0) > size for r in planes for tag, size in limits.items()):
        return None  # The image was resized after the scanner described it.
    measures = dicom.get_functional_group(dataset, 0, "PixelMeasuresSequence")
    if not planes and measures.get("PixelSpacing") and measures["PixelSpacing"].VM == 2:
        scales = {(float(measures.PixelSpacing[1]), float(measures.PixelSpacing[0]))}
    if len(scales) != 1 or not all(0 < size < np.inf for size in min(scales)):
        return None
    width, height = min(scales)
    return width, height
