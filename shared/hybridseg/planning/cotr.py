"""The plan for training CoTr on a data set."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.networks.cotr import DEFAULT_VARIANT, MULTIPLES, VARIANTS
from hybridseg.planning import fitting, nnunet
from hybridseg.planning.base import BasePlanner, Plan, check_given, to_json_values
from hybridseg.planning.costs import Cost, estimate_cotr_cost
from hybridseg.planning.ct import select_normalization
from hybridseg.planning.fingerprint import Fingerprint


class Size(NamedTuple):
    """A network variant and a patch size that the planner can select."""

    variant: str
    patch: tuple[int, ...]


PAPER_SIZE = Size(DEFAULT_VARIANT, (48, 192, 192))
# In ascending order of cost. A fitted patch takes only the voxel count from `patch`.
SIZES = (
    Size("tiny", (32, 64, 64)),
    Size("small", (32, 64, 64)),
    Size("small-deep", (32, 64, 64)),
    Size("medium", (32, 80, 80)),
    Size("medium", (48, 128, 128)),
    Size("CoTr", (48, 128, 128)),
    PAPER_SIZE,
)
PLANNED_STEP_COUNT = 6000
# The patch volume divided by the largest structure's. On BTCV it gives the paper's 3 liters.
CONTEXT_RATIO = 1.2
BATCH_SIZE = 2
CT_WINDOW = {"low": -958.0, "high": 327.0, "mean": 82.92, "deviation": 136.97}
VOXEL_ASPECT = (1.7, 1, 1)  # Nearly isotropic after the stem's stride of (1, 2, 2).


class CoTrPlanner(BasePlanner):
    """Plans CoTr's spacing, patch and size. The arguments are `BasePlanner`'s."""

    planned_step_count = PLANNED_STEP_COUNT

    def _build_plan(self, fingerprint: Fingerprint, modalities: Sequence[str], given: Plan) -> Plan:
        if not fingerprint.has_volumes:
            raise UserError(
                "These are photos or single slices. Train them with auto_segmentation or nnwnet_2d."
            )
        check_given(given, 3, fingerprint.channels, {"widths": 3})
        spacing = np.array(given.get("spacing", nnunet.get_target_spacing(fingerprint)), float)
        if self.fit:
            plans = [_fit_plan(fingerprint, size, spacing, given) for size in SIZES]
            plan = self._select_largest_plan(plans, len(fingerprint.classes), PLANNED_STEP_COUNT)
        else:
            plan = (
                _to_plan(PAPER_SIZE, spacing, fingerprint.exclude_twin_axes([0, 1, 2], 3)) | given
            )
        return {"normalisation": select_normalization(fingerprint, modalities, CT_WINDOW)} | plan

    def _estimate_cost(self, plan: Plan, class_count: int) -> Cost:
        voxels = plan["batch_size"] * math.prod(plan["patch_size"])
        return estimate_cotr_cost(self.machine, voxels, plan["widths"], plan["layers"], class_count)


def _to_plan(size: Size, spacing: NDArray, mirror_axes: list[int]) -> Plan:
    variant = VARIANTS[size.variant]
    values = {"spacing": spacing, "patch_size": size.patch, "widths": variant["widths"]}
    return to_json_values(values) | {
        "layers": variant["layers"],
        "batch_size": BATCH_SIZE,
        "mirror_axes": mirror_axes,
    }


def _fit_plan(fingerprint: Fingerprint, size: Size, spacing: NDArray, given: Plan) -> Plan:
    voxels = math.prod(given.get("patch_size", size.patch))
    if "spacing" not in given:
        candidates = _iterate_coarser_spacings(spacing)
        spacing = fitting.select_context_spacing(
            fingerprint, spacing, voxels, candidates, CONTEXT_RATIO
        )
    shape = fingerprint.get_median_shape(spacing)
    # Rounding the plane up keeps the context. The last stage needs several voxels for its norm.
    plane = np.ceil(fitting.fit_patch(voxels, shape, spacing)[1:] / MULTIPLES[1] - 0.25)
    height, width = plane.clip(min=2).astype(int) * MULTIPLES[1]
    depth = max(1, round(min(voxels / (height * width), shape[0]) / MULTIPLES[0])) * MULTIPLES[0]
    patch = depth, height, width
    return _to_plan(size._replace(patch=patch), spacing, fingerprint.find_symmetric_axes()) | given


def _iterate_coarser_spacings(spacing: NDArray) -> Iterator[NDArray]:
    """Yield increasing spacings, first along the axes that are finest after the stem."""
    unit = (spacing / VOXEL_ASPECT).min() * np.array(VOXEL_ASPECT)
    return (np.maximum(spacing, unit * nnunet.SPACING_GROWTH**step) for step in count(1))
