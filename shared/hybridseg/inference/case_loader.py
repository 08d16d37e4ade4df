"""Loading the cases of an evaluator."""

import math
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from monai.data import Dataset

from hybridseg import ranks
from hybridseg.data.case import get_image_paths
from hybridseg.data.prefetch import load_in_groups, load_on_demand, prefetch
from hybridseg.hardware import select_device
from hybridseg.inference.input_checks import CheckedDataset


class CaseLoader:
    """Yields each file with its case as a future, so that a bad file does not end the batch.

    Each rank gets a shard. Shorter shards are padded with None, so that the ranks stay
    synchronized.
    """

    def __init__(self, dataset: Dataset, device: str = "auto") -> None:
        self.dataset = dataset
        is_stateless = type(dataset) in (Dataset, CheckedDataset) and getattr(
            dataset.transform, "is_stateless", False
        )
        # A network on the CPU uses every core, so prefetch threads would slow it down.
        load_on_cpu = load_in_groups if is_stateless else load_on_demand
        self._load = load_on_cpu if select_device(device).type == "cpu" else prefetch

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / ranks.get_world_size())

    def __iter__(self) -> Iterator[tuple[Path, Future[Any]] | None]:
        indices = ranks.shard_items(range(len(self.dataset)))
        for index, future in zip(
            indices, self._load(self.dataset.__getitem__, indices), strict=True
        ):
            yield get_image_paths(self.dataset.data[index])[0], future
        yield from [None] * (len(self) - len(indices))
