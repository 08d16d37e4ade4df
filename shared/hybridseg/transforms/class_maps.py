"""Resizing a volume of classes as if every class's scores were interpolated linearly.

Where all corners of a cell agree on the class, interpolation cannot change it. So only voxels near
a boundary are interpolated, a slab at a time, and no map of any class is held at the new size.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from hybridseg.transforms.grid import compute_argmax
from hybridseg.transforms.separable import NEAREST, get_sample_positions

SLAB_VOXELS = 2**21

Interpolator = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps a source slab, (point, corner) indices into it and their weights to class scores."""


def resize_scores(
    slabs: Iterable[Tensor], source: Sequence[int], shape: Sequence[int], orders: Sequence[int]
) -> Iterator[Tensor]:
    """Yield, slab by slab, the argmax of the scores resized to ``shape``.

    ``slabs`` are (class, ...) scores that follow each other along the first axis of ``source``.
    """

    def interpolate(scores: Tensor, corners: Tensor, weights: Tensor) -> Tensor:
        table = scores.flatten(1).T.contiguous()
        return F.embedding_bag(corners, table, mode="sum", per_sample_weights=weights)

    return _resize(
        slabs, source, shape, orders, lambda scores: compute_argmax(iter(scores)), interpolate
    )


def resize_labels(
    labels: Tensor, class_count: int, shape: Sequence[int], orders: Sequence[int]
) -> Tensor:
    """Resize ``labels`` to ``shape``, taking the class with the highest interpolation weight."""

    def interpolate(slab: Tensor, corners: Tensor, weights: Tensor) -> Tensor:
        corner_labels = slab.flatten()[corners].long()
        return weights.new_zeros(len(corners), class_count).scatter_add_(1, corner_labels, weights)

    slabs = _resize([labels[None]], labels.shape, shape, orders, lambda slab: slab[0], interpolate)
    return torch.cat(list(slabs))


def _resize(
    slabs: Iterable[Tensor],
    source: Sequence[int],
    shape: Sequence[int],
    orders: Sequence[int],
    get_classes: Callable[[Tensor], Tensor],
    interpolate: Interpolator,
) -> Iterator[Tensor]:
    axes = zip(source, shape, orders, strict=True)
    lows, fractions = zip(*(_find_lower_neighbors(*axis) for axis in axes), strict=True)
    interpolated_axes = [axis for axis in range(3) if fractions[axis].any()]
    overlap = int(0 in interpolated_axes)  # Planes that a slab shares with the previous one.
    depth = max(1, SLAB_VOXELS * source[0] // max(math.prod(shape), math.prod(source)))
    start = 0
    for first, slab in _split_slabs(slabs, depth, overlap):
        stop = int((lows[0] + overlap < first + slab.shape[1]).sum())
        if stop > start:
            low = [a.to(slab.device) for a in (lows[0][start:stop] - first, *lows[1:])]
            slab_fractions = [a.to(slab.device) for a in (fractions[0][start:stop], *fractions[1:])]
            yield _resize_slab(
                slab, get_classes(slab), low, slab_fractions, interpolated_axes, interpolate
            )
        start = stop


def _split_slabs(slabs: Iterable[Tensor], depth: int, overlap: int) -> Iterator[tuple[int, Tensor]]:
    """Yield start indices and slabs of ``depth`` planes, plus ``overlap`` shared planes."""
    offset, previous_planes = 0, None
    for slab in slabs:
        if previous_planes is not None:
            yield offset - overlap, torch.cat([previous_planes, slab[:, :overlap]], 1)
        for start in range(0, slab.shape[1] - overlap, depth):
            yield offset + start, slab[:, start : start + depth + overlap]
        offset += slab.shape[1]
        previous_planes = slab[:, -overlap:].clone() if overlap else None


def _resize_slab(
    slab: Tensor,
    classes: Tensor,
    lows: Sequence[Tensor],
    fractions: Sequence[Tensor],
    interpolated_axes: list[int],
    interpolate: Interpolator,
) -> Tensor:
    result = _gather_cells(classes, lows)
    min_class, max_class = classes.clone(), classes.clone()
    for axis in interpolated_axes:
        for bound, reduce in ((min_class, torch.minimum), (max_class, torch.maximum)):
            current, following = (
                bound.narrow(axis, start, bound.shape[axis] - 1) for start in (0, 1)
            )
            current.copy_(reduce(current, following))
    if not (is_boundary := min_class != max_class).any():
        return result

    points = _gather_cells(is_boundary, lows).nonzero(as_tuple=True)
    steps = (classes.shape[1] * classes.shape[2], classes.shape[2], 1)
    nearest = [lows[axis][points[axis]] * steps[axis] for axis in range(3)]
    corners = (nearest[0] + nearest[1] + nearest[2])[:, None]
    weights = torch.ones(corners.shape, device=slab.device)
    for axis in interpolated_axes:
        upper = fractions[axis][points[axis], None]
        corners = torch.cat([corners, corners + steps[axis]], 1)
        weights = torch.cat([weights * (1 - upper), weights * upper], 1)
    if len(corners):
        result[points] = interpolate(slab, corners, weights).argmax(1).to(torch.uint8)
    return result


def _find_lower_neighbors(old_size: int, new_size: int, order: int) -> tuple[Tensor, Tensor]:
    """Return each new position's lower source index, and the weight of the next index."""
    positions = torch.from_numpy(get_sample_positions(old_size, new_size)).clamp(0, old_size - 1)
    if order == NEAREST or old_size in (new_size, 1):
        return (positions + 0.5).long(), torch.zeros(new_size)
    low = positions.long().clamp(max=old_size - 2)
    return low, (positions - low).float()


def _gather_cells(cells: Tensor, lows: Sequence[Tensor]) -> Tensor:
    # Gathering single voxels is slow, so the last axis precedes the upsampling of the rows.
    rows = cells.index_select(0, lows[0])
    return rows.gather(2, lows[2].expand(*rows.shape[:2], -1)).index_select(1, lows[1])
