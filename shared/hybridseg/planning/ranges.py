"""Checking an image's units and sizes against those of a run's training set.

Training stores the range of each image statistic. An image far outside a range gets a warning, or
is refused if its mask would be meaningless. The margins are wide, as a training set may be small.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.errors import UserError
from hybridseg.planning.distribution import OVERRIDE_HINT
from hybridseg.transforms.grid import index_subsample
from hybridseg.transforms.normalization import AIR, is_hounsfield

SAMPLE_SIZE = 20_000
WARNING_FACTOR, ERROR_FACTOR = 2.5, 6.0  # Outside the range, for sizes and intensity scales.
WARNING_SHIFT = 0.3  # For a statistic that runs from 0 to 1.
MIN_CHROMA, MIN_COLOR_FRACTION = 12, 0.25  # An image is in color if this fraction has that chroma.
MAX_MASK_LEVELS, MIN_IMAGE_LEVELS = 16, 64

Traits = dict[str, float]
Ranges = dict[str, list[float]]


def measure_ranges(case: Case) -> Traits:
    """Return the statistics of a loaded case. A channel's keys end in its index."""
    image, true_values = case["display" if "display" in case else "original"], case["original"]
    if "frames" in case:
        image, true_values = image[..., 0], true_values[..., 0]
    index = index_subsample(image.shape[1:], SAMPLE_SIZE)
    sample = np.ascontiguousarray(image[index])  # Reducing interleaved channels is slow.
    if geometry := case.get("geometry"):
        is_non_singleton = np.array(geometry.shape) > 1
        spacing = np.sort(
            geometry.spacing[is_non_singleton] if is_non_singleton.sum() > 1 else geometry.spacing
        )
        width = np.median(geometry.spacing * geometry.shape)
        statistics = {"pixel": spacing[:2].mean(), "thickness": spacing[-1], "width": width}
        statistics = statistics if geometry.has_spacing else {}
    else:
        statistics = {"side": np.sqrt(np.prod(image.shape[1:]))}
        if len(image) == 3:
            statistics["colour"] = (np.ptp(sample, axis=0) > MIN_CHROMA).mean()
        for channel_index, channel in enumerate(true_values[index]):
            low, high = _get_percentiles(_sort_values(channel), (1, 99))
            statistics |= {
                f"true span {channel_index}": high - low,
                f"true high {channel_index}": high,
            }
    for channel_index, channel in enumerate(sample):
        statistics |= {
            f"{name} {channel_index}": value for name, value in _measure_channel(channel).items()
        }
    return {name: float(value) for name, value in statistics.items()}


def _measure_channel(values: NDArray) -> dict[str, Any]:
    sorted_values = _sort_values(values)
    low, median, high = _get_percentiles(sorted_values, (1, 50, 99))
    return {
        "levels": 1 + np.count_nonzero(sorted_values[1:] != sorted_values[:-1]),
        "ct": sorted_values[0] < AIR and is_hounsfield(values),
        "span": high - low,
        "high": high,
        "midtone": (median - low) / (high - low or 1),
        "zeros": np.mean(values == 0),
    }


def _sort_values(values: NDArray) -> NDArray:
    return np.sort(values.astype(np.float64), axis=None)


def _get_percentiles(sorted_values: NDArray, percents: Sequence[float]) -> NDArray:
    """Equal `np.percentile`, whose partition is slower than a sort if values repeat often."""
    indices = np.arange(len(sorted_values))
    return np.interp(np.multiply(percents, indices[-1] / 100), indices, sorted_values)


def merge_ranges(statistics: Sequence[Traits]) -> Ranges:
    names = dict.fromkeys(name for case in statistics for name in case)
    columns = {name: [case[name] for case in statistics if name in case] for name in names}
    return {
        name: [float(f"{reduce(v):.4g}") for reduce in (min, max)] for name, v in columns.items()
    }


def get_layout(statistics: Mapping[str, Any]) -> set[str]:
    """Return the keys that identify the number of channels, and a 2D image as against a volume."""
    return {name for name in statistics if name == "side" or name.startswith("levels ")}


class CheckRangesd:
    """Warns about or refuses a case outside the training ranges. It runs after ``LoadCased``.

    Args:
        ranges: the minimum and maximum of each statistic, from ``merge_ranges``.
        normalisation: each channel's scheme, which decides the differences that reach the network.
        rescaled: whether the plan scales every 2D image to one size.
        refuse: raise ``UserError`` for a severe mismatch. Otherwise it is a warning.
        widest: the largest field of view in mm, for weights that take only crops.
    """

    def __init__(
        self,
        ranges: Ranges,
        normalisation: Sequence[Mapping[str, Any]],
        rescaled: bool,
        refuse: bool,
        widest: float | None = None,
    ) -> None:
        self.ranges, self.rescaled, self.refuse = ranges, rescaled, refuse
        self.schemes = [channel.get("scheme", "zscore") for channel in normalisation]
        self.uses_true_values = [channel.get("true_values", False) for channel in normalisation]
        self.max_width = widest or np.inf

    def __call__(self, case: Case) -> Case:
        statistics, warnings = measure_ranges(case), []
        if statistics["levels 0"] == 1:
            return case  # Another check refuses a blank image.
        for is_error, message in self.find_mismatches(statistics):
            if is_error and self.refuse:
                raise UserError(f"{case['files']['image']}: {message} {OVERRIDE_HINT}")
            warnings.append(message)
        return case | {"notes": case["notes"] + warnings}

    def find_mismatches(self, statistics: Traits) -> list[tuple[bool, str]]:
        """Return ``(is_error, message)`` for each mismatch."""
        return [*self._check_sizes(statistics), *self._check_intensities(statistics)]

    def _get_excess_factor(self, statistics: Traits, name: str) -> float:
        """Return the ratio of the statistic ``name`` to the nearest value in its range."""
        if name not in self.ranges or name not in statistics:
            return 1.0
        return statistics[name] / ((statistics[name] - self._get_excess(statistics, name)) or 1)

    def _get_excess(self, statistics: Traits, name: str) -> float:
        low, high = self.ranges[name]
        return statistics[name] - min(max(statistics[name], low), high)

    def _format_comparison(self, statistics: Traits, name: str, unit: str = "") -> str:
        low, high = (f"{value:.4g}" for value in self.ranges[name])
        trained = low if low == high else f"{low} to {high}"
        return f"{statistics[name]:.4g}{unit}, and training had {trained}{unit}."

    def _check_sizes(self, statistics: Traits) -> Iterator[tuple[bool, str]]:
        pixel, thickness, width, size = (
            self._get_excess_factor(statistics, name)
            for name in ("pixel", "thickness", "width", "side")
        )
        if statistics.get("width", 0) > self.max_width and pixel <= ERROR_FACTOR:
            sizes = self._format_comparison(statistics, "width", " mm")
            yield True, f"Its field of view is {sizes} Crop it as those were."
        elif pixel > WARNING_FACTOR or max(pixel, width) < 1 / WARNING_FACTOR:
            is_error = pixel > ERROR_FACTOR or max(pixel, width) < 1 / ERROR_FACTOR
            sizes = self._format_comparison(statistics, "pixel", " mm")
            yield is_error, f"Its voxel spacing is {sizes} Check the header's units."
        elif thickness > WARNING_FACTOR:
            yield (
                False,
                f"Its slice spacing is {self._format_comparison(statistics, 'thickness', ' mm')}",
            )
        elif not 1 / WARNING_FACTOR < width < WARNING_FACTOR:
            yield (
                False,
                f"Its field of view is {self._format_comparison(statistics, 'width', ' mm')}",
            )
        if size < 1 / WARNING_FACTOR or (size > WARNING_FACTOR and not self.rescaled):
            yield (
                False,
                f"Its mean side is {self._format_comparison(statistics, 'side', ' pixels')}",
            )
        if "colour" in statistics and "colour" in self.ranges:
            min_color, max_color = self.ranges["colour"]
            if statistics["colour"] == 0 and min_color > MIN_COLOR_FRACTION:
                yield False, "It is grey, and all training photos were in colour."
            elif statistics["colour"] > MIN_COLOR_FRACTION > 5 * max_color:
                yield False, "It is in colour, and all training photos were grey."

    def _check_intensities(self, statistics: Traits) -> Iterator[tuple[bool, str]]:
        mismatches = set()
        for channel_index, scheme in enumerate(self.schemes):
            if f"levels {channel_index}" in statistics and (
                mismatch := self._check_channel(statistics, channel_index, scheme)
            ):
                has_channel_prefix = len(self.schemes) > 1 and "colour" not in statistics
                mismatches.add(
                    (mismatch[0], f"Channel {channel_index}: " * has_channel_prefix + mismatch[1])
                )
        yield from sorted(mismatches, reverse=True)

    def _check_channel(
        self, statistics: Traits, channel_index: int, scheme: str
    ) -> tuple[bool, str] | None:
        levels, ct, span, high, midtone, zeros = (
            f"{name} {channel_index}"
            for name in ("levels", "ct", "span", "high", "midtone", "zeros")
        )
        if (
            self.uses_true_values[channel_index]
            and f"true {span}" in statistics.keys() & self.ranges.keys()
        ):
            span, high = f"true {span}", f"true {high}"
        if scheme == "ct":
            return None  # It checks for Hounsfield units itself.
        if statistics[levels] <= MAX_MASK_LEVELS and self.ranges[levels][0] >= MIN_IMAGE_LEVELS:
            return len(self.schemes) == 1, "It has very few distinct values, as a mask has."
        if statistics[ct] > self.ranges[ct][1]:
            return True, "It is a CT, and no training scan was."
        scale = max((f := self._get_excess_factor(statistics, span)), 1 / (f or np.inf))
        relative_shift = abs(self._get_excess(statistics, high)) / (self.ranges[span][1] or 1)
        if scheme == "none" and max(scale, relative_shift) > WARNING_FACTOR:
            return max(
                scale, relative_shift
            ) > ERROR_FACTOR, f"Its values reach {self._format_comparison(statistics, high)}"
        if scheme == "zscore_nonzero" and statistics[zeros] < self.ranges[zeros][0] / ERROR_FACTOR:
            return False, "Its surround is not zero, as that of every training image was."
        if abs(self._get_excess(statistics, midtone)) > WARNING_SHIFT:
            return False, "Its intensities are spread unlike those of any training image."
        return None
