"""Training every fold, and joining the runs into one bundle."""

import logging
import time
from dataclasses import replace
from pathlib import Path

from hybridseg import ranks
from hybridseg.data.case import Case
from hybridseg.data.split_record import SplitRecord, index_digests
from hybridseg.data.splits import EACH, split_by_patient
from hybridseg.errors import format_list
from hybridseg.io.weights import load_tensors, save_state
from hybridseg.metrics.accumulator import average_scores
from hybridseg.networks.ensemble import Ensemble
from hybridseg.runs.bundle import Record, RunBundle, get_validation_scores
from hybridseg.runs.directory import lock_directory
from hybridseg.runs.layout import WEIGHTS, list_fold_directories
from hybridseg.training.trainer import SCORE
from hybridseg.workflows.selection import Selector
from hybridseg.workflows.training_job import TrainingJob

log = logging.getLogger(__name__)

TARGET = f"{Ensemble.__module__}.{Ensemble.__name__}"


def cross_validate(
    job: TrainingJob, directory: Path, total_minutes: float | None, start_time: float
) -> None:
    """Train each fold as a run below ``directory``, which itself becomes their ensemble."""
    cases, fold_directories = (
        job.setup.train + job.setup.validation,
        list_fold_directories(directory),
    )
    partitions = [split_by_patient(cases, fold) for fold in range(len(fold_directories))]
    runs, records = [], []
    for fold, fold_directory in enumerate(fold_directories):
        log.info(f"Fold {fold}")
        config = job.setup.config.with_values(fold=fold)
        with lock_directory(fold_directory):
            run, selected_epoch = job.run(config, fold_directory, partitions[fold], start_time)
        start_time = time.monotonic()
        runs.append(run)
        records.append(selected_epoch)
    ranks.run_on_rank_zero(
        lambda: _join_folds(directory, cases, total_minutes, runs, records, job.selector)
    )


def _join_folds(
    directory: Path,
    cases: list[Case],
    minutes: float | None,
    runs: list[RunBundle],
    records: list[Record],
    selector: Selector | None,
) -> None:
    first = runs[0]
    network = {"_target_": TARGET, "member": first.values["network_def"], "count": len(runs)}
    values = first.values | {"fold": EACH, "max_minutes": minutes, "network_def": network}
    used = {d for run in runs for d in (*run.split.train.values(), *run.split.validation.values())}
    split = SplitRecord(
        train=index_digests([case for case in cases if case["digest"] in used]),
        inherited=first.split.inherited,
        test=first.split.test,
        held_out_by={d: n for n, run in enumerate(runs) for d in run.split.validation.values()},
        hashes={d: value for run in runs for d, value in run.split.hashes.items()},
        patients={d: value for run in runs for d, value in run.split.patients.items()},
    )
    if unscored := [
        name for name, digest in split.train.items() if digest not in split.held_out_by
    ]:
        log.warning(
            format_list("No fold held these out, so they are not cross-validated", unscored)
        )
    unlearnt = [name for name in first.unlearnt if all(name in run.unlearnt for run in runs)]
    ensemble = replace(first, directory=directory, values=values, split=split, unlearnt=unlearnt)
    ensemble.create()
    weights = {
        f"members.{fold}.{name}": tensor
        for fold, run in enumerate(runs)
        for name, tensor in load_tensors(run.directory / WEIGHTS).items()
    }
    save_state(directory / WEIGHTS, weights, split.serialize_for_weights())
    means = average_scores({**get_validation_scores(record)} for record in records)
    scores = get_validation_scores({name: mean for name, mean in means.items() if mean is not None})
    if selector:
        selector.finish(values)
    ensemble.describe_ensemble(records, scores)
    dice = f"Cross-validated Dice is {scores[SCORE]:.4f}. " if SCORE in scores else ""
    log.info(f"{dice}The ensemble of all folds is {directory}")
