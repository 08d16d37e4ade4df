"""Locking and validating a command's output directory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hybridseg import ranks
from hybridseg.data.cache import Cache
from hybridseg.data.predictions import STATE_DIRECTORY
from hybridseg.data.split_record import FILE
from hybridseg.errors import UserError
from hybridseg.runs.layout import CHECKPOINT, FOLD_RUNS, PLAN
from hybridseg.runs.upload_filter import filter_uploads

RUN_DIRECTORIES = ("", "configs", "models", "docs", str(CHECKPOINT.parent), STATE_DIRECTORY)
RUN_CONTENT = ("configs", "models", "docs", "LICENSE", FILE, PLAN, FOLD_RUNS, str(CHECKPOINT))


def list_resumable_runs(runs: list[Path]) -> list[Path]:
    return [run for run in runs if (run / CHECKPOINT).is_file()]


def require_free_or_resumable(directory: Path, runs: list[Path]) -> None:
    """Raise ``UserError`` if ``directory`` has run files, and none of ``runs`` can resume."""
    existing = [name for name in RUN_CONTENT if (directory / name).exists()]
    if existing and not list_resumable_runs(runs):
        raise UserError(
            f"{directory}: already holds {', '.join(existing)}, and no training to resume under "
            "this --fold. Choose a new --output_dir."
        )


@contextmanager
def lock_directory(directory: Path, subdirectory: Path = CHECKPOINT.parent) -> Iterator[None]:
    """Lock ``directory`` with a file in ``subdirectory``. The lock ends with the process."""
    with ExitStack() as stack:
        ranks.run_on_rank_zero(lambda: stack.enter_context(_acquire_lock(directory, subdirectory)))
        yield


@contextmanager
def _acquire_lock(directory: Path, subdirectory: Path) -> Iterator[None]:
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory}: is a file. --output_dir names a folder.")
    path, is_training = directory / subdirectory / ".lock", subdirectory == CHECKPOINT.parent
    created = [parent for parent in path.parents if not parent.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        other = "training" if is_training else "command"
        raise UserError(f"{directory}: another {other} is running in this folder.") from None
    try:
        with lock, filter_uploads(directory, RUN_CONTENT) if is_training else nullcontext():
            yield
    finally:
        if list(path.parent.iterdir()) in ([], [path]):  # A refused command leaves nothing behind.
            path.unlink(missing_ok=True)
            with suppress(OSError):
                for parent in created:
                    parent.rmdir()


@contextmanager
def open_cache(
    default_directory: Path, cache_dir: Path | None, resumable: Callable[[], object]
) -> Iterator[Cache]:
    """Yield the cache in ``cache_dir``, or else in ``default_directory``.

    The default cache is deleted unless the command can resume. It holds copies of the images, which
    must not be distributed with a finished run.
    """
    if cache_dir is not None:
        cache_dir.mkdir(parents=True, exist_ok=True)
    cache, finished = Cache(default_directory), False
    finished_before = resumable() and not default_directory.exists()
    try:
        yield cache if cache_dir is None else Cache(cache_dir)
        finished = True
    finally:
        if ranks.is_rank_zero() and (finished or finished_before or not resumable()):
            cache.clear()
            with suppress(OSError):
                default_directory.rmdir()
