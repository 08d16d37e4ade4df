"""The values of a config that determine a result: those that a run stores and a cache keys on."""

import copy
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from pydoc import locate
from typing import Any

from monai import handlers as monai_handlers
from monai.bundle import ConfigParser

from hybridseg.config.config import Config
from hybridseg.config.options import PATHS
from hybridseg.config.overrides import iterate_nodes
from hybridseg.data.cache import compute_file_digest
from hybridseg.data.case import Case
from hybridseg.data.channel_names import find_channel_names
from hybridseg.inference.mask_manifest import hash_settings
from hybridseg.planning.base import KEYS
from hybridseg.runs.layout import MACHINE_KEYS, WEIGHTS, list_script_files
from hybridseg.runs.references import find_referenced_keys

OUTPUT_FLAGS = ("output_format", "save_probabilities", "save_uncertainty")
# Of MONAI's handlers, only these change the weights. The others log or save.
TRAINING_HANDLERS = ("LrScheduleHandler", "ParamSchedulerHandler", "EarlyStopHandler")
VERSIONED_PACKAGES = ("hybridseg", "monai", "torch")


def get_run_values(config: Config) -> dict[str, Any]:
    """Return the training config that repeats this run, with no local path and no tracking."""
    values = ConfigParser(copy.deepcopy({k: v for k, v in config.values.items() if k != "_meta_"}))
    template = ConfigParser(dict(config.template))
    values.update({key: template[key] for key in MACHINE_KEYS if key in template})
    values["recipes"] = {values["recipe"]: {}}
    for config_id in ("train#handlers", "validate#handlers"):
        if isinstance(handlers := values.get(config_id), list):
            values[config_id] = [h for h in handlers if _is_stored_handler(h, config.values)]
    return json.loads(json.dumps(_remove_unused_keys(values.get(), config.template)))


def get_cache_settings(config: Config, config_id: str) -> list[Any]:
    """Return all that the component ``config_id`` depends on, the source of users' classes too."""
    dependencies = config.get_dependencies(config_id)
    dependencies.pop("device", None)
    return [dependencies, _hash_user_sources(config, dependencies)]


def hash_mask_settings(config: Config, cases: Sequence[Case]) -> str:
    """Return a digest of all that a mask depends on, except its image."""
    ignored = (*PATHS, "dataset", "dataloader", "handlers", *OUTPUT_FLAGS)
    values = {key: value for key, value in config.values.items() if key not in ignored}
    values = _remove_unused_keys(values, {**config.template, "_meta_": None})
    weights, dataset_dir = Path(config["bundle_root"]) / WEIGHTS, config["dataset_dir"]
    channel_names = list(find_channel_names(dataset_dir, cases).values()) if dataset_dir else []
    weights_digest = weights.is_file() and compute_file_digest(weights)
    return hash_settings(
        [values, _hash_user_sources(config, values), weights_digest, channel_names]
    )


def _is_stored_handler(handler: Any, values: Mapping[str, Any]) -> bool:
    if isinstance(handler, str):
        handler = ConfigParser(dict(values)).get(handler.removeprefix("@"))
    if not isinstance(handler, dict):
        return False
    target = str(handler.get("_target_"))
    if target.startswith("monai.") or hasattr(monai_handlers, target):
        return target.endswith(TRAINING_HANDLERS)
    texts = (node for node in iterate_nodes(handler) if isinstance(node, str))
    return not any(PurePath(text).is_absolute() for text in texts)


def _remove_unused_keys(values: dict[str, Any], template: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the keys of the bundle and of its training setup, and those that they refer to."""
    used = find_referenced_keys(values, [*template, *KEYS, "pairs", "imports"])
    return {key: value for key, value in values.items() if key in used}


def _hash_user_sources(config: Config, values: Mapping[str, Any]) -> list[str]:
    """Hash the bundle's scripts, and the modules that ``values`` or ``imports`` name."""
    nodes = [node for node in iterate_nodes(dict(values)) if isinstance(node, dict)]
    names = {str(node["_target_"]) for node in nodes if "." in str(node.get("_target_"))}
    names |= set(re.findall(r"\$(?:from|import) ([\w.]+)", str(config.values.get("imports"))))
    modules = (inspect.getmodule(locate(n)) for n in names if not n.startswith(VERSIONED_PACKAGES))
    paths = {Path(file) for module in modules if (file := getattr(module, "__file__", None))}
    paths |= set(list_script_files(config.bundle).values())
    return sorted(compute_file_digest(path) for path in paths if path.is_file())
