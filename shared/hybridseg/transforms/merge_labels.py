"""Combining the mask files of one image into its label."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.errors import UserError

MAX_LESION_OVERLAP = 0.25
"""The fraction of the smaller mask above which two masks outline the same structure."""


def merge_extra_labels(label: NDArray, case: Case, load_file: Callable[[Path], NDArray]) -> NDArray:
    """Return the union of ``label`` and the case's ``extra_labels``, each with its own class ids.

    Raises:
        UserError: two masks give a pixel different classes, or they overlap as two raters' do and
            the case does not set ``merge_labels``.
    """
    for path in case.get("extra_labels", ()):
        mask, first = load_file(Path(path)), case["files"]["label"]
        overlap = (label != 0) & (mask != 0)
        if (label[overlap] != mask[overlap]).any():
            raise UserError(
                f"{path}: assigns other classes than {first.name} to the same pixels. Select one "
                'of the masks with "label_pattern" in dataset.json.'
            )
        smaller_size = min(np.count_nonzero(label), np.count_nonzero(mask))
        if not case.get("merge_labels") and overlap.sum() > MAX_LESION_OVERLAP * smaller_size:
            raise UserError(
                f"{path}: overlaps {first.name}, so it may be a second rater's mask and not a "
                'second lesion. In dataset.json, set "label_pattern" to select one, or '
                '"merge_labels": true to combine them.'
            )
        label = np.maximum(label, mask)
    return label
