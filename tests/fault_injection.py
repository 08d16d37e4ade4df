"""Running commands in a subprocess that may be killed or have limited resources."""

import multiprocessing
import os
import resource
import runpy
import signal
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pytest

import hybridseg
from hybridseg.errors import UserError
from hybridseg.transforms.load import LoadCased
from shortcuts import install_shortcuts

LIBRARY = str(Path(hybridseg.__file__).parent)
SAVING = ("atomic.py", "checkpoints.py")

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("hybridseg.workflows.training", "hybridseg.workflows.inference", "pytest"),
        *("torch.utils.tensorboard", "matplotlib.backends.backend_agg", "torch._dynamo"),
    ]
)


def run_in_subprocess(function, *arguments, **options):
    with ProcessPoolExecutor(1, _context, install_shortcuts) as pool:
        return pool.submit(function, *arguments, **options).result(300)


class ForkedCommand:
    """Runs ``python -m MODULE ...`` in a fork of a process that has imported MONAI already."""

    def __init__(self, arguments, cwd):
        self.arguments = list(map(str, arguments[arguments.index("-m") + 1 :]))
        self._directory = tempfile.TemporaryDirectory()
        self._paths = [Path(self._directory.name, name) for name in ("stdout", "stderr")]
        self.process = _context.Process(target=_run_module, args=(self.arguments, cwd, self._paths))
        self.process.start()

    def wait_for_result(self, timeout=300):
        self.process.join(timeout)
        self.process.kill()
        with self._directory:
            outputs = [path.read_text() for path in self._paths]
        return subprocess.CompletedProcess(self.arguments, self.process.exitcode, *outputs)


def run_forked(arguments, cwd):
    return ForkedCommand(arguments, cwd).wait_for_result()


def _run_module(arguments, cwd, output_paths):
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    install_shortcuts()
    warnings.filterwarnings("ignore", "parsing config_file")
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def count_lines(work, kill_at=None):
    """Count the library lines that ``work`` executes, ``anywhere`` and while ``saving``.

    ``kill_at`` is one of those two keys and a count, at which the process gets SIGKILL.
    """
    counts = Counter()

    def trace_line(frame, event, _):
        for part in ("anywhere", "saving")[: 1 + frame.f_code.co_filename.endswith(SAVING)]:
            counts[part] += 1
            if (part, counts[part]) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
        return trace_line

    sys.settrace(
        lambda frame, *_: trace_line if frame.f_code.co_filename.startswith(LIBRARY) else None
    )
    work()
    return counts


def collect_refusals_under_memory_limit(paths, headroom):
    import SimpleITK  # noqa: F401  Its libraries do not count against the headroom.

    limit, messages = psutil.Process().memory_info().vms + headroom, []
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for path in paths:
        with pytest.raises(UserError) as refusal:
            LoadCased(None)({"image": path})
        messages.append(str(refusal.value))
    return messages
