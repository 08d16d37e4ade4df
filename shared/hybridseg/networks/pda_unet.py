"""PDA-UNet: a U-Net of dense blocks, pyramid pooling and spatial attention for retinal vessels.

Jiang, Ma and Zhu, "A lightweight retinal vessel segmentation algorithm based on UNet improved with
PSPNet" (title translated). docs/pda_unet.md lists the departures from the paper, with their
reasons.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.networks.blocks.dropblock import DropBlock
from hybridseg.networks.blocks.shapes import require_shape
from hybridseg.networks.variants import Variants, VariantTable

VARIANTS: Variants = {"PDA-UNet": {"widths": [16, 32, 64, 128]}}
DEFAULT_VARIANT = "PDA-UNet"
FOREGROUND_BIAS = -2.0  # The initial log-odds: vessels are about an eighth of the retina.


class PDAUNet(nn.Module):
    """Maps (batch, channel, x, y) tiles to logits of the same size.

    Pyramid pooling averages over the whole tile, so use the tile size of the training.

    Args:
        in_channels: 1 for the green channel.
        num_classes: including the background. Two classes share one logit, as in the paper.
        widths: the channel count of each level, finest first. None is the paper's.
        keep_prob: the fraction of features that DropBlock keeps. 1 disables it.

    Example:
        >>> PDAUNet()(torch.zeros(2, 1, 64, 64)).shape
        torch.Size([2, 1, 64, 64])
    """

    def __init__(
        self,
        in_channels: int = 1,
        num_classes: int = 2,
        widths: Sequence[int] | None = None,
        keep_prob: float = 0.75,
    ) -> None:
        super().__init__()
        widths = VARIANTS[DEFAULT_VARIANT]["widths"] if widths is None else widths
        if not widths or min(widths) < 4:
            raise ValueError(f"widths must be at least 4 at each level, not {widths}")
        self.stride = 2 ** (len(widths) - 1)
        self.pool = MaxPool()
        self.encoder = nn.ModuleList(
            _build_stage(*channels, keep_prob) for channels in pairwise([in_channels, *widths])
        )
        self.decoder = nn.ModuleList(
            DecoderStage(*channels, keep_prob) for channels in pairwise(reversed(widths))
        )
        self.head = nn.Conv2d(widths[0], 1 if num_classes == 2 else num_classes, 1)
        assert self.head.bias is not None
        self.head.bias.data[1 - num_classes :] = FOREGROUND_BIAS

    def forward(self, x: Tensor) -> Tensor:
        require_shape(x, [self.stride] * 2)
        skips: list[Tensor] = []
        for level, encode in enumerate(self.encoder):
            x = encode(self.pool(x) if level else x)
            skips.append(x)
        for level, decode in enumerate(self.decoder):
            x = decode(x, skips[-2 - level])
        return self.head(x)

    @staticmethod
    def get_variant_table(arguments: Mapping[str, Any]) -> VariantTable:
        """Return the named sizes, which are the same for all constructor `arguments`."""
        return VariantTable(VARIANTS, DEFAULT_VARIANT)


class DecoderStage(nn.Module):
    """Upsample, concatenate the skip connection, and apply attention and a stage to the result."""

    def __init__(self, in_channels: int, channels: int, keep_prob: float) -> None:
        super().__init__()
        self.up = nn.ConvTranspose2d(in_channels, channels, 2, stride=2)
        self.attention = SpatialAttention()
        self.stage = _build_stage(2 * channels, channels, keep_prob)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.stage(self.attention(torch.cat([self.up(x), skip], 1)))


class DenseBlock(nn.Module):
    """Three convolution units of width `channels`, each of which feeds all later activations."""

    def __init__(self, in_channels: int, channels: int, keep_prob: float) -> None:
        super().__init__()
        self.unit1, self.unit2, self.unit3 = (
            nn.Sequential(
                nn.Conv2d(width, channels, 3, padding=1, bias=False),
                DropBlock(keep_prob, block_size=3),
                nn.BatchNorm2d(channels),
            )
            for width in (in_channels, channels, channels)
        )
        self.reduce2 = ConcatConv(2 * channels, channels)
        self.reduce3 = ConcatConv(3 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        b1 = self.unit1(x)
        b2 = self.unit2(F.relu(b1))
        b3 = self.unit3(self.reduce2([b1, b2]))
        return self.reduce3([b1, b2, b3])


class ConcatConv(nn.Conv2d):
    """Concatenate equally shaped maps to `in_channels`, then apply a 1×1 convolution and ReLU."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 1)

    def forward(self, maps: list[Tensor]) -> Tensor:  # type: ignore[override]
        return F.relu(F.conv2d(torch.cat(maps, 1), self.weight, self.bias))


class PyramidPooling(nn.Module):
    """Fuse a map with its averages over grids of size 1, 2, 4 and 8 (Zhao et al., 2017)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.grid_sizes = [1, 2, 4, 8]
        width = channels // len(self.grid_sizes)
        self.branches = nn.ModuleList(nn.Conv2d(channels, width, 1) for _ in self.grid_sizes)
        self.fuse = nn.Conv2d(channels + width * len(self.grid_sizes), channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for index, branch in enumerate(self.branches):
            context = F.relu(branch(F.adaptive_avg_pool2d(x, self.grid_sizes[index])))
            maps.append(F.interpolate(context, x.shape[2:], mode="bilinear"))
        return F.relu(self.fuse(torch.cat(maps, 1)))


class SpatialAttention(nn.Module):
    """Gate each position by the mean and maximum of its channels."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        statistics = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
        return x * torch.sigmoid(self.conv(statistics))


class MaxPool(nn.Module):
    """2×2 max pooling of a map of even size."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 2)


def _build_stage(in_channels: int, channels: int, keep_prob: float) -> nn.Sequential:
    return nn.Sequential(DenseBlock(in_channels, channels, keep_prob), PyramidPooling(channels))
