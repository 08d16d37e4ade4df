"""Reading the TIFF files that Pillow rejects or reads with loss, with tifffile."""

import math
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from hybridseg.errors import UserError
from hybridseg.io.limits import require_channel_count
from hybridseg.io.raster import Raster, get_opaque_value

Tag = ExifTags.Base
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
REDUCED_RESOLUTION = 1  # The bit of NewSubfileType that marks a preview.
PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)  # Those in every build of libtiff.
MAX_TRAILING_CHANNELS = 16


def requires_tifffile(file: IO[bytes]) -> bool:
    """Return whether ``file`` is a TIFF other than one page of 8-bit samples or of 16-bit gray."""
    if file.read(4) not in SIGNATURES:
        return False
    try:
        image: Any = Image.open(file, formats=["TIFF"])
    except UnidentifiedImageError:
        return True
    tags = dict(image.tag_v2)
    sample_count, bits = tags.get(Tag.SamplesPerPixel, 1), max(tags.get(Tag.BitsPerSample, [1]))
    is_lossless = (
        sample_count == len(image.getbands())
        and (bits <= 8 or (bits, sample_count) == (16, 1))
        and set(tags.get(Tag.SampleFormat, [1])) == {1}
        and tags.get(Tag.Compression, 1) in PILLOW_COMPRESSIONS
        and (tags.get(Tag.PlanarConfiguration, 1) == 1 or image.mode in ("L", "RGB", "CMYK"))
    )
    # ImageJ may write the header of only the first image of a stack.
    is_stack = re.match(r"(?s)ImageJ.*\nimages=(?!1\n)", str(tags.get(Tag.ImageDescription)))
    return not is_lossless or bool(is_stack) or _has_more_pages(image)


def _has_more_pages(image: Any) -> bool:
    pages: Any = islice(ImageSequence.Iterator(image), 1, None)
    try:
        return any(not p.tag_v2.get(Tag.NewSubfileType, 0) & REDUCED_RESOLUTION for p in pages)
    except SyntaxError:  # A page in a sample format that Pillow lacks.
        return True


def read_tiff(path: Path) -> Raster:
    """Return all channels of the one image in a TIFF, OME-TIFF or ImageJ file, upright."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        if not file.pages:
            raise EOFError("it has no page")
        page: Any = file.pages.first
        source, axes = _select_image(file, path)
        sizes = dict(zip(axes, source.shape, strict=True))
        channel_count = math.prod(source.shape) // (sizes["X"] * sizes["Y"])
        require_channel_count(path, (sizes["X"], sizes["Y"]), channel_count)
        _require_supported(page, path)
        require_complete_pages([page] if source is page else source, file, path)
        samples = np.moveaxis(source.asarray(), (axes.index("Y"), axes.index("X")), (0, 1))
        samples = samples.reshape(sizes["Y"], sizes["X"], channel_count)
        if samples.dtype == bool:
            samples = samples.astype(np.uint8) * 255
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and samples.dtype == np.uint8:
            samples = 255 - samples
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        is_padded = is_rgb and (samples[..., 3:] == get_opaque_value(samples.dtype)).all()
        has_alpha = channel_count == page.samplesperpixel and channel_count in (2, 4)
        has_alpha &= bool(is_padded or any(page.extrasamples))
        return Raster(samples, has_alpha).apply_orientation(page.tags.valueof("Orientation", 1))


def require_complete_pages(pages: Iterable[Any], file: Any, path: Path) -> None:
    """Raise if a page is missing or truncated, which tifffile would fill with zeros."""
    for page in pages:
        if page is None or page.parent is not file:
            raise UserError(
                f"{path}: lacks some of the channels or slices that its metadata declares."
            )
        if max(np.add(page.dataoffsets, page.databytecounts)) > file.filehandle.size:
            raise EOFError("its pixels are cut off")


def has_trailing_channels(axes: str, shape: tuple[int, ...]) -> bool:
    """tifffile and scikit-image store a (row, column, channel) array with a page for each row."""
    return axes == "QYX" and shape[2] <= MAX_TRAILING_CHANNELS < min(shape[:2])


def _select_image(file: Any, path: Path) -> tuple[Any, str]:
    """Return the page or series that holds the image, and its axes in tifffile's codes."""
    if len(file.pages) == 1 and not file.is_imagej:
        candidates = [file.pages.first]
    else:
        candidates = [series for series in file.series if not series.keyframe.is_reduced]
    if len(candidates) == 1:
        axes, shape = candidates[0].axes, candidates[0].shape
        if has_trailing_channels(axes, shape):
            return candidates[0], "YXC"
        if all(axis in "YXCS" or size == 1 for axis, size in zip(axes, shape, strict=True)):
            return candidates[0], axes
    raise UserError(
        f"{path}: has several pages or frames that are not declared to be channels. Save each as "
        "its own file, or save channels as OME-TIFF or as an ImageJ hyperstack."
    )


def _require_supported(page: Any, path: Path) -> None:
    from tifffile import COMPRESSION, PHOTOMETRIC, TIFF

    if page.compression not in TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise UserError(f"{path}: TIFF compression {name} is not supported.")
    supported = [PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB]
    if page.compression == COMPRESSION.JPEG:  # Its decoder converts to RGB.
        supported.append(PHOTOMETRIC.YCBCR)
    if page.bitspersample > 8 or page.parent.is_imagej:  # The palette only colors intensities.
        supported.append(PHOTOMETRIC.PALETTE)
    if page.photometric not in supported:
        name = getattr(page.photometric, "name", page.photometric)
        raise UserError(
            f"{path}: TIFF color space {name} is not supported in this sample format or "
            "compression. Save it as gray or RGB."
        )
