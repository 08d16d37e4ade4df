"""Resampling a channel, such as PET, onto the grid of a case's first channel, such as CT."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.io.geometry import Geometry, Volume, format_size
from hybridseg.io.limits import require_volume_size

MIN_OVERLAP_FRACTION = 0.5  # Of the smaller field of view.
MIN_UNREPORTED_COVERAGE = 0.95
SAMPLE_COUNT = 40  # Along each axis, to estimate an overlap.


def align_channel(path: Path, channel: Volume, reference_path: Path, reference: Geometry) -> Volume:
    """Return ``channel`` on the grid ``reference``, by linear interpolation.

    Voxels outside its field of view get its lowest value.

    Raises:
        UserError: if the grids differ, and their headers do not show that they overlap.
    """
    values, geometry, warnings = channel
    if geometry.is_same_grid(reference):
        return channel
    difference = (
        geometry.describe_difference(reference)
        if geometry.shape == reference.shape
        else f"is {format_size(geometry.shape)}, not {format_size(reference.shape)}"
    )
    heading = f"{path}: does not lie on the grid of {reference_path.name}: it {difference}."
    for grid, other in ((geometry, reference), (reference, geometry)):
        is_stated = grid.has_orientation and grid.has_spacing
        if not is_stated or (grid.shape == other.shape and grid.is_placeholder_for(other)):
            raise UserError(
                f"{heading} It cannot be resampled, as one of the headers has lost its geometry."
            )
    coverage = _estimate_coverage(geometry, reference)
    if (overlap := max(coverage, _estimate_coverage(reference, geometry))) < MIN_OVERLAP_FRACTION:
        raise UserError(
            f"{heading} Their fields of view overlap by {overlap:.0%}, and resampling needs "
            f"{MIN_OVERLAP_FRACTION:.0%}. Register them first."
        )
    require_volume_size(path, (*reference.shape, len(values)))
    warnings = [*warnings, "A channel has another grid, and was resampled onto the first one's."]
    if coverage < MIN_UNREPORTED_COVERAGE:
        warnings.append("A channel covers only a part of the first, and has its minimum elsewhere.")
    if reference.has_other_frame_of_reference(geometry.frames_of_reference):
        warnings.append("The channels differ in FrameOfReferenceUID, so they may be misaligned.")
    resampled = [resample_to_grid(volume, geometry, reference).T for volume in values]
    return Volume(np.stack(resampled).transpose(0, 3, 2, 1), reference, warnings)


def resample_to_grid(
    values: NDArray, source: Geometry, target: Geometry, *, is_mask: bool = False
) -> NDArray:
    """Resample (x, y, z) ``values``. A mask takes the nearest voxel, and 0 outside ``source``."""
    import SimpleITK

    # Both images keep ITK's default geometry, so the transform maps indices, and may shear.
    matrix = np.linalg.solve(source.affine, target.affine)
    resampler = SimpleITK.ResampleImageFilter()
    resampler.SetSize(list(map(int, target.shape)))
    resampler.SetTransform(
        SimpleITK.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())
    )
    resampler.SetInterpolator(SimpleITK.sitkNearestNeighbor if is_mask else SimpleITK.sitkLinear)
    resampler.SetDefaultPixelValue(0 if is_mask else float(values.min()))
    image = SimpleITK.GetImageFromArray((values if is_mask else values.astype(np.float32)).T, False)
    return SimpleITK.GetArrayFromImage(resampler.Execute(image)).T


def _estimate_coverage(source: Geometry, target: Geometry) -> float:
    """Return the fraction of the field of view of ``target`` that is inside that of ``source``."""
    fractions = (np.indices([SAMPLE_COUNT] * 3).reshape(3, -1).T + 0.5) / SAMPLE_COUNT
    matrix = np.linalg.solve(source.affine, target.affine)
    indices = (fractions * target.shape - 0.5) @ matrix[:3, :3].T + matrix[:3, 3]
    return float(((indices >= -0.5) & (indices <= np.subtract(source.shape, 0.5))).all(1).mean())
