"""The plan of `auto_segmentation`, which also selects the network. See docs/auto.md."""

import logging
import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.networks.unet import BACKBONES, SCRATCH, VARIANTS, get_backbone_strides
from hybridseg.planning import fitting, nnunet
from hybridseg.planning.base import BasePlanner, Plan, check_given, to_json_values
from hybridseg.planning.costs import Cost, estimate_unet_cost
from hybridseg.planning.ct import find_ct_channels
from hybridseg.planning.fingerprint import Fingerprint
from hybridseg.planning.fitting import Size

log = logging.getLogger(__name__)


class Strategy(NamedTuple):
    """How one kind of data is trained."""

    reason: str
    dims: int
    sizes: tuple[Size, ...]
    """In ascending order of cost."""
    step_count: int
    """A size is selected only if the budget allows this many steps."""
    uses_whole_image: bool = False


OBJECTS = Strategy(
    "each image shows large objects, which a pretrained encoder learns from few steps",
    2,
    (
        Size("dinov2_small", 192, 4),
        Size("dinov2_small", 224, 4),
        Size("dinov2_small", 256, 8),
        Size("dinov2_small", 352, 16),
    ),
    1000,
    uses_whole_image=True,
)
OBJECTS_FROM_SCRATCH = Strategy(
    "each image shows large objects, and there are no pretrained weights",
    2,
    (Size("tiny", 96, 8), Size("small", 128, 8), Size("medium", 192, 8), Size("large", 256, 16)),
    2500,
    uses_whole_image=True,
)
DETAILS = Strategy(
    "the structures are thin or small, so they need patches at a fine resolution",
    2,
    (
        Size("tiny", 96, 4),
        Size("small", 96, 4),
        Size("small", 128, 6),
        Size("medium", 192, 8),
        Size("large", 256, 12),
        Size("large", 384, 12),
    ),
    2000,
)
SLICES = Strategy(
    "the slices are thick, or the time is too short to learn in 3D from scratch",
    2,
    (
        Size("convnext_pico", 128, 4),
        Size("convnext_pico", 160, 6),
        Size("convnext_pico", 192, 8),
        Size("convnext_pico", 256, 16),
        Size("convnext_pico", 384, 16),
    ),
    800,
)
SLICES_FROM_SCRATCH = DETAILS._replace(reason="the slices are too thick to share much detail")
VOLUMES = Strategy(
    "the slices are thin enough for context in three dimensions",
    3,
    (
        Size("tiny", 32, 2),
        Size("small", 32, 2),
        Size("small", 48, 2),
        Size("small", 64, 2),
        Size("medium", 80, 2),
        Size("large", 96, 2),
        Size("large", 128, 2),
    ),
    1500,
)
MIN_FULL_VOLUME_SIZE = VOLUMES.sizes[4]  # A budget that cannot train this prefers `SLICES`.
MIN_SLICE_SIZE = 96  # A smaller slice leaves a pretrained encoder too few tokens.
MIN_SLICE_THICKNESS = 1.0  # Volume over surface, in pixels. A backbone has half the resolution.
MAX_VOLUME_ANISOTROPY = 4  # Of the target spacing. Above it, and with few slices, a network is 2D.
MIN_VOLUME_SLICES = 24
MAX_STRIDE_COUNT = 5
MIN_THICKNESS = 2.5  # Area over perimeter, in pixels of a shrunk image: a disc 13 pixels wide.
UPRIGHT_DEGREES = 15
MIN_COLOR_FRACTION = 0.1
MAX_DEFORMED_CASES = 100


class AutoPlanner(BasePlanner):
    """Selects the U-Net's encoder, dimensions, resolution and patch from the data and the budget.

    Args:
        has_weights: returns whether the pretrained model of a timm name can be loaded.
        options: the arguments of `BasePlanner`.
    """

    planned_step_count = 400  # The least that any strategy needs for a usable model.

    def __init__(self, has_weights: Callable[[str], bool], **options: Any) -> None:
        super().__init__(**options)
        self.has_weights = has_weights

    def _build_plan(self, fingerprint: Fingerprint, modalities: Sequence[str], given: Plan) -> Plan:
        strategy = self._select_strategy(fingerprint, given)
        check_given(given, strategy.dims, fingerprint.channels, {})
        is_color = _is_color(fingerprint)
        mirror_axes = fingerprint.find_symmetric_axes(strategy.dims)
        if fingerprint.dims == 2 and strategy.uses_whole_image and not is_color:
            # Ultrasound and radiographs have a top: shadows extend downwards.
            mirror_axes = [axis for axis in mirror_axes if axis == 0]
        mirror_axes = given.get("mirror_axes", mirror_axes)
        has_upright = fingerprint.dims == 3 or len(mirror_axes) < 2
        common = {
            "normalisation": fingerprint.get_normalization(modalities),
            "crop": _select_crop(fingerprint, modalities, strategy, is_color),
            "mirror_axes": mirror_axes,
            "max_rotation": UPRIGHT_DEGREES if has_upright else 180,
            "deform": fingerprint.dims == 3 and len(fingerprint.measures) <= MAX_DEFORMED_CASES,
            "batch_dice": not strategy.uses_whole_image,
        }
        plans = [common | _fit_size(fingerprint, strategy, size, given) for size in strategy.sizes]
        plan = self._select_largest_plan(plans, len(fingerprint.classes), strategy.step_count)
        if not {"backbone", "patch_size", "batch_size"} <= given.keys():
            log.info(self._explain_plan(plan, strategy, fingerprint, plan is plans[-1]))
        return plan

    def _select_strategy(self, fingerprint: Fingerprint, given: Plan) -> Strategy:
        lengths = [len(given[key]) for key in ("patch_size", "spacing") if key in given]
        lengths += [len(stride) for stride in given.get("strides", [])]
        if fingerprint.has_volumes:
            return self._select_for_volumes(fingerprint, given, next(iter(lengths), None))
        if 3 in lengths:
            raise UserError("These are 2D images, so --patch_size and --spacing take two values.")
        if not given.get("photo_size", "spacing" not in given and _shows_objects(fingerprint)):
            return DETAILS
        return OBJECTS if self._can_start_pretrained(OBJECTS, given) else OBJECTS_FROM_SCRATCH

    def _select_for_volumes(
        self, fingerprint: Fingerprint, given: Plan, dims: int | None
    ) -> Strategy:
        if dims == 3:
            return VOLUMES
        needs_2d = dims == 2 or _has_thick_slices(fingerprint)
        full_plan = _fit_size(fingerprint, VOLUMES, MIN_FULL_VOLUME_SIZE, {})
        seconds = VOLUMES.step_count * self._estimate_cost(full_plan, len(fingerprint.classes))[0]
        prefers_pretrained = _has_detailed_slices(fingerprint) and (
            needs_2d or seconds > self._get_budget_seconds()
        )
        if (prefers_pretrained or "backbone" in given) and self._can_start_pretrained(
            SLICES, given
        ):
            return SLICES
        return SLICES_FROM_SCRATCH if needs_2d else VOLUMES

    def _can_start_pretrained(self, strategy: Strategy, given: Plan) -> bool:
        if "backbone" in given:
            return given["backbone"] != SCRATCH
        return self.has_weights(BACKBONES[strategy.sizes[0].variant].source)

    def _estimate_cost(self, plan: Plan, class_count: int) -> Cost:
        voxels = plan["batch_size"] * math.prod(plan["patch_size"])
        return estimate_unet_cost(
            self.machine, voxels, plan["backbone"], plan["widths"], plan["strides"], class_count
        )

    def _explain_plan(
        self, plan: Plan, strategy: Strategy, fingerprint: Fingerprint, is_largest: bool
    ) -> str:
        backbone, size = plan["backbone"], "×".join(map(str, plan["patch_size"]))
        encoder = "from scratch" if backbone == SCRATCH else f"on a pretrained {backbone}"
        if plan["photo_size"]:
            grid = f"whole images at {size}"
        else:
            spacing = "×".join(f"{value:.2g}" for value in plan["spacing"])
            grid = f"patches of {size} at {spacing} {'mm' if fingerprint.dims == 3 else 'pixels'}"
        step_count = (
            self._get_budget_seconds() / self._estimate_cost(plan, len(fingerprint.classes)).seconds
        )
        advice = "More --max_minutes select a larger network or input."
        if is_largest:
            advice = "It is the largest size; --fold each divides the time among five networks."
        return (
            f"Network: a {strategy.dims}D U-Net {encoder}, as {strategy.reason}.\n"
            f"Input: {grid}, in batches of {plan['batch_size']}, on a grid that keeps the labels.\n"
            f"Size: fitted to about {step_count:,.0f} steps in {self._get_budget_seconds() / 60:g} "
            f"minutes on this machine. {advice}"
        )


def _is_color(fingerprint: Fingerprint) -> bool:
    fractions = [measures["traits"].get("colour", 0) for measures in fingerprint.measures]
    return bool(np.median(fractions) > MIN_COLOR_FRACTION)


def _shows_objects(fingerprint: Fingerprint) -> bool:
    """Return whether the labels of 2D images survive when whole images are shrunk."""
    return fingerprint.dims == 2 and bool(
        _get_min_photo_size(fingerprint).prod() <= OBJECTS.sizes[-1].patch_size ** 2
    )


def _get_min_photo_size(fingerprint: Fingerprint) -> NDArray:
    """Return the least size of whole images that keeps all labels, and each class thick enough."""
    shape = np.median(fingerprint.shapes, axis=0)
    zoom = MIN_THICKNESS / min(fingerprint.thicknesses.values())
    return np.maximum(zoom * shape, fingerprint.resolution.min_photo_size)


def _has_thick_slices(fingerprint: Fingerprint) -> bool:
    spacing, shape = (np.median(a, axis=0) for a in (fingerprint.spacings, fingerprint.shapes))
    return spacing[0] > MAX_VOLUME_ANISOTROPY * spacing[1:].min() and shape[0] < MIN_VOLUME_SLICES


def _has_detailed_slices(fingerprint: Fingerprint) -> bool:
    spacing, shape = (np.median(a[:, 1:]) for a in (fingerprint.spacings, fingerprint.shapes))
    thickness = np.median(list(fingerprint.thicknesses.values()))
    return bool(shape >= MIN_SLICE_SIZE and thickness >= MIN_SLICE_THICKNESS * spacing)


def _select_crop(
    fingerprint: Fingerprint, modalities: Sequence[str], strategy: Strategy, is_color: bool
) -> str:
    if strategy.uses_whole_image and not is_color and fingerprint.select_crop("scan") == "scan":
        return "scan"
    is_ct = fingerprint.dims == 3 and all(find_ct_channels(fingerprint, modalities))
    return fingerprint.select_crop("body" if is_ct else "nonzero")


def _fit_size(fingerprint: Fingerprint, strategy: Strategy, size: Size, given: Plan) -> Plan:
    """Return the network and the grid of `size`, except for the values in `given`."""
    dims = strategy.dims
    network = VARIANTS[size.variant]
    if given.get("backbone", network["backbone"]) != network["backbone"]:
        network = VARIANTS.get(given["backbone"], VARIANTS[DETAILS.sizes[1].variant])
    voxels = math.prod(given.get("patch_size", [size.patch_size] * dims))
    spacing = np.array(given.get("spacing", nnunet.get_target_spacing(fingerprint)[-dims:]), float)
    if strategy.uses_whole_image:
        shape = fingerprint.get_median_shape(spacing)[-dims:]
        # A pretrained encoder gains from enlarged images too, as its tokens then get smaller.
        zoom = math.sqrt(voxels / shape.prod())
        shape = shape * (min(zoom, 1) if network["backbone"] == SCRATCH else zoom)
        patch = np.array(
            given.get("photo_size") or np.maximum(shape, _get_min_photo_size(fingerprint))
        )
    else:
        if "spacing" not in given:
            spacing = _select_spacing(fingerprint, strategy, spacing, voxels)
        patch = fitting.fit_patch(voxels, fingerprint.get_median_shape(spacing)[-dims:], spacing)
    patch = np.array(given.get("patch_size", patch))
    strides, multiples = _select_strides(network["backbone"], patch, spacing, given)
    patch = np.round(patch / multiples).clip(min=1).astype(int) * multiples
    grid = to_json_values({"spacing": spacing, "patch_size": patch, "strides": strides})
    photo_size = grid["patch_size"] if strategy.uses_whole_image else []
    return network | grid | {"photo_size": photo_size, "batch_size": size.batch_size} | given


def _select_spacing(
    fingerprint: Fingerprint, strategy: Strategy, spacing: NDArray, voxels: int
) -> NDArray:
    """Coarsen `spacing` until a patch of `voxels` has enough context, if the labels allow it."""
    candidates = nnunet.iterate_coarser_spacings(spacing)
    if strategy is not SLICES:
        return fitting.select_context_spacing(fingerprint, spacing, voxels, candidates)
    image_extent = fingerprint.get_median_shape(spacing)[-2:] * spacing
    extent = fitting.get_slice_context_extent(fingerprint, image_extent)
    return fitting.coarsen_spacing(fingerprint, spacing, candidates, extent.prod() / voxels)


def _select_strides(
    backbone: str, patch: NDArray, spacing: NDArray, given: Plan
) -> tuple[NDArray, NDArray]:
    """Return the strides between levels, and the multiples that they require of a patch."""
    if backbone != SCRATCH:
        strides = np.array(get_backbone_strides(backbone, len(patch)))
        return strides, strides.prod(0) * strides[0]
    planned = islice(nnunet.iterate_strides(patch, spacing), MAX_STRIDE_COUNT)
    strides = np.array(given.get("strides") or list(planned) or [[1] * len(patch)])
    return strides, strides.prod(0)
