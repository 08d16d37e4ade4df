"""TransUNet (Chen et al., 2021), the baseline of DouTransNet's paper, on timm's R50+ViT-B/16."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.networks.blocks.conv_norm import build_conv_norm
from hybridseg.networks.blocks.encoders import PretrainedSpec, get_stem_channels, repeat_gray
from hybridseg.networks.blocks.shapes import require_size
from hybridseg.networks.blocks.vit_branch import VIT_LAYERS, WIDTH, resize_position_embedding

HYBRID_VIT = "vit_base_r50_s16_224.orig_in21k"
STRIDE = 16
DECODER_WIDTHS = (512, 256, 128, 64, 16)
SKIP_WIDTHS = (512, 256, 64, 0)  # At strides 8, 4 and 2. The full resolution has no skip.


class TransUNet(nn.Module):
    """A ResNet with GroupNorm and a ViT, and a cascade of bilinear upsampling blocks.

    Args:
        in_channels: the channel count of the input.
        num_classes: including the background.
        image_size: the input size, two multiples of 16. None is 224×224.
        layers: the number of transformer layers.
        skips: False removes the skip connections, which gives the baseline R50-ViT.

    Example:
        >>> TransUNet(image_size=(32, 48), layers=1)(torch.zeros(2, 1, 32, 48)).shape
        torch.Size([2, 9, 32, 48])
    """

    def __init__(
        self,
        in_channels: int = 1,
        num_classes: int = 9,
        image_size: Sequence[int] | None = None,
        layers: int = VIT_LAYERS,
        skips: bool = True,
    ) -> None:
        import timm

        super().__init__()
        self.size, self.has_skips = list(image_size or (224, 224)), skips
        if len(self.size) != 2 or any(size < STRIDE or size % STRIDE for size in self.size):
            raise ValueError(f"the size must be two multiples of {STRIDE}, not {self.size}")
        if not 0 < layers <= VIT_LAYERS:
            raise ValueError(f"layers must be from 1 to {VIT_LAYERS}, not {layers}")
        self.grid = [size // STRIDE for size in self.size]
        self.vit: Any = timm.create_model(
            HYBRID_VIT,
            in_chans=get_stem_channels(in_channels),
            num_classes=0,
            img_size=tuple(self.size),
            depth=layers,
            class_token=False,
            global_pool="",
        )
        self.project = build_conv_norm(WIDTH, DECODER_WIDTHS[0], 3)
        widths = zip(DECODER_WIDTHS, SKIP_WIDTHS, DECODER_WIDTHS[1:], strict=False)
        self.levels = nn.ModuleList(
            nn.Sequential(
                build_conv_norm(in_width + skips * skip_width, width, 3),
                build_conv_norm(width, width, 3),
            )
            for in_width, skip_width, width in widths
        )
        self.head = nn.Conv2d(DECODER_WIDTHS[-1], num_classes, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        require_size(x, self.size)
        maps = self._compute_resnet_maps(repeat_gray(x))
        tokens = self.vit.patch_embed.proj(maps.pop()).flatten(2).mT + self.vit.pos_embed
        x = self.project(self.vit.norm(self.vit.blocks(tokens)).mT.unflatten(2, self.grid))
        for level in self.levels:
            x = F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=True)
            x = level(torch.cat([x, maps.pop()], 1) if self.has_skips and maps else x)
        return self.head(x)

    def get_pretrained_specs(self) -> list[PretrainedSpec]:
        """Return the module that ImageNet weights initialize: the ResNet and the ViT."""
        convert = partial(resize_position_embedding, grid=self.grid)
        return [PretrainedSpec(HYBRID_VIT, self.vit, convert)]

    def _compute_resnet_maps(self, x: Tensor) -> list[Tensor]:
        """Return the maps at strides 2, 4, 8 and 16."""
        resnet = self.vit.patch_embed.backbone
        maps = [resnet.stem.norm(resnet.stem.conv(x))]
        x = resnet.stem.pool(maps[0])
        for stage in resnet.stages:
            x = stage(x)
            maps.append(x)
        return maps
