"""Sliding windows with mirroring, in two or three dimensions."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, Literal

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.inference.accumulator import WindowAccumulator
from hybridseg.inference.fused import FusedNetwork


def get_mirror_passes(axes: Sequence[int] | None, passes: int | None = None) -> list[list[int]]:
    """Return up to ``passes`` combinations of ``axes`` to flip: none first, and all second."""
    axes = list(axes or [])
    counts = [0, *range(len(axes), 0, -1)]
    return [list(subset) for count in counts for subset in combinations(axes, count)][:passes]


class WindowInferer(Inferer):
    """MONAI's Gaussian sliding window, with mirrored passes and a fused network.

    Args:
        roi_size: the window, which should be the patch that the network was trained on. With two
            axes, it processes a volume slice by slice along its first axis.
        overlap: the fraction of a window that overlaps the next one.
        mirrors: for each pass over a window, the spatial axes to flip. Logits are averaged.
        precision: ``auto``, ``bf16``, ``fp16`` or ``fp32``.
        padding: the fill value for an image smaller than the window. None is the image's minimum,
            and ``edge`` repeats the outermost voxels.
        margin: None runs every window. Otherwise a first pass tiles the image with no overlap or
            mirrors, and windows of air share one prediction. A window and its mirrors are then
            added only if, near its centre, the background's logit margin is below this.
        accelerate: fold BatchNorm into the convolutions, and call oneDNN directly on x86.
    """

    def __init__(
        self,
        roi_size: Sequence[int] | None,
        overlap: float = 0.25,
        mirrors: Sequence[Sequence[int]] = ((),),
        precision: str = "auto",
        padding: float | Literal["edge"] | None = None,
        margin: float | None = None,
        accelerate: bool = True,
    ) -> None:
        self.roi_size = tuple(roi_size or ())  # A bundle has none until it is planned.
        if not 0 <= overlap < 1:
            raise ValueError(f"overlap must be at least 0 and below 1, not {overlap}")
        if not mirrors or not all(
            0 <= axis < len(self.roi_size) for axes in mirrors for axis in axes
        ):
            raise ValueError(f"mirrors must list the axes of each pass, like [[], [0]]: {mirrors}")
        if margin is not None and not (isinstance(margin, int | float) and margin >= 0):
            raise ValueError(f"margin must be at least 0, or None, not {margin}")
        if not (padding in (None, "edge") or isinstance(padding, int | float)):
            raise ValueError(f"padding must be a number, edge or None, not {padding}")
        self.overlap, self.margin = overlap, margin
        self.mirrors = [[axis + 2 for axis in axes] for axes in mirrors]
        self.precision, self.padding, self.accelerate = precision, padding, accelerate

    def freeze(self, network: nn.Module) -> FusedNetwork:
        """Return ``network`` fused. Call this once for many images, or each call fuses it again."""
        if isinstance(network, FusedNetwork):
            return network
        return FusedNetwork(network, self.precision, self.accelerate)

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        fused, logits = self.freeze(network), torch.empty(0)
        for index, image in enumerate(inputs):
            offset = 0
            for slab in self.iterate_slabs(image, fused):
                if index == offset == 0:
                    logits = slab.new_empty(len(inputs), len(slab), *image.shape[1:])
                logits[index, :, offset : offset + slab.shape[1]] = slab
                offset += slab.shape[1]
        return logits

    @torch.no_grad()
    def iterate_slabs(
        self, image: Tensor, network: nn.Module, class_count: int = 2
    ) -> Iterator[Tensor]:
        """Yield the logits of ``image`` lazily, in slabs along its first axis.

        Slabs are thinner for a higher `class_count`, so that memory does not grow with it.
        """
        image, shape = image.as_subclass(Tensor), image.shape[1:]
        roi = (1,) * (len(shape) - len(self.roi_size)) + self.roi_size
        pad_sizes = [max(roi_size - size, 0) for roi_size, size in zip(roi, shape, strict=True)]
        before = [0 if self.padding is None else (n + 1) // 2 for n in pad_sizes]
        if any(pad_sizes):
            margins = [(first, n - first) for first, n in zip(before, pad_sizes, strict=True)]
            image = self._pad_image(image, [n for margin in reversed(margins) for n in margin])
        rows, *inside = (slice(n, n + size) for n, size in zip(before, shape, strict=True))
        fused = self.freeze(network)
        accumulator = WindowAccumulator(
            image, fused, self.roi_size, self.overlap, self.mirrors, self.margin, class_count
        )
        for first, slab in accumulator.iterate_slabs():
            slab = slab[:, max(rows.start - first, 0) : max(rows.stop - first, 0), *inside]
            if slab.numel():
                yield slab

    def _pad_image(self, image: Tensor, sizes: list[int]) -> Tensor:
        if self.padding == "edge":
            return F.pad(image, sizes, "replicate")
        fill = float(image.min()) if self.padding is None else self.padding
        return F.pad(image, sizes, value=fill)
