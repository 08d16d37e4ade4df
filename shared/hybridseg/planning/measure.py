"""The per-case statistics that planning needs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from hybridseg.data.case import Case
from hybridseg.data.regions import Regions
from hybridseg.planning.structures import measure_components, measure_gaps
from hybridseg.transforms.components import find_detached_components
from hybridseg.transforms.cropping import CROPS, find_crop_box
from hybridseg.transforms.grid import find_bounding_box, index_all_channels
from hybridseg.transforms.normalization import is_hounsfield
from hybridseg.transforms.orientation import Orientation
from hybridseg.transforms.outliers import replace_image_outliers, replace_outliers
from hybridseg.transforms.sparse_labels import get_dense_label

QUANTILE_COUNT = 400  # Of a case's foreground. They represent it when cases are pooled.
MAX_SAMPLE_SIZE = 200_000
SIGNAL_MARGIN = 4.0  # Other scans may show a labeled structure this many times as bright.

Measures = dict[str, Any]
"""Plain values, so that they can be cached. A volume's axes are in anatomical order."""


def measure_case(case: Case) -> Measures:
    """Intensities come from annotated voxels, and shapes from the label with its gaps filled."""
    image, label = case["original"], case["label"]
    dense_label = get_dense_label(case, label)
    signal_limits = [_get_signal_limit(channel, label) for channel in image]
    image = replace_image_outliers(image, signal_limits)
    spacing = coarseness = np.ones(2)
    if "geometry" in case:
        orientation = Orientation.from_geometry(case["geometry"])
        image, label, dense_label = map(orientation.apply, (image, label, dense_label))
        spacing = case["geometry"].spacing[list(orientation.axes)]
        coarseness = case["geometry"].coarseness[list(orientation.axes)]
    boxes = {crop: find_crop_box(image, crop, case) for crop in CROPS}
    box = boxes["nonzero"]
    measures: Measures = {
        "spacing": spacing.tolist(),
        "coarseness": coarseness.tolist(),
        "shape": list(label[box].shape),
        "uncropped_shape": list(label.shape),
        "retained": label[box].size / label.size,
        "lowest": [float(channel.min()) for channel in image],
        "highest": [float(channel.max()) for channel in image],
        "hounsfield": [is_hounsfield(channel[box]) for channel in image],
        "signal_limits": signal_limits,
        "has_display_scale": "display" in case,
        "has_orientation": "geometry" not in case or case["geometry"].has_orientation,
        "intensities": [],
        "structures": {},
        "span": [0] * label.ndim,
        "gaps": [np.inf] * label.ndim,
        "is_incomplete": "ignored" in case or "annotated_ids" in case,
    }
    if not label.any():
        return measures
    regions = case["label_encoding"].regions if "label_encoding" in case else ()
    return measures | _measure_labels(image, label, dense_label, boxes, coarseness, regions)


def _get_signal_limit(channel: NDArray, label: NDArray) -> float:
    """Return the ``signal_limit`` under which no class is replaced as an outlier.

    Where most of a class consists of outliers, as a metal seed may, they are signal.
    """
    cleaned = replace_outliers(channel)
    if cleaned is channel:
        return 0.0
    is_outlier = cleaned != channel
    signal_limit = 0.0
    for value in np.unique(label[is_outlier & (label != 0)]):
        if is_outlier[in_class := label == value].mean() > 0.5:
            magnitude = np.median(np.abs(channel[in_class].astype(np.float64)))
            signal_limit = max(signal_limit, SIGNAL_MARGIN * float(magnitude))
    return signal_limit


def _measure_labels(
    image: NDArray,
    label: NDArray,
    dense_label: NDArray,
    boxes: dict[str, tuple[slice, ...]],
    spacing: NDArray,
    regions: Regions,
) -> Measures:
    foreground_box = find_bounding_box(dense_label)
    cropped_label = np.ascontiguousarray(dense_label[foreground_box])
    is_labeled = label[foreground_box] != 0
    offset = np.array([extent.start for extent in foreground_box])
    samples = image[index_all_channels(foreground_box)][:, *_sample_points(is_labeled).T]
    surfaces, is_detached = (
        _compute_surface_areas(cropped_label, spacing),
        find_detached_components(cropped_label)[1],
    )
    starts, shape = np.array([(s.start, s.stop - s.start) for s in boxes["nonzero"]]).T
    structures = {}
    for value, box, mask in _iterate_class_masks(cropped_label, regions):
        corner = offset + [extent.start for extent in box]
        points = dense_points = _sample_points(mask) + corner
        if not is_labeled[box][mask].all():
            points = _sample_points(mask & is_labeled[box]) + corner
        positions = (dense_points - starts + 0.5) / shape - 0.5
        surface = (
            _compute_surface_areas(mask.view("u1"), spacing)[1] if regions else surfaces[value]
        )
        structures[str(value)] = measure_components(mask) | {
            "thickness": float(np.count_nonzero(mask) / surface),
            "place": positions.mean(0).tolist(),
            "spread": positions.var(0).tolist(),
            "quartiles": np.percentile(image[:, *points.T], (25, 50, 75), axis=1).T.tolist(),
            "stray_size": int(np.count_nonzero(is_detached[box] & mask)),
            "cropped_fraction": {
                crop: _get_fraction_outside(points, b) for crop, b in boxes.items()
            },
        }
    return {
        "span": list(cropped_label.shape),
        "gaps": measure_gaps(cropped_label != 0),
        "intensities": [_summarize_intensities(values) for values in samples],
        "structures": structures,
    }


def _iterate_class_masks(
    label: NDArray, regions: Regions
) -> Iterator[tuple[int, tuple[slice, ...], NDArray]]:
    """Yield the id, bounding box and cropped mask of each class or region that is present."""
    for ids in regions:
        if (mask := np.isin(label, ids)).any():
            yield ids[0], (box := find_bounding_box(mask)), mask[box]
    for value, box in enumerate(() if regions else ndimage.find_objects(label), 1):
        if box is not None:
            yield value, box, label[box] == value


def _sample_points(mask: NDArray) -> NDArray:
    """Return the (point, axis) indices of up to ``MAX_SAMPLE_SIZE`` nonzero voxels."""
    voxels = np.flatnonzero(mask)
    if len(voxels) > MAX_SAMPLE_SIZE:
        voxels = voxels[np.random.default_rng(0).integers(len(voxels), size=MAX_SAMPLE_SIZE)]
    return np.transpose(np.unravel_index(voxels, mask.shape))


def _get_fraction_outside(points: NDArray, box: tuple[slice, ...]) -> float:
    starts, stops = np.array([(extent.start, extent.stop) for extent in box]).T
    return float(((points < starts) | (points >= stops)).any(1).mean())


def _summarize_intensities(values: NDArray) -> dict[str, Any]:
    ranks = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT * len(values)
    return {
        "mean": float(values.mean(dtype=np.float64)),
        "variance": float(values.var(dtype=np.float64)),
        "quantiles": np.sort(values)[ranks.astype(int)].tolist(),
    }


def _compute_surface_areas(label: NDArray, spacing: NDArray) -> NDArray:
    """Return each label value's surface area, divided by the volume of a voxel."""
    padded, count = np.pad(label, 1), int(label.max()) + 1
    total = np.zeros(count)
    for axis, size in enumerate(spacing):
        lines = np.moveaxis(padded, axis, 0)
        edge = lines[1:] != lines[:-1]
        for neighbors in (lines[1:], lines[:-1]):
            total += np.bincount(neighbors[edge], minlength=count) / size
    return total
