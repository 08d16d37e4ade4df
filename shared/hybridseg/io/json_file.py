"""Lenient parsing of user-edited JSON files."""

import json
import re
from pathlib import Path
from typing import Any

from hybridseg.errors import UserError

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_ESCAPE = re.compile(r'(\\["\\/]|\\u[0-9a-fA-F]{4})|\\(?=[^bfnrt])')


def read_text(path: Path) -> str:
    """Decode a UTF-8 or UTF-16 file, with or without a byte order mark."""
    try:
        stored = path.read_bytes()
        return stored.decode(json.detect_encoding(stored))
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from error
    except UnicodeDecodeError as error:
        line = stored.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}: line {line} is in an unknown encoding. Save as UTF-8.") from error


def read_json(path: Path) -> dict[str, Any]:
    """Parse a JSON object. Accept comments, trailing commas and backslashes in Windows paths."""
    if not (text := read_text(path)).strip():
        raise UserError(f"{path}: is an empty file.")
    try:
        try:
            content = json.loads(text, object_pairs_hook=_build_unique_dict)
        except json.JSONDecodeError:  # The conversion is slow for a large annotation file.
            content = json.loads(_to_strict_json(text), object_pairs_hook=_build_unique_dict)
    except (ValueError, RecursionError) as error:
        quote_hint = ' Its quotes must all be plain ones (").' * bool(
            re.search("[\u201c\u201d]", text)
        )
        raise UserError(f"{path}: is not valid JSON ({error}).{quote_hint}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: must hold a JSON object, in braces.")
    return content


def read_description(path: Path) -> dict[str, Any]:
    """Parse a ``dataset.json`` or a data list, with its top-level keys in lower case."""
    return normalize_keys(read_json(path), path)


def normalize_keys(content: dict[str, Any], path: Path) -> dict[str, Any]:
    try:
        return _build_unique_dict([(key.strip().lower(), value) for key, value in content.items()])
    except ValueError as error:
        raise UserError(f"{path}: {error}.") from error


def _to_strict_json(text: str) -> str:
    """Return ``text`` as standard JSON, preserving line numbers for error messages."""
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    text = _TRAILING_COMMA.sub(lambda match: match[1] or " ", text)
    return _ESCAPE.sub(lambda match: match[1] or r"\\", text)


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if content.setdefault(key, value) is not value and content[key] != value:
            raise ValueError(f'the key "{key}" has two values')
    return content
