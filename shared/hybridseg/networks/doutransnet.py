"""DouTransNet: TransUNet with two transformer branches, multi-kernel pooling and a USF decoder.

"A Two-Branch Parallel Medical Image Segmentation Model Based on TransUNet". docs/doutransnet.md
lists the departures from the paper, with their reasons.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.networks.blocks.conv_norm import build_conv_norm
from hybridseg.networks.blocks.encoders import CNNEncoder, PretrainedSpec
from hybridseg.networks.blocks.interpolation import BilinearResize, DoublingConv
from hybridseg.networks.blocks.shapes import require_size
from hybridseg.networks.blocks.vit_branch import STRIDE, VIT_LAYERS, WIDTH, ViTBranch
from hybridseg.networks.variants import Variants, VariantTable

_REDUCED_VARIANTS = {"tiny": {"layers": 1}, "small": {"layers": 2}, "medium": {"layers": 3}}
VARIANTS: dict[int, Variants] = {
    1: _REDUCED_VARIANTS | {"large": {"layers": 6}, "DouTransNet": {"layers": 12}},
    2: _REDUCED_VARIANTS | {"DouTransNet": {"layers": 6}},
}
"""By the number of branches. The paper has 12 layers in total."""
DEFAULT_VARIANT = "DouTransNet"
DEFAULT_PATCHES = (16, 14)
RESNET = "resnet50.tv_in1k"
DECODER_WIDTHS = (256, 128, 64)


class DouTransNet(nn.Module):
    """With one branch, no pooling and no USF, it approximates `TransUNet` on this encoder.

    Args:
        in_channels: the channel count of the input.
        num_classes: including the background.
        image_size: the input size, for which the position embeddings are built. None is 224×224.
        patches: the patch size of each branch, in input pixels.
        layers: the transformer layers of each branch. None is 12 divided by the branch count.
        pooling: False removes the multi-kernel pooling.
        usf: False adds no transformer features in the decoder, which gets two convolutions a level.
        dropout: the probability after the patch embedding and in the MLPs.

    Example:
        >>> DouTransNet(image_size=(32, 48), **VARIANTS[2]["tiny"])(torch.zeros(2, 1, 32, 48)).shape
        torch.Size([2, 9, 32, 48])
    """

    def __init__(
        self,
        in_channels: int = 1,
        num_classes: int = 9,
        image_size: Sequence[int] | None = None,
        patches: Sequence[int] = DEFAULT_PATCHES,
        layers: int | None = None,
        pooling: bool = True,
        usf: bool = True,
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.size = list(image_size or (224, 224))
        if len(self.size) != 2 or any(size < 2 * STRIDE or size % STRIDE for size in self.size):
            raise ValueError(f"the size must be two multiples of {STRIDE}, not {self.size}")
        if not (len(patches) in VARIANTS and all(patch >= STRIDE for patch in patches)):
            raise ValueError(f"patches must be one or two sides of {STRIDE} or more, not {patches}")
        layers = VARIANTS[len(patches)][DEFAULT_VARIANT]["layers"] if layers is None else layers
        if not 0 < layers <= VIT_LAYERS:
            raise ValueError(f"layers must be from 1 to {VIT_LAYERS}, not {layers}")
        self.resnet = CNNEncoder(RESNET, in_channels, (2, 4, 8))
        f1_width, f2_width, f3_width = self.resnet.widths
        self.narrow = build_conv_norm(f3_width, DECODER_WIDTHS[0], 1)
        self.branches = nn.ModuleList(
            ViTBranch(DECODER_WIDTHS[0], self.size, patch, layers, dropout) for patch in patches
        )
        self.resize = BilinearResize()
        self.pooling = MultiKernelPooling(WIDTH) if pooling else nn.Identity()
        self.fuse = _build_convolutions(WIDTH + DECODER_WIDTHS[0], DECODER_WIDTHS[0], usf)
        self.levels = nn.ModuleList(
            DecoderLevel(DECODER_WIDTHS[level], skip_width, DECODER_WIDTHS[level + 1], usf)
            for level, skip_width in enumerate([f2_width, f1_width])
        )
        self.head = DoublingConv(DECODER_WIDTHS[2], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        require_size(x, self.size)
        skips = self.resnet(x)
        f3 = self.narrow(skips.pop())
        size = list(f3.shape[2:])
        outputs = [self.resize(branch(f3).to(f3.dtype), size) for branch in self.branches]
        context = outputs[0] if len(outputs) == 1 else outputs[0] + outputs[1]
        x = self.fuse(torch.cat([self.pooling(context), f3], 1))
        for level in self.levels:
            x = level(x, context, skips.pop())
        return self.head(x)

    def get_pretrained_specs(self) -> list[PretrainedSpec]:
        """Return the modules that ImageNet weights initialize: the ResNet and each branch."""
        return self.resnet.get_pretrained_specs() + [
            cast(ViTBranch, branch).get_pretrained_spec() for branch in self.branches
        ]

    @staticmethod
    def get_variant_table(arguments: Mapping[str, Any]) -> VariantTable:
        """Return the named sizes for the number of `patches` in the constructor `arguments`."""
        branch_count = len(arguments.get("patches") or DEFAULT_PATCHES)
        return VariantTable(VARIANTS.get(branch_count, {}), DEFAULT_VARIANT)


class MultiKernelPooling(nn.Module):
    """Fuse a map with one channel of context from each average pool to a grid of size 2 to 5."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.grid_sizes = [2, 3, 4, 5]
        self.squeeze = nn.Conv2d(channels, len(self.grid_sizes), 1)  # One filter for each grid.
        self.fuse = nn.Conv2d(channels + len(self.grid_sizes), channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps = [x]
        for index, grid_size in enumerate(self.grid_sizes):
            context = self.squeeze(F.adaptive_avg_pool2d(x, grid_size))[:, index : index + 1]
            maps.append(F.interpolate(context, x.shape[2:], mode="bilinear"))
        return self.fuse(torch.cat(maps, 1))


class DecoderLevel(nn.Module):
    """Upsample, add the transformers' `context` if `usf`, concatenate the skip, and convolve."""

    def __init__(self, in_channels: int, skip_channels: int, out_channels: int, usf: bool) -> None:
        super().__init__()
        self.resize = BilinearResize()
        self.lend = nn.Conv2d(WIDTH, in_channels, 1) if usf else None  # Projects the context.
        self.convolutions = _build_convolutions(in_channels + skip_channels, out_channels, usf)

    def forward(self, x: Tensor, context: Tensor, skip: Tensor) -> Tensor:
        size = list(skip.shape[2:])
        x = self.resize(x, size)
        if self.lend is not None:
            x = x + self.resize(self.lend(context), size)
        return self.convolutions(torch.cat([x, skip], 1))


def _build_convolutions(in_channels: int, out_channels: int, usf: bool) -> nn.Sequential:
    first = build_conv_norm(in_channels, out_channels, 3)
    return first if usf else nn.Sequential(first, build_conv_norm(out_channels, out_channels, 3))
