"""Excluding training images and training patients from a model's scores."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from hybridseg.data.case import Case
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.patients import apply_patient_id_regex, get_patient, group_by_patient
from hybridseg.data.prefetch import map_cases
from hybridseg.data.split_record import SplitRecord
from hybridseg.errors import UserError
from hybridseg.integrity.identity import ImageIndex, identify_image, load_identity


class LeakageFilter:
    """Decides for each loaded case whether it may be scored, and counts the decisions.

    A patient that one member of an ensemble has not seen is scored by that member only.

    Args:
        record: the images that the weights have seen.
        keep_trained: score those too, and only count them.
        exempt: with masks from ``--pred_dir``, the ids of those that other models made.
    """

    def __init__(
        self, record: SplitRecord, keep_trained: bool, exempt: Collection[str] | None = None
    ) -> None:
        self.keep_trained = keep_trained
        self.members = (
            {} if keep_trained or record.test or exempt is not None else record.held_out_by
        )
        self.counts: Counter[str] = Counter()
        self.exempt = exempt or ()
        self._unscored = () if keep_trained else ("train", "patient")
        self._skips_validation = bool(record.test) and not keep_trained
        self._trained = record.trained_on
        self._index = ImageIndex(record, {*self._trained, *record.validation.values()})
        self._patients: dict[str, Case] = {}
        self._patient_images: dict[str, set[str]] = {}

    def match_patients(
        self,
        cases: Sequence[Case],
        dataset: LabeledDataset,
        regex: str | None,
        is_stored_regex: bool,
    ) -> None:
        """Look up the patients of ``cases`` by all of their images, in any part of ``dataset``.

        Args:
            regex: the ``patient_id_regex``.
            is_stored_regex: whether it is the run's, which need not fit other data.
        """
        scored = {case["id"]: dict(case) for case in cases}
        others = [
            dict(c) for c in dataset.get_cases("train", "validation") if c["id"] not in scored
        ]
        try:
            apply_patient_id_regex([*scored.values(), *others], regex)
        except UserError:
            if not is_stored_regex:
                raise
        self._patients = {
            name: {key: case[key] for key in ("patient", "patient_digest") if key in case}
            for name, case in scored.items()
        }
        patients = {get_patient(case) for name, case in scored.items() if name not in self.exempt}
        groups = [
            group
            for patient, group in group_by_patient([*scored.values(), *others]).items()
            if self._trained and patient in patients and len(group) > 1
        ]

        def match_group(group: list[Case]) -> tuple[str, set[str]]:
            digests = set[str]()
            for case in group:
                with suppress(UserError):  # Scoring reports an unreadable image.
                    identity = load_identity(case)
                    digests |= self._index.find_patient_images([case | identity])
                if digests & self._trained and not self.members:
                    break
            return get_patient(group[0]), digests

        if groups:
            self._patient_images = dict(map_cases("Checking patients", match_group, groups)[0])

    def __call__(self, case: Case) -> bool:
        case.update(self._patients.get(case["id"], {}))
        if case["id"] in self.exempt:
            return True
        identified = case | identify_image(case)
        copies = self._index.find_copies(identified)
        related = copies | self._index.find_patient_images([identified])
        related |= self._patient_images.get(case.get("patient", ""), set())
        members = {self.members.get(digest) for digest in related & self._trained}
        if not members:
            category = "validation" if related else "new"
        elif len(members) == 1 and None not in members:
            category, case["member"] = "fold", members.pop()
        else:
            category = "train" if copies & self._trained else "patient"
        self.counts[category] += 1
        return not (
            category in self._unscored or (category == "validation" and self._skips_validation)
        )

    def includes_held_out_cases(self) -> bool:
        """Return whether a validation case of the run or of one of its folds was scored."""
        has_validation = self.counts["validation"] and not self._skips_validation
        return bool(has_validation or self.counts["fold"])

    def format_sentences(self) -> list[str]:
        sentences = []
        verb = "Scores are inflated by" if self.keep_trained else "Left out"
        if count := self.counts["train"]:
            sentences.append(f"{verb} {count} images that the weights were trained on.")
        if count := self.counts["patient"]:
            sentences.append(
                f"{verb} {count} other images of patients that the weights were trained on. "
                "--patient_id_regex sets the patients."
            )
        if (count := self.counts["validation"]) and self._skips_validation:
            sentences.append(f"Left out {count} validation images, as the run has a test part.")
        elif count:
            sentences.append(f"{count} of the images were the run's validation cases.")
        if count := self.counts["fold"]:
            sentences.append(
                f"{count} were cross-validated: each by the one fold that had not seen it."
            )
        return sentences
