"""The order and direction in which a network sees a volume's axes."""

from dataclasses import dataclass

import numpy as np
from nibabel.orientations import io_orientation
from numpy.typing import NDArray

from hybridseg.io.geometry import Geometry

# Superior, anterior, right: the memory order of most files, slowest axis first.
ANATOMICAL = "SAR"
THICKEST = "thickest"
SLICE_AXES = (*ANATOMICAL, THICKEST)


def get_axis_order(first: int) -> list[int]:
    return [first, *(axis for axis in range(3) if axis != first)]


def get_first_axis(coarseness: NDArray, slice_axis: str) -> int:
    """Return the index of the slice axis, given ``coarseness`` in anatomical order."""
    return int(np.argmax(coarseness)) if slice_axis == THICKEST else ANATOMICAL.index(slice_axis)


@dataclass(frozen=True)
class Orientation:
    axes: tuple[int, ...]
    """The file's axis for each of the network's."""
    reversed: tuple[bool, ...]

    @classmethod
    def from_geometry(cls, geometry: Geometry, slice_axis: str = "S") -> Orientation:
        """Return the orientation with ``slice_axis`` first and the others in anatomical order."""
        nearest = io_orientation(geometry.affine)  # For each axis: R, A or S as 0 to 2, and a sign.
        axes = np.argsort(-nearest[:, 0])
        axes = axes[get_axis_order(get_first_axis(geometry.coarseness[axes], slice_axis))]
        return cls(tuple(axes.tolist()), tuple((nearest[axes, 1] < 0).tolist()))

    def apply(self, values: NDArray) -> NDArray:
        """Return a view of ``values`` with the last three axes in the network's orientation."""
        transposed = np.moveaxis(values, [axis - 3 for axis in self.axes], [-3, -2, -1])
        return np.flip(transposed, tuple(axis - 3 for axis in range(3) if self.reversed[axis]))
