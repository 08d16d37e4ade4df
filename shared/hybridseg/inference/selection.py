"""Selecting the postprocessing steps whose gain in Dice exceeds the sampling noise."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from hybridseg.data.classes import Classes, Labels
from hybridseg.inference.candidate_scores import Candidate, CaseScores, SearchSpace
from hybridseg.transforms.clean_mask import CleanupRule

METADATA_KEY = "postprocessing_selection"
MIN_PATIENTS = 3


class Criterion(NamedTuple):
    """A mean gain in Dice of at least ``min_gain``, above 0 with one-sided ``confidence``."""

    min_gain: float
    confidence: float


# Cleanup must also preserve every label. A threshold has no such second test, and more candidates.
CLEANUP, THRESHOLD, MIRRORING = Criterion(5e-4, 0.9), Criterion(2e-3, 0.99), Criterion(1e-3, 0.95)


@dataclass(frozen=True)
class Selection:
    """The changes to a run's postprocessing, as ``metadata.json`` records them.

    Attributes:
        rules: by class id, the rule for ``CleanMaskd``.
        thresholds: by class id, those that differ from the default.
        is_mirrored: whether the default quality has mirrored passes, or None for no change.
        case_count: the held-out cases that were scored. With 0, the labels alone decided.
        dice_before, dice_after: on those cases, so ``dice_after`` is optimistic.
    """

    rules: dict[str, dict[str, Any]] = field(default_factory=dict)
    thresholds: dict[str, float] = field(default_factory=dict)
    is_mirrored: bool | None = None
    case_count: int = 0
    dice_before: float | None = None
    dice_after: float | None = None

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Selection | None:
        return cls(**metadata[METADATA_KEY]) if metadata.get(METADATA_KEY) else None

    def to_metadata(self) -> dict[str, Any]:
        return {METADATA_KEY: asdict(self)}

    @property
    def has_changes(self) -> bool:
        return bool(self.rules or self.thresholds or self.is_mirrored is not None)

    def format_steps(self, labels: Labels, escape: Callable[[str], str] = str) -> list[str]:
        """Return a line for each class that has a step, and one for a change of mirroring."""
        classes, lines = Classes(labels), []
        for key, name in zip(map(str, classes.ids), classes.names, strict=True):
            steps = [f"threshold {self.thresholds[key]}"] if key in self.thresholds else []
            if steps := steps + _format_rule(CleanupRule(**self.rules.get(key, {}))):
                lines.append(f"{escape(name)}: {', '.join(steps)}")
        if self.is_mirrored is not None:
            lines.append(f"Mirrored passes: {'on' if self.is_mirrored else 'off'}")
        return lines

    def format_summary(self) -> str:
        """Return the sentences that precede the steps in the log and the card."""
        if not self.case_count:
            if self.has_changes:
                return "Selected this postprocessing from the training labels, without validation."
            return "No postprocessing was selected: too few held-out cases could be scored."
        cases = f"{self.case_count} held-out cases"
        if not self.has_changes:
            return f"No postprocessing was selected: no step had a significant gain on {cases}."
        return (
            f"Selected this postprocessing on {cases}. It changes their Dice from "
            f"{self.dice_before:.4f} to {self.dice_after:.4f}, which is optimistic, as it was "
            "selected on them."
        )


def select_steps(space: SearchSpace, scores: Sequence[CaseScores]) -> Selection:
    """Select mirroring, then for each class a removal rule, hole filling and a threshold.

    With the ``scores`` of fewer than ``MIN_PATIENTS`` patients, only the labels are used.
    """
    ids = Classes(space.labels).ids
    if len({case.patient for case in scores}) < MIN_PATIENTS:
        rules = {index: rules.get_unvalidated_rule() for index, rules in space.rules.items()}
        return Selection({str(ids[i]): r.to_json() for i, r in rules.items() if r.to_json()})
    scores = sorted(scores, key=lambda case: case.digest)  # Any rank count gives the same sums.
    defaults = [
        Candidate(index, space.mirror_settings[0], space.thresholds[0], CleanupRule())
        for index in space.rules
    ]
    is_mirrored, selected = _select_mirroring(space, scores, defaults), []
    for default in defaults:
        best, admissible = (
            default._replace(is_mirrored=is_mirrored),
            space.rules[default.class_index],
        )
        removals = [best._replace(rule=rule) for rule in admissible.removals]
        best = _select_candidate(scores, best, removals, CLEANUP)
        if admissible.fills_holes:
            filled = best._replace(rule=replace(best.rule, fill_holes=True))
            best = _select_candidate(scores, best, [filled], CLEANUP)
        thresholds = [best._replace(threshold=threshold) for threshold in space.thresholds[1:]]
        selected.append(_select_candidate(scores, best, thresholds, THRESHOLD))
    by_id = {str(ids[candidate.class_index]): candidate for candidate in selected}
    return Selection(
        {key: c.rule.to_json() for key, c in by_id.items() if c.rule.to_json()},
        {key: c.threshold for key, c in by_id.items() if c.threshold != space.thresholds[0]},
        None if is_mirrored == space.mirror_settings[0] else is_mirrored,
        len(scores),
        _compute_mean_dice(scores, defaults),
        _compute_mean_dice(scores, selected),
    )


def _select_mirroring(
    space: SearchSpace, scores: Sequence[CaseScores], defaults: list[Candidate]
) -> bool:
    """Keep the default, unless the gain from mirroring is significant, or significantly too low."""
    if len(space.mirror_settings) == 1:
        return space.mirror_settings[0]
    pairs = [(c._replace(is_mirrored=False), c._replace(is_mirrored=True)) for c in defaults]
    gains = _compute_gains(scores, pairs)
    if space.mirror_settings[0]:  # The mirrored passes double the time, so a tie disables them.
        shortfalls = [MIRRORING.min_gain - gain for gain in gains]
        return not _is_significant(shortfalls, MIRRORING._replace(min_gain=0))
    return _is_significant(gains, MIRRORING)


def _select_candidate(
    scores: Sequence[CaseScores], current: Candidate, others: list[Candidate], criterion: Criterion
) -> Candidate:
    """Return the one of ``others`` with the highest significant gain, or else ``current``."""
    gains = {other: _compute_gains(scores, [(current, other)]) for other in others}
    significant = [other for other in others if _is_significant(gains[other], criterion)]
    return max(significant, key=lambda other: fmean(gains[other]), default=current)


def _compute_gains(
    scores: Sequence[CaseScores], pairs: Iterable[tuple[Candidate, Candidate]]
) -> list[float]:
    """Return each patient's mean gain in Dice from the first of a pair to the second.

    An empty mask of an absent class counts as 1, if the other mask of the pair is not empty.
    """
    gains = defaultdict(list)
    for pair in pairs:
        for case in (case for case in scores if case.dice.keys() >= {*pair}):
            if (values := [case.dice[candidate] for candidate in pair]) != [None, None]:
                before, after = (1.0 if value is None else value for value in values)
                gains[case.patient].append(after - before)
    return list(map(fmean, gains.values()))


def _is_significant(gains: Sequence[float], criterion: Criterion) -> bool:
    """Apply a one-sided paired t-test. A gain in a single patient has t = 1, and never passes."""
    if len(gains) < MIN_PATIENTS:
        return False
    standard_error = np.std(gains, ddof=1) / np.sqrt(len(gains))
    margin = special.stdtrit(len(gains) - 1, criterion.confidence) * standard_error
    return bool(fmean(gains) >= criterion.min_gain and fmean(gains) > margin)


def _compute_mean_dice(scores: Sequence[CaseScores], candidates: list[Candidate]) -> float:
    """Average as validation does: over cases, then classes.

    A case that was scored at the default threshold only counts with that score.
    """
    class_means = []
    for candidate in candidates:
        values = [
            case.dice[candidate if candidate in case.dice else _get_default(candidate, case)]
            for case in scores
        ]
        if defined := [value for value in values if value is not None]:
            class_means.append(fmean(defined))
    return round(fmean(class_means), 4) if class_means else 1.0


def _get_default(candidate: Candidate, case: CaseScores) -> Candidate:
    return candidate._replace(threshold=next(iter(case.dice)).threshold)


def _format_rule(rule: CleanupRule) -> list[str]:
    largest = f"{rule.keep_largest} largest components" if rule.keep_largest > 1 else None
    steps = {
        "keep_largest": f"keep the {largest or 'largest component'}",
        "min_fraction": f"remove components below {100 * rule.min_fraction:g}% of the largest",
        "min_size": f"remove components below {rule.min_size:,} (mm³, or pixels in 2D)",
        "fill_holes": "fill holes",
    }
    return [steps[name] for name in rule.to_json()]
