"""Muon (Jordan et al., 2024) for convolutional networks."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hybridseg.acceleration.cuda_graphs import GraphedFunction
from hybridseg.hardware import has_bf16

MIN_CHANNELS = 8  # Kernels with fewer inputs or outputs, such as the first and last, use AdamW.
MOMENTUM = 0.95
ADAM_BETAS = (0.9, 0.99)
ADAM_RMS = 0.2  # Updates get about Adam's size, so that one learning rate serves both.
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATION_COUNT = 5
MIN_GRAM_ASPECT = 2  # Columns per row, from which the Gram matrix takes fewer products.
# An inactive channel's momentum decays to denormals, which Intel's CPUs multiply very slowly.
MIN_MAGNITUDE = 1e-12
MIN_BF16_SIZE = 2**14  # Matrix elements. Below this, bf16's call overhead exceeds its gain.


class Muon(torch.optim.AdamW):
    """Orthogonalized momentum for kernels, and AdamW for biases, norms and narrow kernels.

    ``torch.optim.Muon`` takes only matrices, and leaves the rest to a second optimizer.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        tensors = list(params)
        groups: list[dict[str, Any]] = [
            {"params": [p for p in tensors if p.ndim > 1 and min(p.shape[:2]) >= MIN_CHANNELS]},
            {"params": [p for p in tensors if p.ndim > 1 and min(p.shape[:2]) < MIN_CHANNELS]},
            {"params": [p for p in tensors if p.ndim <= 1], "weight_decay": 0.0},
        ]
        super().__init__(groups, lr, ADAM_BETAS, weight_decay=weight_decay, fused=True)
        self._compute_updates = GraphedFunction(_orthogonalize_kernels)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        if kernels := [kernel for kernel in group["params"] if kernel.grad is not None]:
            self._update_kernels(kernels, group["lr"], group["weight_decay"])
        super().step()

    def _update_kernels(
        self, kernels: list[Tensor], learning_rate: float, weight_decay: float
    ) -> None:
        """Take a step with Nesterov momentum. It clears the gradients, so that AdamW skips them."""
        gradients: list[Any] = [kernel.grad for kernel in kernels]
        for kernel in kernels:
            kernel.grad = None
            if not self.state[kernel]:
                self.state[kernel].update(step=torch.zeros(()), momentum=torch.zeros_like(kernel))
        momenta = [self.state[kernel]["momentum"] for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)
        torch._foreach_mul_(kernels, 1 - learning_rate * weight_decay)
        updates = self._compute_updates(*gradients)
        for batch, batch_updates in zip(_group_by_shape(kernels), updates, strict=True):
            size = max(len(batch[0]), batch[0].numel() // len(batch[0]))
            torch._foreach_sub_(
                batch, batch_updates, alpha=learning_rate * ADAM_RMS * math.sqrt(size)
            )


def _group_by_shape(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups: dict[torch.Size, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[tensor.shape].append(tensor)
    return list(groups.values())


def _orthogonalize_kernels(*directions: Tensor) -> list[tuple[Tensor, ...]]:
    """Return the updates for each shape in turn. Kernels of one shape share their products."""
    updates = []
    for batch in _group_by_shape(directions):
        stacked = torch.stack([direction.movedim(1, -1) for direction in batch])  # As in memory.
        matrices = orthogonalize(stacked.flatten(2))
        updates.append(matrices.view(stacked.shape).movedim(-1, 2).unbind())
    return updates


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring all singular values of a batch of matrices near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT.contiguous()
    norms = matrices.norm(dim=(1, 2), keepdim=True).clamp(min=MIN_MAGNITUDE)
    x = F.hardshrink(matrices / norms, MIN_MAGNITUDE)
    x = x.bfloat16() if x[0].numel() >= MIN_BF16_SIZE and has_bf16(x.device) else x
    if x.is_cpu and x.dtype != torch.bfloat16 and x.shape[2] >= MIN_GRAM_ASPECT * x.shape[1]:
        return _compute_whitening(x @ x.mT) @ x
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATION_COUNT):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


def _compute_whitening(gram: Tensor) -> Tensor:
    """Return the matrix by which the Newton-Schulz iterations multiply `x`, from `x @ x.mT`.

    All its products are as small as `gram`. bf16 is too coarse for it.
    """
    a, b, c = NEWTON_SCHULZ
    factors: list[Tensor] = []
    for _ in range(ITERATION_COUNT):
        gram = factors[-1] @ gram @ factors[-1] if factors else gram
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
    return reduce(torch.bmm, reversed(factors))
