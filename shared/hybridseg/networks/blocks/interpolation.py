"""Layers that resize 2D feature maps."""

from torch import Tensor, nn
from torch.nn import functional as F


class BilinearResize(nn.Module):
    """Resize a batch to the `size` that each call gives, as [height, width]."""

    def forward(self, x: Tensor, size: list[int]) -> Tensor:
        return F.interpolate(x, size, mode="bilinear")


class DoublingConv(nn.Conv2d):
    """Bilinear upsampling by 2, then a 3×3 convolution with replicate padding.

    Args:
        in_channels: the channel count of the input.
        out_channels: the channel count of the output.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=2.0, mode="bilinear")
        return F.conv2d(F.pad(x, [1, 1, 1, 1], mode="replicate"), self.weight, self.bias)
