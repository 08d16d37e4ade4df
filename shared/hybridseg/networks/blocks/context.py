"""The context modules that replace DeTrans in the comparisons of CoTr's paper."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.networks.blocks.detrans import build_position_encoding, compute_voxel_centers
from hybridseg.networks.blocks.norms import InstanceNorm

DILATIONS = (2, 4, 8)
GRID_SIZES = (1, 2, 3, 6)


class ParallelBranches(nn.Module):
    """Concatenate a map with the resized outputs of `branches`, and project back to `width`."""

    def __init__(self, width: int, branches: list[nn.Module], branch_width: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)
        projection = nn.Conv3d(width + len(branches) * branch_width, width, 1, bias=False)
        self.mix = nn.Sequential(projection, InstanceNorm(width), nn.LeakyReLU())

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        x = maps[0]
        outputs = [x]
        for branch in self.branches:
            outputs.append(F.interpolate(branch(x), x.shape[2:], mode="trilinear"))
        return [self.mix(torch.cat(outputs, 1))]


def _build_pooling_branch(width: int, grid_size: int) -> nn.Module:
    """Return a branch without a norm, which would zero a grid of one voxel."""
    pool = nn.AdaptiveAvgPool3d(grid_size)
    return nn.Sequential(pool, nn.Conv3d(width, width // 4, 1), nn.LeakyReLU())


def build_atrous_pyramid(width: int) -> nn.Module:
    """Return ASPP (Chen et al., 2017) for `width` channels: dilated convolutions and a mean."""
    dilated = [
        nn.Sequential(
            nn.Conv3d(width, width // 4, 3, padding=dilation, dilation=dilation, bias=False),
            InstanceNorm(width // 4),
            nn.LeakyReLU(),
        )
        for dilation in DILATIONS
    ]
    return ParallelBranches(width, [*dilated, _build_pooling_branch(width, 1)], width // 4)


def build_pooled_pyramid(width: int) -> nn.Module:
    """Return pyramid pooling (Zhao et al., 2017) for `width` channels."""
    return ParallelBranches(
        width, [_build_pooling_branch(width, grid_size) for grid_size in GRID_SIZES], width // 4
    )


class NonLocal(nn.Module):
    """Embedded Gaussian attention between all voxels (Wang et al., 2018), at half of `width`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(width, 3 * (width // 2))
        self.join = nn.Linear(width // 2, width)

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        x = maps[0].movedim(1, -1)
        query, key, value = self.embed(x.flatten(1, 3)[:, None]).chunk(3, -1)
        context = self.join(F.scaled_dot_product_attention(query, key, value))
        return [(x + context.view(x.shape)).movedim(-1, 1)]


class DenseTransformer(nn.Module):
    """ViT layers with attention between all voxels, as in the paper's 3D TransUNet.

    Args:
        width: the channel count of the map, a multiple of 6 and of `heads`.
        layers: the number of transformer layers.
        heads: the number of attention heads.
        dropout: the probability after the attention, and within and after the MLP.
    """

    def __init__(self, width: int, layers: int, heads: int, dropout: float) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        if width % 6 or width % heads:
            raise ValueError(f"the width must be a multiple of 6 and of {heads} heads, not {width}")
        blocks = (Block(width, heads, qkv_bias=True, proj_drop=dropout) for _ in range(layers))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        x = maps[0].movedim(1, -1)
        positions = build_position_encoding(compute_voxel_centers(maps[0]), x.shape[-1])
        tokens = self.layers(x.flatten(1, 3) + positions.to(x.dtype))
        return [tokens.view(x.shape).movedim(-1, 1)]
