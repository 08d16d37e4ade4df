"""Handlers for the trainer: validation, progress and TensorBoard."""

import time
from pathlib import Path

from ignite.engine import Events

from hybridseg import ranks
from hybridseg.errors import UserError, format_list
from hybridseg.inference.evaluator import CaseEvaluator
from hybridseg.progress import create_progress_bar, log_progress
from hybridseg.training.trainer import SCORE, Trainer

MAX_TIME_FRACTION = 0.02


class ValidationHandler:
    """Scores every ``interval`` epochs and the last; stops after ``patience`` without a gain.

    Without an interval, validation takes at most ``MAX_TIME_FRACTION`` of the training time.
    """

    def __init__(
        self, validator: CaseEvaluator, interval: int | None, patience: int | None = None
    ) -> None:
        self.validator, self.patience = validator, patience
        self.interval = interval or (1 if patience else None)

    def attach(self, engine: Trainer) -> None:
        if self.validator.state.epoch_length:
            engine.add_event_handler(Events.STARTED, self._estimate_duration)
            engine.add_event_handler(Events.EPOCH_COMPLETED, self._validate)

    def _estimate_duration(self, trainer: Trainer) -> None:
        if (trainer.max_minutes or not self.interval) and not trainer.reserve:
            trainer.reserve = self.validator.estimate_seconds()

    def _should_validate(self, trainer: Trainer) -> bool:
        if self.interval:
            return trainer.state.epoch % self.interval == 0
        last = max((record["minutes"] for record in trainer.history if SCORE in record), default=0)
        return trainer.reserve <= MAX_TIME_FRACTION * (trainer.seconds - 60 * last)

    def _validate(self, trainer: Trainer) -> None:
        if not trainer.finished and not ranks.all_reduce_max(self._should_validate(trainer)):
            return
        started = time.monotonic()
        self.validator.run(trainer.state.epoch)
        if self.validator.failures:
            raise UserError(format_list("Validation failed", self.validator.failures))
        trainer.reserve = time.monotonic() - started
        scores = {f"val_{name}": value for name, value in self.validator.state.metrics.items()}
        trainer.history[-1] |= scores
        trainer.state.metrics |= scores
        epochs_since_best = trainer.state.epoch - trainer.best["epoch"]
        if self.patience is not None and epochs_since_best >= self.patience:
            trainer.finish()


class ProgressHandler:
    """Shows one bar for the whole training on a terminal, and logs one line for each epoch."""

    def attach(self, engine: Trainer) -> None:
        engine.add_event_handler(Events.STARTED, self._open_bar)
        engine.add_event_handler(
            Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED, self._update_bar
        )
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._log_epoch)
        engine.add_event_handler(Events.COMPLETED, lambda: self._bar.close())

    def _close_and_raise(self, trainer: Trainer, error: BaseException) -> None:
        self._bar.close()
        raise error

    def _open_bar(self, trainer: Trainer) -> None:
        self._bar = create_progress_bar(
            "Training", 1000, logs=False, initial=int(1000 * trainer.progress)
        )
        self._dice = ""
        trainer.add_event_handler(Events.EXCEPTION_RAISED, self._close_and_raise)

    def _log_epoch(self, trainer: Trainer) -> None:
        record = trainer.history[-1]
        dice = f", validation Dice {record[SCORE]:.4f}" if SCORE in record else ""
        log_progress(
            f"Epoch {record['epoch']}: loss {record['loss']:.4f}{dice}; step {record['step']}, "
            f"{min(trainer.progress, 1):.0%} done after {record['minutes']:.1f} minutes"
        )

    def _update_bar(self, trainer: Trainer) -> None:
        if trainer.history:
            last = trainer.history[-1]
            self._dice = f", validation Dice {last[SCORE]:.4f}" if SCORE in last else self._dice
            postfix = f"epoch {trainer.state.epoch}, loss {last['loss']:.4f}{self._dice}"
            self._bar.set_postfix_str(postfix, refresh=False)
        self._bar.update(int(1000 * trainer.progress) - self._bar.n)


class TensorBoardHandler:
    """Logs each epoch's record."""

    def __init__(self, log_dir: Path) -> None:
        self.log_dir = log_dir

    def attach(self, engine: Trainer) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Hides what a killed run logged after its last checkpoint.
        self._writer = SummaryWriter(str(self.log_dir), purge_step=engine.state.iteration + 1)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._log)
        engine.add_event_handler(Events.COMPLETED, lambda: self._writer.close())

    def _log(self, trainer: Trainer) -> None:
        record = trainer.history[-1]
        for name in record.keys() - {"step", "epoch", "minutes"}:
            tag = (
                name.replace("val_", "validation/") if name.startswith("val_") else f"train/{name}"
            )
            self._writer.add_scalar(tag, record[name], int(record["step"]))
        self._writer.flush()
