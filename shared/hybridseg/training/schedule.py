"""The learning rate over a training."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WarmupPolySchedule:
    """A linear warm-up over the fraction ``warm_up``, then a decay as ``(1 - progress) ** decay``.

    It depends on progress, not on steps, so that it fits a time budget as well as a step count.
    """

    warm_up: float = 0.0
    decay: float = 1.0

    def __call__(self, progress: float) -> float:
        """Return the learning rate factor for ``progress`` from 0 to 1."""
        warm_up_factor = max(progress / self.warm_up, 0.01) if self.warm_up else 1.0
        return min(warm_up_factor, (1 - progress) ** self.decay)
