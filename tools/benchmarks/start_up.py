"""The fixed overhead of a command, beyond importing MONAI and processing its cases."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks.pipelines import STAGES, HybridsegPipeline, time_stages
from benchmarks.subjects import Subject
from benchmarks.workers import Worker, build_inference_command, measure_command

HEADING = "Command, for one case | `import monai` | The case itself | The rest"


def compare(subject: Subject) -> Iterator[str]:
    first = replace(subject, count=1)
    baseline = [sys.executable, "-c", "import monai"]
    timings = [
        [
            measure_command(command)[0]
            for command in (
                build_inference_command(first.run, first.images[0], first.flags),
                baseline,
            )
        ]
        for _ in range(subject.rounds)
    ]
    total, imports = map(median, zip(*timings, strict=True))
    with Worker() as worker:
        task = partial(
            time_stages,
            HybridsegPipeline,
            first.run,
            first.flags,
            first.images,
            first.create_directory(),
        )
        _, warm = worker.run_task(task), worker.run_task(task)
    case = sum(warm[stage] for stage in STAGES)
    yield " | ".join(f"{part:.2f} s" for part in (total, imports, case, total - imports - case))
