"""Deciding whether the palette images of a data set store classes as indices or as colors."""

from collections.abc import Collection, Mapping
from pathlib import Path

from hybridseg.errors import UserError
from hybridseg.io.class_levels import are_blended
from hybridseg.io.mask_profile import MaskProfile
from hybridseg.io.stored_mask import COLOR_FLAG, format_level

PALETTE_KEY = "mask_palette"
INDICES, COLORS = "indices", "colors"


def has_palette_indices(profiles: Mapping[Path, MaskProfile], declared: Collection[int]) -> bool:
    """Return whether palette indices are class ids. ``declared`` are the levels that have names.

    Annotation tools give all files one color map, whose indices are ids. Image editors and PNG
    optimizers build a palette for each file, whose indices mean nothing.
    """
    paletted = {path: profile for path, profile in profiles.items() if profile["palette"]}
    entries = {
        (index, level): path
        for path, profile in paletted.items()
        for index, level in profile["palette"]
    }
    if not entries:
        return True
    indices, colors = (set(column) for column in zip(*entries, strict=True))
    has_rgb = any(max(p["levels"]) >= COLOR_FLAG for p in profiles.values() if not p["palette"])
    is_declared = len(declared) > 0 and indices <= set(declared)
    is_fixed = all(profile["fixed_palette"] for profile in paletted.values())
    if max(colors) < COLOR_FLAG:
        is_consistent = len(entries) == len(indices) == len(colors)
        is_ordered = sorted(entries) == sorted(entries, key=lambda entry: entry[::-1])
        return is_declared and is_consistent and is_ordered and not colors <= set(declared)
    if has_rgb or colors <= set(declared) or (not is_fixed and are_blended(paletted.values())):
        return False
    if 0 in colors and any(index == 0 and level != 0 for index, level in entries):
        return is_fixed and 0 not in {level for index, level in entries if index != 0}
    if len(entries) == len(indices) == len(colors):
        return True
    has_moved_colors = len(entries) > len(colors)
    if not has_moved_colors and (is_fixed or is_declared):
        return True
    if has_moved_colors and not is_fixed and not is_declared:
        return False
    first, second = _find_conflict(entries)
    raise UserError(
        f"{entries[first]}: its palette has {format_level(first[1])} at index {first[0]}, and that "
        f"of {entries[second]} has {format_level(second[1])} at index {second[0]}, so classes "
        f'could be indices or colours. Set "{PALETTE_KEY}" in dataset.json to "{INDICES}" or '
        f'"{COLORS}", or give --labels with the ids or the colours.'
    )


def _find_conflict(entries: Collection[tuple[int, int]]) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return two (index, level) entries that share exactly one of their values."""
    seen: dict[tuple[int, int], tuple[int, int]] = {}
    return next(
        (seen[key], entry)
        for entry in entries
        for key in enumerate(entry)
        if seen.setdefault(key, entry) != entry
    )
