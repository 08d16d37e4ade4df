"""A guard against wrong gradients from bf16 convolutions on a CPU.

If a spatial size of the input is under the kernel size, PyTorch's oneDNN kernel for the weight
gradient may access memory outside its buffers. It then returns wrong values or NaN, or crashes. A
3D map of depth 2 is the common case. Outputs are correct, except with few input channels, which
`inference.kernels` guards. The fault corrupts memory, so it cannot safely be detected at run time.
"""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CONVOLUTIONS = (torch.conv2d, torch.conv3d)


class ShallowMapsInFloat32(TorchFunctionMode):
    """A context in which the affected convolutions of any network run in fp32, without autocast."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in CONVOLUTIONS and _is_affected(*args, **kwargs or {}):
            with torch.autocast("cpu", enabled=False):
                output = func(args[0].float(), *args[1:], **kwargs or {})
            return output.to(torch.get_autocast_dtype("cpu"))
        return func(*args, **kwargs or {})


def _is_affected(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> bool:
    """Return whether a convolution with these arguments has a kernel larger than its input."""
    if not (x.is_cpu and torch.is_autocast_enabled("cpu")):
        return False
    dilations = cycle([dilation] if isinstance(dilation, int) else dilation)
    axes = zip(weight.shape[2:], dilations, x.shape[2:], strict=False)
    return any((kernel_size - 1) * step >= size for kernel_size, step, size in axes)
