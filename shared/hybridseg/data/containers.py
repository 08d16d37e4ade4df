"""Listing the cases of data sets whose labels are not one image file each."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from hybridseg.data.case import Case
from hybridseg.errors import UserError
from hybridseg.io.frame_store import list_frames
from hybridseg.io.outlines import is_outline_file, read_outlines

Listing = tuple[list[Case], list[str]]
"""The cases, and an error message for each excluded image."""


def list_outlined_images(root: Path, images: Sequence[Path], containers: Sequence[Path]) -> Listing:
    """List DDTI's cases. ``7.xml`` annotates ``7_1.jpg`` and ``7_2.jpg``, of one patient."""
    annotations = {file.with_suffix(""): file for file in containers if is_outline_file(file)}
    cases, errors = [], []
    for image in images:
        patient = image.with_name(image.name.partition("_")[0])
        label = root / annotations.get(patient, patient.with_suffix(".xml"))
        try:
            read_outlines(label, image)
        except UserError as error:
            errors.append(str(error))
            continue
        fields = {"id": image.as_posix(), "patient": patient.as_posix(), "part": "train"}
        cases.append(fields | {"image": root / image, "label": label})
    return cases, errors


def list_stored_frames(root: Path, images: Sequence[Path], containers: Sequence[Path]) -> Listing:
    """List AIMI's rows as cases. The file has no patient ids, so each nodule is a patient."""
    cases, name_counts = [], Counter[str]()
    for file in containers:
        for row, parts in enumerate(list_frames(root / file)):
            nodule, number = (re.sub(r"[^\w-]", "-", part).strip("_") for part in parts)
            directory = file.with_name(file.stem.replace(".", "_")).as_posix()
            name_counts[name := f"{directory}/{nodule}_{number}"] += 1
            name += f"_row{row}" if name_counts[name] > 1 else ""
            fields = {"id": name, "patient": f"{directory}/{nodule}", "part": "train"}
            cases.append(fields | {"image": root / file, "label": root / file, "row": row})
    return cases, []
