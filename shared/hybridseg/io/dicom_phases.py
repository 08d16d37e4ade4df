"""Sorting the planes of a DICOM series by position, and by phase where positions repeat."""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from hybridseg.errors import UserError
from hybridseg.io import dicom
from hybridseg.io.dicom_plane import Plane, project_onto_normal

POSITION_TOLERANCE = 1e-3  # In mm.
PHASE_TAGS = (
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("", "TemporalPositionIdentifier"),
    ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime"),
    ("", "NominalPercentageOfCardiacPhase"),
    ("RespiratorySynchronizationSequence", "NominalPercentageOfRespiratoryPhase"),
    ("MREchoSequence", "EffectiveEchoTime"),
    ("", "EchoTime"),
    ("MRDiffusionSequence", "DiffusionBValue"),
    ("", "TriggerTime"),
    ("", "FrameReferenceTime"),
    ("", "AcquisitionNumber"),
    ("FrameContentSequence", "FrameAcquisitionDateTime"),
    ("", "AcquisitionDate"),
    ("", "AcquisitionTime"),
    ("MRImageFrameTypeSequence", "FrameType"),
    ("", "ImageType"),
)
"""The functional group, if any, and the keyword of each tag that orders phases, by precedence."""
UNTAGGED_PHASES = "No time or echo tag distinguishes its phases, so InstanceNumber orders them."


def group_by_position(planes: list[Plane]) -> list[list[Plane]]:
    """Return the planes at each position, in ascending order and without duplicate files."""
    order = np.argsort(offsets := project_onto_normal(planes), kind="stable")
    groups = [[planes[order[0]]]]
    for index, step in zip(order[1:], np.diff(offsets[order]), strict=True):
        if step > POSITION_TOLERANCE:
            groups.append([planes[index]])
        elif not any(_is_duplicate(planes[index], other) for other in groups[-1]):
            groups[-1].append(planes[index])
    return groups


def _is_duplicate(first: Plane, second: Plane) -> bool:
    """Return whether two files have the same UID and pixels, as a slice that was sent twice has."""
    first_uid, second_uid = (plane.header.get("SOPInstanceUID") for plane in (first, second))
    if first.path == second.path or first_uid != second_uid:
        return False
    first_pixels, second_pixels = (
        dicom.read_dataset(plane.path, pixels=True).get("PixelData") for plane in (first, second)
    )
    return first_pixels == second_pixels


def join_cine_slices(stacks: list[list[Plane]]) -> list[list[Plane]]:
    """Join parallel cine slices that each have their own SeriesInstanceUID, as Siemens writes them.

    Any other ``stacks`` are returned unchanged.
    """
    if len(stacks) < 2 or any(len(planes) < 2 for planes in stacks):
        return stacks
    first = stacks[0][0]
    for planes in stacks:
        is_same_study = all(
            planes[0].header.get(tag) == first.header.get(tag)
            for tag in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID")
        )
        is_one_slice = np.ptp(project_onto_normal(planes)) <= POSITION_TOLERANCE
        if not (is_same_study and is_one_slice and planes[0].has_same_axes(first)):
            return stacks
    offsets = np.sort(project_onto_normal([planes[0] for planes in stacks]))
    if np.diff(offsets).min() <= POSITION_TOLERANCE:
        return stacks
    return [[plane for planes in stacks for plane in planes]]


def sort_phases(planes: list[Plane], path: Path) -> tuple[list[list[Plane]], list[str]]:
    """Return ``planes`` indexed (phase, slice), and any warning.

    Raises:
        UserError: if the positions differ in their number of phases, or no tag orders those.
    """
    groups = group_by_position(planes)
    if len(groups) == sum(map(len, groups)):
        return [[plane for (plane,) in groups]], []
    phase_count = Counter(map(len, groups)).most_common(1)[0][0]
    warnings = set()
    for index, group in enumerate(groups):
        if len(group) != phase_count:
            raise UserError(
                f"{path}: has repeated positions, but not the same number of phases at each. The "
                f"position of {' and '.join(plane.name for plane in group[:2])} has {len(group)}, "
                f"and the usual count is {phase_count}. Add the missing files, or remove the "
                "extra ones."
            )
        keyed = sorted(((_get_phase_key(plane), plane) for plane in group), key=lambda k: k[0])
        for (first_key, first), (second_key, second) in pairwise(keyed):
            if first_key == second_key:
                raise UserError(
                    f"{path}: has repeated positions. {first.name} and {second.name} have the "
                    "same position, and no time, echo or InstanceNumber tag orders them. Give "
                    "each phase its own directory."
                )
            if first_key[:-1] == second_key[:-1]:
                warnings.add(UNTAGGED_PHASES)
        groups[index] = [plane for _, plane in keyed]
    return [list(phase) for phase in zip(*groups, strict=True)], list(warnings)


def _get_phase_key(plane: Plane) -> list[tuple[float, str]]:
    """Return the sort key of each of ``PHASE_TAGS``, followed by that of InstanceNumber."""
    values = [(plane.get_value(tag) if tag[0] else plane.header.get(tag[1])) for tag in PHASE_TAGS]
    return list(map(_to_sort_key, (*values, plane.header.get("InstanceNumber"))))


def _to_sort_key(value: Any) -> tuple[float, str]:
    try:
        return float(value), ""
    except TypeError, ValueError:
        return 0, str(value or "")
