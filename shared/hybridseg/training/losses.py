"""Losses on logits.

A target holds per-pixel class fractions, background first, or one channel of class indices.
``training.targets`` describes those of incomplete labels and of regions.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hybridseg.training.targets import (
    merge_unannotated,
    to_annotated_fractions,
    to_region_fractions,
)
from hybridseg.transforms.region_scores import compute_log_odds

EPSILON = 1e-20


class CrossEntropyDiceLoss(nn.Module):
    """Cross-entropy plus the foreground's soft Dice loss, over the whole batch or for each sample.

    A network with one output channel is read through a sigmoid, any other through a softmax.
    With a ``membership``, each region has its own sigmoid and a binary cross-entropy.

    Args:
        absent_classes: whether the Dice loss also counts classes that the target lacks. It then
            rewards never predicting a small, rare one.
    """

    def __init__(
        self,
        cross_entropy: float = 1.0,
        dice: float = 1.0,
        batch_dice: bool = True,
        smooth: float = 1.0,
        absent_classes: bool = True,
    ) -> None:
        super().__init__()
        self.cross_entropy, self.dice = cross_entropy, dice
        self.batch_dice, self.smooth, self.absent_classes = batch_dice, smooth, absent_classes

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        annotated: Tensor | None = None,
        membership: Tensor | None = None,
    ) -> Tensor:
        # A softmax over a few channels is vectorised only where they do not come last in memory.
        logits, target = logits.float().contiguous().flatten(2), target.flatten(2)
        if annotated is None:
            compare = _compare_fractions if target.is_floating_point() else _compare_indices
            entropy, overlap, total = compare(logits, target)
        else:
            entropy, overlap, total = _compare_annotated(logits, target, annotated, membership)
        if self.batch_dice:
            overlap, total = overlap.sum(0), total.sum(0)
        dice = (2 * overlap + self.smooth) / (total + self.smooth)
        counted = (overlap > 0) | self.absent_classes
        if annotated is not None:
            counted &= total > 0
        dice_loss = ((1 - dice) * counted).sum() / counted.sum().clamp(min=1)
        return self.cross_entropy * entropy + self.dice * dice_loss


def _compare_fractions(logits: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cross-entropy, and the overlap and summed size per sample and foreground class."""
    truth = fractions[:, 1:]
    if logits.shape[1] == 1:
        entropy, probabilities = F.binary_cross_entropy_with_logits(logits, truth), logits.sigmoid()
    else:
        entropy, probabilities = F.cross_entropy(logits, fractions), logits.softmax(1)[:, 1:]
    return entropy, (probabilities * truth).sum(2), probabilities.sum(2) + truth.sum(2)


def _compare_annotated(
    logits: Tensor, target: Tensor, annotated: Tensor, membership: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same over the annotated voxels. An unannotated class has no overlap or size."""
    fractions = to_annotated_fractions(target, annotated.shape[1])
    weights, flags = fractions.sum(1, keepdim=True), annotated[:, 1:]
    if membership is None:
        log_probabilities = merge_unannotated(logits, annotated).log_softmax(1)
        entropy = -(fractions * log_probabilities).sum() / weights.sum().clamp(min=1)
        probabilities, truth = log_probabilities[:, 1:].exp(), fractions[:, 1:]
    else:
        log_odds, truth = compute_log_odds(logits, 1), to_region_fractions(fractions, membership)
        entropies = (weights * F.softplus(log_odds) - truth * log_odds).sum(2)
        entropy = (entropies * flags).sum() / (weights.sum(2) * flags).sum().clamp(min=1)
        probabilities = log_odds.sigmoid()
    total = (probabilities * weights).sum(2) + truth.sum(2)
    return entropy, (probabilities * truth).sum(2) * flags, total * flags


def _compare_indices(logits: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same for class indices, without allocating a one-hot target."""
    if logits.shape[1] == 1:
        logits = F.pad(logits, (0, 0, 1, 0))  # A softmax against zero is the sigmoid.
    probabilities, indices = logits.softmax(1), indices[:, 0].long()
    true_probabilities, zeros = (
        probabilities.gather(1, indices[:, None])[:, 0],
        probabilities.new_zeros(probabilities.shape[:2]),
    )
    overlap, truth = (
        zeros.scatter_add(1, indices, v)
        for v in (true_probabilities, torch.ones_like(true_probabilities))
    )
    return (
        -(true_probabilities + EPSILON).log().mean(),
        overlap[:, 1:],
        (probabilities.sum(2) + truth)[:, 1:],
    )
