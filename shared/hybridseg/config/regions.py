"""Passing a run's overlapping classes to the components that depend on them.

Only a run that has regions gets the key and its references. They are added to any bundle's, older
run's or user's components, each of which would otherwise read the logits as exclusive classes.
"""

from collections.abc import Mapping
from typing import Any

from hybridseg.config.config import Config
from hybridseg.data.regions import Regions

KEY = "regions"
COMPONENTS = ("RestoreMaskd", "MetricsHandler", "PreparedDataset")


def with_regions(config: Config, regions: Regions) -> Config:
    """Return ``config`` with ``regions``, in place of any that it had."""
    if not regions and KEY not in config.values:
        return config
    values = {**config.values, KEY: list(map(list, regions)) or None}
    return config.with_values(**add_region_references(values))


def add_region_references(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``values`` with the argument ``regions`` in each of ``COMPONENTS``, if it is set."""
    return _add_references(dict(values)) if values.get(KEY) else dict(values)


def _add_references(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_add_references, node))
    if not isinstance(node, dict):
        return node
    target = str(node.get("_target_"))
    is_dependent = target.startswith("hybridseg.") and target.endswith(COMPONENTS)
    arguments = {key: _add_references(value) for key, value in node.items()}
    return arguments | ({KEY: f"@{KEY}"} if is_dependent else {})
