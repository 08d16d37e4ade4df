"""Following the references between the top-level keys of a config."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any


def list_references(value: Any) -> list[str]:
    """Return the top-level keys that a config value refers to directly."""
    return re.findall(r"@(\w+)", json.dumps(value, default=str))


def find_referenced_keys(values: Mapping[str, Any], roots: Iterable[str]) -> set[str]:
    """Return the ``roots`` that ``values`` has, and all keys that those refer to."""
    keys, pending = set[str](), list(roots)
    while pending:
        if (key := pending.pop()) in values and key not in keys:
            keys.add(key)
            pending += list_references(values[key])
    return keys
