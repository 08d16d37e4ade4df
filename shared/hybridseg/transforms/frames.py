"""Preparing a loop or a cine volume frame by frame. Any other case is its only frame."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from hybridseg.data.case import Case


def split_frames(case: Case, key: str = "image") -> list[NDArray]:
    return list(np.moveaxis(case[key], -1, 0)) if "frames" in case else [case[key]]


def join_frames(images: list[torch.Tensor], case: Case) -> torch.Tensor:
    """Join frames as if they were further slices, which a 2D network takes one by one."""
    if "frames" not in case:
        return images[0]
    return (torch.cat if "geometry" in case else torch.stack)(images, 1)


def regroup_frames(slabs: Iterable[torch.Tensor], case: Case) -> Iterator[torch.Tensor]:
    """Yield each frame, from slabs of the result of ``join_frames``."""
    is_volume, planes = "geometry" in case, []
    for slab in slabs:
        for plane in slab.split(1, 1):
            planes.append(plane)
            if not is_volume or len(planes) == case["grid"].shape[0]:
                yield torch.cat(planes, 1) if is_volume else plane[:, 0]
                planes = []
