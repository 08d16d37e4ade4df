"""Reading every labelled case once, so that all errors are reported before training starts."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, mode
from typing import Any

from hybridseg.data.cache import Cache, Record, get_content_digests
from hybridseg.data.case import Case, get_image_paths
from hybridseg.data.classes import Classes, Labels, infer_labels
from hybridseg.data.partial_classes import require_only_annotated
from hybridseg.data.prefetch import map_cases
from hybridseg.data.regions import Regions
from hybridseg.errors import MAX_NAMED, UserError, format_list
from hybridseg.integrity.identity import identify_image
from hybridseg.integrity.summary import measure_extent
from hybridseg.io.images import PHOTO, PHOTO_CHANNELS, VOLUME, is_volume
from hybridseg.io.stored_mask import list_unique_values
from hybridseg.planning.image_statistics import compute_image_statistics
from hybridseg.planning.measure import measure_case
from hybridseg.planning.ranges import measure_ranges
from hybridseg.planning.topology import measure_topology
from hybridseg.transforms.clean_mask import get_voxel_volume
from hybridseg.transforms.load import compute_pixel_digest
from hybridseg.transforms.preprocessing import Preprocessing

log = logging.getLogger(__name__)

# The statistics of appearance cost half of a 2D image's inspection. A sample gives their spread.
MAX_DESCRIBED_CASES, SKIPS_STATISTICS = 500, "skips_statistics"


@dataclass(frozen=True)
class CaseInspector:
    """Adds digests, label values and notes to a case that passes ``preprocessing``.

    Attributes:
        settings: all that the preprocessing depends on.
        for_planning: stop before the resampling, which has no plan yet, and add ``measures``.
        for_training: if False, omit what only a training needs, which takes most of the time.
    """

    preprocessing: Preprocessing
    cache: Cache
    settings: object
    for_planning: bool
    for_training: bool = True

    def __call__(self, case: Case) -> Case:
        first, *others = get_image_paths(case)
        if "label" not in case:
            raise UserError(f"{first}: has no label. --skip_unlabeled leaves such images out.")
        kind = VOLUME if is_volume(first) else PHOTO_CHANNELS if others else PHOTO
        case = {"id": first.name, **case, "content": get_content_digests(case), "image_kind": kind}
        settings = ["survey", self.settings, self.for_planning, case.get(SKIPS_STATISTICS, False)]
        settings.append(self.for_training)
        case |= {"ignored_fraction": 0.0}
        case |= self.cache.get_record(case, settings, self._describe)["case"]
        return case | {"label_digest": case["label_digest"] + str(case.get("annotated_ids", ""))}

    def _describe(self, case: Case) -> tuple[Record, dict[str, Any]]:
        load = self.preprocessing.load_for_planning if self.for_planning else self.preprocessing
        loaded = load(case)
        geometry = loaded.get("geometry")
        described = {
            **(identify_image(loaded) if self.for_training else {}),
            "label_digest": compute_pixel_digest(loaded["label"], geometry),
            "label_values": list_unique_values(loaded["label"]),
            "extent": measure_extent(loaded),
            "segment_ids": loaded.get("segments", {}).get(loaded["files"]["label"], {}),
            "channels": len(loaded.get("planning_input", loaded)["image"]),
            "notes": loaded["notes"],
            "voxel_count": loaded["label"].size,
        }
        if self.for_training:
            described["topology"] = measure_topology(loaded["label"], get_voxel_volume(loaded))
        if self.for_training and not case.get(SKIPS_STATISTICS):
            described["image_statistics"] = compute_image_statistics(loaded)
        if "ignored" in loaded:
            described["ignored_fraction"] = float(loaded["ignored"].mean())
            described["has_background"] = not (loaded["ignored"] | (loaded["label"] > 0)).all()
            described["label_digest"] += compute_pixel_digest(loaded["ignored"], geometry)
        if self.for_planning and self.for_training:
            # Inference checks the ranges before any of the user's transforms.
            ranges = {"traits": measure_ranges(loaded)}
            described["measures"] = measure_case(loaded["planning_input"]) | ranges
        return {"case": described}, {}


def verify_dataset_integrity(
    train: Sequence[Case],
    validation: Sequence[Case],
    inspector: CaseInspector,
    bundle_labels: Labels,
    declared: Labels | None,
    regions: Regions = (),
) -> tuple[list[Case], list[Case], Labels]:
    """Return the verified training and validation cases, and their labels.

    ``bundle_labels`` apply if ``declared`` is None and they match the data.
    """
    interval = math.ceil(len(train) / MAX_DESCRIBED_CASES)
    train = [case | {SKIPS_STATISTICS: index % interval > 0} for index, case in enumerate(train)]
    train, faults = map_cases("Checking", inspector, train)
    validation, validation_faults = map_cases("Checking", inspector, validation)
    cases = train + validation
    faults += validation_faults + _find_format_faults(cases) + _find_segment_id_faults(cases)
    labels = declared or infer_labels((case["label_values"] for case in cases), bundle_labels)
    classes = Classes(labels, regions)
    for case in cases:
        try:
            classes.get_indices(case["label_values"], case["label"])
            classes.require_same_ids(case["segment_ids"], case["label"])
            require_only_annotated(case, case["label_values"], classes, case["label"])
        except UserError as error:
            faults.append(error)
    if faults:
        raise UserError(format_list("Training cannot start because of these files", faults, None))
    train, validation = (
        _remove_unannotated(train, classes),
        _remove_unannotated(validation, classes),
    )
    if len(absent := find_unlearnt_classes(train, classes)) == len(classes) - 1:
        raise _make_empty_labels_error(validation)
    if absent:
        log.warning(f"No training label has these classes, so none is learnt: {', '.join(absent)}")
    if fractions := [case["ignored_fraction"] for case in train if case["ignored_fraction"]]:
        log.info(f"{len(fractions)} training labels ignore {fmean(fractions):.0%} of their voxels.")
    if not any(case.get("has_background", True) for case in train):
        log.warning(
            "No training label annotates any background, so the network will find structures "
            "everywhere, and the validation Dice cannot show that. Annotate some background too."
        )
    return train, validation, labels


def _remove_unannotated(cases: list[Case], classes: Classes) -> list[Case]:
    """Return the cases that annotate any voxel of any class, and warn of the others."""
    annotated, others = list[Case](), list[Case]()
    for case in cases:
        is_annotated = case["ignored_fraction"] < 1 and case.get("annotated_ids", classes.ids)
        (annotated if is_annotated else others).append(case)
    if others:
        heading = "Left out, as their labels annotate nothing"
        log.warning(format_list(heading, [case["id"] for case in others]))
    return annotated


def _make_empty_labels_error(validation: Sequence[Case]) -> UserError:
    if foreground_ids := [case["id"] for case in validation if any(case["label_values"])]:
        heading = (
            "All training labels are empty, because every case with foreground is in the "
            "validation fold. Choose another --fold, or train on all cases with --fold all. These "
            "have foreground"
        )
        return UserError(format_list(heading, foreground_ids, MAX_NAMED))
    return UserError("All training labels are empty, so there is nothing to learn.")


def find_unlearnt_classes(cases: Sequence[Case], classes: Classes) -> list[str]:
    """Return the names of the classes that occur in none of the inspected ``cases``."""
    present_indices = {0}
    for case in cases:
        indices = classes.get_indices(case["label_values"], case["label"])
        stored = {indices[value] for value in case["label_values"]}
        present_indices |= {
            index
            for index, class_id in enumerate(classes.ids)
            if class_id in case.get("annotated_ids", classes.ids)
            if not stored.isdisjoint(classes.get_members(index))
        }
    return [name for index, name in enumerate(classes.names) if index not in present_indices]


def _find_format_faults(cases: list[Case]) -> list[UserError]:
    """Return an error for each case whose image kind or channel count is not the most common."""
    formats = [
        f"{'a volume' if case['image_kind'] == VOLUME else 'a photo'} with {case['channels']} "
        f"channels{' in separate files' if case['image_kind'] == PHOTO_CHANNELS else ''}"
        for case in cases
    ]
    majority_format = mode(formats) if formats else None
    return [
        UserError(
            f"{get_image_paths(case)[0]}: is {case_format}, and the usual case is "
            f"{majority_format}."
        )
        for case, case_format in zip(cases, formats, strict=True)
        if case_format != majority_format
    ]


def _find_segment_id_faults(cases: list[Case]) -> list[UserError]:
    """Return an error for each segment whose name has another id in an earlier case.

    Editors number segments in drawing order, so one name may have several ids.
    """
    first: dict[str, tuple[int, object]] = {}
    faults = []
    for case in cases:
        for name, segment_id in case["segment_ids"].items():
            first_id, source = first.setdefault(name.casefold(), (segment_id, case["label"]))
            if segment_id != first_id:
                message = (
                    f"{case['label']}: gives {name} id {segment_id}, "
                    f"and {source} gives it {first_id}. To match segments by name, list the "
                    'classes as "labels" in dataset.json.'
                )
                faults.append(UserError(message))
    return faults
