"""Overlap metrics from the confusion matrix."""

from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Scores = dict[str, float | None]
"""Scores by metric name. None is an undefined score, such as 0 / 0."""

TWO_SIDED = ("mpa", "fwiou")


class Confusion(NamedTuple):
    tp: int = 0
    fp: int = 0
    fn: int = 0
    tn: int = 0

    @classmethod
    def from_masks(cls, pred: NDArray[np.bool_], label: NDArray[np.bool_], total: int) -> Confusion:
        """Count ``pred`` against ``label``. Both are empty outside the ``total`` scored pixels."""
        tp, pred_count, label_count = (
            int(np.count_nonzero(mask)) for mask in (pred & label, pred, label)
        )
        return cls(tp, pred_count - tp, label_count - tp, total - pred_count - label_count + tp)

    def add_counts(self, other: Confusion) -> Confusion:
        return Confusion(
            *(count + other_count for count, other_count in zip(self, other, strict=True))
        )

    def compute_scores(self) -> Scores:
        tp, fp, fn, tn = self
        fractions = {
            "dice": (2 * tp, 2 * tp + fp + fn),
            "iou": (tp, tp + fp + fn),
            "accuracy": (tp + tn, sum(self)),
            "sensitivity": (tp, tp + fn),
            "specificity": (tn, tn + fp),
            "precision": (tp, tp + fp),
        }
        scores = {
            name: numerator / denominator if denominator else None
            for name, (numerator, denominator) in fractions.items()
        }
        return scores | self._compute_two_sided()

    def _compute_two_sided(self) -> Scores:
        """Return mean pixel accuracy and frequency-weighted IoU, of the class and the rest."""
        tp, fp, fn, tn = self
        class_counts = [
            (correct, correct + incorrect) for correct, incorrect in ((tp, fn), (tn, fp))
        ]
        if not (present := [(correct, total) for correct, total in class_counts if total]):
            return dict.fromkeys(TWO_SIDED)
        return {
            "mpa": fmean(correct / total for correct, total in present),
            "fwiou": sum(n * c / (c + fn + fp) for c, n in present) / sum(self),
        }
