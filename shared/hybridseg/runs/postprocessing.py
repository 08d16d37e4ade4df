"""Writing a ``Selection`` into a run's configs and card, preserving the user's edits."""

import copy
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hybridseg.data.classes import Labels
from hybridseg.inference.manifest import OutputManifest
from hybridseg.inference.selection import METADATA_KEY, Selection
from hybridseg.io.atomic import write_json
from hybridseg.io.json_file import read_json
from hybridseg.reports.markdown import escape_markdown
from hybridseg.reports.pages import render_template
from hybridseg.runs.layout import CARD, CONFIG_FILES, METADATA
from hybridseg.runs.metadata import read_metadata
from hybridseg.runs.migration import read_config

log = logging.getLogger(__name__)

CARD_SECTION = re.compile(r"^(## Postprocessing\n.*?)?(?=^## Scores$)", re.MULTILINE | re.DOTALL)
COMMANDS = ("inference", "evaluation")
RESTORE, CLEAN = "hybridseg.transforms.RestoreMaskd", "hybridseg.transforms.CleanMaskd"
WRITTEN_KEYS = ("postprocessing", "threshold", "qualities")
# If the user set one of these keys, selection leaves that part of the pipeline as it is.
CLEANUP_KEYS = {"postprocessing", "one_piece"}
THRESHOLD_KEYS = {"postprocessing", "threshold"}
MIRROR_KEYS = {"quality", "qualities", "inferer"}
PROTECTED_KEYS = CLEANUP_KEYS | THRESHOLD_KEYS | MIRROR_KEYS
WATCHED_KEYS = {"threshold", "quality", "qualities"}  # Their edits in train.json are detected.

Values = Mapping[str, Any]


def get_restore_step(values: Values) -> dict[str, Any] | None:
    """Return the config of ``RestoreMaskd``, or None unless it is the only postprocessing step."""
    postprocessing = values["postprocessing"]
    steps = postprocessing.get("transforms") if isinstance(postprocessing, dict) else None
    is_single = isinstance(steps, list) and len(steps) == 1 and isinstance(steps[0], dict)
    return steps[0] if steps and is_single and steps[0].get("_target_") == RESTORE else None


def apply_selection(values: Values, selection: Selection | None) -> dict[str, Any]:
    """Return the ``WRITTEN_KEYS`` of a config's ``values``, with the steps of ``selection``."""
    result = copy.deepcopy({key: values[key] for key in WRITTEN_KEYS if key in values})
    if selection is None:
        return result
    if thresholds := selection.thresholds:
        result["threshold"] = thresholds if len(values["labels"]) > 2 else min(thresholds.values())
        result["postprocessing"]["transforms"][0]["threshold"] = "@threshold"
    if selection.rules:
        step = {"_target_": CLEAN, "labels": "@labels", "rules": selection.rules}
        result["postprocessing"]["transforms"].append(step)
    if selection.is_mirrored is not None:
        if "passes" in (quality := result["qualities"]["default"]):
            quality["passes"] = 2 if selection.is_mirrored else 1
        else:
            quality["mirrors"] = [[]]
    return result


def find_edited_keys(directory: Path, trained: Values) -> set[str]:
    """Return the ``PROTECTED_KEYS`` that the user has edited in the run's two configs.

    An unedited key has its value from ``trained``, with or without the recorded selection.
    """
    selected = apply_selection(trained, Selection.from_metadata(read_metadata(directory)))
    configs = filter(None, (read_config(directory, command) for command in COMMANDS))
    keys = {
        key
        for config in configs
        for key in PROTECTED_KEYS & config.keys()
        if config[key] not in (trained.get(key), selected.get(key, trained.get(key)))
    }
    # Such a threshold has an effect only through the reference that a selection added.
    return keys | {"postprocessing"} if "threshold" in keys - trained.keys() else keys


def write_selection(directory: Path, trained: Values, selection: Selection) -> None:
    """Record ``selection`` and write its steps. Any earlier selection is removed first.

    After an interruption at any point, ``find_edited_keys`` reports none of these writes.
    """
    metadata, edited_keys = read_json(directory / METADATA), find_edited_keys(directory, trained)
    if metadata.get(METADATA_KEY):
        _write_keys(directory, apply_selection(trained, None), edited_keys)
    write_json(directory / METADATA, metadata | selection.to_metadata())
    _write_keys(directory, apply_selection(trained, selection), edited_keys)


def _write_keys(directory: Path, values: Values, edited_keys: set[str]) -> None:
    keys = {*WRITTEN_KEYS} - edited_keys
    if "postprocessing" in edited_keys:  # It may refer to the threshold.
        keys.discard("threshold")
    for command in COMMANDS:
        path, current = (
            directory / "configs" / CONFIG_FILES[command],
            read_config(directory, command),
        )
        if current and (changed := {key for key in keys if current.get(key) != values.get(key)}):
            content = read_json(path) | {key: values[key] for key in values if key in changed}
            write_json(path, {k: v for k, v in content.items() if k in values or k not in changed})


def render_card_section(selection: Selection | None, labels: Labels) -> str:
    if selection is None:
        return ""
    values = {"selection": selection, "labels": labels, "literal": escape_markdown}
    return render_template("selection.md", **values)


def update_card(directory: Path, selection: Selection, labels: Labels) -> None:
    """Replace the section on postprocessing in the run's card, unless the card was edited."""
    manifest, path = OutputManifest(directory, "training"), directory / CARD
    if not manifest.is_unedited(CARD.as_posix()):
        log.warning(f"{path} is not as training wrote it, so it is not updated.")
        return
    section = render_card_section(selection, labels)
    card = CARD_SECTION.sub(lambda _: section, path.read_text("utf-8"), count=1)
    manifest.write_text(CARD.as_posix(), card)
