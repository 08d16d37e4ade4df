"""Which flips would turn one class into another, such as the left kidney into the right."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hybridseg.planning.structures import Structures

SIDE_WORDS = (
    "left|right|link[es]r?|recht[es]r?|gauche|droite?|izquierd[oa]|derech[oa]|esquerd[oa]|"
    "direit[oa]|sinist(?:er|r[oa])|de[sx]t(?:er|r[oa])"
)
SIDE_TOKEN = re.compile(rf"(?<![a-z0-9])(?:{SIDE_WORDS}|[lr]t?)(?![a-z0-9])|^left|^right|[左右]")
PLACEHOLDER_NAME = re.compile(r"(?:class|label|segment)?[ _-]?\d+", re.IGNORECASE)
MIN_ORDERED_FRACTION = 0.6  # Of the cases with both classes, less those in the opposite order.
MAX_TWIN_RATIO = 1.2  # Between two classes' thicknesses, and between their diameters.


class Swap(NamedTuple):
    """A flip along any of ``axes``, a boolean mask, puts one class in the other's position."""

    names: tuple[str, str]
    axes: NDArray
    is_twin: bool
    """The classes have the same shape, so that a network could not tell them apart when flipped."""


def has_lateral_name(names: Sequence[str]) -> bool:
    """Return whether any class is named by its side: ``kidney_left``, or ``LV`` with ``RV``."""
    split_names = (re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold() for name in names)
    has_pair = len(set(map(_remove_side, names))) < len(names)
    return has_pair or any(map(SIDE_TOKEN.search, split_names))


def find_swaps(structures: Structures, case_count: int, lateral_axes: NDArray) -> Iterator[Swap]:
    """Yield the pairs of classes that lie in a fixed order, or that may differ only by side.

    The order is judged within each case, as the position in the image may vary between cases.

    Args:
        lateral_axes: the mask of the axes that run from left to right.
    """
    tables = {name: _ClassTable.from_cases(cases, case_count) for name, cases in structures.items()}
    for (first_name, first), (second_name, second) in combinations(tables.items(), 2):
        is_pair = _remove_side(first_name) == _remove_side(second_name)
        may_be_pair = is_pair or all(map(PLACEHOLDER_NAME.fullmatch, (first_name, second_name)))
        if (shared := first.is_present & second.is_present).any():
            offsets = (first.centers - second.centers)[shared]
            is_apart = np.abs(offsets) > np.minimum(first.stds, second.stds)[shared]
            axes = np.abs((np.sign(offsets) * is_apart).mean(0)) >= MIN_ORDERED_FRACTION
            axes |= is_pair & lateral_axes
        else:
            offset = np.nanmean(first.centers, 0) - np.nanmean(second.centers, 0)
            axes = np.abs(offset) > np.minimum(
                np.nanmean(first.stds, 0), np.nanmean(second.stds, 0)
            )
            # Nothing states which axis of a 2D image runs from left to right.
            axes |= may_be_pair & (lateral_axes | (len(axes) == 2))
        if axes.any():
            is_alike = np.abs(np.log(first.sizes / second.sizes)).max() < np.log(MAX_TWIN_RATIO)
            yield Swap((first_name, second_name), axes, may_be_pair and bool(is_alike))


class _ClassTable(NamedTuple):
    """``centers`` and ``stds`` are (case, axis), and NaN where the class is not present."""

    is_present: NDArray
    centers: NDArray
    stds: NDArray
    sizes: NDArray
    """The median thickness and diameter."""

    @classmethod
    def from_cases(cls, cases: Sequence[Mapping[str, Any]], case_count: int) -> _ClassTable:
        centers, variances = np.full((2, case_count, len(cases[0]["place"])), np.nan)
        indices = [case["case_index"] for case in cases]
        centers[indices] = [case["place"] for case in cases]
        variances[indices] = [case["spread"] for case in cases]
        sizes = np.median([(case["thickness"], case["diameter"]) for case in cases], axis=0)
        return cls(~np.isnan(centers[:, 0]), centers, np.sqrt(variances), sizes)


def _remove_side(name: str) -> str:
    """Return a text that is equal for the left and the right one of a pair."""
    return re.sub(f"{SIDE_WORDS}|[l左右]", "r", name.casefold())
