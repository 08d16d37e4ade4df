"""Assigning each case to a patient, the unit by which data is split.

A case gets its ``patient`` and the ``patient_source`` of that. A declared patient also gets a
``patient_digest``, which identifies it in other data sets.
"""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence

from hybridseg.data.case import Case, get_image_paths
from hybridseg.data.patient_names import infer_patients
from hybridseg.data.series import get_listed_name
from hybridseg.errors import UserError, format_list
from hybridseg.io.dicom_privacy import read_patient_digest

log = logging.getLogger(__name__)

FROM_NAMES, FROM_DICOM = "directory and file names", "DICOM's PatientID"
FROM_DATA_SET, FROM_REGEX = "the data set's own ids", "--patient_id_regex"
REGEX_HINT = (
    "--patient_id_regex sets the patients: its first group, found in a case's relative path, is "
    "the patient, and '(.*)' makes each image a patient."
)
MAX_LOGGED_PATIENTS = 5


def assign_patients(cases: Sequence[Case]) -> None:
    """Set each case's patient in place: its own ``patient``, or DICOM's, or one from its name."""
    inferred = infer_patients(list(map(get_listed_name, cases)), [case["part"] for case in cases])
    for case in cases:
        if "patient" in case:
            _declare_patient(case, case["patient"], FROM_DATA_SET)
        elif digest := read_patient_digest(get_image_paths(case)[0]):
            case["patient_digest"] = digest
    _name_dicom_patients(cases, inferred)
    declared = {
        name: case["patient"]
        for case, name in zip(cases, inferred, strict=True)
        if "patient" in case
    }
    for case, name in zip(cases, inferred, strict=True):
        if "patient" not in case:
            case.update(patient=declared.get(name, name), patient_source=FROM_NAMES)


def apply_patient_id_regex(cases: Sequence[Case], regex: str | re.Pattern[str] | None) -> None:
    """Set each case's patient in place to the first group that ``regex`` finds in its id."""
    if regex is None:
        return
    matches = list(map(compile_patient_id_regex(regex).search, (case["id"] for case in cases)))
    patients = [match[1] if match else None for match in matches]
    if unmatched := [case["id"] for case, name in zip(cases, patients, strict=True) if not name]:
        raise UserError(
            format_list("--patient_id_regex finds no patient in these paths", unmatched)
        )
    for case, patient in zip(cases, patients, strict=True):
        _declare_patient(case, str(patient), FROM_REGEX)


def compile_patient_id_regex(regex: object) -> re.Pattern[str]:
    """Return the pattern, and refuse one that is invalid or has no group."""
    try:
        pattern = regex if isinstance(regex, re.Pattern) else re.compile(str(regex))
    except re.error as error:
        raise UserError(f"--patient_id_regex {regex} is invalid: {error}.") from error
    if not pattern.groups:
        raise UserError(
            f"--patient_id_regex {regex} needs a group around the patient, as in '(p\\d+)_'."
        )
    return pattern


def get_patient(case: Case) -> str:
    """Return the patient. A case of an application's own list that names none is its own."""
    return str(case["patient"]) if "patient" in case else str((case["image"], case.get("row")))


def group_by_patient(cases: Sequence[Case]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[get_patient(case)].append(case)
    return dict(groups)


def require_undivided_patients(
    train: Sequence[Case], held_out: Sequence[Case], held_out_name: str
) -> None:
    """Refuse a declared patient who is in both lists. ``held_out_name`` is for the message."""
    train_groups, held_out_groups = (
        group_by_patient([c for c in cases if c.get("patient_source", FROM_NAMES) != FROM_NAMES])
        for cases in (train, held_out)
    )
    if divided := [
        f"{train_groups[patient][0]['id']} and {cases[0]['id']}, by {cases[0]['patient_source']}"
        for patient, cases in held_out_groups.items()
        if patient in train_groups
    ]:
        heading = f"These patients are both in training and in {held_out_name}"
        raise UserError(f"{format_list(heading, divided)}\nKeep each on one side. {REGEX_HINT}")


def log_patient_grouping(cases: Sequence[Case]) -> None:
    """Print how images were grouped, if any patient has several."""
    groups = group_by_patient(cases)
    sources = sorted({case["patient_source"] for case in cases if "patient_source" in case})
    if sources == [FROM_NAMES] and sum("patient_digest" in case for case in cases) > 1:
        log.info("All DICOM images have one PatientID, so it is not used to tell patients apart.")
    if not sources or len(groups) == len(cases):
        return
    lines = [
        f"{patient}: {', '.join(case['id'] for case in group[:3])}"
        + f" and {len(group) - 3} more" * (len(group) > 3)
        for patient, group in groups.items()
        if len(group) > 1
    ]
    heading = f"Grouped {len(cases)} images into {len(groups)} patients, by {' and '.join(sources)}"
    log.info(format_list(heading, lines, MAX_LOGGED_PATIENTS))
    if FROM_NAMES in sources:
        log.info(REGEX_HINT)


def _declare_patient(case: Case, patient: str, source: str) -> None:
    digest = hashlib.sha256(f"patient {patient}".encode()).hexdigest()[:16]
    case.update(patient=patient, patient_source=source, patient_digest=digest)


def _name_dicom_patients(cases: Sequence[Case], inferred: Sequence[str]) -> None:
    """Name each PatientID after its first file, so that reports contain not even its digest."""
    groups = defaultdict(list)
    for case, name in zip(cases, inferred, strict=True):
        if "patient_digest" in case and "patient" not in case:
            groups[case["patient_digest"]].append((case, name))
    if len(cases) > 1 and any(len(group) == len(cases) for group in groups.values()):
        return  # An anonymizer's constant.
    used_names = {case["patient"] for case in cases if "patient" in case}
    for group in groups.values():
        first, name = group[0]
        used_names.add(name := first["id"] if name in used_names else name)
        for case, _ in group:
            case.update(patient=name, patient_source=FROM_DICOM)
