"""Dice against training minutes, for `auto_segmentation` and its peers. See docs/results.md.

Each training writes its own result file. A repeated command therefore skips the finished ones, and
several processes may share `output_directory`.
"""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workers import CHECKOUT, run_bundle_command, run_in_subprocess
from hybridseg.comparison.command import compare
from hybridseg.config.resolution import load_config
from hybridseg.config.training_setup import resolve_training
from hybridseg.data.cache import Cache
from hybridseg.data.layouts import LabeledDataset
from hybridseg.io.atomic import write_json
from hybridseg.io.json_file import read_json

AUTO, DYNUNET = "auto_segmentation", "dynunet"
BUNDLE = CHECKOUT / "bundles" / AUTO
HEADING = "Data | Method | Minutes | Steps | Dice"
RESULT_FILE = "result.json"
DECODER_RATE = 2e-3
ENCODER_RATES = {"dinov2_small": 6e-5, "convnext_tiny": 2e-4, "resnet34": 5e-4}
DYNUNET_BUNDLES = {DYNUNET: None, "dynunet_slices": "nnwnet_2d"}  # None follows the images.
PEERS = (DYNUNET, *ENCODER_RATES, "dynunet_slices")
# The scored cases must select neither a checkpoint nor a post-processing step.
NO_SELECTION = {"select_postprocessing": False, "val_interval": 10**6}


class Result(NamedTuple):
    """The Dice of one training on held-out cases."""

    data: str
    method: str
    minutes: float
    step_count: int
    dice: float


def measure_accuracy(
    data: Path, budgets: Sequence[tuple[str, float]], output_directory: Path, device: str
) -> Iterator[str]:
    """Train on `data` for each method and minutes in `budgets`, and yield a table row for each."""
    has_test_part = "test" in LabeledDataset(data, image_kind=None).parts
    cache = str(output_directory / data.stem / "cache")
    flags = NO_SELECTION | {"dataset_dir": str(data), "cache_dir": cache, "device": device}
    flags["fold"] = "all" if has_test_part else 0
    for method, minutes in budgets:
        directory = output_directory / data.stem / f"{method}_{minutes:g}"
        if not (directory / RESULT_FILE).is_file():
            shutil.rmtree(directory, ignore_errors=True)
            outcome = run_in_subprocess(_train_and_score, method, minutes, directory, flags)
            result = Result(data.stem, method, minutes, *outcome)
            write_json(directory / RESULT_FILE, result._asdict())
        result = Result(**read_json(directory / RESULT_FILE))
        yield f"{data.stem} | {method} | {minutes:g} | {result.step_count} | {result.dice:.3f}"


def read_results(output_directory: Path) -> list[Result]:
    """Return the results of all finished trainings in `output_directory`."""
    return sorted(Result(**read_json(path)) for path in output_directory.glob(f"*/*/{RESULT_FILE}"))


def _train_and_score(
    method: str, minutes: float, directory: Path, flags: dict[str, Any]
) -> tuple[int, float]:
    """Return the step count and the mean Dice. Checking the data is outside the `minutes`."""
    if method in DYNUNET_BUNDLES:
        flags = flags | {"bundle": DYNUNET_BUNDLES[method]}
        compare([DYNUNET], output_dir=str(directory), max_minutes=minutes, **flags)
        run, scores = directory / "runs" / DYNUNET, directory / "scores" / DYNUNET
    else:
        run, scores = directory / "run", directory / "scores"
        flags = flags | _get_peer_flags(method)
        _fill_cache(flags)
        run_bundle_command("training", BUNDLE, output_dir=run, max_minutes=minutes, **flags)
        shared_flags = {key: flags[key] for key in ("dataset_dir", "device")}
        run_bundle_command("evaluation", run, output_dir=scores, **shared_flags)
    step_count = read_json(run / "configs/metadata.json")["training_outcome"]["steps"]
    return step_count, read_json(scores / "metrics.json")["mean"]["dice"]


def _fill_cache(flags: dict[str, Any]) -> None:
    """Check the data set and download the encoder, which `compare` does not count either."""
    config = load_config(BUNDLE, "training", flags)
    resolve_training(config, Cache(Path(flags["cache_dir"])))


def _get_peer_flags(method: str) -> dict[str, Any]:
    """Return the usual recipe of a pretrained U-Net: 224×224, batches of 4, and AdamW."""
    if method == AUTO:
        return {}
    return {
        "variant": method,
        "patch_size": [224, 224],
        "batch_size": 4,
        "learning_rate": DECODER_RATE,
        "adam_rates": {"encoder.*": ENCODER_RATES[method] / DECODER_RATE, "*.weight": 1.0},
    }
