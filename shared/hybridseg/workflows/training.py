"""The ``training`` command."""

import logging
import time
from pathlib import Path

from hybridseg import ranks
from hybridseg.config.config import Config
from hybridseg.config.initial_weights import InitialWeights
from hybridseg.config.ready_models import find_similar_bundles
from hybridseg.config.repetition import is_repetition
from hybridseg.config.training_setup import resolve_single_run, resolve_training
from hybridseg.config.weights_check import find_weight_conflicts
from hybridseg.data.case import Case
from hybridseg.data.splits import EACH
from hybridseg.integrity.leakage import identify_test_cases
from hybridseg.io.atomic import remove_temporary_files
from hybridseg.runs.directory import (
    RUN_DIRECTORIES,
    list_resumable_runs,
    lock_directory,
    open_cache,
    require_free_or_resumable,
)
from hybridseg.runs.layout import CACHE, list_fold_directories
from hybridseg.workflows.cross_validation import cross_validate
from hybridseg.workflows.runner import run_command
from hybridseg.workflows.selection import Selector
from hybridseg.workflows.training_job import Observer, TrainingJob

log = logging.getLogger(__name__)


def train() -> None:
    run_command("training", train_with)


def train_with(config: Config, observer: Observer | None = None) -> None:
    """Train the run in the config's ``output_dir``, or resume it."""
    start_time, total_minutes = time.monotonic(), config["max_minutes"]
    directory = config.get_required_path("output_dir", "the folder for the trained bundle")
    trains_each_fold = config["fold"] == EACH
    runs = list_fold_directories(directory) if trains_each_fold else [directory]
    ranks.run_on_rank_zero(lambda: require_free_or_resumable(directory, runs))
    initial = InitialWeights.from_config(config)
    repeats_run = is_repetition(config, initial)

    caching = open_cache(
        directory / CACHE, config.values.get("cache_dir"), lambda: list_resumable_runs(runs)
    )
    with lock_directory(directory), caching as cache:
        subdirectories = [run / name for run in (directory, *runs) for name in RUN_DIRECTORIES]
        ranks.run_on_rank_zero(lambda: remove_temporary_files(subdirectories))
        resumed_runs = list_resumable_runs(runs)
        config = resolve_single_run(config, resumed_runs)
        setup = resolve_training(config, cache, resumed_runs, initial.parent)
        _warn_of_conflicts(setup.config, initial.parent)
        if not (initial.weights or resumed_runs):
            _suggest_ready_models(setup.train)
        test = identify_test_cases(setup.test, cache)
        selector = Selector.for_training(setup.config, setup.train + setup.validation, directory)
        job = TrainingJob(setup, cache, initial, test, repeats_run, selector, observer)
        if trains_each_fold:
            cross_validate(job, directory, total_minutes, start_time)
        else:
            job.run(setup.config, directory, (setup.train, setup.validation), start_time)


def _suggest_ready_models(cases: list[Case]) -> None:
    """Name them, but do not use them: their terms and their training images would be inherited."""
    if names := find_similar_bundles(cases):
        log.info(
            f"The weights of {' and '.join(names)} learnt from images of this kind. To start from "
            f"them, run: hybridseg train {names[0]} DATA RUN --init_from {names[0]}"
        )


def _warn_of_conflicts(config: Config, parent: Path | None) -> None:
    if parent and parent != config.bundle and (keys := find_weight_conflicts(config, parent)):
        log.warning(
            f"{parent} was trained with another {keys}, which its weights must now adapt to. "
            f"To keep its settings, use --config_file {parent / 'configs/train.json'}"
        )
