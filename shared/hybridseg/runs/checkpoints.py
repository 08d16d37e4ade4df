"""Saving and resuming a training after crashes and interrupts."""

import json
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events

from hybridseg import ranks
from hybridseg.errors import UserError, format_list
from hybridseg.io.atomic import open_atomic
from hybridseg.io.weights import TRAINING_RECORD, load_tensors, save_tensors, save_weights
from hybridseg.runs.layout import CHECKPOINT, SCHEDULE, WEIGHTS
from hybridseg.runs.migration import FORMAT, migrate_checkpoint
from hybridseg.training.trainer import Trainer

SIGNALS = (signal.SIGINT, signal.SIGTERM)


def read_checkpoint(directory: Path) -> dict[str, Any] | None:
    """Return the ``settings`` and ``trainer`` state saved in ``directory``, or None."""
    if not (path := directory / CHECKPOINT).is_file():
        return None
    return migrate_checkpoint(load_tensors(path), path)


def require_same_settings(stored: dict[str, Any], current: dict[str, Any], subject: str) -> None:
    if changes := [
        f"{key}: {_abbreviate(stored.get(key))} then, {_abbreviate(current.get(key))} now"
        for key in sorted(stored.keys() | current.keys())
        if stored.get(key) != current.get(key)
        and _normalize(stored.get(key)) != _normalize(current.get(key))
    ]:
        raise UserError(
            format_list(f"{subject} with other settings", changes)
            + "\nRepeat its command to resume it, or choose a new --output_dir."
        )


class Checkpoints:
    """Saves the selected weights and the trainer's state after each epoch, and on Ctrl-C.

    ``settings`` define the training. A directory resumes only if they are equal, except for
    ``mutable_keys``. ``training_record`` identifies the training images in both files. A newer
    bundle may have further keys and arguments, whose defaults keep the earlier behavior. Those are
    compared only where the user has ``overridden`` them.
    """

    def __init__(
        self,
        directory: Path,
        settings: dict[str, Any],
        mutable_keys: set[str],
        training_record: str = "",
        overridden: Collection[str] = (),
    ) -> None:
        self.training_record, self.overridden = training_record, overridden
        self.directory, self.settings, self.mutable_keys = directory, settings, mutable_keys
        self._stop_requested = False

    def load_trainer_state(self) -> dict[str, Any] | None:
        """Return the trainer state to resume from, or None if there is no checkpoint."""
        if (content := read_checkpoint(self.directory)) is None:
            return None
        stored, current = (
            {k: s[k] for k in s.keys() - self.mutable_keys}
            for s in (content["settings"], self.settings)
        )
        current = _remove_additions(current, stored, self.overridden)
        require_same_settings(stored, current, f"{self.directory} holds a training")
        return content["trainer"]

    def save(self, trainer: Trainer) -> None:
        content = {"format": FORMAT, "settings": self.settings, "trainer": trainer.snapshot()}
        content[TRAINING_RECORD] = self.training_record
        ranks.run_on_rank_zero(lambda: save_tensors(self.directory / CHECKPOINT, content))

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._stop_after_step)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save_epoch)
        trainer.add_event_handler(Events.EPOCH_STARTED, self._stop_if_requested)

    @contextmanager
    def saving_on_signals(self) -> Iterator[None]:
        """Defer SIGINT and SIGTERM to the end of the step. A second Ctrl-C stops immediately.

        Any other repeat is the same request: torchrun forwards a signal that a scheduler has
        already sent to every process.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return

        def request_stop(number: int, frame: object) -> None:
            if self._stop_requested and number == signal.SIGINT and ranks.get_world_size() == 1:
                raise KeyboardInterrupt
            self._stop_requested = True

        previous_handlers = {number: signal.signal(number, request_stop) for number in SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def _stop_after_step(self, trainer: Trainer) -> None:
        epoch_ends = trainer.finished or trainer.state.iteration % trainer.state.epoch_length == 0
        if ranks.all_reduce_max(self._stop_requested) and not epoch_ends:
            self.save(trainer)
            self._stop()

    def _save_epoch(self, trainer: Trainer) -> None:
        # Weights first: after a crash between the two, the epoch is repeated rather than lost.
        if trainer.kept is trainer.history[-1]:
            ranks.run_on_rank_zero(
                lambda: save_weights(
                    self.directory / WEIGHTS, trainer.network, self.training_record
                )
            )
        if trainer.finished and trainer.max_minutes:
            ranks.run_on_rank_zero(lambda: self._save_schedule(trainer))
        self.save(trainer)

    def _save_schedule(self, trainer: Trainer) -> None:
        """Save the progress after each step, which the clock set, so that it can be repeated."""
        if len(trainer.progress_log) == trainer.state.iteration:
            with open_atomic(self.directory / SCHEDULE) as file:
                np.save(file, trainer.progress_log)

    def _stop_if_requested(self) -> None:
        if ranks.all_reduce_max(self._stop_requested):
            self._stop()

    def _stop(self) -> None:
        raise KeyboardInterrupt("The training is saved; run the same command to resume it.")


def _remove_additions(current: Any, stored: Any, overridden: Collection[str] = ()) -> Any:
    """Return ``current`` without the keys that ``stored`` lacks, at any depth."""
    if isinstance(current, list) and isinstance(stored, list) and len(current) == len(stored):
        return list(map(_remove_additions, current, stored, strict=True))
    if not (isinstance(current, dict) and isinstance(stored, dict)):
        return current
    return {
        key: value if key in overridden else _remove_additions(value, stored[key])
        for key, value in current.items()
        if key in stored or key in overridden
    }


def _normalize(value: object) -> str:
    """Serialize ``value`` with one spelling for MONAI's references ``@a#b`` and ``@a::b``."""
    return json.dumps(value, sort_keys=True, default=str).replace("::", "#")


def _abbreviate(value: object) -> str:
    text = "not set" if value is None else str(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
