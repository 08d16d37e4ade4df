"""Finding the image that an annotation file names, wherever the data set was exported from."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from hybridseg.data.data_lists import SEPARATORS
from hybridseg.data.files import get_stem
from hybridseg.data.naming import get_path_split, get_split, normalize_name

Parts = tuple[str, ...]


class ImageLookup:
    """Indexes relative image paths by each of their trailing parts, regardless of case."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._by_tail: dict[Parts, list[Path]] = defaultdict(list)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        self._by_path_stem: dict[Parts, list[Path]] = defaultdict(list)
        for image in images:
            parts, stem = split_path(image.as_posix()), normalize_name(get_stem(image))
            for start in range(len(parts)):
                self._by_tail[parts[start:]].append(image)
            self._by_stem[stem].append(image)
            self._by_path_stem[*parts[:-1], stem].append(image)

    def find_listed_image(self, name: str, source: Path, is_name_unique: bool) -> list[Path]:
        """Return the best candidates for the path ``name`` in the annotation file ``source``.

        Args:
            is_name_unique: whether no other entry of ``source`` has the same file name. Only then
                may the directories in ``name`` differ from the image's.
        """
        for parts in dict.fromkeys((split_path(name), split_path(unquote(name)))):
            parent = split_path(source.parent.as_posix())
            if exact := self._get_exact(_resolve_parents((*parent, *parts))):
                return exact
            for start in range(len(parts)):
                tail = parts[start:]
                is_reliable = is_name_unique or start == 0
                images = self._by_tail.get(tail, []) if is_reliable else self._get_exact(tail)
                if images := [image for image in images if _has_same_split(image, source)]:
                    return _select_nearest(images, source)
        return []

    def find_own_image(self, name: str, source: Path) -> list[Path]:
        """Return the best candidates for the image of ``source``, which annotates only one.

        A sibling with its stem takes precedence over ``name``, which renaming leaves out of date.
        """
        *parents, stem = split_path(source.with_suffix("").as_posix())
        siblings = self._by_path_stem.get((*parents, stem), [])
        if len(siblings) == 1:
            return siblings
        if listed := self.find_listed_image(name, source, is_name_unique=True):
            return listed
        images = [image for image in self._by_stem.get(stem, []) if _has_same_split(image, source)]
        return _select_nearest(images, source)

    def _get_exact(self, parts: Parts) -> list[Path]:
        key = (*parts[:-1], normalize_name(get_stem(Path(*parts)))) if parts else ()
        return [i for i in self._by_path_stem.get(key, []) if normalize_name(i.name) == parts[-1]]


def split_path(name: str) -> Parts:
    """Return the normalized parts of a POSIX or Windows path."""
    parts = normalize_name(name.strip(" ").translate(SEPARATORS)).split("/")
    return tuple(part for part in parts if part not in ("", "."))


def _resolve_parents(parts: Parts) -> Parts:
    resolved: list[str] = []
    for part in parts:
        resolved = resolved[:-1] if part == ".." and resolved else [*resolved, part]
    return tuple(resolved)


def _has_same_split(image: Path, source: Path) -> bool:
    """Return False for ``train/1.png`` and ``test/_annotations.coco.json``."""
    return len({get_path_split(image), get_path_split(source)} - {None}) < 2


def _select_nearest(images: list[Path], source: Path) -> list[Path]:
    """Prefer the directories above ``source``, and then those that its name or path contains."""

    def compute_rank(image: Path) -> tuple[int, bool, int]:
        common_depth = sum(image.is_relative_to(parent) for parent in source.parents)
        words = {*source.parts[:-1], source.stem.partition("_")[2]}
        is_same_split = get_path_split(image) == (get_path_split(source) or get_split(source.stem))
        return common_depth, is_same_split, len(words & set(image.parts[:-1]))

    ranks = list(map(compute_rank, images))
    best_rank = max(ranks, default=None)
    return [image for image, rank in zip(images, ranks, strict=True) if rank == best_rank]
