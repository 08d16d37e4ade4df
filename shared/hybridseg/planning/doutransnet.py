"""The plan for training DouTransNet on a data set."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hybridseg.errors import UserError
from hybridseg.networks.doutransnet import DEFAULT_VARIANT, VARIANTS
from hybridseg.planning import fitting, nnunet
from hybridseg.planning.base import BasePlanner, Plan, check_given, to_json_values
from hybridseg.planning.costs import Cost, estimate_doutransnet_cost
from hybridseg.planning.ct import clips_labels, find_ct_channels, select_normalization
from hybridseg.planning.fingerprint import Fingerprint


class Size(NamedTuple):
    """A network variant, and the patch and batch limits, that the planner can select."""

    variant: str
    """A two-branch variant. A single branch gets the same `layers`."""
    max_patch_size: int
    batch_pixels: int

    @property
    def layers(self) -> int:
        return VARIANTS[2][self.variant]["layers"]


PAPER_PATCH_SIZE, PAPER_BATCH_SIZE = 224, 24
PAPER_TOTAL_LAYERS = VARIANTS[1][DEFAULT_VARIANT]["layers"]
PAPER_WINDOW = {"low": -125.0, "high": 275.0, "mean": -125.0, "deviation": 400.0}
CT_WINDOW = PAPER_WINDOW | {"mean": 25.0, "deviation": 100.0}  # ImageNet's intensity scale.
SIZES = (
    Size("tiny", 160, 100_000),
    Size("small", 160, 100_000),
    Size("medium", 224, 400_000),
    Size("DouTransNet", 224, 1_200_000),
)
PLANNED_STEP_COUNT = 10_000
PATCH_MULTIPLE, MIN_PATCH_SIZE = 16, 32
MAX_BATCH_SIZE = 24


class DouTransNetPlanner(BasePlanner):
    """Plans DouTransNet's spacing, patch, batch and layers.

    Args:
        patches: the network's argument of that name.
        options: the arguments of `BasePlanner`.
    """

    planned_step_count = PLANNED_STEP_COUNT

    def __init__(self, patches: Sequence[int], **options: Any) -> None:
        super().__init__(**options)
        self.patches = patches

    def _build_plan(self, fingerprint: Fingerprint, modalities: Sequence[str], given: Plan) -> Plan:
        lengths = {"photo_size": 2} if given.get("photo_size") else {}
        check_given(given, 2, fingerprint.channels, lengths)
        if self.fit:
            plans = [self._fit_plan(fingerprint, size, given) for size in SIZES]
            plan = self._select_largest_plan(plans, len(fingerprint.classes), PLANNED_STEP_COUNT)
            crop = "body" if all(find_ct_channels(fingerprint, modalities)) else "nonzero"
            return {
                "normalisation": select_normalization(fingerprint, modalities, CT_WINDOW),
                "crop": fingerprint.select_crop(crop),
            } | plan
        if "spacing" in given and "photo_size" not in given:
            raise UserError("--spacing has no effect: the paper scales each slice to --patch_size.")
        size = given.get("patch_size", [PAPER_PATCH_SIZE] * 2)
        return {
            "normalisation": _select_paper_schemes(fingerprint, modalities),
            "spacing": [1.0, 1.0],
            "photo_size": size,
            "patch_size": size,
            "layers": PAPER_TOTAL_LAYERS // len(self.patches),
            "batch_size": PAPER_BATCH_SIZE,
            "crop": "none",
            "mirror_axes": [],  # The paper flips only in its own augmentation.
            "one_piece": False,
        } | given

    def _fit_plan(self, fingerprint: Fingerprint, size: Size, given: Plan) -> Plan:
        spacing = np.array(given.get("spacing", np.median(fingerprint.spacings[:, -2:], axis=0)))
        image_extent = fingerprint.get_median_shape(spacing)[-2:] * spacing
        uses_whole_image = "spacing" not in given and fitting.shows_whole_objects(fingerprint)
        uses_whole_image = uses_whole_image and given.get("photo_size") != []
        patch_extent = (
            image_extent
            if uses_whole_image
            else fitting.get_slice_context_extent(fingerprint, image_extent)
        )
        max_patch = np.array(given.get("patch_size", [size.max_patch_size] * 2))
        if "spacing" not in given:
            candidates = nnunet.iterate_coarser_spacings(spacing)
            spacing = fitting.coarsen_spacing(
                fingerprint, spacing, candidates, patch_extent.prod() / max_patch.prod()
            )
        patch = np.clip(
            np.round(patch_extent / spacing / PATCH_MULTIPLE) * PATCH_MULTIPLE,
            MIN_PATCH_SIZE,
            max_patch,
        )
        patch = np.array(given.get("patch_size", patch), int)
        may_tile = uses_whole_image and "photo_size" not in given
        if may_tile and not fingerprint.resolution.allows_photo_size(patch):
            return self._fit_plan(fingerprint, size, given | {"photo_size": []})
        return to_json_values({"spacing": spacing, "patch_size": patch}) | {
            "photo_size": patch.tolist() if uses_whole_image else [],
            "layers": size.layers,
            "batch_size": int(np.clip(round(size.batch_pixels / patch.prod()), 2, MAX_BATCH_SIZE)),
            "mirror_axes": fingerprint.find_symmetric_axes(2),
            "one_piece": fingerprint.is_one_piece,
            **given,
        }

    def _estimate_cost(self, plan: Plan, class_count: int) -> Cost:
        pixels = plan["batch_size"] * math.prod(plan["patch_size"])
        return estimate_doutransnet_cost(
            self.machine, pixels, self.patches, plan["layers"], class_count
        )


def _select_paper_schemes(fingerprint: Fingerprint, modalities: Sequence[str]) -> list[Plan]:
    """Return the paper's schemes, unless a channel is noNorm or its CT window clips the labels."""
    schemes = select_normalization(fingerprint, modalities, PAPER_WINDOW)
    for channel, is_ct in enumerate(find_ct_channels(fingerprint, modalities)):
        if is_ct and not clips_labels(PAPER_WINDOW, fingerprint, channel):
            schemes[channel] = {"scheme": "ct", **PAPER_WINDOW, "hounsfield": True}
        elif not is_ct and schemes[channel]["scheme"] != "none":
            schemes[channel] = {"scheme": "minmax"}
    return schemes
