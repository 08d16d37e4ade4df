"""Loading cases in threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import batched

import torch

from hybridseg import ranks
from hybridseg.errors import UserError, to_failure
from hybridseg.hardware import is_out_of_memory
from hybridseg.io.limits import ReadDeferred, defer_large_reads
from hybridseg.progress import create_transient_bar

MAX_GROUP_SIZE = 8
MAX_GROUPED_PIXELS = 2**22  # A larger image is loaded alone.


def prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    """Yield a future of ``function(item)`` for each item, in order, with a bounded lookahead."""
    worker_count = min(torch.get_num_threads(), 4)
    with ThreadPoolExecutor(worker_count) as pool:
        yield from submit_ahead(pool, function, items, worker_count)


def submit_ahead[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], lookahead: int
) -> Iterator[Future[Result]]:
    """Yield each item's future in order, after submitting up to ``lookahead`` further items."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) > lookahead:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def load_on_demand[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    """Yield futures like ``prefetch``, but compute each lazily in the calling thread."""
    for item in items:
        future: Future[Result] = Future()
        try:
            future.set_result(function(item))
        except Exception as error:
            future.set_exception(error)
        yield future


def load_in_groups[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    """Yield futures like ``load_on_demand``, but load one small image for each core at once.

    No thread runs while the caller has a future. An image that is large, or exhausts the memory,
    is loaded in the calling thread when it is due.
    """

    def load_small_image(item: Item) -> Result:
        with defer_large_reads(MAX_GROUPED_PIXELS):
            return function(item)

    for group in batched(items, min(torch.get_num_threads(), MAX_GROUP_SIZE), strict=False):
        if len(group) == 1:
            yield from load_on_demand(function, group)
            continue
        with ThreadPoolExecutor(len(group)) as pool:
            futures = [pool.submit(load_small_image, item) for item in group]
        for item, future in zip(group, futures, strict=True):
            error = future.exception()
            is_deferred = error and (isinstance(error, ReadDeferred) or is_out_of_memory(error))
            yield from load_on_demand(function, [item]) if is_deferred else [future]


def map_cases[Item, Result](
    title: str, function: Callable[[Item], Result], items: Sequence[Item]
) -> tuple[list[Result], list[UserError]]:
    """Apply ``function`` to ``items``, and return the results and the failed items' errors.

    The items are sharded over the ranks, and every rank receives all results and errors. ``title``
    labels the progress bar.
    """
    results, errors, items = [], [], ranks.shard_items(items)
    for future in create_transient_bar(title, len(items), prefetch(function, items)):
        try:
            results.append(future.result())
        except Exception as error:
            errors.append(to_failure(error))
    return ranks.all_gather_lists(results), ranks.all_gather_lists(errors)
