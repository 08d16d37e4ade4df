"""A transformer branch of DouTransNet. timm is imported only when one is built."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hybridseg.networks.blocks.encoders import PretrainedSpec, State
from hybridseg.networks.blocks.interpolation import BilinearResize

VIT = "vit_base_patch16_224.augreg_in21k"
WIDTH, HEADS, VIT_LAYERS = 768, 12, 12
STRIDE = 8  # The output stride of the map that is split into patches.

build_layer_norm: Any = partial(nn.LayerNorm, eps=1e-6)


class ViTBranch(nn.Module):
    """Embeds the patches of a feature map, and returns a ViT's output tokens as a map.

    Args:
        channels: the channel count of the feature map.
        image_size: the input size of the network.
        patch_size: the approximate size of a patch, in input pixels.
        layers: the number of transformer layers.
        dropout: the probability after the embedding and in the MLPs.
    """

    def __init__(
        self, channels: int, image_size: list[int], patch_size: int, layers: int, dropout: float
    ) -> None:
        super().__init__()
        kernel_size = math.ceil(patch_size / STRIDE)
        self.grid = [max(1, round(size / patch_size)) for size in image_size]
        self.map_size = [kernel_size * size for size in self.grid]
        self.resize = BilinearResize()
        self.embed = nn.Conv2d(channels, WIDTH, kernel_size, kernel_size)
        # The convolution of the position embedding, which is initially zero.
        self.spread = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)
        for parameter in self.spread.parameters():
            nn.init.zeros_(parameter)
        self.dropout = nn.Dropout(dropout)
        self.vit = ViTLayers(math.prod(self.grid), layers, dropout)
        self.norm = build_layer_norm(WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        positions = self._to_map(self.vit.pos_embed)
        patches = self.embed(self.resize(x, self.map_size)) + (positions + self.spread(positions))
        tokens = self.dropout(patches.permute(0, 2, 3, 1).flatten(1, 2))
        return self._to_map(self.norm(self.vit.blocks(tokens)))

    def _to_map(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(1, self.grid).permute(0, 3, 1, 2)

    def get_pretrained_spec(self) -> PretrainedSpec:
        """Return the spec for ViT's first layers, as its later ones take no patch embeddings."""
        return PretrainedSpec(VIT, self.vit, partial(resize_position_embedding, grid=self.grid))


def resize_position_embedding(state: State, grid: list[int]) -> State:
    """Return a ViT's `state` with the position embedding of its patches resized to `grid`."""
    from timm.layers import resample_abs_pos_embed

    if "pos_embed" not in state:
        return state
    positions = state["pos_embed"][:, 1:]  # The first position is the class token's.
    return state | {"pos_embed": resample_abs_pos_embed(positions, grid, None, 0)}


class ViTLayers(nn.Module):
    """A position embedding for `token_count` tokens and `layers` blocks, named as in timm's ViT."""

    def __init__(self, token_count: int, layers: int, dropout: float) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, token_count, WIDTH))
        blocks: list[Any] = [
            Block(WIDTH, HEADS, qkv_bias=True, proj_drop=dropout, norm_layer=build_layer_norm)
            for _ in range(layers)
        ]
        for block in blocks:
            block.attn.proj_drop.p = 0.0  # TransUNet has dropout only in the MLP.
        self.blocks = nn.Sequential(*blocks)
