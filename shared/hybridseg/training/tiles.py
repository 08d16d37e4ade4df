"""The batches of PDA-UNet's paper: one augmented image, cut into tiles."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from torch import Tensor

from hybridseg.hardware import upload_array
from hybridseg.training.augment import build_rotation, to_one_hot, warp_batch
from hybridseg.training.dataset import PreparedDataset
from hybridseg.training.sampling import BatchSampler

AUGMENTATIONS = ("rotation", "jitter", "block", "flip")
GROUPS = (*((change,) for change in AUGMENTATIONS), AUGMENTATIONS)


class TileSampler(BatchSampler):
    """Each batch is one image, with one of four augmentations or all, at equal probability.

    Images run from 0 to 1.

    Args:
        batch_size: the maximum tile count. A random subset is taken of any more.
        jitter: the largest change of brightness and of contrast, as a fraction.
        block: the size of the square that block noise makes white. The label keeps its vessels.
    """

    def __init__(
        self,
        dataset: PreparedDataset,
        patch_size: Sequence[int],
        batch_size: int,
        jitter: float = 0.2,
        block: int = 16,
        seed: int = 0,
        device: str = "auto",
    ) -> None:
        super().__init__(dataset, patch_size, seed, device)
        self.batch_size, self.jitter, self.block = batch_size, jitter, block

    def draw(self, rng: Generator) -> tuple[Tensor, ...]:
        case = self.sample_case(rng)
        image, label = self.to_device([case.image], [case.label])
        augmentations = GROUPS[rng.integers(len(GROUPS))]
        if "rotation" in augmentations:
            matrix = build_rotation(rng.uniform(0, 2 * math.pi))
            image, label = warp_batch(image, label, self.classes, matrix[None], case.label.shape)
        else:
            label = to_one_hot(label, self.classes)
        if "jitter" in augmentations:
            brightness, contrast = 1 + self.jitter * rng.uniform(-1, 1, 2)
            image = ((image - image.mean()) * contrast + image.mean()) * brightness
        if "block" in augmentations:
            x, y = rng.integers(np.array(case.label.shape) - self.block + 1)
            image[..., x : x + self.block, y : y + self.block] = 1
        if "flip" in augmentations:
            axes = ([2], [3], [2, 3])[rng.integers(3)]
            image, label = image.flip(axes), label.flip(axes)
        image, label = self._split_tiles(image.clamp(0, 1)), self._split_tiles(label)
        indices = upload_array(np.sort(rng.permutation(len(image))[: self.batch_size]), self.device)
        return image[indices], label[indices], *self.upload_annotated([case] * len(indices))

    def _split_tiles(self, image: Tensor) -> Tensor:
        width, height = self.patch_size
        tiles = image[0].unfold(1, width, width).unfold(2, height, height)
        return tiles.flatten(1, 2).transpose(0, 1)
