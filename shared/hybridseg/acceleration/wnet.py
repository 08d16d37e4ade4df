"""Fast forms of WNet's layers."""

from torch import Tensor
from torch.nn import functional as F

from hybridseg.networks.blocks.mixers import PoolMixer
from hybridseg.networks.blocks.norms import SampleNorm


class FastSampleNorm(SampleNorm):
    """Treats each row of pixels as the channels of one pixel, as a CPU vectorizes along channels.

    That changes neither the statistics nor the memory of a channels-last batch.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.stride(1) != 1:
            return super().forward(x)
        pixels = x.movedim(1, -1)
        batch, width = x.shape[0], x.shape[-1]
        rows = pixels.reshape(batch, -1, 1, width * x.shape[1]).permute(0, 3, 1, 2)
        rows = F.group_norm(rows, 1, self.weight.repeat(width), self.bias.repeat(width), self.eps)
        return rows.permute(0, 2, 3, 1).reshape(pixels.shape).movedim(-1, 1)


class FastPoolMixer(PoolMixer):
    """A separable box filter, in the dtype of the input."""

    def forward(self, x: Tensor) -> Tensor:
        total = x
        for axis in range(2, x.ndim):
            total = _sum_neighbors(total, axis)
        return total.mul_(1 / 3 ** (x.ndim - 2)).sub_(x)


def _sum_neighbors(x: Tensor, axis: int) -> Tensor:
    """Return 3 times the mean over a window of size 3 along `axis`, excluding padding."""
    last = x.shape[axis] - 1
    if last == 0:
        return 3 * x
    total = x.clone()
    total.narrow(axis, 1, last).add_(x.narrow(axis, 0, last))
    total.narrow(axis, 0, last).add_(x.narrow(axis, 1, last))
    total.narrow(axis, 0, 1).mul_(1.5)
    total.narrow(axis, last, 1).mul_(1.5)
    return total
