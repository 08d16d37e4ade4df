"""Reporting progress: as a bar on a terminal, and as lines in any other log."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from hybridseg import ranks

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30
TIMES = "{elapsed} so far, {remaining} left"


class _LogWriter:
    """Takes tqdm's output where there is no terminal."""

    def write(self, text: str) -> None:
        if line := text.strip():
            log.info(line)


def create_progress_bar(title: str, total: float, logs: bool = True, **options: Any) -> tqdm:
    """Return a bar. With no terminal, it logs a line twice a minute if ``logs``."""
    is_terminal = sys.stderr.isatty()
    if is_terminal:
        layout = f"{{desc}} {{percentage:3.0f}}%|{{bar}}| {TIMES}{{postfix}}"
        options = {"bar_format": layout, "mininterval": 0.2, "dynamic_ncols": True} | options
    else:
        options |= {"bar_format": f"{{desc}} {{percentage:.0f}}%, {TIMES}", "file": _LogWriter()}
        options |= dict.fromkeys(("mininterval", "maxinterval", "delay"), LOG_INTERVAL_SECONDS)
        options |= {"position": 0}  # Further bars would move the cursor.
    is_shown = ranks.is_rank_zero() and (is_terminal or logs)
    return tqdm(desc=title, total=total, disable=not is_shown, smoothing=0, miniters=0, **options)


def create_transient_bar(title: str, total: int, items: Iterable[Any]) -> tqdm:
    """Return a bar that appears only if the step takes long, and disappears after it."""
    return create_progress_bar(title, total, iterable=items, delay=2, leave=False)


def log_progress(message: str) -> None:
    """Log ``message``, but not to a terminal, where a bar shows the same."""
    if ranks.is_rank_zero():
        (log_to_files if sys.stderr.isatty() else log.log)(logging.INFO, message)


def log_to_files(level: int, message: str) -> None:
    """Give ``message`` to every log handler but those that write to stdout or stderr."""
    if not log.isEnabledFor(level):
        return
    record = log.makeRecord(log.name, level, __file__, 0, message, (), None)
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    logger: logging.Logger | None = log
    while logger:
        for handler in logger.handlers:
            if level >= handler.level and getattr(handler, "stream", handler) not in consoles:
                handler.handle(record)
        logger = logger.parent if logger.propagate else None
