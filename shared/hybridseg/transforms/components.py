"""Connected components of a mask's foreground."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from hybridseg.transforms.grid import find_bounding_box


def label_components(mask: NDArray) -> tuple[NDArray, NDArray]:
    """Return the map of connected components, and the size of each, with 0 for the background."""
    components, _ = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return components, np.bincount(components[mask], minlength=1)


def label_holes(mask: NDArray[np.bool_], is_background: NDArray[np.bool_]) -> NDArray:
    """Return a map that numbers the regions that ``mask`` encloses, if they are all background."""
    regions, region_count = ndimage.label(~mask)
    is_hole = np.ones(region_count + 1, bool)
    for axis in range(mask.ndim):
        is_hole[regions.take([0, -1], axis)] = False
    is_hole[0] = False
    if is_hole.any():
        is_hole[regions[~(mask | is_background)]] = False
    return regions * is_hole[regions] if is_hole.any() else np.zeros(mask.shape, regions.dtype)


def iterate_class_views(mask: NDArray) -> Iterator[tuple[int, NDArray]]:
    """Yield each nonzero value of ``mask``, with the view of its bounding box in scan order."""
    mask = to_scan_order(mask)
    for value, box in enumerate(ndimage.find_objects(mask), 1):
        if box is not None:
            yield value, mask[box]


def to_scan_order(mask: NDArray) -> NDArray:
    """Return a view with reversed axes, in which SciPy reads a Fortran-ordered mask sequentially.

    A volume with a single slice becomes 2D, as all of its voxels would lie on its border.
    """
    return (mask.squeeze(mask.shape.index(1)) if mask.ndim == 3 and 1 in mask.shape else mask).T


def find_detached_components(mask: NDArray) -> tuple[tuple[slice, ...], NDArray[np.bool_]]:
    """Return a non-empty mask's bounding box, and in it all but the largest component."""
    box = find_bounding_box(mask)
    components, _ = ndimage.label(mask[box], np.ones((3,) * mask.ndim))
    largest = 1 + np.bincount(components.ravel())[1:].argmax()
    return box, (components > 0) & (components != largest)
