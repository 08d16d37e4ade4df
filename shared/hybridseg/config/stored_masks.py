"""Scoring the masks in ``--pred_dir``, in place of a network's."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from hybridseg.config.class_pairs import UNNAMED, get_default_labels, is_run, resolve_pairs
from hybridseg.config.config import Config
from hybridseg.config.evaluation_setup import apply_alignment, infer_label_encoding
from hybridseg.data.case import Case
from hybridseg.data.class_alignment import align_classes
from hybridseg.data.classes import Labels, infer_labels, parse_declaration, read_declared_labels
from hybridseg.data.data_lists import DESCRIPTION
from hybridseg.data.label_encoding import format_encoding
from hybridseg.data.mask_survey import MaskSurvey
from hybridseg.data.pairs import Pairs
from hybridseg.data.predictions import find_predictions
from hybridseg.errors import UserError
from hybridseg.inference.mask_manifest import MaskManifest
from hybridseg.io.images import is_hybridseg_mask
from hybridseg.io.mask_encoding import COLOR_PREFIX, MaskEncoding
from hybridseg.transforms.load_masks import load_mask


def use_stored_masks(config: Config, cases: list[Case]) -> tuple[Config, set[str], list[str]]:
    """Score the masks in ``pred_dir``, with the data set's own class names and no network.

    Returns that config, the ids of the cases whose masks other software wrote, and remarks
    for the report.
    """
    root = Path(config["pred_dir"])
    masks = find_predictions(root, cases, MaskManifest(root, "", []).is_made_from)
    ours = {image: mask for image, mask in masks.items() if is_hybridseg_mask(root / mask)}
    mask_cases = [
        {"image": case["image"], "label": root / masks[case["id"]]}
        for case in cases
        if case["id"] in masks
    ]
    descriptions = [path for path in [root / DESCRIPTION] if path.is_file()]
    survey = MaskSurvey.from_cases(mask_cases, descriptions)
    predicted: Labels | None = next(map(read_declared_labels, descriptions), None)
    if ours and not predicted:
        predicted = _read_predicted_labels(root, list(ours.values()))
        predicted = predicted or (config.template["labels"] if is_run(config) else None)
    config, encoding, remarks = _align(
        config, cases, survey, predicted or survey.get_segment_labels()
    )

    def load_prediction(case: Case) -> Case:
        if (mask := masks.get(case["id"])) is None:
            raise UserError(f"{root}: has no mask for {case['id']}.")
        case["files"]["pred"] = root / mask
        return case | {"pred": load_mask(root / mask, case, encoding)}

    bindings = {"network": None, "input_checks": None, "postprocessing": load_prediction}
    bindings["dataset#transform"] = config["preprocessing"].omit_resampling()
    return config.bind(bindings), masks.keys() - ours.keys(), remarks


def _align(
    config: Config, cases: list[Case], masks: MaskSurvey, predicted: Labels | None
) -> tuple[Config, MaskEncoding, list[str]]:
    """Give labels and masks the same ids. Returns that config, the masks' encoding, and remarks.

    ``predicted`` names the stored values of the masks, if anything does.
    """
    declared = (
        config["labels"] if "labels" in config.overridden else config["labeled_dataset"].labels
    )
    model = parse_declaration(predicted).labels if predicted else None
    known = model or get_default_labels(config)
    cases, survey, encoding = infer_label_encoding(config, cases, declared, known)
    config, pairs = resolve_pairs(config, model or encoding.labels or known)
    labels = (model if encoding.labels else None) or encoding.labels
    labels = pairs.merge_labels(
        labels or _infer_joined_labels(survey.get_ids(encoding), pairs, known)
    )
    alignment = align_classes(encoding, labels, pairs)

    mask_encoding = masks.infer_encoding(
        predicted, encoding, list(map(int, labels)), are_predictions=True
    )
    mask_encoding = replace(mask_encoding, assume_geometry=encoding.assume_geometry)
    has_unnamed_colors = any(name.startswith(COLOR_PREFIX) for name in labels.values())
    if has_unnamed_colors and not mask_encoding.labels:
        raise UserError(
            f"{config['pred_dir']}: its masks hold ids, and the labels hold colours whose ids are "
            'unknown. List the colours in the order of their ids in the "labels" of '
            f'{DESCRIPTION} or in --labels: {{"rgb(255,0,0)": "first", "rgb(0,0,255)": "second"}}.'
        )
    if model and not encoding.labels:  # Unnamed labels can only be compared by id.
        mask_encoding = replace(mask_encoding, labels=None)
    try:
        mask_alignment = align_classes(mask_encoding, labels, pairs)
    except UserError as error:
        raise UserError(
            f"{config['pred_dir']}: the colours of its masks are not those of the labels. Name "
            f'each colour in the "labels" of a {DESCRIPTION} in that directory.'
        ) from error
    mask_encoding, regions = mask_alignment.encoding, mask_alignment.regions
    if labels == config.template["labels"]:  # The masks are those of this run.
        regions = config.values.get("regions") or regions
    renamed = labels | {str(key): name for key, name in alignment.names.items()}
    is_unique = len(set(renamed.values())) == len(renamed)
    config, remarks = apply_alignment(
        config, cases, alignment, renamed if is_unique else labels, regions
    )
    return config, mask_encoding, format_encoding(encoding) + remarks


def _infer_joined_labels(ids_by_mask: list[list[int]], pairs: Pairs, known: Labels) -> Labels:
    joined = [np.array(ids, int) for ids in ids_by_mask]
    for ids in joined:
        pairs.merge_mask(ids)
    return infer_labels((ids.tolist() for ids in joined), known)


def _read_predicted_labels(root: Path, masks: list[Path]) -> Labels | None:
    """Return the classes of the model that wrote ``masks``, if inference recorded them."""
    mask_manifest, models = MaskManifest(root, "", []), {}
    for mask in masks:
        with suppress(FileNotFoundError):
            sizes = mask_manifest.get_entry({"mask_name": mask})["sizes"][0]
            models[tuple((str(class_id), name) for class_id, name, *_ in sizes)] = mask
    if len(models) > 1:
        first, second, *_ = models.values()
        raise UserError(
            f"{root}: {first} and {second} come from models with different classes. Score the "
            "masks of each model in a separate --pred_dir."
        )
    return next(({"0": UNNAMED["0"]} | dict(classes) for classes in models), None)
