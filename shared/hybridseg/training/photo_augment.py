"""Augmentation with what other clinics' cameras and screens add to a 2D image."""

import string
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional as F

from hybridseg.hardware import upload_array
from hybridseg.training.augment import to_class_indices, upload_per_sample

BLEND_GRID = 32  # A pasted region's outline is computed at this size, which also smooths it.
MAX_BORDER = 0.14  # As a fraction of the image's size.
CHARACTERS = list(string.ascii_uppercase + string.digits + ":/. ")


@dataclass(frozen=True)
class RandPhotoArtifacts:
    """Changes colors, removes the foreground, and adds marks and borders to standardized images.

    Attributes:
        color_prob: how often the saturation changes and the three channels are mixed.
        erase_prob: how often another image of the batch covers the foreground, which gives
            examples with nothing to find. As often, it covers a part of the background, so that
            the seam carries no information.
        mark_prob: how often text, a ruler, calipers or hair-like curves are drawn.
        border_prob: how often a rectangular or round border is added. It is background.
    """

    color_prob: float = 0.5
    erase_prob: float = 0.08
    mark_prob: float = 0.3
    border_prob: float = 0.25

    def __call__(self, images: Tensor, labels: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        """Return the augmented batch. `labels` has class fractions, or one channel of indices."""
        images, labels = self._paste_background(images, labels, rng)
        if images.shape[1] == 3:
            images = self._mix_colors(images, rng)
        count, size = len(images), (images.shape[2], images.shape[3])
        low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
        marks = [_draw_marks(size, rng, rng.random() < self.mark_prob) for _ in range(count)]
        is_colored = rng.random((count, 1)) < 0.3
        levels = (
            rng.random((count, images.shape[1])) * is_colored + rng.random((count, 1)) * ~is_colored
        )
        ink = low.lerp(
            high, upload_array(levels.round(), images.device, images.dtype)[..., None, None]
        )
        images = images.lerp(ink, upload_array(np.stack(marks)[:, None], images.device) / 255)

        has_border = rng.random(count) < self.border_prob
        borders = np.stack([_draw_border(size, rng, bool(drawn)) for drawn in has_border.flat])
        border = upload_array(borders[:, None], images.device)
        darkness = rng.uniform(0, 2, count) * rng.choice([1, -1], count, p=[0.85, 0.15])
        shift = upload_per_sample(darkness, images)
        images = torch.where(border, torch.where(shift > 0, low, high) - shift, images)
        std, mean = torch.std_mean(images, (2, 3), keepdim=True)  # As preprocessing would.
        images = images.lerp((images - mean) / (std + 1e-6), upload_per_sample(has_border, images))
        return images, _clear_labels(labels, border)

    def _mix_colors(self, images: Tensor, rng: Generator) -> Tensor:
        count, gray = len(images), np.full((3, 3), 1 / 3)
        saturation = rng.uniform(0.2, 1.6, (count, 1, 1))
        matrices = gray + saturation * (np.eye(3) - gray + rng.normal(0, 0.15, (count, 3, 3)))
        matrices = np.where(rng.random((count, 1, 1)) < self.color_prob, matrices, np.eye(3))
        mixed = upload_array(matrices, images.device, images.dtype) @ images.flatten(2)
        return mixed.view(images.shape)

    def _paste_background(
        self, images: Tensor, labels: Tensor, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        foreground = (to_class_indices(labels) > 0).float()
        region = F.max_pool2d(F.adaptive_max_pool2d(foreground, BLEND_GRID), 5, 1, 2)
        draws = rng.random(len(images))
        erases = draws < self.erase_prob
        covers = ~erases & (draws < 2 * self.erase_prob)
        decoy = region.flip(2, 3) * (1 - region)
        region = region * upload_per_sample(erases, images) + decoy * upload_per_sample(
            covers, images
        )
        region = F.avg_pool2d(region, 3, 1, 1, count_include_pad=False)
        opacity = F.interpolate(region, images.shape[2:], mode="bilinear")
        # Each image's donor is the one with the least foreground in the covered region.
        donors = (opacity.flatten(1) @ foreground.flatten(1).T).argmin(1)
        return images.lerp(images[donors], opacity), torch.where(
            opacity > 0.5, labels[donors], labels
        )


def _clear_labels(labels: Tensor, mask: Tensor) -> Tensor:
    background = torch.zeros_like(labels)
    background[:, 0] = int(labels.is_floating_point())
    return torch.where(mask, background, labels)


def _draw_border(size: tuple[int, int], rng: Generator, is_drawn: bool) -> NDArray:
    if not is_drawn:
        return np.zeros(size, bool)
    x, y = np.meshgrid(
        *(np.linspace(-1, 1, n, dtype="f4") for n in size), indexing="ij", sparse=True
    )
    if rng.random() < 0.4:
        return x**2 + y**2 > rng.uniform(0.95, 1.35) ** 2
    left, right, top, bottom = 1 - 2 * rng.uniform(0, MAX_BORDER, 4) * (rng.random(4) < 0.7)
    corners = abs(x) + abs(y) > rng.uniform(1.4, 2.4)
    return (x < -left) | (x > right) | (y < -top) | (y > bottom) | corners


def _draw_marks(size: tuple[int, int], rng: Generator, is_drawn: bool) -> NDArray:
    """Return the opacity of the marks, from 0 to 255, indexed (x, y)."""
    canvas = Image.new("L", size)
    pen, scale = ImageDraw.Draw(canvas), min(size)
    for kind in rng.integers(4, size=rng.integers(1, 5) * is_drawn):
        start, opacity = rng.random(2) * size, int(rng.integers(150, 256))
        angle = rng.uniform(0, 2 * np.pi)
        along, across = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        if kind == 0:
            lines = ("".join(rng.choice(CHARACTERS, 10)) for _ in range(rng.integers(1, 4)))
            font = ImageFont.load_default(max(6, scale * rng.uniform(0.025, 0.06)))
            pen.text(tuple(start), "\n".join(lines), opacity, font)
        elif kind == 1:
            for tick in start + np.arange(-10, 11)[:, None] * along * scale * rng.uniform(
                0.02, 0.05
            ):
                pen.line([*tick, *(tick + across * scale * 0.04)], opacity, 1 + scale // 300)
        elif kind == 2:
            for arm in np.array([along, across]) * scale * 0.02:
                pen.line([*(start - arm), *(start + arm)], opacity, 1 + scale // 300)
        else:
            steps = np.linspace(-1, 1, 16)[:, None]
            curve = start + scale * (0.4 * steps * along + rng.normal(0, 0.15) * steps**2 * across)
            pen.line(curve.ravel().tolist(), opacity, int(rng.integers(1, 3)))
    return np.asarray(canvas).T
