"""Distinguishing predictions from labels, both in a data set and in ``--pred_dir``."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path

from hybridseg.data import naming
from hybridseg.data.case import Case, get_image_paths
from hybridseg.data.files import get_stem, list_files
from hybridseg.data.matching import ImageIndex, Key, Match
from hybridseg.data.series import get_disk_path, get_listed_name, group_series
from hybridseg.errors import UserError, format_list
from hybridseg.io.images import get_image_stem, is_hybridseg_mask

STATE_DIRECTORY = ".hybridseg"
"""Inference creates this in its output directory."""
_OUTPUT_STEM = re.compile(r".*_seg(_probability_\d+|_uncertainty)?(\.stale-\d+)?")
_PREDICTION = naming.compile_words(naming.PREDICTION_WORDS)
_PREVIEW = naming.compile_words(naming.PREVIEW_WORDS, naming.REGION_WORDS)


class Rank(IntEnum):
    """How well a file's path identifies it as a prediction. The lowest is best."""

    PREDICTION = 0
    NEUTRAL = 1
    REFERENCE = 2
    OWN_LABEL = 3


def find_inference_outputs(root: Path, files: Sequence[Path]) -> set[Path]:
    """Return the ``files`` that inference wrote below ``root`` and that nobody moved or edited."""
    return {
        file
        for file in files
        if "_seg" in file.name and _OUTPUT_STEM.fullmatch(get_stem(file))
        if any((root / parent / STATE_DIRECTORY).is_dir() for parent in file.parents)
        if is_hybridseg_mask(root / file, verify_checksum=True)
    }


def find_predictions(
    pred_dir: Path, cases: Sequence[Case], is_made_from: Callable[[Path, Case], bool]
) -> dict[str, Path]:
    """Return the mask of each case that has one, by case id and relative to ``pred_dir``.

    Only the files of the best ``Rank`` are used, so that a missing prediction is never replaced
    by a label that lies beside the other predictions.

    Args:
        is_made_from: whether inference recorded that a mask came from a case's image.
    """
    cases_by_id = {Path(case["id"]): case for case in cases}
    matches = _match_files(pred_dir, cases_by_id)
    ranks = {
        mask: _get_rank(pred_dir, mask, cases_by_id[match.images[0]])
        for mask, match in matches.items()
    }
    best_rank = min(ranks.values(), default=None)
    candidates: dict[Path, dict[Path, Match]] = defaultdict(dict)
    for mask, match in matches.items():
        if ranks[mask] is best_rank or (
            ranks[mask] is Rank.NEUTRAL and is_hybridseg_mask(pred_dir / mask)
        ):
            candidates[match.images[0]][mask] = match
    contains_images = any(
        get_image_paths(case)[0].absolute().is_relative_to(pred_dir.absolute()) for case in cases
    )
    if not candidates or (best_rank is Rank.OWN_LABEL and contains_images):
        raise UserError(
            f"{pred_dir}: holds no mask that is named like an image, such as {min(cases_by_id)}"
            f"{', other than the labels' * bool(candidates)}."
        )
    predictions, conflicts = {}, []
    for image, masks in candidates.items():
        mask, *others = _select_masks(pred_dir, masks, cases_by_id[image], is_made_from)
        if others:
            conflicts.append(f"{image} matches {' and '.join(map(str, (mask, *others)))}")
        elif len(masks[mask].images) > 1:
            conflicts.append(f"{mask} matches {' and '.join(map(str, masks[mask].images[:5]))}")
        predictions[cases_by_id[image]["id"]] = mask
    if conflicts:
        heading = f"{pred_dir}: --pred_dir must contain exactly one mask for each image"
        raise UserError(format_list(heading, conflicts))
    return predictions


def _match_files(pred_dir: Path, cases: dict[Path, Case]) -> dict[Path, Match]:
    """Return the match of each file that is no input and no preview."""
    inputs = {
        file.resolve()
        for case in cases.values()
        for file in (*get_image_paths(case), *filter(None, [case.get("region")]))
    }
    images = {image: get_listed_name(case) for image, case in cases.items()}
    index = ImageIndex(images, naming.PREDICTION_WORDS, any_depth=True)
    matches = {
        get_disk_path(file): match
        for file in group_series(pred_dir, list_files(pred_dir), None)
        if get_image_stem(file) and (pred_dir / get_disk_path(file)).resolve() not in inputs
        if (match := index.find_match(file)) and not _PREVIEW.search(match.affix)
    }
    plain = {mask: match for mask, match in matches.items() if not match.affix or match.is_numbered}
    # An unknown affix counts if it is the only one. Otherwise its files may be other images'.
    affixes = {match.affix for mask, match in matches.items() if mask not in plain}
    has_prediction = any(
        _get_rank(pred_dir, mask, cases[match.images[0]]) < Rank.REFERENCE
        for mask, match in plain.items()
    )
    is_single_affix = len(affixes) == 1 and any(map(str.isalpha, "".join(affixes)))
    return matches if is_single_affix and not has_prediction else plain


def _get_rank(pred_dir: Path, mask: Path, case: Case) -> Rank:
    labels = filter(None, [case.get("label"), *case.get("extra_labels", ())])
    if (pred_dir / mask).resolve() in map(Path.resolve, labels):
        return Rank.OWN_LABEL
    image = Path(case["id"])
    for texts in ((mask.name, image.name), (str(mask.parent), str(image.parent))):
        mask_text, image_text = map(naming.separate_words, texts)
        for rank, pattern in ((Rank.PREDICTION, _PREDICTION), (Rank.REFERENCE, naming.REFERENCE)):
            if len(pattern.findall(mask_text)) > len(pattern.findall(image_text)):
                return rank
    return Rank.NEUTRAL


def _select_masks(
    pred_dir: Path,
    masks: dict[Path, Match],
    case: Case,
    is_made_from: Callable[[Path, Case], bool],
) -> list[Path]:
    """Narrow several masks of a case down by each criterion that some of them meet."""

    def is_copy_of_input(mask: Path) -> bool:
        inputs = (get_image_paths(case)[0], *filter(None, [case.get("label")]))
        return any(filecmp.cmp(pred_dir / mask, file, shallow=False) for file in inputs)

    criteria: list[Callable[[Path], bool]] = [
        lambda mask: masks[mask].is_same_depth,
        lambda mask: is_hybridseg_mask(pred_dir / mask) or not is_copy_of_input(mask),
        lambda mask: is_made_from(mask, case),
        lambda mask: masks[mask].key is Key.STEM_WITH_FORMAT,
    ]
    selected = list(masks)
    for criterion in criteria:
        if len(selected) > 1:
            selected = list(filter(criterion, selected)) or selected
    return selected
