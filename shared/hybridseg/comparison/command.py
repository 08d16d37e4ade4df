"""The ``compare`` command."""

import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hybridseg.comparison.candidates import Candidate, require_distinct
from hybridseg.comparison.measures import Costs, get_training_length, score_run
from hybridseg.comparison.paper_tables import PaperTable, find_table
from hybridseg.comparison.pipeline import RUNS, Comparison
from hybridseg.config.options import PATHS
from hybridseg.data.cache import compute_file_digest
from hybridseg.errors import DivergenceError, UserError, format_list
from hybridseg.hardware import is_out_of_memory
from hybridseg.inference.mask_manifest import DIRECTORY
from hybridseg.io.atomic import remove_temporary_files, write_json
from hybridseg.io.json_file import read_json
from hybridseg.metrics.paired import Result
from hybridseg.reports import comparison
from hybridseg.runs.checkpoints import require_same_settings
from hybridseg.runs.directory import lock_directory
from hybridseg.runs.layout import PLAN
from hybridseg.workflows.training import train_with

log = logging.getLogger(__name__)

SETTINGS = Path(DIRECTORY) / "comparison.json"
SCORES = "scores"
MACHINE_FLAGS = ("device", "precision")


def compare(
    networks: Sequence[str] = (),
    bundle: str | None = None,
    table: str | None = None,
    rows: Sequence[str] = (),
    **flags: Any,
) -> Path:
    """Train and score networks under one pipeline, or resume that. Returns the report's path.

    Args:
        networks: see ``Candidate.parse``. By default, the ``DEFAULT_NETWORKS`` that fit the data.
        bundle: the bundle whose pipeline they use. By default, the table's, or else nnWNet's.
        table: the name of a paper's table, such as ``cotr.ablation``. Its rows precede
            ``networks``, and the report shows the paper's figures.
        rows: the names of the table's rows to run. By default, all that are not absent.
        flags: its training flags, and ``embed_burned_in``. Each network gets the budget.
    """
    if not isinstance(embed_burned_in := flags.pop("embed_burned_in", False), bool):
        raise UserError(f"--embed_burned_in must be True or False, not {embed_burned_in}.")
    if rows and table is None:
        raise UserError("--rows selects rows of a paper's table, so it needs --table.")
    paper = None if table is None else find_table(table)
    candidates = list(map(Candidate.parse, networks))
    if paper:
        paper.require_other_names(candidates)
        candidates, bundle = paper.build_candidates(rows) + candidates, bundle or paper.bundle
    require_distinct(candidates)
    pipeline = Comparison(bundle, flags, paper.flags if paper else {})
    directory, flags = pipeline.directory, pipeline.default_flags | flags
    settings = {key: flags[key] for key in flags.keys() - {*PATHS, *MACHINE_FLAGS}}
    plan = flags.get("plan") and compute_file_digest(Path(flags["plan"]).expanduser())
    settings = json.loads(json.dumps(settings | {"bundle": pipeline.bundle.name, "plan": plan}))
    with lock_directory(directory, Path(DIRECTORY)):
        _require_free_or_resumable(directory, settings)
        remove_temporary_files([directory, directory / DIRECTORY])
        with pipeline.resolve(candidates) as sizes:
            write_json(directory / SETTINGS, settings)
            pipeline.save_plan()
            failures = _train_candidates(pipeline, sizes)
        trained = {e: size for e, size in sizes.items() if e.name not in failures}
        failed = [f"{name}: {reason}" for name, reason in failures.items()]
        if trained:
            _write_report(pipeline, trained, failed, embed_burned_in, paper)
    if failed:
        raise UserError(format_list("These networks could not be trained", failed))
    return directory / comparison.REPORT


def _require_free_or_resumable(directory: Path, settings: dict[str, Any]) -> None:
    comparison.get_manifest(directory).require_owned(comparison.OUTPUTS)
    if not (directory / SETTINGS).is_file():
        if existing := [name for name in (PLAN, RUNS, SCORES) if (directory / name).exists()]:
            raise UserError(
                f"{directory}: already holds {', '.join(existing)}, and no comparison to resume. "
                "Choose a new --output_dir."
            )
        return
    require_same_settings(
        read_json(directory / SETTINGS), settings, f"{directory} holds a comparison"
    )


def _train_candidates(pipeline: Comparison, sizes: dict[Candidate, Costs]) -> dict[str, str]:
    """Train each network, and return the failure reasons by name.

    Only divergence and out-of-memory errors let the remaining networks continue.
    """
    failures = {}
    for number, candidate in enumerate(sizes, 1):
        log.info(f"\nNetwork {number} of {len(sizes)}: {candidate.name}")
        try:
            train_with(pipeline.build_config(candidate))
        except Exception as error:
            if not isinstance(error, DivergenceError) and not is_out_of_memory(error):
                raise
            failures[candidate.name] = (
                str(error) if isinstance(error, DivergenceError) else "It ran out of memory."
            )
            log.warning(failures[candidate.name])
    return failures


def _write_report(
    pipeline: Comparison,
    sizes: dict[Candidate, Costs],
    failures: list[str],
    embed_burned_in: bool,
    paper: PaperTable | None,
) -> None:
    """Score all networks in one process, so that their times come from the same machine."""
    directory, results, costs = pipeline.directory, dict[str, Result](), dict[str, Costs]()
    flags = {
        key: pipeline.flags[key] for key in pipeline.flags.keys() & {"dataset_dir", *MACHINE_FLAGS}
    }
    flags["embed_burned_in"] = embed_burned_in
    summaries = {}
    with tempfile.TemporaryDirectory(dir=directory / DIRECTORY) as scratch:
        gallery = comparison.Gallery(Path(scratch), embed_burned_in)
        log.info("")
        for candidate, size in sizes.items():
            log.info(candidate.name)
            run, output_flags = (
                pipeline.get_run_directory(candidate),
                {"output_dir": directory / SCORES / candidate.directory},
            )
            results[candidate.name], speed, summary = score_run(
                candidate.name, run, flags | output_flags, gallery
            )
            summaries[candidate.name] = summary
            variant = {"variant": summary["network"]["variant"]}
            costs[candidate.name] = size | get_training_length(run) | speed | variant
        facts = pipeline.describe_settings(sizes) | {
            key: summary[key] for key in ("cases", "distance_unit", "scope")
        }
        facts |= {"paper": paper.describe_results(summaries)} if paper else {}
        log.info(comparison.write(directory, results, costs, facts, gallery, failures))
    log.info(f"The report is {directory / comparison.REPORT}")
