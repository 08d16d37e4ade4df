"""The box that a plan's ``crop`` keeps of an image."""

from functools import reduce

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.errors import UserError
from hybridseg.transforms.frames import split_frames
from hybridseg.transforms.grid import find_bounding_box
from hybridseg.transforms.normalization import AIR
from hybridseg.transforms.scan_area import find_scan_box

CROPS = ("nonzero", "body", "scan", "none")


def find_crop_box(channels: NDArray, crop: str, case: Case) -> tuple[slice, ...]:
    """Return the box for one of ``CROPS``. A constant image is refused."""
    if channels.min() == channels.max():
        raise UserError(f"{case['files']['image']}: is blank.")
    if crop == "body" and (solid := channels[0] > max(AIR, channels[0].min())).any():
        return find_bounding_box(solid)
    if crop == "scan" and "geometry" not in case:
        if "display" in case:  # Its thresholds are for values from 0 to 255.
            channels = reduce(np.maximum, split_frames(case, "display"))
        return find_scan_box(channels)
    faces = (np.moveaxis(channels, a, 0)[end] for a in range(1, channels.ndim) for end in (0, -1))
    if crop == "none" or all(face.any() for face in faces):  # Needs no pass over the interior.
        return tuple(slice(0, size) for size in channels.shape[1:])
    return find_bounding_box(reduce(np.logical_or, channels))
