"""Exceptions for invalid user input, and helpers that format their messages."""

from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches

MAX_LISTED = 50
MAX_NAMED = 5


class UserError(Exception):
    """Bad input. The message names the file or flag and the cause, and is shown on its own."""


class DiskFullError(UserError):
    """Aborts a whole batch, as no later case could be saved either."""


class DivergenceError(UserError):
    """Training produced NaN. In a comparison, only that network fails."""


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield ``error`` and its ``__cause__`` chain. MONAI wraps the exceptions of components."""
    while error is not None:
        yield error
        error = error.__cause__


def find_user_error(error: BaseException) -> UserError | None:
    return next((cause for cause in iterate_causes(error) if isinstance(cause, UserError)), None)


def to_failure(error: Exception) -> UserError:
    """Return the ``UserError`` behind ``error`` without its traceback, which references arrays.

    ``error`` is raised again if its cause is ``DiskFullError`` or is not a ``UserError``.
    """
    if (cause := find_user_error(error)) is None or isinstance(cause, DiskFullError):
        raise error
    return UserError(str(cause))


def format_list(heading: str, items: Sequence[object], max_items: int | None = MAX_LISTED) -> str:
    """Return ``heading`` and one indented line per item, truncated after ``max_items``."""
    lines = [str(item) for item in items[:max_items]]
    if len(items) > len(lines):
        lines.append(f"... and {len(items) - len(lines)} more")
    return "\n  ".join([f"{heading}:", *lines])


class CaseWarnings:
    """Warnings about cases, grouped by their text."""

    def __init__(self) -> None:
        self._cases: dict[str, list[str]] = {}

    def add(self, case: str, notes: Iterable[str]) -> None:
        for note in notes:
            self._cases.setdefault(note, []).append(case)

    def extend(self, other: CaseWarnings) -> None:
        for note, cases in other._cases.items():
            self._cases.setdefault(note, []).extend(cases)

    def format_lines(self) -> list[str]:
        lines = []
        for note, cases in self._cases.items():
            more = f" and {len(cases) - MAX_NAMED} more" if len(cases) > MAX_NAMED else ""
            lines.append(f"{', '.join(cases[:MAX_NAMED])}{more}: {note}")
        return lines


def suggest_match(word: object, choices: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that suggests the closest of ``choices``, or ``""`` if none is close.

    Example:
        >>> suggest_match("epoch", ["epochs", "fold"], prefix="--")
        ' Did you mean --epochs?'
    """
    matches = get_close_matches(str(word).lower(), list(choices), n=1)
    return f" Did you mean {prefix}{matches[0]}?" if matches else ""
