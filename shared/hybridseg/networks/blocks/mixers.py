"""Token mixers for WNet's transformer blocks, in two or three dimensions."""

import torch
from monai.networks.layers import Conv
from torch import Tensor, nn
from torch.nn import functional as F

DEPTHWISE_KERNEL_SIZE = 11
HEAD_WIDTH = 32


class PoolMixer(nn.Module):
    """PoolFormer's mixer: an average pool of size 3 that excludes padding, minus the input."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return F.avg_pool2d(x, 3, 1, 1, count_include_pad=False) - x
        # avg_pool3d rejects an unpadded size under 3, and has no 16-bit kernel on a CPU.
        padding = [1] * 6
        values = x.to(torch.promote_types(x.dtype, torch.float32))
        mean = F.avg_pool3d(F.pad(values, padding), 3, 1)
        inside_fraction = F.avg_pool3d(F.pad(torch.ones_like(values[:1, :1]), padding), 3, 1)
        return (mean / inside_fraction - values).to(x.dtype)


def build_depthwise_mixer(spatial_dims: int, width: int) -> nn.Module:
    """Return a depthwise convolution of `width` channels, of size 11 along each axis."""
    return Conv[Conv.CONV, spatial_dims](
        width, width, DEPTHWISE_KERNEL_SIZE, padding=DEPTHWISE_KERNEL_SIZE // 2, groups=width
    )


class EfficientAttention(nn.Module):
    """Multi-head attention with spatially reduced keys and values, as in SegFormer.

    Args:
        width: the channel count.
        reduction: the factor by which keys and values are downsampled along each axis.
    """

    def __init__(self, width: int, reduction: list[int]) -> None:
        super().__init__()
        self.heads = max(h for h in range(1, max(width // HEAD_WIDTH, 1) + 1) if width % h == 0)
        convolution = Conv[Conv.CONV, len(reduction)]
        self.reduce = convolution(width, width, reduction, reduction, groups=width)
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.join = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        tokens, reduced = x.flatten(2).mT, self.norm(self.reduce(x).flatten(2).mT)
        attended = F.scaled_dot_product_attention(
            self._split_heads(self.query(tokens)),
            self._split_heads(self.key(reduced)),
            self._split_heads(self.value(reduced)),
        )
        return self.join(attended.transpose(1, 2).flatten(2)).mT.reshape(x.shape)

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(2, (self.heads, -1)).transpose(1, 2)
