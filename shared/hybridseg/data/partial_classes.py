"""Cases that annotate only some classes, as the ``classes`` of a data list entry declares."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from hybridseg.data.case import Case
from hybridseg.data.class_names import match_classes
from hybridseg.data.classes import IGNORE, Classes, Labels, is_background_name, parse_labels
from hybridseg.data.pairs import Pairs
from hybridseg.data.regions import NAME_SEPARATOR
from hybridseg.errors import UserError, suggest_match

EXAMPLES = '["liver"], or {"1": "liver"} if the case numbers its classes itself'


def get_own_labels(case: Case) -> Labels | None:
    """Return the names of the stored values of a case that numbers its classes itself."""
    if not isinstance(classes := case.get("classes"), Mapping):
        return None
    return parse_labels(dict(classes), f'"classes" of {case["label"]}')


def list_class_names(case: Case) -> list[str]:
    """Return the names of the foreground classes in a case's ``classes``."""
    names: Any = case["classes"]
    if own_labels := get_own_labels(case):
        names = list(own_labels.values())
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise UserError(f'{case["label"]}: "classes" must be like {EXAMPLES}, not {names}.')
    return [
        name.strip() for name in names if name != IGNORE and not is_background_name(name.strip())
    ]


def collect_labels(cases: Sequence[Case], ignore_index: int | None) -> Labels:
    """Return labels for a data list that has none, from the ``classes`` of its cases."""
    if not all(map(get_own_labels, cases)):
        raise UserError(
            'A data list whose entries have "classes" needs "labels", as in {"1": "liver", "2": '
            '"kidney"}, unless every entry names its own values, as in "classes": {"1": "liver"}.'
        )
    labels, class_ids = {"0": "background"}, (i for i in count(1) if i != ignore_index)
    for name in dict.fromkeys(name for case in cases for name in list_class_names(case)):
        if find_class_id(name, labels) is None:
            labels[str(next(class_ids))] = name
    return labels


def find_class_id(name: str, labels: Labels) -> int | None:
    """Return the id of the class with this name, in any case, word order or number."""
    exact_ids = (int(key) for key, other in labels.items() if other.casefold() == name.casefold())
    return next(exact_ids, None) or match_classes({"-1": name}, labels, by_position=False).get(-1)


def get_class_id(name: str, labels: Labels, case: Case) -> int:
    if (class_id := find_class_id(name, labels)) is None:
        names = list(labels.values())[1:]
        raise UserError(
            f'{case["label"]}: its "classes" has {name}, which is not among the labels '
            f"({', '.join(names)}).{suggest_match(name, names)}"
        )
    return class_id


def with_annotated_ids(case: Case, class_ids: Iterable[int], labels: Labels) -> Case:
    """Return ``case`` with ``annotated_ids``, unless ``class_ids`` are all classes."""
    names = {labels[str(class_id)] for class_id in class_ids}
    annotated_ids = [
        int(key)
        for key, name in labels.items()
        if name in names or names.issuperset(name.split(NAME_SEPARATOR))  # An intersection.
    ]
    is_complete = len(annotated_ids) == len(labels) - 1
    return case if is_complete else case | {"annotated_ids": tuple(annotated_ids)}


def get_annotated_flags(case: Case, classes: Classes) -> list[bool]:
    """Return, by class index, whether ``case`` annotates it. The background always counts."""
    return [i == 0 or i in case.get("annotated_ids", classes.ids) for i in classes.ids]


def require_only_annotated(case: Case, values: Sequence[int], classes: Classes, path: Path) -> None:
    """Refuse a label whose ``values`` have a class that the case declares as not annotated."""
    if "annotated_ids" not in case:
        return
    flags, indices = get_annotated_flags(case, classes), classes.get_indices(values, path)
    allowed = {member for i, flag in enumerate(flags) if flag for member in classes.get_members(i)}
    for value in values:
        if indices[value] not in allowed and value not in case.get("merged_ids", ()):
            raise UserError(
                f'{path}: holds {classes.names[indices[value]]}, which is not in its "classes". '
                f"Add it there or, if {value} means another class in this file, name its values, "
                f'as in "classes": {{"{value}": "NAME"}}.'
            )


def renumber_annotated_ids(case: Case, new_ids: Mapping[int, int], pairs: Pairs) -> Case:
    """Return ``case`` with its ``annotated_ids`` as the ids of a model.

    Args:
        new_ids: the model's id, before ``pairs`` are merged, for each class of the data set that
            the model has. A merged class is annotated only if all of its members are. Its
            id is in ``merged_ids``, as the label may hold it even so.
    """
    if "annotated_ids" not in case:
        return case
    annotated = {new for old, new in new_ids.items() if old in case["annotated_ids"]}
    missing: Collection[int] = {*new_ids.values()} - annotated - {0}
    for first, *others in pairs.members.values():
        annotated -= {*others} if {first, *others}.isdisjoint(missing) else {first, *others}
    merged_ids = tuple(min(members) for members in pairs.members.values())
    return case | {"annotated_ids": tuple(sorted(annotated)), "merged_ids": merged_ids}
