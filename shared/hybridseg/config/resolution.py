"""Resolving a bundle's config and the user's overrides into a ``Config``."""

import copy
import sys
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from hybridseg.config.config import Config
from hybridseg.config.options import PATHS, TEXT_FLAGS
from hybridseg.config.overrides import Overrides, is_same_value, restore_text
from hybridseg.config.paths import (
    CASE_LISTS,
    is_path_reference,
    parse_path,
    resolve_path_references,
    restore_hash_signs,
)
from hybridseg.config.recipes import DEFAULT, apply_recipe, fill_scalars, list_unset_scalars
from hybridseg.config.regions import add_region_references
from hybridseg.config.validation import check_keys, check_values
from hybridseg.config.variant import expand_variant
from hybridseg.config.zoo_idioms import adapt_idioms, check_idioms, require_no_validation_overlay
from hybridseg.errors import UserError
from hybridseg.io.json_file import read_json
from hybridseg.runs.layout import CONFIG_FILES, DEFAULTS, SCRIPTS
from hybridseg.runs.metadata import TRAINING_SETTINGS, read_metadata
from hybridseg.runs.migration import migrate_config, require_known_format


def load_config(bundle: Path, command: str, flags: Mapping[str, Any]) -> Config:
    """Return the config of one of a bundle's commands, without MONAI's runner.

    Example:
        >>> load_config(Path("RUN"), "inference", {"device": "cpu"})["network"]
    """
    bundle = parse_path(bundle).resolve()
    path = bundle / "configs" / CONFIG_FILES[command]
    parser = ConfigParser(read_json(path) | {"_meta_": read_json(path.with_name("metadata.json"))})
    flags = {"bundle_root": bundle, **flags}
    # Paths and class names are set after macros are resolved, which would change their text.
    verbatim = {k: flags[k] for k in (*PATHS, *TEXT_FLAGS, "labels", *CASE_LISTS) if k in flags}
    try:
        parser.update(copy.deepcopy(flags | dict.fromkeys(verbatim)))
        parser.resolve_macro_and_relative_ids()
        parser.update(verbatim)
    except (KeyError, IndexError, ValueError) as error:
        raise UserError(f"{path}: has no key {error}.") from error
    if (bundle / SCRIPTS).is_dir() and str(bundle) not in sys.path:  # As MONAI's runner does.
        sys.path.insert(1, str(bundle))
    overrides = Overrides(flags, {"labels": str(flags.get("labels", ""))})
    return resolve_config(parser.get(), path, overrides)


def resolve_config(running: Mapping[str, Any], path: Path, overrides: Overrides) -> Config:
    """Return the checked config, with its recipe and variant applied.

    Args:
        running: the config as MONAI holds it, with all files and flags merged.
        path: the bundle's own file for the command.
    """
    metadata, stored = read_metadata(path.parents[1]), read_json(path)
    require_known_format(metadata, path.parents[1])
    values = _remove_other_command(copy.deepcopy(dict(running)), stored, path, overrides)
    values, changed = _restore_original_text(values, stored, overrides)
    original_metadata = {**metadata, **overrides.metadata}
    values["_meta_"] = metadata | restore_text(values.get("_meta_", {}), original_metadata)
    values = migrate_config(adapt_idioms(values))
    template = fill_scalars(migrate_config(stored))

    defaults = _read_defaults(path, metadata) if "recipes" in template else {}
    edited = {key for key, value in defaults.items() if not is_same_value(values.get(key), value)}
    edited |= template.get("recipes", {}).get(DEFAULT, {}).keys() - set(list_unset_scalars(values))
    overridden = (changed | edited | overrides.assignments.keys()) & template.keys()

    values = fill_scalars(values, values.get("recipe", DEFAULT))
    check_values(values, template)
    recipe = values["recipes"][values["recipe"]] if "recipes" in template else {}
    if recipe:
        values = migrate_config(apply_recipe(values, template | defaults, overrides))
    if values.get("variant") is not None:
        sizes = expand_variant(values, template, overridden)
        values, overridden = values | sizes | {"variant": None}, overridden | sizes.keys()
    check_idioms(values, template)
    check_keys(values, template | recipe, overridden)
    values |= _resolve_paths(values, template, {**overrides.flags, **overrides.texts}, changed)
    return Config(path, add_region_references(values), template, frozenset(overridden))


def _read_defaults(path: Path, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return values as the generator or the training wrote them, so that edits can be found."""
    generated = read_json(path.with_name(DEFAULTS)) if path.with_name(DEFAULTS).is_file() else {}
    return generated | metadata.get(TRAINING_SETTINGS, {})


def _remove_other_command(
    values: dict[str, Any], stored: dict[str, Any], path: Path, overrides: Overrides
) -> dict[str, Any]:
    """Undo another command's file, as in the Model Zoo's ``[train.json, evaluate.json]``."""
    for command, name in CONFIG_FILES.items():
        if name == path.name or command not in values or not path.with_name(name).is_file():
            continue
        for key, value in read_json(path.with_name(name)).items():
            if key in overrides.flags or key not in values:
                continue
            if key in stored and is_same_value(values[key], value):
                values[key] = stored[key]
            elif key not in stored:
                require_no_validation_overlay(overrides)
                del values[key]
    return values


def _restore_original_text(
    values: dict[str, Any], stored: dict[str, Any], overrides: Overrides
) -> tuple[dict[str, Any], set[str]]:
    """Undo what Fire and MONAI did to the text. Also return the keys whose values changed."""
    parser = ConfigParser(copy.deepcopy(stored))
    parser.resolve_macro_and_relative_ids()
    changed = {k for k in values if k not in stored or not is_same_value(values[k], parser[k])}
    values = {
        k: restore_text(v, stored.get(k)) if k in changed else stored[k] for k, v in values.items()
    }

    tree, texts = ConfigParser(values), overrides.texts
    for name, text in texts.items():  # MONAI drops a flag whose value is None.
        if text == "None" and name not in PATHS and name in tree:
            tree[name] = None
            changed.add(name.partition("#")[0])
    values |= {key: None for key, value in values.items() if key not in PATHS and value == "None"}
    for key in TEXT_FLAGS:
        if (value := (overrides.assignments | dict(texts)).get(key)) not in (None, "None"):
            values[key] = value
    if isinstance(labels := values["labels"], dict):
        originals = f"{stored['labels']} {texts.get('labels', '')}"
        values["labels"] = {
            key: name.replace("::", "#") if "::" in str(name) and name not in originals else name
            for key, name in labels.items()
        }
    return values, changed


def _resolve_paths(
    values: dict[str, Any], template: Mapping[str, Any], flags: dict[str, Any], changed: set[str]
) -> dict[str, Any]:
    """Return each path flag as a ``Path``, from its text in ``flags`` where that is available."""
    paths, references = dict[str, Any](), []
    for key in (key for key in PATHS if key in template):
        value = values[key] if flags.get(key) is None else flags[key]
        if value is None or isinstance(value, dict):
            continue
        if value == "":
            raise UserError(f"--{key} needs a path after it.")
        if isinstance(value, str) and key in changed and key not in flags:
            value = restore_hash_signs(value)  # From --args_file or a second config file.
        if key == "init_from" and values[key] is False:
            paths[key] = False
        elif isinstance(value, str) and is_path_reference(value, values):
            paths[key] = value
            references.append(key)
        else:
            paths[key] = parse_path(value if isinstance(value, PathLike) else str(value))
    return paths | (resolve_path_references(values | paths, references) if references else {})
