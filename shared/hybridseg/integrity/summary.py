"""What was understood of a data set: its cases, patients, channels and classes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import NamedTuple, TypedDict

import numpy as np

from hybridseg.data.case import Case
from hybridseg.data.classes import Classes
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.patients import group_by_patient
from hybridseg.io.geometry import format_size
from hybridseg.io.images import VOLUME
from hybridseg.io.stored_mask import list_unique_values

COLUMNS = ("id", "class", "cases", "share", "median size", "range")
MIN_SPACING_MM = 0.01  # In microscopy, voxel counts are more readable than ml.


class Extent(TypedDict):
    """A case's shape, its spacing in mm if that is known, and [value, count] for its label."""

    shape: list[int]
    channel_count: int
    spacing: list[float] | None
    counts: list[list[int]]


class ClassSize(NamedTuple):
    case: Case
    voxel_count: int


def measure_extent(loaded: Case) -> Extent:
    label, geometry = loaded["label"], loaded.get("geometry")
    spacing = geometry.spacing if geometry and geometry.has_spacing else loaded.get("pixel_mm")
    image = loaded["original"]
    is_gray = geometry is None and len(image) == 3 and (image == image[:1]).all()
    foreground = label.T[label.T != 0]
    values = list_unique_values(foreground) if foreground.size else []
    return {
        "shape": list(label.shape),
        "channel_count": 1 if is_gray else len(image),
        "spacing": None if spacing is None else list(map(float, spacing)),
        "counts": [[value, int(np.count_nonzero(foreground == value))] for value in values],
    }


@dataclass(frozen=True)
class DatasetSummary:
    """Describes a data set in a few lines and a table of its classes.

    Attributes:
        dataset: None if an application supplied the cases.
        parts: the cases by the name of their part.
        cases: those that ``CaseInspector`` has read, from which sizes are taken.
    """

    dataset: LabeledDataset | None
    parts: Mapping[str, Sequence[Case]]
    cases: Sequence[Case]
    classes: Classes

    @cached_property
    def class_sizes(self) -> dict[int, list[ClassSize]]:
        """By foreground class id, the size in each case that has the class."""
        sizes = defaultdict(list)
        for case in self.cases:
            indices = self.classes.get_indices(case["label_values"], case["label"])
            counts = {indices[v]: count for v, count in case["extent"]["counts"] if v in indices}
            for index, class_id in enumerate(self.classes.ids):
                if count := sum(counts.get(i, 0) for i in self.classes.get_members(index)):
                    sizes[class_id].append(ClassSize(case, count))
        return {class_id: sizes[class_id] for class_id in self.classes.ids[1:]}

    def format_text(self) -> str:
        rows = [COLUMNS, *self.format_class_rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        return "\n  ".join(["The data set:", *self.format_lines(), *table])

    def format_lines(self) -> list[str]:
        """Return a line on each topic other than the classes."""
        all_cases = [case for part in self.parts.values() for case in part]
        counts = ", ".join(f"{len(part)} {name}" for name, part in self.parts.items() if part)
        sources = sorted({case["patient_source"] for case in all_cases if "patient_source" in case})
        lines = [f"Read from: {self.dataset.format_name}"] if self.dataset else []
        lines += [
            f"Cases: {len(all_cases)} ({counts})",
            f"Patients: {len(group_by_patient(all_cases))}"
            + f", by {' and '.join(sources)}" * bool(sources),
            f"Images: {self._format_grids()}",
            f"Channels: {self._format_channels()}",
        ]
        if empty_count := sum(not case["extent"]["counts"] for case in self.cases):
            lines.append(f"Cases with only background: {empty_count}")
        excluded = self.dataset.excluded_files if self.dataset else {}
        ignored = [
            f"Ignored: {files[0]}{f' and {len(files) - 1} more' * (len(files) > 1)}, as {reason}"
            for reason, files in excluded.items()
        ]
        if region_count := sum("region" in case for case in self.cases):
            ignored.append(f"Ignored: pixels outside the area to score, in {region_count} cases")
        if sparse_count := sum(bool(case.get("ignored_fraction")) for case in self.cases):
            ignored.append(f"Ignored: pixels that are not annotated, in {sparse_count} cases")
        if partial_count := sum("annotated_ids" in case for case in self.cases):
            ignored.append(f"Ignored: classes that are not annotated, in {partial_count} cases")
        return lines + (ignored or ["Ignored: nothing"])

    def format_class_rows(self) -> list[tuple[str, ...]]:
        """Return the ``COLUMNS`` of each foreground class. Sizes omit the cases without it."""
        total_count = sum(np.prod(case["extent"]["shape"]) for case in self.cases)
        has_spacing = all(
            case["extent"]["spacing"] and min(case["extent"]["spacing"]) >= MIN_SPACING_MM
            for case in self.cases
        )
        units = ("ml", "voxels") if self._has_volumes else ("mm²", "pixels")
        unit, rows = units[not has_spacing], list[tuple[str, ...]]()
        for (class_id, sizes), name in zip(
            self.class_sizes.items(), self.classes.names[1:], strict=True
        ):
            share = sum(size.voxel_count for size in sizes) / total_count
            values = [
                count * (self._get_voxel_size(case) if has_spacing else 1) for case, count in sizes
            ]
            row = (str(class_id), name, str(len(sizes)), f"{_format_number(100 * share)}%")
            if not values:
                rows.append((*row, "", ""))
                continue
            low, middle, high = (_format_number(f(values)) for f in (min, median, max))
            rows.append((*row, f"{middle} {unit}", f"{low} to {high}"))
        return rows

    @property
    def _has_volumes(self) -> bool:
        return self.cases[0]["image_kind"] == VOLUME

    def _get_voxel_size(self, case: Case) -> float:
        return float(np.prod(case["extent"]["spacing"])) / (1000 if self._has_volumes else 1)

    def _format_grids(self) -> str:
        shapes = Counter(tuple(case["extent"]["shape"]) for case in self.cases)
        text = " to ".join(dict.fromkeys(format_size(f(shapes, key=np.prod)) for f in (min, max)))
        text = f"volumes of {text} voxels" if self._has_volumes else f"2D, of {text} pixels"
        if spacings := [c["extent"]["spacing"] for c in self.cases if c["extent"]["spacing"]]:
            text += f", with a median spacing of {format_size(np.median(spacings, 0))} mm"
        return text

    def _format_channels(self) -> str:
        counts = sorted({case["extent"]["channel_count"] for case in self.cases})
        names = self.dataset.modalities if self.dataset else []
        text = " or ".join(map(str, counts))
        return f"{text} ({', '.join(names)})" if [len(names)] == counts else text


def _format_number(value: float) -> str:
    """Return three significant digits, or all digits of the integer part."""
    if value >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(float(value), 3, fractional=False, trim="-")
