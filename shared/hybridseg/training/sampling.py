"""Sampling training batches from preprocessed cases."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from hybridseg import ranks
from hybridseg.hardware import select_device, upload_array
from hybridseg.training.augment import to_class_indices, to_one_hot, upload_per_sample, warp_batch
from hybridseg.training.body_augment import RandClassIntensity, RandElastic
from hybridseg.training.dataset import PreparedCase, PreparedDataset
from hybridseg.training.photo_augment import RandPhotoArtifacts
from hybridseg.transforms.grid import index_all_channels

BATCH_KEYS = ("image", "label", "annotated")
ANNOTATED_OFF_CENTER = 0.35  # Of the patch size, so that scribbles do not always lie at the center.


class Geometry(Protocol):
    def draw(self, dims: int, progress: float, rng: Generator) -> NDArray:
        """Return the matrix from offsets in a patch to offsets in its image."""


class BatchSampler(ABC):
    """An endless stream of batches. None depends on those before it, so training can resume.

    The trainer keeps ``step`` and its ``progress`` up to date. Each rank draws its own.

    A batch has an ``image`` and a ``label``, in either form that the losses take. Unless the data
    set's labels are plain, it also has ``annotated``, as ``training.targets`` describes.

    Attributes:
        classes: the indices that a label may hold.
        membership: the regions' classes, if there are regions.
    """

    def __init__(
        self, dataset: PreparedDataset, patch_size: Sequence[int] | None, seed: int, device: str
    ) -> None:
        self.dataset, self.seed = dataset, seed
        self.patch_size = tuple(patch_size or ())  # A bundle has none until it is planned.
        self.device = select_device(device)
        self.ignored_index = len(dataset.classes)
        index_count = self.ignored_index + (not dataset.has_plain_labels)
        self.classes = torch.arange(index_count, device=self.device)
        self.membership: Tensor | None = None
        if regions := dataset.classes.regions:
            rows = [np.isin(range(self.ignored_index), regions[i]) for i in sorted(regions)]
            self.membership = upload_array(np.array(rows), self.device, torch.float32)
        self.step = 0
        self.progress = 0.0

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        while True:
            tensors = self.draw(np.random.default_rng([self.seed, self.step, ranks.get_rank()]))
            self.step += 1
            yield dict(zip(BATCH_KEYS, tensors, strict=False))

    @abstractmethod
    def draw(self, rng: Generator) -> tuple[Tensor, ...]:
        """Return a batch's tensors, in the order of ``BATCH_KEYS``."""

    def upload_annotated(self, cases: Sequence[PreparedCase]) -> tuple[Tensor, ...]:
        """Return ``annotated`` for a batch of ``cases``, or nothing if the labels are plain."""
        if self.dataset.has_plain_labels:
            return ()
        return (upload_array(np.array([case.annotated_classes for case in cases]), self.device),)

    def sample_case(self, rng: Generator) -> PreparedCase:
        return self.dataset[int(rng.integers(len(self.dataset)))]

    def to_device(self, images: list[NDArray], labels: list[NDArray]) -> tuple[Tensor, Tensor]:
        image, label = (upload_array(np.stack(a), self.device) for a in (images, labels))
        return image, label


class RandomPatchSampler(BatchSampler):
    """Patches from anywhere in the cases' regions, warped and changed in intensity.

    Args:
        nearest_labels: give each pixel the nearest class index, which avoids a map for each class.
        bend, contrast: optional elastic and per-class intensity augmentation.
        artifacts: optional borders, marks and color changes, for 2D patches.
    """

    def __init__(
        self,
        dataset: PreparedDataset,
        patch_size: Sequence[int] | None,
        batch_size: int,
        geometry: Geometry,
        intensity: Callable[[Tensor, Generator], Tensor] | None,
        seed: int = 0,
        device: str = "auto",
        nearest_labels: bool = False,
        bend: RandElastic | None = None,
        contrast: RandClassIntensity | None = None,
        artifacts: RandPhotoArtifacts | None = None,
    ) -> None:
        super().__init__(dataset, patch_size, seed, device)
        if artifacts is not None and dataset.has_partial_classes:
            artifacts = replace(artifacts, erase_prob=0)  # The donor may annotate other classes.
        self.artifacts = artifacts
        self.nearest_labels, self.bend, self.contrast = nearest_labels, bend, contrast
        self.batch_size, self.geometry, self.intensity = batch_size, geometry, intensity

    def draw(self, rng: Generator) -> tuple[Tensor, ...]:
        patch = np.array(self.patch_size)
        matrices = np.stack(
            [self.geometry.draw(len(patch), self.progress, rng) for _ in range(self.batch_size)]
        )
        # Crop enough that no warp runs out of image. An even margin keeps pixel centres aligned.
        margin = 0 if self.bend is None else 2 * self.bend.get_max_stds(self.patch_size)
        extent = (np.abs(matrices) @ (patch + 2 * margin)).max(0)
        size = patch + 2 * np.ceil(np.maximum(extent - patch, 0) / 2 + 2).astype(int)
        cases, images, labels = [], [], []
        for sample in range(self.batch_size):
            case, center = self.sample_location(sample, rng)
            images.append(crop_with_padding(case.image, center - size // 2, size, case.fill))
            # Padding would outnumber the few voxels of a sparse label.
            label_fill = 0 if case.annotated_voxels is None else self.ignored_index
            labels.append(crop_with_padding(case.label, center - size // 2, size, label_fill))
            cases.append(case)
        image, label = self.to_device(images, labels)
        classes = None if self.nearest_labels else self.classes
        displacements = None
        if self.bend is not None:
            displacements = self.bend.draw(self.batch_size, self.patch_size, self.device, rng)
        image, label = warp_batch(image, label, classes, matrices, self.patch_size, displacements)
        if self.contrast is not None:
            indices = to_class_indices(label)
            if not all(is_dense := [case.annotated_voxels is None for case in cases]):
                # Shifting only the annotated voxels of a structure would reveal their class.
                indices = indices * upload_per_sample(np.array(is_dense), indices)
            image = self.contrast(image, indices, self.ignored_index, rng)
        if self.artifacts is not None:
            image, label = self.artifacts(image, label, rng)
        image = image if self.intensity is None else self.intensity(image, rng)
        return image, label, *self.upload_annotated(cases)

    def sample_location(self, sample: int, rng: Generator) -> tuple[PreparedCase, NDArray]:
        """Return a case, and the center of this sample's patch in it."""
        case = self.sample_case(rng)
        if case.annotated_voxels is None:
            return case, draw_center(case.region, rng)
        extent = np.round(ANNOTATED_OFF_CENTER * np.array(self.patch_size)).astype(int)
        voxels = rng.choice(case.annotated_voxels, 32)
        voxel = voxels[case.region.flat[voxels].argmax()]
        return case, np.unravel_index(voxel, case.label.shape) + rng.integers(-extent, extent + 1)


class ForegroundPatchSampler(RandomPatchSampler):
    """nnU-Net's sampling: patches lie within their image, and some always contain foreground.

    A 2D patch of a volume comes from one slice. An image smaller than the patch lies in its middle.
    Every patch of a label with ignored voxels is drawn around an annotated one.

    Args:
        foreground: the fraction of a batch that centres on a voxel of one of the case's classes.
        overhang: how far a patch may exceed those limits, as a fraction of its size.
        soft: keep each class's fraction of a warped pixel, rather than only the argmax.
        off_centre: how far that voxel may be from the patch's centre, as a fraction of its size.
            The default is ``overhang``. A network with position encodings learns this bias.
    """

    def __init__(
        self,
        foreground: float = 0.33,
        overhang: float = 0.0,
        soft: bool = False,
        off_centre: float | None = None,
        **patches: Any,
    ) -> None:
        super().__init__(**patches)
        self.foreground, self.overhang, self.soft = foreground, overhang, soft
        self.off_centre = overhang if off_centre is None else off_centre

    def draw(self, rng: Generator) -> tuple[Tensor, ...]:
        image, label, *annotated = super().draw(rng)
        if self.soft or self.nearest_labels:
            return image, label, *annotated
        return image, to_one_hot(label.max(1).indices, self.classes), *annotated

    def sample_location(self, sample: int, rng: Generator) -> tuple[PreparedCase, NDArray]:
        case, patch = self.sample_case(rng), np.array(self.patch_size)
        voxel, off_center = None, self.off_centre
        if sample >= round(self.batch_size * (1 - self.foreground)) and case.foreground.size:
            class_voxels = case.foreground[rng.integers(len(case.foreground))]
            voxel = np.array(np.unravel_index(rng.choice(class_voxels), case.label.shape))
        elif case.annotated_voxels is not None:
            voxel = np.array(np.unravel_index(rng.choice(case.annotated_voxels), case.label.shape))
            off_center = ANNOTATED_OFF_CENTER
        if case.label.ndim > len(patch):
            index = rng.integers(len(case.label)) if voxel is None else voxel[0]
            case = case._replace(image=case.image[:, index], label=case.label[index])
        excess = np.array(case.label.shape) - patch
        margin = np.round(self.overhang * patch).astype(int)
        low = np.minimum(excess // 2, 0) - margin + patch // 2
        high = np.maximum(excess // 2, excess) + margin + patch // 2
        if voxel is None:
            center = rng.integers(low, high + 1)
        else:
            extent = np.round(off_center * patch).astype(int)
            center = (voxel[-len(patch) :] + rng.integers(-extent, extent + 1)).clip(low, high)
        return case._replace(fill=0.0), center


def draw_center(region: NDArray, rng: Generator) -> NDArray:
    """Draw a point uniformly from ``region``, by rejection. A tiny region may be missed."""
    candidates = rng.integers(region.shape, size=(32, region.ndim))
    return candidates[region[tuple(candidates.T)].argmax()]


def crop_with_padding(array: NDArray, start: NDArray, size: NDArray, fill: float) -> NDArray:
    """Return a box of the last axes of ``array``, with ``fill`` where it exceeds the array."""
    low, high = (corner.clip(0, array.shape[-len(size) :]) for corner in (start, start + size))
    result = np.full((*array.shape[: -len(size)], *size), fill, array.dtype)
    source = [slice(*bounds) for bounds in zip(low, high, strict=True)]
    target = [slice(*bounds) for bounds in zip(low - start, high - start, strict=True)]
    if (low < high).all():
        result[index_all_channels(target)] = array[index_all_channels(source)]
    return result
