"""The classes of a data set, and the map between its ids and the network's channels."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.regions import VALUE_SEPARATOR, Regions, assign_region_levels
from hybridseg.errors import UserError
from hybridseg.io.class_levels import MAX_CLASSES
from hybridseg.io.images import is_volume
from hybridseg.io.json_file import read_description
from hybridseg.io.mask_encoding import WHITES, MaskEncoding
from hybridseg.io.stored_mask import COLOR_FLAG, list_unique_values, parse_level

Labels = Mapping[str, str]
"""Class names by id, as configs and metadata hold them: ``{"0": "background", ...}``."""

IGNORE = "ignore"
"""The name of the stored value that means "not annotated", as in nnU-Net."""

_BACKGROUND = re.compile(r"_*(background|bg)_*", re.IGNORECASE)
_UNLABELED = re.compile(r"un(label+ed|known|defined)|void|ignored?|none|empty", re.IGNORECASE)
_LEVEL = re.compile(r"\d+(\s*\+\s*\d+)*|#[0-9a-f]{6}|rgb\(.*\)", re.IGNORECASE)


class Classes:
    """Class ids in ascending order. A class's position in that order is its *index*.

    Attributes:
        regions: if classes overlap, the indices that each foreground class covers, by its index.
            Inner classes come last. Otherwise it is empty.

    Example:
        >>> classes = Classes({"0": "background", "4": "liver"})
        >>> classes.to_ids(np.array([1, 0])).tolist()
        [4, 0]
    """

    def __init__(self, labels: Labels, regions: Regions | None = None) -> None:
        try:
            by_id = dict(sorted((int(key), str(name)) for key, name in labels.items()))
        except ValueError:
            by_id = {}
        self.ids, self.names = list(by_id), list(by_id.values())
        if len(by_id) > MAX_CLASSES:
            raise UserError(f"Labels give {len(by_id)} names; the limit is {MAX_CLASSES} classes.")
        if len(by_id) < 2 or self.ids[0] != 0 or self.ids[-1] >= 2**16:
            raise UserError(
                "Labels must give 2 to 256 names for ids from 0 (the background) to 65535, as in "
                f'{{"0": "background", "1": "vessel"}}, not {dict(labels)}.'
            )
        if expressions := [name for name in self.names if name.startswith(("$", "@", "%"))]:
            raise UserError(
                f"A class name cannot start with $, @ or %, as MONAI runs it: {expressions[0]}"
            )
        if len(set(self.names)) < len(self.names):
            raise UserError(f"Two classes have the same name in {dict(labels)}.")
        self.regions = _index_regions(regions, self.ids) if regions else {}

    def __len__(self) -> int:
        return len(self.ids)

    def get_members(self, index: int) -> list[int]:
        """Return the indices that the class at ``index`` covers in a mask."""
        return self.regions.get(index, [index])

    def to_declaration(self) -> dict[str, str]:
        """Return the labels as ``parse_declaration`` takes them, with any regions."""
        return {
            VALUE_SEPARATOR.join(str(self.ids[member]) for member in self.get_members(index)): name
            for index in (0, *(self.regions or range(1, len(self))))
            for name in [self.names[index]]
        }

    def get_indices(self, values: Iterable[int], path: Path) -> dict[int, int]:
        """Return the class index of each of a mask's ``values``. Refuse ids that are no class."""
        foreground_ids = sorted(set(values) - {0})
        accepts_any_white = len(self) == 2 and (self.ids[1] in WHITES or not is_volume(Path(path)))
        if accepts_any_white and len(foreground_ids) == 1 and foreground_ids[0] in WHITES:
            return {0: 0, foreground_ids[0]: 1}
        if unknown := [value for value in foreground_ids if value not in self.ids]:
            listed = ", ".join(map(str, unknown[:10]))
            raise UserError(
                f"{path}: holds ids that are not among the classes {self.ids}: {listed}."
            )
        return {value: index for index, value in enumerate(self.ids)}

    def require_same_ids(self, segment_ids: Mapping[str, int], path: Path) -> None:
        """Refuse a mask file whose ``segment_ids`` give one of the class names another id."""
        ids_by_name = dict(zip(map(str.casefold, self.names), self.ids, strict=True))
        for name, mask_id in segment_ids.items():
            if ids_by_name.get(name.casefold(), mask_id) != mask_id:
                raise UserError(
                    f"{path}: gives {name} id {mask_id}, and elsewhere it is "
                    f"{ids_by_name[name.casefold()]}. To match segments by name, list the "
                    'classes as "labels" in dataset.json.'
                )

    def require_foreground_ids(self, keys: Iterable[object], parameter: str) -> None:
        """Refuse ``keys`` of a config's ``parameter`` that are not ids of foreground classes."""
        if unknown := sorted({*map(str, keys)} - {*map(str, self.ids[1:])}):
            raise UserError(
                f"{parameter}: {unknown[0]} is not among the foreground class ids {self.ids[1:]}."
            )

    def to_indices(self, mask: NDArray, path: Path) -> NDArray[np.uint8]:
        indices = self.get_indices(list_unique_values(mask), path)
        if mask.dtype == np.uint8 and all(value == index for value, index in indices.items()):
            return mask
        table = np.zeros(max(indices) + 1, np.uint8)
        table[list(indices)] = list(indices.values())
        return _apply_lookup_table(table, mask)

    def to_ids(self, indices: NDArray) -> NDArray:
        if self.ids[-1] == len(self) - 1:
            return indices
        return _apply_lookup_table(
            np.array(self.ids, np.uint8 if self.ids[-1] < 256 else np.int32), indices
        )


def _index_regions(regions: Regions, class_ids: list[int]) -> dict[int, list[int]]:
    try:
        indexed = {class_ids.index(ids[0]): list(map(class_ids.index, ids)) for ids in regions}
    except LookupError, TypeError, ValueError:
        indexed = {}
    if sorted(indexed) != list(range(1, len(class_ids))):
        raise UserError(
            f"regions must have a list for each of the class ids {class_ids[1:]}, with that id and "
            f"then the ids inside it, not {regions}."
        )
    return indexed


def _apply_lookup_table(table: NDArray, mask: NDArray) -> NDArray:
    """Return ``table[mask]`` in Fortran order, as files store it."""
    return table[mask.T].T


def read_declared_labels(path: Path) -> dict[str, str] | None:
    """Return the names by stored value in a Decathlon or nnU-Net ``dataset.json``."""
    content = read_description(path)
    if (labels := content.get("labels")) is None:
        return None
    if not isinstance(labels, dict):
        raise UserError(f'{path}: "labels" must be like {{"0": "background", "1": "vessel"}}.')
    return parse_labels(labels, path, content.get("regions_class_order"))


def parse_labels(labels: Mapping[str, Any], path: object, order: Any = None) -> dict[str, str]:
    """Return the names by stored value, from labels by id or in nnU-Net's form.

    Args:
        path: names the source in errors.
        order: nnU-Net's ``regions_class_order``.
    """
    by_id = all(_LEVEL.fullmatch(str(key).strip()) for key in labels)
    pairs = labels.items() if by_id else _join_region_values(labels, path, order)
    names_by_id: dict[str, str] = {}
    for key, name in pairs:
        number, name = _format_value(key), str(name or "").strip()
        if not name or names_by_id.setdefault(number, name) != name:
            raise UserError(f"{path}: id {number} must have exactly one name.")
    if not any(map(_BACKGROUND.fullmatch, names_by_id.values())):
        names_by_id = {"0": "background"} | names_by_id
    try:
        parse_declaration(names_by_id)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return names_by_id


def _format_value(value: object) -> str:
    return re.sub(r"^0+(?=\d)|\.0+$", "", str(value).strip())


def _join_region_values(labels: Mapping[str, Any], path: object, order: Any) -> list[Any]:
    """Return (key, name) pairs. A region's key starts with its value in ``order``."""
    values = {
        name: list(map(_format_value, value if isinstance(value, list) else [value]))
        for name, value in labels.items()
    }
    regions = [n for n in values if values[n] != ["0"] and not _is_reserved_name(n.strip())]
    if order is not None and any(len(values[name]) > 1 for name in regions):
        if not isinstance(order, list) or len(order) != len(regions):
            raise UserError(
                f'{path}: "regions_class_order" must list one value for each of the regions '
                f"{regions}, not {order}."
            )
        for name, first in zip(regions, map(_format_value, order), strict=True):
            values[name].sort(key=first.__ne__)
    return [(VALUE_SEPARATOR.join(values[name]), name) for name in values]


def _is_reserved_name(name: str) -> bool:
    return name.casefold() == IGNORE or bool(_BACKGROUND.fullmatch(name))


def parse_declaration(declared: Labels, ignored: Collection[int] = ()) -> MaskEncoding:
    """Return the ids and labels for the names that a user gave to stored values or colors.

    A key such as ``"1+2"`` gives a class several values, which other classes may share. The values
    named ``ignore`` are ignored, as are those in ``ignored``, whatever their name.

    A gray value is its own id, and colors get the lowest free ids. The background always gets
    id 0, so a class that is stored as 0 takes the background's value as its id.

    Example:
        ``{"255": "background", "128": "disc", "0": "cup"}`` gives ids 0, 128 and 255.
    """
    try:
        entries = [
            (list(map(parse_level, str(key).split(VALUE_SEPARATOR))), str(name))
            for key, name in declared.items()
        ]
    except ValueError as error:
        raise UserError(
            'Labels must give names for ids from 0 to 65535 or for colours, as in {"0": '
            f'"background", "1": "artery", "rgb(0,0,255)": "vein"}}, not {dict(declared)}.'
        ) from error
    has_background = any(_BACKGROUND.fullmatch(n) and levels != [0] for levels, n in entries)
    named = {level for levels, name in entries if name.casefold() == IGNORE for level in levels}
    ignored = {*ignored, *(named if has_background else named - {0})}
    if 0 in ignored and not has_background:
        raise UserError(
            "--ignore_index 0 needs another value for the background. Name it in --labels or in "
            'dataset.json, as in {"1": "background", "2": "liver"}.'
        )
    entries = [
        (remaining, name)
        for levels, name in entries
        if (remaining := [level for level in levels if level not in ignored])
    ]
    if ignored and all(_is_reserved_name(name) for _, name in entries):
        raise UserError(f"No class of {dict(declared)} is left if {min(ignored)} is ignored.")
    if all(len(levels) == 1 for levels, _ in entries):
        return _assign_ids({levels[0]: name for levels, name in entries}).with_ignored(ignored)
    return _assign_region_ids(entries, ignored).with_ignored(ignored)


def _assign_region_ids(entries: list[tuple[list[int], str]], ignored: set[int]) -> MaskEncoding:
    backgrounds, regions = dict[int, str](), dict[str, list[int]]()
    for levels, name in entries:
        if _BACKGROUND.fullmatch(name) or (levels == [0] and is_background_name(name)):
            backgrounds |= dict.fromkeys(levels, name)
        else:
            regions.setdefault(name, []).extend(levels)
    assigned = assign_region_levels(regions, {*(backgrounds or [0]), *ignored})
    encoding = _assign_ids(backgrounds | assigned.names)
    ids = {**encoding.ids, **{alias: encoding.ids[n] for alias, n in assigned.aliases.items()}}
    contents = assigned.contents if any(assigned.contents.values()) else {}
    nested = tuple(tuple(ids[n] for n in (level, *inner)) for level, inner in contents.items())
    return replace(encoding, ids=ids, regions=nested)


def _assign_ids(names: Mapping[int, str]) -> MaskEncoding:
    backgrounds = [level for level, name in names.items() if _BACKGROUND.fullmatch(name)]
    if not backgrounds or _UNLABELED.fullmatch(names.get(0, "")):
        backgrounds = [0]
    ids = dict.fromkeys(backgrounds, 0)
    ids |= {level: level for level in names if 0 < level < COLOR_FLAG and level not in ids}
    if 0 in names and 0 not in ids and backgrounds[0] < COLOR_FLAG:
        ids[0] = backgrounds[0]
    labels = {"0": names.get(backgrounds[0], "background")}
    labels |= {str(class_id): names[level] for level, class_id in ids.items() if class_id}
    free_ids = (class_id for class_id in count(1) if str(class_id) not in labels)
    for level in (level for level in names if level not in ids):
        same_name = (int(key) for key, name in labels.items() if name == names[level])
        ids[level] = next(same_name, None) or next(free_ids)
        labels[str(ids[level])] = names[level]
    classes = Classes(labels)
    return MaskEncoding(ids, dict(zip(map(str, classes.ids), classes.names, strict=True)))


def is_background_name(name: str) -> bool:
    return bool(_BACKGROUND.fullmatch(name) or _UNLABELED.fullmatch(name))


def infer_labels(values_by_mask: Iterable[Iterable[int]], bundle_labels: Labels) -> dict[str, str]:
    """Return labels for masks without a declaration: ``bundle_labels`` if they cover all ids."""
    foreground_ids = [set(values) - {0} for values in values_by_mask]
    all_ids = set().union(*foreground_ids)
    if all_ids <= set(WHITES) and all(len(values) <= 1 for values in foreground_ids):
        if len(bundle_labels) == 2:
            return dict(bundle_labels)
        all_ids = {1}
    elif all_ids <= {int(key) for key in bundle_labels}:
        return dict(bundle_labels)
    return {"0": "background"} | {str(value): f"class_{value}" for value in sorted(all_ids)}
