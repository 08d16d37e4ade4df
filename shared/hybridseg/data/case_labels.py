"""Resolving what single cases declare about their labels against the data set's classes."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from hybridseg.data.cache import Cache
from hybridseg.data.case import Case
from hybridseg.data.classes import IGNORE, Labels, parse_declaration
from hybridseg.data.mask_survey import MaskSurvey
from hybridseg.data.partial_classes import (
    collect_labels,
    get_class_id,
    get_own_labels,
    list_class_names,
    with_annotated_ids,
)
from hybridseg.data.structure_masks import resolve_structure_masks
from hybridseg.io.stored_mask import format_level


def resolve_case_labels(
    cases: Sequence[Case],
    declared: Labels | None,
    descriptions: Sequence[Path],
    cache: Cache | None = None,
    ignore_index: int | None = None,
) -> tuple[list[Case], Labels | None]:
    """Resolve the cases' ``structure_paths`` and ``classes``. Return them and the declaration.

    A case that annotates only some classes gets ``annotated_ids``. One whose files do not hold the
    data set's stored levels gets ``label_levels``, the levels that they are converted to, and
    either ``structure_masks`` or ``own_encoding``.
    """
    resolved = list(cases)
    if any("structure_paths" in case for case in cases):
        resolved, declared = resolve_structure_masks(cases, declared, cache, ignore_index)
    if not any("classes" in case for case in resolved):
        return resolved, declared
    declared = declared or collect_labels(
        [case for case in resolved if "label" in case], ignore_index
    )
    declaration = parse_declaration(declared)
    labels = declaration.labels or {}

    # A case that gives one of these values a name of its own overrides it.
    ignored = {format_level(n): IGNORE for n in (*declaration.ignored, ignore_index) if n}
    groups = defaultdict(list)
    for index, case in enumerate(resolved):
        if "classes" in case and "label" in case:
            class_ids = [get_class_id(name, labels, case) for name in list_class_names(case)]
            resolved[index] = with_annotated_ids(case, class_ids, labels)
            if own_labels := get_own_labels(case):
                groups[tuple(own_labels.items())].append(index)
    for own_items, indices in groups.items():
        survey = MaskSurvey.from_cases([resolved[i] for i in indices], descriptions, cache)
        encoding = survey.infer_encoding(ignored | dict(own_items))
        levels = {
            int(key): declaration.get_level(int(key) and get_class_id(n, labels, cases[indices[0]]))
            for key, n in (encoding.labels or {}).items()
        }
        if encoding.binary:
            levels |= {own_id: levels[max(levels)] for own_id in encoding.ids.values() if own_id}
        for index in indices:
            resolved[index] = resolved[index] | {
                "own_encoding": encoding.renumber(levels),
                "label_levels": sorted({*levels.values()}),
            }
    return resolved, declared
