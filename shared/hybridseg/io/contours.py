"""Converting between the closed contours of a slice and its pixels, without loss.

A contour is an (n, 2) array of fractional indices, in which pixel centers are integers.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SNAP_TOLERANCE = 0.015  # In pixels. Contours through pixel centers are stored with rounding.
CONTOUR_LEVEL = 0.53
"""Just inside the pixel edges, so that readers that round vertices to pixels get the same mask."""


def fill_contours(contours: Sequence[NDArray], shape: tuple[int, ...]) -> NDArray:
    """Return the pixels whose center is on a contour, or inside an odd number of them.

    That rule covers holes as nested contours and as keyholes. This scanline fill visits each edge
    once, whereas ``skimage.draw.polygon`` tests every pixel against every edge.
    """
    distinct = list({contour.tobytes(): contour for contour in contours}.values())
    starts = _snap_to_centers(np.concatenate(distinct))
    ends = _snap_to_centers(np.concatenate([np.roll(contour, -1, 0) for contour in distinct]))
    lowest, highest = np.minimum(starts, ends), np.maximum(starts, ends)
    first_rows = np.ceil(lowest[:, 0]).clip(0, shape[0]).astype(int)
    row_counts = (np.floor(highest[:, 0]) + 1).clip(0, shape[0]).astype(int) - first_rows
    edges = np.repeat(np.arange(len(starts)), row_counts)
    rows = first_rows[edges] + np.arange(len(edges)) - (row_counts.cumsum() - row_counts)[edges]
    start, step = starts[edges], (ends - starts)[edges]
    is_along_row = step[:, 0] == 0
    slopes = step[:, 1] / np.where(is_along_row, 1, step[:, 0])
    columns = (start[:, 1] + (rows - start[:, 0]) * slopes).round(6)

    crossings = np.zeros((shape[0], shape[1] + 1), np.uint8)
    crosses = rows < highest[edges, 0]  # A vertex between two edges is counted once.
    toggled_columns = np.ceil(columns[crosses]).clip(0, shape[1]).astype(int)
    np.bitwise_xor.at(crossings, (rows[crosses], toggled_columns), 1)
    mask = np.bitwise_xor.accumulate(crossings, axis=1)[:, :-1].astype(bool)

    firsts = np.ceil(np.where(is_along_row, lowest[edges, 1], columns)).clip(0, shape[1])
    stops = (np.floor(np.where(is_along_row, highest[edges, 1], columns)) + 1).clip(0, shape[1])
    for row, first, stop in np.c_[rows, firsts, stops][firsts < stops].astype(int).tolist():
        mask[row, first:stop] = True
    return mask


def _snap_to_centers(points: NDArray) -> NDArray:
    return np.where(np.abs(points - np.rint(points)) <= SNAP_TOLERANCE, np.rint(points), points)


def trace_contours(mask: NDArray) -> list[NDArray]:
    """Return one contour for each connected component of the 2D boolean ``mask``.

    Each hole is joined to the contour around it by a channel of zero width, DICOM's keyhole
    technique. Unlike nested contours, that is also right in readers that take their union.
    """
    from skimage.measure import find_contours

    padded = np.pad(mask, 1)
    rings = [ring[:-1] for ring in find_contours(padded, CONTOUR_LEVEL, fully_connected="high")]
    # At its first column, a ring has background before it, unless it is a hole.
    entries = [int(ring[:, 1].argmin()) for ring in rings]
    holes = [index for index, ring in enumerate(rings) if ring[entries[index], 1] % 1 < 0.5]
    rings = [np.roll(ring, -entry, 0) for ring, entry in zip(rings, entries, strict=True)]
    owners = {
        (int(row), int(column)): index
        for index, ring in enumerate(rings if holes else ())
        for row, column in ring[ring[:, 0] % 1 == 0].tolist()
    }
    for index in sorted(holes, key=lambda index: -rings[index][0, 1]):
        hole = rings[index]
        row, column = hole[0].astype(int).tolist()
        background_column = int(np.flatnonzero(~padded[row, :column])[-1])
        outer = rings[owner := owners[row, background_column]]
        joint = int(np.abs(outer - (row, background_column + CONTOUR_LEVEL)).sum(1).argmin())
        rings[owner] = np.concatenate([outer[: joint + 1], hole, hole[:1], outer[joint:]])
    merged = set(holes)
    return [_remove_collinear(r) - 1 for index, r in enumerate(rings) if index not in merged]


def _remove_collinear(ring: NDArray) -> NDArray:
    incoming, outgoing = ring - np.roll(ring, 1, 0), np.roll(ring, -1, 0) - ring
    return ring[np.abs(incoming - outgoing).max(1) > 1e-6]
