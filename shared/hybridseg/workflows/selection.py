"""Selecting a run's postprocessing, at the end of its training or later."""

import logging
import math
import tempfile
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from hybridseg import ranks
from hybridseg.config.config import Config
from hybridseg.config.paths import parse_path
from hybridseg.config.resolution import load_config
from hybridseg.config.training_setup import resolve_classes
from hybridseg.data.cache import Cache
from hybridseg.data.case import Case
from hybridseg.data.classes import Classes
from hybridseg.data.patients import get_patient, group_by_patient
from hybridseg.data.split_record import SplitRecord
from hybridseg.data.splits import EACH, FOLDS
from hybridseg.errors import UserError, format_list, to_failure
from hybridseg.hardware import is_out_of_memory
from hybridseg.inference.candidate_scores import CaseScores, SearchSpace
from hybridseg.inference.evaluator import CaseEvaluator
from hybridseg.inference.selection import MIN_PATIENTS, Selection, select_steps
from hybridseg.inference.windows import WindowInferer, get_mirror_passes
from hybridseg.planning.topology import AdmissibleRules, find_admissible_rules
from hybridseg.progress import create_transient_bar
from hybridseg.runs import postprocessing
from hybridseg.runs.directory import lock_directory
from hybridseg.runs.metadata import FINISHED, RUN_FORMAT, USER_KEYS, read_metadata
from hybridseg.training.trainer import Trainer

log = logging.getLogger(__name__)

THRESHOLDS = (0.25, 0.4, 0.5, 0.6, 0.75)
# The sample of held-out cases depends on these and not on the clock, so that it is reproducible.
MAX_CASES, VOXELS_PER_MINUTE, DEFAULT_MINUTES = 60, 1.5e6, 60
MIN_SAMPLE_SIZE, MAX_BUDGET_FACTOR = 5, 4  # So many cases may use this multiple of the voxels.
SECONDS_PER_VOXEL = 1e-6  # To score all candidates on one core.
MAX_REUSED_BYTES = 2**29
REUSED_KEYS = ("image", "logits", "label", "region", "grid", "geometry", "field", "files", "notes")


def select_postprocessing(
    run: str | PathLike[str], dataset_dir: str | PathLike[str], write: bool = True, **flags: Any
) -> Selection:
    """Select the postprocessing of a finished run, as the end of its training does.

    Args:
        run: the run's directory. Any earlier selection is replaced.
        dataset_dir: the data set that it was trained on. Images outside ``split.json`` are ignored.
        write: update the run's configs, metadata and card. False only returns the result.
        flags: those of the ``training`` command. ``max_minutes`` sets the size of the sample.

    Example:
        >>> select_postprocessing("RUN", "DATA", device="cpu").rules
        {'1': {'keep_largest': 1}}
    """
    directory = parse_path(Path(run)).resolve()
    config = load_config(directory, "training", flags | {"dataset_dir": Path(dataset_dir)})
    if not config.metadata.get(FINISHED, True):
        raise UserError(f"{directory}: its training has not finished. Resume it first.")
    if write and RUN_FORMAT not in config.metadata:
        raise UserError(f"{directory}: is not a run, so it cannot store a result. Use write=False.")
    if postprocessing.get_restore_step(config.values) is None:
        raise UserError(f"{directory}: selection needs RestoreMaskd as the only postprocessing.")
    device_flags: dict[str, Any] = {
        key: flags[key] for key in ("device", "accelerate") if key in flags
    }
    network = load_config(directory, "inference", device_flags)["network"]
    record = SplitRecord.load(directory)
    cases = _load_recorded_cases(config, record)
    if feature := _find_unsupported_feature(config, cases):
        raise UserError(f"{directory}: postprocessing cannot be selected for {feature}.")
    selector = Selector(config, cases, directory)
    members: list[int | None] = [*sorted({*record.held_out_by.values()})]
    for member in members or [None]:
        digests = {digest for digest, index in record.held_out_by.items() if index == member}
        held_out = [c for c in cases if c["digest"] in (digests or record.validation.values())]
        fold_network = network if member is None else network.get_submodule(f"members.{member}")
        minutes = config["max_minutes"] and config["max_minutes"] / selector.fold_count
        selector.score_cases(config.with_values(max_minutes=minutes), held_out, fold_network)
    selection = selector.select(config.values)
    if write:
        with lock_directory(directory):
            postprocessing.write_selection(directory, config.values, selection)
            postprocessing.update_card(directory, selection, config["labels"])
    _log_selection(selection, config.values)
    return selection


class Selector:
    """Scores the held-out cases of one network or of each fold, and selects on all of them.

    Args:
        config: a training config whose only postprocessing step is ``RestoreMaskd``.
        cases: the inspected training and validation cases, whose labels limit the rules.
        directory: the run that gets the result.
    """

    def __init__(self, config: Config, cases: Sequence[Case], directory: Path) -> None:
        self.directory = directory
        self.fold_count = FOLDS if config["fold"] == EACH else 1
        self._space = _restrict_space(_build_space(config, cases), get_user_keys(config))
        self._scores: list[CaseScores] = []
        self._predictions: dict[str, Case] = {}

    @classmethod
    def for_training(
        cls, config: Config, cases: Sequence[Case], directory: Path
    ) -> Selector | None:
        """Return None if selection is disabled, or the run has finished or has a selection."""
        metadata = ranks.run_on_rank_zero(lambda: read_metadata(directory))
        if metadata.get(FINISHED):
            return None
        if selection := Selection.from_metadata(metadata):  # Writing it was interrupted.
            ranks.run_on_rank_zero(
                lambda: postprocessing.write_selection(directory, config.values, selection)
            )
            return None
        if not config.values.get("select_postprocessing"):
            return None
        if "postprocessing" in get_user_keys(config) or not postprocessing.get_restore_step(
            config.values
        ):
            log.info("No postprocessing will be selected, as the config sets its own.")
            return None
        if feature := _find_unsupported_feature(config, cases):
            log.info(f"No postprocessing will be selected, as the data set has {feature}.")
            return None
        return cls(config, cases, directory)

    def attach(self, trainer: Trainer, config: Config, validation: Sequence[Case]) -> None:
        """Reserve time for ``score_cases``, and keep the last validation's predictions for it."""
        if not (sample := self._sample_cases(config, validation)):
            return
        digests, voxel_count = {c["digest"] for c in sample}, sum(c["voxel_count"] for c in sample)
        trainer.final_work_seconds = SECONDS_PER_VOXEL * voxel_count / ranks.get_world_size()
        trainer.final_work_factor = len(self._space.mirrors) * len(sample) / len(validation)
        evaluator, free_bytes = config["validate#evaluator"], MAX_REUSED_BYTES
        if not isinstance(evaluator, CaseEvaluator) or config["validate#inferer"].mirrors != [[]]:
            return

        def is_reusable(case: Case) -> bool:
            is_sampled = trainer.finished and case.get("digest") in digests
            return is_sampled and free_bytes > 0 and self._space.fits_in_memory(case)

        def store_prediction(case: Case) -> None:
            nonlocal free_bytes
            if is_reusable(case):
                stored = {key: case[key] for key in REUSED_KEYS if key in case}
                free_bytes -= sum(getattr(value, "nbytes", 0) for value in stored.values())
                self._predictions[case["digest"]] = stored

        evaluator.keeps_logits = is_reusable
        evaluator.steps.append(store_prediction)

    def score_cases(
        self,
        config: Config,
        validation: Sequence[Case],
        network: nn.Module,
        restore_weights: Callable[[], object] | None = None,
    ) -> None:
        """Score a sample of ``validation``. Every rank must call this.

        ``restore_weights`` is needed if the run keeps other weights than were validated last.
        """
        predictions, self._predictions = self._predictions, {}
        if not (sample := self._sample_cases(config, validation)):
            return
        if restore_weights is not None:
            restore_weights()
            predictions.clear()
        inferer: WindowInferer = config["validate#inferer"]
        fused, scores, failures = inferer.freeze(network), [], []
        shard = {case["digest"] for case in ranks.shard_items(validation)}  # As in validation.
        cases = [case for case in sample if case["digest"] in shard]
        for case in create_transient_bar("Selecting postprocessing", len(cases), cases):
            try:
                loaded = predictions.pop(case["digest"], None) or config["preprocessing"](case)
                dice = self._space.score_case(loaded, inferer, fused)
                scores.append(CaseScores(case["digest"], get_patient(case), dice))
            except Exception as error:
                is_too_large = is_out_of_memory(error)
                failures.append(
                    f"{case['id']}: out of memory" if is_too_large else to_failure(error)
                )
        self._scores += {case.digest: case for case in ranks.all_gather_lists(scores)}.values()
        if failures := ranks.all_gather_lists(failures):
            log.warning(format_list("Postprocessing is selected without these cases", failures))

    def select(self, trained: postprocessing.Values) -> Selection:
        """Select the steps that the user's edits of the run's configs leave open."""
        edited_keys = postprocessing.find_edited_keys(self.directory, trained)
        if edited_keys:
            log.info(f"Selection preserves your edits of {', '.join(sorted(edited_keys))}.")
        return select_steps(_restrict_space(self._space, edited_keys), self._scores)

    def finish(self, trained: postprocessing.Values) -> None:
        """Select, write and log, on rank 0. ``trained`` are the values of the run's config."""
        selection = self.select(trained)
        postprocessing.write_selection(self.directory, trained, selection)
        _log_selection(selection, trained)

    def _sample_cases(self, config: Config, validation: Sequence[Case]) -> list[Case]:
        """Return cases in the order of their digests, with one of each patient first."""
        patients = group_by_patient(sorted(validation, key=lambda case: case["digest"])).values()
        min_count = math.ceil(MIN_PATIENTS / self.fold_count)
        if len(patients) < min_count or not isinstance(config["validate#inferer"], WindowInferer):
            return []
        ordered = [case for cases in zip_longest(*patients) for case in cases if case]
        budget = VOXELS_PER_MINUTE * (config["max_minutes"] or DEFAULT_MINUTES / self.fold_count)
        sample: list[Case] = []
        voxel_count = 0
        for case in ordered[: MAX_CASES // self.fold_count]:
            voxel_count += case["voxel_count"]
            is_required = len(sample) < MIN_SAMPLE_SIZE / self.fold_count
            if voxel_count > budget * (MAX_BUDGET_FACTOR if is_required else 1):
                break
            sample.append(case)
        return sample if len(sample) >= min_count else []


def get_user_keys(config: Config) -> list[str]:
    """Return the protected keys that the user set, in this training or in the one of its config."""
    keys = {*config.overridden, *config.metadata.get(USER_KEYS, ())}
    return sorted(keys & postprocessing.PROTECTED_KEYS)


def _find_unsupported_feature(config: Config, cases: Sequence[Case]) -> str | None:
    """Candidates are scored on disjoint classes, and only complete labels bound the components."""
    if config.values.get("regions"):
        return "overlapping classes"
    is_incomplete = any(case["ignored_fraction"] or "annotated_ids" in case for case in cases)
    return "incomplete labels" if is_incomplete else None


def _build_space(config: Config, cases: Sequence[Case]) -> SearchSpace:
    labels, step = dict(config["labels"]), config["postprocessing#transforms#0"]
    default = step.threshold if len(labels) == 2 else 0.5
    thresholds = [default, *(threshold for threshold in THRESHOLDS if threshold != default)]
    mirrors: list[list[int]] = []
    is_mirrored = False
    if isinstance(inferer := config["inferer"], WindowInferer):
        mirrors = [[axis - 2 for axis in axes] for axes in inferer.mirrors if axes]
        is_mirrored = bool(mirrors)
        if not mirrors and "passes" in config["qualities"].get("default", ()):
            mirrors = get_mirror_passes(config["mirror_axes"], 2)[1:]
    settings = [is_mirrored]
    settings += [not is_mirrored] if mirrors and config["quality"] == "default" else []
    rules = find_admissible_rules(cases, Classes(labels))
    return SearchSpace(labels, bool(step.one_piece), thresholds, settings, mirrors, rules)


def _restrict_space(space: SearchSpace, user_keys: Collection[str]) -> SearchSpace:
    if not postprocessing.CLEANUP_KEYS.isdisjoint(user_keys):
        space = replace(space, rules=dict.fromkeys(space.rules, AdmissibleRules()))
    if not postprocessing.THRESHOLD_KEYS.isdisjoint(user_keys):
        space = replace(space, thresholds=space.thresholds[:1])
    if not postprocessing.MIRROR_KEYS.isdisjoint(user_keys):
        space = replace(space, mirror_settings=space.mirror_settings[:1])
    return space


def _load_recorded_cases(config: Config, record: SplitRecord) -> list[Case]:
    """Return the inspected cases that ``record`` lists. The labels of all must be present."""
    all_cases = config.bind({"split#fold": "all"})
    with tempfile.TemporaryDirectory() as directory:
        cache = Cache(Path(config.values.get("cache_dir") or directory))
        resolved, train, validation, _ = resolve_classes(all_cases, cache, all_cases["split"], None)
    cases = {case["digest"]: case for case in train + validation}
    recorded = record.train | record.validation
    if not recorded:
        raise UserError(f"{config.bundle}: has no record of its training images.")
    if missing := [name for name, digest in recorded.items() if digest not in cases]:
        heading = f"dataset_dir={config['dataset_dir']} lacks these images of the run"
        raise UserError(format_list(heading, missing))
    if Classes(resolved["labels"]).ids != Classes(config["labels"]).ids:
        raise UserError(f"dataset_dir={config['dataset_dir']} has other class ids than the run.")
    return [cases[digest] for digest in dict.fromkeys(recorded.values())]


def _log_selection(selection: Selection, values: postprocessing.Values) -> None:
    log.info("\n  ".join([selection.format_summary(), *selection.format_steps(values["labels"])]))
