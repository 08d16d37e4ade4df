"""Repeating a run from its own config: its initial weights, its split and its steps."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hybridseg.config.config import Config
from hybridseg.config.initial_weights import InitialWeights
from hybridseg.data.case import Case
from hybridseg.data.patients import get_patient
from hybridseg.data.split_record import FILE, SplitRecord
from hybridseg.errors import UserError
from hybridseg.integrity.leakage import Partition, restore_split
from hybridseg.runs.layout import DEFAULTS, SCHEDULE
from hybridseg.runs.metadata import (
    INITIAL_WEIGHTS,
    LENGTH_KEYS,
    RUN_FORMAT,
    SPLIT_KEYS,
    TRAINING_SETTINGS,
)

log = logging.getLogger(__name__)


def is_repetition(config: Config, initial: InitialWeights) -> bool:
    """Return whether ``config`` starts from the weights that its own run did, if it has one.

    Raises:
        UserError: if the run was fine-tuned, and ``--init_from`` is missing.
    """
    if config.path.with_name(DEFAULTS).is_file() and RUN_FORMAT not in config.metadata:
        return False  # A paper's bundle is no run, even if it ships weights.
    recorded = config.metadata.get(INITIAL_WEIGHTS) or {}
    is_fine_tuned = bool(recorded or SplitRecord.load(config.bundle).inherited)
    if is_fine_tuned and config["init_from"] is None:
        source = (
            f"{recorded['name']} (digest {recorded['digest']})" if recorded else "other weights"
        )
        raise UserError(
            f"{config.bundle} was fine-tuned from {source}. Give those weights as --init_from to "
            "repeat it, the run itself to continue from it, or --init_from False to use neither."
        )
    return initial.digest == recorded.get("digest") and is_fine_tuned == bool(initial.weights)


@dataclass(frozen=True)
class OriginalRun:
    """The run in ``directory``, or its fold, that a training with ``config`` repeats."""

    config: Config
    directory: Path

    def restore_partition(self, train: list[Case], validation: list[Case]) -> Partition | None:
        """Return the cases with the original's validation patients, or None to keep this split."""
        record, cases = SplitRecord.load(self.directory), train + validation
        recorded = set(record.validation.values())
        present = [case for case in cases if case["digest"] in recorded]
        if self.config.overridden & SPLIT_KEYS or not present:
            return None
        declares_split = any(
            case.get("part") == "validation" or case.keys() & {"fold", "fold_roles"}
            for case in cases
        )
        if {case["digest"] for case in validation} == recorded:
            return restore_split(record, cases)
        is_edit_detectable = TRAINING_SETTINGS in self.config.metadata
        if declares_split or not is_edit_detectable or 2 * len(present) < len(recorded):
            log.warning(f"The validation cases are not those of {self.directory / FILE}.")
            return None
        log.info(f"Validating on the patients of {self.directory / FILE}. --fold splits anew.")
        patients = set(map(get_patient, present))
        return restore_split(record, cases) or (
            [case for case in cases if get_patient(case) not in patients],
            [case for case in cases if get_patient(case) in patients],
        )

    def read_progress(self, train: list[Case]) -> tuple[float, ...]:
        """Return the progress after each step of a timed original that had the same ``train``."""
        path, record = self.directory / SCHEDULE, SplitRecord.load(self.directory)
        has_same_cases = {case["digest"] for case in train} == set(record.train.values())
        if self.config.overridden & LENGTH_KEYS or not has_same_cases or not path.is_file():
            return ()
        progress = tuple(np.load(path).tolist())
        log.info(f"Repeating the {len(progress)} steps of {path}. --max_minutes times them anew.")
        return progress
