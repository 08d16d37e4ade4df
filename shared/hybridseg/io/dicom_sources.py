"""The tags that a DICOM SEG or RTSTRUCT copies from the slices that it refers to."""

import re
from pathlib import Path
from typing import Any

from hybridseg.errors import UserError
from hybridseg.io.geometry import Geometry

MANUFACTURER = "hybridseg"
SERIES_DESCRIPTION = "Segmentation, for research only"
MAX_LABEL_BYTES = 64
# An output copies these from its source. Anonymizers remove them, and they may be empty.
COPIED_TAGS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName", "PositionReferenceIndicator"),
)
SHARED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")


def fill_missing_tags(
    sources: list[Any], series: Path, geometry: Geometry, modality: str
) -> list[str]:
    """Fill in the required tags that an anonymizer removed from ``sources``. Return warnings.

    ``modality`` names the output in messages.
    """
    for source in sources:
        source.decode()  # Its text must not be read in the output's character set.
        for tag in ("SOPClassUID", "SOPInstanceUID"):
            setattr(source, tag, source.get(tag) or source.file_meta.get(f"MediaStorage{tag}"))
            if not source.get(tag):
                raise UserError(
                    f"{series}: has no {tag}, so a DICOM {modality} cannot refer to it."
                )
        for tag in COPIED_TAGS:
            setattr(source, tag, _get_valid_value(source, tag))
        for tag in {"ImageOrientationPatient", "PixelSpacing"}.intersection(sources[0].dir()):
            source[tag] = sources[0][tag]  # They differ by rounding, which highdicom refuses.
        source.SliceThickness = source.get("SliceThickness") or f"{geometry.spacing[2]:.6g}"
    return [warning for tag in SHARED_UIDS for warning in _unify_uid(sources, tag, modality)]


def _unify_uid(sources: list[Any], tag: str, modality: str) -> list[str]:
    """Give all ``sources`` one value of ``tag``, as an output refers to one. Return any warning."""
    from pydicom.uid import generate_uid

    stated = [source.get(tag) or None for source in sources]
    shared = next(filter(None, stated), None)
    for source in sources:
        setattr(source, tag, shared or generate_uid(entropy_srcs=[tag, sources[0].SOPInstanceUID]))
    if shared and len(set(stated)) == 1:
        return []
    cause = (
        f"Its slices differ in {tag}, and the {modality} has the first"
        if shared
        else f"It has no {tag}"
    )
    return [f"{cause}, so viewers may not link the {modality} to its slices."]


def _get_valid_value(source: Any, tag: str) -> Any:
    """Return the value of ``tag``, or an empty string if it is missing or invalid."""
    from pydicom.valuerep import DA, TM

    if not (value := source.get(tag)) or (tag == "PatientSex" and value not in ("M", "F", "O")):
        return ""
    try:
        {"DA": DA, "TM": TM}.get(source[tag].VR, str)(value)
    except ValueError:
        return ""
    return value


def format_segment_label(name: str) -> str:
    """Return ``name`` without the characters and the length that DICOM's LO type forbids."""
    text = re.sub(r"[\\\x00-\x1f]", " ", name)
    return text.encode()[:MAX_LABEL_BYTES].decode(errors="ignore").strip()
