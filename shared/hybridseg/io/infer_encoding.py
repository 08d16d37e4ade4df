"""Inferring one ``MaskEncoding`` from all masks of a data set and its declared classes."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from hybridseg.errors import UserError
from hybridseg.io.class_levels import (
    MAX_CLASSES,
    PEAK_RADIUS,
    ClassLevels,
    find_class_levels,
    make_level_count_error,
    snap_level,
)
from hybridseg.io.mask_encoding import COLOR_PREFIX, WHITES, MaskEncoding
from hybridseg.io.mask_palettes import has_palette_indices
from hybridseg.io.mask_profile import MIN_BLENDED_BRIGHTNESS, LevelCounts, MaskProfile
from hybridseg.io.stored_mask import COLOR_FLAG, format_level, get_distances, unpack_levels

Profiles = Mapping[Path, MaskProfile]


def infer_mask_encoding(
    profiles: Profiles,
    declared: MaskEncoding | None = None,
    *,
    previous: MaskEncoding | None = None,
    known_ids: Collection[int] = (),
    palette_indices: bool | None = None,
) -> MaskEncoding:
    """Decide how all of these masks are decoded.

    Args:
        declared: the levels and names that the data set declares.
        previous: the encoding of related masks. It is reused if nothing is declared and it fits.
        known_ids: the ids of a trained model, which undeclared masks may use.
        palette_indices: the user's choice for palette images.

    Raises:
        UserError: if the masks could be decoded in several ways, or in none.
    """
    source = declared or previous
    expected = set(source.ids if source else ()) | set(() if declared else known_ids)
    if palette_indices is None:
        named = declared.ids if declared else {level for level in expected if level >= COLOR_FLAG}
        palette_indices = has_palette_indices(profiles, {0, *named} if named else ())
    profiles = {path: _select_levels(p, palette_indices) for path, p in profiles.items()}
    exact, anchors = find_class_levels(profiles, expected)
    if len(exact) > MAX_CLASSES and not declared:
        path = max(profiles, key=lambda path: profiles[path]["level_count"])
        if profiles[path]["level_count"] > MAX_CLASSES:
            raise make_level_count_error(path, profiles[path]["level_count"])
        raise UserError(
            f"{path} and the other masks hold {len(exact)} distinct values together; the limit is "
            f"{MAX_CLASSES} classes. If they number instances, give all of a class one id."
        )
    bright = {level for level in expected if level == 0 or level > 2 * PEAK_RADIUS}
    anchors = {
        level if (snapped := snap_level(level, bright)) is None else snapped for level in anchors
    }
    levels = exact | anchors
    border = _find_border_level(profiles, levels)
    if declared is None and not (previous and _is_compatible(previous, levels, border)):
        source = None
    # Plain ids say nothing about names, unless the data set declares them.
    labels = source.labels if source and (declared or not source.is_identity) else None

    if _is_binary(profiles, ClassLevels(exact, anchors), source, known_ids):
        colors = dict.fromkeys(anchors | {level for level in exact if level >= COLOR_FLAG}, 255)
        ids = colors | {value: value for value in (0, *WHITES)}
        encoding = MaskEncoding(ids, labels, binary=True)
        anchors = {0, max(anchors) or 255} if anchors else anchors
    elif source:
        encoding = MaskEncoding(source.ids, labels)
        anchors |= set(source.ids) if anchors and anchors <= bright >= set(source.ids) else set()
    elif max(levels, default=0) >= COLOR_FLAG:
        encoding = _number_colors(profiles, levels, border)
    else:
        encoding = MaskEncoding({level: level for level in {0, *levels}})
    return replace(
        encoding,
        anchors=tuple(sorted(anchors)),
        undeclared=tuple(sorted(exact - encoding.ids.keys())),
        palette_indices=palette_indices,
        border=border,
    )


def verify_background(
    profiles: Profiles, encoding: MaskEncoding, named: Collection[int], *, allow_outliers: bool
) -> None:
    """Refuse masks whose border is a foreground level, unless that level is among ``named``.

    A structure that fills the border of some masks is accepted if it crosses it in others.
    With ``allow_outliers``, so is any minority of masks, which may just be bad predictions.
    """
    selected = {path: _select_levels(p, encoding.palette_indices) for path, p in profiles.items()}
    non_constant = {path: p for path, p in selected.items() if p["level_count"] > 1}
    borders = {
        path: snap_level(p["border"], encoding.anchors) if p["lossy"] else p["border"]
        for path, p in non_constant.items()
        if p["uniform_border"]
    }
    surrounded = {
        path: level
        for path, level in borders.items()
        if level is not None and encoding.ids.get(level, 0) and level not in named
    }
    has_outliers = surrounded and len(borders) >= 0.9 * len(non_constant) and not allow_outliers
    if has_outliers or len(surrounded) > len(non_constant) / 2:
        path, level = min(surrounded.items())
        raise UserError(
            f"{path}: {format_level(level)} fills the whole border, as in {len(surrounded)} of "
            f"{len(profiles)} masks, so it may be the background, which is 0 by default. Name "
            'each value in --labels, or in the "labels" of a dataset.json beside these masks: '
            f"\"{{'{format_level(level)}': 'background', '0': 'NAME'}}\" if it is the background, "
            f"or \"{{'0': 'background', '{format_level(level)}': 'NAME'}}\" if it is a class."
        )


def _select_levels(profile: MaskProfile, palette_indices: bool) -> MaskProfile:
    """Return the profile in terms of the values that will be decoded."""
    if not (palette := {entry[0]: entry[1] for entry in profile["palette"]}):
        return profile
    if not palette_indices:
        return profile | {"border": palette[profile["border"]]}
    indices = list(palette)
    counts = [[1] * len(LevelCounts._fields)] * len(indices)
    return profile | {
        "levels": indices,
        "level_count": len(indices),
        "counts": counts,
        "exact": True,
    }


def _find_border_level(profiles: Profiles, levels: set[int]) -> int:
    borders = Counter(profile["border"] for profile in profiles.values())
    mode = max(sorted(borders), key=borders.__getitem__, default=0)
    return mode if (snapped := snap_level(mode, levels)) is None else snapped


def _is_compatible(previous: MaskEncoding, levels: set[int], border: int) -> bool:
    """Return whether ``previous`` covers ``levels`` and has the same background."""
    has_same_background = previous.ids.get(0, 0) == 0 or border == previous.border
    return levels <= previous.ids.keys() and has_same_background and not previous.binary


def _is_binary(
    profiles: Profiles,
    class_levels: ClassLevels,
    source: MaskEncoding | None,
    known_ids: Collection[int],
) -> bool:
    """Return whether all foreground levels are aliases of one class."""
    hard_edged = (set(p["levels"]) for p in profiles.values() if not p["lossy"])
    if any(len(levels & {*WHITES}) > 1 and levels <= class_levels.exact for levels in hard_edged):
        return False
    levels = class_levels.exact | class_levels.anchors
    others = levels - {0, *WHITES}
    # A color or a blended level can be an alias of the class. An exact gray value is an id.
    aliases = {level for level in others if level >= COLOR_FLAG or level in class_levels.anchors}
    if len(aliases) > 1 or len(class_levels.anchors - {0}) > 1 or (aliases and 0 not in levels):
        return False
    expected = set(source.ids if source else known_ids) - {0}
    has_volumes = any(profile["is_volume"] for profile in profiles.values())
    if expected & others or (has_volumes and len(expected) == 1 and expected - {*WHITES}):
        return False
    if source:  # A mask with any other id is then refused alone.
        return len(expected) == 1 and source.is_identity
    return not others or levels - {0} == aliases


def _number_colors(profiles: Profiles, levels: set[int], border: int) -> MaskEncoding:
    """Give each color an id in ascending order. The background is black, or else the border."""
    background = 0 if 0 in levels else border
    dark = {level for level in levels - {background} if level < MIN_BLENDED_BRIGHTNESS}
    for path, profile in profiles.items():
        if max(profile["levels"]) < COLOR_FLAG and dark & set(profile["levels"]):
            raise UserError(
                f"{path}: holds class ids, while other masks hold colours. Name each id and colour "
                'in the "labels" of dataset.json or in --labels: {"1": "a", "rgb(255,0,0)": "a"}.'
            )
    ids, labels = {background: 0}, {"0": "background"}
    for level in sorted(levels - {background}):
        same_color = next((other for other in ids if _are_same_color(profiles, level, other)), None)
        ids[level] = len(labels) if same_color is None else ids[same_color]
        labels.setdefault(
            str(ids[level]), COLOR_PREFIX + bytes(unpack_levels(level).tolist()).hex()
        )
    return MaskEncoding(ids, labels if len(labels) > 2 else None, binary=len(labels) <= 2)


def _are_same_color(profiles: Profiles, first: int, second: int) -> bool:
    """Return whether two levels are one color, shifted between files by color management."""
    return bool(
        get_distances(first, second) <= PEAK_RADIUS
        and unpack_levels(first).max() >= MIN_BLENDED_BRIGHTNESS
        and not any({first, second} <= set(profile["levels"]) for profile in profiles.values())
    )
