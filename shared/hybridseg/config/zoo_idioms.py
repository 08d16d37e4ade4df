"""The Model Zoo's idioms that need adapting here, and those that would silently do nothing."""

import copy
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from monai.bundle import ConfigParser

from hybridseg.config.options import OPTIONS
from hybridseg.config.overrides import Overrides, is_same_value, iterate_nodes
from hybridseg.errors import UserError
from hybridseg.runs.references import list_references

PIPELINES = ("preprocessing", "postprocessing")


def adapt_idioms(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``values`` in the form that the migration and the commands expect."""
    adapted = dict(values)
    for key in PIPELINES:  # The migration converts a Compose only under these keys.
        if isinstance(text := adapted[key], str):
            if not isinstance(pipeline := ConfigParser(adapted).get(text.removeprefix("@")), dict):
                raise UserError(f"{key} must be a Compose with a list of transforms.")
            adapted[key] = copy.deepcopy(pipeline)
            if text not in str(adapted):  # Otherwise it would be refused as unused.
                adapted.pop(text.removeprefix("@"), None)
    handlers = adapted.get("handlers")
    if "scoring" in adapted and isinstance(handlers, list) and "@scoring" not in handlers:
        adapted["handlers"] = ["@scoring", *handlers]
    for key, option in OPTIONS.items():  # YAML reads 1e-4 as text.
        if isinstance(text := adapted.get(key), str) and option.rule:
            with suppress(ValueError):
                adapted[key] = float(text) if option.rule.accepts(float(text)) else text
    return adapted


def check_idioms(values: Mapping[str, Any], template: Mapping[str, Any]) -> None:
    """Refuse what MONAI would accept, but no run or mask would reflect."""
    tree, own = ConfigParser(dict(values)), ConfigParser(dict(template))
    if any(_get_class_name(node) == "CheckpointLoader" for node in iterate_nodes(dict(values))):
        raise UserError(
            "CheckpointLoader would bypass the run's record of its weights and training images. "
            "Fine-tune with --init_from, and predict with a run's own config."
        )
    for key in ("initialize", "finalize"):
        for name in list_references(values.get(key)):
            if any(map(_get_class_name, iterate_nodes(values.get(name)))) and name != "bundle_root":
                raise UserError(
                    f"{key} refers to @{name}, but MONAI would build another object for it than "
                    "the command uses. Use a handler, or --init_from for weights."
                )
    if "train" not in template:
        return
    replacements = {"network": "network_def"}
    replacements |= {f"{part}#{key}": key for part in ("train", "validate") for key in PIPELINES}
    for config_id, key in replacements.items():
        if config_id in own and not is_same_value(tree.get(config_id), own[config_id]):
            raise UserError(
                f"Set {key} in place of {config_id}, as the run predicts with that."
                + " Random transforms go into train#random_transforms." * (key == "preprocessing")
            )


def require_no_validation_overlay(overrides: Overrides) -> None:
    """The zoo's evaluation reads ``validate``, and this one does not."""
    for config_id in overrides.overlays:
        if re.match(r"\+?validate(#|::)(pre|post|inferer)", config_id):
            raise UserError(
                f"{config_id} has no effect on this command. Set preprocessing, postprocessing "
                "or inferer."
            )


def _get_class_name(node: Any) -> str:
    return str(node.get("_target_", "")).rpartition(".")[2] if isinstance(node, dict) else ""
