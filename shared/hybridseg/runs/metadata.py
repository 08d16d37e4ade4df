"""What a run's ``metadata.json`` records about its weights."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hybridseg.data.case import Case
from hybridseg.inference.input_checks import TRAINING_DISTRIBUTION, TRAINING_RANGE
from hybridseg.io.json_file import read_json
from hybridseg.planning.distribution import Reference, fit_reference
from hybridseg.planning.image_statistics import ImageStatistics
from hybridseg.planning.ranges import Ranges, get_layout, merge_ranges
from hybridseg.runs.layout import METADATA
from hybridseg.training.outcome import TrainingOutcome

RUN_FORMAT, FINISHED, UNLEARNT = "hybridseg_format", "training_finished", "unlearnt_classes"
INITIAL_WEIGHTS = "initial_weights"
TRAINING_SETTINGS = "training_settings"  # These keys of train.json, so that an edit is noticed.
USER_KEYS = "user_inference_keys"  # Those that the user set, so that selection preserves them.
SPLIT_KEYS = {"fold", "patient_id_regex", "paper_split"}
LENGTH_KEYS = {"epochs", "max_minutes", "steps_per_epoch"}

Metadata = Mapping[str, Any]


class NetworkSummary(NamedTuple):
    name: str
    variant: str
    parameter_count: int

    def __str__(self) -> str:
        return f"{self.name}, variant {self.variant}, with {self.parameter_count:,} parameters"


def read_metadata(bundle: Path | None) -> dict[str, Any]:
    """Return a bundle's metadata, which is empty where there is none."""
    return read_json(bundle / METADATA) if bundle and (bundle / METADATA).is_file() else {}


def get_input_format(metadata: Metadata) -> dict[str, Any]:
    return metadata["network_data_format"]["inputs"]["image"]


def get_network_definition(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's ``network_def``, or that of its ensemble's members."""
    definition = values["network_def"]
    return definition.get("member", definition) if isinstance(definition, dict) else definition


def get_unlearnt_classes(metadata: Metadata) -> list[str]:
    """Return the classes that the weights cannot find, as training had no example of them."""
    return list(metadata.get(UNLEARNT, []))


def get_model_warnings(metadata: Metadata) -> list[str]:
    """Return the warnings that apply to every mask of a bundle's weights."""
    is_finished = metadata.get(FINISHED, True)
    warnings = [] if is_finished else ["The weights are those of a training that has not finished."]
    failure = TrainingOutcome.from_metadata(metadata).format_failure()
    return [*warnings, failure] if failure else warnings


def fit_run_ranges(cases: list[Case], parent: Path | None) -> Ranges:
    """Return the ranges of ``cases``, merged with those of ``parent`` if the layouts match."""
    case_ranges = [case["measures"]["traits"] for case in cases if "measures" in case]
    parent_ranges = read_metadata(parent).get(TRAINING_RANGE, {})
    if case_ranges and get_layout(parent_ranges) == get_layout(case_ranges[0]):
        case_ranges += [
            {name: bounds[end] for name, bounds in parent_ranges.items()} for end in (0, 1)
        ]
    return merge_ranges(case_ranges) if case_ranges else {}


def fit_run_distribution(cases: list[Case], parent: Path | None) -> Reference:
    """Return the reference for the inspected ``cases``. ``parent`` is the fine-tuned bundle."""
    parent_reference = read_metadata(parent).get(TRAINING_DISTRIBUTION, [])
    return fit_reference(list_image_statistics(cases), parent_reference)


def list_image_statistics(cases: Iterable[Case]) -> list[ImageStatistics]:
    return [case["image_statistics"] for case in cases if "image_statistics" in case]
