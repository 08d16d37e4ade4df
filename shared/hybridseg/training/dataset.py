"""Training cases, preprocessed once and then memory-mapped from disk."""

import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hybridseg.data.cache import Cache, Record
from hybridseg.data.case import Case
from hybridseg.data.classes import Classes, Labels
from hybridseg.data.partial_classes import get_annotated_flags
from hybridseg.data.prefetch import map_cases
from hybridseg.data.regions import Regions
from hybridseg.errors import UserError, format_list
from hybridseg.io.class_levels import MAX_CLASSES
from hybridseg.transforms.sparse_labels import resample_sparse_label

FOREGROUND_VOXELS = 4096
ANNOTATED_VOXELS = 2**15


class PreparedCase(NamedTuple):
    """One case on the network's grid."""

    image: NDArray
    """(channel, ...) float32."""
    label: NDArray
    """Class indices. The index after the last class marks ignored voxels."""
    region: NDArray
    """Where patches may have their centres."""
    foreground: NDArray
    """For each class that is present, flat indices of some of its voxels."""
    fill: float
    """What the image is padded with."""
    annotated_classes: Sequence[bool] = ()
    """By class index, whether the label annotates that class."""
    annotated_voxels: NDArray | None = None
    """If the label has ignored voxels, flat indices of some of the others."""


class PreparedDataset(torch.utils.data.Dataset[PreparedCase]):
    """Keeps prepared cases in a cache on disk, so that they need not fit into RAM.

    Unless it is given a cache, it fills a temporary one in ``scratch_dir`` on first use.
    """

    def __init__(
        self,
        data: Sequence[Case],
        transform: Callable[[Case], Case],
        labels: Labels,
        scratch_dir: str | Path | None = None,
        regions: Regions | None = None,
    ) -> None:
        self.data, self.transform, self.classes = data, transform, Classes(labels, regions)
        self.scratch_dir = scratch_dir
        self._records: list[Record] = []

    @cached_property
    def has_partial_classes(self) -> bool:
        return any("annotated_ids" in case for case in self.data)

    @cached_property
    def has_plain_labels(self) -> bool:
        """Whether every voxel is annotated for every class, and no classes overlap."""
        if not (
            self.classes.regions or self.has_partial_classes or any(map(_may_ignore, self.data))
        ):
            return True
        if len(self.classes) == MAX_CLASSES:
            raise UserError(
                f"With incomplete labels or regions, the limit is {MAX_CLASSES - 1} classes."
            )
        return False

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> PreparedCase:
        if not self._records:
            self._scratch = tempfile.TemporaryDirectory(dir=self.scratch_dir)
            self.prepare(Cache(Path(self._scratch.name)), settings=None)
        arrays = self._cache.map_arrays(record := self._records[index])
        full_region = np.broadcast_to(True, arrays["label"].shape)
        arrays["image"] = np.broadcast_to(arrays["image"], (record["channels"], *full_region.shape))
        fields: dict[str, Any] = {"region": full_region, "fill": record["fill"], **arrays}
        flags = get_annotated_flags(self.data[index], self.classes)
        return PreparedCase(**fields, annotated_classes=flags)

    def prepare(
        self, cache: Cache, settings: object, extra_cases: Sequence[Case] = ()
    ) -> list[list[str]]:
        """Cache all cases, and validate those in ``extra_cases``. Return each case's warnings.

        ``settings`` are all that the transform depends on.
        """
        records, faults = map_cases(
            "Preparing",
            lambda case: cache.get_record(
                case, ["prepared", settings, self.classes.ids], self._prepare
            ),
            [*self.data, *extra_cases],
        )
        if faults:
            raise UserError(
                format_list("Training cannot start because of these files", faults, None)
            )
        self._cache, self._records = cache, records[: len(self)]
        return [record["notes"] for record in records]

    def _prepare(self, data: Case) -> tuple[Record, dict[str, NDArray]]:
        case = self.transform(data)
        grid, image = case["grid"], case["image"]
        indices = self.classes.to_indices(case["label"], case["files"]["label"])
        if not self.classes.regions and "annotated_ids" in case:  # As one member of a pair is.
            indices = indices * np.array(get_annotated_flags(case, self.classes))[indices]
        if "ignored" in case:
            label = np.ascontiguousarray(resample_sparse_label(case, indices, len(self.classes)))
        else:
            label = np.ascontiguousarray(grid.apply_to_labels(indices, len(self.classes)))
        distinct = image[:1] if all(map(image[0].equal, image[1:])) else image  # A grey 2D image.
        arrays = {
            "label": label,
            "foreground": _sample_foreground(label, len(self.classes)),
            "image": distinct.numpy(),
        }
        if "region" in case:
            arrays["region"] = grid.apply_to_labels(case["region"].view(np.uint8), 2) > 0
        if "ignored" in case:
            arrays["annotated_voxels"] = _sample_annotated(label != len(self.classes))
        return {"fill": float(image.min()), "channels": len(image), "notes": case["notes"]}, arrays


def _may_ignore(case: Case) -> bool:
    if "ignored_fraction" in case:
        return case["ignored_fraction"] > 0
    return "label_encoding" in case and bool(case["label_encoding"].ignored)


def _sample_annotated(is_annotated: NDArray) -> NDArray:
    """Return flat indices of annotated voxels, or of any if the crop has removed all of them."""
    voxels = np.flatnonzero(is_annotated if is_annotated.any() else ~is_annotated)
    return np.random.default_rng(0).choice(voxels, ANNOTATED_VOXELS).astype(np.uint32)


def _sample_foreground(label: NDArray, ignored_index: int) -> NDArray:
    rng, voxels = np.random.default_rng(0), np.flatnonzero((label > 0) & (label != ignored_index))
    classes = label.ravel()[voxels]
    samples = [
        rng.choice(voxels[classes == index], FOREGROUND_VOXELS) for index in np.unique(classes)
    ]
    return np.array(samples, np.uint32)
