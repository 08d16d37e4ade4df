"""Layer-wise learning rates and freezing, by glob patterns of parameter names."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from hybridseg.training.muon import Muon


class LayerwiseMuon(Muon):
    """Muon, with AdamW at separate rates for layers that are pretrained or too wide for Muon.

    Args:
        network: the module whose parameters are optimized.
        lr: the base learning rate.
        adam_rates: multiples of `lr`, by patterns such as `encoder.*`. The first match applies.
        weight_decay: the decoupled weight decay of matrices and kernels.
    """

    def __init__(
        self,
        network: nn.Module,
        lr: float,
        adam_rates: Mapping[str, float],
        weight_decay: float = 0.0,
    ) -> None:
        unmatched: list[Tensor] = []
        groups: dict[tuple[str, bool], list[Tensor]] = defaultdict(list)
        for name, parameter in network.named_parameters():
            pattern = next((p for p in adam_rates if fnmatchcase(name, p)), None)
            (unmatched if pattern is None else groups[pattern, parameter.ndim > 1]).append(
                parameter
            )
        super().__init__(unmatched, lr, weight_decay)
        for (pattern, has_decay), parameters in groups.items():
            options = {"lr": lr * adam_rates[pattern], "weight_decay": weight_decay * has_decay}
            self.add_param_group({"params": parameters, **options})


def freeze_parameters(network: nn.Module, patterns: Sequence[str], loaded: Collection[str]) -> None:
    """Freeze the parameters of `network` that match one of `patterns` and are named in `loaded`."""
    for name, parameter in network.named_parameters():
        if name in loaded and any(fnmatchcase(name, pattern) for pattern in patterns):
            parameter.requires_grad_(False)
