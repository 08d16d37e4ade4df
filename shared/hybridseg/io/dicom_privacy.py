"""Hashing DICOM's PatientID. This module never returns the value itself."""

import hashlib
import re
from pathlib import Path
from typing import Any

from hybridseg.errors import UserError
from hybridseg.io import dicom, dicom_stack
from hybridseg.io.reading import translate_read_errors

PLACEHOLDER_ID = re.compile(r"(anon(ymous|ymi[sz]ed)?|unknown|none|n/?a|removed|[\W_0x]*)", re.I)
"""The constants that anonymizers write into PatientID."""


def read_patient_digest(path: Path) -> str | None:
    """Return a digest of the PatientID of a DICOM file or series directory.

    The result is None for other formats, an unreadable header, and an empty or placeholder id.
    """
    try:
        with translate_read_errors(path):
            header = _read_image_header(path)
            patient_id = "" if header is None else str(header.get("PatientID") or "").strip()
    except UserError:
        return None
    if PLACEHOLDER_ID.fullmatch(patient_id):
        return None
    return hashlib.sha256(f"PatientID {patient_id}".encode()).hexdigest()[:16]


def _read_image_header(path: Path) -> Any:
    if not path.is_dir():
        return dicom.read_dataset(path) if dicom.is_dicom(path) else None
    headers = map(dicom.read_dataset, dicom_stack.list_member_files(path))
    return next((header for header in headers if "BitsAllocated" in header), None)
