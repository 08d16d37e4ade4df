"""The positions of sliding windows on an image."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

Box = tuple[slice, ...]


class Window(NamedTuple):
    start: tuple[int, ...]
    box: Box
    core: Box
    """The part of the image that is nearer to this window's center than to any other's."""


def compute_windows(shape: Sequence[int], roi: Sequence[int], overlap: float) -> list[Window]:
    """Return MONAI's windows of size ``roi``, in its order. ``shape`` must be at least ``roi``."""
    windows_by_axis = [
        _compute_axis_windows(size, window_size, overlap)
        for size, window_size in zip(shape, roi, strict=True)
    ]
    return [Window(*zip(*axes, strict=True)) for axes in product(*windows_by_axis)]


def _compute_axis_windows(
    size: int, window_size: int, overlap: float
) -> list[tuple[int, slice, slice]]:
    starts = [
        *range(0, size - window_size, max(1, int(window_size * (1 - overlap)))),
        size - window_size,
    ]
    edges = [0, *((first + second + window_size) // 2 for first, second in pairwise(starts)), size]
    return [
        (start, slice(start, start + window_size), slice(*core))
        for start, core in zip(starts, pairwise(edges), strict=True)
    ]
