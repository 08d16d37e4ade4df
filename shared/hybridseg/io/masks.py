"""Reading and writing 2D masks of class ids, indexed (x, y)."""

import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from hybridseg.errors import UserError
from hybridseg.io.atomic import open_atomic
from hybridseg.io.infer_encoding import infer_mask_encoding
from hybridseg.io.mask_profile import profile_mask
from hybridseg.io.stored_mask import PALETTE, StoredMask, read_stored_mask

SIGNATURE = ("Software", "hybridseg")
CHECKSUM_KEY = "hybridseg checksum"


def get_class_color(class_id: int) -> tuple[int, ...]:
    """Return the RGB color of ``class_id`` in mask files and reports."""
    return tuple(PALETTE[(class_id - 1) % 255 + 1].tolist())


def read_mask(path: Path) -> tuple[NDArray, list[str]]:
    return decode_standalone_mask(read_stored_mask(path), path)


def decode_standalone_mask(mask: StoredMask, path: Path) -> tuple[NDArray, list[str]]:
    """Return the ids in a mask that belongs to no data set, and warnings on how they were decoded.

    Several colors are refused, because only a whole data set can number them consistently.
    """
    encoding = infer_mask_encoding({path: profile_mask(mask)})
    if encoding.labels:
        raise UserError(
            f"{path}: has several colours, whose class ids are unknown. Save the mask as a grey "
            "or palette image of class ids."
        )
    return encoding.decode(mask, path)


def write_png_mask(path: Path, mask: NDArray, use_palette: bool = True) -> None:
    """Write a palette PNG whose indices are the ids; ids above 255 need 16-bit gray."""
    image = Image.fromarray(np.ascontiguousarray(mask.T, np.uint8 if mask.max() < 256 else "<u2"))
    if use_palette and image.mode == "L":
        image.putpalette(PALETTE.tobytes())
    info = PngImagePlugin.PngInfo()
    info.add_text(*SIGNATURE)
    info.add_text(CHECKSUM_KEY, _compute_checksum(image))
    with open_atomic(path) as file:
        image.save(file, "PNG", pnginfo=info, compress_level=1)


def _compute_checksum(image: Image.Image) -> str:
    return f"{zlib.crc32(image.tobytes()):08x}"


def is_hybridseg_png(path: Path, *, verify_checksum: bool = False) -> bool:
    try:
        with Image.open(path, formats=["PNG"]) as image:
            if SIGNATURE not in image.info.items():
                return False
            return not verify_checksum or image.info.get(CHECKSUM_KEY) == _compute_checksum(image)
    except OSError, SyntaxError, Image.DecompressionBombError:
        return False
