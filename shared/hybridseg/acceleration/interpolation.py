"""Linear interpolation as a matrix product, whose gradient is much faster than `interpolate`'s."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hybridseg.networks.blocks.interpolation import BilinearResize, DoublingConv


def build_resize_matrix(input_size: int, output_size: int, device: torch.device) -> Tensor:
    """Return the (`output_size`, `input_size`) matrix of linear interpolation along one axis."""
    identity = torch.eye(input_size, device=device)
    return F.interpolate(identity[None], [output_size], mode="linear")[0].T


class FastBilinearResize(BilinearResize):
    """Two matrix products on a channels-last batch."""

    def forward(self, x: Tensor, size: list[int]) -> Tensor:
        batch, channels, height, width = x.shape
        if [height, width] == size:
            return x
        row_matrix = build_resize_matrix(height, size[0], x.device).to(x.dtype)
        column_matrix = build_resize_matrix(width, size[1], x.device).to(x.dtype)
        rows = x.permute(0, 2, 3, 1).reshape(batch * height, width, channels)
        rows = column_matrix.expand(batch * height, -1, -1).bmm(rows).view(batch, height, -1)
        resized = row_matrix.expand(batch, -1, -1).bmm(rows)
        return resized.view(batch, size[0], size[1], channels).permute(0, 3, 1, 2)


class FastDoublingConv(DoublingConv):
    """A sub-pixel convolution, which never allocates the upsampled map, the network's largest.

    The four output pixels of an input pixel depend only on its 3×3 neighborhood, so they are four
    convolutions of the input.
    """

    taps: Tensor

    def register_constants(self) -> None:
        """Register the interpolation weights, as a buffer outside the state dict."""
        matrix = build_resize_matrix(3, 6, torch.device("cpu"))
        taps = torch.stack([matrix[1:4], matrix[2:5]]).to(self.weight)
        self.register_buffer("taps", taps, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        kernels = torch.einsum("ocuv,pui,qvj->opqcij", self.weight, self.taps, self.taps)
        padded = F.pad(x, [1, 1, 1, 1], mode="replicate")
        subpixels = F.conv2d(padded, kernels.flatten(0, 2), self.bias.repeat_interleave(4))
        return F.pixel_shuffle(subpixels, 2)
