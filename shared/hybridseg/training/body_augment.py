"""Augmentation that simulates anatomical variation, for small training sets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from hybridseg.errors import UserError
from hybridseg.hardware import upload_array
from hybridseg.training.augment import build_rotation, list_rotation_planes, upload_per_sample
from hybridseg.transforms.separable import CUBIC, resample

TISSUE_HU, BONE_HU = 35, 270


@dataclass(frozen=True)
class RandBodyAffine:
    """Rotates, zooms and stretches in millimetres, so that thick slices are not sheared.

    Attributes:
        spacing: None for square pixels.
        degrees: the largest angle about each axis.
        zoom, stretch: the largest factors or divisors, for all axes together and for each alone.
    """

    spacing: Sequence[float] | None
    mirror_axes: Sequence[int]
    prob: float = 0.8
    degrees: float = 15.0
    zoom: float = 1.25
    stretch: float = 1.15

    def draw(self, dims: int, progress: float, rng: Generator) -> NDArray:
        """Return the matrix from offsets in the patch to offsets in the image."""
        matrix, spacing = np.eye(dims), np.array(self.spacing or [1.0] * dims)
        if rng.random() < self.prob:
            matrix *= self.zoom ** rng.uniform(-1, 1) * self.stretch ** rng.uniform(-1, 1, dims)
            for plane in list_rotation_planes(range(dims)):
                angle = math.radians(self.degrees) * rng.uniform(-1, 1)
                matrix[plane] = build_rotation(angle) @ matrix[plane]
        matrix[:, list(self.mirror_axes)] *= rng.choice([-1, 1], len(self.mirror_axes))
        return matrix * spacing / spacing[:, None]


@dataclass(frozen=True)
class RandElastic:
    """A smooth random displacement, through ``knots`` along each axis of a patch.

    Attributes:
        strength: the maximum std of a knot's displacement, as a fraction of the knot spacing.
    """

    strength: float = 0.2
    knots: int = 5

    def draw(self, count: int, size: Sequence[int], device: torch.device, rng: Generator) -> Tensor:
        """Return (sample, axis, ...) displacements in voxels."""
        displacements = rng.normal(size=(*[self.knots] * len(size), len(size), count))
        displacements *= self.get_max_stds(size)[:, None] * rng.random(count)
        knots = upload_array(displacements.T, device, torch.float32)
        return resample(knots, size, [CUBIC] * len(size))

    def get_max_stds(self, size: Sequence[int]) -> NDArray:
        return self.strength * np.array(size) / self.knots


@dataclass(frozen=True)
class RandClassIntensity:
    """Makes single structures brighter or darker, as fat, iron or the timing of contrast does.

    Attributes:
        prob: how often a patch is changed. Each class is then shifted with probability 0.5.
        deviation: the std of a shift, in normalised intensities.
    """

    prob: float = 0.6
    deviation: float = 0.2

    def __call__(self, images: Tensor, indices: Tensor, classes: int, rng: Generator) -> Tensor:
        """Shift each channel independently. ``indices`` has one channel of class indices."""
        size = (*images.shape[:2], classes)
        is_selected = (rng.random((len(images), 1, 1)) < self.prob) & (rng.random(size) < 0.5)
        is_selected[..., 0] = False
        table = upload_array(
            rng.normal(0, self.deviation, size) * is_selected, images.device, images.dtype
        )
        return images + _look_up_smoothly(table, indices, images)


@dataclass(frozen=True, kw_only=True)
class RandContrastPhase(RandClassIntensity):
    """Also removes some or all of a CT's contrast agent, which simulates an unenhanced scan.

    Attributes:
        normalisation: the plan's, whose first channel must have the scheme ``ct``.
        unenhanced_prob: how often a patch loses contrast.
    """

    normalisation: Sequence[Mapping[str, Any]] | None
    unenhanced_prob: float = 0.25

    def __call__(self, images: Tensor, indices: Tensor, classes: int, rng: Generator) -> Tensor:
        scheme, count = (self.normalisation or [{}])[0], len(images)
        if (name := scheme.get("scheme")) != "ct":
            raise UserError(f"RandContrastPhase needs the normalisation scheme ct, not {name}.")
        tissue, bone = ((hu - scheme["mean"]) / scheme["deviation"] for hu in (TISSUE_HU, BONE_HU))
        is_selected = rng.random(count) < self.unenhanced_prob
        strength = upload_per_sample(rng.uniform(0.5, 0.95, count) * is_selected, images)
        is_organ = (torch.arange(classes, device=images.device) > 0).to(images.dtype)
        organ = _look_up_smoothly(is_organ.expand(*images.shape[:2], -1), indices, images)
        # Outside the organs, the brightest voxels are bone, which keeps its values.
        is_enhanced = torch.maximum(organ, ((bone - images) / (bone - tissue) * 4).clamp(0, 1))
        images = images - strength * is_enhanced * (images - tissue).relu()
        return super().__call__(images, indices, classes, rng)


def _look_up_smoothly(table: Tensor, indices: Tensor, images: Tensor) -> Tensor:
    """Return each voxel's entry of the (sample, channel, class) ``table``, shaped as ``images``."""
    flat_indices = indices.flatten(2).long().expand(*images.shape[:2], -1)
    planes = table.gather(2, flat_indices).view(len(images), -1, *images.shape[-2:])
    # A sharp step would reveal the label's boundary.
    return F.avg_pool2d(planes, 3, 1, 1, count_include_pad=False).view(images.shape)
