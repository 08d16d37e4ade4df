"""CoTr's deformable sampling, and one window of the paper's network."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from statistics import median

import torch
from torch import Tensor

from benchmarks.workers import Task, Worker, measure_seconds, time_alternately
from hybridseg.acceleration.deformable_sampling import sample_with_embedding_bag
from hybridseg.acceleration.layers import accelerate
from hybridseg.inference.fused import FusedNetwork
from hybridseg.networks.blocks.detrans import sample_with_grid
from hybridseg.networks.cotr import CoTr

WINDOW = (48, 192, 192)
LEVELS = ((12, 24, 24), (6, 12, 12))
HEADS, CHANNELS, POINTS = 6, 64, 4
OFFSET_STD = 2.0  # In voxels.


def compare(rounds: int, precision: str, device: torch.device) -> Iterator[str]:
    """Yield the rows of a table of fast against plain forms. The sampling is timed on the CPU."""
    fast, plain = (
        _run_sampler(sampler, backward=False)
        for sampler in (sample_with_embedding_bag, sample_with_grid)
    )
    for title, backward in (("Sampling", False), ("Sampling, with backward", True)):
        tasks = (
            partial(_run_sampler, sampler, backward)
            for sampler in (sample_with_embedding_bag, sample_with_grid)
        )
        yield _format_row(title, tasks, rounds) + f" at most {(fast - plain).abs().max():.0e}"
    fast, plain = _predict_window(precision, device), _predict_window(None, device)
    error = (fast - plain).norm() / plain.norm()
    tasks = (partial(_predict_window, name, device) for name in (precision, None))
    yield _format_row("One window", tasks, rounds) + f" {error:.1%} of the logits' norm"


def time_window(precision: str, device: torch.device, rounds: int = 9) -> list[float]:
    """Return the median seconds for one window: fast in `precision`, and plain in fp32."""
    tasks = [partial(_predict_window, name, device) for name in (precision, None)]
    return [median(measure_seconds(task) for _ in range(rounds)) for task in tasks]


def _format_row(title: str, tasks: Iterable[Task], rounds: int) -> str:
    fast_task, plain_task = tasks
    with Worker() as fast_worker, Worker() as plain_worker:
        fast_worker.time_task(fast_task), plain_worker.time_task(plain_task)
        fast_seconds, plain_seconds = time_alternately(
            {fast_worker: fast_task, plain_worker: plain_task}, rounds
        )
    speedup = plain_seconds / fast_seconds
    return f"{title} | {fast_seconds:.3g} s | {plain_seconds:.3g} s | {speedup:.1f}x |"


@cache
def _build_samples() -> list[tuple[Tensor, ...]]:
    """Return one layer's sampling arguments for each level."""
    torch.manual_seed(0)
    coordinates = [[(torch.arange(size) + 0.5) / size for size in shape] for shape in LEVELS]
    normalized = torch.cat([torch.cartesian_prod(*axes) for axes in coordinates]).T
    size = (POINTS, 1, normalized.shape[1], HEADS)
    weights = torch.randn(2 * POINTS, *size[1:]).softmax(0).chunk(2)
    arguments = []
    for shape, weight in zip(LEVELS, weights, strict=True):
        centers = normalized * torch.tensor(shape)[:, None] - 0.5
        locations = centers[:, None, None, :, None] + OFFSET_STD * torch.randn(3, *size)
        tensors = torch.randn(1, *shape, HEADS, CHANNELS), locations, weight
        arguments.append(tuple(tensor.requires_grad_() for tensor in tensors))
    return arguments


def _run_sampler(sampler: Callable[..., Tensor], backward: bool) -> Tensor:
    with torch.set_grad_enabled(backward):
        first, second = (sampler(*level) for level in _build_samples())
        total = first + second
    if backward:
        total.backward(total.detach())
    return total.detach()


@cache
def _build_network(precision: str | None, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    network = CoTr().to(device).eval()
    return network if precision is None else FusedNetwork(accelerate(network), precision)


@cache
def _build_input(device: torch.device) -> Tensor:
    return torch.randn(1, 1, *WINDOW, generator=torch.Generator().manual_seed(0)).to(device)


@torch.inference_mode()
def _predict_window(precision: str | None, device: torch.device) -> Tensor:
    return _build_network(precision, device)(_build_input(device))
