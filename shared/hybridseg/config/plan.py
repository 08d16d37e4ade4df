"""Filling in the values that a self-configuring bundle leaves open."""

import logging
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from hybridseg import ranks
from hybridseg.config.config import Config
from hybridseg.config.recipes import fill_scalars
from hybridseg.config.validation import check_values
from hybridseg.config.weights_check import TIED_TO_WEIGHTS
from hybridseg.data.case import Case, get_image_paths
from hybridseg.data.classes import Classes
from hybridseg.data.split_record import FORMAT, require_format
from hybridseg.errors import UserError, find_user_error, format_list, suggest_match
from hybridseg.inference.input_checks import build_orientation_error, requires_orientation
from hybridseg.io.images import PHOTO, VOLUME
from hybridseg.io.json_file import read_json
from hybridseg.planning import inheritance
from hybridseg.planning.base import INHERITED, KEYS, NETWORK, Plan
from hybridseg.planning.fingerprint import Fingerprint
from hybridseg.planning.intensity import complete_schemes
from hybridseg.planning.label_loss import check_labels_survive
from hybridseg.runs.checkpoints import read_checkpoint
from hybridseg.runs.layout import PLAN
from hybridseg.runs.migration import read_config
from hybridseg.training.augment import RandTransUNetAffine

log = logging.getLogger(__name__)

MAX_OBLIQUENESS = 0.6  # The tangent of a rotation that still counts as no change of axes.
NOTES = ("format", "fingerprint", "nnunet")  # In plan.json for the reader alone.


def resolve_plan(
    config: Config,
    cases: list[Case],
    modalities: list[str],
    resumed_runs: list[Path],
    parent: Path | None,
) -> tuple[Config, dict[str, Any] | None]:
    """Plan each key that is still null. Return that config, and the content of ``plan.json``.

    A value comes from the first that has it: the user, ``--plan``, the config, the training being
    resumed, the run being fine-tuned, the planner. A run's values are kept only where they suit
    the data, also when its config is the one in use.
    """
    if "planner" not in config.values:
        unset_keys = tuple(key for key in TIED_TO_WEIGHTS if config.values.get(key, True) is None)
        inherited = _select_values(read_config(parent, "inference"), unset_keys)
        return config.with_values(**inherited), None
    kind, channels = cases[0]["image_kind"], cases[0]["channels"]
    if "in_channels" in config.overridden and config["in_channels"] != channels:
        raise UserError(f"--in_channels comes from the images, which have {channels}.")
    if kind != PHOTO and len(modalities) > channels:
        raise UserError(f"The data set names the channels {modalities}, but has only {channels}.")
    keys = tuple(key for key in KEYS if key in config.template)
    given, inherited = _collect_values(config, keys)
    if checkpoint := next(map(read_checkpoint, resumed_runs), None):
        stored = checkpoint["settings"]
        given, inherited = inherited | _select_values(stored, (*keys, "epochs")) | given, {}
        own = Path(config["output_dir"]) / PLAN
        if own.is_file() and _read_plan(own, keys) != _select_values(stored, keys):
            raise UserError(
                f"{own}: was edited, but a training keeps its plan. To train under the new one, "
                "give it as --plan, with a new --output_dir."
            )
    elif parent_values := fill_scalars(read_config(parent, "training")):
        # A bundle that ships weights has their plan in its inference config alone.
        unset_keys = tuple(key for key, value in parent_values.items() if value is None)
        parent_values |= _select_values(read_config(parent, "inference"), unset_keys)
        from_parent = _inherit_values(config, parent_values, kind)
        inherited = {
            k: v for k, v in _select_values(from_parent, keys).items() if k not in given
        } | inherited

    planner, classes = config["planner"], Classes(config["labels"], config.values.get("regions"))
    fingerprint = Fingerprint(cases, classes, (inherited | given).get("slice_axis"))
    settings = {k: inherited.pop(k) for k in inheritance.DATA_DEPENDENT_KEYS if k in inherited}
    fixed = inheritance.adapt_grid(inherited, given, fingerprint) | given
    plan, notes = ranks.run_on_rank_zero(lambda: planner.plan(cases, classes, modalities, fixed))
    if not checkpoint and "crop" not in plan and fingerprint.select_crop("nonzero") == "none":
        plan["crop"] = "none"
    if not checkpoint or plan["normalisation"] != stored["normalisation"]:
        plan["normalisation"] = complete_schemes(plan["normalisation"], fingerprint)
    plan |= inheritance.adapt_settings(settings, plan, fingerprint)
    config = config.with_values(**plan, image_kind=kind, in_channels=channels)

    if not checkpoint:
        if "mirror_axes" not in given:
            plan["mirror_axes"] = _restrict_mirror_axes(config, cases[0])
            config = config.with_values(mirror_axes=plan["mirror_axes"])
        config = _resolve_orientation(config, cases)
        _check_flips(config, fingerprint)
        check_labels_survive(cases, fingerprint, plan, config["train#preprocessing"])
    elif "assume_orientation" not in config.overridden:
        config = config.with_values(assume_orientation=stored["assume_orientation"])
    if changed := [key for key, value in (inherited | settings).items() if plan[key] != value]:
        log.info(f"Planned anew, to suit the labels of this data set: {', '.join(changed)}")
    if changed or plan.keys() - {*given, *inherited, *settings}:
        log.info(f"The plan: {'; '.join(f'{key} {value}' for key, value in plan.items())}")
    return config, {"format": FORMAT, **_select_values(plan, keys), **notes}


def _collect_values(config: Config, keys: tuple[str, ...]) -> tuple[Plan, Plan]:
    """Return the values that must stand, and those that a run's config has from its own plan."""
    given = {key: config[key] for key in _select_values(config.values, (*keys, "epochs"))}
    given, own_plan = _select_values(given, tuple(given)), config.bundle / PLAN
    planned = read_json(own_plan) if own_plan.is_file() else {}
    # A run's value that differs from its plan.json was edited by hand.
    edited = {key for key in given.keys() & planned.keys() if given[key] != planned[key]}
    overridden = {*config.overridden, *edited}
    if config["plan"] is not None:
        read = _read_plan(Path(config["plan"]), keys)
        given |= {key: value for key, value in read.items() if key not in overridden}
        overridden |= read.keys()
    if "configuration" in config.overridden and "spacing" in given:
        raise UserError("--configuration has no effect, as the spacing is already set.")
    inherited = {
        key: given[key]
        for key in (*inheritance.GRID_KEYS, *inheritance.DATA_DEPENDENT_KEYS)
        if key in given.keys() - overridden and given[key] == planned.get(key)
    }
    return {key: value for key, value in given.items() if key not in inherited}, inherited


def _restrict_mirror_axes(config: Config, case: Case) -> list[int]:
    """Drop each planned flip that a user's transform has turned into one that swaps classes."""
    preprocessing, axes = config["train#preprocessing"], config["mirror_axes"]
    if not axes or not preprocessing.has_final_steps:
        return axes
    try:
        voxel_maps = getattr(preprocessing(case)["grid"], "after", ())
    except RuntimeError as error:
        raise find_user_error(error) or error from None
    if not voxel_maps:
        return axes
    directions = np.abs(reduce(np.matmul, (m.matrix for m in voxel_maps))[:-1, :-1])
    offset = len(directions) - len(config["patch_size"])  # A 2D network's axes follow the slices.
    is_source = directions > MAX_OBLIQUENESS * directions.max(0)
    return [a for a in axes if set(np.flatnonzero(is_source[:, a + offset]) - offset) <= set(axes)]


def _resolve_orientation(config: Config, cases: list[Case]) -> Config:
    """Refuse training cases with no orientation among others that state one.

    If none states one, they share one convention, so the run accepts such scans from then on.
    """
    unoriented = [case for case in cases if not case["measures"]["has_orientation"]]
    if "assume_orientation" not in config.overridden:
        config = config.with_values(assume_orientation=len(unoriented) == len(cases) or None)
    if unoriented and requires_orientation(config.values):
        errors = [build_orientation_error(get_image_paths(case)[0]) for case in unoriented]
        raise UserError(format_list("Training cannot start because of these files", errors, None))
    return config


def _check_flips(config: Config, fingerprint: Fingerprint) -> None:
    """Refuse twin classes under ``RandTransUNetAffine``, which flips whatever ``mirror_axes`` says.

    The bundle's own classes are exempt, as its paper trains them that way.
    """
    geometry = config.values["batches"].get("geometry", {})
    if not geometry.get("_target_", "").endswith(RandTransUNetAffine.__name__):
        return
    own_names = set(config.template["labels"].values())
    for swap in fingerprint.swaps:
        if swap.is_twin and swap.axes[-2:].any() and not own_names.issuperset(swap.names):
            raise UserError(
                f"--recipe {config['recipe']} flips every slice, which turns {swap.names[0]} and "
                f"{swap.names[1]} into each other. Use --recipe default."
            )


def _inherit_values(config: Config, parent: dict[str, Any], kind: str) -> dict[str, Any]:
    """The size of a run's network, and its grid too where the images are of the same sort."""
    if parent.get("planner", {}).get("_target_") != config.values["planner"]["_target_"]:
        return {}
    if "configuration" in config.overridden or (parent["image_kind"] == VOLUME) != (kind == VOLUME):
        return _select_values(parent, NETWORK)
    return _select_values(parent, INHERITED)


def _select_values(values: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: values[key] for key in keys if values.get(key) is not None}


def _read_plan(path: Path, keys: tuple[str, ...]) -> dict[str, Any]:
    plan = {"format": FORMAT} | read_json(path)
    require_format(plan, path)
    if unknown := sorted(plan.keys() - {*keys, *NOTES}):
        raise UserError(
            f"{path}: this bundle's plan has no key {unknown[0]}.{suggest_match(unknown[0], keys)}"
        )
    try:
        check_values(plan, dict.fromkeys(keys))
    except UserError as error:
        raise UserError(f"{path}: {str(error).replace('--', '')}") from error
    return _select_values(plan, keys)
