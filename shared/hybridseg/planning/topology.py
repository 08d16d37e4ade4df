"""The components and holes of a data set's labels, and the cleanup rules that preserve them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.data.classes import Classes
from hybridseg.data.patients import get_patient
from hybridseg.planning.structures import MIN_COMPONENT_SIZE
from hybridseg.transforms.clean_mask import CleanupRule
from hybridseg.transforms.components import iterate_class_views, label_components, label_holes

# A component or hole is a speck if it is below both MIN_COMPONENT_SIZE and this fraction of the
# largest component. Specks count as annotation noise, unless most labels of the class have some.
MAX_SPECK_FRACTION = 0.01
MAX_KEPT_COMPONENTS = 4
MIN_FRACTIONS = (0.005, 0.02, 0.1, 0.3)
SIZE_MARGIN = 0.5  # A size limit is at most this fraction of the smallest labeled component.
# The patients whose labels must have a class: with validation cases, and without. If no label of
# 30 patients has a second component, under 10% of patients have one, with 95% confidence.
MIN_LABELED_PATIENTS, MIN_UNVALIDATED_PATIENTS = 8, 30


@dataclass(frozen=True)
class AdmissibleRules:
    """The rules for one class that change none of its labels, apart from annotation noise.

    Attributes:
        removals: rules that remove components. Of two with equal scores, the earlier is preferred.
        fills_holes: whether no label has a hole.
        patient_count: the patients whose labels have the class.
    """

    removals: tuple[CleanupRule, ...] = ()
    fills_holes: bool = False
    patient_count: int = 0

    def get_unvalidated_rule(self) -> CleanupRule:
        """Return the rule that the labels alone justify."""
        if self.patient_count < MIN_UNVALIDATED_PATIENTS:
            return CleanupRule()
        return next((rule for rule in self.removals if rule.keep_largest), CleanupRule())


def measure_topology(label: NDArray, voxel_size: float) -> dict[str, Any]:
    """Return for each value of ``label`` its statistics, ``with_specks`` and ``without_specks``."""
    topology = {}
    for value, view in iterate_class_views(label):
        sizes = label_components(is_class := view == value)[1][1:]
        holes = label_holes(is_class, view == 0)
        largest_hole = np.bincount(holes[holes > 0], minlength=1).max()
        speck_limit = min(MIN_COMPONENT_SIZE[view.ndim], MAX_SPECK_FRACTION * sizes.max())
        topology[str(value)] = {
            key: {
                "component_count": int((sizes >= limit).sum()),
                "min_size": float(sizes[sizes >= limit].min() * voxel_size),
                "min_fraction": float(sizes[sizes >= limit].min() / sizes.max()),
                "has_hole": bool(largest_hole >= max(limit, 1)),
            }
            for key, limit in (("with_specks", 0), ("without_specks", speck_limit))
        }
    return topology


def find_admissible_rules(cases: Sequence[Case], classes: Classes) -> dict[int, AdmissibleRules]:
    """Return the rules by foreground class index, from inspected ``cases``."""
    topologies, patients = defaultdict(list), defaultdict(set)
    for case in cases:
        indices = classes.get_indices(case["label_values"], case["label"])
        for value, topology in case["topology"].items():
            topologies[indices[int(value)]].append(topology)
            patients[indices[int(value)]].add(get_patient(case))
    return {
        index: AdmissibleRules(
            _list_removals(topologies[index], len(topologies[index]) < len(cases)),
            not any(t["has_hole"] for t in _exclude_noise(topologies[index], "has_hole")),
            len(patients[index]),
        )
        if len(patients[index]) >= MIN_LABELED_PATIENTS
        else AdmissibleRules()
        for index in range(1, len(classes))
    }


def _exclude_noise(topologies: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    """Return the statistics without specks, unless specks change ``key`` in most labels."""
    changed_count = sum(t["with_specks"][key] != t["without_specks"][key] for t in topologies)
    variant = "with_specks" if changed_count > len(topologies) / 2 else "without_specks"
    return [topology[variant] for topology in topologies]


def _list_removals(
    topologies: list[dict[str, Any]], can_be_absent: bool
) -> tuple[CleanupRule, ...]:
    labels = _exclude_noise(topologies, "component_count")
    counts = [label["component_count"] for label in labels]
    max_fraction = SIZE_MARGIN * min(label["min_fraction"] for label in labels)
    fractions = [fraction for fraction in MIN_FRACTIONS if fraction <= max_fraction]
    rules = [CleanupRule(min_fraction=fraction) for fraction in fractions]
    # A maximum that most labels reach is anatomy, as with kidneys. That of lesions is not a limit.
    if max(counts) <= MAX_KEPT_COMPONENTS and counts.count(max(counts)) > len(counts) / 2:
        rules.append(CleanupRule(keep_largest=max(counts)))
    min_size = math.floor(SIZE_MARGIN * min(label["min_size"] for label in labels))
    if can_be_absent and min_size > 1:  # Only an absolute size can remove a whole false positive.
        rules.append(CleanupRule(min_size=min_size))
    return tuple(rules)
