"""An inference-only copy of a network, with fused layers."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from hybridseg.acceleration.mps import call_on_mps
from hybridseg.hardware import (
    configure_cudnn,
    has_onednn_for,
    is_on_mps,
    place_network,
    select_dtype,
    to_channels_last,
)
from hybridseg.inference.kernels import is_fusible, pack_layer
from hybridseg.networks.blocks.dropblock import DropBlock
from hybridseg.networks.blocks.shapes import to_scale_list

CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)
BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)
FUSIBLE_PACKAGES = ("hybridseg.", "timm.", "monai.")
STATELESS_PACKAGES = ("hybridseg.", "timm.", "torch.nn.modules.")
STEM = ["conv1", "bn1"]
TIMM_SEQUENCES = {
    "Mlp": [["fc1", "act"]],
    "FeatureListNet": [STEM],
    "BasicBlock": [STEM, ["conv2", "bn2"]],
    "Bottleneck": [[*STEM, "act1"], ["conv2", "bn2", "drop_block", "act2"], ["conv3", "bn3"]],
}


class FusedNetwork(nn.Module):
    """A copy with BatchNorm folded into convolutions, and weights cast once and channels-last.

    A batch that overflows in fp16 is computed again in fp32.

    Args:
        network: any network, which is not modified. Its plain or fast layers stay as they are;
            see `hybridseg.acceleration.layers.accelerate`.
        precision: `fp32`, `bf16`, `fp16` or `auto`.
        accelerate: if False, only cast the weights.

    Attributes:
        allows_workers: whether it runs on a CPU, and several threads may call it at once.

    Example:
        >>> network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2))
        >>> FusedNetwork(network, "fp32")(torch.zeros(1, 1, 8, 8)).shape
        torch.Size([1, 2, 6, 6])
    """

    def __init__(
        self, network: nn.Module, precision: str = "auto", accelerate: bool = True
    ) -> None:
        super().__init__()
        device = next(network.parameters()).device
        self.dtype = select_dtype(precision, device)
        fused = _copy_with_shared_storage(network).eval()
        if accelerate:
            _fold_batch_norms(fused)
        self.network = place_network(fused.to(self.dtype), device)
        self._is_on_mps = is_on_mps(network)
        if accelerate and device.type == "cpu" and has_onednn_for(self.dtype):
            _pack_layers(self.network)
        self._get_fallback: Callable[[], FusedNetwork] = cache(
            partial(FusedNetwork, network, "fp32", accelerate)
        )
        is_on_cpu = device.type == "cpu" and not self._is_on_mps
        self.allows_workers = accelerate and is_on_cpu and _is_stateless(network)

    def get_member(self, index: int) -> FusedNetwork:
        """Return the member at `index` of a fused `Ensemble`."""
        member = copy.copy(self)
        member._modules = {"network": self.network.get_submodule(f"members.{index}")}
        member._get_fallback = lambda: self._get_fallback().get_member(index)
        return member

    @torch.inference_mode()
    def forward(self, x: Tensor) -> Tensor:
        if self._is_on_mps:
            return to_scale_list(call_on_mps(self.network, x.to(self.dtype)))[0].float()
        autocast = torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32)
        with autocast, configure_cudnn(x.device, self.dtype):
            logits = to_scale_list(self.network(to_channels_last(x.to(self.dtype))))[0].float()
        if self.dtype == torch.float16 and not logits.sum().isfinite():
            return self._get_fallback()(x)
        return logits


def _is_stateless(network: nn.Module) -> bool:
    """Return whether `network` has no hook and no module that may store values between calls."""
    return all(
        type(module).__module__.startswith(STATELESS_PACKAGES)
        and not (module._forward_hooks or module._forward_pre_hooks)
        for module in network.modules()
    )


def _copy_with_shared_storage(network: nn.Module) -> nn.Module:
    """Return a deep copy whose parameters share their storage with `network`'s."""
    memo: dict[int, Tensor] = {
        id(p): nn.Parameter(p.detach(), requires_grad=False) for p in network.parameters()
    }
    # DynUNet keeps its last auxiliary outputs in a list, and those cannot be copied.
    lists = (v for module in network.modules() for v in vars(module).values() if type(v) is list)
    memo |= {id(t): t.detach() for items in lists for t in items if getattr(t, "grad_fn", None)}
    return copy.deepcopy(network, memo)


def _pack_layers(network: nn.Module) -> None:
    """Replace each layer's `forward` by a oneDNN kernel, fused with any following activation."""
    use_counts = Counter(module for _, module in network.named_modules(remove_duplicate=False))
    for module, pairs in list(_iterate_layer_pairs(network)):
        next_names = dict(pairs)
        for name, layer in list(module.named_children()):
            activation: Any = getattr(module, next_names.get(name, ""), None)
            should_fuse = is_fusible(activation) and use_counts[layer] == 1
            if kernel := pack_layer(layer, activation if should_fuse else nn.Identity()):
                layer.forward = kernel
                if should_fuse:
                    setattr(module, next_names[name], nn.Identity())


def _fold_batch_norms(network: nn.Module) -> None:
    """Merge each BatchNorm into the convolution before it."""
    for module, pairs in list(_iterate_layer_pairs(network)):
        for first, second in pairs:
            convolution = getattr(module, first, None)
            norm: Any = getattr(module, second, None)
            # timm's subclasses of BatchNorm hold an activation too.
            if isinstance(convolution, CONVOLUTIONS) and type(norm) in BATCH_NORMS:
                if "weight" not in convolution._parameters:  # A hook computes it.
                    continue
                transposed = isinstance(convolution, nn.ConvTranspose2d)
                statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
                setattr(module, first, folded := copy.copy(convolution))  # It may be used twice.
                folded._parameters = {}
                folded.weight, folded.bias = fuse_conv_bn_weights(
                    convolution.weight, convolution.bias, *statistics, transposed
                )
                setattr(module, second, nn.Identity())


def _iterate_layer_pairs(
    module: nn.Module, is_called_in_order: bool = True
) -> Iterator[tuple[nn.Module, list[tuple[str, str]]]]:
    """Yield each module with the names of its consecutive layers.

    A user's module may call the layers of an `nn.Sequential` separately, so those have no pairs.
    """
    yield module, _list_layer_pairs(module) if is_called_in_order else []
    if type(module) not in (nn.Sequential, nn.ModuleList):
        is_called_in_order = type(module).__module__.startswith(FUSIBLE_PACKAGES)
    for child in module.children():
        yield from _iterate_layer_pairs(child, is_called_in_order)


def _list_layer_pairs(module: nn.Module) -> list[tuple[str, str]]:
    """Return the pairs of consecutive layers in an `nn.Sequential` or a known timm block."""
    module_class = type(module)
    sequences = (
        TIMM_SEQUENCES.get(module_class.__name__, [])
        if module_class.__module__.startswith("timm.")
        else []
    )
    if module_class is nn.Sequential:
        sequences = [list(module._modules)]
    return [
        pair
        for sequence in sequences
        for pair in pairwise(
            name
            for name in sequence
            if not isinstance(getattr(module, name, None), DropBlock | nn.Identity)
        )
    ]
