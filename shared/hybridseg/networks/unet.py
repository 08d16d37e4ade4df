"""The U-Net of `auto_segmentation`: a residual or a pretrained encoder, and a light decoder."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.networks.blocks.dinov2 import DINOv2Encoder
from hybridseg.networks.blocks.encoders import CNNEncoder, PretrainedSpec
from hybridseg.networks.blocks.norms import InstanceNorm
from hybridseg.networks.blocks.shapes import require_shape
from hybridseg.networks.variants import Variants, VariantTable


class Backbone(NamedTuple):
    """A pretrained 2D encoder."""

    source: str
    """timm's name for the model and its weights."""
    strides: tuple[int, ...]
    """The output stride of each map that it returns."""


SCRATCH = "scratch"
BACKBONES = {
    "dinov2_small": Backbone("vit_small_patch14_dinov2.lvd142m", (16,)),
    "convnext_pico": Backbone("convnext_pico.d1_in1k", (4, 8, 16, 32)),
    "convnext_tiny": Backbone("convnext_tiny.in12k_ft_in1k", (4, 8, 16, 32)),
    "resnet34": Backbone("resnet34.a1_in1k", (2, 4, 8, 16, 32)),
}
VARIANTS: Variants = {
    "tiny": {"backbone": SCRATCH, "widths": [8, 16, 32, 64, 96, 96]},
    "small": {"backbone": SCRATCH, "widths": [16, 32, 64, 96, 128, 128]},
    "medium": {"backbone": SCRATCH, "widths": [24, 48, 96, 160, 224, 224]},
    "large": {"backbone": SCRATCH, "widths": [32, 64, 128, 256, 320, 320]},
    **{name: {"backbone": name, "widths": [16, 32, 64, 128, 128]} for name in BACKBONES},
}
DEFAULT_VARIANT = "small"
FINE_LEVELS = 2  # These have no residual block, and no kernel across thick slices.
AUXILIARY_HEADS = 2
BACKGROUND_BIAS = 2.0  # The initial log-odds of the background against each class.


def get_backbone_strides(backbone: str, dims: int = 2) -> list[list[int]]:
    """Return the strides between the levels of a U-Net on `backbone`, whose first has stride 2."""
    level_count = BACKBONES[backbone].strides[-1].bit_length() - 1
    return [[1] * (dims - 2) + [2, 2] for _ in range(level_count - 1)]


class UNet(nn.Module):
    """Maps 2D images or volumes to logits of the same size.

    With a pretrained backbone, the first level has half the resolution, and only the levels that
    are finer than the backbone's maps have an encoder of their own. In a volume, the backbone takes
    each slice alone, and the decoder joins neighboring slices.

    Args:
        in_channels: the channel count of the input.
        num_classes: including the background. Two classes share one logit.
        backbone: `scratch`, or one of the `BACKBONES`.
        widths: the channel count of each level. Any beyond the levels of `strides` are unused.
        strides: the downsampling between levels, whose length is the number of spatial dimensions.

    Example:
        >>> UNet(num_classes=3, strides=[[1, 2, 2], [2, 2, 2]])(torch.zeros(1, 1, 4, 8, 8)).shape
        torch.Size([1, 3, 4, 8, 8])
    """

    def __init__(
        self,
        in_channels: int = 3,
        num_classes: int = 2,
        backbone: str | None = None,
        widths: Sequence[int] | None = None,
        strides: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__()
        backbone = backbone or SCRATCH
        if backbone not in (choices := (SCRATCH, *BACKBONES)):
            raise ValueError(f"backbone must be one of {', '.join(choices)}, not {backbone}")
        dims = len(strides[0]) if strides else 2
        widths = widths or VARIANTS.get(backbone, VARIANTS[DEFAULT_VARIANT])["widths"]
        steps = _list_level_strides(backbone, strides, dims)
        if len(widths) < len(steps):
            raise ValueError(f"widths needs {len(steps)} values for these strides, not {widths}")
        kernels = _list_kernels(steps)
        self.multiples: list[int] = np.prod(steps, 0).tolist()
        self.encoder = _build_backbone(backbone, in_channels)
        map_widths = self.encoder.widths if self.encoder else []
        stage_count = len(steps) - len(map_widths)
        self.stages = nn.ModuleList(
            _build_stage([in_channels, *widths][n], widths[n], kernels[n], steps[n], n)
            for n in range(stage_count)
        )
        self.projections = nn.ModuleList(
            _build_convolution(map_width, widths[level], [1] * dims)
            for level, map_width in enumerate(map_widths, stage_count)
        )
        self.decoder = nn.ModuleList(
            DecoderLevel(widths[level + 1], widths[level], kernels[level], steps[level + 1])
            for level in reversed(range(len(steps) - 1))
        )
        self.head, *auxiliary = (
            _build_head(widths[level], num_classes, dims)
            for level in range(max(1, min(1 + AUXILIARY_HEADS, len(steps) - 1)))
        )
        self.auxiliary = nn.ModuleList(auxiliary)

    def forward(self, x: Tensor) -> Tensor:
        return self._classify(self._decode(x)[-1], x)

    def scales(self, x: Tensor) -> list[Tensor]:
        """Return logits for the batch `x` at up to three scales, finest first."""
        finest, *coarser = reversed(self._decode(x))
        auxiliary = (head(level) for head, level in zip(self.auxiliary, coarser, strict=False))
        return [self._classify(finest, x), *auxiliary]

    def get_pretrained_specs(self) -> list[PretrainedSpec]:
        """Return the module that pretrained weights initialize, if there is one."""
        return self.encoder.get_pretrained_specs() if self.encoder else []

    @staticmethod
    def get_variant_table(arguments: Mapping[str, Any]) -> VariantTable:
        """Return the named sizes, which are the same for all constructor `arguments`."""
        return VariantTable(VARIANTS, DEFAULT_VARIANT)

    def _decode(self, x: Tensor) -> list[Tensor]:
        """Return the coarsest map of the encoder, and then the output of each decoder level."""
        require_shape(x, self.multiples)
        skips = [x]
        for stage in self.stages:
            skips.append(stage(skips[-1]))
        if self.encoder is not None:
            slices = x if x.ndim == 4 else x.transpose(1, 2).flatten(0, 1)
            features = self.encoder(slices)
            for index, project in enumerate(self.projections):
                level = features[index]
                if x.ndim == 5:
                    level = level.unflatten(0, [x.shape[0], -1]).transpose(1, 2)
                skips.append(project(level))
        maps = [skips.pop()]
        for decode in self.decoder:
            maps.append(decode(maps[-1], skips.pop()))
        return maps

    def _classify(self, features: Tensor, x: Tensor) -> Tensor:
        logits = self.head(features)
        if self.encoder is None:
            return logits
        mode = "bilinear" if x.ndim == 4 else "trilinear"
        return F.interpolate(logits, x.shape[2:], mode=mode)


class ResidualBlock(nn.Module):
    """Two convolutions of `width` channels, added to their input."""

    def __init__(self, width: int, kernel: Sequence[int]) -> None:
        super().__init__()
        first, second = (_build_convolution(width, width, kernel) for _ in range(2))
        self.main = nn.Sequential(*first, *second[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + x)


class DecoderLevel(nn.Module):
    """Upsample by `stride` to `width` channels, add the skip connection, and convolve once."""

    def __init__(self, in_channels: int, width: int, kernel: Sequence[int], stride: Any) -> None:
        super().__init__()
        transposed = nn.ConvTranspose2d if len(kernel) == 2 else nn.ConvTranspose3d
        self.up = transposed(in_channels, width, stride, stride, bias=False)
        self.convolution = _build_convolution(width, width, kernel)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.convolution(self.up(x) + skip)


def _list_level_strides(
    backbone: str, strides: Sequence[Sequence[int]] | None, dims: int
) -> list[list[int]]:
    """Return each level's stride against the level before it, or for the first, the input."""
    strides = [list(stride) for stride in strides or ()]
    if dims not in (2, 3) or any(len(stride) != dims for stride in strides):
        raise ValueError(f"strides needs 2 or 3 values at every level, not {strides}")
    if backbone == SCRATCH:
        return [[1] * dims, *(strides or [[2, 2]] * 4)]
    if strides not in ([], required := get_backbone_strides(backbone, dims)):
        raise ValueError(f"strides must be {required} for {backbone}, not {strides}")
    return [required[0], *required]


def _list_kernels(strides: list[list[int]]) -> list[list[int]]:
    """Return each level's kernel. Fine levels have 1 along an axis that they do not downsample."""
    is_downsampled = np.cumprod([*strides[1:], strides[-1]], 0) > 1
    is_downsampled[FINE_LEVELS:] = is_downsampled[:, -2:] = True
    return np.where(is_downsampled, 3, 1).tolist()


def _build_backbone(backbone: str, in_channels: int) -> DINOv2Encoder | CNNEncoder | None:
    if backbone == SCRATCH:
        return None
    source, strides = BACKBONES[backbone]
    if len(strides) == 1:
        return DINOv2Encoder(source, in_channels)
    return CNNEncoder(source, in_channels, strides)


def _build_convolution(in_channels: int, width: int, kernel: Any, stride: Any = 1) -> nn.Sequential:
    """Return a convolution, a norm and ReLU. Batches of volumes are too small for BatchNorm."""
    padding: Any = [size // 2 for size in kernel]
    convolution, norm = (
        (nn.Conv2d, nn.BatchNorm2d) if len(kernel) == 2 else (nn.Conv3d, InstanceNorm)
    )
    return nn.Sequential(
        convolution(in_channels, width, kernel, stride, padding, bias=False),
        norm(width),
        nn.ReLU(inplace=True),
    )


def _build_stage(
    in_channels: int, width: int, kernel: list[int], stride: list[int], level: int
) -> nn.Sequential:
    first = _build_convolution(in_channels, width, kernel, stride)
    if level < FINE_LEVELS:
        return nn.Sequential(*first, *_build_convolution(width, width, kernel))
    return nn.Sequential(*first, ResidualBlock(width, kernel))


def _build_head(width: int, num_classes: int, dims: int) -> nn.Module:
    head = (nn.Conv2d if dims == 2 else nn.Conv3d)(width, 1 if num_classes == 2 else num_classes, 1)
    assert head.bias is not None
    with torch.no_grad():
        head.bias[1 - num_classes :] = -BACKGROUND_BIAS
    return head
