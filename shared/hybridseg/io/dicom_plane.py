"""The geometry of one DICOM frame."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import from_matvec
from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.io import dicom
from hybridseg.io.geometry import LPS_TO_RAS, is_valid_affine

AXES_TOLERANCE = 1e-3  # In mm for each pixel.
SPACING = ("PixelMeasuresSequence", "PixelSpacing")
THICKNESS = ("PixelMeasuresSequence", "SliceThickness")
ORIENTATION = ("PlaneOrientationSequence", "ImageOrientationPatient")
POSITION = ("PlanePositionSequence", "ImagePositionPatient")
Defaults = Mapping[tuple[str, str], list[float]]


@dataclass(frozen=True)
class Plane:
    path: Path
    header: Any
    frame: int
    affine: NDArray
    """From (column, row, slice) to RAS millimeters, with slices as deep as the header says."""

    @classmethod
    def from_dataset(
        cls, path: Path, header: Any, frame: int, defaults: Defaults | None = None
    ) -> Plane:
        def get_numbers(key: tuple[str, str], count: int) -> NDArray:
            stated = get_frame_value(header, frame, key) or (defaults or {}).get(key, [])
            if len(values := np.array(stated, float, ndmin=1)) != count:
                raise UserError(f"{path}: has no {key[1]}, so its geometry is unknown.")
            return values

        row_direction, column_direction = get_numbers(ORIENTATION, 6).reshape(2, 3)
        height, width = get_numbers(SPACING, 2)
        depth = abs(float(get_frame_value(header, frame, THICKNESS) or 1))
        axes = np.transpose(
            [
                row_direction * width,
                column_direction * height,
                np.cross(row_direction, column_direction) * depth,
            ]
        )
        position = get_numbers(POSITION, 3)
        if not is_valid_affine(affine := LPS_TO_RAS @ from_matvec(axes, position)):
            raise UserError(
                f"{path}: its position or axes are invalid, so its geometry is unknown."
            )
        return cls(path, header, frame, affine)

    @property
    def shape(self) -> tuple[int, int]:
        return self.header.Columns, self.header.Rows

    @property
    def name(self) -> str:
        return self.path.name + f" frame {self.frame + 1}" * (dicom.count_frames(self.header) > 1)

    def get_value(self, key: tuple[str, str]) -> Any:
        return get_frame_value(self.header, self.frame, key)

    def has_same_axes(self, other: Plane) -> bool:
        """Return whether ``other`` has the same shape, pixel spacing and orientation."""
        difference = np.abs(self.affine - other.affine)[:, :2].max()
        return bool(self.shape == other.shape and difference <= AXES_TOLERANCE)


def get_frame_value(header: Any, frame: int, key: tuple[str, str]) -> Any:
    return dicom.get_functional_group(header, frame, key[0]).get(key[1])


def project_onto_normal(planes: list[Plane]) -> NDArray:
    normal = planes[0].affine[:3, 2]
    return np.array([plane.affine[:3, 3] for plane in planes]) @ normal / np.linalg.norm(normal)
