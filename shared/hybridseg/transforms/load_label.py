"""Reading a case's label, with the voxels and classes that it does not annotate."""

from itertools import count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.data.classes import IGNORE
from hybridseg.data.structure_masks import StructureMasks, combine_masks
from hybridseg.errors import UserError
from hybridseg.io.mask_encoding import MaskEncoding
from hybridseg.transforms.load_masks import load_mask


def load_label(path: Path, case: Case) -> NDArray:
    """Return the class ids of the case's label, which is stored at ``path``.

    Voxels that are not annotated get id 0. If there are any, ``case`` gets their mask, ``ignored``.
    """
    encoding: MaskEncoding | None = case.get("label_encoding")
    if encoding is None or not (encoding.ignored or "structure_masks" in case):
        return load_mask(path, case)
    pairs = case["pairs"].members.values() if "pairs" in case else ()
    used = {*encoding.ids.values(), *(class_id for pair in pairs for class_id in pair)}
    marker = next(class_id for class_id in count(1) if class_id not in used)
    marked = encoding.mark_ignored(marker)
    if "structure_masks" in case:
        label = _combine_structures(case["structure_masks"], case, marked)
    else:
        case["label_encoding"] = marked
        label = load_mask(path, case)
        case["label_encoding"] = encoding
    if (ignored := label == marker).any():
        case["ignored"] = ignored
        return label * ~ignored
    return label


def _combine_structures(structures: StructureMasks, case: Case, encoding: MaskEncoding) -> NDArray:
    # Each file is decoded from its own content, and its values are no class ids.
    view = {key: value for key, value in case.items() if key != "pairs"}
    view["files"] = {"image": case["files"]["image"]}
    masks = ((name, path, load_mask(path, view)) for name, path in structures.paths.items())
    indices, combinations = combine_masks(masks, structures.ignore_index)
    if not indices.size:  # The case has none of the selected structures.
        return np.zeros(case["original"].shape[1:], np.uint8)
    table = np.zeros(len(combinations), np.uint8 if max(encoding.ids.values()) < 256 else np.uint16)
    for index, names in enumerate(combinations[1:], 1):
        if names in structures.levels:
            table[index] = encoding.ids[structures.levels[names]]
        elif (indices == index).any():
            raise UserError(
                f"{case['files']['label']}: the masks of {', '.join({*names} - {IGNORE})} are "
                "stored on different grids. Save all masks of an image on its grid."
            )
    label = table[indices.T].T
    if "pairs" in case:
        case["pairs"].merge_mask(label)
    return label
