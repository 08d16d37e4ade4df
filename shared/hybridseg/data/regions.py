"""Overlapping classes, which nnU-Net calls regions.

A mask holds one id per voxel: that of the innermost class. A class's *region* is the set of ids
that it covers, which includes the ids of the classes inside it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from hybridseg.errors import UserError

Regions = Sequence[Sequence[int]]
"""For each foreground class, its id and then the ids inside it. Inner classes come last."""

VALUE_SEPARATOR = "+"
"""Joins the stored values of one class in a declaration, as in ``{"1+2": "disc", "2": "cup"}``."""
NAME_SEPARATOR = " + "
"""Joins the names of partly overlapping classes into the name of their intersection."""


class RegionLevels(NamedTuple):
    """The result of ``assign_region_levels``.

    Attributes:
        names: for each class, the one stored level that becomes its id.
        aliases: each further level, and the level in ``names`` that has the same meaning.
        contents: by level in ``names``, the levels of the classes inside it. Outer ones come first.
    """

    names: dict[int, str]
    aliases: dict[int, int]
    contents: dict[int, list[int]]


def assign_region_levels(
    regions: Mapping[str, Sequence[int]], reserved: Collection[int]
) -> RegionLevels:
    """Give each region one level, so that a mask of those levels preserves every overlap.

    A region takes the first of its levels that no inner region has, or else an unused level. A
    level that is shared by regions of which none contains the others becomes a class of its own.

    Args:
        regions: the stored levels of each region, by name.
        reserved: levels that have another meaning.

    Example:
        >>> assign_region_levels({"disc": [1, 2], "cup": [2]}, [0]).contents
        {1: [2], 2: []}
    """
    if shared := {level for levels in regions.values() for level in levels} & {*reserved}:
        raise UserError(f"The value {min(shared)} is in a class, and also background or ignored.")
    sets = {name: frozenset(levels) for name, levels in regions.items()}
    if len(set(sets.values())) < len(sets):
        raise UserError(f"Two classes have the same values in {dict(regions)}.")
    owners = {
        level: frozenset(name for name in sets if level in sets[name])
        for levels in regions.values()
        for level in levels
    }
    unused = (level for level in count(1) if level not in owners and level not in reserved)
    names, level_by_owners = dict[int, str](), dict[frozenset[str], int]()
    for name, levels in regions.items():
        containers = frozenset(other for other in sets if sets[other] >= sets[name])
        own = [level for level in levels if owners[level] == containers] or [next(unused)]
        names[own[0]], level_by_owners[containers] = name, own[0]
    for level, containers in owners.items():
        if level_by_owners.setdefault(containers, level) == level and level not in names:
            names[level] = NAME_SEPARATOR.join(
                sorted(n for n in containers if not any(sets[m] < sets[n] for m in containers))
            )
    ordered = sorted(level_by_owners.items(), key=lambda item: len(item[0]))
    return RegionLevels(
        names,
        {level: level_by_owners[owners[level]] for level in owners if level not in names},
        {level: [n for inner, n in ordered if inner > outer] for outer, level in ordered},
    )


def merge_regions(class_ids: Iterable[int], *sources: Regions) -> list[list[int]]:
    """Return the regions of ``class_ids`` under the containment of all ``sources``.

    The result is empty if no class lies inside another.
    """
    contents = {class_id: set[int]() for class_id in class_ids if class_id}
    for outer, *inner in (region for regions in sources for region in regions):
        if outer in contents:
            contents[outer] |= contents.keys() & {*inner} - {outer}
    ordered = sorted(contents, key=lambda i: sum(i in inner for inner in contents.values()))
    return [[i, *sorted(contents[i])] for i in ordered] if any(contents.values()) else []


def find_container(class_id: int, regions: Regions, candidates: Collection[int]) -> int:
    """Return the innermost of ``candidates`` whose region has ``class_id``, or 0."""
    outer_ids = (region[0] for region in reversed(regions) if class_id in region)
    return next((outer for outer in outer_ids if outer in candidates), 0)


def format_regions(labels: Mapping[str, str], regions: Regions) -> list[str]:
    """Return a sentence for each class that contains others."""
    return [
        f"{labels[str(outer)]} includes {', '.join(labels[str(i)] for i in inner)}."
        for outer, *inner in regions
        if inner
    ]
