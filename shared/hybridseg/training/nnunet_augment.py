"""nnU-Net's augmentation. The defaults are its probabilities and ranges."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from hybridseg.hardware import upload_array
from hybridseg.training.augment import (
    build_rotation,
    draw_noise,
    list_rotation_planes,
    upload_per_sample,
)
from hybridseg.transforms.separable import CUBIC, NEAREST, multiply_along, resample

MAX_ANISOTROPY = 3  # Above this aspect ratio, patches or voxels are augmented in plane.
OBLONG_RATIO = 1.5
EPSILON = 1e-7


def is_flat(patch_size: Sequence[int]) -> bool:
    return len(patch_size) == 3 and max(patch_size) > MAX_ANISOTROPY * patch_size[0]


@dataclass(frozen=True)
class RandNNUNetAffine:
    """Draws a rotation, a scale and mirrors that suit the patch's shape.

    Attributes:
        spacing: where given, thick slices are rotated and scaled in plane, as flat patches are.
        degrees: the largest angle about each axis of a volume, and in a plane that has an upright.
        oblong_degrees: the same for an oblong plane. Any other plane rotates by any angle.
        mirror_axes: a plane has an upright unless both of its axes are among these.
    """

    patch_size: Sequence[int]
    mirror_axes: Sequence[int]
    spacing: Sequence[float] | None = None
    rotation_prob: float = 0.2
    degrees: float = 30.0
    oblong_degrees: float = 15.0
    scale_prob: float = 0.2
    scales: Sequence[float] = (0.7, 1.4)

    def draw(self, dims: int, progress: float, rng: Generator) -> NDArray:
        """Return the matrix from offsets in the patch to offsets in the image."""
        is_anisotropic = (
            dims == 3 and self.spacing and self.spacing[0] > MAX_ANISOTROPY * min(self.spacing)
        )
        axes = list(range(1 if is_anisotropic or is_flat(self.patch_size) else 0, dims))
        matrix = np.eye(dims)
        if rng.random() < self.rotation_prob:
            limit = math.radians(self._get_max_angle(axes))
            for plane in list_rotation_planes(axes):
                matrix[plane] = build_rotation(rng.uniform(-limit, limit)) @ matrix[plane]
        if rng.random() < self.scale_prob:
            matrix[:, axes] *= _draw_factors(self.scales, 1, rng)[0]
        matrix[:, list(self.mirror_axes)] *= rng.choice([-1, 1], len(self.mirror_axes))
        return matrix

    def _get_max_angle(self, axes: list[int]) -> float:
        if len(axes) == 3 or not set(axes) <= set(self.mirror_axes):
            return self.degrees
        sizes = self.patch_size
        return (
            self.oblong_degrees
            if len(sizes) == 2 and max(sizes) > OBLONG_RATIO * min(sizes)
            else 180
        )


@dataclass(frozen=True)
class RandNNUNetIntensity:
    """Noise, blur, brightness, contrast, low resolution and gamma, in that order.

    Each ``_prob`` is for one sample. Every channel draws its own strength.
    """

    noise_prob: float = 0.1
    noise: float = 0.1
    blur_prob: float = 0.2
    sigmas: Sequence[float] = (0.5, 1.0)
    brightness_prob: float = 0.15
    contrast_prob: float = 0.15
    factors: Sequence[float] = (0.75, 1.25)
    low_resolution_prob: float = 0.25
    zooms: Sequence[float] = (0.5, 1.0)
    inverted_gamma_prob: float = 0.1
    gamma_prob: float = 0.3
    gammas: Sequence[float] = (0.7, 1.5)

    def __call__(self, images: Tensor, rng: Generator) -> Tensor:
        """Augment ``images`` in place."""
        transforms: list[tuple[float, float, Callable[[Tensor, Generator], Tensor]]] = [
            (self.noise_prob, 1, self._add_noise),
            (self.blur_prob, 0.5, self._blur),
            (self.brightness_prob, 1, self._scale_brightness),
            (self.contrast_prob, 1, self._scale_contrast),
            (self.low_resolution_prob, 0.5, self._simulate_low_resolution),
            (self.inverted_gamma_prob, 1, lambda maps, rng: -self._apply_gamma(-maps, rng)),
            (self.gamma_prob, 1, self._apply_gamma),
        ]
        for prob, channel_prob, transform in transforms:
            samples, channels = rng.random((len(images), 1)), rng.random(images.shape[:2])
            if (is_selected := (samples < prob) & (channels < channel_prob)).any():
                indices = tuple(upload_array(i, images.device) for i in is_selected.nonzero())
                images[indices] = transform(images[indices], rng)
        return images

    # Each of these takes the selected channels of all samples as one stack of maps.

    def _add_noise(self, maps: Tensor, rng: Generator) -> Tensor:
        return maps + draw_noise(maps, rng) * upload_per_sample(
            rng.uniform(0, self.noise, len(maps)), maps
        )

    def _blur(self, maps: Tensor, rng: Generator) -> Tensor:
        for index, sigma in enumerate(rng.uniform(self.sigmas[0], self.sigmas[1], len(maps))):
            for axis, size in enumerate(maps.shape[1:]):
                matrix = ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), sigma, 0)
                maps[index] = multiply_along(maps[index], matrix, axis)
        return maps

    def _scale_brightness(self, maps: Tensor, rng: Generator) -> Tensor:
        return maps * upload_per_sample(
            rng.uniform(self.factors[0], self.factors[1], len(maps)), maps
        )

    def _scale_contrast(self, maps: Tensor, rng: Generator) -> Tensor:
        flat = maps.flatten(1)
        mean, (low, high) = flat.mean(1, keepdim=True), flat.aminmax(dim=1, keepdim=True)
        factor = upload_per_sample(_draw_factors(self.factors, len(maps), rng), flat)
        return ((flat - mean) * factor + mean).clamp(low, high).view(maps.shape)

    def _simulate_low_resolution(self, maps: Tensor, rng: Generator) -> Tensor:
        shape = maps.shape[1:]
        sizes = shape[1:] if is_flat(shape) else shape
        for index, zoom in enumerate(rng.uniform(self.zooms[0], self.zooms[1], len(maps))):
            coarse_sizes = [max(1, round(size * zoom)) for size in sizes]
            coarse = resample(maps[index], coarse_sizes, [NEAREST] * len(sizes))
            maps[index] = resample(coarse, sizes, [CUBIC] * len(sizes))
        return maps

    def _apply_gamma(self, maps: Tensor, rng: Generator) -> Tensor:
        flat = maps.flatten(1)
        low, high = flat.aminmax(dim=1, keepdim=True)
        gamma = upload_per_sample(_draw_factors(self.gammas, len(maps), rng), flat)
        adjusted = ((flat - low) / (high - low + EPSILON)) ** gamma
        (std, mean), (new_std, new_mean) = (
            torch.std_mean(values, 1, keepdim=True) for values in (flat, adjusted)
        )
        return ((adjusted - new_mean) * (std / (new_std + EPSILON)) + mean).view(maps.shape)


def _draw_factors(limits: Sequence[float], count: int, rng: Generator) -> NDArray:
    """Return ``count`` factors within ``limits``, equally often below and above 1."""
    return 1 + rng.random(count) * (rng.choice(limits, count) - 1)
