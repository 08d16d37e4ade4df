"""Removing connected components from a mask, and filling its holes, class by class."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.data.classes import Classes, Labels
from hybridseg.errors import UserError, suggest_match
from hybridseg.transforms.case_transform import CaseTransform
from hybridseg.transforms.components import iterate_class_views, label_components, label_holes
from hybridseg.transforms.restore import MAX_DROPPED_FRACTION


@dataclass(frozen=True)
class CleanupRule:
    """The steps for one class. The defaults change nothing.

    Attributes:
        keep_largest: keep this number of components, the largest ones. 0 keeps all.
        min_fraction: remove components below this fraction of the size of the largest one.
        min_size: remove components below this size: mm³ in a volume, pixels in a 2D image.
        fill_holes: assign the background regions that the class encloses to the class.
    """

    keep_largest: int = 0
    min_fraction: float = 0.0
    min_size: float = 0.0
    fill_holes: bool = False

    @classmethod
    def from_json(cls, content: Any) -> CleanupRule:
        """Raise ``UserError`` for an unknown key or an invalid value."""
        names = [field.name for field in fields(cls)]
        if not isinstance(content, Mapping):
            raise UserError(f'A rule of CleanMaskd is like {{"keep_largest": 1}}, not {content}.')
        if unknown := sorted(content.keys() - names):
            raise UserError(
                f"CleanMaskd has no step {unknown[0]}.{suggest_match(unknown[0], names)}"
            )
        for name, types, maximum, expected in (
            ("keep_largest", (int, bool), math.inf, "a whole number from 0"),
            ("min_fraction", (int, float), 1, "a number from 0 to 1"),
            ("min_size", (int, float), math.inf, "a number from 0"),
            ("fill_holes", (bool,), 1, "true or false"),
        ):
            if type(value := content.get(name, getattr(cls, name))) not in types or not (
                0 <= value <= maximum
            ):
                raise UserError(f"{name} of CleanMaskd must be {expected}, not {value!r}.")
        return cls(**content)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}

    @property
    def removes_components(self) -> bool:
        return bool(self.keep_largest or self.min_fraction or self.min_size)

    def select_components(self, sizes: NDArray, voxel_size: float) -> NDArray[np.bool_]:
        """Return which components to keep. ``sizes`` are voxel counts, with 0 at index 0."""
        is_kept = sizes >= max(1, self.min_fraction * sizes.max(), self.min_size / voxel_size)
        if self.keep_largest:
            is_kept[np.argsort(-sizes, kind="stable")[self.keep_largest :]] = False
        return is_kept


class CleanMaskd(CaseTransform):
    """Apply a ``CleanupRule`` to each listed class of ``pred``, after ``RestoreMaskd``.

    Voxels that share a corner are connected. Components are removed first, and become background.
    A region that holds another class is not a hole. A case with ``frames`` is processed frame by
    frame. The case gains a note if a class loses over ``MAX_DROPPED_FRACTION`` of its voxels.

    Args:
        labels: class names by id.
        rules: by class id, the attributes of its ``CleanupRule``.

    Example:
        >>> CleanMaskd(labels, {"1": {"keep_largest": 1, "fill_holes": True}})(case)["pred"]
    """

    def __init__(self, labels: Labels, rules: Mapping[str, Mapping[str, Any]]) -> None:
        classes = Classes(labels)
        self.names = dict(zip(classes.ids, classes.names, strict=True))
        if not isinstance(rules, Mapping):
            raise UserError(f"rules of CleanMaskd must give a rule for each class id, not {rules}.")
        classes.require_foreground_ids(rules, "rules of CleanMaskd")
        self.rules = {int(key): CleanupRule.from_json(rule) for key, rule in rules.items()}

    def __call__(self, data: Case) -> Case:
        mask, notes = np.array(data["pred"], order="F"), list(data.get("notes", []))
        for frame in np.moveaxis(mask, -1, 0) if "frames" in data else [mask]:
            notes += self._clean_frame(frame, get_voxel_volume(data))
        return data | {"pred": mask, "notes": list(dict.fromkeys(notes))}

    def _clean_frame(self, mask: NDArray, voxel_size: float) -> Iterator[str]:
        """Modify ``mask`` in place, and yield the notes."""
        views = dict(iterate_class_views(mask))
        rules = {class_id: rule for class_id, rule in self.rules.items() if class_id in views}
        for class_id, rule in sorted(rules.items()):
            if rule.removes_components:
                components, sizes = label_components(is_class := views[class_id] == class_id)
                is_removed = ~rule.select_components(sizes, voxel_size)
                if removed_count := sizes[is_removed].sum():
                    views[class_id][is_class & is_removed[components]] = 0
                if removed_count > MAX_DROPPED_FRACTION * sizes.sum():
                    yield (
                        f"Postprocessing removed over {MAX_DROPPED_FRACTION:.0%} of the predicted "
                        f"{self.names[class_id]}, as separate components."
                    )
        for class_id, rule in sorted(rules.items()):
            if rule.fill_holes:
                view = views[class_id]
                view[label_holes(view == class_id, view == 0) > 0] = class_id


def get_voxel_volume(case: Case) -> float:
    """Return the volume of a voxel in mm³, or 1 for a 2D image."""
    return float(np.prod(case["geometry"].spacing)) if "geometry" in case else 1.0
