"""CoTr: a CNN encoder, a deformable transformer and a CNN decoder.

Xie et al., "CoTr: Efficiently Bridging CNN and Transformer for 3D Medical Image Segmentation",
MICCAI 2021. docs/cotr.md lists the departures from the paper, with their reasons.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.networks.blocks.arguments import require_choice
from hybridseg.networks.blocks.context import (
    DenseTransformer,
    NonLocal,
    build_atrous_pyramid,
    build_pooled_pyramid,
)
from hybridseg.networks.blocks.detrans import DeTrans
from hybridseg.networks.blocks.norms import InstanceNorm
from hybridseg.networks.blocks.shapes import require_shape
from hybridseg.networks.variants import Variants, VariantTable

VARIANTS: Variants = {
    "tiny": {"widths": [16, 48, 96], "depths": [3, 3, 2], "layers": 2},
    "small": {"widths": [32, 64, 96], "depths": [3, 3, 2], "layers": 2},
    "small-deep": {"widths": [32, 64, 96], "depths": [3, 3, 2], "layers": 6},
    "medium": {"widths": [32, 96, 192], "depths": [3, 3, 2], "layers": 6},
    "CoTr-star": {"widths": [64, 192, 384], "depths": [1, 1, 1], "layers": 6},  # The paper's CoTr*.
    "CoTr-dagger": {"widths": [64, 192, 384], "depths": [2, 2, 2], "layers": 6},  # CoTr†.
    "CoTr": {"widths": [64, 192, 384], "depths": [3, 3, 2], "layers": 6},
}
DEFAULT_VARIANT = "CoTr"
MULTIPLES = (8, 16, 16)
"""The total stride along each axis, of which the input size must be a multiple."""
ABLATION_CONTEXTS: dict[str, Callable[[int], nn.Module]] = {
    "aspp": build_atrous_pyramid,
    "pyramid_pooling": build_pooled_pyramid,
    "non_local": NonLocal,
    "none": lambda width: IdentityContext(),
}
CONTEXTS = ("detrans", *ABLATION_CONTEXTS, "transformer")
NEGATIVE_SLOPES = {"leaky_relu": 0.01, "relu": 0.0}


def _build_conv_norm(
    in_channels: int, width: int, kernel_size: int, stride: int = 1
) -> list[nn.Module]:
    return [
        nn.Conv3d(in_channels, width, kernel_size, stride, kernel_size // 2, bias=False),
        InstanceNorm(width),
    ]


def _build_activation(slope: float) -> nn.Module:
    return nn.LeakyReLU(slope, inplace=True) if slope else nn.ReLU(inplace=True)


class EncoderBlock(nn.Module):
    """A residual block of one convolution, which downsamples by `stride`."""

    def __init__(self, in_channels: int, width: int, stride: int, slope: float) -> None:
        super().__init__()
        self.slope = slope
        self.main = nn.Sequential(*_build_conv_norm(in_channels, width, 3, stride))
        self.shortcut = nn.Sequential(
            *(_build_conv_norm(in_channels, width, 1, stride) if stride > 1 else [])
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu_(self.main(x).add_(self.shortcut(x)), self.slope)


class ConvEncoder(nn.Module):
    """Returns the maps of the stem and of three stages, which have `depths` blocks."""

    def __init__(
        self, in_channels: int, widths: Sequence[int], depths: Sequence[int], slope: float
    ) -> None:
        super().__init__()
        stem = nn.Conv3d(in_channels, widths[0], 7, (1, 2, 2), 3, bias=False)
        self.stages = nn.ModuleList(
            [nn.Sequential(stem, InstanceNorm(widths[0]), _build_activation(slope))]
        )
        for in_width, width, depth in zip(widths, widths[1:], depths, strict=False):
            blocks = (EncoderBlock(width, width, 1, slope) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(EncoderBlock(in_width, width, 2, slope), *blocks))

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps


class PatchEncoder(nn.Module):
    """Replaces the CNN by linear patch embeddings, at the strides of its last two stages."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        sizes = (4, 8, 8), MULTIPLES
        self.grids = nn.ModuleList(nn.Conv3d(in_channels, width, size, size) for size in sizes)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [embed(x) for embed in self.grids]


class IdentityContext(nn.Module):
    """Replaces DeTrans in the ablation without a context module."""

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return maps


class DecoderLevel(nn.Module):
    """Upsample to `width` channels, add the skip connection, and apply a residual block."""

    def __init__(self, in_channels: int, width: int, slope: float) -> None:
        super().__init__()
        self.up = nn.ConvTranspose3d(in_channels, width, 2, 2, bias=False)
        self.block = nn.Sequential(
            *_build_conv_norm(width, width, 3),
            _build_activation(slope),
            *_build_conv_norm(width, width, 3),
            _build_activation(slope),
        )

    def forward(self, x: Tensor, skip: Tensor | None) -> Tensor:
        x = self.up(x)
        if skip is not None:
            x = x.add_(skip)
        return self.block(x) + x


class CoTr(nn.Module):
    """Takes (D, H, W) volumes whose slices are about twice as far apart as their pixels, or more.

    The defaults are the official code's. None selects the default, and a bundle has it until it is
    planned.

    Args:
        in_channels: the channel count of the input.
        num_classes: including the background.
        widths: the channel counts of the stem, of stage 1, and of stages 2 and 3.
        depths: the number of blocks in each stage.
        layers: the number of DeTrans layers.
        heads: the number of attention heads.
        points: the number of sampling points for each head and level.
        dropout: the probability in DeTrans.
        multi_scale: DeTrans takes stages 2 and 3. Otherwise it takes only stage 3.
        context: `detrans`, or a replacement on stage 3: `aspp`, `pyramid_pooling`, `non_local`,
            `none`, or `transformer`, which gives the paper's 3D TransUNet.
        cnn_encoder: if False, DeTrans takes patch embeddings, and the fine levels have no skips.
        activation: of the encoder and decoder: `leaky_relu`, or the `relu` of the paper's text.
        positions_once: add positions to DeTrans's input, as in the paper's text, rather than to
            the queries of every layer.

    Example:
        >>> import torch
        >>> CoTr(num_classes=3, **VARIANTS["tiny"])(torch.zeros(1, 1, 16, 32, 32)).shape
        torch.Size([1, 3, 16, 32, 32])
    """

    def __init__(
        self,
        in_channels: int = 1,
        num_classes: int = 12,
        widths: Sequence[int] | None = None,
        depths: Sequence[int] | None = None,
        layers: int | None = None,
        heads: int = 6,
        points: int = 4,
        dropout: float = 0.1,
        multi_scale: bool = True,
        context: str = "detrans",
        cnn_encoder: bool = True,
        activation: str = "leaky_relu",
        positions_once: bool = False,
    ) -> None:
        super().__init__()
        default = VARIANTS[DEFAULT_VARIANT]
        widths, depths = widths or default["widths"], depths or default["depths"]
        layers = default["layers"] if layers is None else layers
        _validate_arguments(
            widths, depths, context, activation, layers=layers, heads=heads, points=points
        )
        channels, slope = [*widths, widths[-1]], NEGATIVE_SLOPES[activation]
        self.multiples = list(MULTIPLES)
        self.levels = 2 if multi_scale and context == "detrans" else 1
        contexts = ABLATION_CONTEXTS | {
            "detrans": lambda width: DeTrans(
                width, self.levels, layers, heads, points, dropout, positions_once
            ),
            "transformer": lambda width: DenseTransformer(width, layers, heads, dropout),
        }
        self.encoder = (
            ConvEncoder(in_channels, channels, depths, slope)
            if cnn_encoder
            else PatchEncoder(in_channels, channels[3])
        )
        self.context = contexts[context](channels[3])
        self.decoder = nn.ModuleList(
            DecoderLevel(channels[n + 1], channels[n], slope) for n in (2, 1, 0)
        )
        self.auxiliary = nn.ModuleList(nn.Conv3d(channels[n], num_classes, 1) for n in (2, 1, 0))
        self.head = nn.Conv3d(channels[0], num_classes, 1)
        for module in self.modules():
            if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._classify(self._decode(x)[-1])

    def scales(self, x: Tensor) -> list[Tensor]:
        """Return logits for the batch `x` at four scales, finest first, for deep supervision."""
        maps = self._decode(x)
        auxiliary_logits = [head(level) for head, level in zip(self.auxiliary, maps, strict=True)]
        return [self._classify(maps[-1]), *reversed(auxiliary_logits)]

    @staticmethod
    def get_variant_table(arguments: Mapping[str, Any]) -> VariantTable:
        """Return the named sizes, which are the same for all constructor `arguments`."""
        return VariantTable(VARIANTS, DEFAULT_VARIANT)

    def _decode(self, x: Tensor) -> list[Tensor]:
        """Return the output of each decoder level, coarsest first."""
        require_shape(x, self.multiples)
        skips = self.encoder(x)
        skips = skips[: -self.levels] + self.context(skips[-self.levels :])
        maps = [skips.pop()]
        for level in self.decoder:
            maps.append(level(maps[-1], skips.pop() if len(skips) > 0 else None))
        return maps[1:]

    def _classify(self, x: Tensor) -> Tensor:
        return self.head(F.interpolate(x, scale_factor=[1.0, 2.0, 2.0], mode="trilinear"))


def _validate_arguments(
    widths: Sequence[int], depths: Sequence[int], context: str, activation: str, **counts: int
) -> None:
    for name, values in (("widths", widths), ("depths", depths)):
        if len(values) != 3 or min(values) < 1:
            raise ValueError(f"{name} must be 3 numbers from 1, not {list(values)}")
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"{name} must be at least 1, not {count}")
    require_choice("context", context, CONTEXTS)
    require_choice("activation", activation, NEGATIVE_SLOPES)
