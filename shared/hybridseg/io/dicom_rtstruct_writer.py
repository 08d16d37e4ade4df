"""Writing a mask as a DICOM RTSTRUCT, and recognizing such a file."""

import zlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from hybridseg import __version__
from hybridseg.errors import UserError
from hybridseg.io import dicom
from hybridseg.io.atomic import open_atomic
from hybridseg.io.contours import trace_contours
from hybridseg.io.dicom_plane import Plane
from hybridseg.io.dicom_rtstruct import read_points
from hybridseg.io.dicom_sources import (
    COPIED_TAGS,
    MANUFACTURER,
    SERIES_DESCRIPTION,
    fill_missing_tags,
    format_segment_label,
)
from hybridseg.io.dicom_stack import read_stack
from hybridseg.io.geometry import LPS_TO_RAS
from hybridseg.io.masks import get_class_color
from hybridseg.io.reading import translate_read_errors

SUFFIX = ".rtstruct.dcm"
STUDY_CLASS_UID = "1.2.840.10008.3.1.2.3.1"  # By convention, in RTReferencedStudySequence.


def write_rtstruct(path: Path, mask: NDArray, series: Path, names: Mapping[int, str]) -> list[str]:
    """Write ``mask`` with one ROI per class, numbered by its id, and return any warnings.

    Args:
        mask: class ids on the grid of ``series``.
        series: the DICOM series that the contours refer to.
        names: the name of each foreground class, by id.
    """
    from pydicom import FileMetaDataset, uid

    phases, geometry, _ = read_stack(series)
    planes, mask = phases[0], geometry.select_acquired_slices(mask)
    sources = list({plane.path: plane.header for plane in planes}.values())
    warnings = fill_missing_tags(sources, series, geometry, "RTSTRUCT")
    source, now = sources[0], datetime.now().astimezone()
    contours: dict[int, list[Any]] = {class_id: [] for class_id in names}
    for plane, ids in zip(planes, np.moveaxis(mask, 2, 0), strict=True):
        for class_id, contour in _trace_slice(ids, plane):
            contours[class_id].append(contour)
    dataset = _create_item(
        SpecificCharacterSet="ISO_IR 192",
        **{
            tag: source.get(tag)
            for tag in (*COPIED_TAGS, "StudyInstanceUID", "FrameOfReferenceUID")
        },
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(None),
        SeriesInstanceUID=uid.generate_uid(None),
        Modality="RTSTRUCT",
        SeriesNumber=901,
        InstanceNumber=1,
        SeriesDescription=SERIES_DESCRIPTION,
        OperatorsName="",
        Manufacturer=MANUFACTURER,
        ManufacturerModelName=MANUFACTURER,
        SoftwareVersions=__version__,
        StructureSetLabel=MANUFACTURER,
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[_refer_to_series(planes)],
        StructureSetROISequence=[
            _create_item(
                ROINumber=class_id,
                ROIName=format_segment_label(name) or str(class_id),
                ReferencedFrameOfReferenceUID=source.FrameOfReferenceUID,
                ROIGenerationAlgorithm="AUTOMATIC",
            )
            for class_id, name in names.items()
        ],
        ROIContourSequence=[
            _create_item(
                ReferencedROINumber=class_id,
                ROIDisplayColor=list(get_class_color(class_id)),
                **({"ContourSequence": items} if items else {}),
            )
            for class_id, items in contours.items()
        ],
        RTROIObservationsSequence=[
            _create_item(
                ObservationNumber=class_id,
                ReferencedROINumber=class_id,
                RTROIInterpretedType="",
                ROIInterpreter="",
            )
            for class_id in names
        ],
    )
    dataset.StructureSetDescription = _compute_signature(dataset)
    dataset.file_meta = FileMetaDataset()
    # With an explicit VR, ContourData cannot exceed 64 KiB.
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    with open_atomic(path) as file:
        dataset.save_as(file, enforce_file_format=True)
    return warnings


def _create_item(**tags: Any) -> Any:
    from pydicom import Dataset

    item: Any = Dataset()
    item.update(tags)
    return item


def _refer_to_image(plane: Plane) -> Any:
    is_multiframe = dicom.count_frames(plane.header) > 1
    return _create_item(
        ReferencedSOPClassUID=plane.header.SOPClassUID,
        ReferencedSOPInstanceUID=plane.header.SOPInstanceUID,
        **({"ReferencedFrameNumber": plane.frame + 1} if is_multiframe else {}),
    )


def _refer_to_series(planes: list[Plane]) -> Any:
    source = planes[0].header
    series = _create_item(
        SeriesInstanceUID=source.SeriesInstanceUID,
        ContourImageSequence=list(map(_refer_to_image, planes)),
    )
    study = _create_item(
        ReferencedSOPClassUID=STUDY_CLASS_UID,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    return _create_item(
        FrameOfReferenceUID=source.FrameOfReferenceUID, RTReferencedStudySequence=[study]
    )


def _trace_slice(ids: NDArray, plane: Plane) -> Iterator[tuple[int, Any]]:
    """Yield the class id and the ContourSequence item of each component in the (x, y) ``ids``."""
    from pydicom.dataelem import RawDataElement
    from pydicom.tag import Tag

    lps, tag = (LPS_TO_RAS @ plane.affine)[:3], Tag("ContourData")
    for class_id, box in enumerate(ndimage.find_objects(ids), 1):
        for indices in trace_contours(ids[box] == class_id) if box else ():
            points = (indices + [extent.start for extent in box]) @ lps[:, :2].T + lps[:, 3]
            item = _create_item(
                ContourImageSequence=[_refer_to_image(plane)],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
            )
            text = "\\".join(map(str, points.round(5).ravel().tolist())).encode()
            text += b" " * (len(text) % 2)
            # A raw element in its own encoding is written without one Python object per number.
            item[tag] = RawDataElement(tag, "DS", len(text), text, 0, True, True)
            item.set_original_encoding(True, True, item.original_character_set or "iso8859")
            yield class_id, item


def _compute_signature(dataset: Any) -> str:
    names = [str(roi.ROIName) for roi in dataset.StructureSetROISequence]
    checksum = zlib.crc32(ascii(names).encode())
    for item in dataset.ROIContourSequence:
        checksum = zlib.crc32(str(item.ReferencedROINumber).encode(), checksum)
        for contour in item.get("ContourSequence") or ():
            checksum = zlib.crc32(read_points(contour).tobytes(), checksum)
    return f"{MANUFACTURER} mask {checksum:08x}"


def is_hybridseg_rtstruct(path: Path, *, verify_checksum: bool = False) -> bool:
    try:
        with translate_read_errors(path):
            dataset = dicom.read_dataset(path)
            if not dicom.is_rtstruct(dataset) or dataset.get("Manufacturer") != MANUFACTURER:
                return False
            signature = dataset.get("StructureSetDescription")
            return not verify_checksum or signature == _compute_signature(dataset)
    except UserError:
        return False
