"""The base class of the networks' planners."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hybridseg.data.case import Case
from hybridseg.data.classes import Classes
from hybridseg.errors import UserError
from hybridseg.planning.costs import Cost, Machine
from hybridseg.planning.fingerprint import Fingerprint, round_values

Plan = dict[str, Any]

NETWORK = ("widths", "layers", "encoder", "backbone")
INHERITED = ("slice_axis", "spacing", "photo_size", "patch_size", "strides", *NETWORK)
"""The keys that fine-tuning inherits from the run of its initial weights."""
KEYS = (
    *(*INHERITED, "normalisation", "batch_size", "batch_dice", "mirror_axes", "crop", "one_piece"),
    *("max_rotation", "deform"),
)
"""All plan keys. A bundle has a subset."""

DEFAULT_MINUTES = 60
MAX_EPOCHS = 1000
MAX_MEMORY_FRACTION = 0.5


class BasePlanner(ABC):
    """Selects the plan values that the user left unset, consistently with those that are set.

    Args:
        fit: size the plan to this machine and time budget. Otherwise it is the paper's.
        max_minutes: the time budget. With None, the plan sets `epochs` for `DEFAULT_MINUTES`.
        steps_per_epoch: the number of optimizer steps in an epoch.
        device: the name of the training device, or `auto`.
        precision: `fp32`, `bf16`, `fp16` or `auto`.
    """

    def __init__(
        self,
        fit: bool = True,
        max_minutes: float | None = None,
        steps_per_epoch: int = 250,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        self.fit = fit
        self.max_minutes, self.steps_per_epoch = max_minutes, steps_per_epoch
        self.machine = Machine.from_device(device, precision)

    def plan(
        self, cases: Sequence[Case], classes: Classes, modalities: Sequence[str], given: Plan
    ) -> tuple[Plan, dict[str, Any]]:
        """Return the plan, and the data set statistics that it is based on.

        Args:
            cases: the training cases, with their measurements.
            classes: the classes of the labels.
            modalities: the declared modality of each channel, if any.
            given: the plan values that are already set, which the plan keeps.
        """
        fingerprint = Fingerprint(cases, classes, given.get("slice_axis"))
        plan = {"slice_axis": fingerprint.slice_axis} | self._build_plan(
            fingerprint, modalities, given
        )
        cost = self._estimate_cost(plan, len(classes))
        if cost.memory > self.machine.memory:
            raise UserError(
                f"A batch of {plan['batch_size']} patches of {plan['patch_size']} needs about "
                f"{cost.memory / 2**30:.0f} GB; {self.machine.memory / 2**30:.1f} are available. "
                "Choose a smaller --patch_size or --batch_size, as the default recipe does."
            )
        if self.max_minutes is None and "epochs" not in plan:
            epochs = DEFAULT_MINUTES * 60 / cost.seconds / self.steps_per_epoch
            plan["epochs"] = min(math.ceil(epochs), MAX_EPOCHS)
        return plan, self._describe_inputs(fingerprint)

    @abstractmethod
    def _build_plan(
        self, fingerprint: Fingerprint, modalities: Sequence[str], given: Plan
    ) -> Plan: ...

    @abstractmethod
    def _estimate_cost(self, plan: Plan, class_count: int) -> Cost: ...

    def _describe_inputs(self, fingerprint: Fingerprint) -> dict[str, Any]:
        return {"fingerprint": fingerprint.summarize()}

    def _get_budget_seconds(self) -> float:
        return 60 * (self.max_minutes or DEFAULT_MINUTES)

    def _select_largest_plan(self, plans: list[Plan], class_count: int, step_count: int) -> Plan:
        """Return the last of the ascending `plans` that fits the budget, or else the first."""
        seconds = self._get_budget_seconds()
        if "epochs" in plans[0] and self.max_minutes is None:
            seconds *= min(1, plans[0]["epochs"] * self.steps_per_epoch / step_count)
        costs = [self._estimate_cost(plan, class_count) for plan in plans]
        feasible_plans = [
            plan
            for plan, cost in zip(plans, costs, strict=True)
            if step_count * cost.seconds <= seconds
            and cost.memory <= MAX_MEMORY_FRACTION * self.machine.memory
        ]
        return feasible_plans[-1] if feasible_plans else plans[0]


def check_given(given: Plan, dims: int, channels: int, lengths: Mapping[str, int]) -> None:
    """Raise `UserError` if a list in `given` has the wrong length, or a mirror axis is invalid.

    Args:
        given: the plan values that are already set.
        dims: the network's number of spatial dimensions.
        channels: the channel count of the images.
        lengths: the expected length for each network-specific key.
    """
    expected_lengths = {"spacing": dims, "patch_size": dims, "normalisation": channels, **lengths}
    for key, length in expected_lengths.items():
        if key in given and len(given[key]) != length:
            raise UserError(f"{key} needs {length} values for these images, not {given[key]}.")
    axes = given.get("mirror_axes", [])
    if len(set(axes) & set(range(dims))) < len(axes):
        raise UserError(f"mirror_axes must be some of {list(range(dims))}, not {axes}.")


def to_json_values(values: Plan) -> Plan:
    """Return `values` with arrays and tuples as lists, and floats rounded."""
    arrays = {key: np.asarray(value) for key, value in values.items()}
    return {k: round_values(a) if a.dtype.kind == "f" else a.tolist() for k, a in arrays.items()}
