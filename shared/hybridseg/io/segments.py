"""Flattening named segments, which may overlap, into one mask of class ids."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError

OVERLAP_KEY = "segment_overlap"
SMALLER, HIGHER_ID = "smaller", "higher_id"
MIN_REMAINING_FRACTION = 0.1  # Of a segment. With less, the others are likely another rater's.


class SegmentPainter:
    """Collects parts of segments, and writes them into ``mask`` in order of precedence.

    Args:
        path: the label file, for messages.
        shape: of the mask.
        class_ids: by segment name. Segments with any other name are skipped.
        overlap: which class an overlap gets: ``SMALLER`` or ``HIGHER_ID``. None is ``SMALLER``,
            but refuses a segment that is almost entirely overwritten.

    Example:
        >>> painter = SegmentPainter(Path("a.seg.nrrd"), (3,), {"cyst": 1, "liver": 2})
        >>> painter.add("cyst", painter.mask, np.array([False, True, False]))
        >>> painter.add("liver", painter.mask, np.array([True, True, True]))
        >>> painter.finish()[0].tolist()
        [2, 1, 2]
    """

    def __init__(
        self,
        path: Path,
        shape: tuple[int, ...],
        class_ids: Mapping[str, int],
        overlap: str | None = None,
    ) -> None:
        self.path, self.class_ids, self.overlap = path, class_ids, overlap
        dtype = np.uint8 if max(class_ids.values(), default=0) < 256 else np.uint16
        self.mask = np.zeros(shape, dtype, order="F")
        self.warnings: list[str] = []
        self._parts: dict[int, list[tuple[NDArray, NDArray]]] = defaultdict(list)
        self._names: dict[int, str] = {}

    def add(self, name: str, view: NDArray, selected: NDArray) -> None:
        """Assign the ``selected`` voxels of ``view``, which is a view of ``mask``, to a segment."""
        if not (class_id := self.class_ids.get(name)) or not selected.any():
            return
        axes = set(range(selected.ndim))
        extents = (np.flatnonzero(selected.any(tuple(axes - {axis}))) for axis in sorted(axes))
        box = tuple(slice(extent[0], extent[-1] + 1) for extent in extents)
        self._parts[class_id].append((view[box], selected[box].copy("K")))
        self._names.setdefault(class_id, name)

    def finish(self) -> tuple[NDArray, list[str]]:
        """Return the mask, and warnings that include one for each pair of overlapping classes."""
        sizes = {
            class_id: sum(np.count_nonzero(selected) for _, selected in parts)
            for class_id, parts in self._parts.items()
        }
        order = sorted(sizes, key=lambda i: (0 if self.overlap == HIGHER_ID else -sizes[i], i))
        overwritten_counts = Counter[int]()
        for class_id in order:
            overlaps = Counter[int]()
            for view, selected in self._parts[class_id]:
                ids, counts = np.unique(view[selected & (view != 0)], return_counts=True)
                overlaps.update(dict(zip(ids.tolist(), counts.tolist(), strict=True)))
                np.copyto(view, class_id, where=selected)
            del overlaps[class_id]
            overwritten_counts += overlaps
            for other_id in sorted(overlaps):
                name, other = self._names[class_id], self._names[other_id]
                remaining_fraction = 1 - overwritten_counts[other_id] / sizes[other_id]
                if remaining_fraction < MIN_REMAINING_FRACTION and not self.overlap:
                    raise self._build_overlap_error(name, other, remaining_fraction)
                self.warnings.append(f"Segments {other} and {name} overlap, and {name} was used.")
        return self.mask, self.warnings

    def _build_overlap_error(self, name: str, other: str, remaining_fraction: float) -> UserError:
        return UserError(
            f"{self.path}: its segments overlap, and a voxel can have one class. With {name}, only "
            f"{remaining_fraction:.0%} of {other} remains. In dataset.json, list one of them in "
            f'"labels", or set "{OVERLAP_KEY}" to "{SMALLER}" or "{HIGHER_ID}".'
        )
