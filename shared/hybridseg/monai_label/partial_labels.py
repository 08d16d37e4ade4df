"""Training and scoring with labels that annotate only some of a model's classes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.classes import Classes
from hybridseg.metrics.overlap import Confusion
from hybridseg.monai_label.decision import DicePair
from hybridseg.monai_label.examples import Example

Predictor = Callable[[Path], NDArray]
"""Returns the class ids of an image file."""

MIN_COMPLETION_DICE = 0.5
PROBE_COUNT = 3


def complete_labels(
    examples: Sequence[Example], classes: Classes, predict: Predictor | None
) -> Iterator[tuple[Example, NDArray]]:
    """Yield each example with its label, in which ``predict`` fills the classes not annotated.

    The annotated classes never change. A class that others draw and that ``predict`` misses there
    stays unannotated, as completing it would teach that the class is background. An example is
    skipped if that leaves it no class.
    """

    @cache
    def predict_dice(index: int) -> dict[int, float]:
        assert predict is not None
        example = examples[index]
        label, prediction = example.load_label(), predict(example.image)
        prediction = prediction * ~example.load_ignored()
        return {
            i: _compute_dice(_select(prediction, i, classes), _select(label, i, classes))
            for i in example.drawn_ids
        }

    @cache
    def can_complete(class_id: int) -> bool:
        probes = [index for index, probe in enumerate(examples) if class_id in probe.drawn_ids]
        if not probes or predict is None:
            return not probes
        dice = fmean(predict_dice(index)[class_id] for index in probes[:PROBE_COUNT])
        return dice >= MIN_COMPLETION_DICE

    for example in examples:
        missing_ids = [i for i in classes.ids[1:] if i not in example.annotated_ids]
        completed_ids = list(filter(can_complete, missing_ids))
        label = example.load_label()
        if completed_ids and predict is not None:
            prediction = predict(example.image)
            is_filled = np.isin(prediction, completed_ids)
            for i in example.annotated_ids:
                is_filled &= _select(prediction, i, classes) == _select(label, i, classes)
            label = np.where(is_filled, prediction, label)
        if annotated_ids := example.annotated_ids.union(completed_ids):
            yield replace(example, annotated_ids=annotated_ids), label


def score_example(
    example: Example, patient: str, classes: Classes, predict_old: Predictor, predict_new: Predictor
) -> Iterator[DicePair]:
    """Score annotated classes against the label, and the others against the old prediction.

    The latter only counts outside the drawn pixels, where the old prediction may be right.
    """
    label = example.load_label()
    undrawn, is_annotated = label == 0, ~example.load_ignored()
    if classes.regions:  # An undrawn class may lie inside a drawn one.
        undrawn = np.ones_like(undrawn)
    old, new = predict_old(example.image), predict_new(example.image)
    for class_id, name in zip(classes.ids[1:], classes.names[1:], strict=True):
        old_mask, new_mask = _select(old, class_id, classes), _select(new, class_id, classes)
        if class_id in example.annotated_ids:
            reference = _select(label, class_id, classes)
            scores = (
                _compute_dice(mask & is_annotated, reference) for mask in (old_mask, new_mask)
            )
            yield DicePair(patient, name, True, *scores)
        elif (old_mask := old_mask & undrawn).any() | (new_mask := new_mask & undrawn).any():
            yield DicePair(patient, name, False, 1.0, _compute_dice(new_mask, old_mask))


def _select(mask: NDArray, class_id: int, classes: Classes) -> NDArray[np.bool_]:
    """Return where ``mask`` has the class, or one inside it."""
    return np.isin(mask, [classes.ids[i] for i in classes.get_members(classes.ids.index(class_id))])


def _compute_dice(prediction: NDArray[np.bool_], reference: NDArray[np.bool_]) -> float:
    dice = Confusion.from_masks(prediction, reference, reference.size).compute_scores()["dice"]
    return 1.0 if dice is None else dice
