"""Dividing a data set's patients between training and validation."""

import re
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.nnunet_splits import (
    SPLITS_FILE,
    assign_fold_roles,
    find_splits_file,
    split_by_fold_roles,
)
from hybridseg.data.patients import (
    REGEX_HINT,
    apply_patient_id_regex,
    log_patient_grouping,
    require_undivided_patients,
)
from hybridseg.errors import UserError, format_list
from hybridseg.io.images import PHOTO

FOLDS = 5
EACH = "each"  # The --fold that trains every fold in turn.
FOLD_SEED = 12345  # nnU-Net's. It is not --seed, so that all runs of a fold share their cases.


def split_by_patient(cases: list[Case], fold: int) -> tuple[list[Case], list[Case]]:
    """Training and validation cases. A lone patient leaves none to validate on.

    Where a data list gives every case a ``fold``, or nnU-Net's splits give ``fold_roles``, those
    decide.
    """
    if any("fold_roles" in case for case in cases):
        train, validation = split_by_fold_roles(cases, fold)
        require_undivided_patients(train, validation, f"fold {fold} of {SPLITS_FILE}")
        return train, validation
    if any("fold" in case for case in cases):
        if unplaced := [case["id"] for case in cases if "fold" not in case]:
            raise UserError(format_list("The data list gives folds, but not for these", unplaced))
        train = [case for case in cases if case["fold"] != str(fold)]
        if len(train) in (0, len(cases)):
            raise UserError(f"--fold {fold} must be some of the data list's cases, and not all.")
        validation = [case for case in cases if case["fold"] == str(fold)]
        require_undivided_patients(train, validation, f"fold {fold} of the data list")
        return train, validation
    patients = sorted({case["patient"] for case in cases})
    if fold >= len(patients):
        raise UserError(f"There is no fold {fold} with only {len(patients)} patients. {REGEX_HINT}")
    if len(patients) == 1:
        return cases, []
    held_out = set(np.array_split(_shuffled(patients), FOLDS)[fold])
    return (
        [case for case in cases if case["patient"] not in held_out],
        [case for case in cases if case["patient"] in held_out],
    )


def divide_by_patient(cases: list[Case], fractions: tuple[float, float]) -> list[list[Case]]:
    """Return test, validation and training cases, given the ``fractions`` of the first two."""
    patients = _shuffled(sorted({case["patient"] for case in cases}))
    groups = np.split(patients, np.cumsum([round(share * len(patients)) for share in fractions]))
    return [[case for case in cases if case["patient"] in group] for group in map(set, groups)]


def _shuffled(patients: list[str]) -> NDArray:
    return np.array(patients, object)[np.random.RandomState(FOLD_SEED).permutation(len(patients))]


class Split:
    """The cases to train and validate on. It never includes the data set's test part.

    The folder is read on first use, because MONAI Label brings its own lists and has none.
    """

    def __init__(
        self,
        dataset_dir: str | Path | None,
        fold: int | str,
        paper_split: bool = False,
        image_kind: str | None = PHOTO,
        paper: str | None = None,
        patient_id_regex: str | re.Pattern[str] | None = None,
        skip_unlabeled: bool = False,
    ) -> None:
        self.dataset_dir, self.fold, self.paper_split = dataset_dir, fold, paper_split
        self.image_kind, self.paper, self.patient_id_regex = image_kind, paper, patient_id_regex
        self.skip_unlabeled = skip_unlabeled

    @cached_property
    def dataset(self) -> LabeledDataset:
        dataset = LabeledDataset(
            self.dataset_dir, self.paper_split, self.image_kind, self.paper, self.skip_unlabeled
        )
        if dataset.is_test_part:
            raise UserError(f"{dataset.root}: is a test part. Train on the folder above it.")
        dataset.warn_of_unused_files()
        cases = dataset.get_cases("train", "validation")
        apply_patient_id_regex(cases + _get_labeled_test_cases(dataset), self.patient_id_regex)
        log_patient_grouping(cases)
        return dataset

    @cached_property
    def _parts(self) -> list[list[Case]]:
        train, fractions = self.dataset.get_cases("train"), self.dataset.paper_split.fractions
        if fractions:
            return divide_by_patient(train, fractions)
        return [[], self.dataset.get_cases("validation"), train]

    @cached_property
    def _lists(self) -> tuple[list[Case], list[Case]]:
        _, validation, train = self._parts
        if not train:
            raise UserError(f"{self.dataset_dir}: has no training part.")
        has_own_split = validation or any("fold" in case for case in train)
        if (
            self.fold != "all"
            and not has_own_split
            and (path := find_splits_file(self.dataset.root))
        ):
            train = assign_fold_roles(train, path)
        if self.fold in ("all", EACH):
            return train + validation, []
        if validation and self.fold != 0:
            raise UserError(
                f"--fold {self.fold} does not apply: {self.dataset_dir} has a validation part."
                + " For five folds, add --paper_split False."
                * bool(self.dataset.paper_split.fractions)
            )
        require_undivided_patients(train, validation, "the validation part")
        return (train, validation) if validation else split_by_patient(train, int(self.fold))

    @property
    def train(self) -> list[Case]:
        return self._lists[0]

    @property
    def validation(self) -> list[Case]:
        return self._lists[1]

    @property
    def set_aside(self) -> list[Case]:
        """The test cases of a paper that gives only their share."""
        return self._parts[0]

    @property
    def test(self) -> list[Case]:
        """Every case that evaluation may score as a test case."""
        return self.set_aside + _get_labeled_test_cases(self.dataset)


def _get_labeled_test_cases(dataset: LabeledDataset) -> list[Case]:
    return [case for case in dataset.get_cases("test") if "label" in case]
