"""Check every bundle on a GPU, with generated data and no download. See docs/devices.md."""

import argparse
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import cotr, generated, inference, training
from benchmarks.subjects import Subject
from benchmarks.workers import CHECKOUT, run_bundle_command, run_in_subprocess
from hybridseg import Segmenter
from hybridseg.hardware import select_device, select_dtype
from hybridseg.io.json_file import read_json
from hybridseg.io.weights import load_tensors
from hybridseg.resources import count_cores
from hybridseg.runs.layout import CHECKPOINT
from hybridseg.training.schedule import WarmupPolySchedule

CHECK_HEADING = "Bundle | Steps | Dice | Equal to the CPU's mask: fp32 | bf16 | fp16"
TIMING_HEADING = "Bundle | Training batch | hybridseg | Stock | Ratio | Small image | Large image"
# The fraction of voxels in which a mask must equal the CPU's fp32 mask.
MIN_AGREEMENT = {"fp32": 0.999, "bf16": 0.99, "fp16": 0.99}
MIN_DICE = 0.5
CORES_PER_JOB = 2
PLANNED_MINUTES = 20  # Sets the networks' sizes. --steps ends each training long before it.
TIMED_SECONDS = 1.5


def check_bundle(name: str, directory: Path, options: argparse.Namespace) -> str:
    """Train with an interruption, resume, score, and compare masks. Return the table's cells."""
    torch.set_num_threads(CORES_PER_JOB)
    data, _ = generated.write_small_and_large(name, directory)
    bundle, run = CHECKOUT / "bundles" / name, directory / name
    flags = {"dataset_dir": data, "device": options.device, "precision": options.precision}
    length = {"epochs": 1, "steps_per_epoch": options.steps, "max_minutes": PLANNED_MINUTES}
    length |= generated.get_offline_flags(bundle)
    train = partial(run_bundle_command, "training", bundle, output_dir=run, **flags, **length)
    with (
        suppress(KeyboardInterrupt),
        patch.object(WarmupPolySchedule, "__call__", _interrupt_halfway()),
    ):
        train()
    saved_step = _read_step(run)
    train()
    if not 0 < saved_step < _read_step(run) == options.steps:
        raise AssertionError(f"saved at step {saved_step}, and resumed to {_read_step(run)}")

    run_bundle_command("evaluation", run, output_dir=directory / "scores", **flags)
    if (dice := read_json(directory / "scores/metrics.json")["mean"]["dice"]) < MIN_DICE:
        raise AssertionError(f"Dice is {dice:.3f}, below {MIN_DICE}")
    image = min((data / "images").iterdir())
    expected = Segmenter(run, device="cpu", precision="fp32", quality="fast")(image)
    cells = [f"{saved_step} + {options.steps - saved_step}", f"{dice:.3f}"]
    for precision, minimum in MIN_AGREEMENT.items():
        mask = Segmenter(run, device=options.device, precision=precision, quality="fast")(image)
        if (agreement := np.mean(mask == expected)) < minimum:
            raise AssertionError(f"in {precision}, only {agreement:.3%} of the voxels are equal")
        cells.append(f"{agreement:.3%}")
    return " | ".join(cells)


def _interrupt_halfway() -> Callable[[WarmupPolySchedule, float], float]:
    """Return a schedule method that sends this process one SIGTERM, as a job scheduler would."""
    get_factor, signals = WarmupPolySchedule.__call__, [signal.SIGTERM]

    def interrupt(schedule: WarmupPolySchedule, progress: float) -> float:
        if progress >= 0.5 and signals:
            signal.raise_signal(signals.pop())
        return get_factor(schedule, progress)

    return interrupt


def _read_step(run: Path) -> int:
    return load_tensors(run / CHECKPOINT)["trainer"]["step"]


def time_bundle(name: str, directory: Path, options: argparse.Namespace) -> str:
    """Time training and inference against stock MONAI with AMP. Return the table's cells."""
    flags = {"quality": "default", "precision": options.precision, "device": options.device}
    small, large = (
        Subject(directory / name, data, count, directory, 1, flags)
        for data, count in zip(generated.get_directories(name, directory), (6, 1), strict=True)
    )
    hybridseg_rate, stock_rate = (
        training.measure_rate(small, build, TIMED_SECONDS)[0]
        for build in (training.build_hybridseg_trainer, training.build_stock_trainer)
    )
    cells = [training.describe_batch(small), f"{hybridseg_rate:.0f}/s", f"{stock_rate:.0f}/s"]
    cells.append(f"{hybridseg_rate / stock_rate:.1f}x")
    for subject in (small, large):
        hybridseg_seconds, stock_seconds = inference.time_loaded_models(subject)
        cells.append(f"{hybridseg_seconds:.3g} s, {stock_seconds / hybridseg_seconds:.1f}x")
    return " | ".join(cells)


def _report_failure(function: Callable[..., str], name: str, *arguments: Any) -> str | None:
    try:
        return f"{name} | {function(name, *arguments)}"
    except Exception:
        print(f"{name} failed:\n{traceback.format_exc()}", file=sys.__stderr__, flush=True)
        return None


def _time_bundles(root: Path, names: list[str], options: argparse.Namespace) -> list[str | None]:
    return [_report_failure(time_bundle, name, root / name, options) for name in names]


def _generate_lines(root: Path, options: argparse.Namespace) -> Iterator[str | None]:
    """Yield the lines of the report, and None for each failure."""

    def check(name: str) -> str | None:
        return run_in_subprocess(_report_failure, check_bundle, name, root / name, options)

    with ThreadPoolExecutor(options.jobs) as pool:
        rows = dict(zip(options.bundles, pool.map(check, options.bundles), strict=True))
    yield from (CHECK_HEADING, *rows.values())
    if options.timing:
        yield f"\n{TIMING_HEADING}"
        yield from run_in_subprocess(
            _time_bundles, root, [name for name in rows if rows[name]], options
        )
        fast, plain = cotr.time_window(options.precision, select_device(options.device))
        yield f"\nA CoTr window of 48×192×192: {1000 * fast:.1f} ms; plain, {1000 * plain:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser("tools/check_gpu", description=__doc__)
    add = parser.add_argument
    add("--bundles", nargs="+", choices=generated.IMAGES, default=list(generated.IMAGES))
    add("--device", default="cuda")
    add("--precision", default="auto", help="of training; masks are compared in all three")
    add("--steps", type=int, default=160, help="of each training")
    add("--jobs", type=int, default=max(1, count_cores() // CORES_PER_JOB), help="bundles at once")
    add("--timing", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    device = select_device(options.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{name}, {select_dtype(options.precision, device)}, torch {torch.__version__}\n")
    failure_count = 0
    with tempfile.TemporaryDirectory() as root:
        for line in _generate_lines(Path(root), options):
            failure_count += line is None
            print(line or "FAILED", flush=True)
    sys.exit(f"{failure_count} checks failed." if failure_count else 0)


if __name__ == "__main__":
    main()
