"""Matching masks to their images by name, in time linear in the number of files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from hybridseg.data import naming
from hybridseg.data.files import get_stem, get_stem_with_format
from hybridseg.data.naming import SEPARATOR, normalize_name, remove_separators
from hybridseg.io.images import SERIES

Directories = tuple[str, ...]
_PLAIN_ROLES = ("images", "labels", "masks")
_OBSERVERS = "ah|vk|1stho|2ndho"  # Of STARE and CHASE_DB1.
_ANNOTATOR = naming.compile_words(
    r"raters?|readers?|observers?|annotators?|experts?|copy", naming.LABEL_WORDS
)


class Key(Enum):
    """A form of an image's name under which it is indexed."""

    STEM = auto()
    STEM_WITH_FORMAT = auto()
    """``a_png``, which inference uses where the stem is taken."""
    BASE = auto()
    """The stem without an image suffix such as ``_ct`` or ``_0000``."""
    CORE = auto()
    """The stem without separators, leading zeros and role words."""
    CORE_WITHOUT_MODALITY = auto()
    CORE_WITHOUT_COMMON_AFFIX = auto()
    SERIES_PARENT = auto()
    """The core of a directory above a DICOM series."""


class Match(NamedTuple):
    """The images that a mask is named after.

    Attributes:
        affix: what the mask's name adds to the image's, if that is more than role words.
        is_numbered: whether ``affix`` is a role word and a number, as in ``_mask_1``.
        is_same_depth: whether both have the same parent directories.
    """

    images: list[Path]
    key: Key
    affix: str
    is_numbered: bool
    is_same_depth: bool


class ImageIndex:
    """Finds the image of a mask with a constant number of lookups.

    Args:
        images: maps each image to the relative path that it pairs by.
        mask_words: a pattern of role words, besides the label words, that mask names may add.
        any_depth: allow further directories above the common ones, on either side.
    """

    def __init__(
        self, images: Mapping[Path, Path], mask_words: str = "", *, any_depth: bool = False
    ) -> None:
        words = "|".join(filter(None, (naming.LABEL_WORDS, mask_words)))
        self._mask_suffix = re.compile(rf"{SEPARATOR}(?:{words}|{_OBSERVERS})$")
        self._numbered_suffix = re.compile(rf"{SEPARATOR}(?:{words}){SEPARATOR}?\(?\d+\)?$")
        self._role_word = naming.compile_words(words, naming.IMAGE_WORDS)
        self._any_depth = any_depth
        self._images: dict[tuple[Key, Directories, str], list[Path]] = defaultdict(list)
        self._deeper_images: dict[tuple[Key, Directories, str], list[Path]] = defaultdict(list)
        self._parents = {i: _get_directory_keys(path.parts[:-1])[0] for i, path in images.items()}
        common_affix = _compile_common_affix([get_stem(path) for path in images.values()])
        for image, path in images.items():
            entries = {
                entry
                for directories in _get_directory_keys(path.parts[:-1])
                for entry in self._get_image_entries(path, directories, common_affix)
            }
            for entry in entries:
                self._images[entry].append(image)
            if any_depth:
                for entry in {(k, d[n + 1 :], s) for k, d, s in entries for n in range(len(d))}:
                    self._deeper_images[entry].append(image)

    def find_match(self, mask_path: Path) -> Match | None:
        """Return the closest match for the relative path that a mask pairs by, if there is one."""
        directory_keys = _get_directory_keys(mask_path.parts[:-1])
        for get_queries in (self._get_role_queries, self._get_affix_queries):
            for queries in zip(*(get_queries(mask_path, d) for d in directory_keys), strict=True):
                results = (self._find_images(key, d, name) for key, d, name, _ in queries)
                if candidates := [candidate for candidate in results if candidate[0]]:
                    images, is_same_depth = max(candidates, key=lambda candidate: candidate[1])
                    if len(images) > 1:  # As data/a and a, whose canonical parents are equal.
                        literal = [i for i in images if self._parents[i] == directory_keys[0]]
                        images = literal or images
                    key, _, _, affix = queries[0]
                    is_numbered = bool(self._numbered_suffix.fullmatch(affix))
                    return Match(images, key, affix, is_numbered, is_same_depth)
        return None

    def _find_images(
        self, key: Key, directories: Directories, name: str
    ) -> tuple[list[Path], bool]:
        if (images := self._images.get((key, directories, name), [])) or not self._any_depth:
            return images, True
        for start in range(1, len(directories) + 1):
            if images := self._images.get((key, directories[start:], name), []):
                return images, False
        return self._deeper_images.get((key, directories, name), []), False

    def _get_core(self, directories: Directories, name: str) -> tuple[Directories, str]:
        """Return the ``Key.CORE`` form. A name of only role words takes its directory's name."""
        core = _simplify_name(self._role_word.sub(" ", name))
        if directories and core in ("", parent := _simplify_name(directories[-1])):
            return directories[:-1], parent
        return directories, core

    def _get_image_entries(
        self, path: Path, directories: Directories, common_affix: re.Pattern[str]
    ) -> Iterator[tuple[Key, Directories, str]]:
        name, words = normalize_name(get_stem(path)), naming.separate_words(get_stem(path))
        yield Key.STEM, directories, name
        yield Key.STEM_WITH_FORMAT, directories, normalize_name(get_stem_with_format(path))
        yield Key.BASE, directories, naming.IMAGE_SUFFIX.sub("", name)
        words = words.removesuffix("_0000")
        yield Key.CORE, *self._get_core(directories, words)
        without_modality = naming.MODALITY.sub(" ", words)
        yield Key.CORE_WITHOUT_MODALITY, *self._get_core(directories, without_modality)
        without_affix = common_affix.sub("", name)
        yield Key.CORE_WITHOUT_COMMON_AFFIX, *self._get_core(directories, without_affix)
        if path.name.endswith(SERIES):
            for depth in range(1, len(directories) + 1):
                yield Key.SERIES_PARENT, *self._get_core(directories[:depth], "")

    def _get_role_queries(
        self, path: Path, directories: Directories
    ) -> Iterator[tuple[Key, Directories, str, str]]:
        """Yield the lookups for a name that adds only role words, or a role word and a number."""
        name = normalize_name(get_stem(path))
        base = self._mask_suffix.sub("", name)
        yield Key.STEM, directories, name, ""
        yield Key.STEM, directories, base, ""
        yield Key.STEM_WITH_FORMAT, directories, base, ""
        yield Key.BASE, directories, name, ""
        yield Key.BASE, directories, base, ""
        yield Key.STEM_WITH_FORMAT, directories, re.sub(r"_\d+$", "", base), ""
        if numbered := self._numbered_suffix.search(name):
            for key in (Key.STEM, Key.BASE):
                yield key, directories, name[: numbered.start()], numbered[0]
        core = self._get_core(directories, naming.separate_words(get_stem(path)))
        yield Key.CORE, *core, ""
        yield Key.CORE_WITHOUT_MODALITY, *core, ""
        yield Key.CORE_WITHOUT_COMMON_AFFIX, *core, ""
        yield Key.SERIES_PARENT, *core, ""

    def _get_affix_queries(
        self, path: Path, directories: Directories
    ) -> Iterator[tuple[Key, Directories, str, str]]:
        """Yield the lookups for a name that adds other text, or lies in its image's directory."""
        name = normalize_name(get_stem(path))
        boundaries = list(re.finditer(rf"{SEPARATOR}+|(?=\()", name))
        core_keys = [Key.CORE, Key.CORE_WITHOUT_MODALITY]
        if naming.ROLE_PATTERNS[naming.Role.LABEL].search(name):  # 1_right is no mask of 1_left.
            core_keys.append(Key.CORE_WITHOUT_COMMON_AFFIX)
        for boundary in reversed(boundaries):
            prefix, suffix = name[: boundary.start()], name[boundary.start() :]
            yield Key.STEM, directories, prefix, suffix
            # Neither case_0005 nor case_mr is a mask of case_0000 or case_ct.
            if not re.match(r"\d{4}", name[boundary.end() :]) and not naming.MODALITY.search(
                suffix
            ):
                yield Key.BASE, directories, prefix, suffix
                for key in core_keys:
                    yield key, *self._get_core(directories, prefix), suffix
        for boundary in boundaries:
            if _ANNOTATOR.search(name[: boundary.start()]):
                yield Key.STEM, directories, name[boundary.end() :], name[: boundary.end()]
        for key in (Key.CORE, Key.CORE_WITHOUT_MODALITY):
            yield key, *self._get_core(directories, ""), f"/{name}"


def _simplify_name(name: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", remove_separators(name))


@lru_cache(maxsize=1024)
def _get_directory_keys(parents: Directories) -> tuple[Directories, ...]:
    """Return the parents as spelled but without ``_PLAIN_ROLES``, and in canonical form."""
    literal = tuple(name for name in map(normalize_name, parents) if name not in _PLAIN_ROLES)
    canonical = tuple(filter(None, (naming.parse_directory_name(n).canonical for n in parents)))
    return tuple(dict.fromkeys((literal, canonical)))


def _compile_common_affix(stems: list[str]) -> re.Pattern[str]:
    """Return a pattern for a first or last word that all stems share, as ``_sat`` in ``1_sat``."""
    patterns = (rf"{SEPARATOR}[^\W\d_][^\W_]*$", rf"^[^\W\d_]+(?={SEPARATOR}*\d)")
    names = list(map(normalize_name, stems))
    for pattern in map(re.compile, patterns):
        affixes = {match and match[0] for match in map(pattern.search, names)}
        if len(affixes) == 1 and None not in affixes:
            return pattern
    return re.compile("^")
