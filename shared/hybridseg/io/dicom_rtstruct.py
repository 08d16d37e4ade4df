"""Reading a DICOM RTSTRUCT onto the grid of its scan."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.io import dicom
from hybridseg.io.contours import fill_contours
from hybridseg.io.geometry import LPS_TO_RAS, VOXEL_TOLERANCE, Geometry
from hybridseg.io.reading import translate_read_errors
from hybridseg.io.segments import SegmentPainter

CLOSED_TYPES = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
UNDEFINED_LENGTH = 0xFFFFFFFF
MIN_SPARSE_SLICE_COUNT = 3


def list_segments(dataset: Any) -> list[tuple[str, int]]:
    """Return the name and the number of each ROI, except for points and open lines."""
    contours, segments = _get_contours(dataset), []
    numbers = [int(roi.ROINumber) for roi in dataset.StructureSetROISequence]
    are_valid_ids = all(0 < number < 2**16 for number in numbers)
    for index, (number, roi) in enumerate(
        zip(numbers, dataset.StructureSetROISequence, strict=True)
    ):
        if not contours[number] or any(map(_is_closed, contours[number])):
            segments.append((_get_name(roi), number if are_valid_ids else index + 1))
    return segments


def _get_name(roi: Any) -> str:
    return str(roi.get("ROIName") or "").strip() or f"ROI_{roi.ROINumber}"


def _get_contours(dataset: Any) -> dict[int, list[Any]]:
    """Return the ContourSequence items by ROINumber."""
    if (element := dataset.get_item("ROIContourSequence")) is None:
        raise EOFError("it has no ROIContourSequence")
    # pydicom parses the start of a truncated sequence without an error.
    if element.is_raw and len(element.value or b"") < element.length < UNDEFINED_LENGTH:
        raise EOFError("its ROIContourSequence is incomplete")
    contours: dict[int, list[Any]] = defaultdict(list)
    for item in dataset.ROIContourSequence:
        contours[int(item.ReferencedROINumber)] += item.get("ContourSequence") or []
    return contours


def _is_closed(contour: Any) -> bool:
    return contour.get("ContourGeometricType") in CLOSED_TYPES and "ContourData" in contour


def read_points(contour: Any) -> NDArray:
    """Return the (n, 3) LPS points. Parsing the raw text avoids one Python object per number."""
    value = contour.get_item("ContourData").value or ()
    numbers = value.strip(b" \0").split(b"\\") if isinstance(value, bytes) else value
    points = np.array(numbers, float).reshape(-1, 3)
    if not np.isfinite(points).all():
        raise ValueError("its ContourData is not finite")
    return points


def paint_rtstruct(path: Path, grid: Geometry, painter: SegmentPainter) -> None:
    """Add each ROI to ``painter``, whose mask has the ``acquired_shape`` of ``grid``."""
    with translate_read_errors(path):
        dataset = dicom.read_dataset(path)
        contours = _get_contours(dataset)
        rois = [r for r in dataset.StructureSetROISequence if painter.class_ids.get(_get_name(r))]
        uids = {str(uid) for roi in rois if (uid := roi.get("ReferencedFrameOfReferenceUID"))}
        if grid.has_other_frame_of_reference(uids):
            raise UserError(
                f"{path}: refers to another FrameOfReferenceUID than its scan has, so it was drawn "
                "on another scan."
            )
        for roi in rois:
            closed = list(filter(_is_closed, contours[int(roi.ROINumber)]))
            _paint_roi(_get_name(roi), closed, grid, painter)


def _paint_roi(name: str, contours: list[Any], grid: Geometry, painter: SegmentPainter) -> None:
    polygons: dict[tuple[int, int], list[NDArray]] = defaultdict(list)
    sources: dict[tuple[int, int], set[str]] = defaultdict(set)
    shape, outside_count = np.array(painter.mask.shape), 0
    located = [(c, grid.to_indices(read_points(c) @ LPS_TO_RAS[:3, :3])) for c in contours]
    if not (located := [(contour, indices) for contour, indices in located if len(indices)]):
        return
    # A scan that was converted to NIfTI may have its slices along any axis.
    axis = 2 - int(np.max([np.ptp(indices, axis=0) for _, indices in located], 0)[::-1].argmin())
    for contour, indices in located:
        index = round(indices[:, axis].mean())
        if (indices.max(0) < -0.5).any() or (indices.min(0) > shape - 0.5).any():
            outside_count += 1
        elif np.abs(indices[:, axis] - index).max() > VOXEL_TOLERANCE:
            raise UserError(
                f"{painter.path}: the contours of {name} do not lie in the slices of its scan. "
                "Use the series that they were drawn on, without resampling."
            )
        else:
            polygons[axis, index].append(np.delete(indices, axis, 1))
            sources[axis, index].add(_get_source(contour))
    if not polygons:
        raise UserError(f"{painter.path}: all contours of {name} lie outside its scan.")
    if outside_count:
        painter.warnings.append(f"Some contours of {name} lie outside the scan.")
    indices = np.sort([index for _, index in polygons])
    if len(indices) >= MIN_SPARSE_SLICE_COUNT and np.diff(indices).min() > 1:
        painter.warnings.append(
            f"No two contours of {name} are on adjacent slices. Those between count as background."
        )
    for (_, index), slice_polygons in polygons.items():
        if len(sources[axis, index] - {""}) > 1:
            raise UserError(
                f"{painter.path}: {name} has contours on several images at one position, as with "
                "several phases. A label is for one phase."
            )
        view = np.moveaxis(painter.mask, axis, 0)[index]
        painter.add(name, view, fill_contours(slice_polygons, view.shape))


def _get_source(contour: Any) -> str:
    """Return the UIDs and frame numbers of the images that ``contour`` refers to."""
    return " ".join(
        f"{image.get('ReferencedSOPInstanceUID')}/{image.get('ReferencedFrameNumber')}"
        for image in contour.get("ContourImageSequence") or ()
    )
