"""The U-Nets of Table 8 in nnWNet's paper, which arrange WNet's two blocks in other ways."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hybridseg.networks.blocks.arguments import require_choice
from hybridseg.networks.blocks.mixers import PoolMixer
from hybridseg.networks.blocks.scope_blocks import (
    GlobalBlock,
    LocalBlock,
    build_conv,
    build_conv_unit,
    build_up_unit,
    initialize_weights,
)
from hybridseg.networks.blocks.shapes import require_shape
from hybridseg.networks.wnet import LEVELS, resolve_levels

ARRANGEMENTS = ("convolution", "transformer", "series", "parallel")


class HybridUNet(nn.Module):
    """A five-level U-Net with WNet's stem, resampling layers and deep supervision.

    Args:
        spatial_dims: 2 or 3.
        in_channels: the channel count of the input.
        num_classes: including the background.
        widths: as in `WNet`.
        strides: as in `WNet`.
        encoder: the blocks of each level: a local block (`convolution`), a global block
            (`transformer`), the first and then the second (`series`), or both on the same input,
            fused before the next resampling (`parallel`).
        decoder: the same for the decoder. None is the arrangement of `encoder`.

    Example:
        >>> HybridUNet(2, widths=[4] * 5, encoder="series")(torch.zeros(2, 1, 32, 48)).shape
        torch.Size([2, 2, 32, 48])
    """

    def __init__(
        self,
        spatial_dims: int = 3,
        in_channels: int = 1,
        num_classes: int = 2,
        widths: Sequence[int] | None = None,
        strides: Sequence[Sequence[int]] | None = None,
        encoder: str = "convolution",
        decoder: str | None = None,
    ) -> None:
        super().__init__()
        dims, decoder = spatial_dims, decoder or encoder
        widths, level_strides = resolve_levels(dims, widths, strides)
        require_choice("encoder", encoder, ARRANGEMENTS)
        require_choice("decoder", decoder, ARRANGEMENTS)
        self.multiples = [math.prod(factors) for factors in zip(*level_strides, strict=True)]
        entry_units = [build_conv_unit(dims, in_channels, widths[0])] + [
            build_conv_unit(dims, widths[n], widths[n + 1], stride=stride, bias=False)
            for n, stride in enumerate(level_strides)
        ]
        self.encoder = nn.ModuleList(
            nn.Sequential(*unit, _build_blocks(encoder, dims, width, width))
            for unit, width in zip(entry_units, widths, strict=True)
        )
        decoder_levels = range(LEVELS - 2, -1, -1)
        self.decoder = nn.ModuleList(
            DecoderLevel(widths[n + 1], widths[n], level_strides[n], decoder)
            for n in decoder_levels
        )
        self.auxiliary = nn.ModuleList(
            build_conv(dims, widths[n + 1], num_classes, 1) for n in decoder_levels
        )
        self.head = build_conv(dims, widths[0], num_classes, 1)
        self.apply(initialize_weights)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self._decode(x)[-1])

    def scales(self, x: Tensor) -> list[Tensor]:
        """Return logits for the batch `x` at five scales, finest first, for deep supervision."""
        heads = [*self.auxiliary, self.head]
        return [head(maps) for head, maps in zip(heads, self._decode(x), strict=True)][::-1]

    def _decode(self, x: Tensor) -> list[Tensor]:
        """Return the last feature map of each level, coarsest first."""
        require_shape(x, self.multiples)
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        maps = [skips.pop()]
        for level in self.decoder:
            maps.append(level(maps[-1], skips.pop()))
        return maps


class DecoderLevel(nn.Module):
    """Upsample by `stride`, concatenate the skip connection, and apply `arrangement`."""

    def __init__(
        self, in_channels: int, width: int, stride: tuple[int, ...], arrangement: str
    ) -> None:
        super().__init__()
        self.up = nn.Sequential(*build_up_unit(in_channels, width, stride))
        self.blocks = _build_blocks(arrangement, len(stride), 2 * width, width)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.blocks(torch.cat([self.up(x), skip], 1))


class ParallelBlocks(nn.Module):
    """A local and a global block on one input, concatenated and projected to `width`."""

    def __init__(self, dims: int, in_channels: int, width: int) -> None:
        super().__init__()
        self.local_block = LocalBlock(dims, in_channels, width)
        self.global_block = GlobalBlock(dims, in_channels, width, PoolMixer())
        self.fuse = build_conv(dims, 2 * width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.fuse(torch.cat([self.local_block(x), self.global_block(x)], 1))


def _build_blocks(arrangement: str, dims: int, in_channels: int, width: int) -> nn.Module:
    if arrangement == "parallel":
        return ParallelBlocks(dims, in_channels, width)
    if arrangement == "transformer":
        return GlobalBlock(dims, in_channels, width, PoolMixer())
    local_block = LocalBlock(dims, in_channels, width)
    if arrangement == "series":
        return nn.Sequential(local_block, GlobalBlock(dims, width, width, PoolMixer()))
    return local_block
