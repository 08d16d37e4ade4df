"""Resampling one axis at a time, as products with small matrices."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from hybridseg.hardware import upload_array

NEAREST, CUBIC = 0, 3
MIN_WEIGHT = 1e-7  # Smaller spline weights become denormals, which multiply very slowly.


@lru_cache(maxsize=256)  # Augmentation draws each size from half of a patch up to all of it.
def build_zoom_matrix(old_size: int, new_size: int, order: int) -> NDArray:
    """Return the (new_size, old_size) weights of SciPy's 1D spline resize of ``order``."""
    positions = get_sample_positions(old_size, new_size)
    impulses = (np.eye(1, old_size, index)[0] for index in range(old_size))
    responses = [
        ndimage.map_coordinates(impulse, [positions], order=order, mode="nearest")
        for impulse in impulses
    ]
    weights = np.stack(responses, 1)
    return np.where(np.abs(weights) < MIN_WEIGHT, 0, weights).astype(np.float32)


def get_sample_positions(old_size: int, new_size: int) -> NDArray:
    """Return the centers of ``new_size`` cells in the index space of ``old_size`` cells."""
    return (np.arange(new_size) + 0.5) * (old_size / new_size) - 0.5


def multiply_along(values: Tensor, matrix: NDArray, axis: int) -> Tensor:
    """Replace each line of a contiguous tensor along ``axis`` with its product with a matrix."""
    weights = upload_array(matrix, values.device, values.dtype)
    if axis == values.ndim - 1:
        return values @ weights.T
    return (weights @ values.flatten(axis + 1)).unflatten(-1, values.shape[axis + 1 :])


def resample(values: Tensor, shape: Sequence[int], orders: Sequence[int]) -> Tensor:
    """Resize the last axes to ``shape`` with spline ``orders``, the most reduced axis first."""
    first_axis = values.ndim - len(shape)
    for axis in sorted(
        range(first_axis, values.ndim), key=lambda a: shape[a - first_axis] / values.shape[a]
    ):
        old_size, new_size, order = (
            values.shape[axis],
            shape[axis - first_axis],
            orders[axis - first_axis],
        )
        if old_size != new_size and order == NEAREST:
            nearest = np.floor(get_sample_positions(old_size, new_size) + 0.5).astype(np.int64)
            values = values.index_select(axis, upload_array(nearest, values.device))
        elif old_size != new_size:
            values = multiply_along(
                values.contiguous(), build_zoom_matrix(old_size, new_size, order), axis
            )
    return values
