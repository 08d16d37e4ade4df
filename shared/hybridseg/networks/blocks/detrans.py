"""DeTrans, CoTr's transformer: multi-scale deformable self-attention over 3D maps."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MLP_RATIO = 4


class DeTrans(nn.Module):
    """Transforms a list of maps jointly, and returns them in their input shapes.

    Args:
        width: the channel count of every map, a multiple of 6 and of `heads`.
        levels: the number of maps.
        layers: the number of transformer layers.
        heads: the number of attention heads.
        points: the number of sampling points for each head and level.
        dropout: the probability after the attention, and within and after the MLP.
        positions_once: add the position encoding to the input tokens, as the paper does, rather
            than to the queries of every layer, as the official code does.
    """

    def __init__(
        self,
        width: int,
        levels: int,
        layers: int,
        heads: int,
        points: int,
        dropout: float,
        positions_once: bool = False,
    ) -> None:
        super().__init__()
        self.positions_once = positions_once
        if width % 6 or width % heads:
            raise ValueError(f"DeTrans's width must be a multiple of 6 and of {heads} heads")
        self.level_embedding = nn.Parameter(torch.randn(levels, width))
        self.layers = nn.ModuleList(
            DeTransLayer(width, heads, levels, points, dropout) for _ in range(layers)
        )

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        shapes = [list(level.shape[2:]) for level in maps]
        x = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], 1)
        coordinates = [compute_voxel_centers(level) for level in maps]
        positions = torch.cat(
            [
                build_position_encoding(axes, x.shape[2]) + self.level_embedding[level]
                for level, axes in enumerate(coordinates)
            ]
        ).to(x.dtype)
        normalized = torch.cat(
            [torch.stack(torch.meshgrid(axes, indexing="ij")).flatten(1) for axes in coordinates], 1
        )
        scaled = [torch.stack([normalized[a] * shape[a] for a in range(3)]) for shape in shapes]
        reference_points = torch.stack(scaled, 1) - 0.5
        if self.positions_once:
            x, positions = x + positions, torch.zeros_like(positions)
        for layer in self.layers:
            x = layer(x, positions, reference_points, shapes)
        levels = x.split([d * h * w for d, h, w in shapes], 1)
        return [levels[n].unflatten(1, shape).movedim(-1, 1) for n, shape in enumerate(shapes)]


class DeTransLayer(nn.Module):
    """A post-norm transformer layer with deformable attention. `DeTrans` gives the arguments."""

    def __init__(self, width: int, heads: int, levels: int, points: int, dropout: float) -> None:
        super().__init__()
        self.attention = DeformableAttention(width, heads, levels, points)
        fc1, fc2 = nn.Linear(width, MLP_RATIO * width), nn.Linear(MLP_RATIO * width, width)
        self.mlp = nn.Sequential(fc1, nn.GELU(), nn.Dropout(dropout), fc2)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.drop = nn.Dropout(dropout)
        for layer in (fc1, fc2):
            nn.init.xavier_uniform_(layer.weight)

    def forward(
        self, x: Tensor, positions: Tensor, reference_points: Tensor, shapes: list[list[int]]
    ) -> Tensor:
        x = self.norm1(x + self.drop(self.attention(x + positions, x, reference_points, shapes)))
        return self.norm2(x + self.drop(self.mlp(x)))


class DeformableAttention(nn.Module):
    """Each query and head samples `points` learned locations in each of `levels` maps."""

    def __init__(self, width: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.heads, self.points = heads, points
        self.offsets = nn.Linear(width, 3 * levels * points * heads)
        self.weights = nn.Linear(width, levels * points * heads)
        self.values, self.join = nn.Linear(width, width), nn.Linear(width, width)
        for layer in (self.values, self.join):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        for tensor in (self.offsets.weight, *self.weights.parameters()):
            nn.init.zeros_(tensor)
        # Initially each head has one direction, along which its points are one voxel apart.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin() * angles.cos(), angles.sin() ** 2])
        distances = torch.arange(1, points + 1)[:, None]
        offsets = (directions / directions.abs().amax(0))[:, None, None] * distances
        self.offsets.bias.data.copy_(offsets.expand(-1, levels, -1, -1).flatten())

    def forward(
        self, queries: Tensor, tokens: Tensor, reference_points: Tensor, shapes: list[list[int]]
    ) -> Tensor:
        """Return the attention output, as (batch, token, width).

        Args:
            queries: `tokens` plus their position encoding.
            tokens: (batch, token, width), the flattened voxels of each level in order.
            reference_points: (3, level, token), each token's (d, h, w) in each level's voxels.
            shapes: the (D, H, W) of each level.
        """
        batch, count, width = tokens.shape
        levels, dtype = len(shapes), reference_points.dtype
        offsets = self.offsets(queries).view(batch, count, 3, levels, self.points, self.heads)
        offsets = offsets.permute(2, 3, 4, 0, 1, 5).contiguous()
        locations = offsets + reference_points[:, :, None, None, :, None]
        scores = self.weights(queries).view(batch, count, -1, self.heads).movedim(2, 0)
        weights = scores.contiguous().to(dtype).softmax(0).chunk(levels)
        values = self.values(tokens).split([d * h * w for d, h, w in shapes], 1)
        total = tokens.new_zeros(())
        for level, shape in enumerate(shapes):
            maps = values[level].unflatten(1, shape).unflatten(-1, [self.heads, -1])
            total = total + self._sample(maps, locations[:, level], weights[level])
        return self.join(total.view(batch, count, width))

    def _sample(self, values: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        return sample_with_grid(values, locations, weights)


def sample_with_grid(values: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Return each query's and head's weighted sum of trilinear samples, with zero padding.

    Args:
        values: (batch, D, H, W, head, channel).
        locations: (3, point, batch, query, head), as (d, h, w). Integers are voxel centers.
        weights: (point, batch, query, head).

    Returns:
        (batch, query, head, channel).
    """
    points, batch, queries, heads = weights.shape
    axes = [(2 * locations[axis] + 1) / values.shape[1 + axis] - 1 for axis in [2, 1, 0]]
    grid = torch.stack(axes, -1).permute(1, 3, 0, 2, 4).reshape(-1, 1, points, queries, 3)
    maps = values.permute(0, 4, 5, 1, 2, 3).flatten(0, 1).to(locations.dtype).contiguous()
    samples = F.grid_sample(maps, grid, align_corners=False)[:, :, 0]
    sums = (samples * weights.permute(1, 3, 0, 2).flatten(0, 1)[:, None]).sum(2)
    return sums.unflatten(0, [batch, heads]).permute(0, 3, 1, 2).contiguous().to(values.dtype)


def compute_voxel_centers(x: Tensor) -> list[Tensor]:
    """Return the voxel centers along each spatial axis of the batch `x`, between 0 and 1."""
    dtype = torch.promote_types(x.dtype, torch.float32)  # bf16 is too coarse for coordinates.
    return [(torch.arange(size, dtype=dtype, device=x.device) + 0.5) / size for size in x.shape[2:]]


def build_position_encoding(coordinates: list[Tensor], width: int) -> Tensor:
    """Return the sinusoidal encoding of a grid, as (voxel, `width`).

    Each axis has a third of the channels, in pairs of the sine and cosine of one frequency.

    Args:
        coordinates: the voxel centers along each of the three axes, between 0 and 1.
        width: the channel count, a multiple of 6.
    """
    pairs = torch.arange(width // 6, dtype=coordinates[0].dtype, device=coordinates[0].device)
    frequencies = 2 * math.pi * 10000.0 ** (-pairs / (width // 6))
    angles = [axis[:, None] * frequencies for axis in coordinates]
    d, h, w = [torch.stack([angle.sin(), angle.cos()], 2).flatten(1) for angle in angles]
    return torch.cat(torch.broadcast_tensors(d[:, None, None], h[:, None], w), 3).flatten(0, 2)
