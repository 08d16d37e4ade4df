"""An ensemble of networks with the same architecture."""

import copy

from torch import Tensor, nn


class Ensemble(nn.Module):
    """Averages the logits of its members, in fp32.

    Args:
        member: the network to copy. Each copy has its own weights.
        count: the number of members.
    """

    def __init__(self, member: nn.Module, count: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(copy.deepcopy(member) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        total = x.new_zeros(()).float()
        for member in self.members:
            total = total + member(x).float()
        return total / len(self.members)
