"""Targets that leave voxels or classes unannotated, or whose classes overlap.

Such a target has room for one more class, the last, which marks ignored voxels. ``annotated`` is a
boolean (sample, class) tensor. ``membership`` is (region, class), and 1 where a region covers a
class. No function here reads a tensor's values on the host, so all can run in a CUDA graph.
"""

import torch
from torch import Tensor

from hybridseg.training.augment import to_one_hot
from hybridseg.transforms.grid import CERTAIN_LOGIT

IMPOSSIBLE_LOGIT = -1e4  # Finite, so that its product with a target of 0 is 0.


def to_annotated_fractions(target: Tensor, class_count: int) -> Tensor:
    """Return (sample, class, ...) fractions, whose sum is the annotated part of each voxel."""
    if target.is_floating_point():
        return target[:, :class_count]
    return to_one_hot(target[:, 0], torch.arange(class_count, device=target.device))


def to_region_fractions(fractions: Tensor, membership: Tensor) -> Tensor:
    """Return (sample, region, ...) fractions, from those of the classes."""
    return torch.einsum("rc,bc...->br...", membership, fractions)


def merge_unannotated(logits: Tensor, annotated: Tensor) -> Tensor:
    """Return logits whose softmax counts each sample's unannotated classes as its background.

    A label that lacks a class only says that its background is that class or true background. This
    is the marginal loss of Shi et al. 2021, for any loss on a softmax.
    """
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)  # Equal to the sigmoid.
    background, foreground = logits[:, :1], logits[:, 1:]
    is_annotated = annotated[:, 1:].view(*foreground.shape[:2], *[1] * (logits.ndim - 2))
    candidates = torch.cat([background, foreground.masked_fill(is_annotated, IMPOSSIBLE_LOGIT)], 1)
    merged = candidates.logsumexp(1, keepdim=True)
    return torch.cat([merged, foreground.masked_fill(~is_annotated, IMPOSSIBLE_LOGIT)], 1)


def mask_logits(logits: Tensor, is_ignored: Tensor) -> Tensor:
    """Return ``logits`` as constant, certain background where ``is_ignored``.

    Against a target of background, such voxels add nothing to a loss, and get no gradient.
    """
    if logits.shape[1] == 1:
        return logits.masked_fill(is_ignored, -CERTAIN_LOGIT)
    background = logits[:, :1].masked_fill(is_ignored, CERTAIN_LOGIT)
    return torch.cat([background, logits[:, 1:].masked_fill(is_ignored, -CERTAIN_LOGIT)], 1)
