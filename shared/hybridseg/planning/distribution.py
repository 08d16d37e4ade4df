"""Refusing an image whose statistics are far from those of every group of training images.

A run's reference is a list of components, each with the mean and standard deviation of the
statistics of one group. An image's distance is the diagonal Mahalanobis distance to the nearest.
``TOLERANCES`` add the variation between cameras, which one training set does not show.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from statistics import fmean, median, stdev
from typing import NamedTuple, TypedDict

from hybridseg.data.case import Case
from hybridseg.errors import UserError
from hybridseg.planning.image_statistics import (
    PIXEL_COUNT,
    ImageStatistics,
    iterate_region_statistics,
)

# Standard deviations, from ``tools/distribution calibrate``.
TOLERANCES = {
    "contrast": 0.3,
    "coarse_contrast": 0.25,
    "smoothness": 0.28,
    "contrast_variation": 0.44,
    "fine_line_polarity": 0.28,
    "medium_line_polarity": 0.16,
    "coarse_line_polarity": 0.11,
    "line_direction": 0.04,
    "bright_spots": 0.19,
    "dark_spots": 0.76,
    "saturation": 0.21,
    "hounsfield_units": 0.2,
    "physical_size": 0.35,
}
NOTE_DISTANCE, MAX_DISTANCE = 4.0, 4.5
# An image belongs to another known kind within this distance, and this fraction of its own kind's.
MAX_OTHER_DISTANCE, MAX_OTHER_RATIO = 2.5, 0.6
# A component with under this fraction of the images has its variances scaled down, so that a few
# odd training images do not admit whole other kinds.
RARE_FRACTION, RARE_SCALE = 0.05, 0.4
MAX_SATURATION_SCORE = 3.5  # A tint, or its absence, is never enough for a refusal.
GRAY_SATURATION = -3.4  # A gray image has log(0.03).
NOISY_PIXEL_COUNT = 2000  # Sampling noise doubles the variances for an image this small.
OVERRIDE_HINT = "A mask would be meaningless; --refuse_unfamiliar False makes one anyway."


class Component(TypedDict):
    """``mean`` and ``std`` have the layout of ``ImageStatistics``."""

    image_count: int
    pixel_count: float
    scale: float
    mean: ImageStatistics
    std: ImageStatistics


Reference = list[Component]


class Deviation(NamedTuple):
    """``scores`` are signed, in standard deviations. Their Euclidean norm is ``distance``."""

    distance: float
    scores: dict[str, float]


def fit_reference(images: Sequence[ImageStatistics], parent: Sequence[Component] = ()) -> Reference:
    """Return a reference that accepts each of ``images``.

    Images that are far from the majority, such as a second modality, get further components.

    Args:
        parent: the reference of the weights being fine-tuned. It is kept if it accepts most of
            ``images``. Otherwise the weights are retrained for another kind, and forget the old.
    """
    reference, remaining, image_count = [], list(images), len(images)
    if accepts_most_images(parent, images):
        reference, image_count = list(parent), image_count + parent[0]["image_count"]
    group = remaining
    while remaining:
        component = fit_component(group, image_count)
        if len(group) < RARE_FRACTION * len(images):
            component["scale"] = RARE_SCALE
        outliers = [x for x in remaining if measure_deviation(x, [component])[0] > MAX_DISTANCE]
        if len(outliers) == len(remaining):  # A component of one image always accepts it.
            group = remaining[:1]
            continue
        reference.append(component)
        remaining = outliers
        seed = [fit_component(remaining[:1], image_count)] if remaining else []
        group = [x for x in remaining if measure_deviation(x, seed)[0] <= MAX_DISTANCE]
    return reference


def accepts_most_images(
    reference: Sequence[Component],
    images: Sequence[ImageStatistics],
    max_distance: float = MAX_DISTANCE,
    accepts_gray: bool = True,
) -> bool:
    """Return whether the median distance of ``images`` is at most ``max_distance``."""
    if not images or not reference or len(reference[0]["mean"]) != len(images[0]):
        return False
    distances = [measure_deviation(image, reference, accepts_gray)[0] for image in images]
    return median(distances) <= max_distance


def fit_component(images: Sequence[ImageStatistics], image_count: int) -> Component:
    """``image_count`` is the size of the whole training set. A small one widens the tolerances."""
    means, stds = [], []
    for rows in zip(*images, strict=True):
        columns = {name: [row[name] for row in rows if name in row] for name in TOLERANCES}
        columns = {name: values for name, values in columns.items() if values}
        means.append({name: round(fmean(values), 3) for name, values in columns.items()})
        stds.append({name: round(stdev(v), 3) if v[1:] else 0.0 for name, v in columns.items()})
    pixel_count = round(median(image[0][PIXEL_COUNT] for image in images))
    return {
        "image_count": image_count,
        "pixel_count": pixel_count,
        "scale": 1.0,
        "mean": means,
        "std": stds,
    }


def compute_inflation(component: Component, pixel_count: float) -> float:
    """Return the factor on all variances that accounts for few training images or few pixels."""
    pixel_count = min(pixel_count, component["pixel_count"])
    sampling = (1 + 2 / component["image_count"]) * (1 + NOISY_PIXEL_COUNT / pixel_count)
    return component["scale"] * sampling


def measure_deviation(
    image: ImageStatistics, reference: Sequence[Component], accepts_gray: bool = False
) -> Deviation:
    """Return the deviation from the nearest component. With several channels, it is their RMS.

    Args:
        accepts_gray: ignore the saturation of a gray image, as the network reads only one color.
    """
    deviations = []
    for component in reference:
        inflation = compute_inflation(component, image[0][PIXEL_COUNT])
        channels = list(zip(image, component["mean"], component["std"], strict=False))
        scores = {}
        for index, (values, mean, std) in enumerate(channels):
            for name in sorted(values.keys() & mean.keys() & TOLERANCES.keys()):
                score = (values[name] - mean[name]) / math.hypot(TOLERANCES[name], std[name])
                if name == "saturation":
                    limit = MAX_SATURATION_SCORE
                    limit *= not (accepts_gray and values[name] < GRAY_SATURATION)
                    score = min(max(score, -limit), limit)
                label = f"{name} in channel {index}" if len(channels) > 1 else name
                scores[label] = score / math.sqrt(inflation * len(channels))
        deviations.append(Deviation(math.hypot(*scores.values()), scores))
    return min(deviations, key=lambda deviation: deviation.distance)


def measure_regions(
    regions: Iterable[ImageStatistics], reference: Sequence[Component], accepts_gray: bool
) -> Deviation:
    """Return the deviation of the first region within ``NOTE_DISTANCE``, or else the smallest.

    A large lesion changes the statistics of a whole image, but rarely those of all its halves.
    """
    deviations = []
    for region in regions:
        deviations.append(measure_deviation(region, reference, accepts_gray))
        if deviations[-1].distance <= NOTE_DISTANCE:
            break
    return min(deviations, key=lambda deviation: deviation.distance)


def find_closer_kind(
    image: ImageStatistics,
    reference: Sequence[Component],
    others: Mapping[str, Reference],
    accepts_gray: bool,
) -> str | None:
    """Return the name of the nearest of ``others``, if it fits far better than ``reference``.

    Varied training images have wide tolerances, which alone would accept a similar kind.
    """
    distances = {name: measure_deviation(image, other)[0] for name, other in others.items()}
    own_distance = measure_deviation(image, reference, accepts_gray).distance
    limit = min(MAX_OTHER_DISTANCE, MAX_OTHER_RATIO * own_distance)
    return min(
        (n for n in distances if distances[n] < limit), key=distances.__getitem__, default=None
    )


class CheckDistributiond:
    """Refuse a case of another kind than the training images. A borderline one gets a note.

    Args:
        reference: the result of ``fit_reference``.
        refuse: if False, add a note where the case would be refused.
        accepts_gray: see ``measure_deviation``.
        others: the references of other kinds of images, by the name of a bundle for that kind.
    """

    def __init__(
        self,
        reference: Reference,
        refuse: bool,
        accepts_gray: bool,
        others: Mapping[str, Reference] | None = None,
    ) -> None:
        self.reference, self.refuse, self.accepts_gray = reference, refuse, accepts_gray
        self.others = others or {}

    def __call__(self, case: Case) -> Case:
        whole = next(halves := iterate_region_statistics(case))
        if bundle := find_closer_kind(whole, self.reference, self.others, self.accepts_gray):
            return self._reject(case, f"It is nearer to those of {bundle}.")
        regions = chain([whole], halves)
        distance, scores = measure_regions(regions, self.reference, self.accepts_gray)
        if distance <= NOTE_DISTANCE:
            return case
        if distance <= MAX_DISTANCE:
            note = "It looks unlike nearly all training images, so check its mask."
            return case | {"notes": [*case["notes"], note]}
        causes = " and ".join(
            f"{'higher' if scores[name] > 0 else 'lower'} {name.replace('_', ' ')}"
            for name in sorted(scores, key=lambda name: -abs(scores[name]))[:2]
        )
        return self._reject(
            case,
            f"Its distance from them is {distance:.1f}, mainly for {causes}; the limit is "
            f"{MAX_DISTANCE:g}.",
        )

    def _reject(self, case: Case, reason: str) -> Case:
        """Raise ``UserError`` with ``reason``, or without ``refuse``, add a note to ``case``."""
        note = "It looks like another kind of image than the training images."
        if self.refuse:
            raise UserError(f"{case['files']['image']}: {note} {reason} {OVERRIDE_HINT}")
        return case | {"notes": [*case["notes"], note]}
