"""A bundle's sampling and augmentation, from MONAI's transforms.

MONAI has no counterpart of ``RandClassIntensity``, so the baseline omits it. It also omits
foreground sampling.
"""

import math
from typing import Any

import torch
from monai import transforms as mt

from hybridseg.training.dataset import PreparedCase
from hybridseg.training.nnunet_augment import RandNNUNetAffine, RandNNUNetIntensity
from hybridseg.training.sampling import RandomPatchSampler

KEYS = ("image", "label")
MARGIN = 1.25  # A crop is this much larger than a patch, so that a warp stays inside it.


def list_samples(case: PreparedCase, dims: int) -> list[dict[str, Any]]:
    """Return a ``CacheDataset``'s items: the case, or each of its slices for a 2D network."""
    sample = {"image": torch.tensor(case.image), "label": torch.tensor(case.label[None])}
    if case.label.ndim == dims:
        return [sample]
    return [{key: sample[key][:, index] for key in KEYS} for index in range(len(case.label))]


def build_stock_augmentation(sampler: RandomPatchSampler) -> mt.Compose:
    patch, warp = list(sampler.patch_size), sampler.geometry
    crop = [round(MARGIN * size) for size in patch]
    angle = math.radians(getattr(warp, "degrees", 180))
    zoom = warp.scales[1] if isinstance(warp, RandNNUNetAffine) else getattr(warp, "zoom", 1)
    prob = getattr(warp, "prob", 1)
    if isinstance(warp, RandNNUNetAffine):
        prob = 1 - (1 - warp.rotation_prob) * (1 - warp.scale_prob)
    affine: dict[str, Any] = {"prob": prob, "mode": ("bilinear", "nearest")}
    affine |= {"rotate_range": [angle] * (1 if len(patch) == 2 else 3), "spatial_size": patch}
    affine |= {"scale_range": [zoom - 1] * len(patch), "padding_mode": "border"}
    spatial_transform: mt.MapTransform = mt.RandAffined(KEYS, cache_grid=True, **affine)
    if sampler.bend is not None and len(patch) == 2:
        spatial_transform = mt.Rand2DElasticd(KEYS, patch[0] / sampler.bend.knots, (0, 4), **affine)
    elif sampler.bend is not None:
        spatial_transform = mt.Rand3DElasticd(KEYS, (5, 7), (50, 150), **affine)
    return mt.Compose(
        [
            mt.RandSpatialCropd(KEYS, crop),
            mt.SpatialPadd(KEYS, patch),
            spatial_transform,
            *(mt.RandFlipd(KEYS, 0.5, axis) for axis in getattr(warp, "mirror_axes", (0, 1))),
            *_build_intensity_transforms(sampler.intensity, len(patch)),
        ]
    )


def _build_intensity_transforms(intensity: Any, dims: int) -> list[mt.MapTransform]:
    if intensity is None:
        return []
    shared: list[mt.MapTransform] = [
        mt.RandGaussianNoised("image", intensity.noise_prob, std=intensity.noise),
        mt.RandGaussianSmoothd("image", prob=intensity.blur_prob),
    ]
    if not isinstance(intensity, RandNNUNetIntensity):
        scale = mt.RandScaleIntensityd("image", intensity.contrast - 1, prob=1)
        return [*shared, scale, mt.RandShiftIntensityd("image", intensity.brightness, prob=1)]
    low_resolution = mt.RandSimulateLowResolutiond(
        "image",
        intensity.low_resolution_prob / 2,
        upsample_mode="trilinear" if dims == 3 else "bilinear",
    )
    return [
        *shared,
        mt.RandScaleIntensityd("image", 0.25, intensity.brightness_prob),
        mt.RandScaleIntensityFixedMeand("image", 0.25, prob=intensity.contrast_prob),
        low_resolution,
        mt.RandAdjustContrastd("image", intensity.inverted_gamma_prob, (0.7, 1.5), True, True),
        mt.RandAdjustContrastd("image", intensity.gamma_prob, (0.7, 1.5), False, True),
    ]
