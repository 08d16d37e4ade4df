"""Fast forms of PDA-UNet's layers, for channels-last batches."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.acceleration.interpolation import build_resize_matrix
from hybridseg.networks.pda_unet import ConcatConv, MaxPool, PyramidPooling, SpatialAttention


class FastConcatConv(ConcatConv):
    """Multiplies each map by its slice of the weights, so no concatenation is allocated."""

    def forward(self, maps: list[Tensor]) -> Tensor:  # type: ignore[override]
        assert self.bias is not None
        batch, channels, height, width = maps[0].shape
        weights = self.weight.flatten(1).T.split(channels)
        pixels = [x.permute(0, 2, 3, 1).reshape(-1, channels) for x in maps]
        total = torch.addmm(self.bias, pixels[0], weights[0])
        for index in range(1, len(maps)):
            total.addmm_(pixels[index].to(total.dtype), weights[index].to(total.dtype))
        return total.relu_().view(batch, height, width, -1).permute(0, 3, 1, 2)


class FastPyramidPooling(PyramidPooling):
    """Applies `fuse` to each branch before resizing, with which a 1×1 convolution commutes.

    Two matrix products then resize and sum all branches, so no concatenation is allocated.
    """

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        branches = cast(list[nn.Conv2d], list(self.branches))
        weights = self.fuse.weight.split([channels, *(b.out_channels for b in branches)], dim=1)
        finest = self.grid_sizes[-1]
        # If the finest grid divides the map, the coarser grids can be pooled from it.
        is_divisible = height % finest == 0 and width % finest == 0
        source = (F.adaptive_avg_pool2d(x, finest) if is_divisible else x).float()
        row_matrices = [build_resize_matrix(size, height, x.device) for size in self.grid_sizes]
        column_matrices = (
            row_matrices
            if width == height
            else [build_resize_matrix(size, width, x.device) for size in self.grid_sizes]
        )
        rows = []
        with torch.autocast("cpu", enabled=False):
            for index, branch in enumerate(branches):
                pooled = F.adaptive_avg_pool2d(source, self.grid_sizes[index]).permute(0, 2, 3, 1)
                context = _convolve_1x1(pooled, branch.weight, branch.bias).relu()
                context = _convolve_1x1(context, weights[index + 1], None)
                rows.append(column_matrices[index] @ context)
        output = F.conv2d(x, weights[0], self.fuse.bias).permute(0, 2, 3, 1).flatten(2)
        row_matrix = torch.cat(row_matrices, 1).to(output.dtype).expand(batch, -1, -1)
        output = output.baddbmm_(row_matrix, torch.cat(rows, 1).flatten(2).to(output.dtype))
        return output.relu_().view(batch, height, width, channels).permute(0, 3, 1, 2)


def _convolve_1x1(pixels: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute in fp32, which is faster than bf16 on so few `pixels`."""
    return F.linear(pixels, weight.flatten(1).float(), None if bias is None else bias.float())


class FastSpatialAttention(SpatialAttention):
    """Reduces over a trailing axis, which keeps the gradients channels-last and saves copies."""

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        # On a CPU, max has the faster backward pass, and amax in fp32 the faster forward pass.
        maximum = pixels.max(3)[0] if x.requires_grad else pixels.float().amax(3).to(x.dtype)
        statistics = torch.stack([pixels.sum(3) / x.shape[1], maximum], 3).permute(0, 3, 1, 2)
        gate = torch.sigmoid(self.conv(statistics)).permute(0, 2, 3, 1)
        return (pixels * gate).permute(0, 3, 1, 2)


class FastMaxPool(MaxPool):
    """Without gradients, skips the argmax indices, which take most of `max_pool2d`'s time."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return super().forward(x)
        rows = torch.maximum(x[:, :, ::2], x[:, :, 1::2])
        return torch.maximum(rows[:, :, :, ::2], rows[:, :, :, 1::2])
