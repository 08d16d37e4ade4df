"""Assigning the named segments of label files to classes, whatever their numbers in each file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import Self

from hybridseg.data.class_names import get_name_key, is_placeholder, match_classes
from hybridseg.data.classes import Labels, is_background_name
from hybridseg.errors import UserError, suggest_match
from hybridseg.io.dicom_sources import format_segment_label
from hybridseg.io.json_file import read_description
from hybridseg.io.stored_mask import parse_level

ALIASES_KEY = "segment_names"
BACKGROUND = "background"
ADVICE = (
    f'In dataset.json, set "{ALIASES_KEY}" to the class of each such name, as in '
    '{"Lung_L": "left lung", "PTV*": "background"}.'
)


def read_segment_aliases(descriptions: Iterable[Path]) -> dict[str, str]:
    """Return the class name for each segment name or glob pattern in ``ALIASES_KEY``."""
    for path in descriptions:
        if (aliases := read_description(path).get(ALIASES_KEY)) is None:
            continue
        if not isinstance(aliases, dict) or not all(
            isinstance(v, str | None) for v in aliases.values()
        ):
            raise UserError(f'{path}: "{ALIASES_KEY}" must map names to names, not {aliases}.')
        return {key.strip(): (name or "").strip() or BACKGROUND for key, name in aliases.items()}
    return {}


@dataclass(frozen=True)
class SegmentNames:
    """The named segments of a set of label files.

    Attributes:
        files: for each file that names segments, its own number for each name.
        aliases: the result of ``read_segment_aliases``.

    Example:
        >>> files = {Path("a"): {"Liver": 1, "cyst": 2}, Path("b"): {"cyst": 1, "liver": 2}}
        >>> SegmentNames(files, {}).match_labels({"1": "liver", "2": "cyst"})
        {'Liver': 1, 'cyst': 2, 'liver': 1}
    """

    files: Mapping[Path, Mapping[str, int]]
    aliases: Mapping[str, str]

    def infer_labels(self) -> dict[str, str]:
        """Return a class for each distinct name. Its id is its lowest number, if that is free."""
        renamed = self._apply_aliases()
        ambiguous_keys = renamed._find_ambiguous_keys(())
        classes: dict[object, tuple[int, str]] = {}
        for segments in renamed.files.values():
            for name, number in segments.items():
                key = _get_key(name, ambiguous_keys)
                classes[key] = min(classes.get(key, (number, name)), (number, name))
        labels: dict[str, str] = {}
        for takes_placeholders in (False, True):
            matched = renamed._match_files(labels)[0] if takes_placeholders and labels else {}
            pending = sorted(
                (number, name)
                for number, name in classes.values()
                if is_placeholder(name) == takes_placeholders and not matched.get(name)
                if name.casefold() != BACKGROUND
            )
            for number, name in pending:
                labels[next(str(n) for n in count(number) if str(n) not in labels)] = name
        return labels

    def match_labels(self, declared: Labels) -> dict[str, int]:
        """Return the level that ``declared`` gives to each segment name that it has a class for.

        Raises:
            UserError: if a name that matches no class could be another spelling of one.
        """
        labels = {str(parse_level(str(key))): str(name) for key, name in declared.items()}
        class_ids, conflicts = self._match_files(labels)
        labels = {key: name for key, name in labels.items() if not is_background_name(name)}
        if conflicts:
            name, path = min(conflicts.items())
            raise UserError(
                f"{path}: segment {name} is named after no class, and its number matches different "
                f"classes in different files. {ADVICE}"
            )
        # A name that shares a file with a class is not a synonym of that class.
        companions: dict[str, set[int | None]] = defaultdict(set)
        for segments in self.files.values():
            present_ids = {class_ids.get(name) for name in segments}
            for name in segments.keys() - class_ids.keys():
                companions[name] |= present_ids
        for path, segments in sorted(self.files.items()):
            for name in filter(companions.__contains__, segments):
                excluded = {0, *companions[name]}
                if candidates := [text for key, text in labels.items() if int(key) not in excluded]:
                    raise UserError(
                        f"{path}: segment {name} is named after no class, and the file has no "
                        f"segment for {', '.join(candidates)}. {ADVICE}"
                    )
        return class_ids

    def _apply_aliases(self) -> Self:
        files = {
            path: {self._find_alias(name) or name: number for name, number in segments.items()}
            for path, segments in self.files.items()
        }
        return type(self)(files, {})

    def _find_alias(self, name: str) -> str | None:
        """Return the class name of an equal alias, or else of the first pattern that matches."""
        aliases = {pattern.casefold(): target for pattern, target in self.aliases.items()}
        if name.casefold() not in aliases and name.casefold() in map(
            str.casefold, aliases.values()
        ):
            return None
        matches = (target for key, target in aliases.items() if fnmatchcase(name.casefold(), key))
        return aliases.get(name.casefold()) or next(matches, None)

    def _find_ambiguous_keys(self, class_names: Iterable[str]) -> set[object]:
        """Return the keys that different names of one file share, as ``CD4+`` and ``CD4-`` do."""
        ambiguous_keys: set[object] = set()
        for names in (class_names, *self.files.values()):
            seen: dict[object, str] = {}
            for name in names:
                if seen.setdefault(key := get_name_key(name), name.casefold()) != name.casefold():
                    ambiguous_keys.add(key)
        return ambiguous_keys

    def _match_files(self, labels: Labels) -> tuple[dict[str, int], dict[str, Path]]:
        """Return the ids by segment name, and a file for each name whose id is inconsistent.

        A placeholder or an abbreviation falls back on its number, unless the numbers of other
        segments contradict their classes.
        """
        class_ids = self._match_names(labels)
        are_numbers_ids = all(
            (class_ids.get(name) or number) == number
            for segments in self.files.values()
            for name, number in segments.items()
        )
        is_binary = sum(not is_background_name(name) for name in labels.values()) == 1
        fallbacks: dict[str, dict[int | None, Path]] = defaultdict(dict)
        for path, segments in self.files.items():
            present_ids = set(map(class_ids.get, segments))
            absent = {key: name for key, name in labels.items() if int(key) not in present_ids}
            unmatched = {str(n): name for name, n in segments.items() if name not in class_ids}
            can_fall_back = are_numbers_ids or is_binary
            matches = (
                match_classes(unmatched, absent, by_position=is_binary) if can_fall_back else {}
            )
            for number, name in unmatched.items():
                fallbacks[name][matches.get(int(number))] = path
        conflicts = {name: min(ids.values()) for name, ids in fallbacks.items() if len(ids) > 1}
        for name, (class_id, *others) in fallbacks.items():
            class_ids |= {name: class_id} if class_id and not others else {}
        return class_ids, conflicts

    def _match_names(self, labels: Labels) -> dict[str, int]:
        ambiguous_keys = self._find_ambiguous_keys(labels.values())
        ids_by_key = {_get_key(BACKGROUND, set()): 0}
        for format_name in (format_segment_label, str):  # DICOM shortens long names.
            ids_by_key |= {
                _get_key(format_name(name), ambiguous_keys): int(key)
                for key, name in labels.items()
            }
        class_ids: dict[str, int] = {}
        for name in sorted({name for segments in self.files.values() for name in segments}):
            class_id = ids_by_key.get(_get_key(name, ambiguous_keys))
            is_listed = name.casefold() in map(str.casefold, self.aliases)
            alias = self._find_alias(name) if is_listed or class_id is None else None
            if alias and (class_id := ids_by_key.get(_get_key(alias, ambiguous_keys))) is None:
                raise UserError(
                    f'"{ALIASES_KEY}" gives segment {name} the class {alias}, which is not among '
                    f"the labels.{suggest_match(alias, list(labels.values()))}"
                )
            class_ids |= {} if class_id is None else {name: class_id}
        return class_ids


def _get_key(name: str, ambiguous_keys: set[object]) -> object:
    return name.casefold() if (key := get_name_key(name)) in ambiguous_keys else key
