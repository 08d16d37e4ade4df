"""Translating the configs and checkpoints of format 1 into the current format.

Weights, ``split.json`` and ``plan.json`` are the same in both. The commands migrate in memory.
"""

import copy
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hybridseg.errors import UserError
from hybridseg.io.atomic import write_json
from hybridseg.io.json_file import read_json
from hybridseg.runs.layout import CONFIG_FILES, METADATA, list_fold_directories
from hybridseg.runs.metadata import RUN_FORMAT, get_network_definition, read_metadata

FORMAT = 2
BACKUP = Path("configs/format_1")
# Format 1's names, by the package that exports them now. MONAI's runner builds the commands,
# "initialize", "bundle_root" and "network_def" before any migration, so those keep their names.
RENAMED = {
    "acceleration": {"hardware.place_network": "prepare_network"},
    "data": {
        "data.inputs.find_images": "find_images",
        "data.layouts.LabelledFolder": "LabeledDataset",
        "data.splits.Split": "Split",
        "workflows.evaluation.cases_to_score": "list_cases_to_score",
    },
    "inference": {
        "inference.windows.WindowInferer": "WindowInferer",
        "inference.windows.mirror_passes": "get_mirror_passes",
        "workflows.evaluator.CaseEvaluator": "CaseEvaluator",
        "workflows.evaluator.CaseLoader": "CaseLoader",
        "workflows.evaluator.load_network": "load_network",
        "workflows.scoring.Scoring": "MetricsHandler",
    },
    "planning": {
        "planning.cotr.CoTrPlanner": "CoTrPlanner",
        "planning.doutransnet.DouTransNetPlanner": "DouTransNetPlanner",
        "planning.planner.Planner": "WNetPlanner",
        "planning.swin_link.SwinLinkPlanner": "SwinLinkPlanner",
    },
    "training": {
        "training.augment.RandomIntensity": "RandCameraIntensity",
        "training.augment.RandomWarp": "RandPlanarAffine",
        "training.augment.TurnOrTilt": "RandTransUNetAffine",
        "training.body_augment.Bend": "RandElastic",
        "training.body_augment.BodyWarp": "RandBodyAffine",
        "training.body_augment.OrganContrast": "RandClassIntensity",
        "training.dataset.PreparedDataset": "PreparedDataset",
        "training.layer_rates.LayerwiseMuon": "LayerwiseMuon",
        "training.losses.AllScales": "DeepSupervisionInferer",
        "training.losses.CrossEntropyDiceLoss": "CrossEntropyDiceLoss",
        "training.losses.DeepSupervision": "DeepSupervisionLoss",
        "training.muon.Muon": "Muon",
        "training.nnunet_augment.PlannedIntensity": "RandNNUNetIntensity",
        "training.nnunet_augment.PlannedWarp": "RandNNUNetAffine",
        "training.sampling.ForegroundPatches": "ForegroundPatchSampler",
        "training.sampling.RandomPatches": "RandomPatchSampler",
        "training.schedule.Schedule": "WarmupPolySchedule",
        "training.tiles.PhotoTiles": "TileSampler",
        "workflows.handlers.Progress": "ProgressHandler",
        "workflows.handlers.Validation": "ValidationHandler",
        "workflows.trainer.Trainer": "Trainer",
    },
    "transforms": {
        "transforms.load.LoadCased": "LoadCased",
        "transforms.planned.FollowPland": "Preprocessd",
        "transforms.restore.RestoreMaskd": "RestoreMaskd",
        "transforms.retina.FindRetinad": "DetectFieldOfViewd",
        "transforms.retina.NormaliseRetinad": "NormalizeRetinad",
        "transforms.retina.ResizeGreenClahed": "ResizeGreenClahed",
    },
}
TARGETS = {
    f"hybridseg.{old}": f"hybridseg.{package}.{new}"
    for package, names in RENAMED.items()
    for old, new in names.items()
}
# By component, the arguments that format 1 lacks. Each refers to the top-level key of its name.
ADDED_ARGUMENTS = {
    "hybridseg.acceleration.prepare_network": ("accelerate",),
    "hybridseg.data.Split": ("patient_id_regex",),
    "hybridseg.inference.WindowInferer": ("accelerate",),
    "hybridseg.inference.load_network": ("accelerate",),
    "hybridseg.training.Trainer": ("accelerate",),
    "hybridseg.transforms.Preprocessd": ("crop", "device"),
}
# By command, the top-level keys that format 1 may lack.
CHECKS = {"refuse_unfamiliar": True, "embed_burned_in": False, "pixel_spacing_mm": None}
LABEL_FLAGS = {"assume_label_geometry": False, "ignore_index": None, "skip_unlabeled": False}
ADDED_KEYS: dict[str, dict[str, Any]] = {
    "training": {"patient_id_regex": None, "variant": None} | LABEL_FLAGS,
    "inference": CHECKS
    | {"output_format": "auto", "save_probabilities": False, "save_uncertainty": False}
    | {"save_review_slices": True},
    "evaluation": CHECKS | {"patient_id_regex": None} | LABEL_FLAGS,
}
CHECKED_KEYS = (
    *("labels", "assume_orientation", "image_kind", "normalisation", "photo_size", "slice_axis"),
    *("patch_size", "mirror_axes"),
)
DEEP_SUPERVISION = "hybridseg.training.DeepSupervisionLoss"
SINGLE_SCALE_NETWORKS = ("PDAUNet", "SwinLink", "DouTransNet")


def require_known_format(content: Mapping[str, Any], path: Path, key: str = RUN_FORMAT) -> None:
    if content.get(key, FORMAT) not in range(1, FORMAT + 1):
        raise UserError(
            f"{path}: has format {content[key]}, and this hybridseg reads up to {FORMAT}. "
            "If a newer release wrote it, upgrade."
        )


def read_config(bundle: Path | None, command: str) -> dict[str, Any]:
    """Return a bundle's config for ``command`` in the current format. It is empty if missing."""
    if bundle is None or not (path := bundle / "configs" / CONFIG_FILES[command]).is_file():
        return {}
    return migrate_config(read_json(path))


def migrate_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``config`` in the current format. One that has it already comes back equal.

    An overlay that was written for format 1 is translated too.
    """
    migrated = _migrate_components(copy.deepcopy(dict(config)))
    if not (command := next((name for name in CONFIG_FILES if name in migrated), None)):
        return migrated  # Not one of this library's bundles.
    added = {"accelerate": True, "assume_orientation": None} | ADDED_KEYS[command]
    if command == "training":
        added["select_postprocessing"] = migrated.get("recipe") != "paper"
    added |= {"crop": None} if "normalisation" in migrated else {}
    migrated |= {key: value for key, value in added.items() if key not in migrated}
    _add_preprocessing_flags(migrated)
    if command == "training":
        _migrate_training(migrated)
    else:
        _migrate_prediction(migrated, command)
    for component in map(migrated.get, ("split", "labeled_dataset")):
        if isinstance(component, dict) and str(component.get("_target_")).startswith("hybridseg."):
            component.setdefault("skip_unlabeled", "@skip_unlabeled")
    return migrated


def migrate_checkpoint(content: dict[str, Any], path: Path) -> dict[str, Any]:
    require_known_format(content, path, "format")
    if content["format"] == FORMAT:
        return content
    added: dict[str, Any] = {
        "scaler": {},
        "other_ranks": [],
        "learning_rate": {},
        "progress_log": torch.zeros(0),
    }
    trainer, settings = added | content["trainer"], migrate_config(content["settings"])
    return content | {"format": FORMAT, "settings": settings, "trainer": trainer}


def migrate_run(bundle: Path) -> list[Path]:
    """Rewrite the configs of a run and of its folds. Return the files that changed.

    The earlier files are kept in ``BACKUP``.
    """
    require_known_format(metadata := read_metadata(bundle), bundle)
    paths = {command: bundle / "configs" / name for command, name in CONFIG_FILES.items()}
    contents = {
        path: read_config(bundle, command) for command, path in paths.items() if path.is_file()
    }
    if RUN_FORMAT in metadata:
        contents[bundle / METADATA] = metadata | {RUN_FORMAT: FORMAT}
    changed = [path for path, content in contents.items() if content != read_json(path)]
    for path in changed:
        if not (backup := bundle / BACKUP / path.name).exists():
            backup.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, backup)
        write_json(path, contents[path])
    folds = filter(Path.is_dir, list_fold_directories(bundle))
    return changed + [path for fold in folds for path in migrate_run(fold)]


def _migrate_components(value: Any, key: object = None) -> Any:
    if isinstance(value, list):
        return [_migrate_components(item) for item in value]
    if not isinstance(value, dict) or key in ("_meta_", "labels"):
        return value
    value = {name: _migrate_components(item, name) for name, item in value.items()}
    target = str(value.get("_target_"))
    if key in ("preprocessing", "postprocessing") and target.rpartition(".")[2] == "Compose":
        # Plain Compose would neither track nor invert a spatial transform.
        return value | {"_target_": f"hybridseg.transforms.{str(key).capitalize()}"}
    if target not in TARGETS:
        return value
    arguments = {name: f"@{name}" for name in ADDED_ARGUMENTS.get(TARGETS[target], ())}
    value |= {name: reference for name, reference in arguments.items() if name not in value}
    return value | {"_target_": TARGETS[target]}


def _migrate_training(config: dict[str, Any]) -> None:
    """Make ``loss`` the base loss, with ``deep_supervision`` around it."""
    train = config["train"]
    if "deep_supervision" not in config:
        config["deep_supervision"] = {"_target_": DEEP_SUPERVISION, "loss": "@loss"}
        # As in the bundles, also where an overlay has replaced the wrapper with a base loss.
        config["deep_supervision"]["soft"] = config["batches"].get("soft", False)
        config.get("planner", {}).pop("load", None)
        train.setdefault("random_transforms", [])
        train["trainer"]["random_transforms"] = "@train#random_transforms"
        if train["trainer"]["loss_function"] == "@loss":
            train["trainer"]["loss_function"] = "@deep_supervision"
        if get_network_definition(config)["_target_"].endswith(SINGLE_SCALE_NETWORKS):
            train["inferer"] = {"_target_": "hybridseg.training.DeepSupervisionInferer"}
    for values in (config, *config["recipes"].values()):
        if (
            isinstance(loss := values.get("loss"), dict)
            and loss.get("_target_") == DEEP_SUPERVISION
        ):
            wrapper = {key: loss.pop(key) for key in ("_target_", "soft", "loss") if key in loss}
            values["loss"] = wrapper["loss"] | loss  # What remains came from --loss#NAME.
            values["deep_supervision"] = {"soft": False} | wrapper | {"loss": "@loss"}


def _add_preprocessing_flags(config: dict[str, Any]) -> None:
    """Wire ``--cine`` and ``--max_retina_diameter`` into the steps that take them."""
    preprocessing = config.get("preprocessing")
    steps = preprocessing.get("transforms") if isinstance(preprocessing, dict) else None
    for step in steps if isinstance(steps, list) else ():
        target = str(step.get("_target_")) if isinstance(step, dict) else ""
        if target.endswith(".Preprocessd") and step.keys() >= {"spacing", "photo_size"}:
            config.setdefault("cine", False)
            step.setdefault("cine", "@cine")
        elif target.endswith(".NormalizeRetinad") and "max_diameter" not in step:
            config.setdefault("max_retina_diameter", None)
            step["max_diameter"] = "@max_retina_diameter"


def _migrate_prediction(config: dict[str, Any], command: str) -> None:
    """Put the input checks into the config."""
    if "input_checks" not in config:
        config["input_checks"] = {
            "_target_": "hybridseg.inference.InputChecks",
            "metadata": "@_meta_",
            "dataset_dir": "@dataset_dir",
            "refuse": "@refuse_unfamiliar",
            "refuse_appearance": command == "inference",
            **{key: f"@{key}" for key in CHECKED_KEYS if key in config},
        }
    if str(config.get("scoring", {}).get("_target_")).endswith(".MetricsHandler"):
        config["scoring"].setdefault("pixel_spacing_mm", "@pixel_spacing_mm")
    dataset = config["dataset"]
    if dataset["_target_"].rpartition(".")[2] == "Dataset":
        dataset |= {"_target_": "hybridseg.inference.CheckedDataset", "checks": "@input_checks"}
    if "folder" in config:
        config["labeled_dataset"] = config.pop("folder")
        if isinstance(dataset["data"], dict) and dataset["data"].pop("folder", None):
            dataset["data"]["dataset"] = "@labeled_dataset"
