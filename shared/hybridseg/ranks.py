"""Collective operations over the ranks of torchrun. A single process is the only rank."""

import atexit
import logging
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import distributed

from hybridseg.errors import UserError
from hybridseg.resources import count_cores

_is_initialized = False  # False for a process group that the application created.


def init_process_group(
    backend: str | None = None, init_method: str | None = None, timeout_minutes: float = 720
) -> None:
    """Join torchrun's process group, if there is one. It is destroyed at exit."""
    global _is_initialized
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1 and "RANK" in os.environ and not distributed.is_initialized():
        if gpu_count := torch.cuda.is_available() and torch.cuda.device_count():
            torch.cuda.set_device(get_local_rank() % gpu_count)
        distributed.init_process_group(
            backend or ("cpu:gloo,cuda:nccl" if gpu_count else "gloo"),
            init_method,
            timedelta(minutes=timeout_minutes),
            world_size,
            int(os.environ["RANK"]),
        )
        atexit.register(distributed.destroy_process_group)
        _is_initialized = True
        _divide_cores()
    if not is_rank_zero():
        logging.getLogger("hybridseg").setLevel(logging.ERROR)


def _divide_cores() -> None:
    """Divide the cores among the ranks, unless OMP_NUM_THREADS is the user's and not torchrun's."""
    launcher = psutil.Process().parent()
    if "TORCHELASTIC_RUN_ID" in os.environ and "OMP_NUM_THREADS" not in launcher.environ():
        core_count = min(count_cores(), psutil.cpu_count(logical=False) or 1)
        torch.set_num_threads(max(1, core_count // count_local_ranks()))


def count_local_ranks() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if _is_initialized else 1


def get_world_size() -> int:
    return distributed.get_world_size() if _is_initialized else 1


def get_rank() -> int:
    return distributed.get_rank() if _is_initialized else 0


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def is_rank_zero() -> bool:
    """Return whether this is rank 0, which logs and writes the shared outputs."""
    return get_rank() == 0


def shard_items[Value](items: Sequence[Value]) -> Sequence[Value]:
    """Return this rank's contiguous shard of ``items``. No shard is longer than rank 0's."""
    start, stop = (-(-len(items) * n // get_world_size()) for n in (get_rank(), get_rank() + 1))
    return items[start:stop]


def all_gather[Value](value: Value) -> list[Value]:
    """Return each rank's ``value`` in rank order. It blocks until every rank has called it."""
    values: list[Any] = [value] * get_world_size()
    if _is_initialized:
        distributed.all_gather_object(values, value)
    return values


def all_gather_lists[Value](items: list[Value]) -> list[Value]:
    return [item for rank_items in all_gather(items) for item in rank_items]


def all_reduce_max(value: float) -> float:
    """Return the maximum of ``value`` over all ranks, using one all-reduce."""
    if not _is_initialized:
        return value
    tensor = torch.tensor(value, dtype=torch.float64)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return tensor.item()


def run_on_rank_zero[Value](function: Callable[[], Value]) -> Value:
    """Call ``function`` on rank 0. All ranks return its result or raise its ``UserError``."""
    if not _is_initialized:
        return function()
    outcome: Any = None
    if is_rank_zero():
        try:
            outcome = function()
        except UserError as error:
            outcome = type(error)(str(error))
    if isinstance(outcome := all_gather(outcome)[0], UserError):
        raise outcome
    return outcome
