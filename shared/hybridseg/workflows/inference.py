"""The ``inference`` command."""

import logging
from functools import partial
from pathlib import Path

from hybridseg import ranks
from hybridseg.config.config import Config
from hybridseg.config.stored_values import hash_mask_settings
from hybridseg.config.trained_network import load_trained_network
from hybridseg.data.case import Case, get_image_paths
from hybridseg.data.classes import Classes
from hybridseg.data.files import get_stem
from hybridseg.data.inputs import REPORT, assign_mask_names
from hybridseg.data.regions import format_regions
from hybridseg.data.series import get_listed_name
from hybridseg.errors import DiskFullError, UserError, format_list
from hybridseg.inference.evaluator import CaseEvaluator
from hybridseg.inference.manifest import OutputManifest
from hybridseg.inference.map_files import MapFiles
from hybridseg.inference.mask_formats import list_mask_suffixes, write_case_mask
from hybridseg.inference.mask_manifest import DIRECTORY, MaskManifest
from hybridseg.inference.stale_masks import rename_stale_masks
from hybridseg.io.atomic import remove_temporary_files
from hybridseg.io.file_names import shorten_name
from hybridseg.measurements.scale import apply_pixel_spacing
from hybridseg.reports.inference import InferenceReport
from hybridseg.runs.directory import lock_directory
from hybridseg.runs.metadata import get_model_warnings, get_unlearnt_classes
from hybridseg.training.outcome import TrainingOutcome
from hybridseg.transforms.uncertainty_preview import PREVIEW
from hybridseg.workflows.runner import run_command

log = logging.getLogger(__name__)


def infer() -> None:
    run_command("inference", infer_with)


def infer_with(config: Config) -> dict[str, Path]:
    """Write the masks that are not up to date. Return the paths of all masks, by image id."""
    cases = [{"id": get_image_paths(case)[0].name, **case} for case in config["dataset#data"]]
    directory = config.get_required_path("output_dir", "the folder for the masks")
    manifest = OutputManifest(directory, "inference")
    mask_manifest = MaskManifest(directory, hash_mask_settings(config, cases), cases)
    classes = Classes(config["labels"], config.values.get("regions"))
    outcome = TrainingOutcome.from_metadata(config.metadata)
    report = InferenceReport(
        classes,
        get_unlearnt_classes(config.metadata),
        get_model_warnings(config.metadata) + _describe_regions(config),
        outcome,
        config["embed_burned_in"],
    )
    manifest.require_owned(report.get_signatures())
    maps = MapFiles(
        directory, classes.ids, config["save_probabilities"], config["save_uncertainty"]
    )
    with lock_directory(directory, Path(DIRECTORY)):
        cases, pending = ranks.run_on_rank_zero(
            lambda: _find_pending_cases(cases, mask_manifest, maps, config["output_format"])
        )
        if current_count := len(cases) - len(pending):
            log.info(f"{current_count} of {len(cases)} masks are up to date.")
        failures = _segment_cases(config, pending, mask_manifest, maps, report)
        failed_cases = list(pending.values())
        report.model_warnings += ranks.run_on_rank_zero(
            lambda: rename_stale_masks(mask_manifest, failed_cases, check_settings=True)
        )
        report.model_warnings += _describe_renamed_masks(cases, directory)
        completed = [case for case in cases if case["mask_name"] not in pending]
        warnings = ranks.run_on_rank_zero(
            lambda: report.write(
                manifest, completed, mask_manifest.get_entry, failures, failed_cases
            )
        )
    log.info(outcome.format_score())
    if warnings:
        log.warning(format_list("Check these", warnings))
    log.info(
        f"Wrote {len(completed) - current_count} of {len(cases) - current_count} masks. "
        f"The report is {directory / REPORT}"
    )
    if failures:
        raise UserError(format_list("These files have no mask", failures))
    return {case["id"]: directory / case["mask_name"] for case in completed}


def _describe_regions(config: Config) -> list[str]:
    sentences = format_regions(config["labels"], config.values.get("regions") or ())
    heading = "Masks hold each voxel's innermost class, and sizes count whole regions."
    return [" ".join([heading, *sentences])] if sentences else []


def _find_pending_cases(
    cases: list[Case], mask_manifest: MaskManifest, maps: MapFiles, output_format: str
) -> tuple[list[Case], dict[Path, Case]]:
    """Return all cases with their output names, and the pending ones by mask name."""
    cases, directory = (
        _assign_names(cases, mask_manifest, output_format),
        mask_manifest.directory,
    )
    cases = [c | {"maps": maps.get_names(c["mask_name"], get_image_paths(c)[0])} for c in cases]
    remove_temporary_files(
        [directory, directory / DIRECTORY, *(directory / c["mask_name"].parent for c in cases)]
    )
    return cases, {case["mask_name"]: case for case in cases if not mask_manifest.is_current(case)}


def _assign_names(cases: list[Case], mask_manifest: MaskManifest, output_format: str) -> list[Case]:
    suffixes = list_mask_suffixes(cases, output_format)

    def is_writable(name: Path, case: Case) -> bool:
        return mask_manifest.can_write(shorten_name(name), case)

    checks = [partial(is_writable, case=case) for case in cases]
    names = map(
        shorten_name, assign_mask_names(list(map(get_listed_name, cases)), suffixes, checks)
    )
    return [case | {"mask_name": name} for case, name in zip(cases, names, strict=True)]


def _describe_renamed_masks(cases: list[Case], directory: Path) -> list[str]:
    """Return a warning for each mask whose default name is taken by another file."""
    warnings = []
    for case in cases:
        name = case["mask_name"]
        default_name = name.with_name(
            f"{get_stem(get_listed_name(case))}_seg{name.name.rpartition('_seg')[2]}"
        )
        if default_name != name and (directory / default_name).exists():
            warnings.append(f"{case['id']}: its mask is {name}, as {default_name} is another file.")
    return warnings


def _segment_cases(
    config: Config,
    pending: dict[Path, Case],
    mask_manifest: MaskManifest,
    maps: MapFiles,
    report: InferenceReport,
) -> list[UserError]:
    """Write masks, and take each finished case out of ``pending``."""

    written: list[Path] = []

    def save(case: Case) -> None:
        path = mask_manifest.directory / (name := case["mask_name"])
        case = apply_pixel_spacing(case, config["pixel_spacing_mm"])
        maps.require_free(case)
        previous_maps = mask_manifest.get_map_names(case)
        mask_manifest.mark_replacement(name)
        case["notes"] += write_case_mask(path, case, report.classes, config["output_format"])
        maps.write(case, previous_maps)
        entry = report.create_entry(case)
        if config["save_review_slices"]:
            report.write_slices(mask_manifest.directory, case, entry)
        mask_manifest.add(pending[name], entry)
        written.append(name)

    if not pending:
        return []
    requests: Case = {PREVIEW: []} if config["save_review_slices"] else {}
    cases = tuple(case | requests for case in pending.values())
    load_trained_network(config := config.bind({"dataset#data": cases}))
    evaluator: CaseEvaluator = config["evaluator"]
    try:
        evaluator.run_with_progress("Segmenting", save=save)
    except (KeyboardInterrupt, DiskFullError) as error:
        if ranks.is_rank_zero():
            for warning in rename_stale_masks(
                mask_manifest, list(pending.values()), check_settings=False
            ):
                log.warning(warning)
        if isinstance(error, DiskFullError):
            raise
        raise KeyboardInterrupt("Run the same command for the masks that are missing.") from None
    for name in ranks.all_gather_lists(written):
        del pending[name]
    return evaluator.failures
