"""Decoding a set of masks to the ids of another label set, class by class."""

from typing import NamedTuple

from hybridseg.data.class_names import match_classes
from hybridseg.data.classes import Labels
from hybridseg.data.pairs import Pairs
from hybridseg.data.regions import Regions, find_container
from hybridseg.errors import UserError
from hybridseg.io.mask_encoding import WHITES, MaskEncoding


class ClassAlignment(NamedTuple):
    """The result of ``align_classes``.

    Attributes:
        encoding: gives the target's ids. A class that the target lacks becomes the class that
            contains it, or else background.
        names: by target id, the masks' name for each target class that they label.
        remarks: sentences on every class that is renamed, renumbered or left out.
        matches: the target's id for each of the masks' classes that it has.
        regions: the masks' regions, in the target's ids.
    """

    encoding: MaskEncoding
    names: dict[int, str]
    remarks: list[str]
    matches: dict[int, int]
    regions: Regions = ()


def align_classes(encoding: MaskEncoding, target: Labels, pairs: Pairs) -> ClassAlignment:
    """Match named classes by name, and unnamed ones by id.

    Args:
        target: the labels of the model or the predictions, with ``pairs`` joined.

    Raises:
        UserError: if no class can be matched.
    """
    joint = {int(key): name for key, name in target.items() if int(key)}
    members = {key: name for pair in pairs.members.values() for key, name in pair.items() if key}
    if not encoding.labels:
        # ``Classes`` refuses unknown ids later, but with one class it accepts any white.
        allowed = (0, *joint, *members) if len(joint) == 1 else encoding.ids.values()
        new_ids = {class_id: class_id for class_id in allowed}
        whites = encoding.ids.keys() & set(WHITES)
        if len(joint) == 1 and (encoding.binary or (len(whites) == 1 and min(joint) in WHITES)):
            new_ids |= dict.fromkeys(WHITES, min(joint))
        return ClassAlignment(encoding.renumber(new_ids), joint, [], new_ids)

    source = {int(key): name for key, name in encoding.labels.items() if int(key)}
    matches = match_classes(encoding.labels, _to_labels(joint | members))
    complete = [pair for pair in pairs.members.values() if pair.keys() <= {*matches.values()}]
    names = {new: source[old] for old, new in matches.items() if new not in members}
    names |= {min(pair): joint[min(pair)] for pair in complete}
    joint_matches = match_classes(
        _to_labels({key: name for key, name in source.items() if key not in matches}),
        _to_labels({key: joint[key] for key in (joint.keys() & members) - {*matches.values()}}),
        by_position=False,
    )
    names |= {new: source[old] for old, new in joint_matches.items()}
    if not names:
        raise UserError(
            f"The data set has the classes {_format_classes(source)}, and the model "
            f"{_format_classes(joint)}, so no class can be scored. If they are the same under "
            "other names, rename them with --labels: it names a network's classes in order, or "
            "with --pred_dir the data set's."
        )
    model_names = {old: (joint | members)[new] for old, new in matches.items()}
    matches |= joint_matches
    warnings = [
        f"The data set calls id {old} {source[old]}, which is the model's {name} (id {new})."
        for old, new in sorted(matches.items())
        if (old, source[old].casefold())
        != (new, (name := model_names.get(old) or joint[new]).casefold())
    ]
    if extra := [name for key, name in source.items() if key not in matches]:
        warnings.append(f"Not scored, as the model has no such class: {', '.join(extra)}.")
    if unlabeled := [name for key, name in joint.items() if key not in names]:
        warnings.append(f"Not scored, as the data set has no such class: {', '.join(unlabeled)}.")
    new_ids = {
        i: matches.get(find_container(i, encoding.regions, matches), 0) for i in (0, *source)
    }
    new_ids |= matches
    regions = [
        [matches[i] for i in ids if i in matches] for ids in encoding.regions if ids[0] in matches
    ]
    if encoding.binary:
        new_ids |= dict.fromkeys(WHITES, new_ids[min(source)])
    return ClassAlignment(encoding.renumber(new_ids), names, warnings, matches, regions)


def _to_labels(names: dict[int, str]) -> Labels:
    return {str(key): name for key, name in names.items()}


def _format_classes(names: dict[int, str]) -> str:
    return ", ".join(f"{key} {name}" for key, name in names.items())
