"""Paired comparison of several networks' scores, with the patient as the sampling unit."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from hybridseg.metrics.accumulator import UNSCORED_OUTCOMES, Row
from hybridseg.metrics.statistics import Estimate, adjust_holm

PERFECT = {"dice": 1.0, "iou": 1.0, "hd95": 0.0, "asd": 0.0}
"""The metrics that are compared, with their best values."""


class Result:
    """One network's rows, by their patient, case and class."""

    def __init__(self) -> None:
        self.rows: dict[tuple[str, str, str], Row] = {}

    def add(self, patient: str, rows: Iterable[Row]) -> None:
        self.rows |= {(patient, row.case, row.name): row for row in rows}


class Test(NamedTuple):
    metric: str
    first: str
    second: str
    difference: Estimate
    """The estimate of ``first`` minus ``second``."""
    corrected: float | None


class PairedComparison:
    """Per-patient scores of several networks: each is the mean over the cases and classes.

    A class that is absent from a label is excluded, unless a network predicted it there. The other
    networks then get the best score, so that all are scored on the same rows.
    """

    def __init__(self, results: Mapping[str, Result]) -> None:
        keys_by_patient = defaultdict(list)
        for key in next(iter(results.values())).rows:
            if any(
                result.rows[key].outcome not in UNSCORED_OUTCOMES for result in results.values()
            ):
                keys_by_patient[key[0]].append(key)
        self.patients = list(keys_by_patient)
        self.scores = {
            name: {
                metric: [
                    fmean(_get_score(result.rows[k], metric) for k in keys)
                    for keys in keys_by_patient.values()
                ]
                for metric in PERFECT
            }
            for name, result in results.items()
        }

    def estimate(self, name: str, metric: str) -> Estimate:
        """Return the mean ``metric`` of network ``name``, with its interval clipped to range."""
        mean, low, high, _ = Estimate.from_samples(self.scores[name][metric])
        if low is None or high is None:
            return Estimate(mean)
        return Estimate(mean, max(low, 0.0), min(high, 1.0) if PERFECT[metric] else high)

    def run_tests(self) -> list[Test]:
        """Return a paired t-test for each pair and metric, Holm-corrected over all of them."""
        pairs = [(metric, *pair) for metric in PERFECT for pair in combinations(self.scores, 2)]
        differences = [
            Estimate.from_samples(
                [a - b for a, b in zip(self.scores[x][m], self.scores[y][m], strict=True)]
            )
            for m, x, y in pairs
        ]
        corrected = iter(
            adjust_holm([estimate.p for estimate in differences if estimate.p is not None])
        )
        return [
            Test(metric, first, second, estimate, None if estimate.p is None else next(corrected))
            for (metric, first, second), estimate in zip(pairs, differences, strict=True)
        ]


def _get_score(row: Row, metric: str) -> float:
    value = row.scores[metric]
    return PERFECT[metric] if value is None else value
