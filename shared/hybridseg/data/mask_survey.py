"""Deciding the encoding of a data set's masks from all of them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np

from hybridseg.data.cache import Cache
from hybridseg.data.case import Case, get_image_paths
from hybridseg.data.class_names import is_placeholder
from hybridseg.data.classes import Labels, is_background_name, parse_declaration
from hybridseg.data.ignored_levels import select_ignored_levels
from hybridseg.data.prefetch import map_cases
from hybridseg.data.regions import VALUE_SEPARATOR
from hybridseg.data.segment_names import SegmentNames, read_segment_aliases
from hybridseg.errors import UserError
from hybridseg.io.dicom import is_dicom
from hybridseg.io.images import is_volume
from hybridseg.io.infer_encoding import infer_mask_encoding, verify_background
from hybridseg.io.json_file import read_description
from hybridseg.io.mask_encoding import MaskEncoding
from hybridseg.io.mask_orientation import (
    AMBIGUOUS,
    ORIENTATION_KEY,
    STORED,
    UPRIGHT,
    detect_mask_orientation,
)
from hybridseg.io.mask_palettes import COLORS, INDICES, PALETTE_KEY
from hybridseg.io.mask_profile import MaskProfile, profile_mask
from hybridseg.io.outlines import is_outline_file
from hybridseg.io.segments import HIGHER_ID, OVERLAP_KEY, SMALLER
from hybridseg.io.slice_masks import (
    SLICE_ORDER_KEY,
    SLICE_ORDERS,
    is_slice_mask_directory,
    list_slice_masks,
    stack_masks,
)
from hybridseg.io.stored_mask import StoredMask, format_level, read_stored_mask
from hybridseg.io.volumes import read_segment_ids, read_volume_mask

CHOICES: dict[str, tuple[str, ...]] = {
    PALETTE_KEY: (INDICES, COLORS),
    ORIENTATION_KEY: (UPRIGHT, STORED),
}
CHOICES |= {OVERLAP_KEY: (SMALLER, HIGHER_ID), SLICE_ORDER_KEY: tuple(SLICE_ORDERS)}


class MaskRecord(TypedDict):
    """What one mask contributes. ``segments`` are the ids that the file itself gives to names."""

    profile: MaskProfile
    orientation: str | None
    segments: dict[str, int]


@dataclass(frozen=True)
class MaskSurvey:
    """The records of a set of masks, and what its ``dataset.json`` chooses among ``CHOICES``."""

    records: Mapping[Path, MaskRecord]
    options: Mapping[str, str]
    segment_aliases: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_cases(
        cls, cases: Sequence[Case], descriptions: Iterable[Path], cache: Cache | None = None
    ) -> Self:
        """Read each case's labels. Unreadable masks are left for loading to report."""
        descriptions = list(descriptions)
        options, aliases = _read_options(descriptions), read_segment_aliases(descriptions)
        labeled = [case for case in cases if "label" in case]
        labeled += [
            {"image": case["image"], "label": path}
            for case in cases
            for path in case.get("extra_labels", ())
            if "label_levels" not in case
        ]
        records = dict(map_cases("Reading masks", partial(_get_record, cache), labeled)[0])
        return cls(records, options, aliases)

    def infer_encoding(
        self,
        declared: Labels | None,
        previous: MaskEncoding | None = None,
        known_ids: Collection[int] = (),
        *,
        are_predictions: bool = False,
        ignore_index: int | None = None,
    ) -> MaskEncoding:
        """Call ``infer_mask_encoding``. ``declared`` names stored values or colors."""
        profiles = {path: record["profile"] for path, record in self.records.items()}
        declaration = parse_declaration(declared) if declared else None
        segment_names, segments = self._get_segment_names(), None
        if declared and declaration and segment_names.files:
            if any(VALUE_SEPARATOR in str(key) for key in declared):  # A segment needs one level.
                class_names = (declaration.labels or {}).items()
                declared = {format_level(declaration.get_level(int(i))): n for i, n in class_names}
            segments = segment_names.match_labels(declared)
            row = np.array([[[0, *segments.values(), 0]]], np.int32)
            profile = profile_mask(StoredMask(row, exact=True))
            profiles |= dict.fromkeys(segment_names.files, profile)
        levels = self._list_levels(previous is None or previous.palette_indices)
        ignored = select_ignored_levels(levels, declaration, previous, ignore_index)
        if declared or 0 in ignored:
            declaration = parse_declaration(declared or {}, ignored)
            ignored = set(declaration.ignored)
        previous = previous and previous.with_ignored(ignored)
        palette = self.options.get(PALETTE_KEY)
        encoding = infer_mask_encoding(
            profiles,
            declaration,
            previous=previous,
            known_ids=[*known_ids, *ignored],
            palette_indices=palette == INDICES if palette else None,
        ).with_ignored(ignored)
        source = declaration or previous
        if source and source.regions and encoding.ids == source.ids:
            encoding = replace(encoding, labels=source.labels, regions=source.regions)
        named: Collection[int] = [previous.border] if previous else []
        if declaration and declaration.labels:
            named = declaration.ids if is_background_name(declaration.labels["0"]) else []
        # Files that name their segments, and hybridseg's own, have 0 as their background.
        unverified = {
            path: record["profile"]
            for path, record in self.records.items()
            if not record["segments"] and not record["profile"]["exact"]
        }
        verify_background(unverified, encoding, named, allow_outliers=are_predictions)
        return replace(
            encoding,
            orientation=self.get_orientation(),
            segments=segments,
            segment_overlap=self.options.get(OVERLAP_KEY),
            slice_order=self.options.get(SLICE_ORDER_KEY),
        )

    def _list_levels(self, palette_indices: bool) -> set[int]:
        records = self.records.values()
        return set().union(*(_get_levels(record["profile"], palette_indices) for record in records))

    def get_orientation(self) -> str | None:
        """Return the grid of the masks of rotated images, or None if the masks do not agree."""
        grids = {record["orientation"] for record in self.records.values()} - {None}
        unambiguous = grids - {AMBIGUOUS} if grids else {UPRIGHT}
        return self.options.get(ORIENTATION_KEY) or (
            unambiguous.pop() if len(unambiguous) == 1 else None
        )

    def with_orientation(self, orientation: str | None) -> Self:
        override = {ORIENTATION_KEY: orientation} if orientation else {}
        return replace(self, options={**self.options, **override})

    def get_segment_labels(self, *, allow_placeholders: bool = True) -> Labels | None:
        """Return a class for each segment name, if all files name their segments.

        Without ``allow_placeholders``, names such as ``Segment_1`` give None if no other name
        occurs and each has the same number in all files.
        """
        names = self._get_segment_names()
        if len(names.files) < len(self.records) or not (labels := names.infer_labels()):
            return None
        is_informative = not all(
            is_placeholder(name) and labels.get(str(number)) == name
            for segments in names.files.values()
            for name, number in segments.items()
        )
        return labels if allow_placeholders or is_informative else None

    def _get_segment_names(self) -> SegmentNames:
        files = {path: r["segments"] for path, r in self.records.items() if r["segments"]}
        return SegmentNames(files, self.segment_aliases)

    def get_ids(self, encoding: MaskEncoding) -> list[list[int]]:
        """Return the ids in each mask, which for blended masks are those in any of them."""
        ids = []
        for record in self.records.values():
            profile = record["profile"]
            levels = _get_levels(profile, encoding.palette_indices)
            if encoding.anchors and (profile["lossy"] or not levels <= encoding.ids.keys()):
                levels = set(encoding.anchors)
            ids.append([encoding.ids[level] for level in levels if level in encoding.ids])
        return ids


def _get_levels(profile: MaskProfile, palette_indices: bool) -> set[int]:
    return {index for index, _ in profile["palette"] if palette_indices} or set(profile["levels"])


def _read_options(descriptions: Iterable[Path]) -> dict[str, str]:
    options: dict[str, str] = {}
    for path in descriptions:
        content = read_description(path)
        for key in CHOICES.keys() & content.keys():
            if content[key] not in CHOICES[key]:
                expected = '" or "'.join(CHOICES[key])
                raise UserError(f'{path}: "{key}" must be "{expected}", not "{content[key]}".')
            options.setdefault(key, content[key])
    return options


def _get_record(cache: Cache | None, case: Case) -> tuple[Path, MaskRecord]:
    def describe_case(case: Case) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"mask": _describe_mask(Path(case["label"]), case)}, {}

    record = (
        cache.get_record(case, ["mask record"], describe_case) if cache else describe_case(case)[0]
    )
    if "label_levels" in case:  # The file's own values are converted to these.
        profile = profile_mask(StoredMask(np.array([case["label_levels"]], np.int32), exact=True))
        return Path(case["label"]), record["mask"] | {"profile": profile, "segments": {}}
    return Path(case["label"]), record["mask"]


def _describe_mask(path: Path, case: Case) -> MaskRecord:
    """Return a mask's record. A file that is no pixel grid is profiled as a row of its ids."""
    orientation, segments = None, {}
    if annotation := case.get("annotation"):
        ids = annotation.get_used_ids().values()
        mask = StoredMask(np.array([[0, *ids, 0]], np.uint16), exact=True)
        if not annotation.is_upright:
            grid = detect_mask_orientation(get_image_paths(case)[0], path, annotation.size or ())
            orientation = AMBIGUOUS if grid == STORED else grid
    elif "row" in case or is_outline_file(path):
        mask = StoredMask(np.array([[0, 1, 0]], np.uint8))
    elif is_slice_mask_directory(path, get_image_paths(case)[0]):
        mask = stack_masks(list_slice_masks(path))
    elif not is_volume(path):
        mask = read_stored_mask(path)
        orientation = detect_mask_orientation(get_image_paths(case)[0], path, mask.values.shape)
    elif (segments := read_segment_ids(path)) and is_dicom(path):
        mask = StoredMask(np.array([[[0, *segments.values(), 0]]], np.uint16))
    else:
        mask = StoredMask(read_volume_mask(path, overlap=SMALLER).values)
    return {"profile": profile_mask(mask), "orientation": orientation, "segments": segments}
