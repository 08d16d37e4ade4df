"""Running each implementation of a comparison in a separate process.

This isolates their memory allocators, and gives each a separate peak memory usage.
"""

import io
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import monai.bundle
import psutil
import torch

from hybridseg.inference.mask_manifest import DIRECTORY
from hybridseg.runs.layout import CONFIG_FILES

CHECKOUT = Path(__file__).resolve().parents[2]
PEERS = CHECKOUT / ".venv/peers"  # Filled by ``tools/setup --peers``.

Task = Callable[[], object]


class Worker(ProcessPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, get_context("spawn"))

    def run_task[Result](self, task: Callable[[], Result]) -> Result:
        return self.submit(_call_silently, task).result()

    def time_task(self, task: Task) -> float:
        return self.submit(_call_silently, measure_seconds, task).result()

    def get_peak_gigabytes(self) -> float:
        return self.submit(_read_peak_rss).result() / 2**30


def run_in_subprocess[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` in a new process, and return its result."""
    with Worker() as worker:
        return worker.submit(_call_silently, function, *arguments).result()


def time_alternately(tasks: dict[Worker, Task], rounds: int) -> list[float]:
    """Return the median seconds of each worker's task. The workers run alternately."""
    timings = [[worker.time_task(task) for worker, task in tasks.items()] for _ in range(rounds)]
    return [median(seconds) for seconds in zip(*timings, strict=True)]


def measure_seconds(task: Task) -> float:
    """Return the seconds that `task` takes, including any queued GPU kernels."""
    started = time.perf_counter()
    task()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def run_bundle_command(command: str, bundle: Path, **flags: object) -> None:
    """Run one of the three commands in this process. Inference recomputes every mask."""
    if command == "inference":
        shutil.rmtree(Path(str(flags["output_dir"]), DIRECTORY), ignore_errors=True)
    values: dict = {key: str(v) if isinstance(v, Path) else v for key, v in flags.items()}
    monai.bundle.run(config_file=str(bundle / "configs" / CONFIG_FILES[command]), **values)


def build_inference_command(
    bundle: Path, images: Path, flags: Mapping[str, object]
) -> list[object]:
    """Return the inference command line, with a new output directory."""
    command: list[object] = [sys.executable, "-m", "monai.bundle", "run", "--dataset_dir", images]
    command += ["--config_file", bundle / "configs" / CONFIG_FILES["inference"]]
    command += ["--output_dir", tempfile.mkdtemp(dir=images.parent)]
    return command + [f"--{key}={value}" for key, value in flags.items()]


def measure_command(
    command: Sequence[object], environment: Mapping[str, str] | None = None
) -> tuple[float, float]:
    """Run `command`. Return its seconds and peak gigabytes, with shared pages counted once."""
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                usages = (member.memory_info() for member in (process, *process.children(True)))
                parent, *children = ((usage.rss, getattr(usage, "shared", 0)) for usage in usages)
                peak = max(peak, parent[0] + sum(rss - shared for rss, shared in children))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.05)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command[:4]} failed:\n{log.read()[-2000:]}")
        return time.perf_counter() - started, peak / 2**30


def _call_silently[Result](function: Callable[..., Result], *arguments: object) -> Result:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return function(*arguments)


def _read_peak_rss() -> int:
    """Return the peak RSS in bytes. On Linux, ``getrusage`` would include the parent's peak."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
