"""The peak memory of training as a function of the case count."""

from functools import partial
from pathlib import Path

from benchmarks.subjects import copy_files
from benchmarks.workers import CHECKOUT, Worker, run_bundle_command
from hybridseg.data.case import Case

COPIES, STEPS = 10, 200


def measure_peaks(cases: list[Case], scratch: Path) -> dict[int, float]:
    """Return the peak gigabytes of a short ``nnwnet_3d`` training, by case count."""
    gigabytes = {}
    for copy_count in (1, COPIES):
        data = scratch / str(copy_count)
        for key in ("image", "label"):
            for index, path in enumerate(
                copy_files([c[key] for c in cases] * copy_count, data / f"{key}s")
            ):
                with path.open("ab") as file:  # gzip ignores trailing bytes; the digests differ.
                    file.write(bytes(index // len(cases)))
        flags = {"epochs": 1, "steps_per_epoch": STEPS, "fold": "all", "dataset_dir": data}
        bundle = CHECKOUT / "bundles/nnwnet_3d"
        with Worker() as worker:
            worker.time_task(
                partial(run_bundle_command, "training", bundle, output_dir=data / "run", **flags)
            )
            gigabytes[copy_count * len(cases)] = worker.get_peak_gigabytes()
    return gigabytes
