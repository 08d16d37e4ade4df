"""The mapping between an input's grid and the network's, in two or three dimensions."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from hybridseg.data.case import Case

CERTAIN_LOGIT = 30.0  # Of the background, outside the cropped box.


class Grid(Protocol):
    """The mapping between an input's own grid and the network's, which has ``shape``."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def crop(self, values: NDArray) -> NDArray:
        """Return the part of the input that the network's grid covers."""

    def apply_to_labels(self, indices: NDArray, count: int) -> NDArray:
        """Resample ``count`` class indices from the input's grid onto the network's."""

    def restore_map(self, values: Tensor, fill: float) -> NDArray:
        """Resample one map from the network's grid onto the input's, with ``fill`` around it."""

    def restore_mask(self, slabs: Iterable[Tensor], threshold: float) -> NDArray:
        """Return class indices on the input's grid, from logits cut along their first axis.

        A single foreground class wins where its log-odds exceed ``threshold``.
        """


@dataclass(frozen=True)
class GridTransform:
    """The part ``box`` of an input of shape ``original``, resized to ``shape``."""

    original: tuple[int, ...]
    box: tuple[slice, ...]
    shape: tuple[int, ...]

    def crop(self, values: NDArray) -> NDArray:
        return values[index_all_channels(self.box)]

    def apply(self, channels: Tensor, *, sharp: bool = False) -> Tensor:
        """Resample (channel, ...) values from the input's grid onto the network's, as floats."""
        cropped = channels[index_all_channels(self.box)]
        return resize(cropped.float(), self.shape, sharp=sharp)

    def restore(self, channels: Tensor) -> Tensor:
        """Resample (channel, ...) values from the network's grid onto the input's ``box``."""
        return resize(channels, tuple(extent.stop - extent.start for extent in self.box))

    def restore_map(self, values: Tensor, fill: float) -> NDArray:
        """Resample one map from the network's grid onto the input's, with ``fill`` around it."""
        return self.uncrop(self.restore(values[None])[0], fill).numpy()

    def apply_to_labels(self, indices: NDArray, count: int) -> NDArray:
        """Resample class indices from the input's grid onto the network's."""
        maps = (torch.from_numpy(indices == index)[None] for index in range(count))
        return compute_argmax(self.apply(channel)[0] for channel in maps).numpy()

    def restore_mask(self, slabs: Iterable[Tensor], threshold: float) -> NDArray:
        if len(logits := torch.cat(list(slabs), 1)) > 2:
            indices = compute_argmax(self.restore(channel[None])[0] for channel in logits)
        else:
            log_odds = logits if len(logits) == 1 else logits[1:] - logits[:1]
            indices = (self.restore(log_odds)[0] > threshold).to(torch.uint8)
        return self.uncrop(indices, 0).cpu().numpy()

    def get_affine(self, input_affine: NDArray) -> NDArray:
        """Return the affine of the network's grid."""
        return input_affine @ build_box_matrix(self.box, self.shape)

    def uncrop(self, values: Tensor, fill: float) -> Tensor:
        """Extend one map that covers ``box`` to the whole input."""
        padded = _reverse_axes(values.new_full(self.original[::-1], fill))
        padded[self.box] = values
        return padded


def get_input_affine(case: Case) -> NDArray:
    """Return the matrix from a loaded case's indices to RAS mm. A 2D image's is 3 x 3."""
    if "geometry" in case:
        return case["geometry"].affine
    return case.get("input_affine", np.diag([*case.get("pixel_mm", (1.0, 1.0)), 1.0]))


def build_box_matrix(box: Sequence[slice], shape: Sequence[int]) -> NDArray:
    """Return the matrix from indices in ``shape`` to positions in the ``box`` that it spans."""
    starts = np.array([axis.start for axis in box])
    scales = (np.array([axis.stop for axis in box]) - starts) / shape
    matrix = np.diag([*scales, 1.0])
    matrix[:-1, -1] = starts + (scales - 1) / 2
    return matrix


def resize(channels: Tensor, shape: tuple[int, ...], *, sharp: bool = False) -> Tensor:
    """Interpolate linearly. A plane is smoothed before it shrinks, and cubic if ``sharp``."""
    if channels.shape[1:] == shape:
        return channels
    is_2d = len(shape) == 2
    mode = ("bicubic" if sharp else "bilinear") if is_2d else "trilinear"
    shrinks = any(new < old for new, old in zip(shape, channels.shape[1:], strict=True))
    as_stored = _reverse_axes(channels, keep=1)[None]
    resized = F.interpolate(as_stored, shape[::-1], mode=mode, antialias=is_2d and shrinks)
    return _reverse_axes(resized[0], keep=1)


def _reverse_axes(values: Tensor, keep: int = 0) -> Tensor:
    """Reverse the axes after the first ``keep``.

    Files store x fastest, and working in that order avoids transposing full-size arrays.
    """
    return values.permute(*range(keep), *reversed(range(keep, values.ndim)))


def index_all_channels(box: Iterable[slice]) -> tuple[Any, ...]:
    """Return the index that selects ``box`` in the last axes, and all of the leading axes."""
    return (..., *box)


def index_subsample(shape: Sequence[int], sample_size: int) -> tuple[Any, ...]:
    """Return the index of a strided sample of the last axes, with about ``sample_size`` values.

    The stride is rounded down, so the sample may be larger.
    """
    stride = max(1, int((math.prod(shape) / sample_size) ** (1 / len(shape))))
    return index_all_channels(slice(None, None, stride) for _ in shape)


def find_bounding_box(mask: NDArray) -> tuple[slice, ...]:
    """Return the bounding box of the nonzero values of a non-empty ``mask``."""
    box = []
    for axis in range(mask.ndim):
        indices = np.flatnonzero(
            mask.any(tuple(other for other in range(mask.ndim) if other != axis))
        )
        box.append(slice(int(indices[0]), int(indices[-1]) + 1))
    return tuple(box)


def compute_argmax(scores: Iterator[Tensor]) -> Tensor:
    """Return the argmax over ``scores``, one map at a time, so that memory stays constant."""
    best = next(scores).clone()
    indices = torch.zeros_like(best, dtype=torch.uint8)
    for index, score in enumerate(scores, 1):
        torch.maximum(indices, (score > best).view(torch.uint8).mul_(index), out=indices)
        torch.maximum(best, score, out=best)
    return indices
