"""The speed of two cores against one, beside what two separate processes reach."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import training
from benchmarks.subjects import Subject
from benchmarks.workers import Worker, measure_seconds, run_bundle_command

HEADING = "Inference | Two processes | Training | Two processes"

Measurement = Callable[[Subject, int], float]


def compare(subject: Subject) -> Iterator[str]:
    """Yield a row of speeds, as multiples of that of one process with one thread."""
    images = subject.images[0].parent
    with Worker() as first, Worker() as second:
        cells = [
            f"{ratio:.2f}x"
            for measure in (partial(_measure_inference_rate, images), _measure_training_rate)
            for ratio in _measure_scaling(measure, subject, [first, second])
        ]
    yield " | ".join(cells)


def _measure_scaling(measure: Measurement, subject: Subject, workers: list[Worker]) -> list[float]:
    """Return the ratios of two threads, and of both `workers` at once."""

    def measure_total_rate(worker_count: int, thread_count: int) -> float:
        task = partial(measure, subject, thread_count)
        with ThreadPoolExecutor(worker_count) as pool:
            return sum(pool.map(lambda worker: worker.run_task(task), workers[:worker_count]))

    measure_total_rate(2, 1)  # The first call includes imports.
    rounds = [
        [measure_total_rate(*counts) for counts in ((1, 2), (1, 1), (2, 1))]
        for _ in range(subject.rounds)
    ]
    threads, single, processes = map(median, zip(*rounds, strict=True))
    return [threads / single, processes / single]


def _measure_inference_rate(images: Path, subject: Subject, thread_count: int) -> float:
    torch.set_num_threads(thread_count)
    flags = subject.flags | {"dataset_dir": images, "output_dir": subject.create_directory()}
    return 1 / measure_seconds(partial(run_bundle_command, "inference", subject.run, **flags))


def _measure_training_rate(subject: Subject, thread_count: int) -> float:
    torch.set_num_threads(thread_count)
    return training.measure_rate(subject, training.build_hybridseg_trainer, training.SECONDS)[0]
