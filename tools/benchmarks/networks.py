"""Each network alone on a CPU, against its plain form in eager fp32, with random weights."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.workers import Task
from hybridseg.acceleration.preparation import prepare_network
from hybridseg.hardware import CPU, select_dtype
from hybridseg.inference.fused import FusedNetwork
from hybridseg.networks import cotr, unet
from hybridseg.networks.doutransnet import DouTransNet
from hybridseg.networks.pda_unet import PDAUNet
from hybridseg.networks.swin_link import SwinLink
from hybridseg.networks.wnet import WNet
from hybridseg.training.gradient_step import GradientStep

HEADING = "Network | Batch | Inference | Ratio | Difference | Forward and backward | Ratio"


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    batch_shape: tuple[int, ...]


def _build_scratch_unet(variant: str, strides: list[list[int]]) -> nn.Module:
    return unet.UNet(1, 4, strides=strides, **unet.VARIANTS[variant])


WORKLOADS = {
    "unet_dinov2": Workload(partial(unet.UNet, 3, 2, "dinov2_small"), (2, 3, 224, 224)),
    "unet_convnext": Workload(partial(unet.UNet, 1, 4, "convnext_pico"), (4, 1, 128, 128)),
    "unet_tiny_2d": Workload(partial(_build_scratch_unet, "tiny", [[2] * 2] * 4), (4, 1, 96, 96)),
    "unet_tiny_3d": Workload(
        partial(_build_scratch_unet, "tiny", [[2] * 3] * 3), (2, 1, 32, 32, 32)
    ),
    "unet_large_3d": Workload(
        partial(_build_scratch_unet, "large", [[2] * 3] * 3), (1, 1, 32, 48, 48)
    ),
    "cotr_medium": Workload(partial(cotr.CoTr, **cotr.VARIANTS["medium"]), (1, 1, 48, 112, 112)),
    "doutransnet_tiny": Workload(
        partial(DouTransNet, image_size=(200, 200), layers=1), (4, 1, 200, 200)
    ),
    "swin_link": Workload(partial(SwinLink, encoder="T+"), (2, 3, 224, 224)),
    "pda_unet": Workload(PDAUNet, (8, 1, 64, 64)),
    "wnet_3d": Workload(partial(WNet, 3, 1, 3, [16, 32, 48, 64, 96]), (1, 1, 32, 48, 32)),
    "cotr_paper": Workload(cotr.CoTr, (1, 1, 48, 96, 96)),
    "doutransnet_paper": Workload(DouTransNet, (2, 1, 224, 224)),
    "swin_link_b": Workload(partial(SwinLink, encoder="B"), (1, 3, 224, 224)),
    "wnet_2d_paper": Workload(partial(WNet, 2, 3, 2), (2, 3, 256, 256)),
    "wnet_3d_paper": Workload(partial(WNet, 3, 1, 3), (1, 1, 48, 64, 64)),
}


def compare(names: Sequence[str], rounds: int, precision: str) -> Iterator[str]:
    """Yield a row for each of the `WORKLOADS` in `names`. The optimizer is not timed."""
    for name in names:
        torch.manual_seed(0)
        plain, images = WORKLOADS[name].build(), torch.randn(WORKLOADS[name].batch_shape)
        fast = prepare_network(copy.deepcopy(plain), "cpu")
        with torch.inference_mode():
            predict = [
                partial(net, images) for net in (FusedNetwork(fast, precision), plain.eval())
            ]
            logits, expected = (task() for task in predict)
            inference = _format_cells(*time_interleaved(predict, rounds))
        difference = (logits - expected).norm() / expected.norm()
        forwards = build_training_forward(fast, precision), plain.train()
        steps = [partial(backpropagate, forward, images) for forward in forwards]
        time_interleaved(steps, 1)
        training = _format_cells(*time_interleaved(steps, rounds))
        batch = "×".join(map(str, (len(images), *images.shape[2:])))
        yield f"`{name}` | {batch} | {inference} | {difference:.0e} | {training}"


def build_training_forward(network: nn.Module, precision: str) -> Callable[..., object]:
    """Return the forward pass of the trainer's step."""
    optimizer, dtype = torch.optim.SGD(network.parameters()), select_dtype(precision, CPU)
    step = GradientStep(network, lambda x, net: net(x), torch.sum, optimizer, CPU, dtype, None)
    return step.predict


def backpropagate(forward: Callable[..., object], images: Tensor) -> None:
    logits = forward(images)
    assert isinstance(logits, Tensor)
    logits.square().mean().backward()


def time_interleaved(tasks: Sequence[Task], rounds: int) -> list[float]:
    """Return each task's minimum seconds: CPU time on one thread, and otherwise wall time."""
    read_clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    timings: list[list[float]] = [[] for _ in tasks]
    for _ in range(rounds):
        for task, seconds in zip(tasks, timings, strict=True):
            started = read_clock()
            task()
            seconds.append(read_clock() - started)
    return list(map(min, timings))


def _format_cells(fast_seconds: float, plain_seconds: float) -> str:
    return f"{fast_seconds:.2g} s | {plain_seconds / fast_seconds:.1f}x"
