"""Gantry tilt correction, so that a 3D network receives an unsheared volume.

Slices are shifted by whole voxels. Nothing is interpolated, so the inverse is exact.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hybridseg.io.geometry import Geometry

MIN_SKEW = math.sin(math.radians(2))


@dataclass(frozen=True)
class GantryTilt:
    axis: int
    """The axis along which slices are stacked."""
    shifts: NDArray
    """(slice, 2): each slice's offset in the upright grid."""
    upright: Geometry

    @classmethod
    def from_geometry(cls, geometry: Geometry) -> GantryTilt | None:
        """Return the tilt of ``geometry``, or None unless its rectangular slices are sheared."""
        steps = geometry.affine[:3, :3]
        directions = steps / geometry.spacing
        is_skewed = np.abs(directions.T @ directions - np.eye(3)) > MIN_SKEW
        # Of two skewed axes, the slice axis is usually the coarser one, or else the later one.
        order = sorted(
            range(3), key=lambda a: (is_skewed[a].sum(), geometry.spacing[a].round(3), a)
        )
        axis, plane = order[-1], sorted(order[:-1])
        if not is_skewed.any() or is_skewed[*plane]:
            return None
        shift_per_slice = np.linalg.lstsq(steps[:, plane], steps[:, axis])[0]
        shifts = np.rint(np.arange(geometry.shape[axis])[:, None] * shift_per_slice).astype(int)
        affine, shape = geometry.affine.copy(), np.array(geometry.shape)
        affine[:3, axis] -= steps[:, plane] @ shift_per_slice
        affine[:3, 3] += steps[:, plane] @ shifts.min(0)
        shape[plane] += np.ptp(shifts, axis=0)
        return cls(axis, shifts - shifts.min(0), Geometry(tuple(shape.tolist()), affine))

    def correct_tilt(self, values: NDArray) -> NDArray:
        """Return ``values`` with the last three axes on the upright grid, edge-padded."""
        leading, max_shift = [(0, 0)] * (values.ndim - 3), self.shifts.max(0)
        slices = zip(np.moveaxis(values, self.axis - 3, 0), self.shifts, strict=True)
        padded = [
            np.pad(s, [*leading, *np.c_[shift, max_shift - shift]], "edge") for s, shift in slices
        ]
        return np.stack(padded, self.axis - 3)

    def restore(self, mask: NDArray) -> NDArray:
        """Return ``mask``, which is on the upright grid, on the scan's original grid."""
        stack = np.moveaxis(mask, self.axis, 0)
        rows, columns = stack.shape[1:] - self.shifts.max(0)
        slices = zip(stack, self.shifts, strict=True)
        cropped = [plane[y : y + rows, x : x + columns] for plane, (y, x) in slices]
        return np.asfortranarray(np.stack(cropped, self.axis))
