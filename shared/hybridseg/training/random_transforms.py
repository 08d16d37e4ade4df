"""Applying the MONAI transforms in ``train#random_transforms`` to each patch of a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, ResizeWithPadOrCrop
from torch import Tensor

from hybridseg.errors import UserError, iterate_causes
from hybridseg.hardware import is_out_of_memory
from hybridseg.training.augment import to_class_indices, to_one_hot

CONFIG_ID = "train#random_transforms"
SPATIAL_MODULES = ("monai.transforms.spatial.", "monai.transforms.croppad.")
OTHER_SPATIAL = ("RandSmoothDeformd", "Transposed", "MixUpd")
BATCH_MODULE = "monai.transforms.regularization."


class RandomTransforms:
    """Gives each patch to ``transforms``, as an ``image`` and a ``label`` of class indices.

    A transform that interpolates the label would invent classes, so such a patch is transformed
    again with a one-hot label. Results are padded or cropped to the patch size.

    Args:
        transforms: dictionary transforms. One that returns several crops enlarges the batch.
            MixUpd, CutMixd and CutOutd run last, on the whole batch with one-hot labels.
        class_count: with the background.
    """

    def __init__(self, transforms: Sequence[Callable[..., Any]], class_count: int) -> None:
        _require_label_key(Compose(transforms))
        batch_steps = [t for t in transforms if type(t).__module__.startswith(BATCH_MODULE)]
        self.patch_steps = Compose([step for step in transforms if step not in batch_steps])
        self.batch_steps, self.class_count = Compose(batch_steps), class_count

    def __call__(
        self, images: Tensor, target: Tensor, seed: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Return a batch that depends only on these arguments."""
        indices = to_class_indices(target)
        seeds = np.random.default_rng(seed).integers(2**32, size=len(images)).tolist()
        samples = [
            sample
            for arguments in zip(images, indices, seeds, strict=True)
            for sample in self._transform_patch(*arguments)
        ]
        resize = ResizeWithPadOrCrop(images.shape[2:])
        patches = [resize(sample["image"]).as_subclass(Tensor) for sample in samples]
        labels = [
            resize(sample["label"]).as_subclass(Tensor).to(images)[None] for sample in samples
        ]
        images, target = (
            torch.stack(patches).to(images),
            torch.cat(list(map(to_class_indices, labels))),
        )
        if self.batch_steps.transforms:
            (batch,) = _run_steps(self.batch_steps, images, self._to_one_hot(target), seeds[0])
            images, target = (batch[key].as_subclass(Tensor) for key in ("image", "label"))
        return images, target

    def _to_one_hot(self, indices: Tensor) -> Tensor:
        return to_one_hot(indices[:, 0], torch.arange(self.class_count, device=indices.device))

    def _transform_patch(self, image: Tensor, indices: Tensor, seed: int) -> list[dict[str, Any]]:
        samples = _run_steps(self.patch_steps, image, indices.float(), seed)
        if any((sample["label"] != sample["label"].round()).any() for sample in samples):
            samples = _run_steps(self.patch_steps, image, self._to_one_hot(indices[None])[0], seed)
        if any(sample["image"].shape[1:] != sample["label"].shape[1:] for sample in samples):
            raise UserError(f"{CONFIG_ID} gives the image and the label different sizes.")
        return samples


def _run_steps(steps: Compose, image: Tensor, label: Tensor, seed: int) -> list[dict[str, Any]]:
    steps.set_random_state(seed)
    try:
        output = steps({"image": MetaTensor(image.clone()), "label": MetaTensor(label)})
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        *_, cause = iterate_causes(error)
        raise UserError(f"{CONFIG_ID} raised {cause!r} when {error}.") from error
    outputs = output if isinstance(output, list) else [output]
    return [{key: MetaTensor(o[key]) for key in ("image", "label")} for o in outputs]


def _require_label_key(transform: Any) -> None:
    for inner in getattr(transform, "transforms", ()):
        _require_label_key(inner)
    name, keys = type(transform).__name__, set(getattr(transform, "keys", ()))
    is_spatial = type(transform).__module__.startswith(SPATIAL_MODULES) or name in OTHER_SPATIAL
    if is_spatial and name != "RandSimulateLowResolutiond" and len(keys & {"image", "label"}) == 1:
        raise UserError(
            f'{name} in {CONFIG_ID} would move the image off its label. Give it "keys": '
            '["image", "label"].'
        )
