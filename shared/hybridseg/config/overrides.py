"""What the user gave on top of a bundle's config, and recovering its text from MONAI's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hybridseg.errors import UserError


@dataclass(frozen=True)
class Overrides:
    """Each mapping is by config id, such as ``optimizer#lr``.

    Attributes:
        flags: the flags, or the keyword arguments of a Python call.
        texts: the flags as typed, before Fire read them as Python.
        overlays: the entries of further config files and of ``--args_file``.
        metadata: the content of ``--meta_file``.
    """

    flags: Mapping[str, Any] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    overlays: Mapping[str, Any] = field(default_factory=dict)
    metadata: Mapping[str, Any] = field(default_factory=dict)

    @property
    def assignments(self) -> dict[str, Any]:
        """The ids that were set, also by merging a dict. Items appended to a list have none."""
        assignments = {}
        for config_id, value in {**self.overlays, **self.flags}.items():
            if not config_id.startswith("+"):
                assignments[config_id] = value
            elif isinstance(value, dict):
                assignments |= {f"{config_id[1:]}#{key}": item for key, item in value.items()}
        return assignments

    def get_nested(self, key: str) -> dict[str, Any]:
        """Return the assignments inside the top-level ``key``."""
        return {k: v for k, v in self.assignments.items() if re.match(f"{key}(#|::)", k)}


def normalize_ids(value: Any) -> Any:
    """Return a config value with each ``#`` as ``::``, as MONAI holds it after parsing."""
    if isinstance(value, dict):
        return {key: normalize_ids(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(normalize_ids, value))
    return value.replace("#", "::") if isinstance(value, str) else value


def is_same_value(first: Any, second: Any) -> bool:
    return normalize_ids(first) == normalize_ids(second)


def restore_text(value: Any, original: Any) -> Any:
    """Return ``value`` with the text of ``original`` wherever only MONAI has changed it."""
    if is_same_value(value, original):
        return original
    if isinstance(value, dict) and isinstance(original, dict):
        return {key: restore_text(item, original.get(key)) for key, item in value.items()}
    if isinstance(value, list) and isinstance(original, list):
        return [next((o for o in original if is_same_value(v, o)), v) for v in value]
    return value


def iterate_nodes(value: Any) -> Iterator[Any]:
    """Yield a config value, and all the values inside it."""
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_nodes(item)


def parse_arguments(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Each flag on a command line with its text, and the words that belong to none."""
    flags: dict[str, str] = {}
    pending_name, positional = None, []
    for word in arguments:
        if word.startswith("--"):
            name, equals, text = word[2:].partition("=")
            flags[name := name.replace("-", "_")] = text
            pending_name = None if equals else name
        elif pending_name:
            flags[pending_name], pending_name = word, None
        else:
            positional.append(word)
    return flags, positional


def get_flag_texts(arguments: Sequence[str]) -> dict[str, str]:
    """The flags of MONAI's runner, before Fire reads their text as Python."""
    flags, positional = parse_arguments(arguments)
    if len(positional) > 2:  # "run" and the id. MONAI would take more for ids of its own.
        raise UserError(
            f"{positional[2]} belongs to no flag. Give a folder in place of several files, and put "
            "quotes around a value with spaces."
        )
    return flags
