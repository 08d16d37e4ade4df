"""A CUDA device that computes on the CPU, so that the GPU code paths run in tests.

Tensors stay ordinary CPU tensors. A mark on their storage makes them report `cuda:0`, and a torch
function mode refuses what CUDA refuses: mixed devices, NumPy conversion and a CPU generator. A CUDA
graph records its operators and replays them, and refuses uploads and reads while it records.
CUDA's kernels, autocast rules and streams are not simulated; `tools/check_gpu` runs those.
"""

import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
DEVICE_PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
HOST_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero"}
MIXING_ALLOWED = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "_use_cudnn_ctc_loss"}
INDEXING = {"__getitem__": 1, "__setitem__": 1}  # The argument that may be on the host.

counts = Counter()
"""The number of `synchronizations` and graph `replays` so far."""
_recording = []


def _list_tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_simulated", False)


def _mark_as_gpu(values):
    for tensor in _list_tensors(values):
        with torch._C.DisableTorchFunction():
            tensor.untyped_storage().is_simulated = True
    return values


def _synchronize(operation):
    if _recording:
        raise RuntimeError(f"{operation} is not permitted while a CUDA graph is being captured")
    counts["synchronizations"] += 1


def _move(tensor, name, args, kwargs):
    """Implement `Tensor.to`, `Tensor.cuda` and `Tensor.cpu`."""
    if name != "to":
        args, kwargs = (name,), {}
    elif args and isinstance(args[0], Tensor):
        args = (GPU if _is_on_gpu(args[0]) else "cpu", args[0].dtype)
    copy = kwargs.pop("copy", False)
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    to_gpu = _is_on_gpu(tensor) if device is None else device.type == "cuda"
    if (crosses := to_gpu != _is_on_gpu(tensor)) and (_recording or not (to_gpu and non_blocking)):
        _synchronize("a transfer")
    memory_format = memory_format or torch.preserve_format
    moved = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=memory_format)
    return _mark_as_gpu(moved) if to_gpu else moved


class _DeviceMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in ("to", "cuda", "cpu") and "meta" not in str(
            kwargs.get("device", args[0].device)
        ):
            return _move(args[0], name, args[1:], kwargs)
        if name == "pin_memory":
            return args[0]
        if name == "_parse_to":
            return func(*args, **kwargs)
        checked = [value for index, value in enumerate(args) if index != INDEXING.get(name)]
        tensors = _list_tensors((checked, kwargs))
        is_on_gpu = any(map(_is_on_gpu, tensors))
        if is_on_gpu:
            if name == "__get__" and func.__self__.__name__ in DEVICE_PROPERTIES:
                return DEVICE_PROPERTIES[func.__self__.__name__]
            self._check_arguments(name, args, kwargs, tensors)
            is_on_gpu = name != "copy_" or _is_on_gpu(args[0])
        if kwargs.get("device") is not None:
            is_on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if is_on_gpu else kwargs["device"]
            if is_on_gpu and name in ("tensor", "as_tensor"):
                _synchronize("an upload")
        result = func(*args, **kwargs)
        return _mark_as_gpu(result) if is_on_gpu else result

    def _check_arguments(self, name, args, kwargs, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in HOST_READS:
            _synchronize(name)
        if name not in MIXING_ALLOWED and any(t.ndim and not _is_on_gpu(t) for t in tensors):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if name == "__getitem__" and not _is_on_gpu(args[0]):
            raise RuntimeError("indices should be on the same device as the indexed tensor")
        if kwargs.get("generator") is not None and not hasattr(kwargs["generator"], "is_simulated"):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        if torch.device(device).type == "cuda":
            self.is_simulated = True


class _Graph(TorchDispatchMode):
    """Capturing also computes the results here, so the first replay has nothing left to do."""

    def __init__(self):
        super().__init__()
        self.operations, self.is_fresh = [], True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.dynamic_output_shape in func.tags and func is not torch.ops.aten.index.Tensor:
            _synchronize(func)
        result = func(*args, **kwargs or {})
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            # Aliases, as autograd would copy a gradient that something else refers to.
            alias = lambda t: t.data if isinstance(t, Tensor) else t  # noqa: E731
            self.operations.append(
                torch.utils._pytree.tree_map(alias, (func, args, kwargs, result))
            )
        return result

    @torch.no_grad()
    def replay(self):
        counts["replays"] += 1
        with torch._C.DisableTorchFunction():
            for func, args, kwargs, outputs in [] if self.is_fresh else self.operations:
                results = _list_tensors(func(*args, **kwargs or {}))
                for output, result in zip(_list_tensors(outputs), results, strict=True):
                    output.copy_(result)
        self.is_fresh = False


@contextmanager
def _capture(graph, **options):
    _recording.append(graph)
    try:
        with graph:
            yield
    finally:
        _recording.clear()


def install_simulated_cuda(capability=(8, 0)):
    """Give this process one GPU. It cannot be undone, so call it in a subprocess."""
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": "Simulated GPU",
        "is_current_stream_capturing": False,
        "mem_get_info": (2**34, 2**34),
        "memory_reserved": 0,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(("_lazy_init", "manual_seed_all", "set_rng_state", "synchronize")),
        **dict.fromkeys(("device", "stream"), nullcontext()),
        **dict.fromkeys(("Stream", "current_stream"), Mock()),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.CUDAGraph, torch.cuda.graph, torch.Generator = _Graph, _capture, _Generator
    torch.accelerator.current_accelerator = lambda *args, **kwargs: None
    autocast = torch.autocast
    torch.autocast = lambda device_type, *args, **kwargs: autocast("cpu", *args, **kwargs)

    run_thread = threading.Thread.run
    threading.Thread.run = lambda thread: (_DeviceMode().__enter__(), run_thread(thread))[1]
    _DeviceMode().__enter__()
