"""Detecting the scan area in an ultrasound screenshot."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from hybridseg.transforms.grid import find_bounding_box

GRID_SIZE = 100  # The approximate number of cells along each axis of the search grid.
MIN_BRIGHTNESS = 8  # Of 255, above the background. JPEG noise in black stays below this.
MIN_THICKNESS = 3  # In cells. Text, rulers and gray bars are thinner.
MIN_COMPONENT_FRACTION = 0.1  # Of the largest component's area. A split screen has two.
MIN_SCREEN_FRACTION = 0.1
MARGIN = 2


def find_scan_box(image: NDArray) -> tuple[slice, ...]:
    """Return the bounding box of the scan in a (channel, x, y) ``image``, or the full extent."""
    width, height = image.shape[1:]
    step = max(1, round(np.sqrt(width * height) / GRID_SIZE))
    gray = image[:, ::step, ::step].max(0).astype(np.float32)
    is_bright = gray > min(np.percentile(gray, 5), 4 * MIN_BRIGHTNESS) + MIN_BRIGHTNESS
    components, _ = ndimage.label(
        ndimage.binary_opening(is_bright, np.ones((MIN_THICKNESS, MIN_THICKNESS)))
    )
    areas = np.bincount(components.ravel())
    areas[0] = 0
    if areas.sum() < MIN_SCREEN_FRACTION * gray.size:
        return slice(0, width), slice(0, height)
    cells = find_bounding_box((areas >= MIN_COMPONENT_FRACTION * areas.max())[components])
    return tuple(
        slice(max(0, (extent.start - MARGIN) * step), min(size, (extent.stop + MARGIN - 1) * step))
        for extent, size in zip(cells, (width, height), strict=True)
    )
