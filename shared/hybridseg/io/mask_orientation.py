"""Aligning a mask with a 2D image whose EXIF tag rotates or mirrors it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from hybridseg.errors import UserError
from hybridseg.io.masks import is_hybridseg_png
from hybridseg.io.photos import FORMATS, read_photo
from hybridseg.io.raster import Raster

ORIENTATION_KEY = "mask_orientation"
STORED, UPRIGHT = "stored", "upright"
AMBIGUOUS = "ambiguous"
_ROTATED, _TRANSPOSED = range(2, 9), range(5, 9)


def read_exif_orientation(path: Path) -> int | None:
    """Return the orientation tag if it changes the image. Formats without EXIF give None."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation)
    except OSError, SyntaxError, ValueError, Image.DecompressionBombError:
        return None
    return orientation if orientation in _ROTATED else None


def detect_mask_orientation(
    image_path: Path, mask: Path, mask_shape: tuple[int, ...]
) -> str | None:
    """Return the grid that the shape of a mask implies, or None if the mask needs no decision."""
    if (orientation := _get_pending_orientation(image_path, mask)) is None:
        return None
    return _compare_shapes(orientation, mask_shape, read_photo(image_path).shape[1:])


def orient_mask(
    ids: NDArray, mask: Path, image_path: Path, upright_shape: tuple[int, ...], grid: str | None
) -> NDArray:
    """Return ``ids`` on the grid of the upright image.

    Args:
        grid: ``STORED`` or ``UPRIGHT`` as decided for the data set, or None if it is undecided.
    """
    if grid == UPRIGHT or (orientation := _get_pending_orientation(image_path, mask)) is None:
        return ids
    oriented = Raster(ids.T).apply_orientation(orientation).samples.copy().T
    grid = grid or _compare_shapes(orientation, ids.shape, upright_shape)
    if grid == AMBIGUOUS and ids.shape == upright_shape and not np.array_equal(ids, oriented):
        raise UserError(
            f"{mask}: has no EXIF orientation, and {image_path.name} has orientation "
            f"{orientation}, so the mask could be rotated against it. "
            f'Set "{ORIENTATION_KEY}" in a dataset.json beside these masks: "{UPRIGHT}" if they '
            f'were drawn on the photos as a viewer shows them, or "{STORED}" if they were drawn '
            "on the stored pixels."
        )
    return oriented if grid == STORED else ids


def orient_annotation(
    ids: NDArray, path: Path, image_path: Path, upright_shape: tuple[int, ...], grid: str | None
) -> NDArray:
    """Like ``orient_mask``, but the image size in an annotation file never implies ``STORED``.

    Some tools show an image upright, and export the size of its stored pixels.
    """
    if grid is None and ids.shape != upright_shape and read_exif_orientation(image_path):
        raise UserError(
            f"{path}: states the size of {image_path.name} without its EXIF orientation. If the "
            f'shapes refer to the stored pixels, set "{ORIENTATION_KEY}": "{STORED}" in '
            "dataset.json, and check the overlays of verify_dataset."
        )
    return orient_mask(ids, path, image_path, upright_shape, grid)


def _get_pending_orientation(image_path: Path, mask: Path) -> int | None:
    """Return the EXIF orientation of ``image_path`` if ``mask`` may still need it, or else None.

    Masks with their own tag are read upright, and hybridseg writes upright masks.
    """
    orientation = read_exif_orientation(image_path)
    return (
        None
        if not orientation or read_exif_orientation(mask) or is_hybridseg_png(mask)
        else orientation
    )


def _compare_shapes(orientation: int, shape: tuple[int, ...], upright: tuple[int, ...]) -> str:
    if orientation not in _TRANSPOSED or upright[0] == upright[1]:
        return AMBIGUOUS
    return {upright: UPRIGHT, upright[::-1]: STORED}.get(shape, AMBIGUOUS)
