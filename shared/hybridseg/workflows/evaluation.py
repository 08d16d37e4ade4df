"""The ``evaluation`` command."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hybridseg import ranks
from hybridseg.config.config import Config
from hybridseg.config.evaluation_setup import align_labels_with_network
from hybridseg.config.stored_masks import use_stored_masks
from hybridseg.config.trained_network import load_trained_network
from hybridseg.config.variant import summarize_network
from hybridseg.data.case import Case
from hybridseg.data.inputs import REPORT
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.pairs import Pairs
from hybridseg.data.predictions import STATE_DIRECTORY
from hybridseg.data.split_record import SplitRecord
from hybridseg.errors import UserError, format_list
from hybridseg.inference.evaluator import CaseEvaluator
from hybridseg.inference.selection import Selection
from hybridseg.integrity.leakage_filter import LeakageFilter
from hybridseg.io.atomic import remove_temporary_files
from hybridseg.reports import evaluation
from hybridseg.runs.directory import lock_directory
from hybridseg.runs.layout import WEIGHTS
from hybridseg.runs.metadata import get_model_warnings, get_unlearnt_classes
from hybridseg.training.outcome import TrainingOutcome
from hybridseg.workflows.runner import run_command

log = logging.getLogger(__name__)

SELECTION_BIAS = "The postprocessing was selected on such cases, so their scores are optimistic."

Summary = dict[str, Any]
Steps = Sequence[Callable[[Case], None]]


def evaluate() -> None:
    run_command("evaluation", _evaluate)


def evaluate_with(config: Config, *steps: Callable[[Case], None]) -> Summary:
    """Evaluate for a program, whose ``steps`` see each scored case. Return ``metrics.json``."""
    summary, failures = _write_scores(config, steps)
    _require_no_failures(failures)
    return summary


def _evaluate(config: Config) -> None:
    summary, failures = _write_scores(config, ())
    if summary:
        log.info(" ".join([f"Scored {summary['cases']} cases.", *summary["scope"]]))
        for key, title in (("mean", "Mean of cases"), ("pooled", "Pooled pixels")):
            defined = (f"{name} {v:.4f}" for name, v in summary[key].items() if v is not None)
            log.info(f"{title}: {', '.join(defined)}")
        if agreement := summary["cardiac_function"].get("lv_ef_percent"):
            log.info(
                f"Left ejection fraction: {agreement['mean_absolute_difference']:.2f} points from "
                f"the labels' on average, with a bias of {agreement['bias']:.2f}, in "
                f"{agreement['cases']} cines."
            )
        log.info(f"The report is {Path(config['output_dir']) / REPORT}")
    _require_no_failures(failures)


def _require_no_failures(failures: list[UserError]) -> None:
    if failures:
        raise UserError(format_list("These cases could not be scored", failures))


def _write_scores(config: Config, steps: Steps) -> tuple[Summary, list[UserError]]:
    cases = config["dataset#data"]
    directory = config.get_required_path("output_dir", "the folder for the scores")
    with lock_directory(directory, Path(STATE_DIRECTORY)):
        ranks.run_on_rank_zero(
            lambda: remove_temporary_files([directory, directory / STATE_DIRECTORY])
        )
        return _score_cases(config, cases, directory, steps)


def _score_cases(
    config: Config, cases: list[Case], directory: Path, steps: Steps
) -> tuple[Summary, list[UserError]]:
    dataset: LabeledDataset = config["labeled_dataset"]
    scope = ["The data set's test part."] if "test" in dataset.parts else []
    evaluation.get_manifest(directory).require_owned(evaluation.OUTPUTS)
    if config["pred_dir"] is None:
        config, label_warnings = align_labels_with_network(config, cases)
        network, exempt = summarize_network(config.values, load_trained_network(config)), None
        log.info(f"The network is {network}.")
        scope += [*label_warnings, *_describe_weights(config)]
    else:
        config, exempt, label_warnings = use_stored_masks(config, cases)
        network = None
        scope += [*label_warnings, "Existing masks were scored, so there is no AUC."]
    scope += Pairs(config.values.get("pairs")).format_sentences()

    evaluator: CaseEvaluator = config["evaluator"]
    report = evaluation.EvaluationReport(
        config["embed_burned_in"], network and network._asdict(), config["scoring"].classes
    )
    leakage_filter = _build_leakage_filter(config, cases, dataset, exempt)
    evaluator.run_with_progress("Scoring", leakage_filter, [report.add, *steps])
    leakage_filter.counts = sum(ranks.all_gather(leakage_filter.counts), Counter[str]())
    for other in ranks.all_gather(report)[1:]:
        report.extend(other)

    accumulator, failures = config["scoring"].accumulator, evaluator.failures
    if not accumulator.rows and not failures:
        raise UserError(
            f"{config['dataset_dir']}: training has seen all of these images or their patients, so "
            "scores would be inflated. Use other images, --patient_id_regex if the patients are "
            "others, or --subset all to score them anyway."
        )
    if not accumulator.rows:
        return {}, failures
    scope += leakage_filter.format_sentences()
    selection = Selection.from_metadata(config.metadata)
    if network and selection and selection.case_count and selection.has_changes:
        scope += [SELECTION_BIAS] if leakage_filter.includes_held_out_cases() else []
    if absent := accumulator.get_absent_classes():
        scope.append(f"No label or mask has these, so they have no Dice: {', '.join(absent)}.")
    summary = ranks.run_on_rank_zero(lambda: report.write(directory, accumulator, scope, failures))
    if case_warnings := report.case_warnings.format_lines():
        log.warning(format_list("Check these", case_warnings))
    return summary, failures


def _describe_weights(config: Config) -> list[str]:
    score = TrainingOutcome.from_metadata(config.metadata).format_score()
    unlearnt = ", ".join(get_unlearnt_classes(config.metadata))
    class_warnings = [f"The weights never learnt {unlearnt}."] if unlearnt else []
    return [*get_model_warnings(config.metadata), score, *class_warnings]


def _build_leakage_filter(
    config: Config, cases: list[Case], dataset: LabeledDataset, exempt: Collection[str] | None
) -> LeakageFilter:
    record = SplitRecord.load(bundle := Path(config["bundle_root"]))
    with suppress(UserError):  # --pred_dir needs no weights, and a network reports bad ones.
        record = record.inherit(SplitRecord.from_weights(bundle / WEIGHTS))
    leakage_filter = LeakageFilter(record, config["subset"] == "all", exempt)
    is_stored_regex = "patient_id_regex" not in config.overridden
    leakage_filter.match_patients(
        cases, dataset, config.values["patient_id_regex"], is_stored_regex
    )
    return leakage_filter
