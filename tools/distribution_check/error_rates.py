"""Counting false refusals and misses on the test halves."""

import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from distribution_check.sources import ALL_SOURCES, SOURCES, TEST_HALF, load_cases
from hybridseg.inference.input_checks import (
    MAX_WIDTH_KEY,
    OTHER_DISTRIBUTIONS,
    TRAINING_DISTRIBUTION,
    TRAINING_RANGE,
)
from hybridseg.io.json_file import read_json
from hybridseg.planning.distribution import (
    MAX_DISTANCE,
    NOTE_DISTANCE,
    find_closer_kind,
    fit_reference,
    measure_regions,
)
from hybridseg.planning.image_statistics import ImageStatistics, iterate_region_statistics
from hybridseg.planning.ranges import CheckRangesd, Traits, measure_ranges, merge_ranges
from hybridseg.runs.metadata import get_input_format
from hybridseg.transforms.normalization import is_hounsfield

BUNDLES = Path(__file__).resolve().parents[2] / "bundles"
SHIPPED_KINDS = {
    "pda_unet_retina": "fundus",
    "polyp_segmentation": "endoscopy",
    "skin_lesion_segmentation": "dermoscopy",
    "swin_link_thyroid": "thyroid ultrasound",
    "cotr_btcv": "CT",
    "doutransnet_synapse": "CT",
    "doutransnet_acdc": "cardiac MRI",
    "nnwnet_hippocampus": "hippocampus MRI",
}
TRAINING_SIZES = (3, 100)
REPEATS = 10


class Sample(NamedTuple):
    regions: list[ImageStatistics]
    traits: Traits
    is_ct: bool


def print_error_rates(root: Path) -> None:
    """Print Markdown tables for the shipped weights, and for simulated trainings."""
    samples: dict[str, list[Sample]] = {name: [] for name in ALL_SOURCES}
    seconds: dict[str, list[float]] = {name: [] for name in ALL_SOURCES}
    for name, source in ALL_SOURCES.items():
        for case in load_cases(root, name, TEST_HALF):
            started = time.process_time()
            whole = next(regions := iterate_region_statistics(case))
            seconds[name].append(time.process_time() - started)
            is_ct = source.is_volume and is_hounsfield(case["original"][0])
            samples[name].append(Sample([whole, *regions], measure_ranges(case), is_ct))
    _print_shipped(samples)
    _print_simulated(samples)
    times = (f"{name} {1000 * median(values):.0f}" for name, values in seconds.items())
    print(f"\nMedian CPU milliseconds per image: {', '.join(times)}")


def classify_sample(sample: Sample, metadata: dict[str, Any], kind: str, accepts_gray: bool) -> str:
    """Return ``refused``, ``noted`` or ``passed``, as inference would decide."""
    distance, _ = measure_regions(sample.regions, metadata[TRAINING_DISTRIBUTION], accepts_gray)
    others, mismatches = metadata.get(OTHER_DISTRIBUTIONS, {}), []
    if find_closer_kind(sample.regions[0], metadata[TRAINING_DISTRIBUTION], others, accepts_gray):
        return "refused"
    if ranges := metadata.get(TRAINING_RANGE):
        normalisation = [{"scheme": "ct" if kind == "CT" else "zscore"}] * 3
        check = CheckRangesd(ranges, normalisation, True, True, metadata.get(MAX_WIDTH_KEY))
        mismatches = [is_refusal for is_refusal, _ in check.find_mismatches(sample.traits)]
    if distance > MAX_DISTANCE or any(mismatches) or (kind == "CT" and not sample.is_ct):
        return "refused"
    return "noted" if mismatches or distance > NOTE_DISTANCE else "passed"


def _get_comparable_sources(kind: str) -> list[str]:
    """A network for volumes refuses all 2D images, and the reverse, so those are not counted."""
    is_volume = next(source.is_volume for source in SOURCES.values() if source.kind == kind)
    return [name for name, source in ALL_SOURCES.items() if source.is_volume == is_volume]


def _print_shipped(samples: dict[str, list[Sample]]) -> None:
    print("| Weights | Images | Right kind | Count | Refused | Only flagged |\n|" + "---|" * 6)
    for bundle, kind in SHIPPED_KINDS.items():
        metadata = read_json(BUNDLES / bundle / "configs/metadata.json")
        accepts_gray = get_input_format(metadata)["num_channels"] == 1
        for name in _get_comparable_sources(kind):
            counts = Counter(
                classify_sample(sample, metadata, kind, accepts_gray) for sample in samples[name]
            )
            is_same = "yes" if ALL_SOURCES[name].kind == kind else "no"
            cells = f"`{bundle}`", name, is_same, counts.total(), counts["refused"], counts["noted"]
            print(f"| {' | '.join(map(str, cells))} |")


def _print_simulated(samples: dict[str, list[Sample]]) -> None:
    print(
        "\n| Trained on | Images | Refused, same source | Refused, other camera or scanner "
        "| Missed, other kinds | Missed without a flag |\n|---|---|---|---|---|---|"
    )
    rng = np.random.default_rng(0)
    for name, source in SOURCES.items():
        for size in sorted({min(size, len(samples[name]) * 3 // 4) for size in TRAINING_SIZES}):
            counts = {other: Counter[str]() for other in _get_comparable_sources(source.kind)}
            counts.pop("phantoms", None)  # They are no camera.
            for _ in range(REPEATS):
                shuffled = [samples[name][index] for index in rng.permutation(len(samples[name]))]
                metadata = {
                    TRAINING_DISTRIBUTION: fit_reference([x.regions[0] for x in shuffled[:size]]),
                    TRAINING_RANGE: merge_ranges([x.traits for x in shuffled[:size]]),
                }
                for other, counter in counts.items():
                    tested = shuffled[size:] if other == name else samples[other]
                    counter.update(classify_sample(x, metadata, source.kind, False) for x in tested)
            same = counts.pop(name)
            cameras = [
                counts.pop(key) for key in list(counts) if ALL_SOURCES[key].kind == source.kind
            ]
            rates = (
                _format_rate([same], "refused"),
                _format_rate(cameras, "refused"),
                _format_rate(list(counts.values()), "noted", "passed"),
                _format_rate(list(counts.values()), "passed"),
            )
            print(f"| {name} | {size} | {' | '.join(rates)} |")


def _format_rate(sources: list[Counter[str]], *results: str) -> str:
    """Format the mean over ``sources`` of the fraction of images with one of ``results``."""
    rates = [sum(counts[result] for result in results) / counts.total() for counts in sources]
    return f"{np.mean(rates):.1%}" if rates else "n/a"
