"""The public data sets and generated images, each split into a calibration and a test half."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage import data as samples

from hybridseg.data.case import Case
from hybridseg.data.phantoms import generate_retina_phantom
from hybridseg.transforms.load import LoadCased

CALIBRATION_HALF, TEST_HALF = 0, 1
MAX_FILES = 150  # Per source and half.


class Source(NamedTuple):
    """Sources of one ``kind`` are different cameras or scanners. ``patterns`` are globs."""

    kind: str
    patterns: tuple[str, ...] = ()
    is_volume: bool = False


SOURCES = {
    "DRIVE": Source("fundus", ("DRIVE/*/images/*",)),
    "STARE": Source("fundus", ("STARE/stare-images/*",)),
    "HRF": Source("fundus", ("HRF_half/images/*",)),
    "DDTI": Source("thyroid ultrasound", ("DDTI/*.jpg",)),
    "Kvasir-SEG": Source("endoscopy", ("Kvasir-SEG/images/*",)),
    "ISIC": Source("dermoscopy", ("ISIC-2017_small/*_Training_Data/*",)),
    "BTCV": Source("CT", ("BTCV_small/*/*/img/*",), True),
    "ACDC": Source("cardiac MRI", ("ACDC/training/*/*_frame01.nii.gz",), True),
    "BraTS": Source("brain MRI", ("BraTS_small/imagesTr/*_0000.nii.gz",), True),
    "Hippocampus": Source("hippocampus MRI", ("Task04_Hippocampus/imagesTr/*",), True),
}
# Too small to split or to train on. They are tested whole, and are no part of the calibration.
SMALL_SOURCES = {
    "non-thyroid ultrasound": Source("non-thyroid ultrasound", ("dicom/ultrasound/*",)),
    "other CT": Source("CT", ("BTCV_full_size/*/*/img/*", "ct_small/*", "dicom/ct_series"), True),
}
GENERATED_SOURCES = {"phantoms": Source("fundus"), "non-medical": Source("non-medical")}
ALL_SOURCES = SOURCES | SMALL_SOURCES | GENERATED_SOURCES
SAMPLE_NAMES = (
    ("astronaut", "camera", "chelsea", "coins", "grass", "immunohistochemistry", "moon", "page"),
    ("brick", "cell", "clock", "coffee", "gravel", "hubble_deep_field", "rocket", "text"),
)


def load_cases(root: Path, name: str, half: int) -> Iterator[Case]:
    """Yield the loaded cases of one half of a source: every second file, in sorted order."""
    if name == "phantoms":
        return (to_case(np.array(generate_retina_phantom(seed)[0])) for seed in range(half, 16, 2))
    if name == "non-medical":
        return map(to_case, _generate_non_medical(half))
    paths = [path for glob in ALL_SOURCES[name].patterns for path in sorted(root.glob(glob))]
    if not paths:
        raise SystemExit(f"{root} has no {ALL_SOURCES[name].patterns[0]}.")
    paths = paths if name in SMALL_SOURCES else paths[half::2][:MAX_FILES]
    return (LoadCased(None)({"image": path}) for path in paths)


def to_case(pixels: NDArray) -> Case:
    """Wrap (row, column[, color]) values from 0 to 255."""
    channels = np.broadcast_to(pixels.T, (3, *pixels.shape[1::-1]))
    return {"original": channels.clip(0, 255).astype(np.uint8)}


def _generate_non_medical(half: int) -> Iterator[NDArray]:
    """Yield scikit-image's samples, and clouds and bright lines inside a round field of view."""
    yield from (getattr(samples, name)() for name in SAMPLE_NAMES[half])
    rng, (y, x) = np.random.default_rng(half), np.mgrid[-200:200, -200:200]
    field = np.hypot(x, y) < 190
    for sigma in (1, 3, 8, 20):
        noise = ndimage.gaussian_filter(rng.normal(size=field.shape), sigma)
        noise /= noise.std()
        yield ((120 + 25 * noise) * field)[..., None] * rng.uniform(0.3, 1.3, 3)
        lines = ndimage.gaussian_filter((abs(noise) < 0.05).astype(float), 1)
        yield (80 + 120 * lines + rng.normal(0, 2, field.shape)) * field
