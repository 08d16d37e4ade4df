"""Whether a training produced a usable model, judged by its validation Dice and step count."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ignite.engine import Engine, Events
from ignite.handlers import Timer

METADATA_KEY = "training_outcome"
MIN_VALIDATION_DICE = 0.5
# Fractions of the planned steps. Training warns below the first. Below the second, a model that has
# no validation Dice counts as failed.
SHORT_STEP_FRACTION, FAILED_STEP_FRACTION = 0.5, 0.1


@dataclass(frozen=True)
class TrainingOutcome:
    """The facts that reports state about a model. A field is None where it was not recorded.

    Attributes:
        test_dice: published Dice scores of shipped weights, by their key in ``eval_metrics``.
        step_count: the steps of this training.
        inherited_step_count: the planned steps that the weights of ``--init_from`` account for.
        planned_step_count: the steps that the bundle sizes its network for.
        required_minutes: the time that the planned steps take at the measured speed.

    Example:
        >>> TrainingOutcome(validation_dice=0.15).failed
        True
    """

    validation_dice: float | None = None
    test_dice: dict[str, float] = field(default_factory=dict)
    step_count: int | None = None
    inherited_step_count: int = 0
    planned_step_count: int | None = None
    required_minutes: int | None = None

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> TrainingOutcome:
        """Read the content of a bundle's ``metadata.json``."""
        scores, recorded = metadata.get("eval_metrics", {}), metadata.get(METADATA_KEY, {})
        return cls(
            scores.get("val_dice"),
            {k: v for k, v in scores.items() if k.endswith("_dice") and not k.startswith("val_")},
            recorded.get("steps"),
            recorded.get("inherited_steps", 0),
            recorded.get("planned_steps"),
            recorded.get("required_minutes"),
        )

    def to_metadata(self) -> dict[str, Any]:
        """Return the entry of ``metadata.json``. The scores are in ``eval_metrics`` already."""
        return {
            METADATA_KEY: {
                "failed": self.failed,
                "steps": self.step_count,
                "inherited_steps": self.inherited_step_count,
                "planned_steps": self.planned_step_count,
                "required_minutes": self.required_minutes,
            }
        }

    @property
    def step_fraction(self) -> float:
        """The fraction of the planned steps that the weights have had; 1 if it is unknown."""
        if self.step_count is None or not self.planned_step_count:
            return 1.0
        return (self.step_count + self.inherited_step_count) / self.planned_step_count

    @property
    def failed(self) -> bool:
        if self.validation_dice is None:
            return self.step_fraction < FAILED_STEP_FRACTION
        return self.validation_dice < MIN_VALIDATION_DICE

    def format_score(self) -> str:
        """Return the sentence that every report has about the model."""
        if self.validation_dice is not None:
            return f"The model's validation Dice is {self.validation_dice:.4f}."
        scores = ", ".join(
            f"{value:.4f} ({key.removesuffix('_dice').replace('_', ', ')})"
            for key, value in self.test_dice.items()
        )
        test_scores = f" Its test Dice is {scores}." if scores else ""
        return f"No validation Dice was measured for this model.{test_scores}"

    def format_failure(self) -> str | None:
        """Return the warning for each mask and measurement of a failed model, or else None."""
        if not self.failed:
            return None
        if self.validation_dice is None:
            reason = f"The model was not validated, and its training got {self._format_steps()}"
        else:
            reason = f"The model failed to learn: its validation Dice is {self.validation_dice:.4f}"
        return f"{reason}. Its masks and measurements are unreliable."

    def format_training_warning(self) -> str | None:
        """Return what training and the card say about a failed or short training, or else None."""
        sentences = [failure] if (failure := self.format_failure()) else []
        is_incomplete = replace(self, inherited_step_count=0).step_fraction < 1
        if self.step_fraction < SHORT_STEP_FRACTION or (self.failed and is_incomplete):
            if not self.failed or self.validation_dice is not None:
                sentences.append(f"Training got {self._format_steps()}.")
            if minutes := self.required_minutes:
                sentences.append(
                    f"At the measured speed, one network needs about {minutes:,} min for all of "
                    f"them: train with --max_minutes {minutes} and no --epochs, in a new "
                    "--output_dir."
                )
        elif self.failed:
            sentences.append("It had its planned steps, so check the labels or add more cases.")
        return " ".join(sentences) or None

    def _format_steps(self) -> str:
        return f"{self.step_count:,} of the {self.planned_step_count:,} planned steps"


def attach_step_timer(trainer: Engine) -> Callable[[], float]:
    """Return a function that gives the mean seconds per step so far, or 0 before the first."""
    timer = Timer(average=True).attach(
        trainer,
        start=Events.STARTED,
        resume=Events.GET_BATCH_STARTED,
        pause=Events.ITERATION_COMPLETED,
        step=Events.ITERATION_COMPLETED,
    )
    return lambda: timer.value() if timer.step_count else 0.0


def estimate_required_minutes(
    minutes: float, step_count: int, planned_step_count: int, seconds_per_step: float
) -> int:
    """Return ``minutes`` plus the time of the missing steps, rounded up.

    ``minutes`` is the duration of ``step_count`` steps including the setup, which is counted once.
    """
    return math.ceil(minutes + max(0, planned_step_count - step_count) * seconds_per_step / 60)
