"""Contrast-limited adaptive histogram equalization (CLAHE) inside a mask."""

import torch
from torch import Tensor
from torch.nn import functional as F

BINS = 256


def apply_clahe(image: Tensor, inside: Tensor, clip: float = 2.0, tiles: int = 8) -> Tensor:
    """Equalize a 2D image with values from 0 to 1, counting only the pixels ``inside``.

    A histogram bin is capped at ``clip`` times its tile's mean bin. The libraries' versions count
    every pixel, so that a black background changes the contrast of the retina next to it.
    """
    x, y = ((torch.arange(size) + 0.5) / size for size in image.shape)
    tile = (x * tiles).long()[:, None] * tiles + (y * tiles).long()
    level = (image * BINS).long().clamp(0, BINS - 1)
    counts = torch.bincount(
        (tile * BINS + level).flatten(), inside.flatten().float(), tiles**2 * BINS
    )
    counts = counts.view(tiles, tiles, BINS) + 1e-3  # An empty tile maps each level to itself.
    histograms = (counts / counts.sum(2, keepdim=True)).clamp(max=clip / BINS)
    histograms += (1 - histograms.sum(2, keepdim=True)) / BINS
    curves = histograms.cumsum(2) - histograms / 2

    # One trilinear look-up blends the four nearest tiles' curves, between levels too.
    grid = torch.stack(torch.broadcast_tensors(image, y[None], x[:, None]), 2) * 2 - 1
    blended = F.grid_sample(
        curves[None, None], grid[None, None], padding_mode="border", align_corners=False
    )
    return blended[0, 0, 0]
