"""Deciding how an evaluation decodes the labels, and which classes it scores."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hybridseg.config.class_pairs import get_ignore_index
from hybridseg.config.config import Config
from hybridseg.data.case import Case
from hybridseg.data.case_labels import resolve_case_labels
from hybridseg.data.class_alignment import ClassAlignment, align_classes
from hybridseg.data.classes import Labels, parse_declaration
from hybridseg.data.label_encoding import (
    attach_encoding,
    format_encoding,
    read_recorded_encoding,
)
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.mask_survey import MaskSurvey
from hybridseg.data.pairs import Pairs
from hybridseg.data.partial_classes import renumber_annotated_ids
from hybridseg.data.regions import Regions, format_regions, merge_regions
from hybridseg.io.mask_encoding import MaskEncoding


def align_labels_with_network(config: Config, cases: Sequence[Case]) -> tuple[Config, list[str]]:
    """Return a config that decodes the labels to the network's ids, and remarks for the report."""
    labels, declared = config.template["labels"], config["labeled_dataset"].labels
    if "labels" in config.overridden:
        flag = config["labels"]
        renames = _renames_outputs(parse_declaration(flag), labels)
        labels, declared = (flag, declared or flag) if renames else (labels, flag)
    cases, _, encoding = infer_label_encoding(config, cases, declared, labels)
    alignment = align_classes(encoding, labels, Pairs(config.values.get("pairs")))
    regions = config.values.get("regions") or ()
    config, remarks = apply_alignment(config, cases, alignment, labels, regions)
    return config, format_encoding(encoding) + remarks


def infer_label_encoding(
    config: Config, cases: Sequence[Case], declared: Labels | None, known: Labels
) -> tuple[list[Case], MaskSurvey, MaskEncoding]:
    """Return the cases with what they declare themselves resolved, their survey and encoding.

    Undeclared labels get the run's recorded encoding, or the ids of ``known``, if those fit.
    """
    dataset: LabeledDataset = config["labeled_dataset"]
    recorded = read_recorded_encoding(Path(config["bundle_root"]))
    descriptions, ignore_index = dataset.get_description_paths(), get_ignore_index(config, recorded)
    cases, declared = resolve_case_labels(
        cases, declared, descriptions, None, config.values.get("ignore_index")
    )
    survey = MaskSurvey.from_cases(cases, descriptions)
    if survey.get_orientation() is None:  # Cases that are not scored may decide it.
        every_case = dataset.get_cases("train", "validation", "test")
        orientation = MaskSurvey.from_cases(every_case, ()).get_orientation()
        survey = survey.with_orientation(orientation)
    declared, known_ids = declared or survey.get_segment_labels(), list(map(int, known))
    encoding = survey.infer_encoding(declared, recorded, known_ids, ignore_index=ignore_index)
    assume_geometry = bool(config.values.get("assume_label_geometry"))
    return cases, survey, replace(encoding, assume_geometry=assume_geometry)


def apply_alignment(
    config: Config,
    cases: Sequence[Case],
    alignment: ClassAlignment,
    labels: Labels,
    model_regions: Regions,
) -> tuple[Config, list[str]]:
    """Return the config that scores ``cases``, and remarks for the report.

    A class is scored as a region if the model or the data set says that it contains others.
    """
    pairs = Pairs(config.values.get("pairs"))
    cases = [renumber_annotated_ids(case, alignment.matches, pairs) for case in cases]
    data = tuple(attach_encoding(cases, alignment.encoding))
    bindings: dict[str, object] = {"dataset#data": data}
    bindings["scoring#scored_ids"] = tuple(alignment.names)
    regions = merge_regions(map(int, labels), model_regions, alignment.regions)
    if regions or config.values.get("regions"):
        bindings["scoring#regions"] = regions
    remarks = alignment.remarks + format_regions(labels, regions)
    if partial_count := sum("annotated_ids" in case for case in cases):
        remarks.append(f"{partial_count} cases are scored only on the classes that they annotate.")
    return config.with_values(labels=dict(labels)).bind(bindings), remarks


def _renames_outputs(flag: MaskEncoding, labels: Labels) -> bool:
    """``--labels`` names the outputs in order, unless it evidently describes the data set."""
    old, new = (
        [name.casefold() for _, name in sorted((int(key), name) for key, name in names.items())]
        for names in (labels, flag.labels or {})
    )
    moves_names = any(name in old and name != other for name, other in zip(new, old, strict=False))
    is_plain = flag.is_identity and not flag.regions and not flag.ignored
    return is_plain and len(new) == len(old) and not moves_names
