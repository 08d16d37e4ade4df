"""Deriving one label map, and any overlapping classes, from one mask file for each structure."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.cache import Cache
from hybridseg.data.case import Case
from hybridseg.data.classes import IGNORE, Labels, parse_declaration
from hybridseg.data.partial_classes import find_class_id
from hybridseg.data.prefetch import map_cases
from hybridseg.data.regions import VALUE_SEPARATOR
from hybridseg.errors import UserError, format_list
from hybridseg.io.class_ids import ID_LIMIT
from hybridseg.io.images import is_volume
from hybridseg.io.mask_encoding import MaskEncoding
from hybridseg.io.masks import read_mask
from hybridseg.io.stored_mask import format_level, list_unique_values
from hybridseg.io.volumes import read_volume_mask

log = logging.getLogger(__name__)

# Overlaps as fractions of the smaller structure, over all cases.
MIN_OVERLAP = 0.05  # Less is boundary noise, and goes to the smaller structure.
MIN_CONTAINMENT = 0.95
MAX_AGREEMENT = 0.6  # Of the larger structure. More suggests two raters of one structure.

Combination = tuple[str, ...]
"""The sorted names of all structures that cover a voxel."""


@dataclass(frozen=True)
class StructureMasks:
    """How the mask files of one case become its label.

    Attributes:
        paths: by class name.
        levels: the data set's stored level for each combination in this case.
        ignore_index: the value that marks voxels of any file as not annotated.
    """

    paths: Mapping[str, Path]
    levels: Mapping[Combination, int]
    ignore_index: int | None


def combine_masks(
    masks: Iterable[tuple[str, Path, NDArray]], ignore_index: int | None
) -> tuple[NDArray, list[Combination]]:
    """Return a map of indices into the returned combinations. It holds one mask at a time.

    ``masks`` yields each structure's name, file and values. Ignored voxels are in ``IGNORE``.
    """
    indices, known = np.zeros(0, np.uint16), dict[Combination, int]({(): 0})
    for name, path, values in masks:
        if len(ids := {*list_unique_values(values)} - {0, ignore_index}) > 1:
            raise UserError(
                f"{path}: is read as the mask of {name}, but holds the values {sorted(ids)[:10]}. "
                "The mask of one structure has one value besides 0 and --ignore_index."
            )
        if not indices.size:
            indices = np.zeros_like(values, np.uint16)
        if values.shape != indices.shape:
            raise UserError(f"{path}: has another shape than the other masks of its image.")
        for key, value in ((name, min(ids, default=None)), (IGNORE, ignore_index or None)):
            if value is None:
                continue
            is_inside = (values == value).T
            used, inverse = np.unique(indices.T[is_inside], return_inverse=True)
            previous = list(known)
            table = [known.setdefault(_add_name(previous[i], key), len(known)) for i in used]
            if len(known) > ID_LIMIT:
                raise UserError(f"{path}: the masks overlap in over {ID_LIMIT} combinations.")
            indices.T[is_inside] = np.array(table, np.uint16)[inverse]
    return indices, list(known)


def _add_name(combination: Combination, name: str) -> Combination:
    return tuple(sorted({*combination, name}))


def resolve_structure_masks(
    cases: Sequence[Case], declared: Labels | None, cache: Cache | None, ignore_index: int | None
) -> tuple[list[Case], Labels]:
    """Give each case that has ``structure_paths`` its ``structure_masks`` and its ``classes``.

    Returns the cases, and a declaration in which overlapping structures are regions. ``declared``
    selects the structures and their ids. Without it, all are numbered in alphabetical order.
    """
    file_names = sorted({name for case in cases for name in case.get("structure_paths", ())})
    is_inferred = declared is None and any(case.get("are_structures_inferred") for case in cases)
    declared = declared or _number_structures(file_names, ignore_index)
    declaration = parse_declaration(declared)
    names = _match_file_names(file_names, declaration.labels or {})
    paths = {
        index: {names[n]: Path(path) for n, path in case["structure_paths"].items() if n in names}
        for index, case in enumerate(cases)
        if "structure_paths" in case
    }
    measure = partial(_count_combinations, cache, ignore_index)
    items = [(index, cases[index], paths[index]) for index in paths]
    results, faults = map_cases("Measuring overlaps", measure, items)
    if faults:
        raise UserError(format_list("These structure masks cannot be used", faults))
    counts = dict(results)
    overlaps = _Overlaps(sum(counts.values(), Counter[Combination]()))
    if is_inferred:
        overlaps.require_distinct_structures()
    declared, levels = overlaps.assign_levels(declared, declaration, ignore_index)

    resolved = list(cases)
    for index, case_paths in paths.items():
        case_levels = {combination: levels[combination] for combination in counts[index]}
        resolved[index] = {"classes": [name for name in case_paths if name != IGNORE]} | {
            **cases[index],
            "structure_masks": StructureMasks(case_paths, case_levels, ignore_index),
            "label_levels": sorted({declaration.get_level(0), *case_levels.values()}),
        }
    return resolved, declared


def _number_structures(file_names: Sequence[str], ignore_index: int | None) -> Labels:
    labels, class_ids = {"0": "background"}, (i for i in count(1) if i != ignore_index)
    for name in file_names:
        if name.casefold() not in (IGNORE, *map(str.casefold, labels.values())):
            labels[str(next(class_ids))] = name
    return labels


def _match_file_names(file_names: Sequence[str], labels: Labels) -> dict[str, str]:
    """Return the class name for each structure name that has one, and warn of the others."""
    ids = {name: find_class_id(name, labels) for name in file_names}
    names = {name: labels[str(class_id)] for name, class_id in ids.items() if class_id}
    if not names:
        raise UserError(
            f"No structure mask is named like one of the labels {list(labels.values())[1:]}. The "
            f"masks are named {', '.join(file_names[:10])}."
        )
    names |= {name: IGNORE for name in file_names if name.casefold() == IGNORE}
    if unused := [name for name in file_names if name not in names]:
        log.warning(format_list("Left out, as the labels do not name these structures", unused))
    return names


def _count_combinations(
    cache: Cache | None, ignore_index: int | None, item: tuple[int, Case, dict[str, Path]]
) -> tuple[int, Counter[Combination]]:
    """Return the voxel count of each combination of structures in one case."""
    index, case, paths = item

    def count_voxels(case: Case) -> tuple[dict[str, Any], dict[str, Any]]:
        masks = (
            (name, path, (read_volume_mask if is_volume(path) else read_mask)(path)[0])
            for name, path in paths.items()
        )
        indices, known = combine_masks(masks, ignore_index)
        flat = indices.ravel("K")
        sizes = np.bincount(flat[flat != 0], minlength=len(known)).tolist()
        return {"counts": [pair for pair in zip(known, sizes, strict=True) if pair[1]]}, {}

    settings = ["overlaps", list(paths), ignore_index]
    record = cache.get_record(case, settings, count_voxels) if cache else count_voxels(case)[0]
    return index, Counter({tuple(names): size for names, size in record["counts"]})


class _Overlaps:
    """The sizes and pairwise overlaps of a data set's structures, in voxels."""

    def __init__(self, counts: Counter[Combination]) -> None:
        self.counts, self.sizes, self.shared = counts, Counter[str](), Counter[frozenset[str]]()
        for names, size in counts.items():
            if IGNORE not in names:
                self.sizes.update(dict.fromkeys(names, size))
                self.shared.update(dict.fromkeys(map(frozenset, combinations(names, 2)), size))

    def require_distinct_structures(self) -> None:
        for pair, size in self.shared.items():
            if size > MAX_AGREEMENT * max(self.sizes[name] for name in pair):
                raise UserError(
                    f"The masks named {' and '.join(sorted(pair))} cover mostly the same voxels, "
                    'so they may be two raters\'. In dataset.json, set "structure_masks": true if '
                    'they are two structures, or "label_pattern" to select one.'
                )

    def assign_levels(
        self, declared: Labels, declaration: MaskEncoding, ignore_index: int | None
    ) -> tuple[Labels, dict[Combination, int]]:
        """Return ``declared`` with regions and any ignored level, and each combination's level."""
        labels = declaration.labels or {}
        own = {labels[str(i)]: declaration.get_level(i) for i in map(int, labels) if i}
        unused = (level for level in count(1) if level not in (*declaration.ids, ignore_index))
        levels, declared = dict[Combination, int](), dict(declared)
        if ignored := [names for names in self.counts if IGNORE in names]:
            levels = dict.fromkeys(ignored, level := min(declaration.ignored or [next(unused)]))
            declared[format_level(level)] = IGNORE
        annotated = sorted(self.counts.keys() - levels.keys())
        if declaration.regions:  # The data set states the containment itself.
            order = [labels[str(region[0])] for region in declaration.regions]
            return declared, levels | {c: own[max(c, key=order.index)] for c in annotated}

        level_by_members = {self._find_containers(name): level for name, level in own.items()}
        for names in annotated:
            if (members := self._find_members(names)) not in level_by_members:
                level_by_members[members] = next(unused)
            levels[names] = level_by_members[members]
        for name, level in own.items():
            inner = [n for members, n in level_by_members.items() if name in members and n != level]
            if inner:
                declared = {key: text for key, text in declared.items() if text != name}
                declared[VALUE_SEPARATOR.join(map(format_level, (level, *inner)))] = name
        return declared, levels

    def _get_rank(self, name: str) -> tuple[int, str]:
        return self.sizes[name], name

    def _get_overlap(self, name: str, other: str) -> float:
        """Return the fraction of ``name`` that lies in ``other``."""
        return self.shared[frozenset((name, other))] / max(self.sizes[name], 1)

    def _find_containers(self, name: str) -> frozenset[str]:
        """Return ``name`` and all structures that contain it, directly or not."""
        return frozenset([name]).union(
            *(
                self._find_containers(other)
                for other in self.sizes
                if self._get_rank(other) > self._get_rank(name)
                if self._get_overlap(name, other) >= MIN_CONTAINMENT
            )
        )

    def _find_members(self, names: Combination) -> frozenset[str]:
        """Return the structures that a voxel belongs to, without those that overlap by noise."""
        smallest = min(names, key=self._get_rank)
        overlapping = (name for name in names if self._get_overlap(smallest, name) >= MIN_OVERLAP)
        return self._find_containers(smallest).union(*map(self._find_containers, overlapping))
