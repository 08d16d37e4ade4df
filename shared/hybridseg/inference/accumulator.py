"""Sliding-window inference on one image: selecting, batching and ordering the windows."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import chain, compress, islice, pairwise, product

import torch
from monai.data.utils import compute_importance_map
from torch import Tensor

from hybridseg.hardware import is_out_of_memory
from hybridseg.inference.blending import BlendBuffer
from hybridseg.inference.concurrency import get_worker_limit, map_concurrently
from hybridseg.inference.fused import FusedNetwork
from hybridseg.inference.tiling import Window, compute_windows
from hybridseg.transforms.grid import index_subsample

# Pixels per batch. On a CPU, smaller batches are dominated by call overhead, and larger ones make
# the allocator request new pages from the system for every feature map.
BATCH_PIXELS = {"cpu": 170_000, "cuda": 2**21}
MAX_CPU_BATCH_SIZE = 24  # More small windows are no faster, and take memory in every worker.
STAGE_VOXELS = 2**23  # Thin windows advance by this much at a time, so that batches stay full.
CLASSES_PER_VOXEL = 4  # The class count for which STAGE_VOXELS and SLAB_VOXELS are sized.
BLANK_TOLERANCE = 0.1  # A blank window's maximum above the image's minimum, in std.
SAMPLE_SIZE = 100_000

Mirrors = Sequence[list[int]]


class WindowAccumulator:
    """Runs windows along the first axis of an image that is at least as large as a window.

    The arguments are those of ``WindowInferer``, with ``mirrors`` as axes of a batch.
    """

    def __init__(
        self,
        image: Tensor,
        network: FusedNetwork,
        roi_size: tuple[int, ...],
        overlap: float,
        mirrors: Mirrors,
        margin: float | None,
        class_count: int,
    ) -> None:
        self.image, self.network, self.roi_size = image, network, roi_size
        self.overlap, self.mirrors, self.shape = overlap, mirrors, image.shape[1:]
        self.roi = (1,) * (len(self.shape) - len(roi_size)) + roi_size
        # A single window is rarely empty, and its mirrors are faster as one batch.
        self.margin = None if self.shape == self.roi else margin
        weight = compute_importance_map(roi_size, "gaussian", device=image.device)
        self.weight = weight.view(self.roi)
        # With more classes, fewer voxels are in progress, so that their logits take equal memory.
        voxel_cost = math.ceil(class_count / CLASSES_PER_VOXEL)
        self.blend = BlendBuffer(self.shape, voxel_cost)
        self._stage_voxels = STAGE_VOXELS // voxel_cost
        self._batch_size = max(1, BATCH_PIXELS[image.device.type] // math.prod(self.roi))
        self._worker_limit = 1
        if network.allows_workers:
            self._batch_size = min(self._batch_size, MAX_CPU_BATCH_SIZE)
            self._worker_limit = get_worker_limit(self._batch_size * math.prod(self.roi))
        self._blank_logits: Tensor | None = None

    def iterate_slabs(self) -> Iterator[tuple[int, Tensor]]:
        """Yield each completed slab's start index and logits, in order."""
        windows = compute_windows(self.shape, self.roi, self.overlap)
        coarse_windows = [] if self.margin is None else compute_windows(self.shape, self.roi, 0)
        coarse_starts = {window.start for window in coarse_windows}
        step = self.roi[0] * max(1, self._stage_voxels // (self.roi[0] * math.prod(self.shape[1:])))
        for limit in range(step, self.shape[0] + step, step):
            self._run_coarse_pass(_pop_windows(coarse_windows, limit, "box"))
            pending = _pop_windows(windows, limit, "core")
            if self.margin is not None:
                margins = [[*map(_get_min_margin, self.blend.read(w.core))] for w in pending]
                pending = list(compress(pending, self._are_below_margin(margins)))
            self._run_windows([w for w in pending if w.start not in coarse_starts], self.mirrors)
            self._run_windows([w for w in pending if w.start in coarse_starts], self.mirrors[1:])
            next_starts = [window.start[0] for window in (*windows[:1], *coarse_windows[:1])]
            yield from self.blend.release(min(next_starts, default=self.shape[0]))

    def _run_coarse_pass(self, windows: list[Window]) -> None:
        """Run each window once. Blank windows reuse one prediction if it is all background."""
        blank, others = list[Window](), list[Window]()
        peaks = [self.image[:, *window.box].amax(self._spatial_axes) for window in windows]
        are_blank = (torch.stack(peaks) <= self._blank_level).all(1).tolist() if peaks else []
        for window, is_blank in zip(windows, are_blank, strict=True):
            (blank if is_blank else others).append(window)
        if blank and self._blank_logits is None:
            self._blank_logits = next(self._iterate_logits([blank[:1]], self.mirrors[:1]))[0]
        if (
            self._blank_logits is not None
            and not self._are_below_margin([[_get_min_margin(self._blank_logits)]])[0]
        ):
            for window in blank:
                self.blend.add(window.box, self._blank_logits, self.weight)
            windows = others
        self._run_windows(windows, self.mirrors[:1])

    def _run_windows(self, windows: list[Window], mirrors: Mirrors) -> None:
        weight = self.weight * len(mirrors)
        while windows and mirrors:
            groups = _split_evenly(windows, self._batch_size)
            with closing(self._iterate_logits(groups, mirrors)) as results:
                for group in groups:
                    try:
                        logits = next(results)
                    except RuntimeError as error:
                        self._batch_size = min(self._batch_size, len(group) * len(mirrors))
                        if not (is_out_of_memory(error) and self._reduce_memory()):
                            raise
                        break
                    for window, scores in zip(group, logits, strict=True):
                        self.blend.add(window.box, scores, weight)
                    windows = windows[len(group) :]

    def _reduce_memory(self) -> bool:
        """Stop running batches concurrently, or else halve them. Return whether either applied."""
        if self._worker_limit > 1:
            self._worker_limit = 1
        else:
            self._batch_size //= 2
        return self._batch_size > 0

    def _iterate_logits(self, groups: list[list[Window]], mirrors: Mirrors) -> Generator[Tensor]:
        """Yield the logits of each group of windows, averaged over `mirrors`.

        The batches and the order of the sums do not depend on the number of workers.
        """
        is_one_batch = len(mirrors) <= self._batch_size // len(groups[0])  # As for one 2D image.
        subsets = [mirrors] if is_one_batch else [[axes] for axes in mirrors]
        tasks = list(product(groups, subsets))
        with closing(map_concurrently(self._run_batch, tasks, self._worker_limit)) as futures:
            for group in groups:
                passes = chain.from_iterable(f.result() for f in islice(futures, len(subsets)))
                logits = sum(passes, next(passes))
                logits = logits / len(mirrors) if len(mirrors) > 1 else logits
                yield logits.view(len(group), -1, *self.roi)

    def _run_batch(self, task: tuple[list[Window], Mirrors]) -> list[Tensor]:
        """Return the logits of the windows for each of the mirrors, from one forward pass."""
        windows, mirrors = task
        batch = torch.stack([self.image[:, *window.box] for window in windows])
        batch = batch.view(*batch.shape[:2], *self.roi_size)
        flipped = self.network(torch.cat([_flip(batch, axes) for axes in mirrors]))
        return list(map(_flip, flipped.split(len(batch)), mirrors, strict=True))

    def _are_below_margin(self, margins: list[list[Tensor]]) -> list[bool]:
        """Return for each window whether its minimum is below ``margin``, with one device sync."""
        assert self.margin is not None
        minima = [torch.stack(window_margins).min() for window_margins in margins]
        return (torch.stack(minima) < self.margin).tolist() if minima else []

    @property
    def _spatial_axes(self) -> tuple[int, ...]:
        return tuple(range(1, self.image.ndim))

    @cached_property
    def _blank_level(self) -> Tensor:
        sample = self.image[index_subsample(self.shape, SAMPLE_SIZE)]
        return sample.amin(self._spatial_axes) + BLANK_TOLERANCE * sample.std(
            self._spatial_axes, correction=0
        )


def _split_evenly(windows: list[Window], max_size: int) -> list[list[Window]]:
    """Return the fewest consecutive groups of at most `max_size`, with the larger ones first."""
    size, larger_count = divmod(len(windows), group_count := math.ceil(len(windows) / max_size))
    starts = [index * size + min(index, larger_count) for index in range(group_count + 1)]
    return [windows[start:stop] for start, stop in pairwise(starts)]


def _get_min_margin(logits: Tensor) -> Tensor:
    """Return the minimum over all voxels of the background logit minus the highest other."""
    return (logits[0] - logits[1:].amax(0) if len(logits) > 1 else -logits[0]).min()


def _pop_windows(windows: list[Window], limit: int, box_name: str) -> list[Window]:
    """Remove and return the leading windows whose ``box_name`` ends by ``limit``."""
    later_indices = (
        n for n, window in enumerate(windows) if getattr(window, box_name)[0].stop > limit
    )
    popped = windows[: next(later_indices, len(windows))]
    del windows[: len(popped)]
    return popped


def _flip(batch: Tensor, axes: list[int]) -> Tensor:
    return batch.flip(axes) if axes else batch
