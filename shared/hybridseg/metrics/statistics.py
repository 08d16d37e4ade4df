"""Confidence intervals, multiple-testing correction, and evaluation of uncertainty rankings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
WORST_FRACTION = 0.2  # Of the cases, by Dice.
MIN_RANKED_CASES = 10


class Estimate(NamedTuple):
    """A mean with its Student's t interval, and the two-sided p-value for a mean of zero.

    For differences, that is the paired t-test. Values with zero variance have no interval.
    """

    mean: float
    low: float | None = None
    high: float | None = None
    p: float | None = None

    @classmethod
    def from_samples(cls, values: ArrayLike) -> Estimate:
        from scipy import stats

        sample = np.asarray(values, float)
        if len(sample) == 1 or np.allclose(sample, sample[0], rtol=1e-9, atol=0):
            return cls(float(sample[0]), p=1.0 if len(sample) > 1 and not sample.any() else None)
        test = stats.ttest_1samp(sample, 0)
        return cls(*map(float, (sample.mean(), *test.confidence_interval(CONFIDENCE), test.pvalue)))


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Return ``p_values`` adjusted by the Holm-Bonferroni method.

    Example:
        >>> adjust_holm([0.01, 0.04])
        [0.02, 0.04]
    """
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()


def evaluate_ranking(
    uncertainty: Sequence[float], dice: Sequence[float]
) -> dict[str, float] | None:
    """Return how well high ``uncertainty`` identifies the cases with low ``dice``.

    The result is None for fewer than ``MIN_RANKED_CASES`` cases, or if either input is constant.
    """
    if len(dice) < MIN_RANKED_CASES or 0 in (np.ptp(uncertainty), np.ptp(dice)):
        return None
    from scipy import stats

    count, scores = round(WORST_FRACTION * len(dice)), np.array(dice)
    most_uncertain = np.argsort(np.negative(uncertainty), kind="stable")[:count]
    return {
        "spearman": float(stats.spearmanr(uncertainty, -scores).statistic),
        "worst": count,
        "found": len({*most_uncertain} & {*np.argsort(scores, kind="stable")[:count]}),
        "dice_of_first": float(scores[most_uncertain].mean()),
        "dice_of_rest": float(np.delete(scores, most_uncertain).mean()),
    }
