"""Batch augmentation, computed on the batch's device."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from hybridseg.hardware import upload_array

CLASS_CHUNK_SIZE = 4  # A crop is several times its patch, too large to hold a map for every class.


def draw_noise(values: Tensor, rng: Generator) -> Tensor:
    """Return Gaussian noise from a separate generator, so that all networks get equal batches."""
    seed = int(rng.spawn(1)[0].integers(2**32))
    return torch.empty_like(values).normal_(
        generator=torch.Generator(values.device).manual_seed(seed)
    )


def build_rotation(angle: float) -> NDArray:
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def list_rotation_planes(axes: Iterable[int]) -> list[list[int]]:
    """Return the planes of ``axes``: one for two axes, and three for three."""
    return [list(plane) for plane in combinations(axes, 2)][::-1]


@dataclass(frozen=True)
class RandTransUNetAffine:
    """TransUNet's: 50% of slices get a 90° rotation and a flip, and 25% a small rotation."""

    degrees: float = 20.0

    def draw(self, dims: int, progress: float, rng: Generator) -> NDArray:
        if rng.random() < 0.5:
            return build_rotation(rng.integers(4) * math.pi / 2).round() * rng.permutation([-1, 1])
        return build_rotation(
            math.radians(self.degrees) * rng.uniform(-1, 1) * (rng.random() < 0.5)
        )


@dataclass(frozen=True)
class RandPlanarAffine:
    """Draws a patch's affine matrix. Rotations are in the plane of the first two axes.

    Patches are mirrored and rotated by multiples of 90°, which needs no interpolation.

    Attributes:
        prob: how often a patch also gets any angle, a zoom and a stretch.
        zoom, stretch: the largest factors or divisors.
        upright_from: the progress after which patches are no longer rotated, and mirrored only
            along the first axis, so that the network ends on images in their true orientation.
    """

    prob: float = 0.25
    zoom: float = 1.3
    stretch: float = 1.1
    upright_from: float = 1.0

    def draw(self, dims: int, progress: float, rng: Generator) -> NDArray:
        """Return the matrix from offsets in the patch to offsets in the image."""
        mirror = np.diag(rng.choice([-1.0, 1.0], dims))
        rotation, scale = build_rotation(rng.integers(4) * math.pi / 2).round(), np.ones(2)
        if rng.random() < self.prob:
            stretch = self.stretch ** (rng.uniform(-1, 1) * np.array([1, -1]))
            rotation = build_rotation(rng.uniform(0, 2 * math.pi))
            scale = self.zoom ** rng.uniform(-1, 1) * stretch
        matrix = np.eye(dims)
        if progress >= self.upright_from:
            matrix[:2, :2] *= scale * (mirror[0, 0], 1)
            return matrix
        matrix[:2, :2] = rotation * scale
        return matrix @ mirror


def to_one_hot(labels: Tensor, classes: Tensor) -> Tensor:
    """Return a one-hot map of ``labels`` for each of ``classes``."""
    return (labels[:, None] == classes.view(-1, *[1] * (labels.ndim - 1))).float()


def to_class_indices(target: Tensor) -> Tensor:
    """Return a batch's soft or hard target as one uint8 channel of class indices."""
    is_soft = target.is_floating_point() and target.shape[1] > 1
    return (target.max(1, keepdim=True).indices if is_soft else target).to(torch.uint8)


def warp_batch(
    images: Tensor,
    labels: Tensor,
    classes: Tensor | None,
    matrices: NDArray,
    size: tuple[int, ...],
    displacements: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Sample patches of ``size`` about the centres of a batch.

    Labels become the fractions of ``classes``, or if that is None, the nearest class index.
    ``displacements`` is (sample, axis, ...), and shifts each pixel before the matrix applies.
    """
    device, dims = images.device, len(size)
    axes = [torch.arange(length, device=device) - (length - 1) / 2 for length in size]
    offsets = torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1)
    offsets = (offsets if displacements is None else offsets + displacements.flatten(2)).mT
    # grid_sample takes coordinates from -1 to 1, with the last axis first.
    scaled = (matrices * (2 / np.array(images.shape[2:]))[:, None])[:, ::-1]
    grid = offsets @ upload_array(scaled.copy(), device, torch.float32).mT
    grid = grid.view(-1, *size, dims)
    sample = partial(F.grid_sample, grid=grid, padding_mode="border", align_corners=False)
    if classes is None:
        labels = sample(labels[:, None].float(), mode="nearest").to(torch.uint8)
    else:
        chunks = classes.split(CLASS_CHUNK_SIZE)
        labels = torch.cat([sample(to_one_hot(labels, chunk)) for chunk in chunks], 1)
    return sample(images, mode="bicubic" if dims == 2 else "bilinear"), labels


def upload_per_sample(values: NDArray, batch: Tensor) -> Tensor:
    return upload_array(values, batch.device, batch.dtype).view(-1, *[1] * (batch.ndim - 1))


@dataclass(frozen=True)
class RandCameraIntensity:
    """Simulates other cameras and scanners on standardized images.

    Attributes:
        contrast: the maximum factor or divisor.
        brightness: the maximum absolute shift.
        blur_prob: how often an image is blurred, by up to a binomial kernel of three pixels.
        noise_prob: how often Gaussian noise is added, with a std of up to ``noise``.
    """

    contrast: float = 1.35
    brightness: float = 0.4
    blur_prob: float = 0.15
    noise_prob: float = 0.2
    noise: float = 0.2

    def __call__(self, images: Tensor, rng: Generator) -> Tensor:
        count = len(images)

        def draw_strengths(prob: float, maximum: float) -> Tensor:
            return upload_per_sample(
                rng.uniform(0, maximum, count) * (rng.random(count) < prob), images
            )

        blur = draw_strengths(self.blur_prob, 0.5)
        for axis in range(2, images.ndim):
            size = images.shape[axis]
            edges = [images.narrow(axis, 0, 1), images, images.narrow(axis, size - 1, 1)]
            padded = torch.cat(edges, axis)
            images = images.lerp(
                (padded.narrow(axis, 0, size) + padded.narrow(axis, 2, size)) / 2, blur
            )
        gain = upload_per_sample(self.contrast ** rng.uniform(-1, 1, count), images)
        shift = upload_per_sample(self.brightness * rng.uniform(-1, 1, count), images)
        noise = draw_noise(images, rng) * draw_strengths(self.noise_prob, self.noise)
        return images * gain + shift + noise
