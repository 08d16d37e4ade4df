"""Matching the classes of two label sets by name."""

import re
from collections.abc import Callable

from hybridseg.data.classes import Labels
from hybridseg.io.mask_encoding import COLOR_PREFIX

_PLACEHOLDER = re.compile(r"(class|label|segment|foreground|mask|roi)?[ _-]?\d*", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_STOP_WORDS = {"the", "of", "and"}
_QUALIFIERS = {"non", "no", "not", "peri", "left", "right", "upper", "lower", "inner", "outer"}
"""Words that make a name mean something other than the words that follow them."""


def match_classes(source: Labels, target: Labels, *, by_position: bool = True) -> dict[int, int]:
    """Return the id in ``target`` of each foreground class of ``source`` that has one.

    Equal names match at any id, whatever their case, word order, plural or US spelling. A
    placeholder or an abbreviation matches only at the same id or, with ``by_position``, if each
    side has one class.

    Example:
        ``{"1": "Tumours", "2": "cyst"}`` and ``{"5": "tumor"}`` give ``{1: 5}``.
    """
    pending, unmatched = (
        {int(key): name for key, name in labels.items() if int(key)} for labels in (source, target)
    )
    is_binary = by_position and len(pending) == len(unmatched) == 1
    matches: dict[int, int] = {}
    keys: tuple[Callable[[str], object], ...] = (str, get_name_key)
    for get_key in keys:
        unmatched_keys = {class_id: get_key(name) for class_id, name in unmatched.items()}
        for source_id, name in list(pending.items()):
            key = get_key(name)
            candidates = [class_id for class_id in unmatched if unmatched_keys[class_id] == key]
            if len(candidates) == 1 and not is_placeholder(name):
                matches[source_id] = candidates[0]
                del pending[source_id], unmatched[candidates[0]]
    for source_id, name in pending.items():
        target_id = next(iter(unmatched)) if is_binary else source_id
        if target_id not in unmatched or not _could_be_same(name, other := unmatched[target_id]):
            continue
        # "foreground" could be any one of several classes, and "artery" either of two arteries.
        is_generic = any(is_placeholder(n) and not n[-1:].isdigit() for n in (name, other))
        alternatives = [(n, other) for n in pending.values()] + [
            (name, n) for n in unmatched.values()
        ]
        named = [pair for pair in alternatives if not any(map(is_placeholder, pair))]
        if is_binary or (not is_generic and len({p for p in named if _could_be_same(*p)}) <= 1):
            matches[source_id] = target_id
    return matches


def get_name_key(name: str) -> tuple[str, ...]:
    """Return a key that ignores case, separators, word order, plurals and UK spelling."""
    return tuple(sorted(_split_words(name)))


def is_placeholder(name: str) -> bool:
    """Return whether ``name`` is generic, like ``class_2`` or ``Segment_1``."""
    return _PLACEHOLDER.fullmatch(name.strip()) is not None


def _split_words(name: str) -> list[str]:
    words = [word.casefold() for word in _WORD.findall(name)]
    singular = (re.sub(r"(?<=\w{3})(?<![su])s$", "", re.sub("ies$", "y", word)) for word in words)
    return [
        re.sub(r"[ao](?=e\w)|(?<=\w{3}o)u(?=r)", "", word)
        for word in singular
        if word not in _STOP_WORDS
    ] or [name]


def _could_be_same(first: str, second: str) -> bool:
    """Return True for ``liv``/``liver`` or ``disc``/``optic disc``, not ``liver tumor``."""
    if first.startswith(COLOR_PREFIX) or second.startswith(COLOR_PREFIX):
        return False  # Colors are numbered in no meaningful order.
    if is_placeholder(first) or is_placeholder(second):
        return True
    short, long = sorted(map(_split_words, (first, second)), key=lambda words: len("".join(words)))
    if long[-len(short) :] == short:
        return not _QUALIFIERS & set(long[: -len(short)])
    return _is_abbreviation("".join(short), long)


def _is_abbreviation(text: str, words: list[str]) -> bool:
    """Return whether ``text`` joins a prefix of every word. A number is never shortened."""
    if not words:
        return not text
    word, *rest = words
    lengths = range(len(word) if word.isdigit() else 1, len(word) + 1)
    return any(text.startswith(word[:n]) and _is_abbreviation(text[n:], rest) for n in lengths)
