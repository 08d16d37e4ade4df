"""Encoders from timm and torchvision, and their ImageNet weights. Nothing here downloads.

Each library is imported only when an encoder is built, so that importing a network stays fast.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

State = dict[str, Tensor]

RGB_CHANNELS = 3
# The first layer of each stage, and the first after the last stage.
GOOGLENET_BOUNDARIES = ("conv1", "maxpool2", "maxpool3", "maxpool4", "avgpool")


class PretrainedSpec(NamedTuple):
    """A module whose state dict is a subset of an ImageNet model's."""

    source: str
    """timm's name for the weights."""
    module: nn.Module
    convert: Callable[[State], State] = dict
    """Resizes the tensors of `source` to the shapes of `module`."""


def get_stem_channels(in_channels: int) -> int:
    """Return the stem's channel count for `in_channels`. Grayscale uses ImageNet's RGB kernels."""
    return RGB_CHANNELS if in_channels == 1 else in_channels


def repeat_gray(x: Tensor) -> Tensor:
    """Return the batch `x` with three channels if it has one, and otherwise unchanged."""
    if x.shape[1] > 1:
        return x
    return x.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


class CNNEncoder(nn.Module):
    """Returns a convolutional model's feature maps, and has no layers beyond the last of them.

    Args:
        source: timm's name for the model and its weights.
        in_channels: the channel count of the input.
        strides: the output stride of each map.
    """

    def __init__(self, source: str, in_channels: int, strides: Sequence[int]) -> None:
        import timm

        super().__init__()
        build: Callable[..., Any] = partial(
            timm.create_model, source, features_only=True, in_chans=get_stem_channels(in_channels)
        )
        with torch.device("meta"):
            available_strides = build().feature_info.reduction()
        levels = [available_strides.index(stride) for stride in strides]
        self.source, self.model = source, build(out_indices=levels)
        self.widths: list[int] = self.model.feature_info.channels()

    def forward(self, x: Tensor) -> list[Tensor]:
        return self.model(repeat_gray(x))

    def get_pretrained_specs(self) -> list[PretrainedSpec]:
        return [PretrainedSpec(self.source, self.model)]


class GoogLeNetEncoder(nn.Module):
    """Returns the maps of torchvision's GoogLeNet at strides 4 to 32. It has no ImageNet weights.

    Args:
        in_channels: the channel count of the input.
    """

    def __init__(self, in_channels: int) -> None:
        from torchvision.models import GoogLeNet

        super().__init__()
        model = GoogLeNet(aux_logits=False, init_weights=False)
        model.conv1.conv = nn.Conv2d(get_stem_channels(in_channels), 64, 7, 2, 3, bias=False)
        layers = list(model.children())
        bounds = [layers.index(model.get_submodule(name)) for name in GOOGLENET_BOUNDARIES]
        self.stages = nn.ModuleList(nn.Sequential(*layers[a:b]) for a, b in pairwise(bounds))
        self.widths = [192, 480, 832, 1024]

    def forward(self, x: Tensor) -> list[Tensor]:
        x, maps = repeat_gray(x), []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps

    def get_pretrained_specs(self) -> list[PretrainedSpec]:
        return []


class SwinEncoder(nn.Module):
    """Returns the inputs of a Swin Transformer's first three stages, and the output of the last.

    Args:
        source: timm's name for the model and its weights.
        in_channels: the channel count of the input.
        size: the height and width of the input.
        window_size: the size of an attention window, in tokens.
        drop_path: the stochastic depth rate.
        use_stage_outputs: return the normalized output of every stage instead.
    """

    def __init__(
        self,
        source: str,
        in_channels: int,
        size: int,
        window_size: int,
        drop_path: float,
        use_stage_outputs: bool,
    ) -> None:
        import timm

        super().__init__()
        self.source, self.use_stage_outputs = source, use_stage_outputs
        model: Any = timm.create_model(
            source,
            in_chans=get_stem_channels(in_channels),
            num_classes=0,
            img_size=size,
            window_size=window_size,
            drop_path_rate=drop_path,
        )
        self.model = model
        self.widths: list[int] = [stage["num_chs"] for stage in model.feature_info]

    def forward(self, x: Tensor) -> list[Tensor]:
        tokens, maps = self.model.patch_embed(repeat_gray(x)), []
        for stage in self.model.layers:
            stage_input = stage.downsample(tokens)
            tokens = stage.blocks(stage_input)
            if self.use_stage_outputs:
                maps.append(F.layer_norm(tokens, [tokens.shape[-1]]))
            else:
                maps.append(stage_input)
        maps[-1] = self.model.norm(tokens)
        return [tokens.permute(0, 3, 1, 2) for tokens in maps]

    def get_pretrained_specs(self) -> list[PretrainedSpec]:
        from timm.models import swin_transformer

        def convert(state: State) -> State:
            return swin_transformer.checkpoint_filter_fn(state, self.model)

        return [PretrainedSpec(self.source, self.model, convert)]
