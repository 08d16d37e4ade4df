"""Input size limits. Each is checked against a header, before any pixel is decoded."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from hybridseg.errors import UserError
from hybridseg.io.geometry import format_size

MAX_PIXELS = 80_000_000
MAX_VOXELS = 2**30
MAX_AXIS_SIZE = 10_000  # Of a volume or a loop, so it also limits slices and frames.
MAX_FILE_BYTES = 16 * MAX_VOXELS

_deferral_size = ContextVar("deferral_size", default=math.inf)


class ReadDeferred(BaseException):
    """Raised under ``defer_large_reads``. It is no ``Exception``, so that no reader handles it."""


@contextmanager
def defer_large_reads(max_size: int) -> Iterator[None]:
    """In this context, a header of more than ``max_size`` pixels raises ``ReadDeferred``."""
    with _deferral_size.set(max_size):
        yield


def _raise_if_deferred(shape: Sequence[int]) -> None:
    if math.prod(shape) > _deferral_size.get():
        raise ReadDeferred


def build_pixel_limit_error(path: Path) -> UserError:
    return UserError(f"{path}: is too large; the limit is {MAX_PIXELS:,} pixels.")


def require_image_size(path: Path, shape: Sequence[int]) -> None:
    _raise_if_deferred(shape)
    if math.prod(shape) > MAX_PIXELS:
        raise build_pixel_limit_error(path)


def require_channel_count(path: Path, shape: Sequence[int], channel_count: int) -> None:
    """Raise ``UserError`` if a 2D image of ``shape`` is too large with all its channels."""
    require_image_size(path, shape)
    _raise_if_deferred((*shape, channel_count))
    if math.prod(shape) * channel_count > MAX_VOXELS:
        raise UserError(
            f"{path}: is too large. It has {channel_count} channels of {format_size(shape)} "
            f"pixels, and the limit is {MAX_VOXELS:,} values."
        )


def require_volume_size(path: Path, shape: Sequence[int]) -> None:
    """Raise ``UserError`` if ``shape``, including channels or frames, exceeds the limits."""
    _raise_if_deferred(shape)
    if math.prod(shape) > MAX_VOXELS or max(shape) > MAX_AXIS_SIZE:
        raise UserError(
            f"{path}: is too large. Its header says {format_size(shape)}, and the limits are "
            f"{MAX_VOXELS:,} voxels and {MAX_AXIS_SIZE:,} along any axis."
        )
