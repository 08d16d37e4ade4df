"""Fast forms of DouTransNet's layers, for channels-last batches."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hybridseg.networks.doutransnet import DecoderLevel, MultiKernelPooling


class FastMultiKernelPooling(MultiKernelPooling):
    """Convolves before pooling, which commutes, so each grid averages one channel and not all."""

    def forward(self, x: Tensor) -> Tensor:
        squeezed, maps = self.squeeze(x).float(), [x]
        for index, grid_size in enumerate(self.grid_sizes):
            pooled = F.adaptive_avg_pool2d(squeezed[:, index : index + 1], grid_size)
            maps.append(F.interpolate(pooled, list(x.shape[2:]), mode="bilinear").to(x.dtype))
        pixels = torch.cat([feature_map.permute(0, 2, 3, 1) for feature_map in maps], 3)
        return self.fuse(pixels.permute(0, 3, 1, 2))


class FastDecoderLevel(DecoderLevel):
    """Adds two maps of equal size before resizing, which saves one resize."""

    def forward(self, x: Tensor, context: Tensor, skip: Tensor) -> Tensor:
        if self.lend is None or x.shape[2] != context.shape[2]:
            return super().forward(x, context, skip)
        x = self.resize(x + self.lend(context), list(skip.shape[2:]))
        return self.convolutions(torch.cat([x, skip], 1))
