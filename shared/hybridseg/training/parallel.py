"""Data-parallel training with DistributedDataParallel."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from hybridseg import ranks


class _Forward(nn.Module):
    """Runs an inferer inside ``forward``, as DDP does not intercept other methods."""

    def __init__(self, network: nn.Module, inferer: Callable[..., Any]) -> None:
        super().__init__()
        self.network, self.inferer = network, inferer

    def forward(self, images: Tensor) -> Any:
        return self.inferer(images, self.network)


def wrap_distributed(network: nn.Module, inferer: Callable[..., Any]) -> nn.Module:
    """Return a module from images to logits, whose backward pass averages over the ranks."""
    forward = _Forward(network, inferer)
    if ranks.get_world_size() == 1:
        return forward
    # A static graph allows for parameters that an ablation leaves unused.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # 2.13 has no new name.
        return DistributedDataParallel(forward, static_graph=True, broadcast_buffers=False)


def average_statistics(network: nn.Module) -> None:
    """Average the BatchNorm running statistics of ``network`` over all ranks, in place."""
    for module in network.modules() if ranks.get_world_size() > 1 else ():
        for name in ("running_mean", "running_var"):
            if (statistic := getattr(module, name, None)) is not None:
                distributed.all_reduce(statistic)
                statistic /= ranks.get_world_size()
