"""Dividing PyTorch's CPU threads among the batches of one image.

The threads of one operator synchronize after every layer, and all but one idle in Python code.
Workers that each have their own threads and their own batch do neither.

Rounding depends on an operator's thread count. An item's thread count therefore follows from its
index and the number of items, and never from scheduling.
"""

import math
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from hybridseg.data.prefetch import load_on_demand, submit_ahead
from hybridseg.hardware import CPU, get_device_memory

MAX_WORKERS = 8  # They share the interpreter lock, so further cores go to each worker's operators.
BYTES_PER_PIXEL = 8192  # A worker's memory allowance for each pixel of a batch.
MAX_BATCH_PIXELS = 2**19  # The operators of a larger batch use several threads efficiently.


def get_worker_limit(batch_pixels: int) -> int:
    """Return the number of batches of `batch_pixels` pixels that may run concurrently on a CPU."""
    if batch_pixels > MAX_BATCH_PIXELS:
        return 1
    return max(1, min(MAX_WORKERS, get_device_memory(CPU) // (BYTES_PER_PIXEL * batch_pixels)))


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], worker_limit: int
) -> Generator[Future[Result]]:
    """Yield a future of `function(item)` for each item, in order. Closing cancels the rest.

    A last round that would leave at least half of the workers idle has fewer workers with more
    threads each. A single worker is the calling thread.
    """
    thread_count = torch.get_num_threads()
    worker_count = min(len(items), thread_count // math.ceil(thread_count / worker_limit))
    if worker_count <= 1:
        yield from load_on_demand(function, items)
        return
    remainder = len(items) % worker_count
    split_index = len(items) - (remainder if remainder <= worker_count / 2 else 0)
    pool = _start_workers(worker_count)
    try:
        for future in submit_ahead(pool, function, items[:split_index], 2 * worker_count):
            future.exception()  # Waits, so that the shutdown cancels no yielded future.
            yield future
    finally:
        pool.shutdown(cancel_futures=True)
    yield from map_concurrently(function, items[split_index:], worker_limit)


def _start_workers(worker_count: int) -> ThreadPoolExecutor:
    """Return a pool whose workers divide the threads of the calling thread equally."""
    thread_count, barrier = torch.get_num_threads(), threading.Barrier(worker_count)

    def configure_worker(index: int) -> None:
        torch.get_num_threads()  # A thread's first call applies the process's default.
        torch.set_num_threads(thread_count // worker_count)
        barrier.wait()  # No worker takes a second index.

    pool = ThreadPoolExecutor(worker_count)
    try:
        list(pool.map(configure_worker, range(worker_count)))
    finally:
        barrier.abort()
        torch.set_num_threads(thread_count)  # Each call also sets the default for new threads.
    return pool
