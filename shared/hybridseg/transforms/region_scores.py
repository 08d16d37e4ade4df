"""Reading a network's logits as overlapping regions.

A network has one output for each class and one for the background, with or without regions. The
log-odds of a region are its logit minus the background's, so each region has a sigmoid of its own.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


def compute_log_odds(logits: Tensor, class_axis: int = 0) -> Tensor:
    """Return the log-odds of each foreground region. A single logit is returned as it is."""
    if (channel_count := logits.shape[class_axis]) == 1:
        return logits
    background, foreground = logits.split([1, channel_count - 1], class_axis)
    return foreground - background


def compute_class_scores(logits: Tensor, order: Iterable[int]) -> Tensor:
    """Return (class, ...) scores whose argmax is the last region in ``order`` that is predicted.

    Only that class has a positive score, or the background if no region is predicted. Where one
    region is in doubt, the softmax of the scores is its sigmoid.
    """
    log_odds, scores = compute_log_odds(logits), torch.empty_like(logits)
    inner = torch.full_like(logits[0], -torch.inf)
    for index in reversed(list(order)):
        scores[index] = torch.minimum(log_odds[index - 1], -inner)
        inner = torch.maximum(inner, log_odds[index - 1])
    scores[0] = -inner
    return scores / 2
