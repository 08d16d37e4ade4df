"""Sizes of the structures in one label map, which bound the resolution that keeps them.

A *chord* is a structure's mean length along one axis, in voxels.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from hybridseg.transforms.components import label_components

MIN_COMPONENT_SIZE = {2: 9, 3: 27}  # In voxels. Smaller ones are usually annotation noise.
MIN_CLASS_SIZE = 9  # In one case, where the class is usually much larger.
MAX_COMPONENT_COUNT = 32  # More are represented by an even sample, in order of size.
CHORD_PER_EXTENT, MAX_CHORD_GAIN = 0.75, 2.0
GAP_FRACTION = 0.25  # Of the foreground's boundary.
MIN_GAP_COUNT = 16

Structures = Mapping[str, Sequence[dict[str, Any]]]
"""For each class name, its measures in each case that has it."""


def measure_components(mask: NDArray) -> dict[str, Any]:
    """Describe the connected components of a boolean mask that is not empty.

    ``chords`` is (component, axis), from the largest component down. That one is always included.
    """
    components, sizes = label_components(mask)
    order = np.argsort(-sizes, kind="stable")
    component_count = max(1, int((sizes >= MIN_COMPONENT_SIZE[mask.ndim]).sum()))
    ranks = np.linspace(0, component_count - 1, min(component_count, MAX_COMPONENT_COUNT))
    indices = order[ranks.round().astype(int)]
    run_starts = (np.diff(mask, axis=axis, prepend=False) & mask for axis in range(mask.ndim))
    run_counts = np.array([np.bincount(components[starts])[indices] for starts in run_starts])
    chords = sizes[indices] / run_counts
    if mask.ndim == 3:
        # A volume is resampled without smoothing, so an oblique sheet outlasts its own thickness.
        boxes = ndimage.find_objects(components)
        extents = np.array([[side.stop - side.start for side in boxes[i - 1]] for i in indices]).T
        chords = np.clip(CHORD_PER_EXTENT * extents, chords, MAX_CHORD_GAIN * chords)
    return {
        "size": int(sizes.sum()),
        "chords": chords.T.round(2).tolist(),
    }


def exclude_noise(cases: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return one class's measures without the cases in which it is only a few stray voxels."""
    min_size = min(MIN_CLASS_SIZE, np.median([case["size"] for case in cases]) / 2)
    return [case for case in cases if case["size"] >= min_size]


def measure_gaps(foreground: NDArray) -> list[float]:
    """Return, for each axis, the width of the background between structures, in voxels.

    ``GAP_FRACTION`` of the foreground's boundary faces a gap that is no wider. Where less of it
    faces any gap, the width is infinite.
    """
    widths = []
    for axis in range(foreground.ndim):
        edges = np.diff(np.moveaxis(foreground, axis, -1), prepend=False, append=False)
        lines, offsets = np.divmod(np.flatnonzero(edges), edges.shape[-1])
        # Edges alternate between the start and the end of a foreground run.
        gaps = np.sort((offsets[2::2] - offsets[1:-1:2])[lines[2::2] == lines[1:-1:2]])
        rank = max(MIN_GAP_COUNT, int(GAP_FRACTION * len(lines) / 2))
        widths.append(float(gaps[rank]) if rank < len(gaps) else np.inf)
    return widths
