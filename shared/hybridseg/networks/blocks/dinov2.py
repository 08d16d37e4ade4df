"""DINOv2's ViT-S (Oquab et al., 2023) as an encoder. timm is imported only when one is built."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.networks.blocks.encoders import PretrainedSpec, State, get_stem_channels, repeat_gray
from hybridseg.networks.blocks.vit_branch import build_layer_norm

WIDTH, HEADS, LAYERS = 384, 6, 12
PATCH_SIZE = 16  # The weights' kernels of 14 are resampled, so that all strides are powers of 2.
TABLE_SIZE = 16  # The position embedding's grid, which is interpolated for other inputs.
OUTPUT_INTERVAL = 3


class DINOv2Encoder(nn.Module):
    """Returns one map at a stride of 16: the normalized tokens of every third layer.

    Args:
        source: timm's name for the weights.
        in_channels: the channel count of the input.
    """

    def __init__(self, source: str, in_channels: int) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.source, self.table_size, self.interval = source, TABLE_SIZE, OUTPUT_INTERVAL
        self.widths = [WIDTH * LAYERS // OUTPUT_INTERVAL]
        embedding = nn.Conv2d(get_stem_channels(in_channels), WIDTH, PATCH_SIZE, PATCH_SIZE)
        self.patch_embed = nn.ModuleDict({"proj": embedding})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + TABLE_SIZE**2, WIDTH))
        options: dict[str, Any] = {"init_values": 0.1, "norm_layer": build_layer_norm}
        self.blocks = nn.ModuleList(
            Block(WIDTH, HEADS, qkv_bias=True, **options) for _ in range(LAYERS)
        )
        self.norm = build_layer_norm(WIDTH)

    def forward(self, x: Tensor) -> list[Tensor]:
        patches = self.patch_embed["proj"](repeat_gray(x))
        grid = list(patches.shape[2:])
        table = self.pos_embed[:, 1:].unflatten(1, [self.table_size] * 2).permute(0, 3, 1, 2)
        patches = patches + F.interpolate(table, grid, mode="bicubic")
        class_token = (self.cls_token + self.pos_embed[:, :1]).expand(x.shape[0], -1, -1)
        tokens = torch.cat([class_token, patches.permute(0, 2, 3, 1).flatten(1, 2)], 1)
        outputs: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            tokens = block(tokens)
            if (index + 1) % self.interval == 0:
                outputs.append(self.norm(tokens[:, 1:]))
        return [torch.cat(outputs, 2).unflatten(1, grid).permute(0, 3, 1, 2)]

    def get_pretrained_specs(self) -> list[PretrainedSpec]:
        from timm.layers import resample_abs_pos_embed, resample_patch_embed

        def convert(state: State) -> State:
            if not {"pos_embed", kernel := "patch_embed.proj.weight"} <= state.keys():
                return state
            return state | {
                "pos_embed": resample_abs_pos_embed(state["pos_embed"].float(), [TABLE_SIZE] * 2),
                kernel: resample_patch_embed(state[kernel].float(), [PATCH_SIZE] * 2),
            }

        return [PretrainedSpec(self.source, self, convert)]
