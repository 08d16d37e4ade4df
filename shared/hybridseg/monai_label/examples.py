"""Submissions as labelled examples for one model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.classes import Classes, Labels, infer_labels
from hybridseg.data.label_encoding import read_recorded_encoding
from hybridseg.data.pairs import Pairs
from hybridseg.errors import UserError
from hybridseg.integrity.identity import identify_image
from hybridseg.io.geometry import Geometry
from hybridseg.io.images import write_mask
from hybridseg.io.stored_mask import list_unique_values
from hybridseg.monai_label.run_history import RunHistory
from hybridseg.monai_label.submissions import (
    Submission,
    attach_common_encoding,
    infer_submission_labels,
)
from hybridseg.runs.layout import WEIGHTS
from hybridseg.transforms.load import LoadCased


@dataclass(frozen=True)
class Example:
    """A submitted image, whose label is kept in a temporary file so that memory stays constant.

    Attributes:
        identity: the result of ``identify_image``.
        drawn_ids: the classes that have at least one pixel in the label.
        annotated_ids: the classes whose extent the label states, even if that is empty.
        has_ignored: whether any voxel is not annotated.
    """

    name: str
    image: Path
    identity: dict[str, Any]
    geometry: Geometry | None
    array_path: Path
    drawn_ids: frozenset[int]
    annotated_ids: frozenset[int]
    has_ignored: bool = False

    @property
    def digest(self) -> str:
        return self.identity["digest"]

    def load_label(self) -> NDArray:
        return np.load(self.array_path)["label"]

    def load_ignored(self) -> NDArray[np.bool_]:
        """Return the mask of the voxels that are not annotated, or a scalar False."""
        return np.load(self.array_path)["ignored"]

    def write_entry(self, mask: NDArray, classes: Classes) -> dict[str, Any]:
        """Write ``mask`` as the image's label, and return the entry for a data list."""
        path = self.array_path.with_suffix(".nii.gz" if self.geometry else ".png")
        if self.has_ignored:
            mask = np.where(self.load_ignored(), np.uint16(select_ignore_index(classes)), mask)
        write_mask(path, mask, self.geometry)
        names = [classes.names[classes.ids.index(i)] for i in sorted(self.annotated_ids)]
        return {"image": str(self.image), "label": str(path), "classes": names}


def select_ignore_index(classes: Classes) -> int:
    """Return the value that marks ignored voxels in the labels that ``write_entry`` writes."""
    return next(value for value in count(255) if value not in classes.ids)


def load_examples(
    submissions: Sequence[Submission],
    history: RunHistory,
    directory: Path,
    is_exhaustive: bool,
    ignore_index: int | None = None,
) -> tuple[list[Example], Labels]:
    """Return the examples and their classes. Labels that are for another model are skipped.

    Args:
        directory: for temporary files.
        is_exhaustive: whether a class that is not drawn is absent. That always holds for a model
            with one class, for which an empty label can mean nothing else.
        ignore_index: the value that means "not annotated" in labels without segment names.
    """
    labels = history.labels
    submissions = attach_common_encoding(
        submissions, read_recorded_encoding(history.bundle), labels, ignore_index
    )
    has_names = (history.served / WEIGHTS).is_file() or len(labels) > 2
    if not has_names and (drawn_labels := infer_submission_labels(submissions)):
        labels, has_names = drawn_labels, True
    applicable = [
        submission for submission in submissions if not submission.is_for_other_model(labels)
    ]
    if not applicable:
        drawn = ", ".join(
            sorted({name for submission in submissions for name in submission.drawn.values()})
        )
        raise UserError(
            f"The submitted labels have only {drawn}, which this model has no class for."
            if submissions
            else "No label has been submitted for an image that this model takes."
        )
    pairs = Pairs(history.settings.get("pairs"))
    pairs = pairs if pairs.matches_labels(labels) else Pairs(None)
    examples = [
        _load_example(submission, labels, pairs, directory / str(index) / f"{submission.name}.npz")
        for index, submission in enumerate(applicable)
    ]
    if not has_names:
        labels = infer_labels((example.drawn_ids for example in examples), labels)
    classes = Classes(labels := pairs.merge_labels(labels))
    for index, (submission, example) in enumerate(zip(applicable, examples, strict=True)):
        mask = classes.to_ids(classes.to_indices(example.load_label(), submission.label))
        np.savez_compressed(example.array_path, label=mask, ignored=example.load_ignored())
        drawn_ids = frozenset(list_unique_values(mask)) - {0}
        annotated_ids = classes.ids[1:] if is_exhaustive or len(classes) == 2 else drawn_ids
        examples[index] = replace(
            example, drawn_ids=drawn_ids, annotated_ids=frozenset(annotated_ids)
        )
    return examples, labels


def _load_example(submission: Submission, labels: Labels, pairs: Pairs, path: Path) -> Example:
    case = LoadCased(None)({"image": submission.image})
    pairs.merge_mask(mask := submission.load_label(case, labels))
    if not submission.drawn and not submission.ignored_values:
        stored_ids = case.get("segments", {}).get(submission.label, {})
        Classes(labels).require_same_ids(stored_ids, submission.label)
    path.parent.mkdir()
    np.savez_compressed(path, label=mask, ignored=case.get("ignored", False))
    values = frozenset(list_unique_values(mask))
    return Example(
        submission.name,
        submission.image,
        identity=identify_image(case),
        geometry=case.get("geometry"),
        array_path=path,
        drawn_ids=values,
        annotated_ids=values,
        has_ignored="ignored" in case,
    )
