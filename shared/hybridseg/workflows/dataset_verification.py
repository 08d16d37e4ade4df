"""The ``verify_dataset`` command."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybridseg.config.resolution import load_config
from hybridseg.config.training_setup import summarize_dataset, verify_cases
from hybridseg.data.cache import Cache
from hybridseg.data.case import get_image_paths
from hybridseg.data.inputs import REPORT
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.predictions import STATE_DIRECTORY
from hybridseg.errors import CaseWarnings, format_list
from hybridseg.inference.manifest import OutputManifest
from hybridseg.io.images import is_volume
from hybridseg.reports import dataset
from hybridseg.runs.directory import lock_directory
from hybridseg.transforms.load import LoadCased

log = logging.getLogger(__name__)

DEFAULT_OUTPUT_DIRECTORY = Path("dataset_report")


def select_bundle_name(dataset_dir: str | Path | None) -> str:
    """Return the self-configuring bundle for the data set's kind of image."""
    cases = LabeledDataset(dataset_dir, image_kind=None).get_cases("train")
    return "nnwnet_3d" if cases and is_volume(get_image_paths(cases[0])[0]) else "nnwnet_2d"


def verify_dataset(bundle: Path, flags: Mapping[str, Any]) -> None:
    """Check all cases as training does, log the summary, and write it with a few overlays.

    Args:
        flags: the bundle's training flags. The report goes to their ``output_dir``.
    """
    config = load_config(bundle, "training", {"output_dir": DEFAULT_OUTPUT_DIRECTORY, **flags})
    directory = config.get_required_path("output_dir", "the directory for the report")
    manifest = OutputManifest(directory, "verify_dataset")
    manifest.require_owned(dataset.OUTPUTS)
    # Training reads no test labels, so they are checked along with the validation cases.
    split = config["split"]
    config = config.bind(
        {"split": split, "validate#dataset#data": (*split.validation, *split.test)}
    )
    with tempfile.TemporaryDirectory() as cache_directory:
        config, train, validation = verify_cases(config, Cache(Path(cache_directory)))
    summary, notes = summarize_dataset(config, split, train, validation), CaseWarnings()
    log.info(summary.format_text())
    for case in summary.cases:
        notes.add(case["id"], case["notes"])
    if warnings := notes.format_lines():
        log.warning(format_list("Check these", warnings))
    load = LoadCased(None, config.values.get("pairs"))
    with lock_directory(directory, Path(STATE_DIRECTORY)):
        dataset.write_dataset_report(manifest, summary, load, warnings)
    log.info(f"The overlays are in {directory / REPORT}")
