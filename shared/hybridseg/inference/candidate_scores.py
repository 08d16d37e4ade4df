"""The Dice of one labeled case under each candidate postprocessing."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from hybridseg.data.case import Case
from hybridseg.data.classes import Classes, Labels
from hybridseg.inference.windows import WindowInferer
from hybridseg.planning.topology import AdmissibleRules
from hybridseg.transforms.clean_mask import CleanupRule, get_voxel_volume
from hybridseg.transforms.components import label_components, label_holes, to_scan_order
from hybridseg.transforms.restore import RestoreMaskd

MAX_LOGIT_COUNT = 2**26  # A case with more is processed in slabs, at the default threshold only.


class Candidate(NamedTuple):
    class_index: int
    is_mirrored: bool
    threshold: float
    rule: CleanupRule


class CaseScores(NamedTuple):
    """``dice`` is None where neither the mask nor the label has the class."""

    digest: str
    patient: str
    dice: dict[Candidate, float | None]


@dataclass(frozen=True)
class SearchSpace:
    """The candidates: every combination of a mirror setting, a threshold and a rule.

    Attributes:
        one_piece: the argument of the run's ``RestoreMaskd``.
        thresholds: the default first.
        mirror_settings: whether inference has mirrored passes; the default first.
        mirrors: for each mirrored pass, the spatial axes to flip.
        rules: by foreground class index.
    """

    labels: Labels
    one_piece: bool
    thresholds: Sequence[float]
    mirror_settings: Sequence[bool]
    mirrors: Sequence[Sequence[int]]
    rules: Mapping[int, AdmissibleRules]

    def fits_in_memory(self, case: Case) -> bool:
        return len(self.labels) * math.prod(case["image"].shape[1:]) <= MAX_LOGIT_COUNT

    def score_case(
        self, case: Case, inferer: WindowInferer, network: torch.nn.Module
    ) -> dict[Candidate, float | None]:
        """Score a preprocessed case. Its ``logits``, if any, replace the unmirrored pass."""
        classes, case = Classes(self.labels), dict(case)
        label = classes.to_indices(case["label"], case["files"]["label"])
        region = to_scan_order(case["region"]) if "region" in case else True
        label = to_scan_order(label) * region
        label_sizes = np.bincount(label[label > 0], minlength=len(classes))
        scores = {}
        for is_mirrored, threshold, mask in self._iterate_masks(case, inferer, network):
            mask = to_scan_order(mask)
            for index, box in enumerate(ndimage.find_objects(mask, len(classes) - 1), 1):
                box = box or (slice(0, 1),) * mask.ndim
                is_scored = np.broadcast_to(region, mask.shape)[box]
                for rule, pred in self._iterate_cleaned(mask[box], index, get_voxel_volume(case)):
                    total = np.count_nonzero(pred & is_scored) + int(label_sizes[index])
                    tp = np.count_nonzero(pred & (label[box] == index))
                    candidate = Candidate(index, is_mirrored, threshold, rule)
                    scores[candidate] = float(2 * tp / total) if total else None
        return scores

    def _iterate_masks(
        self, case: Case, inferer: WindowInferer, network: torch.nn.Module
    ) -> Iterator[tuple[bool, float, NDArray]]:
        image = case["image"].to(next(network.parameters()).device)

        def predict_slabs(mirrors: Sequence[Sequence[int]]) -> Iterator[Tensor]:
            variant = copy.copy(inferer)
            variant.mirrors = [[axis + 2 for axis in axes] for axes in mirrors]
            return variant.iterate_slabs(image, network, len(self.labels))

        def predict_logits(mirrors: Sequence[Sequence[int]]) -> Tensor:
            return torch.cat([slab.cpu() for slab in predict_slabs(mirrors)], 1)

        if not self.fits_in_memory(case):
            for is_mirrored in self.mirror_settings:
                slabs = predict_slabs([[], *self.mirrors] if is_mirrored else [[]])
                yield (
                    is_mirrored,
                    self.thresholds[0],
                    self._restore(slabs, case, self.thresholds[0]),
                )
            return
        unmirrored = case["logits"] if "logits" in case else predict_logits([[]])
        for is_mirrored in self.mirror_settings:
            logits = unmirrored
            if is_mirrored:
                logits = predict_logits(self.mirrors).lerp_(logits, 1 / (1 + len(self.mirrors)))
            for threshold in self.thresholds:
                yield is_mirrored, threshold, self._restore([logits], case, threshold)

    def _restore(self, slabs: Iterable[Tensor], case: Case, threshold: float) -> NDArray:
        if len(self.labels) > 2 and threshold != self.thresholds[0]:
            # One offset for all classes is the same as a threshold for each, and faster.
            offset = math.log(threshold / (1 - threshold))
            slabs = (torch.cat([slab[:1] + offset, slab[1:]]) for slab in slabs)
        return RestoreMaskd(self.labels, threshold, self.one_piece).compute_indices(slabs, case)

    def _iterate_cleaned(
        self, mask: NDArray, index: int, voxel_size: float
    ) -> Iterator[tuple[CleanupRule, NDArray[np.bool_]]]:
        """Yield each rule with its mask of the class, computed once per set of components."""
        admissible, is_class = self.rules[index], mask == index
        components, sizes = (
            label_components(is_class) if admissible.removals else (is_class, np.zeros(1))
        )
        results: dict[bytes, tuple[NDArray, NDArray]] = {}
        for rule in (CleanupRule(), *admissible.removals):
            is_kept = rule.select_components(sizes, voxel_size)
            if (key := is_kept.tobytes()) not in results:
                pred = filled = is_kept[components] if results else is_class
                if admissible.fills_holes:
                    filled = pred | (label_holes(pred, (mask == 0) | is_class) > 0)
                results[key] = pred, filled
            yield rule, results[key][0]
            if admissible.fills_holes:
                yield replace(rule, fill_holes=True), results[key][1]
