"""File-to-file inference against stock MONAI, through each of hybridseg's interfaces."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from pydoc import locate
from statistics import fmean, median

import numpy as np

from benchmarks.pipelines import STAGES, HybridsegPipeline, Pipeline, get_mask_path, time_stages
from benchmarks.server import start_label_server
from benchmarks.stock import StockNetworkOnly, StockVolumes, select_stock_pipeline
from benchmarks.subjects import Flags, Subject
from benchmarks.workers import Worker, measure_seconds, run_bundle_command
from hybridseg import Segmenter
from hybridseg.data.classes import Classes
from hybridseg.metrics.accumulator import MetricAccumulator
from hybridseg.transforms.load import LoadCased
from hybridseg.transforms.load_masks import load_mask

DICE_HEADING = "Dice, ours and stock"
EQUAL_WORK_HEADING = (
    f"hybridseg | Stock | Runner | Python call | MONAI Label | Equal voxels | {DICE_HEADING}"
)
STAGES_HEADING = " | ".join(stage.capitalize() for stage in ("load", *STAGES))
SAME_GRID_HEADING = f"Equal voxels | {DICE_HEADING}"
DEFAULTS_HEADING = (
    f"hybridseg | Stock | Ratio | Equal voxels | {DICE_HEADING} | Ratio with eight mirrors"
)


def compare_equal_work(subject: Subject) -> Iterator[str]:
    """Yield a row for equal work. ``Segmenter`` and the server are timed without model loading."""
    flags = subject.full_inference_flags
    with start_label_server(subject) as request_masks:
        interfaces: list[Callable[[], float]] = [
            partial(_time_segmenter, subject, flags),
            request_masks,
        ]
        cells, (runner, *calls), stock, directories = _time_against_baseline(
            subject, flags, flags, interfaces
        )
    loaded = sum(stock[stage] for stage in STAGES)
    ratios = [(loaded + stock["load"]) / runner, *(loaded / seconds for seconds in calls)]
    speedups = " | ".join(f"{ratio:.1f}x" for ratio in ratios)
    yield f"{cells} | {speedups} | {compare_masks(subject, directories)}"


def time_loaded_models(subject: Subject) -> tuple[float, float]:
    """Return the seconds per case of a loaded `Segmenter` and of the peer, after one warm-up."""
    flags, seconds = subject.full_inference_flags, []
    segment, stock = (
        Segmenter(subject.run, **flags),
        select_stock_pipeline(subject.settings)(subject.run, flags),
    )

    def segment_with_stock(image: Path, save_to: Path) -> None:
        case = {"image": image, "target": save_to}
        for stage in STAGES:
            getattr(stock, stage)(case)

    for function in (segment, segment_with_stock):
        masks = [get_mask_path(image, subject.create_directory()) for image in subject.images]
        pairs = zip(subject.images, masks, strict=True)
        calls = [partial(function, image, save_to=mask) for image, mask in pairs]
        calls[0]()
        seconds.append(median(map(measure_seconds, calls)))
    return seconds[0], seconds[1]


def compare_stages(subject: Subject) -> Iterator[str]:
    stage_seconds, stock = (
        _time_pipeline(subject, pipeline_class)[0]
        for pipeline_class in (HybridsegPipeline, select_stock_pipeline(subject.settings))
    )
    yield " | ".join(
        f"{1000 * stage_seconds[stage]:.0f} / {1000 * stock[stage]:.0f}" for stage in stage_seconds
    )


def compare_on_same_grid(subject: Subject) -> Iterator[str]:
    yield compare_masks(
        subject,
        [
            _time_pipeline(subject, pipeline_class)[1]
            for pipeline_class in (HybridsegPipeline, StockNetworkOnly)
        ],
    )


def compare_defaults(subject: Subject) -> Iterator[str]:
    """Yield a row for a 3D network. A run mirrors its trained axes; the papers mirror all."""
    if len(subject.settings["patch_size"]) == 3:
        paper = subject.flags | {"quality": "paper"}
        cells, (seconds,), stock, directories = _time_against_baseline(
            subject, subject.flags, paper
        )
        first = replace(subject, count=1)
        eight_mirror_seconds = _time_pipeline(
            first, StockVolumes, paper | {"mirror_axes": [0, 1, 2]}
        )[0]
        paths = {"dataset_dir": first.images[0], "output_dir": first.create_directory()}
        with Worker() as worker:
            worker.run_task(partial(_import_modules, subject))
            hybridseg_task = partial(
                run_bundle_command, "inference", subject.run, **paths, **subject.flags
            )
            ratio = sum(eight_mirror_seconds.values()) / worker.time_task(hybridseg_task)
        agreement = compare_masks(subject, directories)
        yield f"{cells} | {sum(stock.values()) / seconds:.1f}x | {agreement} | {ratio:.0f}x"


def _time_pipeline(
    subject: Subject, pipeline_class: type[Pipeline], flags: Flags | None = None
) -> tuple[dict[str, float], Path]:
    flags, directory = flags or subject.full_inference_flags, subject.create_directory()
    with Worker() as worker:
        worker.run_task(partial(_import_modules, subject))
        task = partial(time_stages, pipeline_class, subject.run, flags, subject.images, directory)
        return worker.run_task(task), directory


def _time_against_baseline(
    subject: Subject,
    hybridseg_flags: Flags,
    stock_flags: Flags,
    timers: Sequence[Callable[[], float]] = (),
) -> tuple[str, list[float], dict[str, float], list[Path]]:
    """Return the cells, hybridseg's seconds per case, stock's by stage, and the directories.

    hybridseg's seconds are those of the runner, and then of each of the `timers`. All take turns.
    """
    directories, images = [subject.create_directory(), subject.create_directory()], subject.images
    paths = {"dataset_dir": images[0].parent, "output_dir": directories[0]}
    hybridseg_task = partial(
        run_bundle_command, "inference", subject.run, **paths, **hybridseg_flags
    )
    pipeline_class = select_stock_pipeline(subject.settings)
    stock_task = partial(
        time_stages, pipeline_class, subject.run, stock_flags, images, directories[1]
    )
    with Worker() as first, Worker() as second, Worker() as third:
        for worker in (first, second):
            worker.run_task(partial(_import_modules, subject))
        timings = [
            (
                first.time_task(hybridseg_task),
                second.run_task(stock_task),
                *map(third.run_task, timers),
            )
            for _ in range(subject.rounds)
        ]
        runner, stages, *others = zip(*timings, strict=True)
        seconds = [median(times) / len(images) for times in (runner, *others)]
        stock = {stage: median(times[stage] for times in stages) for stage in stages[0]}
        cells = (
            f"{total:.3g} s, {worker.get_peak_gigabytes():.1f} GB"
            for total, worker in ((seconds[0], first), (sum(stock.values()), second))
        )
        return " | ".join(cells), seconds, stock, directories


def _import_modules(subject: Subject) -> None:
    """Import the subject's modules beforehand, as start-up is measured separately."""
    for target in (subject.settings["network_def"], subject.settings["inference"]):
        locate(target["_target_"])


@cache
def _load_segmenter(run: Path, flags_json: str) -> Segmenter:
    return Segmenter(run, **json.loads(flags_json))


def _time_segmenter(subject: Subject, flags: Flags) -> float:
    segment, directory = _load_segmenter(subject.run, json.dumps(flags)), subject.create_directory()
    calls = (partial(segment, i, save_to=get_mask_path(i, directory)) for i in subject.images)
    return sum(map(measure_seconds, calls))


def compare_masks(subject: Subject, directories: Sequence[Path]) -> str:
    """Return the fraction of equal voxels in two directories' masks, and each one's mean Dice."""
    classes, load = Classes(subject.settings["labels"]), LoadCased(None, subject.pairs)
    accumulators, equal = (
        [MetricAccumulator(classes.names, distances=False) for _ in directories],
        [],
    )
    for case, image in zip(map(load, subject.cases), subject.images, strict=True):
        masks = [load_mask(get_mask_path(image, directory), case) for directory in directories]
        equal.append(np.mean(masks[0] == masks[1]))
        for accumulator, mask in zip(accumulators, masks, strict=True):
            pred, label = (classes.to_indices(values, image) for values in (mask, case["label"]))
            accumulator.add(case["id"], pred, label, case.get("region"))
    scores = (f"{accumulator.summarize()['mean']['dice']:.4f}" for accumulator in accumulators)
    return f"{fmean(equal):.3%} | {', '.join(scores)}"
