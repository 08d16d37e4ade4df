"""Swin Link: a Swin Transformer, bridged to a LinkNet decoder.

Zhang, Zhao, Shuai and Wu, "Ultrasound thyroid nodule segmentation method based on multi-layer
feature fusion", 2024. docs/swin_link.md lists the departures from the paper, with their reasons.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from hybridseg.networks.blocks.arguments import require_choice
from hybridseg.networks.blocks.conv_norm import build_conv_norm, build_up_conv_norm
from hybridseg.networks.blocks.encoders import (
    CNNEncoder,
    GoogLeNetEncoder,
    PretrainedSpec,
    SwinEncoder,
)
from hybridseg.networks.blocks.shapes import require_size
from hybridseg.networks.swin_variants import (
    CNNS,
    ENCODERS,
    GOOGLENET,
    STAGE_OUTPUT_SUFFIX,
    WINDOW_SIZES,
    get_swin_model_name,
)
from hybridseg.networks.variants import Variants, VariantTable

VARIANTS: Variants = {name: {"encoder": name} for name in ENCODERS}
DEFAULT_VARIANT = "S"
HEAD_WIDTH = 32
FOREGROUND_PRIOR = 0.1  # The foreground probability that an untrained network predicts.


class SwinLink(nn.Module):
    """With `bridge_stride=2`, the defaults are the paper's best network: Swin-S at 224×224.

    Args:
        in_channels: the channel count of the input.
        num_classes: including the background. Two classes share one logit, for a sigmoid.
        encoder: `T`, `S`, `B` or `L`, or a CNN of the paper's ablation study; see `ENCODERS`.
            `T+` to `L+` are not in the paper: their bridges take the output of each stage.
        image_size: the input size, a square of 224, 384 or 448.
        bridges: False removes the three one-way feature bridging units (OFU).
        drop_path: the stochastic depth rate of a Swin encoder.
        bridge_stride: 2 is the paper's bridge, which downsamples and is added to a decoder block's
            input. With 1, it keeps the size and is added to the block's output.

    Example:
        >>> import torch
        >>> SwinLink(**VARIANTS["T"])(torch.zeros(1, 3, 224, 224)).shape
        torch.Size([1, 1, 224, 224])
    """

    def __init__(
        self,
        in_channels: int = 3,
        num_classes: int = 2,
        encoder: str | None = None,
        image_size: Sequence[int] | None = None,
        bridges: bool = True,
        drop_path: float = 0.1,
        bridge_stride: int = 1,
    ) -> None:
        super().__init__()
        encoder = encoder or VARIANTS[DEFAULT_VARIANT]["encoder"]
        require_choice("encoder", encoder, ENCODERS)
        if bridge_stride not in (1, 2):
            raise ValueError(f"bridge_stride must be 1 or 2, not {bridge_stride}")
        self.size, sizes = list(image_size or (224, 224)), [[size, size] for size in WINDOW_SIZES]
        if self.size not in sizes:
            raise ValueError(f"the size must be one of {', '.join(map(str, sizes))}: {self.size}")
        self.encoder: CNNEncoder | GoogLeNetEncoder | SwinEncoder
        if encoder == GOOGLENET:
            self.encoder = GoogLeNetEncoder(in_channels)
        elif encoder in CNNS:
            self.encoder = CNNEncoder(CNNS[encoder], in_channels, (4, 8, 16, 32))
        else:
            size = self.size[0]
            source, use_stage_outputs = (
                get_swin_model_name(encoder, size),
                encoder.endswith(STAGE_OUTPUT_SUFFIX),
            )
            self.encoder = SwinEncoder(
                source, in_channels, size, WINDOW_SIZES[size], drop_path, use_stage_outputs
            )
        widths: Sequence[int] = self.encoder.widths[::-1]
        self.centre = build_conv_norm(widths[0], widths[0], 3)
        self.levels = nn.ModuleList(
            DecoderLevel(*channels, bridges, bridge_stride) for channels in pairwise(widths)
        )
        classifier = nn.ConvTranspose2d(HEAD_WIDTH, 1 if num_classes == 2 else num_classes, 2, 2)
        self.head = nn.Sequential(
            build_up_conv_norm(widths[-1], HEAD_WIDTH),
            build_conv_norm(HEAD_WIDTH, HEAD_WIDTH, 3),
            classifier,
        )
        assert classifier.bias is not None
        nn.init.normal_(classifier.weight, std=0.01)
        nn.init.constant_(
            classifier.bias, math.log(FOREGROUND_PRIOR / (1 - FOREGROUND_PRIOR) / (num_classes - 1))
        )
        if num_classes > 2:
            nn.init.zeros_(classifier.bias[:1])

    def forward(self, x: Tensor) -> Tensor:
        require_size(x, self.size)
        maps = self.encoder(x)
        x = self.centre(maps.pop())
        for level in self.levels:
            x = level(x, maps.pop())
        return self.head(x)

    def get_pretrained_specs(self) -> list[PretrainedSpec]:
        """Return the module that ImageNet weights initialize: the encoder."""
        return self.encoder.get_pretrained_specs()

    @staticmethod
    def get_variant_table(arguments: Mapping[str, Any]) -> VariantTable:
        """Return the named sizes, which are the same for all constructor `arguments`."""
        return VariantTable(VARIANTS, DEFAULT_VARIANT)


class DecoderLevel(nn.Module):
    """LinkNet's decoder block, plus the encoder's tokens of its output size if `has_bridge`."""

    def __init__(
        self, in_channels: int, out_channels: int, has_bridge: bool, bridge_stride: int
    ) -> None:
        super().__init__()
        self.is_downsampling = bridge_stride == 2
        width = in_channels if self.is_downsampling else out_channels
        self.bridge = build_conv_norm(out_channels, width, 3, bridge_stride) if has_bridge else None
        self.block = nn.Sequential(
            build_conv_norm(in_channels, in_channels // 4, 1),
            build_up_conv_norm(in_channels // 4, in_channels // 4),
            build_conv_norm(in_channels // 4, out_channels, 1),
        )

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        if self.bridge is None:
            return self.block(x)
        if self.is_downsampling:
            return self.block(x + self.bridge(tokens))
        return self.block(x) + self.bridge(tokens)
