"""The mapping between grids when a user's spatial transforms surround the planned resampling."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from hybridseg.transforms.grid import CERTAIN_LOGIT, Grid


@dataclass(frozen=True)
class VoxelMap:
    """The affine change of grid that one transform made.

    Attributes:
        matrix: homogeneous, from an output voxel's index to its position in the input.
    """

    matrix: NDArray
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    def apply(self, values: NDArray, fill: float = 0) -> NDArray:
        """Resample a map to the output grid: linearly if it is float, else from the nearest."""
        return _resample(values, self.matrix, self.output_shape, fill)

    def invert(self, values: NDArray, fill: float = 0) -> NDArray:
        """Resample a map to the input grid. Voxels that the transform cropped get ``fill``."""
        return _resample(values, np.linalg.inv(self.matrix), self.input_shape, fill)


@dataclass(frozen=True)
class ComposedGrid:
    """A ``Grid`` that applies ``before``, then ``inner``, then ``after``."""

    before: tuple[VoxelMap, ...]
    inner: Grid
    after: tuple[VoxelMap, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.after[-1].output_shape if self.after else self.inner.shape

    def crop(self, values: NDArray) -> NDArray:
        return self.inner.crop(apply_maps(self.before, values))

    def apply_to_labels(self, indices: NDArray, count: int) -> NDArray:
        placed = self.inner.apply_to_labels(apply_maps(self.before, indices), count)
        return apply_maps(self.after, placed)

    def restore_map(self, values: Tensor, fill: float) -> NDArray:
        inner_values = torch.from_numpy(invert_maps(self.after, values.cpu().numpy(), fill))
        return invert_maps(self.before, self.inner.restore_map(inner_values, fill), fill)

    def restore_mask(self, slabs: Iterable[Tensor], threshold: float) -> NDArray:
        if self.after:
            logits = torch.cat(list(slabs), 1).cpu().numpy()
            fills = [CERTAIN_LOGIT] * (len(logits) > 1) + [-CERTAIN_LOGIT] * len(logits)
            maps = [invert_maps(self.after, *pair) for pair in zip(logits, fills, strict=False)]
            slabs = [torch.from_numpy(np.stack(maps))]
        return invert_maps(self.before, self.inner.restore_mask(slabs, threshold))


def apply_maps(voxel_maps: Iterable[VoxelMap], values: NDArray) -> NDArray:
    for voxel_map in voxel_maps:
        values = voxel_map.apply(values)
    return values


def invert_maps(voxel_maps: tuple[VoxelMap, ...], values: NDArray, fill: float = 0) -> NDArray:
    for voxel_map in reversed(voxel_maps):
        values = voxel_map.invert(values, fill)
    return values


def _resample(values: NDArray, matrix: NDArray, shape: tuple[int, ...], fill: float) -> NDArray:
    order = int(values.dtype.kind == "f")
    resampled = ndimage.affine_transform(values, matrix, 0, shape, order=order, mode="nearest")
    is_inside = ndimage.affine_transform(
        np.ones(values.shape, bool), matrix, 0, shape, order=0, mode="grid-constant"
    )
    resampled[~is_inside] = fill
    return resampled
