"""Converting the decoded samples of a 2D image to the channels that a network takes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.io.byte_range import shift_to_uint8, to_byte_range


class Raster(NamedTuple):
    """A file's samples, unscaled."""

    samples: NDArray
    """(row, column, channel)."""
    has_alpha: bool = False
    """Whether the file declares its last channel to be opacity."""

    def apply_orientation(self, orientation: int) -> Raster:
        """Return the raster upright, given the value of its EXIF or TIFF Orientation tag."""
        samples = self.samples.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else self.samples
        row_step = -1 if orientation in (3, 4, 7, 8) else 1
        column_step = -1 if orientation in (2, 3, 6, 7) else 1
        return self._replace(samples=samples[::row_step, ::column_step])

    def composite_on_black(self) -> NDArray:
        """Return ``samples``, less the last channel if that is opacity."""
        colors, alpha = self.samples[..., :-1], self.samples[..., -1:]
        if not self.has_alpha or not is_opacity(alpha):
            return self.samples
        if alpha.min() == alpha.max():
            return colors
        composite = colors * (alpha / np.float32(alpha.max()))
        return (composite if colors.dtype.kind == "f" else composite.round()).astype(colors.dtype)


class Image2D(NamedTuple):
    values: NDArray
    """(channel, x, y), with a loop's frames last. Gray is three identical channels."""
    display: NDArray
    """``values`` scaled from 0 to 255, or the same array where that is uint8."""
    pixel_mm: tuple[float, float] | None = None
    has_burned_in_annotation: bool = False

    @classmethod
    def from_samples(cls, samples: NDArray, display: NDArray) -> Image2D:
        """Create from two arrays that are indexed ([frame,] row, column, channel)."""
        values = _to_channels(samples)
        return cls(values, values if display is samples else _to_channels(display))

    @classmethod
    def from_raster(cls, raster: Raster, path: Path) -> Image2D:
        samples = to_network_dtype(raster.composite_on_black(), path)
        is_16_bit_color = samples.dtype == np.uint16 and raster.samples.shape[-1] > 1
        scale = shift_to_uint8 if is_16_bit_color else to_byte_range
        return cls.from_samples(samples, scale(samples))


def is_opacity(alpha: NDArray) -> bool:
    """Return whether a declared alpha channel is opacity, rather than measured data.

    Writers declare the last of 2 or 4 channels to be alpha by default. Real opacity is constant,
    or else most pixels that are visible at all are fully opaque.
    """
    lowest, highest = alpha.min(), alpha.max()
    if lowest == highest:
        return bool(highest > 0)
    opaque_count = np.count_nonzero(alpha == get_opaque_value(alpha.dtype))
    return bool(2 * opaque_count >= np.count_nonzero(alpha))


def get_opaque_value(dtype: np.dtype) -> int:
    return np.iinfo(dtype).max if dtype.kind in "iu" else 1


def to_network_dtype(samples: NDArray, path: Path) -> NDArray:
    """Return ``samples`` as uint8, uint16 or int16 where their type fits, and else as float32."""
    if samples.dtype.kind in "iu" and samples.itemsize <= 2:
        dtype = np.int16 if samples.dtype.kind == "i" else samples.dtype.newbyteorder("=")
        return samples.astype(dtype, copy=False)
    if samples.dtype.kind not in "iuf":
        raise UserError(f"{path}: has samples of type {samples.dtype}, which is not supported.")
    if not np.isfinite(samples := samples.astype(np.float32, copy=False)).all():
        raise UserError(f"{path}: some pixels are NaN or infinite.")
    return samples


def _to_channels(samples: NDArray) -> NDArray:
    if samples.shape[-1] > 1:
        return np.require(samples, requirements=["C", "W"]).T
    if samples.ndim == 4:  # A loop is large, so its channels share their memory.
        return np.broadcast_to(samples, (*samples.shape[:-1], 3)).T
    return np.repeat(samples, 3, axis=-1).T
