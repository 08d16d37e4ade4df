"""Finding the included weights that learnt from the same kind of image as a user's data."""

from collections.abc import Sequence

from hybridseg.data.case import Case
from hybridseg.planning.distribution import NOISY_PIXEL_COUNT, accepts_most_images
from hybridseg.planning.image_statistics import PIXEL_COUNT, ImageStatistics
from hybridseg.runs.layout import WEIGHTS, list_bundles
from hybridseg.runs.metadata import (
    TRAINING_DISTRIBUTION,
    list_image_statistics,
    read_metadata,
)

# Of the median image. On the public sets, a model's own kind is under 2.4, and others are over 3.9.
MAX_DISTANCE = 3.0
MAX_IMAGE_COUNT = 25


def find_similar_bundles(cases: Sequence[Case]) -> list[str]:
    """Return the names of the included bundles whose training images look like `cases`."""
    images = list_image_statistics(cases[:: 1 + len(cases) // MAX_IMAGE_COUNT])
    # A tiny image widens the tolerances until any kind is near.
    images = [image for image in images if image[0][PIXEL_COUNT] >= NOISY_PIXEL_COUNT]
    return [
        name
        for name, bundle in list_bundles().items()
        if (bundle / WEIGHTS).is_file()
        and (reference := read_metadata(bundle).get(TRAINING_DISTRIBUTION))
        and accepts_most_images(reference, images, MAX_DISTANCE, accepts_gray=False)
        and _is_volume(images[0]) == _is_volume(reference[0]["mean"])
    ]


def _is_volume(statistics: ImageStatistics) -> bool:
    return "hounsfield_units" in statistics[0]
