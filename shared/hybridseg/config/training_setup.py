"""What a training decides from its data before it builds a network."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hybridseg.config.class_pairs import get_default_labels, get_ignore_index, resolve_pairs
from hybridseg.config.config import Config
from hybridseg.config.plan import resolve_plan
from hybridseg.config.regions import with_regions
from hybridseg.config.stored_values import get_cache_settings
from hybridseg.data.annotation_classes import assign_class_ids
from hybridseg.data.cache import Cache
from hybridseg.data.case import Case
from hybridseg.data.case_labels import resolve_case_labels
from hybridseg.data.classes import Classes, Labels
from hybridseg.data.label_encoding import (
    add_content_digests,
    attach_encoding,
    format_encoding,
    read_recorded_encoding,
)
from hybridseg.data.mask_survey import MaskSurvey
from hybridseg.data.partial_classes import renumber_annotated_ids
from hybridseg.data.patients import compile_patient_id_regex
from hybridseg.data.prefetch import map_cases
from hybridseg.data.regions import format_regions
from hybridseg.data.split_record import SplitRecord
from hybridseg.data.splits import EACH, FOLDS, Split
from hybridseg.errors import CaseWarnings, UserError
from hybridseg.integrity.summary import DatasetSummary
from hybridseg.integrity.verification import CaseInspector, verify_dataset_integrity
from hybridseg.io.mask_encoding import MaskEncoding
from hybridseg.runs.metadata import get_network_definition

log = logging.getLogger(__name__)

RESAMPLING_STEP = "hybridseg.transforms.Preprocessd"


@dataclass(frozen=True)
class TrainingSetup:
    """A data set, verified and planned.

    Attributes:
        config: with the data set's classes and the plan.
        test: the labeled test cases, which must not leak into training.
        set_aside: those of ``test`` that a paper's split draws at random.
        modalities: what the data set says that each channel shows.
        plan: the content of ``plan.json``, where the bundle configures itself.
        encoding: how the data set's labels are decoded.
    """

    config: Config
    train: list[Case]
    validation: list[Case]
    test: list[Case]
    set_aside: list[Case]
    modalities: list[str]
    plan: dict[str, Any] | None
    encoding: MaskEncoding


def resolve_single_run(config: Config, resumed_runs: Sequence[Path] = ()) -> Config:
    """Return the config of one network's training: one ensemble member, in one fold's time."""
    config = config.with_values(network_def=get_network_definition(config.values))
    if "max_minutes" in config.overridden and "epochs" not in config.overridden:
        config = config.with_values(epochs=None)  # The time alone sets the length.
    if not (config["epochs"] or config["max_minutes"] or "planner" in config.values):
        raise UserError("Training needs --epochs or --max_minutes.")
    if config["max_minutes"] is not None and config["fold"] == EACH:
        config = config.with_values(max_minutes=config["max_minutes"] / FOLDS)
    if (regex := config.values["patient_id_regex"]) is not None:
        compile_patient_id_regex(regex)
    # Only its record can repeat the split of such a run, so all cases are listed for that.
    has_legacy_split = any(SplitRecord.load(run).legacy_split for run in resumed_runs)
    return config.bind({"split#fold": "all"}) if has_legacy_split else config


def resolve_training(
    config: Config, cache: Cache, resumed_runs: Sequence[Path] = (), parent: Path | None = None
) -> TrainingSetup:
    """Verify the cases, and resolve their classes and the plan.

    Args:
        resumed_runs: the runs whose plan must be kept.
        parent: the bundle whose weights are fine-tuned.
    """
    split: Split | None = None if config["dataset_dir"] is None else config["split"]
    test, set_aside = (split.test, split.set_aside) if split else ([], [])
    modalities = split.dataset.modalities if split else []
    config, train, validation, encoding = resolve_classes(config, cache, split, parent)
    log.info(summarize_dataset(config, split, train, validation).format_text())
    config, plan = resolve_plan(config, train + validation, modalities, list(resumed_runs), parent)
    # Refuse bad values now, rather than when the run is first used.
    config["inferer"], config["postprocessing"]
    return TrainingSetup(config, train, validation, test, set_aside, modalities, plan, encoding)


def verify_cases(config: Config, cache: Cache) -> tuple[Config, list[Case], list[Case]]:
    """Return the config with its classes, and the verified training and validation cases."""
    return resolve_classes(config, cache, config["split"], None, for_training=False)[:3]


def summarize_dataset(
    config: Config, split: Split | None, train: list[Case], validation: list[Case]
) -> DatasetSummary:
    """Return the summary of verified cases. ``validation`` may include the test part."""
    test = split.test if split else []
    test_ids = {case["id"] for case in test}
    parts = {
        "training": train,
        "validation": [case for case in validation if case["id"] not in test_ids],
        "test": test,
    }
    classes = Classes(config["labels"], config.values.get("regions"))
    return DatasetSummary(split.dataset if split else None, parts, train + validation, classes)


def prepare_images(config: Config, cache: Cache, validation: list[Case]) -> list[str]:
    """Fill the cache for ``train#dataset``, and try ``validation``. Return the warnings."""
    dataset, notes = config["train#dataset"], CaseWarnings()
    case_notes = dataset.prepare(
        cache, get_cache_settings(config, "train#preprocessing"), validation
    )
    for case, texts in zip([*dataset.data, *validation], case_notes, strict=True):
        notes.add(case["id"], texts)
    return notes.format_lines()


def resolve_classes(
    config: Config,
    cache: Cache,
    split: Split | None,
    parent: Path | None,
    for_training: bool = True,
) -> tuple[Config, list[Case], list[Case], MaskEncoding]:
    parts = [config["train#dataset#data"], config["validate#dataset#data"]]
    declared = config["labels"] if "labels" in config.overridden else None
    if declared is not None:
        parts = [assign_class_ids(part, declared) for part in parts]
    elif split is not None:
        declared = split.dataset.labels
    recorded = read_recorded_encoding(parent or Path(config["bundle_root"]))
    (train, validation), encoding = _resolve_encoding(
        config, cache, split, parts, declared, recorded
    )
    config, pairs = resolve_pairs(config, encoding.labels)
    if pairs and encoding.regions:
        raise UserError('Classes that overlap cannot be joined in pairs. Use --pairs "{}".')
    same_ids = {class_id: class_id for class_id in encoding.ids.values()}
    train, validation = (
        [renumber_annotated_ids(case, same_ids, pairs) for case in part]
        for part in (train, validation)
    )
    settings = get_cache_settings(_omit_resampling(config), "train#preprocessing")
    inspector = CaseInspector(
        config["train#preprocessing"], cache, settings, "planner" in config.values, for_training
    )
    declared = encoding.labels and pairs.merge_labels(encoding.labels)
    train, validation, labels = verify_dataset_integrity(
        train, validation, inspector, get_default_labels(config), declared, encoding.regions
    )
    sentences = format_encoding(encoding) + format_regions(labels, encoding.regions)
    for sentence in sentences + pairs.format_sentences():
        log.info(sentence)
    config = with_regions(config, encoding.regions)
    if config.values.get("ignore_index") not in (None, *encoding.ignored):
        config = config.with_values(ignore_index=None)  # An earlier run's, for other labels.
    return config.with_values(labels=dict(pairs.merge_labels(labels))), train, validation, encoding


def _omit_resampling(config: Config) -> Config:
    """Planning stops before ``Preprocessd``, so its cache entries serve under any plan."""
    preprocessing = config.values["preprocessing"]
    if not isinstance(preprocessing["transforms"], list):  # A reference or an expression.
        return config
    steps = [
        step
        for step in preprocessing["transforms"]
        if not isinstance(step, dict) or step.get("_target_") != RESAMPLING_STEP
    ]
    return config.with_values(preprocessing=preprocessing | {"transforms": steps})


def _resolve_encoding(
    config: Config,
    cache: Cache,
    split: Split | None,
    parts: list[list[Case]],
    declared: Labels | None,
    recorded: MaskEncoding | None,
) -> tuple[list[list[Case]], MaskEncoding]:
    """Infer one encoding from the labels of all ``parts``, and attach it to their cases."""
    parts = [map_cases("Hashing", add_content_digests, part)[0] for part in parts]
    descriptions = split.dataset.get_description_paths() if split else []
    ignore_index, train_count = get_ignore_index(config, recorded), len(parts[0])
    cases, declared = resolve_case_labels(
        [case for part in parts for case in part],
        declared,
        descriptions,
        cache,
        config.values.get("ignore_index"),
    )
    survey = MaskSurvey.from_cases(cases, descriptions, cache)
    declared = declared or survey.get_segment_labels(allow_placeholders=False)
    encoding = survey.infer_encoding(
        declared, recorded, list(map(int, get_default_labels(config))), ignore_index=ignore_index
    )
    encoding = replace(encoding, assume_geometry=bool(config.values.get("assume_label_geometry")))
    cases = attach_encoding(cases, encoding)
    return [cases[:train_count], cases[train_count:]], encoding
