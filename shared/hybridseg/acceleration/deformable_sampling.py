"""Weighted sums of trilinear samples from a 3D map, as lookups in an embedding table.

`grid_sample` writes every channel of every sample to memory before they are weighted and summed.
Here a sample's eight corners are rows of a table, which `embedding_bag` sums as it reads them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def sample_with_embedding_bag(values: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Compute `hybridseg.networks.blocks.detrans.sample_with_grid`, which documents the shapes.

    Args:
        values: the map to sample.
        locations: the sampling points, in voxels.
        weights: the attention weight of each point.
    """
    points, batch, queries, heads = weights.shape
    # With a border of zeros and clamped coordinates, no corner needs an out-of-bounds mask.
    padded = F.pad(values.movedim(4, 1), [0, 0, 1, 1, 1, 1, 1, 1]).to(locations.dtype)
    depth, height, width = padded.shape[2:5]
    strides = [height * width, width, 1]
    map_indices = torch.arange(batch * heads, dtype=torch.int32, device=values.device)
    indices = map_indices.view(batch, 1, heads) * (depth * height * width)
    corner_weights, offsets = weights[None].to(locations.dtype), [0]
    for axis, size in enumerate([depth, height, width]):
        coordinates = (locations[axis] + 1).clamp(0, size - 1)
        # A NaN propagates to the result through corner_weights, but must not become an index.
        floor = coordinates.detach().nan_to_num().int().clamp(max=size - 2)
        upper_weights = corner_weights * (coordinates - floor)
        corner_weights = torch.cat([corner_weights - upper_weights, upper_weights])
        offsets = offsets + [offset + strides[axis] for offset in offsets]
        indices = indices + floor * strides[axis]

    table = padded.flatten(0, 4)
    indices, corner_weights = indices.flatten(1), corner_weights.flatten(2)
    corner_offsets = torch.tensor(offsets, dtype=torch.int32, device=values.device)
    rows = indices.T.repeat(1, len(offsets)) + corner_offsets.repeat_interleave(points)
    row_weights = corner_weights.flatten(0, 1).T.contiguous()
    if table.requires_grad:
        sums = F.embedding_bag(rows, table.detach(), mode="sum", per_sample_weights=row_weights)
        sums = _TableGradient.apply(sums, table, indices, corner_weights.detach(), offsets)
    else:
        sums = F.embedding_bag(rows, table, mode="sum", per_sample_weights=row_weights)
    return sums.view(batch, queries, heads, -1).to(values.dtype)


class _TableGradient(torch.autograd.Function):
    """The identity on `sums`, with a backward pass that computes the gradient of `table`.

    `embedding_bag` would sort all corners and add them one by one. A sample's eight corners lie at
    fixed `offsets` from the first, so one sort of `indices` serves eight lookups.
    """

    @staticmethod
    def forward(
        ctx: Any,
        sums: Tensor,
        table: Tensor,
        indices: Tensor,
        corner_weights: Tensor,
        offsets: list[int],
    ) -> Tensor:
        ctx.save_for_backward(indices, corner_weights)
        ctx.offsets, ctx.row_count = offsets, len(table)
        return sums.view_as(sums)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        indices, corner_weights = ctx.saved_tensors
        sorted_indices, order = indices.flatten().sort(stable=True)
        unique_indices, counts = sorted_indices.unique_consecutive(return_counts=True)
        rows, starts = order % len(gradient), counts.cumsum(0) - counts
        gradient, unique_indices = gradient.contiguous(), unique_indices.long()
        table_gradient = gradient.new_zeros(ctx.row_count, gradient.shape[1])
        for offset, weights in zip(ctx.offsets, corner_weights.flatten(1), strict=True):
            weights = weights.index_select(0, order)
            sums = F.embedding_bag(rows, gradient, starts, mode="sum", per_sample_weights=weights)
            table_gradient[offset:].index_add_(0, unique_indices, sums)
        return gradient, table_gradient, None, None, None
