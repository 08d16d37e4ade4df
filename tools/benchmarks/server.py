"""Inference through a real MONAI Label server on this machine."""

import json
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil

from benchmarks.subjects import Subject, copy_files
from benchmarks.workers import CHECKOUT, measure_seconds
from hybridseg.data.files import get_stem
from hybridseg.io.atomic import write_json

_open = build_opener(ProxyHandler({})).open


@contextmanager
def start_label_server(subject: Subject) -> Iterator[Callable[[], float]]:
    """Yield a timer of the requests for all images, after the server has loaded the network.

    Between the timings, the server is suspended, so that its scoring does not slow the baseline.
    """
    directory = subject.create_directory()
    shutil.copytree(subject.run / "configs", directory / "run/configs")
    (directory / "run/models").symlink_to(subject.run.resolve() / "models")
    write_json(
        directory / "run/configs/inference.json", subject.settings | subject.full_inference_flags
    )
    names = list(map(get_stem, copy_files(subject.images, directory / "studies")))
    form = urlencode({"params": json.dumps({"device": subject.flags.get("device", "auto")})})
    with _start_server(directory) as (url, pid):
        urls = [f"{url}/infer/run?image={name}&output=image" for name in names]
        _request_masks(urls[:1], form)
        _signal_server(pid, signal.SIGSTOP)
        try:
            yield partial(_time_requests, pid, urls, form)
        finally:
            _signal_server(pid, signal.SIGCONT)


def _time_requests(pid: int, urls: list[str], form: str) -> float:
    _signal_server(pid, signal.SIGCONT)
    seconds = measure_seconds(partial(_request_masks, urls, form))
    _signal_server(pid, signal.SIGSTOP)
    return seconds


def _signal_server(pid: int, number: signal.Signals) -> None:
    server = psutil.Process(pid)
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def _request_masks(urls: list[str], form: str) -> None:
    for url in urls:
        with _open(url, form.encode()) as reply:
            reply.read()


@contextmanager
def _start_server(directory: Path) -> Iterator[tuple[str, int]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [str(CHECKOUT / "tools/label"), "run", "--studies", "studies", "--port", str(port)]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
    ):
        try:
            while not _is_responding(url):
                if server.poll() is not None:
                    raise RuntimeError(f"MONAI Label stopped:\n{(directory / 'log').read_text()}")
                time.sleep(0.2)
            yield url, server.pid
        finally:
            server.terminate()


def _is_responding(url: str) -> bool:
    with suppress(URLError), _open(f"{url}/info/"):
        return True
    return False
