"""Statistics of one stored mask, from which a data set's mask encoding is inferred."""

from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from hybridseg.io.stored_mask import StoredMask, list_unique_values, unpack_levels

MAX_LEVELS = 512
MAX_SAMPLES = 2**17
MAX_SLICES = 16
MAX_UPSAMPLING, MIN_UPSAMPLED_RUNS = 4, 16
JPEG_NOISE = 16
"""The difference between neighboring pixels that JPEG ringing explains."""
SMOOTH_STEP = 8
NEAR_WHITE = 250
MIN_BLENDED_BRIGHTNESS = 64
"""Masks that are darker than this hold class ids, which no tool anti-aliases."""
MIN_DEEP_BLENDED_BRIGHTNESS = 2**15
# Opposite neighbors are adjacent, and the four that share an edge come first.
_NEIGHBOR_OFFSETS = ((-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (1, 1), (-1, 1), (1, -1))


class MaskProfile(TypedDict):
    """Plain values, so that they can be cached.

    Attributes:
        levels: the most frequent levels, at most ``MAX_LEVELS``.
        level_count: the number of distinct levels.
        counts: for each of ``levels``, the fields of ``LevelCounts``.
        brightness: the highest value in any channel.
        border: the most frequent value on the border, as an index if there is a palette.
        uniform_border: whether the border has no other value.
        palette: [index, level] for each palette entry in use.
        exact: whether the values are known to be ids.
        fixed_palette: whether the palette has unused colors, as a tool's color map has.
    """

    levels: list[int]
    level_count: int
    counts: list[list[int]]
    brightness: int
    border: int
    uniform_border: bool
    lossy: bool
    exact: bool
    is_volume: bool
    palette: list[list[int]]
    fixed_palette: bool


class LevelCounts(NamedTuple):
    """Pixel counts of each level.

    Attributes:
        regular: the pixels that are neither noise nor on a blended edge.
        smooth: those whose neighbors are all within ``SMOOTH_STEP``.
        flat: those whose neighbors are all equal to them.
    """

    total: NDArray
    regular: NDArray
    smooth: NDArray
    flat: NDArray


def profile_mask(mask: StoredMask) -> MaskProfile:
    pixels = mask.get_levels()
    levels = np.array(list_unique_values(pixels))
    brightness = int(unpack_levels(levels).max())
    if mask.lossy or (
        len(levels) > 2 and not mask.exact and _may_be_blended(brightness, pixels.ndim)
    ):
        counts = _count_levels(pixels, levels, JPEG_NOISE if mask.lossy else 0)
    else:
        counts = np.full(
            (len(levels), len(LevelCounts._fields)), max(pixels.size // len(levels), 1)
        )
    frequent = np.sort(np.argsort(-counts[:, 0], kind="stable")[:MAX_LEVELS])
    border = _get_border(mask.values)
    values, frequencies = np.unique(border, return_counts=True)
    mode = int(values[frequencies.argmax()])
    spread = np.abs(unpack_levels(values) - unpack_levels(mode)).max()
    used = [] if mask.palette is None else list_unique_values(mask.values)
    palette = np.zeros(0, int) if mask.palette is None else mask.palette
    return {
        "levels": levels[frequent].tolist(),
        "level_count": len(levels),
        "counts": counts[frequent].tolist(),
        "brightness": brightness,
        "border": mode,
        "uniform_border": bool(spread <= 2 * JPEG_NOISE * mask.lossy),
        "lossy": mask.lossy,
        "exact": mask.exact,
        "is_volume": pixels.ndim == 3,
        "palette": [[index, int(palette[index])] for index in used],
        "fixed_palette": len(set(palette.tolist()) - {0, 255, *levels.tolist()}) > 0,
    }


def find_ramps(center: NDArray, neighbors: NDArray, tolerance: int) -> NDArray:
    """Return which pixels lie strictly between two opposite neighbors, as blended edges do.

    Args:
        center: colors of shape (pixel, 3).
        neighbors: the result of ``gather_neighbors``.
        tolerance: the difference that is still noise.
    """
    steps = neighbors[:4] - center
    lower, higher = steps < -tolerance, steps > tolerance
    return ((lower[::2] & higher[1::2]) | (higher[::2] & lower[1::2])).any((0, -1))


def gather_neighbors(pixels: NDArray, indices: tuple[NDArray, ...]) -> NDArray:
    """Return the colors of the 8 in-plane neighbors of some pixels, of shape (8, pixel, 3)."""
    x, y, *z = indices
    last_x, last_y = pixels.shape[0] - 1, pixels.shape[1] - 1
    return unpack_levels(
        [
            pixels[(x + dx).clip(0, last_x), (y + dy).clip(0, last_y), *z]
            for dx, dy in _NEIGHBOR_OFFSETS
        ]
    )


def _may_be_blended(brightness: int, ndim: int) -> bool:
    """Return whether a mask is bright enough for blending. Atlas volumes have many small ids."""
    if brightness > 255:
        return brightness >= MIN_DEEP_BLENDED_BRIGHTNESS
    return brightness >= (NEAR_WHITE if ndim == 3 else MIN_BLENDED_BRIGHTNESS)


def _count_levels(pixels: NDArray, levels: NDArray, tolerance: int) -> NDArray:
    """Estimate the ``LevelCounts`` columns from a sample of the pixels."""
    if pixels.ndim == 3:
        pixels = pixels[..., :: max(pixels.shape[2] // MAX_SLICES, 1)]
    else:
        pixels = _undo_nearest_upsampling(pixels)
    flat_pixels = pixels.ravel()
    counts = np.zeros((len(levels), len(LevelCounts._fields)))
    # Black and white are sampled separately, so that they do not dominate the sample.
    is_extreme = (flat_pixels == 0) | (flat_pixels == 255)
    for selected, limit in ((is_extreme, MAX_SAMPLES // 32), (~is_extreme, MAX_SAMPLES)):
        population = sample = np.flatnonzero(selected)
        if len(population) > limit:
            sample = population[np.random.default_rng(0).integers(len(population), size=limit)]
        center = unpack_levels(flat_pixels[sample])
        neighbors = gather_neighbors(pixels, np.unravel_index(sample, pixels.shape))
        differences = np.abs(neighbors - center).max(-1)
        is_isolated = (neighbors == neighbors[0]).all((0, -1))  # A point annotation.
        is_coherent = ((differences <= tolerance).sum(0) >= 2) | is_isolated
        is_regular = is_coherent & ~find_ramps(center, neighbors, tolerance)
        rows, weight = (
            np.searchsorted(levels, flat_pixels[sample]),
            len(population) / max(len(sample), 1),
        )
        steps = differences.max(0, initial=0)
        for column, flags in enumerate((None, is_regular, steps <= SMOOTH_STEP, steps == 0)):
            counts[:, column] += weight * np.bincount(rows, flags, len(levels))
    return np.rint(counts).astype(int)


def _undo_nearest_upsampling(pixels: NDArray) -> NDArray:
    """Drop repeated rows and columns, which would make blended edges look like solid areas."""
    starts = []
    for lines in (pixels, pixels.T):
        starts.append(np.flatnonzero(np.append(True, (lines[1:] != lines[:-1]).any(1))))
        runs = np.diff(starts[-1])
        if (
            len(runs) < MIN_UPSAMPLED_RUNS
            or np.mean(runs < 2) > 0.1
            or np.median(runs) > MAX_UPSAMPLING
        ):
            return pixels
    return pixels[np.ix_(*starts)]


def _get_border(values: NDArray) -> NDArray:
    """Return the pixels on the faces of every axis but a volume's single slice."""
    axes = [axis for axis, size in enumerate(values.shape) if size > 2] or [0]
    return np.concatenate([np.moveaxis(values, axis, 0)[[0, -1]].ravel() for axis in axes])
