"""Choosing validation patients that stay the same as labels arrive."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from hybridseg.data.case import Case
from hybridseg.data.patients import (
    apply_patient_id_regex,
    assign_patients,
    group_by_patient,
    log_patient_grouping,
)
from hybridseg.data.split_record import SplitRecord
from hybridseg.integrity.identity import ImageIndex
from hybridseg.monai_label.decision import MIN_PATIENT_COUNT
from hybridseg.monai_label.examples import Example
from hybridseg.monai_label.run_history import RunHistory
from hybridseg.runs.layout import WEIGHTS

MIN_TOTAL_COUNT = 5
"""With fewer patients than this, no new one is held out."""


class Patient(NamedTuple):
    """What the choice depends on.

    Attributes:
        digest: of one of the patient's images. It orders patients at random, but reproducibly.
        is_trained: whether the served weights were trained on any image of the patient.
        is_held_out: whether an earlier training validated on any image of the patient.
        class_ids: the classes that are drawn in the patient's labels.
    """

    digest: str
    is_trained: bool
    is_held_out: bool
    class_ids: frozenset[int]


def split_examples(
    examples: Sequence[Example],
    history: RunHistory,
    fraction: float,
    patient_id_regex: str | None = None,
    study_images: Sequence[Path] = (),
) -> tuple[list[Example], list[tuple[Example, str]]]:
    """Return the training examples, and the validation examples, each with its patient's key.

    ``study_images`` may include unlabelled ones, whose names show how patients are numbered.
    """
    record = SplitRecord.load(history.served)
    if (weights := history.served / WEIGHTS).is_file():
        record = record.inherit(SplitRecord.from_weights(weights))
    trained, held_out = ImageIndex(record, record.trained_on), history.get_validation_digests()
    patients = {
        Patient(
            min(case["digest"] for case in cases),
            bool(trained.find_patient_images(cases)),
            any(case["digest"] in held_out for case in cases),
            frozenset().union(*(case["example"].drawn_ids for case in cases)),
        ): [case["example"] for case in cases]
        for cases in _group_examples(examples, patient_id_regex, study_images)
    }
    selected = select_validation(list(patients), fraction)
    validation = [
        (example, patient.digest) for patient in selected for example in patients.pop(patient)
    ]
    return [example for group in patients.values() for example in group], validation


def _group_examples(
    examples: Sequence[Example], patient_id_regex: str | None, study_images: Sequence[Path]
) -> list[list[Case]]:
    """Return the cases of each patient. Patients who share an image, or a near-copy, are merged."""
    cases: list[Case] = [
        {"example": example, "image": example.image} | example.identity for example in examples
    ]
    unlabeled = sorted({*study_images} - {example.image for example in examples})
    all_cases = cases + [{"image": image} for image in unlabeled]
    for case in all_cases:
        case.update(id=case["image"].name, part="train")
    assign_patients(all_cases)
    apply_patient_id_regex(cases, patient_id_regex)
    log_patient_grouping(cases)

    index, linked = ImageIndex.from_cases(cases), DisjointSet(case["digest"] for case in cases)
    for group in group_by_patient(cases).values():
        for digest in {case["digest"] for case in group} | index.find_patient_images(group):
            linked.merge(group[0]["digest"], digest)
    groups = defaultdict(list)
    for case in cases:
        groups[linked[case["digest"]]].append(case)
    return list(groups.values())


def select_validation(patients: Sequence[Patient], fraction: float) -> list[Patient]:
    """Return the earlier validation patients, and as many new ones as ``fraction`` requires.

    Up to a third is held out until there are enough to compare weights on. A patient that the
    served weights were trained on is never selected, nor the last training example of a class.
    """
    if fraction == 0:
        return []
    total_count = len(patients)
    target_count = max(round(fraction * total_count), min(MIN_PATIENT_COUNT, total_count // 3))
    target_count *= total_count >= MIN_TOTAL_COUNT
    example_counts = Counter(class_id for patient in patients for class_id in patient.class_ids)
    eligible = [patient for patient in patients if not patient.is_trained]
    selected: list[Patient] = []
    for patient in sorted(eligible, key=lambda patient: (not patient.is_held_out, patient.digest)):
        is_last_example = any(example_counts[class_id] == 1 for class_id in patient.class_ids)
        is_required = len(selected) < target_count and not is_last_example
        if (patient.is_held_out or is_required) and len(selected) < total_count - 1:
            selected.append(patient)
            example_counts.subtract(patient.class_ids)
    return selected
