"""Applying any loss to a network's logits at every scale."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.errors import UserError
from hybridseg.hardware import is_out_of_memory
from hybridseg.networks.blocks.shapes import to_scale_list
from hybridseg.training.augment import to_class_indices, to_one_hot
from hybridseg.training.losses import CrossEntropyDiceLoss
from hybridseg.training.targets import (
    mask_logits,
    merge_unannotated,
    to_annotated_fractions,
    to_region_fractions,
)
from hybridseg.transforms.region_scores import compute_log_odds

SOFTMAX_OPTIONS = ("softmax", "use_softmax", "to_onehot_y")  # Of MONAI's losses.


class DeepSupervisionInferer(Inferer):
    """Returns a network's logits at every scale that it offers, the finest first."""

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
        output = getattr(network, "scales", network)(inputs)
        is_stacked = isinstance(output, Tensor) and output.ndim > inputs.ndim  # As DynUNet's is.
        return to_scale_list(output.unbind(1) if is_stacked else output)


class DeepSupervisionLoss(nn.Module):
    """Sums ``loss`` over the scales, with weights that halve from the finest and sum to one.

    Args:
        loss: takes logits and a float target of shape (batch, 1, ...) with class indices, as
            MONAI's losses do. One whose ``to_onehot_y`` is False gets a one-hot target, and one
            that applies a softmax gets two channels from a network with a single logit.
            PyTorch's ``CrossEntropyLoss`` and ``BCEWithLogitsLoss`` get the targets that they take.
            It gets voxels that are not annotated as correct background, and regions one at a time.
        soft: for ``CrossEntropyDiceLoss``, average soft targets when they are downsampled.

    Example:
        >>> DeepSupervisionLoss(DiceFocalLoss(to_onehot_y=True, softmax=True))(scales, target)
    """

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor], soft: bool = False) -> None:
        super().__init__()
        self.loss, self.soft = loss, soft
        parts = list(loss.modules()) if isinstance(loss, nn.Module) else [loss]
        self._needs_softmax = any(
            getattr(p, o, None) is True for p in parts for o in SOFTMAX_OPTIONS
        )
        one_hot_options = [part.to_onehot_y for part in parts if hasattr(part, "to_onehot_y")]
        self._needs_one_hot = bool(one_hot_options) and not any(one_hot_options)
        self._needs_one_hot |= isinstance(loss, nn.BCEWithLogitsLoss)

    def forward(
        self, scales: Tensor | Sequence[Tensor], target: Tensor, *annotation: Tensor
    ) -> Tensor:
        """``annotation`` is any ``annotated`` and ``membership``; see ``training.targets``."""
        is_external = not isinstance(self.loss, CrossEntropyDiceLoss)
        target = to_class_indices(target) if is_external else target
        mode = "area" if self.soft and target.is_floating_point() else "nearest-exact"
        compute_loss: Callable[..., Tensor] = self.loss
        if is_external:
            compute_loss = self._compute_masked_loss if annotation else self._compute_external_loss
        weights, losses = [], []
        for level, logits in enumerate(to_scale_list(scales)):
            size = logits.shape[2:]
            resized = target if size == target.shape[2:] else F.interpolate(target, size, mode=mode)
            weights.append(0.5**level)
            losses.append(weights[-1] * compute_loss(logits, resized, *annotation).mean())
        return torch.stack(losses).sum() / sum(weights)

    def _compute_masked_loss(
        self, logits: Tensor, indices: Tensor, annotated: Tensor, membership: Tensor | None = None
    ) -> Tensor:
        is_ignored = indices == annotated.shape[1]
        if membership is None and logits.shape[1] > 1:
            masked = mask_logits(merge_unannotated(logits, annotated), is_ignored)
            return self._compute_external_loss(masked, indices.masked_fill(is_ignored, 0))
        fractions = to_annotated_fractions(indices, annotated.shape[1])
        truth = (
            fractions[:, 1:] if membership is None else to_region_fractions(fractions, membership)
        )
        is_ignored = is_ignored | ~annotated[:, 1:].view(*truth.shape[:2], *[1] * (truth.ndim - 2))
        regions = (
            values.split(1, 1) for values in (compute_log_odds(logits, 1), truth, is_ignored)
        )
        losses = [
            self._compute_external_loss(mask_logits(log_odds, mask), (inside > 0.5) & ~mask).mean()
            for log_odds, inside, mask in zip(*regions, strict=True)
        ]
        return torch.stack(losses).mean()

    def _compute_external_loss(self, logits: Tensor, indices: Tensor) -> Tensor:
        takes_indices = isinstance(self.loss, nn.CrossEntropyLoss)
        if logits.shape[1] == 1 and (self._needs_softmax or takes_indices):
            logits = torch.cat([torch.zeros_like(logits), logits], 1)  # Equal to the sigmoid.
        target = indices[:, 0].long() if takes_indices else indices.float()
        if logits.shape[1] > 1 and self._needs_one_hot:
            target = to_one_hot(indices[:, 0], torch.arange(logits.shape[1], device=logits.device))
        try:
            return self.loss(logits, target)
        except (AssertionError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"loss {type(self.loss).__name__} cannot take logits of {list(logits.shape)} and a "
                f"target of {list(target.shape)}: {error}"
            ) from error
