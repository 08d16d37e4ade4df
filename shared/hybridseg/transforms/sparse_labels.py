"""Estimating and resampling labels in which some voxels are not annotated."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from hybridseg.data.case import Case
from hybridseg.transforms.grid import get_input_affine

STEP_TOLERANCE = 0.01


def fill_ignored(
    label: NDArray, ignored: NDArray, spacing: NDArray | None = None, min_margin: int = 2
) -> NDArray:
    """Return ``label`` with each ignored voxel set to the class of the nearest annotated one.

    That restores the shape of a structure from some of its slices, or roughly from scribbles. A
    class grows beyond its bounding box by at most half of that box's longest edge, or by
    ``min_margin`` voxels, so that it does not fill a large area that has no annotation.
    """
    sizes = np.ones(label.ndim) if spacing is None else spacing
    bounds = {}
    for value, box in enumerate(ndimage.find_objects(label), 1):
        if box is not None:
            start, stop = np.array([(extent.start, extent.stop) for extent in box]).T
            margin = np.maximum(((stop - start) * sizes).max() / 2 // sizes, min_margin).astype(int)
            bounds[value] = np.maximum(start - margin, 0), stop + margin
    if not bounds:
        return label
    starts, stops = np.array(list(bounds.values())).swapaxes(0, 1)
    outer = tuple(map(slice, offset := starts.min(0), stops.max(0), strict=True))
    nearest = ndimage.distance_transform_edt(
        ignored[outer], sizes, return_distances=False, return_indices=True
    )
    estimate, filled = label[outer][tuple(nearest)], np.zeros_like(label)
    for value, (start, stop) in bounds.items():
        box = tuple(map(slice, start - offset, stop - offset, strict=True))
        filled[outer][box][estimate[box] == value] = value
    return filled


def get_dense_label(case: Case, label: NDArray, min_margin: int = 2) -> NDArray:
    """Return ``label``, which is on the case's grid, with the case's ignored voxels filled."""
    if "ignored" not in case:
        return label
    spacing = case["geometry"].spacing if "geometry" in case else None
    return fill_ignored(label, case["ignored"], spacing, min_margin)


def resample_sparse_label(case: Case, indices: NDArray, class_count: int) -> NDArray:
    """Return class ``indices`` on the network's grid, with ``class_count`` for ignored voxels.

    A voxel of a coarser grid is annotated if it covers any annotated voxel. Resampling "ignored"
    like a class would erase thin scribbles and single slices.
    """
    grid, input_affine = case["grid"], get_input_affine(case)
    grid_affine = case["grid_affine"] if "grid_affine" in case else grid.get_affine(input_affine)
    steps = np.abs(np.linalg.solve(input_affine, grid_affine)[:-1, :-1]).sum(1)
    window = np.ceil(steps - STEP_TOLERANCE).clip(min=1).astype(int)
    annotated = ndimage.maximum_filter((~case["ignored"]).view(np.uint8), tuple(window))
    label = grid.apply_to_labels(get_dense_label(case, indices, 2 * window.max()), class_count)
    return np.where(grid.apply_to_labels(annotated, 2), label, np.uint8(class_count))
