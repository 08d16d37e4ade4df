"""Separating class levels from the levels that blending or compression added."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.io.mask_profile import MIN_BLENDED_BRIGHTNESS, NEAR_WHITE, LevelCounts, MaskProfile
from hybridseg.io.stored_mask import COLOR_FLAG, get_distances, pack_levels, unpack_levels

MAX_CLASSES = 256
# Distances between levels, for 8 bits. They scale with the range of deeper masks.
DRIFT = 3
"""JPEG quantization moves the value of a constant area this far."""
PEAK_RADIUS = 12
RINGING = 24
"""Ringing stays this close to the level that it surrounds."""
MIN_SOLID_PIXELS = 32
MAX_NOISE_FREE_LEVELS = 16


class ClassLevels(NamedTuple):
    """The levels of a data set's classes.

    Attributes:
        exact: those that lossless masks with hard edges hold.
        anchors: those that the other masks blend, or none if there are no such masks.
    """

    exact: set[int]
    anchors: set[int]


def find_class_levels(
    profiles: Mapping[Path, MaskProfile], declared: Collection[int] = ()
) -> ClassLevels:
    """Find the class levels of all masks together. ``declared`` levels are never blends."""
    lossless = [profile for profile in profiles.values() if not profile["lossy"]]
    exact = {level for profile in lossless for level in profile["levels"]}
    blended = {path: profile for path, profile in profiles.items() if profile["lossy"]}
    if not exact <= set(declared) and are_blended(lossless):
        exact = set()
        for path, profile in profiles.items():
            if not profile["lossy"] and _has_hard_edges(profile):
                exact.update(profile["levels"])
            else:
                blended[path] = profile
    if not blended:
        return ClassLevels(exact, set())
    bright = [level for level in exact if unpack_levels(level).max() >= MIN_BLENDED_BRIGHTNESS]
    anchors = {snap_level(peak, bright) or peak for peak in _find_peaks(blended)}
    return ClassLevels(exact, anchors)


def snap_level(level: int, candidates: Collection[int]) -> int | None:
    """Return the nearest candidate that ``level`` could be a compressed copy of."""
    sorted_candidates = sorted(candidates)
    if (
        not sorted_candidates
        or (distances := get_distances(sorted_candidates, level)).min() > PEAK_RADIUS
    ):
        return None
    return sorted_candidates[int(distances.argmin())]


def are_blended(profiles: Collection[MaskProfile]) -> bool:
    """Return whether most levels of lossless masks come from interpolation or an earlier JPEG."""
    profiles = [profile for profile in profiles if not profile["exact"]]
    levels, counts = _pool_counts(profiles)
    brightness = max((profile["brightness"] for profile in profiles), default=0)
    if len(levels) < 4 or brightness < MIN_BLENDED_BRIGHTNESS:
        return False
    if _has_rounding_noise(levels, counts):
        return True
    has_areas = counts.regular.sum() >= counts.total.sum() / 2
    is_noisy = len(levels) > MAX_NOISE_FREE_LEVELS and brightness >= NEAR_WHITE
    return bool((has_areas or is_noisy) and np.mean(_are_irregular(counts)) >= 0.4)


def _has_rounding_noise(levels: NDArray, counts: LevelCounts) -> bool:
    """Return whether a binary mask has isolated pixels of 254, as JPEG quality 100 produces."""
    is_extreme = (levels <= DRIFT) | (np.abs(levels - 255) <= DRIFT)
    return bool(
        is_extreme.all() and {254, 255} <= {*levels} and not counts.flat[levels == 254].any()
    )


def _are_irregular(counts: LevelCounts) -> NDArray:
    return counts.regular < 0.75 * counts.total


def _has_hard_edges(profile: MaskProfile) -> bool:
    """Return whether a mask has only solid areas, or only the ids 0 and 1."""
    levels, counts = _pool_counts([profile])
    if profile["exact"] or levels.max() <= 1:
        return True
    is_large = counts.total >= MIN_SOLID_PIXELS
    is_solid = bool((is_large & ~_are_irregular(counts)).all())
    return is_solid and not _has_rounding_noise(levels, counts)


def _pool_counts(profiles: Iterable[MaskProfile]) -> tuple[NDArray, LevelCounts]:
    tables = [np.column_stack([profile["levels"], profile["counts"]]) for profile in profiles]
    rows = np.concatenate([np.zeros((0, 1 + len(LevelCounts._fields)), int), *tables])
    levels, inverse = np.unique(rows[:, 0], return_inverse=True)
    return levels, LevelCounts(*(np.bincount(inverse, column) for column in rows.T[1:]))


def _find_peaks(profiles: Mapping[Path, MaskProfile]) -> list[int]:
    """Return the modes of the pooled histogram that fill areas or lines rather than edges."""
    levels, counts = _pool_counts(profiles.values())
    brightness = max(profile["brightness"] for profile in profiles.values())
    scale = max(brightness / 255, 1)
    is_solid = (counts.flat >= MIN_SOLID_PIXELS) & (counts.flat * 2 >= counts.total)
    peaks: list[int] = []
    gaps = np.full(len(levels), np.inf)  # From each level to its nearest peak.
    for index in np.argsort(-counts.total, kind="stable")[: 4 * MAX_CLASSES]:
        if gaps[index] <= (DRIFT if is_solid[index] else RINGING):
            continue
        distances = get_distances(levels, levels[index]) / scale
        if not peaks or is_solid[index] or _is_class_peak(distances, counts):
            peaks.append(int(levels[index]))
            gaps = np.minimum(gaps, distances)
    # Thin strokes never fill an area, and reach their own color in few pixels.
    channels = unpack_levels(levels)
    brightest = int(levels[np.lexsort((channels.sum(-1), channels.max(-1)))[-1]])
    if brightest < COLOR_FLAG:
        brightest = brightness
    gap = get_distances(peaks, brightest).min() / scale
    if gap > 2 * RINGING and (len(peaks) == 1 or brightest in (255, 65535)):
        peaks.append(brightest)
        gaps = np.minimum(gaps, get_distances(levels, brightest) / scale)
    _verify_peaks(profiles, levels, counts, peaks, gaps)
    if len(peaks) == 2 and min(peaks) <= RINGING and abs(max(peaks) - 255) <= RINGING:
        return [0, 255]  # Probability maps and video-range JPEGs reach neither end.
    return [_round_to_black_or_white(peak, brightness) for peak in peaks]


def _is_class_peak(distances: NDArray, counts: LevelCounts) -> bool:
    """Return whether a level is a prominent mode whose pixels do not lie on edges."""
    window, surroundings = distances <= PEAK_RADIUS, distances <= 3 * PEAK_RADIUS
    total = counts.total[window].sum()
    prominence = total / counts.total[surroundings].sum()  # A uniform histogram gives a third.
    is_line = prominence >= 0.6 and counts.regular[window].sum() >= 0.8 * total
    is_plateau = prominence >= 0.48 and counts.smooth[window].sum() >= 0.4 * total
    return bool(total >= MIN_SOLID_PIXELS and (is_line or is_plateau))


def _round_to_black_or_white(level: int, brightness: int) -> int:
    """Round a level that compression or color conversion moved off black, gray or white."""
    color = unpack_levels(level)
    if level >= COLOR_FLAG and np.ptp(color) <= DRIFT:
        level = int(pack_levels(np.full((1, 3), np.median(color), np.uint8))[0])
    if level >= COLOR_FLAG or brightness > 255:
        return level
    return 0 if level <= DRIFT else 255 if level >= 255 - DRIFT else level


def _verify_peaks(
    profiles: Mapping[Path, MaskProfile],
    levels: NDArray,
    counts: LevelCounts,
    peaks: list[int],
    gaps: NDArray,
) -> None:
    """Raise ``UserError`` unless the masks consist of ``peaks`` and blended edges."""
    path = max(profiles, key=lambda path: profiles[path]["level_count"])
    if len(peaks) > MAX_CLASSES or counts.total[gaps <= RINGING].sum() < counts.total.sum() / 2:
        raise make_level_count_error(path, profiles[path]["level_count"])
    if levels.max() < COLOR_FLAG:
        return
    # A blend lies near the segment between two peaks, unlike a color that no peak represents.
    colors, ends = unpack_levels(levels).astype(float), unpack_levels(peaks)
    residuals = np.where(gaps <= 2 * RINGING, 0, np.inf)
    for index, start in enumerate(ends):
        for direction in ends[:index] - start:
            position = ((colors - start) @ direction / (direction @ direction)).clip(0, 1)
            offsets = colors - start - position[:, None] * direction
            residuals = np.minimum(residuals, np.abs(offsets).max(-1))
    foreground = counts.total[get_distances(levels, peaks[0]) > 2 * RINGING].sum()
    if counts.total[residuals > 3 * RINGING].sum() > 0.1 * foreground:
        raise UserError(
            f"{path}: has several colours that compression or anti-aliasing has mixed, so its "
            "classes cannot be separated. Export the masks as PNG without anti-aliasing."
        )


def make_level_count_error(path: Path, level_count: int) -> UserError:
    return UserError(
        f"{path}: holds {level_count} distinct values, which are neither the ids of at most "
        f"{MAX_CLASSES} classes nor a mask with blended edges. If they number instances, give all "
        "instances of a class one id. If the file is an image, it is in the place of a label."
    )
