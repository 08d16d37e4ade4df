"""Time hybridseg and its baselines alternately, with equal threads. See docs/performance.md."""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, product
from pathlib import Path

import torch

from benchmarks import (
    accuracy,
    accuracy_plot,
    cores,
    cotr,
    engines,
    generated,
    inference,
    large_ct,
    networks,
    nnunet,
    resnet_unet,
    scoring,
    start_up,
    training,
    training_memory,
)
from benchmarks.subjects import Subject
from hybridseg.data.layouts import LabeledDataset
from hybridseg.hardware import select_device, select_dtype

PARTS: dict[str, tuple[str, Callable[[Subject], Iterator[str]]]] = {
    "inference": (inference.EQUAL_WORK_HEADING, inference.compare_equal_work),
    "stages": (inference.STAGES_HEADING, inference.compare_stages),
    "scoring": (scoring.HEADING, scoring.compare),
    "training": (training.HEADING, training.compare),
    "start_up": (start_up.HEADING, start_up.compare),
    "cores": (cores.HEADING, cores.compare),
    "masks": (inference.SAME_GRID_HEADING, inference.compare_on_same_grid),
    "defaults": (inference.DEFAULTS_HEADING, inference.compare_defaults),
    "nnunet": (nnunet.HEADING, nnunet.compare),
    "nnunet_unmirrored": (nnunet.HEADING, partial(nnunet.compare, mirrors=False)),
    "engines": (engines.HEADING, engines.compare),
}
DEFAULT_PARTS = list(PARTS)[:5]
PER_RUN_PARTS = ("training", "start_up", "engines")


def main() -> None:
    options = _parse_options()
    flags = {name: getattr(options, name) for name in ("quality", "precision", "device")}
    device = select_device(options.device)
    print(
        f"Quality {options.quality}, {select_dtype(options.precision, device)} on {device}; "
        f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}"
    )
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if options.cotr:
            rows = cotr.compare(options.rounds, options.precision, device)
            _print_table("Work | hybridseg | Plain fp32 | Ratio | Difference", rows)
        elif options.networks is not None:
            names = options.networks or list(networks.WORKLOADS)
            _print_table(
                networks.HEADING, networks.compare(names, options.rounds, options.precision)
            )
        elif options.accuracy:
            _run_accuracy_benchmark(options)
        elif options.unet_minutes:
            dice = resnet_unet.train_and_score_unet(options.scans[0], options.unet_minutes, scratch)
            print(f"ResNet-34 U-Net: Dice {dice:.4f}")
        elif options.large or (options.scans and not options.run):
            _run_memory_benchmark(options, flags, scratch)
        else:
            requested = list(zip(options.run, options.scans, strict=True))
            pairs = requested or generated.generate_runs(scratch, options.device)
            common_arguments = options.count, scratch, options.rounds, flags
            _run_parts(
                options.parts,
                [Subject(r.resolve(), d.resolve(), *common_arguments) for r, d in pairs],
            )


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tools/benchmark", description=__doc__)
    add = parser.add_argument
    add("--run", type=Path, nargs="+", default=[], help="runs; by default, one of each bundle")
    add("--scans", type=Path, nargs="+", default=[], help="for each run, labelled scans or photos")
    add(
        "--parts",
        choices=PARTS,
        nargs="+",
        default=DEFAULT_PARTS,
        help=f"by default {' '.join(DEFAULT_PARTS)}",
    )
    add("--count", type=int, default=8, help="images of each data set")
    add("--rounds", type=int, default=3)
    add("--quality", default="default")
    add("--precision", default="auto", help="ours; the peers keep their own")
    add("--device", default="auto")
    add("--cotr", action="store_true", help="only CoTr's sampling, and one window")
    add("--networks", choices=networks.WORKLOADS, nargs="*", help="only networks, on a CPU")
    add("--large", action="store_true", help="only the way back to a CT's grid, or a long CT")
    add("--unet_minutes", type=float, help="only train and score a ResNet-34 U-Net on --scans")
    add("--accuracy", type=Path, metavar="OUT", help="only Dice against minutes, on each --scans")
    add("--minutes", type=float, nargs="*", default=[2.5, 5], help="auto_segmentation's budgets")
    add("--peers", choices=accuracy.PEERS, nargs="*", default=accuracy.PEERS[:3])
    add("--peer_minutes", type=float, nargs="+", default=[5])
    options = parser.parse_args()
    if options.run and len(options.run) != len(options.scans):
        parser.error("each --run needs its --scans")
    if (options.large or options.unet_minutes) and not options.scans:
        parser.error("--large and --unet_minutes need --scans")
    return options


def _print_table(heading: str, rows: Iterable[str]) -> None:
    print(f"\n| {heading} |\n|{'---|' * (heading.count('|') + 1)}", flush=True)
    for row in rows:
        print(f"| {row} |", flush=True)


def _run_parts(names: list[str], subjects: list[Subject]) -> None:
    first_per_run = [
        s for s in subjects if s is next(other for other in subjects if other.run == s.run)
    ]
    for name in names:
        (heading, compare), selected = (
            PARTS[name],
            first_per_run if name in PER_RUN_PARTS else subjects,
        )
        rows = (f"{subject.title} | {row}" for subject in selected for row in compare(subject))
        _print_table(f"{name} | {heading}", rows)


def _run_accuracy_benchmark(options: argparse.Namespace) -> None:
    budgets = [*product([accuracy.AUTO], options.minutes)]
    budgets += product(options.peers, options.peer_minutes)
    directory = options.accuracy.resolve()
    tables = (
        accuracy.measure_accuracy(data.resolve(), budgets, directory, options.device)
        for data in options.scans
    )
    _print_table(accuracy.HEADING, chain.from_iterable(tables))
    accuracy_plot.draw_results(accuracy.read_results(directory), directory / "accuracy.png")


def _run_memory_benchmark(
    options: argparse.Namespace, flags: dict[str, str], scratch: Path
) -> None:
    cases = LabeledDataset(options.scans[0], image_kind="volume").get_cases("train")[
        : options.count
    ]
    if not options.large:
        peaks = training_memory.measure_peaks(cases, scratch).items()
        _print_table("Training scans | Peak memory", (f"{n} | {peak:.2f} GB" for n, peak in peaks))
    elif options.run:
        rows = large_ct.measure_long_scans(options.run[0], cases[0], scratch, flags)
        _print_table("Slices | Time | Peak memory", rows)
    else:
        rows = large_ct.compare_restoring(cases[0], scratch, options.rounds)
        _print_table(
            "Scores at | hybridseg | Invertd and argmax | Ratio | Voxels that differ", rows
        )


if __name__ == "__main__":
    main()
