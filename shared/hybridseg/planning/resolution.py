"""The coarsest grid on which a data set's labels survive resampling."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridseg.planning.structures import Structures, exclude_noise

# The largest step for a chord, by the number of axes. With it, a square, a disc or a ball keeps
# some voxels at any offset. A 2D image is smoothed before it shrinks, which needs a finer step.
STEP_PER_CHORD = {2: 1 / 2, 3: 2 / 3}
STEP_PER_GAP = {2: 0.3, 3: 2 / 3}  # A gap must also stay unbroken along its length.
MAX_LOST_COMPONENTS = 0.05  # Of a class's, over all cases. Each case's largest is always kept.
MAX_LOST_GAPS = 0.1  # Of the cases.
MAX_REFINEMENT = 4.0  # One case never makes the grid finer than this, against the median case.


class _Limits(NamedTuple):
    """Each row of ``steps`` is the largest step, in voxels of a case, that keeps a structure."""

    case_indices: NDArray
    steps: NDArray
    tolerance: float
    """The fraction of the rows that a plan may exceed."""


class ResolutionLimits:
    """Bounds on a plan's grid. A case's own resolution is always within them.

    Args:
        gaps, spacings, shapes: (case, axis).

    Attributes:
        max_spacing: for each of the network's axes.
        min_photo_size: the least size to which every image or slice may be scaled.
    """

    def __init__(
        self, structures: Structures, gaps: NDArray, spacings: NDArray, shapes: NDArray
    ) -> None:
        self._spacings, self._shapes = spacings, shapes
        self._limits = list(_collect_limits(structures, gaps))
        floor = np.median(spacings, axis=0) / MAX_REFINEMENT
        self.max_spacing = np.maximum(self._pool_steps(spacings), floor)
        self.min_photo_size = 1 / self._pool_steps(1 / shapes)[-2:]

    def limit_spacing(self, spacing: NDArray) -> NDArray:
        """Return ``spacing``, for the last axes, made finer wherever it would erase labels."""
        return np.minimum(spacing, self.max_spacing[-len(spacing) :])

    def allows_photo_size(self, photo_size: Any) -> bool:
        return bool((np.array(photo_size) >= self.min_photo_size.round(3)).all())

    def find_cases_at_risk(self, spacing: Any, photo_size: Any) -> set[int]:
        """Return the indices of the cases in which this grid may erase a structure."""
        if photo_size:
            steps = self._shapes[:, -2:] / photo_size
        else:
            steps = np.array(spacing) / self._spacings[:, -len(spacing) :]
        at_risk: set[int] = set()
        for indices, max_steps, _ in self._limits:
            is_coarser = steps[indices].round(3) > max_steps[:, -steps.shape[1] :].round(3)
            at_risk.update(indices[is_coarser.any(1)].tolist())
        return at_risk

    def _pool_steps(self, voxel_sizes: NDArray) -> NDArray:
        """Return the largest step for all cases, in the unit of the (case, axis) sizes."""
        return np.min(
            [
                np.sort(steps * voxel_sizes[indices], axis=0)[int(tolerance * len(steps))]
                for indices, steps, tolerance in self._limits
            ],
            axis=0,
        )


def _collect_limits(structures: Structures, gaps: NDArray) -> Iterator[_Limits]:
    dims = gaps.shape[1]
    yield _Limits(np.arange(len(gaps)), np.maximum(STEP_PER_GAP[dims] * gaps, 1), MAX_LOST_GAPS)
    for cases in map(exclude_noise, structures.values()):
        for component_count, tolerance in ((1, 0.0), (None, MAX_LOST_COMPONENTS)):
            chords = [case["chords"][:component_count] for case in cases]
            indices = np.repeat([case["case_index"] for case in cases], list(map(len, chords)))
            steps = np.maximum(STEP_PER_CHORD[dims] * np.concatenate(chords), 1)
            yield _Limits(indices, steps, tolerance)
