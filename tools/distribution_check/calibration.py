"""Choosing the tolerances by logistic regression on simulated trainings.

Each simulated training fits a reference to a few images of one source. Other images of its kind,
also with simulated changes of camera, should lie within ``MAX_DISTANCE``, and the rest beyond.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, optimize

from distribution_check.sources import (
    ALL_SOURCES,
    CALIBRATION_HALF,
    GENERATED_SOURCES,
    SOURCES,
    load_cases,
)
from hybridseg.data.case import Case
from hybridseg.planning import distribution
from hybridseg.planning.distribution import MAX_DISTANCE, TOLERANCES, fit_component
from hybridseg.planning.image_statistics import (
    PIXEL_COUNT,
    ImageStatistics,
    compute_image_statistics,
)

TRAINING_SIZES = (3, 3, 3, 8, 8, 40, 40)
FALSE_REFUSAL_WEIGHT = 2  # The simulated cameras understate the variation between real ones.
# Only the fundus has several real cameras, and the shipped weights must accept the phantoms.
KIND_WEIGHTS = {"fundus": 3, "phantoms": 3}
MIN_TOLERANCE = 0.8  # In pooled standard deviations within a 2D source.
IMAGES_PER_COMPARISON = 24
NAMES = list(TOLERANCES)
FIXED_NAMES = ("hounsfield_units", "physical_size")  # No source shows how scanners vary these.


Samples = dict[str, list[ImageStatistics]]


def calibrate_tolerances(root: Path) -> dict[str, float]:
    return fit_tolerances(*collect_samples(root))


def collect_samples(root: Path) -> tuple[Samples, Samples]:
    """Return the statistics of each source's calibration half, as it is and perturbed."""
    rng = np.random.default_rng(0)
    originals: Samples = {}
    perturbed: Samples = {}
    for name in SOURCES | GENERATED_SOURCES:
        for case in load_cases(root, name, CALIBRATION_HALF):
            originals.setdefault(name, []).append(compute_image_statistics(case))
            changed = compute_image_statistics(simulate_camera(case, rng))
            perturbed.setdefault(name, []).append(changed)
    return originals, perturbed


def fit_tolerances(originals: Samples, perturbed: Samples) -> dict[str, float]:
    rng = np.random.default_rng(0)
    kinds, is_same, differences, variances, inflations = map(
        np.array, zip(*_simulate_trainings(originals, perturbed, rng), strict=True)
    )
    _, groups, sizes = np.unique([kinds, is_same], axis=1, return_inverse=True, return_counts=True)
    weights = np.where(is_same, FALSE_REFUSAL_WEIGHT, 1) / sizes[groups]
    weights *= [KIND_WEIGHTS.get(kind, 1) for kind in kinds]

    def compute_loss(log_tolerances: NDArray) -> float:
        squares = (differences**2 / (np.exp(2 * log_tolerances) + variances)).sum(1) / inflations
        logits = 3 * np.log(squares / MAX_DISTANCE**2 + 1e-9)
        return float(weights @ np.logaddexp(0, np.where(is_same, logits, -logits)))

    names = [name for name, source in SOURCES.items() if not source.is_volume]
    stds = [fit_component(originals[name] + perturbed[name], 1)["std"][0] for name in names]
    pooled = np.sqrt([np.mean([std.get(key, 1) ** 2 for std in stds]) for key in NAMES])
    lower = np.log(MIN_TOLERANCE * pooled)
    upper = lower + np.log(6)
    for name in FIXED_NAMES:
        lower[NAMES.index(name)] = upper[NAMES.index(name)] = np.log(TOLERANCES[name])
    result = optimize.minimize(compute_loss, lower, bounds=optimize.Bounds(lower, upper))
    return dict(zip(NAMES, np.exp(result.x).tolist(), strict=True))


def simulate_camera(case: Case, rng: np.random.Generator) -> Case:
    """Change gamma, exposure, white balance, framing, sharpness and noise. CT keeps its units."""
    image, is_volume = case["original"].astype(np.float32), "geometry" in case
    is_ct = image.min() < 0
    maximum = 600 if is_ct else np.percentile(image, 99.9) if is_volume else 255
    if not is_ct:
        gain = np.array(rng.uniform(0.8, 1.1) * maximum)
        if np.ptp(image, axis=0).any():
            gain = gain * rng.uniform(0.85, 1.15, (3, 1, 1))
        image = gain * (image / maximum) ** np.exp(rng.uniform(-0.4, 0.4))
    x, y = (rng.uniform(0, 0.15) * np.array(image.shape[1:3])).astype(int)
    image = image[:, x : image.shape[1] - x, y : image.shape[2] - y]
    image = ndimage.gaussian_filter(image, rng.random() * max(1, len(image[0]) / 150), axes=(1, 2))
    noise = rng.normal(0, rng.uniform(0, 0.02) * maximum, image.shape[1:])
    image = image + noise * (image > image.min())
    return case | {"original": image if is_volume else image.clip(0, 255)}


def _simulate_trainings(
    originals: Samples, perturbed: Samples, rng: np.random.Generator
) -> Iterator[tuple[str, bool, list[float], list[float], float]]:
    """Yield the trained kind, whether the image is of it, and the terms of the image's distance."""
    for (name, source), size in product(SOURCES.items(), TRAINING_SIZES):
        order = rng.permutation(len(originals[name]))
        training = order[: min(size, len(order) * 3 // 4)]
        component = fit_component([originals[name][i] for i in training], len(training))
        (mean,), (std,) = component["mean"], component["std"]
        variances = [std.get(key, 0) ** 2 for key in NAMES]
        saturation_limit = distribution.MAX_SATURATION_SCORE * TOLERANCES["saturation"]
        for other in originals:
            if ALL_SOURCES[other].is_volume != source.is_volume:
                continue
            indices = order[len(training) :] if other == name else range(len(originals[other]))
            images = [pool[other][i] for i in indices for pool in (originals, perturbed)]
            for index in rng.permutation(len(images))[:IMAGES_PER_COMPARISON]:
                (values,) = images[index]
                offsets = {key: abs(values[key] - mean[key]) for key in values.keys() & mean}
                offsets["saturation"] = min(offsets.get("saturation", 0), saturation_limit)
                yield (
                    other if (name, other) == ("DRIVE", "phantoms") else source.kind,
                    ALL_SOURCES[other].kind == source.kind,
                    [offsets.get(key, 0) for key in NAMES],
                    variances,
                    distribution.compute_inflation(component, values[PIXEL_COUNT]),
                )
