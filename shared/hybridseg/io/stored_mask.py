"""The pixels of a mask file as stored, before they are decoded to class ids.

A *level* is one integer for a stored value: a gray value is itself, and any other color is
``COLOR_FLAG | 0xRRGGBB``. Masks in different file formats can then be compared.
"""

import colorsys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageColor

from hybridseg.io.class_ids import ID_LIMIT, round_class_ids
from hybridseg.io.dicom import is_dicom
from hybridseg.io.dicom_pictures import read_stored
from hybridseg.io.photos import composite_on_black, decode, has_high_bit_depth

COLOR_FLAG = 1 << 24
_GOLDEN_ANGLE = 0.381966  # Successive hues this far apart stay distinct for the longest.
PALETTE = np.array(
    [(0, 0, 0)] + [colorsys.hsv_to_rgb((0.45 + _GOLDEN_ANGLE * n) % 1, 1, 255) for n in range(255)],
    dtype=np.uint8,
)
"""The color map of the masks that hybridseg writes."""


@dataclass(frozen=True)
class StoredMask:
    """A mask indexed (x, y) or (x, y, z).

    Attributes:
        values: levels, or indices into ``palette``.
        palette: the level of each index, for a palette image.
        lossy: whether the file is compressed with loss.
        exact: whether the values are known to be ids, as hybridseg's color map shows.
    """

    values: NDArray
    palette: NDArray | None = None
    lossy: bool = False
    exact: bool = False

    def get_levels(self) -> NDArray:
        return self.values if self.palette is None else self.palette[self.values]


def read_stored_mask(path: Path) -> StoredMask:
    """Read a 2D mask. Transparent pixels are black, unless the strokes are black too."""
    image = read_stored(path) if is_dicom(path) else decode(path)
    if has_high_bit_depth(image):
        return StoredMask(round_class_ids(np.asarray(image), path).astype(np.uint16).T)
    lossy = image.format in ("JPEG", "MPO") or _is_lossy_tiff(image)
    if image.mode == "L":
        return StoredMask(np.array(image).T, lossy=lossy)
    if image.mode == "P" and (mask := _read_palette_mask(image)):
        return mask
    rgb = np.asarray(composite_on_black(image))
    if image.has_transparency_data and not rgb.any():
        alpha = np.array(image.convert("RGBA").getchannel("A"))
        if alpha.min() < alpha.max():
            return StoredMask(alpha.T)
    return StoredMask(pack_levels(rgb).T, lossy=lossy)


def _is_lossy_tiff(image: Image.Image) -> bool:
    return image.info.get("compression") in ("jpeg", "tiff_jpeg")


def _read_palette_mask(image: Image.Image) -> StoredMask | None:
    """Return None for black strokes on a transparent background."""
    indices = np.array(image).T
    used = list_unique_values(indices)
    image.apply_transparency()
    entries = np.zeros((256, 4), np.uint8)
    stored = np.reshape(image.getpalette("RGBA") or [], (-1, 4))
    entries[: len(stored)] = stored
    if np.array_equal(entries[used, :3], PALETTE[used]):
        return StoredMask(indices, exact=True)
    colors = np.rint(entries[:, :3] * (entries[:, 3:] / 255)).astype(np.uint8)
    if image.has_transparency_data and not colors[used].any() and np.ptp(entries[used, 3]):
        return None
    if len(np.unique(colors[used], axis=0)) < len(used):  # Only the indices tell them apart.
        return StoredMask(indices)
    return StoredMask(indices, pack_levels(colors))


def list_unique_values(mask: NDArray) -> list[int]:
    """Return the distinct values of an integer array in ascending order."""
    flat_values = mask.ravel("K")  # Masks are mostly long runs, so only their starts are counted.
    starts = np.append(flat_values[1:][flat_values[1:] != flat_values[:-1]], flat_values[0])
    is_small = mask.dtype.itemsize <= 2
    return (np.flatnonzero(np.bincount(starts)) if is_small else np.unique(starts)).tolist()


def pack_levels(rgb: NDArray) -> NDArray:
    """Convert uint8 colors of shape (..., 3) to levels."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    if (is_gray := (red == green) & (red == blue)).all():
        return red.copy()
    packed = COLOR_FLAG | red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    return np.where(is_gray, red, packed)


def unpack_levels(levels: ArrayLike) -> NDArray:
    """Convert levels to int32 colors of shape (..., 3)."""
    packed = np.asarray(levels, np.int32)[..., None]
    return np.where(packed >= COLOR_FLAG, packed >> np.int32([16, 8, 0]) & 255, packed)


def get_distances(levels: ArrayLike, level: ArrayLike) -> NDArray:
    """Return the largest difference in any channel between each of ``levels`` and ``level``."""
    return np.abs(unpack_levels(levels) - unpack_levels(level)).max(-1)


def format_level(level: int) -> str:
    return "rgb({},{},{})".format(*unpack_levels(level)) if level >= COLOR_FLAG else str(level)


def parse_level(text: str) -> int:
    """Parse ``"128"``, ``"rgb(255,0,0)"`` or ``"#ff0000"``. Raises ValueError for other text."""
    if text.strip().lower().startswith(("#", "rgb(")):
        return int(pack_levels(np.array([ImageColor.getrgb(text.strip())[:3]], np.uint8))[0])
    if not 0 <= int(text) < ID_LIMIT:
        raise ValueError(f"id {text} is out of range")
    return int(text)
