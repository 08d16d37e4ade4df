"""Numbering the class names of a data set's annotation files, once for all of them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hybridseg.data.case import Case
from hybridseg.data.classes import Labels
from hybridseg.data.naming import normalize_name
from hybridseg.errors import UserError
from hybridseg.io.class_ids import ID_LIMIT
from hybridseg.io.shapes import AnnotationFile


def infer_annotation_labels(files: Collection[AnnotationFile]) -> dict[str, str]:
    """Return the names by id. Names that differ only in case are one class.

    COCO's category ids are kept if all files agree on them and none is 0. Otherwise classes are
    numbered from 1: categories in the order of their ids, and other names alphabetically.
    """
    annotations = [annotation for file in files for annotation in file.annotations]
    drawn = sorted({shape.class_name for a in annotations for shape in a.shapes}, key=_sort_name)
    box_only = {name for a in annotations for name in a.box_names} - set(drawn)
    categories = [
        (class_id, name)
        for file in files
        for class_id, name in sorted(file.categories.items())
        if name not in box_only and not _is_background(name)
    ]
    names: dict[str, str] = {}
    for name in (*(name for _, name in categories), *drawn):
        if not _is_background(name):
            names.setdefault(normalize_name(name), name)
    pairs = {(class_id, normalize_name(name)) for class_id, name in categories}
    ids = {key: class_id for class_id, key in pairs if 0 < class_id < ID_LIMIT}
    if not len(pairs) == len(set(ids.values())) == len(names):
        ids = {key: class_id for class_id, key in enumerate(names, 1)}
    return {"0": "background"} | {
        str(ids[key]): names[key] for key in sorted(ids, key=ids.__getitem__)
    }


def assign_class_ids(cases: Sequence[Case], labels: Labels) -> list[Case]:
    """Return the cases with the id that ``labels`` gives to each class name of an annotation.

    Raises:
        UserError: an annotation has a class that ``labels`` lacks.
    """
    ids = {normalize_name(name): int(key) for key, name in labels.items() if str(key).isdecimal()}
    return [_assign_ids(case, ids) if "annotation" in case else case for case in cases]


def _assign_ids(case: Case, ids: Mapping[str, int]) -> Case:
    class_ids = {"background": 0}
    for name in {shape.class_name for shape in case["annotation"].shapes}:
        class_id = ids.get(normalize_name(name), 0 if _is_background(name) else None)
        if class_id is None:
            raise UserError(
                f"{case['label']}: has the class {name}, which is not among the declared "
                f'classes ({", ".join(ids)}). Give it an id in the "labels" of dataset.json or in '
                "--labels."
            )
        class_ids[name] = class_id
    return case | {"annotation": replace(case["annotation"], class_ids=class_ids)}


def _is_background(name: str) -> bool:
    return normalize_name(name).strip("_") in ("background", "bg")


def _sort_name(name: str) -> tuple[str, str]:
    return normalize_name(name), name
