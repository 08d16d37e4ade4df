"""Per-channel intensity normalization schemes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from hybridseg.data.case import Case
from hybridseg.errors import UserError
from hybridseg.transforms.grid import index_subsample

SCHEMES = ("zscore", "zscore_nonzero", "ct", "minmax", "fixed", "none")
MIN_WINDOW_FRACTION = 0.1  # A CT that spans less of the training window is on another scale.
AIR = -500  # Only Hounsfield units go this low.
SAMPLE_SIZE = 200_000
HOUNSFIELD_LIMIT = 4096.0  # Metal and padding stay within this magnitude on a 12-bit scale.


def is_hounsfield(channel: NDArray) -> bool:
    """Return whether ``channel`` may be in Hounsfield units, and not rescaled, shifted or MRI.

    The bounds are wide, so that any part of the body passes, also when clipped to soft tissue.
    """
    if channel.dtype.kind == "u":
        return False
    sample = channel[index_subsample(channel.shape, SAMPLE_SIZE)]

    def count_in_range(low: float, high: float) -> int:
        return int(np.count_nonzero((sample >= low) & (sample <= high)))

    body_count = count_in_range(-900, np.inf)
    has_air_or_fat = count_in_range(-1100, -40) >= 0.01 * sample.size
    has_soft_tissue = count_in_range(-200, 300) >= 0.2 * body_count
    is_shifted = (
        count_in_range(880, 1120) >= 0.1 * body_count
    )  # Stored values, in which water is about 1000.
    is_signed_bytes = count_in_range(-128, 127) == sample.size
    return has_air_or_fat and has_soft_tissue and not is_shifted and not is_signed_bytes


@dataclass(frozen=True)
class Normalizer:
    """One channel's scheme.

    ``zscore`` standardizes by the image's own mean and deviation. ``zscore_nonzero`` does so inside
    the body of a scan whose background is zero, which stays zero. ``ct`` clips from ``low`` to
    ``high``, and standardizes by the training set's ``mean`` and ``deviation``. With
    ``hounsfield``, it refuses a scan that fails ``is_hounsfield``. ``minmax`` scales from 0 to 1.
    ``fixed`` standardizes by ``mean`` and ``deviation`` alone.

    Attributes:
        true_values: the scheme takes a 2D image's stored values. Otherwise an image of more than
            8 bits is first scaled to 0-255, as runs of format 1 were trained.
        signal_limit: values up to this magnitude are never replaced as outliers.
    """

    scheme: str = "zscore"
    low: float = 0.0
    high: float = 0.0
    mean: float = 0.0
    deviation: float = 1.0
    hounsfield: bool = False
    true_values: bool = False
    signal_limit: float = 0.0

    def __post_init__(self) -> None:
        if self.scheme not in SCHEMES:
            raise ValueError(f"scheme must be one of {', '.join(SCHEMES)}, not {self.scheme}")
        if self.scheme == "ct" and not (self.low < self.high and self.deviation > 0):
            raise ValueError("the ct scheme needs low below high, and a deviation above 0")
        if self.scheme == "fixed" and not self.deviation > 0:
            raise ValueError("the fixed scheme needs a deviation above 0")

    def get_signal_limit(self) -> float:
        return max(self.signal_limit, HOUNSFIELD_LIMIT if self.scheme == "ct" else 0)

    @staticmethod
    def apply(normalizers: Sequence[Normalizer], image: Tensor, case: Case) -> None:
        """Normalize the (channel, ...) float ``image`` in place, one normalizer per channel."""
        needs_body_mask = any(normalizer.scheme == "zscore_nonzero" for normalizer in normalizers)
        body = _find_body_mask(image) if needs_body_mask else None
        for normalizer, channel in zip(normalizers, image, strict=True):
            if normalizer.scheme == "ct":
                normalizer._apply_ct_window(channel, case)
            elif normalizer.scheme == "zscore":
                _standardize(channel)
            elif normalizer.scheme == "zscore_nonzero":
                channel[body] = _standardize(channel[body])
            elif normalizer.scheme == "minmax":
                channel.sub_(channel.min()).div_(float(channel.max()) or 1)
            elif normalizer.scheme == "fixed":
                channel.sub_(normalizer.mean).div_(normalizer.deviation)

    def _apply_ct_window(self, channel: Tensor, case: Case) -> None:
        lowest, highest = map(float, channel.aminmax())
        window_fraction = (min(highest, self.high) - max(lowest, self.low)) / (self.high - self.low)
        if window_fraction < MIN_WINDOW_FRACTION or (
            self.hounsfield and not is_hounsfield(channel.numpy())
        ):
            raise UserError(
                f"{case['files']['image']}: is not in Hounsfield units. "
                f"It runs from {lowest:.4g} to {highest:.4g}, and a CT of a body has air or fat "
                "below 0 and soft tissue near 40. Use the whole scan, with its original values."
            )
        if lowest >= 0 > self.low:
            case["notes"].append("No value is negative, so these may not be Hounsfield units.")
        elif self.hounsfield and lowest > AIR > self.low:
            case["notes"].append("It has no air, so it may be clipped, unlike the training scans.")
        channel.clamp_(self.low, self.high).sub_(self.mean).div_(self.deviation)


def _standardize(values: Tensor) -> Tensor:
    mean = values.mean()
    std = values.sub_(mean).square().mean().sqrt()
    return values.div_(std) if std > 0 else values


def _find_body_mask(image: Tensor) -> Tensor:
    """Return the mask of all voxels except the zeros that are connected to the image's edge."""
    regions, _ = ndimage.label(np.pad(~image.numpy().any(0), 1, constant_values=True))
    return torch.from_numpy(regions[(slice(1, -1),) * regions.ndim] != regions.flat[0])
