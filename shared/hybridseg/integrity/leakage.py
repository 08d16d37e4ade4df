"""Separating a training's validation and test cases from all images that it trains on."""

import logging
from collections import defaultdict
from collections.abc import Sequence

from hybridseg.data.cache import Cache
from hybridseg.data.case import Case
from hybridseg.data.patients import (
    REGEX_HINT,
    get_patient,
    group_by_patient,
    require_undivided_patients,
)
from hybridseg.data.prefetch import map_cases
from hybridseg.data.split_record import SplitRecord
from hybridseg.errors import UserError, format_list
from hybridseg.integrity.identity import ImageIndex, load_identity

log = logging.getLogger(__name__)

Partition = tuple[list[Case], list[Case]]
"""Training and validation cases."""


def restore_split(record: SplitRecord, cases: Sequence[Case]) -> Partition | None:
    """Return ``cases`` as ``record`` divides and orders them, or None if they have changed."""
    pool = defaultdict(list)
    for case in cases:
        pool[case["digest"]].append(case)
    if pool.keys() != {*record.train.values(), *record.validation.values()}:
        return None
    partition: Partition = [], []
    for part, digests in zip(partition, (record.train, record.validation), strict=True):
        for name, digest in digests.items():
            if not (copies := pool[digest]):
                return None
            part.append(copies.pop(next((i for i, c in enumerate(copies) if c["id"] == name), 0)))
    return partition


def identify_test_cases(cases: list[Case], cache: Cache) -> list[Case]:
    """Return the labelled test cases with their identities. Evaluation reports unreadable ones."""

    def identify_case(case: Case) -> Case:
        record = cache.get_record(case, "identity", lambda c: ({"case": load_identity(c)}, {}))
        return case | record["case"]

    return map_cases("Checking the test part", identify_case, cases)[0]


def remove_leaks(
    train: list[Case], validation: list[Case], test: Sequence[Case], ancestry: SplitRecord
) -> Partition:
    """Return training and validation cases that share no patient and no image.

    Args:
        test: identified test cases, whose copies are removed from both lists.
        ancestry: the record of the initial weights. Their patients move to training.
    """
    require_undivided_patients(train + validation, test, "the test part")
    train, validation = _remove_test_copies(train, validation, test)
    validation, moved = _partition_patients(validation, ImageIndex(ancestry, ancestry.trained_on))
    _log_cases(
        "Moved from validation to training, as --init_from was trained on the patient", moved
    )
    train = train + moved

    index = ImageIndex.from_cases(train)
    validation, copies = _partition_patients(validation, index)
    inherited = ancestry.trained_on
    constant = [c for c in validation if c["digest"] in inherited or index.find_copies(c)]
    heading = "Left out of validation, as training has the same image, or a copy of that patient's"
    _log_cases(heading, copies + constant)

    patients = set(map(get_patient, train))
    divided = [case for case in validation if get_patient(case) in patients]
    _log_cases("Left out of validation, as their names suggest a training patient", divided)
    if divided:
        log.warning(REGEX_HINT)
    excluded = set(map(id, constant + divided))
    return train, [case for case in validation if id(case) not in excluded]


def _remove_test_copies(
    train: list[Case], validation: list[Case], test: Sequence[Case]
) -> Partition:
    """Keep the test part whole, unless it is mostly a sample of the training images."""
    if not test:
        return train, validation
    index = ImageIndex.from_cases(train + validation)
    matches = [(case, index.find_copies(case)) for case in test if not case["is_constant"]]
    repeated = [case for case, digests in matches if digests]
    if 2 * len(repeated) > len(test):
        _log_cases("These test images are copies of training images, and are not scored", repeated)
        return train, validation
    index = ImageIndex(SplitRecord(), {digest for _, digests in matches for digest in digests})
    train, train_copies = _partition_patients(train, index)
    validation, validation_copies = _partition_patients(validation, index)
    heading = "Left out, as the test part has the same image, or a copy of that patient's"
    if not train:
        raise UserError(format_list(f"No training case remains. {heading}", _get_ids(train_copies)))
    _log_cases(heading, train_copies + validation_copies)
    return train, validation


def _partition_patients(cases: list[Case], index: ImageIndex) -> Partition:
    """Return the cases of the patients that ``index`` lacks, and those of the ones that it has."""
    groups = group_by_patient(cases)
    indexed_patients = {
        patient for patient, group in groups.items() if index.find_patient_images(group)
    }
    return (
        [case for case in cases if get_patient(case) not in indexed_patients],
        [case for case in cases if get_patient(case) in indexed_patients],
    )


def _get_ids(cases: Sequence[Case]) -> list[str]:
    return [case["id"] for case in cases]


def _log_cases(heading: str, cases: Sequence[Case]) -> None:
    if cases:
        log.warning(format_list(heading, _get_ids(cases)))
