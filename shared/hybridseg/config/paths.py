"""Telling a path from a MONAI reference, and undoing MONAI's changes to a path's text.

MONAI reads each string of a config as config: it evaluates ``$...``, resolves ``@id`` and ``%id``,
and replaces ``#`` with ``::``. It leaves a ``Path`` alone.
"""

import ast
import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from hybridseg.config.options import PATHS
from hybridseg.errors import UserError

CASE_LISTS = ("dataset#data", "train#dataset#data", "validate#dataset#data")
CASE_FILE_KEYS = ("image", "label", "region")
_ID = r"\w+(?:(?:#|::)\w+)*"


class ConcatenablePath(Path):
    """A path that also works in MONAI's usual expressions, such as ``$@output_dir + '/eval'``."""

    def __add__(self, suffix: str) -> str:
        return str(self) + suffix

    def __radd__(self, prefix: str) -> str:
        return prefix + str(self)


def is_path_reference(text: str, config: Mapping[str, Any]) -> bool:
    """Whether ``text``, given for a path, is a reference, macro or expression of ``config``.

    A path that exists never is. Otherwise, ``@id`` and ``%id`` must name a path or a string, and
    an expression must be valid Python with a reference, a string literal or a method call.

    Example:
        >>> config = {"bundle_root": "/runs/liver"}
        >>> [is_path_reference(t, config) for t in ("$@bundle_root + '/eval'", "$masks", "@masks")]
        [True, False, False]
    """
    if not text.startswith(("$", "@", "%")) or os.path.lexists(Path(text).parts[0]):
        return False
    prefix, body = text[0], text[1:]
    if prefix == "$":
        return _is_expression(body)
    if prefix == "%" and (file_name := ConfigParser.split_path_id(body)[0]):
        return Path(file_name).is_file()
    if not re.fullmatch(_ID, body):
        return False
    target = ConfigParser(dict(config)).get(body)
    return body in PATHS or (isinstance(target, str) and not target.startswith("@"))


def _is_expression(source: str) -> bool:
    try:
        tree = ast.parse(re.sub(f"@{_ID}", " '' ", source).strip(), mode="eval")
    except SyntaxError, ValueError:
        return False
    return any(
        (isinstance(node, ast.Constant) and isinstance(node.value, str))
        or (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute))
        for node in ast.walk(tree)
    )


def restore_hash_signs(text: str) -> str:
    """Undo MONAI's replacement of ``#``, for a value whose original text is unavailable.

    A path component that exists with ``::`` in its name is kept.
    """
    if "::" not in text:
        return text
    path = Path()
    for part in Path(text).parts:
        path /= part if os.path.lexists(path / part) else part.replace("::", "#")
    return str(path)


def parse_path(text: str | os.PathLike[str]) -> Path:
    """Expand a leading ``~``. Unlike ``Path.expanduser``, accept ``~name`` for no known user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def resolve_path_references(config: dict[str, Any], keys: list[str]) -> dict[str, Path | None]:
    """Evaluate the references in the path flags ``keys``. They see the other paths as strings."""
    strings = {
        key: {"_target_": "os.fspath", "path": value}
        for key, value in config.items()
        if isinstance(value, Path)
    }
    parser, paths = ConfigParser(copy.deepcopy(config) | strings), {}
    for key in keys:
        try:
            value = parser.get_parsed_content(key)
            paths[key] = None if value is None else parse_path(restore_hash_signs(os.fspath(value)))
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            cause = error.__cause__ if isinstance(error, RuntimeError) else error
            raise UserError(
                f"--{key} {config[key]}: this reference gives no path ({cause})."
                " If it is a path, start it with ./"
            ) from error
    return paths


def protect_case_list(cases: list[Any], config: Mapping[str, Any]) -> list[Any] | tuple[Any, ...]:
    """Return a config's literal list of ``cases`` in a form whose file names MONAI leaves alone."""
    references = []

    def protect_file_name(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(protect_file_name, value))
        if not isinstance(value, str):
            return value
        if is_path_reference(value, config):
            references.append(value)
            return value
        return Path(restore_hash_signs(value))

    if not all(isinstance(case, dict) and "_target_" not in case for case in cases):
        return cases
    protected = [
        case | {key: protect_file_name(case[key]) for key in CASE_FILE_KEYS if key in case}
        for case in cases
    ]
    # MONAI does not look into a tuple. It resolves a list in time quadratic in its length.
    return protected if references else tuple(protected)
