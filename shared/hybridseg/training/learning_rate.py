"""Setting the learning rate at each step, from a schedule of progress or a PyTorch scheduler."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hybridseg.errors import UserError

log = logging.getLogger(__name__)

Schedule = Callable[[float], float] | LRScheduler


class LearningRateControl:
    """Follows ``schedule``, unless a handler has a scheduler or sets a learning rate itself.

    Args:
        schedule: a function from progress to a factor on the optimizer's rates, or a PyTorch
            scheduler, which steps once an epoch.
        handlers: those of training and of validation.
    """

    def __init__(self, optimizer: Optimizer, schedule: Schedule, handlers: Sequence[Any]) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self._base_rates = self._expected_rates = self._get_rates()
        self._schedulers = [h.lr_scheduler for h in handlers if hasattr(h, "lr_scheduler")]
        self._steps_itself = isinstance(schedule, LRScheduler) and schedule not in self._schedulers
        self._schedulers += [schedule] * self._steps_itself
        self._is_external = bool(self._schedulers)
        if self._steps_itself and getattr(schedule, "mode", None) == "max":
            raise UserError('schedule gets the training loss, so its mode must be "min".')

    def scale_rates(self, factor: float) -> None:
        """Multiply the rates that ``schedule`` sets. A scheduler's own rates stay as they are."""
        self._base_rates = [factor * rate for rate in self._base_rates]
        if factor != 1 and not self._is_external:
            log.info(
                f"The learning rate is {factor:g} times the default, as the initial weights learnt "
                "from more images of this kind. --learning_rate sets it."
            )

    def start_step(self, progress: float) -> None:
        self._is_external |= self._get_rates() != self._expected_rates
        if not self._is_external and callable(self.schedule):
            self._expected_rates = [rate * self.schedule(progress) for rate in self._base_rates]
            for group, rate in zip(self.optimizer.param_groups, self._expected_rates, strict=True):
                group["lr"] = rate

    def finish_epoch(self, loss: float) -> None:
        if self._steps_itself:
            scheduler = self._schedulers[-1]
            scheduler.step(*[loss] * isinstance(scheduler, ReduceLROnPlateau))

    def state_dict(self) -> dict[str, Any]:
        return {
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
            "is_external": self._is_external or self._get_rates() != self._expected_rates,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call this after the optimizer's state is loaded."""
        for scheduler, values in zip(self._schedulers, state.get("schedulers", ()), strict=False):
            scheduler.load_state_dict(values)
        self._is_external |= state.get("is_external", False)
        self._expected_rates = self._get_rates()

    def _get_rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]
