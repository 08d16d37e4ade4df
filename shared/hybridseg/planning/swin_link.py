"""The plan for training Swin Link on a data set."""

import math
from collections.abc import Sequence

from hybridseg.errors import UserError
from hybridseg.networks.swin_link import DEFAULT_VARIANT, VARIANTS
from hybridseg.planning.base import BasePlanner, Plan, check_given
from hybridseg.planning.costs import Cost, estimate_swin_link_cost
from hybridseg.planning.fingerprint import Fingerprint, round_values

PAPER_SIZE = [224, 224]
PAPER_PLAN = {
    "patch_size": PAPER_SIZE,
    **VARIANTS[DEFAULT_VARIANT],
    "batch_size": 16,
    "crop": "none",
}
LARGE_SIZE = [448, 448]  # It has the same attention windows, so weights fit both sizes.
IMAGENET_STATS = ((123.675, 58.395), (116.28, 57.12), (103.53, 57.375))  # The mean and std of RGB.
SIZES = (("T+", 8), ("T+", 16), ("S+", 16))  # Variants and batch sizes, in ascending order of cost.
PLANNED_STEP_COUNT = 4000


class SwinLinkPlanner(BasePlanner):
    """Plans Swin Link's input size, encoder and batch. The arguments are `BasePlanner`'s."""

    planned_step_count = PLANNED_STEP_COUNT

    def _build_plan(self, fingerprint: Fingerprint, modalities: Sequence[str], given: Plan) -> Plan:
        if fingerprint.dims != 2:
            raise UserError("Swin Link takes photos. Train volumes with another bundle.")
        check_given(given, 2, fingerprint.channels, {})
        schemes = self._select_schemes(fingerprint, modalities)
        if not self.fit:
            mirror_axes = fingerprint.exclude_twin_axes([0], 2)
            return PAPER_PLAN | {"normalisation": schemes, "mirror_axes": mirror_axes} | given
        uses_zscore = all(scheme["scheme"] == "zscore" for scheme in schemes)
        common = {
            "patch_size": PAPER_SIZE
            if fingerprint.resolution.allows_photo_size(PAPER_SIZE)
            else LARGE_SIZE,
            "normalisation": schemes,
            "crop": fingerprint.select_crop("scan") if uses_zscore else "none",
            # No vertical flip: acoustic shadows always extend downwards.
            "mirror_axes": [axis for axis in fingerprint.find_symmetric_axes() if axis == 0],
        }
        plans = [
            common | VARIANTS[variant] | {"batch_size": batch_size} | given
            for variant, batch_size in SIZES
        ]
        return self._select_largest_plan(plans, len(fingerprint.classes), PLANNED_STEP_COUNT)

    def _select_schemes(self, fingerprint: Fingerprint, modalities: Sequence[str]) -> list[Plan]:
        """Return the recipe's schemes, except for channels that are declared noNorm or CT."""
        schemes: list[Plan] = [{"scheme": "zscore"} for _ in range(fingerprint.channels)]
        if not self.fit and fingerprint.channels == len(IMAGENET_STATS):
            maximum = max(max(m["highest"]) for m in fingerprint.measures)
            scale = maximum / 255 if fingerprint.has_deep_photos and maximum > 0 else 1
            schemes = [
                {
                    "scheme": "fixed",
                    "mean": round_values(scale * mean),
                    "deviation": round_values(scale * std),
                }
                for mean, std in IMAGENET_STATS
            ]
        pairs = zip(fingerprint.get_normalization(modalities), schemes, strict=True)
        return [
            declared if declared["scheme"] in ("none", "ct") else default
            for declared, default in pairs
        ]

    def _estimate_cost(self, plan: Plan, class_count: int) -> Cost:
        pixels = plan["batch_size"] * math.prod(plan["patch_size"])
        return estimate_swin_link_cost(self.machine, pixels, plan["encoder"])
