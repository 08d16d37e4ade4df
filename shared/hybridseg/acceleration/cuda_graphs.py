"""Replaying a function's CUDA kernels without the cost of launching each from Python.

A training step of these networks launches thousands of short kernels, so in eager mode a GPU
mostly waits for the interpreter.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hybridseg.hardware import has_cuda_context

WARM_UP_CALL_COUNT = 3  # cuDNN selects its algorithms, and libraries allocate their workspaces.


class GraphedFunction[Output]:
    """Calls `function`, or replays it as a CUDA graph once it has seen the same shapes repeatedly.

    On any other device than a GPU, it only calls `function`.

    Args:
        function: takes tensors. It must neither wait for the GPU nor upload to it, and must launch
            the same kernels on each call. A replay overwrites the tensors of the previous result.
    """

    def __init__(self, function: Callable[..., Output]) -> None:
        self.function = function
        self._signature: list[tuple[torch.Size, torch.dtype]] = []

    def __call__(self, *inputs: Tensor) -> Output:
        if not has_cuda_context(device := inputs[0].device):
            return self.function(*inputs)
        if (signature := [(tensor.shape, tensor.dtype) for tensor in inputs]) != self._signature:
            self._signature, self._call_count = signature, 0
            self._stream = torch.cuda.Stream(device)
        self._call_count += 1
        with torch.cuda.device(device):
            if self._call_count <= WARM_UP_CALL_COUNT:
                return self._warm_up(inputs)
            if self._call_count == WARM_UP_CALL_COUNT + 1:
                self._capture(inputs)
            torch._foreach_copy_(self._inputs, inputs)
            self._graph.replay()
        return self._output

    def _warm_up(self, inputs: tuple[Tensor, ...]) -> Output:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self.function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture(self, inputs: tuple[Tensor, ...]) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
            self._output = self.function(*self._inputs)


def is_capturable(network: nn.Module, loss: Any, inferer: Any) -> bool:
    """Return whether a training step consists of this library's parts alone.

    A replay skips all Python code, so it would silently drop a hook, a random draw or a branch in
    a user's own part.
    """
    loss_parts = list(loss.modules()) if isinstance(loss, nn.Module) else [loss]
    part_modules = [type(part).__module__ for part in (network, *loss_parts)]
    has_hooks = any(
        layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
        for layer in network.modules()
    )
    return (
        all(name.startswith("hybridseg.") for name in part_modules)
        and type(inferer).__module__.startswith(("hybridseg.", "monai.inferers."))
        and not has_hooks
    )
