"""The grid of a DICOM series from its slice positions, whose step may change part of the way."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.io.dicom_plane import THICKNESS, Plane, project_onto_normal
from hybridseg.io.geometry import VOXEL_TOLERANCE

STEP_TOLERANCE = 0.05  # Relative. Headers round positions.
MAX_TRANSITION_RATIO = 1.5  # Of a single step between two blocks to the larger of their steps.


def fit_slice_grid(planes: list[Plane], path: Path) -> tuple[NDArray, NDArray | None]:
    """Return the affine of the sorted ``planes``, including a gantry tilt's shear.

    If the slice step changes, the affine is that of a uniform grid with the finest step. The second
    result is then the fractional index of each plane on that grid, and otherwise None.

    Raises:
        UserError: if slices are missing, or their positions are not collinear.
    """
    affine, positions = planes[0].affine.copy(), np.array([plane.affine[:, 3] for plane in planes])
    if len(planes) == 1:
        return affine, None
    affine[:, 2] = (positions[-1] - positions[0]) / (len(planes) - 1)
    indices = np.linalg.solve(affine, positions.T)[:3].T
    errors = np.abs(indices - np.arange(len(planes))[:, None] * [0, 0, 1])
    if errors.max() <= VOXEL_TOLERANCE:
        return affine, None
    steps = np.diff(indices[:, 2])
    blocks = _split_into_blocks(steps)
    if len(blocks) == 1 or errors[:, :2].max() > VOXEL_TOLERANCE:
        raise _build_gap_error(planes, path, range(len(steps)))
    if gaps := [b for n, b in enumerate(blocks) if _is_gap(n, blocks, steps, planes)]:
        raise _build_gap_error(planes, path, [index for block in gaps for index in block])
    finest_step = min(steps[block].mean() for block in blocks if len(block) > 1)
    scale = math.ceil(len(steps) / finest_step - STEP_TOLERANCE) / len(steps)
    affine[:, 2] /= scale
    return affine, indices[:, 2] * scale


def _split_into_blocks(steps: NDArray) -> list[range]:
    """Return the index ranges of consecutive equal ``steps``."""
    starts = [0]
    for index, step in enumerate(steps):
        if not math.isclose(step, steps[starts[-1]], rel_tol=STEP_TOLERANCE):
            starts.append(index)
    return list(map(range, starts, [*starts[1:], len(steps)], strict=True))


def _is_gap(index: int, blocks: list[range], steps: NDArray, planes: list[Plane]) -> bool:
    """Return whether missing slices explain ``blocks[index]``, rather than a change of protocol."""
    block, step = blocks[index], steps[blocks[index][0]]
    neighbors = [blocks[n] for n in (index - 1, index + 1) if 0 <= n < len(blocks)]
    neighbor_steps = [steps[neighbor[0]] for neighbor in neighbors]
    if len(block) == 1:
        is_transition = len(neighbors) == 2 and min(map(len, neighbors)) > 1
        return not is_transition or step > MAX_TRANSITION_RATIO * max(neighbor_steps)
    # Every other slice is missing from an inner part of the series.
    thicknesses = {str(planes[b[len(b) // 2]].get_value(THICKNESS)) for b in (block, *neighbors)}
    ratios = step / np.array(neighbor_steps)
    is_multiple = ratios.min() > 1.5 and np.allclose(ratios, np.rint(ratios[0]), STEP_TOLERANCE)
    return bool(len(neighbors) == 2 and len(thicknesses) == 1 and is_multiple)


def _build_gap_error(planes: list[Plane], path: Path, candidates: range | list[int]) -> UserError:
    """Name the step among the indices ``candidates`` that differs most from the median step."""
    steps = np.diff([plane.affine[:, 3] for plane in planes], axis=0)
    median_step = steps[np.argsort(np.diff(project_onto_normal(planes)))[(len(steps) - 1) // 2]]
    index = max(candidates, key=lambda n: float(np.linalg.norm(steps[n] - median_step)))
    return UserError(
        f"{path}: has missing or uneven slices. The gap between {planes[index].name} and "
        f"{planes[index + 1].name} is {np.linalg.norm(steps[index]):.3g} mm, and the usual one "
        f"{np.linalg.norm(median_step):.3g} mm."
    )
