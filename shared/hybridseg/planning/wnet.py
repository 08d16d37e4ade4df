"""The plan for training WNet on a data set."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.networks.wnet import DEFAULT_VARIANTS, LEVELS, VARIANTS
from hybridseg.planning import fitting, nnunet
from hybridseg.planning.base import BasePlanner, Plan, check_given, to_json_values
from hybridseg.planning.costs import Cost, estimate_wnet_cost
from hybridseg.planning.fingerprint import Fingerprint

PLANNED_STEP_COUNT = {2: 6500, 3: 2500}  # Short trainings gain more from steps than width.


class WNetPlanner(BasePlanner):
    """Plans WNet's spacing, patch, strides and widths. Without `fit`, it follows nnU-Net's rules.

    Args:
        spatial_dims: 2 or 3.
        configuration: one of nnU-Net's, or `auto`. The other arguments are `BasePlanner`'s.
    """

    def __init__(
        self,
        spatial_dims: int,
        configuration: str = "auto",
        fit: bool = True,
        max_minutes: float | None = None,
        steps_per_epoch: int = 250,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        super().__init__(fit, max_minutes, steps_per_epoch, device, precision)
        self.dims, self.configuration = spatial_dims, configuration
        self.planned_step_count = PLANNED_STEP_COUNT[spatial_dims]

    def _build_plan(self, fingerprint: Fingerprint, modalities: Sequence[str], given: Plan) -> Plan:
        base = self._select_configuration(nnunet.build_configurations(fingerprint))
        self._validate_given(given, fingerprint.channels, is_2d=fingerprint.dims == 2)
        plan = (self._fit_plan if self.fit else self._build_nnunet_plan)(fingerprint, base, given)
        return {"normalisation": fingerprint.get_normalization(modalities)} | plan

    def _describe_inputs(self, fingerprint: Fingerprint) -> dict[str, Any]:
        configurations = nnunet.build_configurations(fingerprint).items()
        return super()._describe_inputs(fingerprint) | {
            "nnunet": {k: to_json_values(asdict(v)) for k, v in configurations}
        }

    def _select_configuration(
        self, configurations: dict[str, nnunet.Configuration]
    ) -> nnunet.Configuration:
        names = [name for name in configurations if name.startswith(f"{self.dims}d")]
        if not names:
            raise UserError(
                "These are photos or single slices. Train them with auto_segmentation or nnwnet_2d."
            )
        if self.configuration == "auto":
            # The paper trains at low resolution.
            return configurations[names[0 if self.fit else -1]]
        if self.configuration not in names:
            raise UserError(
                f"--configuration {self.configuration} does not exist for this bundle and data "
                f"set, which have {', '.join(names)}."
            )
        return configurations[self.configuration]

    def _validate_given(self, given: Plan, channels: int, is_2d: bool) -> None:
        if given.get("photo_size") and (not is_2d or set(given.get("spacing", [1])) != {1}):
            raise UserError('photo_size is for photos, in place of spacing. Set it to "[]".')
        if is_2d and given.get("slice_axis", "S") != "S":
            raise UserError("slice_axis has no effect on photos.")
        lengths = {"widths": LEVELS, "strides": LEVELS - 1}
        lengths |= {"photo_size": 2} if given.get("photo_size") else {}
        check_given(given, self.dims, channels, lengths)
        if any(len(stride) != self.dims for stride in given.get("strides", [])):
            raise UserError(f"strides needs {self.dims} values a level, not {given['strides']}.")

    def _build_nnunet_plan(
        self, fingerprint: Fingerprint, base: nnunet.Configuration, given: Plan
    ) -> Plan:
        if "spacing" in given:
            spacing = np.array(given["spacing"], float)
            base = nnunet.plan_configuration(
                fingerprint, spacing, fingerprint.get_median_shape(spacing)
            )
        return self._plan_geometry(base.patch_size, base.spacing, given) | {
            "photo_size": [],
            "widths": self._get_widths(DEFAULT_VARIANTS[self.dims]),
            "batch_size": base.batch_size,
            "batch_dice": base.batch_dice,
            "mirror_axes": fingerprint.exclude_twin_axes(range(self.dims), self.dims),
            **given,
        }

    def _fit_plan(self, fingerprint: Fingerprint, base: nnunet.Configuration, given: Plan) -> Plan:
        plans = [
            self._fit_size(fingerprint, base, size, given) for size in fitting.SIZES[self.dims]
        ]
        return self._select_largest_plan(
            plans, len(fingerprint.classes), PLANNED_STEP_COUNT[self.dims]
        )

    def _fit_size(
        self, fingerprint: Fingerprint, base: nnunet.Configuration, size: fitting.Size, given: Plan
    ) -> Plan:
        voxels = math.prod(given.get("patch_size", [size.patch_size] * self.dims))
        spacing = np.array(given.get("spacing", base.spacing), float)
        may_resample = self.configuration == "auto" and "spacing" not in given
        uses_whole_image = given.get(
            "photo_size", may_resample and fitting.shows_whole_objects(fingerprint)
        )
        if may_resample and not uses_whole_image:
            candidates = nnunet.iterate_coarser_spacings(spacing)
            spacing = fitting.select_context_spacing(fingerprint, spacing, voxels, candidates)
        shape = np.array(
            given.get("photo_size") or fingerprint.get_median_shape(spacing)[-self.dims :]
        )
        if uses_whole_image and "photo_size" not in given:
            shape *= min(1, math.sqrt(voxels / shape.prod()))
        plan = self._plan_geometry(fitting.fit_patch(voxels, shape, spacing), spacing, given)
        may_tile = uses_whole_image and "photo_size" not in given
        if may_tile and not fingerprint.resolution.allows_photo_size(plan["patch_size"]):
            return self._fit_size(fingerprint, base, size, given | {"photo_size": []})
        return plan | {
            "photo_size": plan["patch_size"] if uses_whole_image else [],
            "widths": self._get_widths(size.variant),
            "batch_size": size.batch_size,
            "batch_dice": True,
            "mirror_axes": fingerprint.find_symmetric_axes(self.dims),
            **given,
        }

    def _get_widths(self, variant: str) -> list[int]:
        return list(VARIANTS[self.dims][variant]["widths"])

    def _estimate_cost(self, plan: Plan, class_count: int) -> Cost:
        patch, widths, strides = (np.array(plan[k]) for k in ("patch_size", "widths", "strides"))
        return estimate_wnet_cost(
            self.machine, patch, plan["batch_size"], widths, strides, class_count
        )

    def _plan_geometry(self, patch: NDArray, spacing: NDArray, given: Plan) -> Plan:
        """Return the spacing, the strides, and `patch` rounded to a multiple of the total stride.

        The paper's network halves axes of any size, and its patch is only rounded up.
        """
        min_size, round_off = (fitting.MIN_STRIDED_SIZE, np.round) if self.fit else (1, np.ceil)
        patch = np.array(given.get("patch_size", patch))
        strides = np.array(
            given.get("strides") or fitting.compute_wnet_strides(patch, spacing, min_size)
        )
        multiples = strides.prod(0)
        patch = round_off(patch / multiples).clip(min=1).astype(int) * multiples
        return to_json_values({"spacing": spacing, "patch_size": patch, "strides": strides})
