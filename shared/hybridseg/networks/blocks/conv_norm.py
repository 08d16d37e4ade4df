"""A convolution with BatchNorm and ReLU, as an `nn.Sequential` that inference can fuse."""

from torch import nn


def build_conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1
) -> nn.Sequential:
    """Return a padded convolution of odd `kernel_size`, BatchNorm and ReLU."""
    padding = kernel_size // 2
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def build_up_conv_norm(in_channels: int, out_channels: int) -> nn.Sequential:
    """Return a transposed 3×3 convolution that doubles the spatial size, BatchNorm and ReLU."""
    convolution = nn.ConvTranspose2d(in_channels, out_channels, 3, 2, 1, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
