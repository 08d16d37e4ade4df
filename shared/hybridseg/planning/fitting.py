"""Sizing a network and its patches to the available time and memory."""

from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridseg.networks.wnet import LEVELS
from hybridseg.planning.fingerprint import Fingerprint
from hybridseg.planning.nnunet import MIN_IMAGE_FRACTION, iterate_strides


class Size(NamedTuple):
    """A network variant, patch size and batch size that a planner can select."""

    variant: str
    patch_size: int
    """The edge of a square or cube with the maximum voxel count of a patch."""
    batch_size: int


# By spatial_dims, in ascending order of cost.
SIZES = {
    2: (
        Size("tiny", 64, 8),
        Size("small", 64, 8),
        Size("small", 96, 8),
        Size("small", 128, 8),
        Size("2D", 192, 8),
        Size("2D", 256, 12),
        Size("2D", 384, 12),
        Size("2D", 512, 12),
    ),
    3: (
        Size("tiny", 36, 2),
        Size("tiny", 48, 2),
        Size("small", 48, 2),
        Size("small", 64, 2),
        Size("3D-S", 80, 2),
        Size("3D-S", 112, 2),
        Size("3D-M", 128, 2),
    ),
}
MIN_STRIDED_SIZE = 4
MAX_RELATIVE_SPACING = {2: 0.5, 3: 1.0}  # As a fraction of the structures' thickness.
SLICE_CONTEXT_RATIO = 1.3  # The patch size divided by the extent of all structures together.
MIN_OBJECT_THICKNESS = 0.025  # Thickness over image size, from which an image frames one object.


def compute_wnet_strides(patch: NDArray, spacing: NDArray, min_size: int) -> NDArray:
    """Return nnU-Net's strides for WNet's five levels. Axes under `min_size` are not halved."""
    strides = chain(
        iterate_strides(patch, spacing, min_size, min_size), repeat(np.ones(len(patch), int))
    )
    return np.array(list(islice(strides, LEVELS - 1)))


def fit_patch(voxels: int, shape: NDArray, spacing: NDArray) -> NDArray:
    """Return the most isotropic patch at `spacing` that fits `shape` and has at most `voxels`."""
    patch, remaining = shape.astype(float), float(voxels)
    order = np.argsort(shape * spacing)  # Longer axes get the voxels that short axes leave.
    for index, axis in enumerate(order):
        length = (remaining * spacing[order[index:]].prod()) ** (1 / (len(order) - index))
        patch[axis] = max(min(shape[axis], length / spacing[axis]), 1)
        remaining /= patch[axis]
    return patch


def select_context_spacing(
    fingerprint: Fingerprint,
    spacing: NDArray,
    voxels: int,
    candidates: Iterator[NDArray],
    context_ratio: float = 2,
) -> NDArray:
    """Coarsen `spacing` until `voxels` voxels cover `context_ratio` times the largest structure."""
    dims = len(spacing)
    image_volume = (fingerprint.get_median_shape(spacing)[-dims:] * spacing).prod()
    context = min(
        MIN_IMAGE_FRACTION * image_volume, context_ratio * fingerprint.get_largest_extent(dims)
    )
    return coarsen_spacing(fingerprint, spacing, candidates, context / voxels)


def get_slice_context_extent(fingerprint: Fingerprint, image_extent: NDArray) -> NDArray:
    """Return the physical size of a 2D patch that spans all structures, within `image_extent`."""
    return np.minimum(SLICE_CONTEXT_RATIO * fingerprint.span[-2:].max(), image_extent)


def coarsen_spacing(
    fingerprint: Fingerprint, spacing: NDArray, candidates: Iterator[NDArray], voxel_volume: float
) -> NDArray:
    """Take `candidates` until a voxel has `voxel_volume`, or thin structures forbid more."""
    thicknesses = list(fingerprint.thicknesses.values())
    max_spacing = MAX_RELATIVE_SPACING[len(spacing)] * min(
        np.median(thicknesses), 2 * min(thicknesses)
    )
    while spacing.prod() < voxel_volume and (coarser := next(candidates)).min() <= max_spacing:
        spacing = coarser
    return fingerprint.resolution.limit_spacing(spacing)


def shows_whole_objects(fingerprint: Fingerprint) -> bool:
    """Return whether `fingerprint` is of unscaled 2D images of one large object, as of a lesion."""
    image_size = np.sqrt(np.median(fingerprint.shapes.prod(1)))
    return (
        fingerprint.dims == 2
        and min(fingerprint.thicknesses.values()) >= MIN_OBJECT_THICKNESS * image_size
    )
