"""How the masks of a data set store their class ids."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from hybridseg.errors import UserError
from hybridseg.io.class_levels import DRIFT, PEAK_RADIUS, RINGING, make_level_count_error
from hybridseg.io.mask_profile import JPEG_NOISE, find_ramps, gather_neighbors
from hybridseg.io.stored_mask import (
    COLOR_FLAG,
    StoredMask,
    format_level,
    get_distances,
    list_unique_values,
    parse_level,
    unpack_levels,
)

WHITES = (1, 255, 65535)
"""The values with which binary masks mark their foreground."""
COLOR_PREFIX = "color_"
"""Starts the name of a class that is known only by its color."""
METADATA_KEY = "label_encoding"
MAX_LISTED_LEVELS = 10
THRESHOLD_WARNING = "The mask is a JPEG or has soft edges, so it was thresholded at half."
NEAREST_WARNING = "The mask is a JPEG or has soft edges, so each pixel got the nearest class."


@dataclass(frozen=True)
class MaskEncoding:
    """Decodes stored masks. ``infer_mask_encoding`` makes one for a data set.

    Attributes:
        ids: the class id of each level. A mask with any other class level is refused.
        labels: the names of those ids, where they are declared or are colors.
        anchors: the class levels of masks with blended edges or lossy compression.
        undeclared: the class levels of masks with hard edges that ``ids`` lacks.
        binary: whether the masks have one foreground class, whose id is any of ``WHITES``.
        palette_indices: whether a palette image stores ids as indices, rather than as colors.
        border: the most frequent level on the masks' borders.
        orientation: the grid of the masks of images with an EXIF orientation, if it is known.
        segments: the level of each segment name, if files that name their segments go by name.
        segment_overlap: the rule for overlapping segments, if the data set chooses one.
        slice_order: the order of 2D masks that label a series, if the data set declares it.
        assume_geometry: whether a mask whose header has lost its geometry takes its scan's.
        ignored: the levels that mean "not annotated". Their id is 0.
        regions: where classes overlap, each foreground class's id and then the ids inside it.
    """

    ids: Mapping[int, int]
    labels: Mapping[str, str] | None = None
    anchors: tuple[int, ...] = ()
    undeclared: tuple[int, ...] = ()
    binary: bool = False
    palette_indices: bool = True
    border: int = 0
    orientation: str | None = None
    segments: Mapping[str, int] | None = None
    segment_overlap: str | None = None
    slice_order: str | None = None
    assume_geometry: bool = False
    ignored: tuple[int, ...] = ()
    regions: tuple[tuple[int, ...], ...] = ()

    def decode(self, mask: StoredMask, path: Path) -> tuple[NDArray, list[str]]:
        """Return the class ids, and a warning if pixels had to be assigned to classes."""
        pixels = mask.values if self.palette_indices else mask.get_levels()
        levels = list_unique_values(pixels)
        if not mask.lossy and (not self.anchors or {*self.ids, *self.undeclared} >= set(levels)):
            return self._look_up_ids(pixels, levels, path), []
        if mask.lossy and 0 < unpack_levels(levels).max() < RINGING and len(levels) > 1:
            raise UserError(f"{path}: JPEG compression has blurred its class ids; save it as PNG.")
        pixels = self._assign_anchors(pixels, levels, mask.lossy, path)
        ids = self._look_up_ids(pixels, list_unique_values(pixels), path)
        if self.binary:
            ids = (ids > 0).astype(np.uint8)
        return ids, [THRESHOLD_WARNING if len(self.anchors) <= 2 else NEAREST_WARNING]

    @property
    def is_identity(self) -> bool:
        return all(level in (class_id, *self.ignored) for level, class_id in self.ids.items())

    def get_level(self, class_id: int) -> int:
        """Return a level that is decoded to ``class_id``, preferring the id itself."""
        levels = [n for n, other in self.ids.items() if other == class_id and n not in self.ignored]
        return class_id if class_id in levels else levels[0]

    def with_ignored(self, levels: Collection[int]) -> Self:
        """Return an encoding that ignores exactly ``levels``, without the classes that they had."""
        ids = {level: i for level, i in self.ids.items() if level not in (*levels, *self.ignored)}
        dropped = {str(self.ids.get(level)) for level in levels} - {"0", *map(str, ids.values())}
        return replace(
            self,
            ids=ids | dict.fromkeys(levels, 0),
            labels=self.labels and {k: name for k, name in self.labels.items() if k not in dropped},
            undeclared=tuple(level for level in self.undeclared if level not in levels),
            ignored=tuple(sorted(levels)),
        )

    def mark_ignored(self, marker: int) -> Self:
        """Return an encoding that decodes the ignored levels to the id ``marker``."""
        ids = {**self.ids, **dict.fromkeys(self.ignored, marker)}
        return replace(self, ids=ids, binary=False, ignored=())

    def renumber(self, new_ids: Mapping[int, int]) -> Self:
        """Return an encoding that gives ``new_ids[id]``, and refuses ids that are not keys."""
        ids = {level: new_ids[old] for level, old in self.ids.items() if old in new_ids}
        undeclared = (*self.undeclared, *sorted(self.ids.keys() - ids.keys()))
        ids |= dict.fromkeys(self.ignored, 0)
        return replace(self, ids=ids, undeclared=undeclared, labels=None, binary=False, regions=())

    def to_json(self) -> dict[str, Any]:
        content = {k: v for k, v in asdict(self).items() if v or k not in ("ignored", "regions")}
        return content | {
            "ids": {format_level(level): class_id for level, class_id in sorted(self.ids.items())},
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        ids = {parse_level(level): class_id for level, class_id in content["ids"].items()}
        levels = {key: tuple(content.get(key, ())) for key in ("anchors", "undeclared", "ignored")}
        regions = tuple(map(tuple, content.get("regions", ())))
        return cls(**{**content, **levels, "ids": ids, "regions": regions})

    def _look_up_ids(self, pixels: NDArray, levels: list[int], path: Path) -> NDArray:
        if unknown := [format_level(level) for level in levels if level not in self.ids]:
            expected = ", ".join(map(format_level, sorted(self.ids)))
            raise UserError(
                f"{path}: holds ids that are not among the classes [{expected}]: "
                f"{', '.join(unknown[:MAX_LISTED_LEVELS])}. Each value or colour needs a name in "
                'the "labels" of dataset.json, or in --labels.'
            )
        ids = [self.ids[level] for level in levels]
        if ids == levels and pixels.dtype.itemsize <= 2:
            return pixels
        dtype = np.uint8 if max(ids) < 256 else np.uint16
        if levels[-1] >= COLOR_FLAG:
            return np.array(ids, dtype)[np.searchsorted(levels, pixels.T)].T
        table = np.zeros(levels[-1] + 1, dtype)
        table[levels] = ids
        return table[pixels.T].T

    def _assign_anchors(
        self, pixels: NDArray, levels: list[int], lossy: bool, path: Path
    ) -> NDArray:
        """Replace each pixel by the nearest anchor, or on an edge by the nearest adjacent one."""
        anchors = np.array(self.anchors, np.int32)
        if any(
            np.count_nonzero(get_distances(anchors, level) <= PEAK_RADIUS) > 1 for level in anchors
        ):
            raise UserError(
                f"{path}: compression or interpolation has blurred its class ids, as the classes "
                f"{', '.join(map(format_level, self.anchors))} are too close to separate. Save it "
                "as PNG, and resize masks by nearest neighbour."
            )
        squared = ((unpack_levels(levels)[:, None] - unpack_levels(anchors)) ** 2.0).sum(-1)
        rows = np.searchsorted(levels, pixels)
        nearest = squared.argmin(1).astype(np.uint8)[rows]
        if len(anchors) < 2:
            return anchors[nearest]
        gap = min(np.sort(get_distances(anchors, level))[1] for level in anchors)
        is_edge = (squared.min(1) > 3 * (gap / 4) ** 2)[rows]
        if is_edge.mean() > 0.4:
            raise make_level_count_error(path, len(levels))
        if len(anchors) > 2:
            # An edge between 0 and 255 passes through 128, but has no pixel of that class.
            steps = [pixels != np.roll(pixels, 1, axis) for axis in (0, 1)]
            indices = np.nonzero(steps[0] | steps[1])
            center, neighbors = unpack_levels(pixels[indices]), gather_neighbors(pixels, indices)
            is_edge[indices] |= find_ramps(center, neighbors, JPEG_NOISE if lossy else DRIFT)
            _grow_into_edges(nearest, is_edge, squared, rows)
        return anchors[nearest]


def _grow_into_edges(classes: NDArray, is_edge: NDArray, squared: NDArray, rows: NDArray) -> None:
    """Give each edge pixel, in place, the closest in color of the classes that it adjoins.

    ``squared[rows[pixel], class]`` is the squared distance between their colors.
    """
    window = (5, 5, 1)[: classes.ndim]
    while is_edge.any():
        costs = squared[rows[is_edge]]
        for index in range(costs.shape[1]):
            is_near = ndimage.maximum_filter((classes == index) & ~is_edge, window)
            costs[~is_near[is_edge], index] = np.inf
        if not (is_reached := np.isfinite(costs).any(1)).any():
            return
        classes[is_edge] = np.where(is_reached, costs.argmin(1), classes[is_edge])
        is_edge[is_edge.copy()] = ~is_reached
