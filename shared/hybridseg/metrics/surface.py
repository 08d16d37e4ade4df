"""Surface distances between two masks, in two or three dimensions."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

DISTANCES = ("hd95", "asd", "hd")


def extract_surface(mask: NDArray[np.bool_], ignored: NDArray | None = None) -> NDArray[np.bool_]:
    """Return the pixels of ``mask`` that share a face with the background or the array's edge.

    With ``ignored``, only annotated background counts, as the structure may continue elsewhere.
    """
    padded = np.pad(mask, 1) if ignored is None else np.pad(mask | ignored, 1, constant_values=True)
    interior = mask.copy(order="K")
    for axis in range(mask.ndim):
        for shift in (slice(None, -2), slice(2, None)):
            view = tuple(shift if other == axis else slice(1, -1) for other in range(mask.ndim))
            interior &= padded[view]
    return mask & ~interior


def compute_surface_scores(
    pred: NDArray[np.bool_],
    label: NDArray[np.bool_],
    spacing: NDArray,
    tolerance: float,
    ignored: NDArray | None = None,
) -> dict[str, float]:
    """Return the ``DISTANCES`` and the surface Dice, or nothing if a mask has no surface."""
    pred_surface, label_surface = extract_surface(pred, ignored), extract_surface(label, ignored)
    if not pred_surface.any() or not label_surface.any():
        return {}
    directed = [
        _compute_distances(pred_surface, label_surface, spacing),
        _compute_distances(label_surface, pred_surface, spacing),
    ]
    pooled = np.concatenate(directed)
    return {
        "hd95": float(max(np.percentile(distances, 95) for distances in directed)),
        "asd": float(pooled.mean()),
        "hd": float(pooled.max()),
        # Headers hold spacing in float32, which must not push a whole step past the tolerance.
        "surface_dice": float((pooled <= tolerance * (1 + 1e-6)).mean()),
    }


def _compute_distances(source: NDArray, target: NDArray, spacing: NDArray) -> NDArray:
    """Return the distance from each ``source`` pixel to the nearest of ``target``, unordered."""
    tree = KDTree(_get_coordinates(target) * spacing, balanced_tree=False, compact_nodes=False)
    distances = tree.query(_get_coordinates(source & ~target) * spacing)[0]
    return np.pad(distances, (0, int(np.count_nonzero(source & target))))


def _get_coordinates(mask: NDArray) -> NDArray:
    return np.transpose(np.unravel_index(np.flatnonzero(mask.T), mask.shape, order="F"))
