"""Threshold-free metrics from histograms of log-odds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BINS = 8192
LOG_ODDS_RANGE = 16.0


@dataclass(frozen=True)
class Ranking:
    """Histograms of the log-odds of negative and positive pixels. They add up across cases."""

    counts: NDArray
    """(2, BINS): negatives, then positives, from the lowest score to the highest."""

    @classmethod
    def from_scores(cls, log_odds: NDArray, positive: NDArray[np.bool_]) -> Ranking:
        scaled = (log_odds + LOG_ODDS_RANGE) * (BINS / (2 * LOG_ODDS_RANGE))
        bins = scaled.clip(0, BINS - 1).astype(np.int32) + np.int32(BINS) * positive
        return cls(np.bincount(bins, minlength=2 * BINS).reshape(2, BINS))

    def __add__(self, other: Ranking) -> Ranking:
        return Ranking(self.counts + other.counts)

    def count_positives(self) -> NDArray:
        """Return cumulative false and true positive counts, for descending thresholds."""
        return np.pad(self.counts[:, ::-1].cumsum(1), ((0, 0), (1, 0)))

    def compute_auc(self) -> float | None:
        """Return the area under the ROC curve, or None without both positives and negatives."""
        fp, tp = self.count_positives()
        if not fp[-1] or not tp[-1]:
            return None
        return float(np.trapezoid(tp / tp[-1], fp / fp[-1]))
