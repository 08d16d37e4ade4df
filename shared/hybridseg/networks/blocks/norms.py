"""Normalization layers."""

import torch
from torch import Tensor, nn


class InstanceNorm(nn.Module):
    """Affine instance normalization.

    Unlike `nn.InstanceNorm3d`, it accepts a map of one voxel, which CoTr's smallest input produces.

    Args:
        channels: the channel count of the input.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.eps = 1e-5

    def forward(self, x: Tensor) -> Tensor:
        return torch.instance_norm(x, self.weight, self.bias, None, None, True, 0.0, self.eps, True)


class SampleNorm(nn.GroupNorm):
    """GroupNorm with one group: normalize each sample, then scale and shift each channel.

    Args:
        channels: the channel count of the input.
    """

    def __init__(self, channels: int) -> None:
        super().__init__(1, channels)
