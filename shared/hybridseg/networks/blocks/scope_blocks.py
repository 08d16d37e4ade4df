"""The local and global scope blocks of nnWNet's paper, in two or three dimensions."""

from monai.networks.layers import Conv, Norm
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.networks.blocks.norms import InstanceNorm, SampleNorm

NORMS = ("batch", "instance")


def build_conv(
    dims: int, in_channels: int, width: int, kernel_size: int, **options: object
) -> nn.Module:
    """Return a padded convolution of odd `kernel_size`. `options` go to its constructor."""
    return Conv[Conv.CONV, dims](
        in_channels, width, kernel_size, padding=kernel_size // 2, **options
    )


def _build_conv_norm(
    dims: int, in_channels: int, width: int, kernel_size: int, norm: str, **options: object
) -> list[nn.Module]:
    return [
        build_conv(dims, in_channels, width, kernel_size, **options),
        Norm[Norm.BATCH, dims](width) if norm == "batch" else InstanceNorm(width),
    ]


def build_conv_unit(
    dims: int, in_channels: int, width: int, norm: str = "batch", **options: object
) -> list[nn.Module]:
    """Return a convolution of size 3 with `options`, one of `NORMS`, and GELU."""
    return [*_build_conv_norm(dims, in_channels, width, 3, norm, **options), nn.GELU()]


def build_up_unit(
    in_channels: int, width: int, stride: tuple[int, ...], norm: str = "batch"
) -> list[nn.Module]:
    """Return linear upsampling by `stride`, and a convolution unit."""
    dims = len(stride)
    resize = nn.Upsample(None, stride, "bilinear" if dims == 2 else "trilinear", align_corners=True)
    return [resize, *build_conv_unit(dims, in_channels, width, norm, bias=False)]


class LocalBlock(nn.Module):
    """The local scope block: a residual pair of convolutions."""

    def __init__(self, dims: int, in_channels: int, width: int, norm: str = "batch") -> None:
        super().__init__()
        self.main = nn.Sequential(
            *build_conv_unit(dims, in_channels, width, norm),
            *_build_conv_norm(dims, width, width, 3, norm),
        )
        self.shortcut = nn.Sequential(
            *(_build_conv_norm(dims, in_channels, width, 1, norm) if in_channels != width else [])
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.main(x) + self.shortcut(x))


class GlobalBlock(nn.Module):
    """The global scope bridge: a convolution, then a transformer block around `mixer`."""

    def __init__(self, dims: int, in_channels: int, width: int, mixer: nn.Module) -> None:
        super().__init__()
        self.embed = build_conv(dims, in_channels, width, 3)
        self.mix = nn.Sequential(SampleNorm(width), mixer)
        self.mlp = nn.Sequential(
            SampleNorm(width),
            build_conv(dims, width, 4 * width, 1),
            nn.GELU(),
            build_conv(dims, 4 * width, width, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        x = x + self.mix(x)
        return x + self.mlp(x)


def initialize_weights(module: nn.Module) -> None:
    """Give `module` He normal weights and a zero bias, if it is a convolution."""
    if isinstance(module, nn.Conv2d | nn.Conv3d):
        nn.init.kaiming_normal_(module.weight, a=0.01)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
