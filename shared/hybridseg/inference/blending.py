"""The weighted mean of overlapping windows, with only the unfinished part of an image in memory."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from hybridseg.inference.tiling import Box

SLAB_VOXELS = 2**21


class BlendBuffer:
    """Sums scores and their weights in slabs along the first axis, each allocated on first use.

    Args:
        voxel_cost: the factor by which a slab has fewer voxels than `SLAB_VOXELS`.
    """

    def __init__(self, shape: Sequence[int], voxel_cost: int) -> None:
        self.shape = shape
        self.depth = max(1, SLAB_VOXELS // voxel_cost // math.prod(shape[1:]))
        self._slabs: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, box: Box, scores: Tensor, weight: Tensor) -> None:
        for slab_start, in_slab, in_box in self._split_box(box):
            if slab_start not in self._slabs:
                shape = (min(self.depth, self.shape[0] - slab_start), *self.shape[1:])
                self._slabs[slab_start] = (
                    scores.new_zeros(len(scores), *shape),
                    weight.new_zeros(shape),
                )
            total, coverage = self._slabs[slab_start]
            total[:, *in_slab].addcmul_(scores[:, in_box], weight[in_box])
            coverage[in_slab].add_(weight[in_box])

    def read(self, box: Box) -> Iterator[Tensor]:
        """Yield, slab by slab, the current weighted mean in ``box``, which windows must cover."""
        for slab_start, in_slab, _ in self._split_box(box):
            total, coverage = self._slabs[slab_start]
            yield total[:, *in_slab] / coverage[in_slab]

    def release(self, end: int) -> Iterator[tuple[int, Tensor]]:
        """Remove the slabs that end by ``end``, and yield each one's start index and mean."""
        for slab_start in sorted(self._slabs):
            if min(slab_start + self.depth, self.shape[0]) <= end:
                total, coverage = self._slabs.pop(slab_start)
                yield slab_start, total.div_(coverage)

    def _split_box(self, box: Box) -> Iterator[tuple[int, Box, slice]]:
        start, stop = box[0].start, box[0].stop
        for slab_start in range(start - start % self.depth, stop, self.depth):
            low, high = max(start, slab_start), min(stop, slab_start + self.depth)
            yield (
                slab_start,
                (slice(low - slab_start, high - slab_start), *box[1:]),
                slice(low - start, high - start),
            )
