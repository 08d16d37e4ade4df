"""Replacing saturated and corrupt voxels, which would dominate normalization and cropping."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from hybridseg.transforms.grid import find_bounding_box, index_subsample

SAMPLE_SIZE = 20_000
TAIL_PERCENT = 0.5  # The bulk of a channel is all but this much at each end.
MIN_DISTANCE = 1.5  # From the bulk's center, in multiples of the bulk's range.
MIN_JUMP = 3.0  # The point spread of a scanner gives a bright structure a graded edge.
MAX_SPIKE_SIZE = 8
CORRUPT_DISTANCE = 64.0


def replace_image_outliers(image: NDArray, signal_limits: Sequence[float]) -> NDArray:
    """Apply ``replace_outliers`` to each channel. Without outliers, return ``image`` itself."""
    channels = list(image)
    cleaned = [replace_outliers(*pair) for pair in zip(channels, signal_limits, strict=True)]
    is_unchanged = all(new is old for new, old in zip(cleaned, channels, strict=True))
    return image if is_unchanged else np.stack(cleaned)


def replace_outliers(channel: NDArray, signal_limit: float = 0.0) -> NDArray:
    """Return a copy of ``channel`` in which outliers have the median of their neighbors.

    Without outliers, return ``channel`` itself. Outliers are a connected group of voxels that is
    far outside the bulk of the values, and ``MIN_JUMP`` times as far as any of its neighbors. The
    group must also be tiny, constant or beyond ``CORRUPT_DISTANCE``, so a bright lesion is kept.
    An 8-bit channel has no outliers.

    Args:
        signal_limit: values up to this magnitude are never outliers.
    """
    if channel.itemsize == 1:
        return channel
    sample = channel[index_subsample(channel.shape, SAMPLE_SIZE)].astype(np.float64)
    low, high = np.percentile(sample, (TAIL_PERCENT, 100 - TAIL_PERCENT), method="nearest")
    center, scale = (low + high) / 2, high - low
    lower = min(center - MIN_DISTANCE * scale, -signal_limit or np.inf)
    upper = max(center + MIN_DISTANCE * scale, signal_limit or -np.inf)
    if not scale or (lower <= channel.min() and channel.max() <= upper):
        return channel

    is_extreme = (channel < lower) | (channel > upper)
    search_box = _dilate_box(find_bounding_box(is_extreme))
    components, _ = ndimage.label(is_extreme[search_box], np.ones((3,) * channel.ndim))
    result = channel
    for index, tight_box in enumerate(ndimage.find_objects(components), 1):
        box = _dilate_box(tight_box)
        values = channel[search_box][box]
        distances = np.abs(values.astype(np.float64) - center) / scale
        is_outlier = _find_outliers(distances, components[box] == index)
        if is_outlier.any():
            result = channel.copy(order="K") if result is channel else result
            neighbors = values[_find_neighbors(is_outlier)]
            result[search_box][box][is_outlier] = np.percentile(neighbors, 50, method="nearest")
    return result


def _find_outliers(distances: NDArray, component: NDArray) -> NDArray:
    """Return the mask of the voxels of ``component`` that lie above a jump in ``distances``."""
    surround = distances[_find_neighbors(component)].max()
    levels = np.append(surround, np.sort(distances[component]))
    for jump in np.flatnonzero(levels[1:] >= MIN_JUMP * levels[:-1]):
        above = levels[jump + 1 :]
        if len(above) <= MAX_SPIKE_SIZE or above[0] == above[-1] or above[0] > CORRUPT_DISTANCE:
            return component & (distances >= above[0])
    return np.zeros_like(component)


def _find_neighbors(mask: NDArray) -> NDArray:
    return ndimage.maximum_filter(mask, 3) & ~mask


def _dilate_box(box: tuple[slice, ...]) -> tuple[slice, ...]:
    return tuple(slice(max(extent.start - 1, 0), extent.stop + 1) for extent in box)
