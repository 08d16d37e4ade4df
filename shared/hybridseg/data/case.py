"""The record that carries one image through the pipeline."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Case = dict[str, Any]
"""``docs/architecture.md`` lists the keys."""


def build_structure_keys(paths: Mapping[str, Path]) -> Case:
    """Return the label keys of a case that has one mask file for each structure, by name."""
    first, *others = paths.values()
    return {"label": first, "extra_labels": others, "structure_paths": dict(paths)}


def get_image_paths(case: Case) -> list[Path]:
    """The file, or the file of each channel, of a case that has not been loaded."""
    named = case["image"]
    return [Path(named)] if isinstance(named, str | os.PathLike) else list(map(Path, named))
