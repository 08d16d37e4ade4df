"""The data set fingerprint: statistics pooled over all cases."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.data.classes import Classes
from hybridseg.planning.laterality import Swap, find_swaps, has_lateral_name
from hybridseg.planning.resolution import ResolutionLimits
from hybridseg.planning.structures import MIN_CLASS_SIZE, exclude_noise
from hybridseg.transforms.normalization import AIR
from hybridseg.transforms.orientation import (
    ANATOMICAL,
    THICKEST,
    get_axis_order,
    get_first_axis,
)

log = logging.getLogger(__name__)

MIN_RETAINED_FRACTION = 0.75  # If cropping retains less of the median image, zeros are masked.
MIN_ANISOTROPY = 1.5
MIN_SAME_PLANE_FRACTION = 0.9
MAX_DETACHED_FRACTION = 0.01
MAX_DETACHED_CASE_FRACTION = 0.1  # A smaller component that is detached more often is not noise.
MAX_MEAN_CROPPED, MAX_CROPPED = 0.005, 0.5  # Of a class: over all cases, and in any one.
CENTER_TOLERANCE = 0.25  # In standard deviations of a class's centroid between cases.


class Fingerprint:
    """Pools the ``measures`` of surveyed cases. All axes are in the network's order.

    Attributes:
        spacings, shapes: (case, axis), cropped to what is not zero if that keeps the labels.
        structures: for each class name, its measures in each case that has it.
    """

    def __init__(self, cases: Sequence[Case], classes: Classes, slice_axis: str | None) -> None:
        self.measures = [case["measures"] for case in cases]
        self.classes = classes
        spacings, coarseness = (
            np.array([m[key] for m in self.measures]) for key in ("spacing", "coarseness")
        )
        self.dims, self.channels = spacings.shape[1], len(self.measures[0]["lowest"])
        self.slice_axis = slice_axis or (_select_slice_axis(coarseness) if self.dims == 3 else "S")
        orders = [
            get_axis_order(get_first_axis(sizes, self.slice_axis)) if self.dims == 3 else [0, 1]
            for sizes in coarseness
        ]
        self._orders = np.array(orders)
        self.spacings, self.shapes, self.uncropped_shapes = map(
            self.get_axis_values, ("spacing", "shape", "uncropped_shape")
        )
        self.retained = float(np.median([m["retained"] for m in self.measures]))
        self.has_deep_photos = any(m["has_display_scale"] for m in self.measures)
        self.structures: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for index, (case, order) in enumerate(zip(cases, orders, strict=True)):
            indices = classes.get_indices(case["label_values"], case["label"])
            spacing = self.spacings[index]
            for value, structure in case["measures"]["structures"].items():
                oriented = {
                    k: np.array(structure[k])[..., order] for k in ("place", "spread", "chords")
                }
                # The size of a uniform box with this variance.
                oriented["extent"] = np.sqrt(12 * oriented["spread"]) * spacing * self.shapes[index]
                oriented["diameter"] = (structure["size"] * spacing.prod()) ** (1 / self.dims)
                name = classes.names[indices[int(value)]]
                self.structures[name].append(structure | oriented | {"case_index": index})
        if self.select_crop("nonzero") == "none":
            self.shapes = self.uncropped_shapes

    def get_axis_values(self, key: str) -> NDArray:
        """Return a measure that has a value for each axis, as (case, axis)."""
        return np.take_along_axis(np.array([m[key] for m in self.measures]), self._orders, 1)

    @property
    def has_volumes(self) -> bool:
        """Whether the cases are volumes, as opposed to 2D images or single slices."""
        return self.dims == 3 and bool(np.median(self.shapes[:, 0]) > 1)

    def get_median_shape(self, spacing: NDArray) -> NDArray:
        """Return the median shape at ``spacing``. An omitted first axis is not resampled."""
        zooms = np.ones(self.spacings.shape)
        zooms[:, -len(spacing) :] = self.spacings[:, -len(spacing) :] / spacing
        return np.median(np.round(self.shapes * zooms).clip(min=1), axis=0)

    @property
    def thicknesses(self) -> dict[str, float]:
        """Each class's median ratio of volume to surface area, in the spacing's unit."""
        return {
            name: float(np.median([structure["thickness"] for structure in cases]))
            for name, cases in self.structures.items()
        }

    def get_largest_extent(self, dims: int) -> float:
        """Return the largest median volume or area of a class, over the last ``dims`` axes."""
        return max(
            float(np.median([structure["extent"][-dims:].prod() for structure in cases]))
            for cases in self.structures.values()
        )

    @property
    def span(self) -> NDArray:
        """The 90th percentile of the physical size of the foreground's bounding box."""
        spans = self.get_axis_values("span")
        return np.percentile((spans * self.spacings)[spans.all(1)], 90, axis=0)

    @property
    def is_one_piece(self) -> bool:
        """Whether every scan has several classes that form one connected component.

        A single class never counts, as one lesion per training case does not exclude several.
        Nor does an incomplete label, which may lack the other components.
        """
        return (
            self.has_volumes
            and all(len(m["structures"]) > 1 for m in self.measures)
            and not any(m.get("is_incomplete") for m in self.measures)
            and not self.find_detached_classes()
        )

    def find_detached_classes(self) -> list[str]:
        """Return the classes that lose more than noise when only the largest component is kept."""
        return [
            name
            for name, cases in self.structures.items()
            if any(
                case["stray_size"] > MAX_DETACHED_FRACTION * case["size"]
                for case in exclude_noise(cases)
            )
            or np.mean([case["stray_size"] >= MIN_CLASS_SIZE for case in cases])
            > MAX_DETACHED_CASE_FRACTION
        ]

    def select_crop(self, crop: str) -> str:
        """Return ``crop`` if it keeps the labels, and otherwise ``none``."""
        for cases in self.structures.values():
            fractions = [case["cropped_fraction"].get(crop, 0) for case in exclude_noise(cases)]
            if np.mean(fractions) > MAX_MEAN_CROPPED or max(fractions) > MAX_CROPPED:
                return "none"
        return crop

    @property
    def lateral_axes(self) -> NDArray:
        """The mask of the axes that run from left to right, in any case."""
        return (self._orders == (ANATOMICAL.index("R") if self.dims == 3 else 0)).any(0)

    @cached_property
    def resolution(self) -> ResolutionLimits:
        gaps = self.get_axis_values("gaps")
        return ResolutionLimits(self.structures, gaps, self.spacings, self.uncropped_shapes)

    @cached_property
    def swaps(self) -> list[Swap]:
        return list(find_swaps(self.structures, len(self.measures), self.lateral_axes))

    def exclude_twin_axes(self, axes: Sequence[int], dims: int) -> list[int]:
        """Return those of ``axes``, among the last ``dims``, that swap no twin classes."""
        twins = [swap.axes[-dims:] for swap in self.swaps if swap.is_twin]
        return [axis for axis in axes if not any(swapped[axis] for swapped in twins)]

    def find_symmetric_axes(self, dims: int = 3) -> list[int]:
        """Return the axes, among the last ``dims``, along which a flip cannot swap classes.

        Along such an axis, every class crosses the image center, no class lies beside another, and
        no class name states a laterality.
        """
        centers, radii, center_stds = [], [], []
        for cases in self.structures.values():
            centroids, variances = (
                np.array([f[key] for f in cases]) for key in ("place", "spread")
            )
            standard_error_bound = 2 * centroids.std(0) / np.sqrt(len(cases))
            centers.append(centroids.mean(0))
            radii.append(np.sqrt(variances.mean(0)) + standard_error_bound)
            center_stds.append(centroids.std(0))
        is_centered = (
            np.abs(centers) <= np.add(radii, CENTER_TOLERANCE * np.array(center_stds))
        ).all(0)
        is_overlapping = np.ptp(centers, axis=0) <= np.min(radii, axis=0)
        is_lateral = self.lateral_axes & has_lateral_name(self.classes.names[1:])
        is_swapping = np.any([is_lateral, *(swap.axes for swap in self.swaps)], axis=0)
        return np.flatnonzero((is_centered & is_overlapping & ~is_swapping)[-dims:]).tolist()

    def get_normalization(self, modalities: Sequence[str]) -> list[dict[str, Any]]:
        """Return the arguments of a ``Normalizer`` for each channel."""
        lowest = np.array([m["lowest"] for m in self.measures]).T
        names = self.get_channel_names(modalities)
        return [
            self._select_scheme(channel, names[channel], low) for channel, low in enumerate(lowest)
        ]

    def get_channel_names(self, modalities: Sequence[str]) -> list[str]:
        """Return a lower-case name for each channel. A gray 2D image is read as three channels."""
        names = list(map(str.casefold, modalities))
        if self.dims == 2 and len(names) == 1:
            return names * self.channels
        return [*names, *[""] * self.channels][: self.channels]

    def _select_scheme(self, channel: int, modality: str, lowest: NDArray) -> dict[str, Any]:
        if modality == "nonorm":
            return {"scheme": "none"}
        has_air = lowest < AIR
        if modality == "ct" and has_air.any() and (lowest >= 0).mean() > 0.05:  # As in AMOS.
            log.warning("The data set says CT, but many scans are not. Each is standardised alone.")
        elif modality == "ct" or (self.dims == 3 and not modality and has_air.all()):
            strict = all(m["hounsfield"][channel] for m in self.measures)
            if window := self.compute_ct_window(channel):
                return {"scheme": "ct", **window, "hounsfield": strict}
        return {"scheme": "zscore_nonzero" if self.retained < MIN_RETAINED_FRACTION else "zscore"}

    def compute_ct_window(self, channel: int) -> dict[str, float]:
        """Return nnU-Net's CT window of the labeled voxels, or ``{}`` if they are constant.

        It also holds the interquartile range of each class, however rare.
        """
        intensities = [m["intensities"][channel] for m in self.measures if m["intensities"]]
        means, variances = (np.array([f[key] for f in intensities]) for key in ("mean", "variance"))
        low, high = np.percentile([f["quantiles"] for f in intensities], (0.5, 99.5))
        quartiles = self.get_class_quartiles(channel)
        low, high = min(low, quartiles.min()), max(high, quartiles.max())
        std = np.sqrt(means.var() + variances.mean())
        window = {"low": low, "high": high, "mean": means.mean(), "deviation": std}
        return {key: round_values(value) for key, value in window.items()} if low < high else {}

    def get_class_quartiles(self, channel: int) -> NDArray:
        """Return each class's three quartiles of intensity, as medians over its cases."""
        return np.array(
            [
                np.median([case["quartiles"][channel] for case in cases], axis=0)
                for cases in self.structures.values()
            ]
        )

    def summarize(self) -> dict[str, Any]:
        return {
            "cases": len(self.measures),
            "median_spacing": round_values(np.median(self.spacings, axis=0)),
            "median_shape": round_values(np.median(self.shapes, axis=0)),
            "median_share_left_by_cropping": round_values(self.retained),
            "thickness": {name: round_values(value) for name, value in self.thicknesses.items()},
        }


def round_values(values: Any) -> Any:
    """Return ``values`` as Python floats with 7 significant digits, as a header stores them."""
    return list(map(round_values, values)) if np.ndim(values) else float(f"{values:.7g}")


def _select_slice_axis(spacings: NDArray) -> str:
    """Return the coarsest axis, or ``THICKEST`` if anisotropic scans differ in their plane."""
    thick = spacings[spacings.max(1) > MIN_ANISOTROPY * np.median(spacings, axis=1)]
    planes = Counter(thick.argmax(1).tolist())
    if len(thick) > len(spacings) / 2 and max(planes.values()) < MIN_SAME_PLANE_FRACTION * len(
        thick
    ):
        return THICKEST
    return ANATOMICAL[np.round(np.median(spacings, axis=0), 4).argmax()]
