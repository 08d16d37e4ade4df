"""nnU-Net's ``splits_final.json``: for each fold, the cases to train and to validate on."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from hybridseg.data.case import Case
from hybridseg.data.files import get_stem
from hybridseg.data.series import get_listed_name
from hybridseg.errors import UserError, format_list
from hybridseg.io.reading import translate_read_errors

log = logging.getLogger(__name__)

SPLITS_FILE = "splits_final.json"
TRAIN, VALIDATION = "train", "val"


def find_splits_file(root: Path) -> Path | None:
    """Return the file in ``root``, or in that data set's ``nnUNet_preprocessed`` directory."""
    root = Path(os.path.normpath(root.absolute()))
    directories = [root]
    if root.parent.name == "nnUNet_raw":
        directories.append(root.parents[1] / "nnUNet_preprocessed" / root.name)
    if preprocessed := os.environ.get("nnUNet_preprocessed"):  # noqa: SIM112
        directories.append(Path(preprocessed, root.name))
    return next(filter(Path.is_file, (path / SPLITS_FILE for path in directories)), None)


def assign_fold_roles(cases: Sequence[Case], path: Path) -> list[Case]:
    """Return the cases that ``path`` lists, with ``fold_roles``: a role or None for each fold."""
    folds = _read_folds(path)
    listed, unlisted = [], []
    for case in cases:
        name = get_stem(get_listed_name(case))
        roles = [fold.get(name) or fold.get(name.removesuffix("_0000")) for fold in folds]
        if any(roles):
            listed.append(case | {"fold_roles": roles})
        else:
            unlisted.append(case["id"])
    if not listed:
        raise UserError(f"{path}: names none of the data set's cases, such as {unlisted[0]}.")
    log.info(f"The folds are those of {path}.")
    if unlisted:
        log.warning(format_list(f"Left out, as {SPLITS_FILE} does not list them", unlisted))
    return listed


def split_by_fold_roles(cases: Sequence[Case], fold: int) -> tuple[list[Case], list[Case]]:
    """Return the training and validation cases of ``fold``."""
    if fold >= (fold_count := len(cases[0]["fold_roles"])):
        raise UserError(f"There is no fold {fold}: {SPLITS_FILE} has {fold_count}.")
    train, validation = (
        [case for case in cases if case["fold_roles"][fold] == role] for role in (TRAIN, VALIDATION)
    )
    if not train:
        raise UserError(f"Fold {fold} of {SPLITS_FILE} trains on none of the data set's cases.")
    return train, validation


def _read_folds(path: Path) -> list[dict[str, str]]:
    """Return each fold's roles by case name."""
    with translate_read_errors(path):
        stored = path.read_bytes()
    try:
        folds = [({*fold[TRAIN]}, {*fold[VALIDATION]}) for fold in json.loads(stored)]
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(
            f'{path}: must be a JSON list like [{{"train": ["case_1"], "val": ["case_2"]}}].'
        ) from error
    for index, (train, validation) in enumerate(folds):
        if overlap := sorted(map(str, train & validation)):
            raise UserError(
                format_list(f"{path}: fold {index} trains and validates on these", overlap)
            )
    return [
        {str(name): TRAIN if name in train else VALIDATION for name in train | validation}
        for train, validation in folds
    ]
