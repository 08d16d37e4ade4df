"""Refusing a plan that erases labels, as a paper's recipe or the user's own values may."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.data.classes import Classes
from hybridseg.data.prefetch import map_cases
from hybridseg.errors import MAX_NAMED, UserError, format_list
from hybridseg.planning.base import Plan
from hybridseg.planning.fingerprint import MAX_CROPPED, Fingerprint
from hybridseg.planning.inheritance import GRID_KEYS
from hybridseg.planning.structures import MIN_COMPONENT_SIZE, exclude_noise
from hybridseg.transforms.components import label_components
from hybridseg.transforms.sparse_labels import get_dense_label

MIN_RETAINED = 0.5  # Of a class's volume, and of its connected components, in one case.
MAX_AFFECTED_CASES = 0.05  # Of those that have the class.


def check_labels_survive(
    cases: Sequence[Case], fingerprint: Fingerprint, plan: Plan, preprocess: Callable[[Case], Case]
) -> None:
    """Raise a ``UserError`` that names each class that ``plan`` erases, and its cases.

    Only the cases that ``fingerprint`` shows to be at risk are read and preprocessed.
    """
    if plan.get("one_piece") and (detached := fingerprint.find_detached_classes()):
        raise UserError(
            f"one_piece=True keeps only the largest connected component, which drops labelled "
            f"parts of {', '.join(detached)}. Use --one_piece False."
        )
    photo_size = plan.get("photo_size") if "spacing" in plan else plan["patch_size"]
    at_risk = fingerprint.resolution.find_cases_at_risk(plan.get("spacing"), photo_size)
    affected: dict[str, set[int]] = defaultdict(set)
    counted = {fingerprint.classes.names[0]: set(range(len(cases)))}
    for name, structures in fingerprint.structures.items():
        counted[name] = {structure["case_index"] for structure in exclude_noise(structures)}
        for structure in structures:
            if structure["cropped_fraction"].get(plan.get("crop", "nonzero"), 0) > MAX_CROPPED:
                affected[name].add(structure["case_index"])

    def find_erased(index: int) -> tuple[int, list[str]]:
        return index, list(_find_erased_classes(preprocess(cases[index]), fingerprint.classes))

    # A case that cannot be preprocessed is reported when the images are prepared.
    for index, names in map_cases("Checking the plan", find_erased, sorted(at_risk))[0]:
        for name in names:
            affected[name].add(index)
    lines = [
        _describe_loss(name, [cases[i]["id"] for i in sorted(indices)], len(counted[name]))
        for name in affected
        if len(indices := affected[name] & counted[name]) > MAX_AFFECTED_CASES * len(counted[name])
    ]
    if lines:
        settings = ", ".join(f"{key}={plan[key]}" for key in (*GRID_KEYS, "crop") if plan.get(key))
        raise UserError(
            format_list(f"The plan ({settings}) erases or merges labelled structures", lines)
            + f"\n{_suggest_flags(plan, fingerprint, photo_size)}"
        )


def _find_erased_classes(case: Case, classes: Classes) -> Iterator[str]:
    grid = case["grid"]
    before = get_dense_label(case, classes.to_indices(case["label"], case["files"]["label"]))
    after = grid.apply_to_labels(before, len(classes))
    before = grid.crop(before)
    for index in np.flatnonzero(np.bincount(before.ravel())).tolist():
        members = classes.get_members(index)
        if _is_erased(
            np.isin(before, members), np.isin(after, members), count_components=index > 0
        ):
            yield classes.names[index]


def _is_erased(before: NDArray, after: NDArray, count_components: bool) -> bool:
    if after.mean() < MIN_RETAINED * before.mean():
        return True
    if not count_components:
        return False
    component_count = (label_components(before)[1] >= MIN_COMPONENT_SIZE[before.ndim]).sum()
    return bool(np.count_nonzero(label_components(after)[1]) < MIN_RETAINED * component_count)


def _describe_loss(name: str, case_ids: list[str], case_count: int) -> str:
    shown = ", ".join(case_ids[:MAX_NAMED]) + ", ..." * (len(case_ids) > MAX_NAMED)
    return f"{name}, in {len(case_ids)} of {case_count} cases: {shown}"


def _suggest_flags(plan: Plan, fingerprint: Fingerprint, photo_size: Any) -> str:
    if fingerprint.select_crop(crop := plan.get("crop", "nonzero")) != crop:
        return "Use --crop none."
    limits = fingerprint.resolution
    if not photo_size:
        spacing = np.floor(1000 * limits.limit_spacing(np.array(plan["spacing"]))) / 1000
        return f'Use --spacing "{spacing.tolist()}", or leave it to the default recipe.'
    size = np.ceil(limits.min_photo_size).astype(int).tolist()
    if "spacing" not in plan:
        return f"They need a patch_size of {size}. nnwnet_2d keeps any resolution."
    return f'They need a --photo_size of "{size}". Or leave it to the default recipe.'
