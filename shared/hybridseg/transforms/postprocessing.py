"""The ``postprocessing`` of a config, which may mix ``RestoreMaskd`` with any other steps."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from monai.transforms import Activationsd, AsDiscreted, Compose, Invertd
from numpy.typing import NDArray
from torch import Tensor

from hybridseg.data.case import Case
from hybridseg.data.classes import Classes
from hybridseg.errors import UserError
from hybridseg.io.stored_mask import list_unique_values
from hybridseg.transforms.case_transform import CaseTransform
from hybridseg.transforms.clean_mask import CleanMaskd
from hybridseg.transforms.external_step import ExternalStep
from hybridseg.transforms.frames import join_frames, regroup_frames
from hybridseg.transforms.grid import get_input_affine
from hybridseg.transforms.preprocessing import Step, convert_to_ids, flatten_steps
from hybridseg.transforms.restore import RestoreMaskd

REDUNDANT = "repeats what RestoreMaskd does, which turns logits into class ids on the input's grid"


class Postprocessing(Compose):
    """Turns the logits in ``pred`` into a mask on the input's grid.

    Args:
        transforms: ``RestoreMaskd``, and any dictionary transforms that keep the grid. Those
            before it get logits, and those after it one channel of class ids. ``CleanMaskd``
            gets the case as it is.

    Attributes:
        accepts_slabs: whether ``pred`` may be an iterator of slabs, which needs less memory.

    Example:
        >>> Postprocessing([RestoreMaskd(labels), KeepLargestConnectedComponentd("pred")])(case)
    """

    def __init__(self, transforms: Sequence[Step], **options: Any) -> None:
        steps = list(flatten_steps(transforms))
        if len(restorers := [step for step in steps if isinstance(step, RestoreMaskd)]) != 1:
            raise UserError(
                "postprocessing needs one hybridseg.transforms.RestoreMaskd. Keep the bundle's "
                'own step, and add yours with "+postprocessing#transforms".'
            )
        index, self.classes = steps.index(restorers[0]), restorers[0].classes
        if any(isinstance(step, CleanMaskd) for step in steps[:index]):
            raise UserError(
                "CleanMaskd takes class ids. In postprocessing, list it after RestoreMaskd."
            )
        before = [_LogitSteps(steps[:index])] if index else []
        after: list[Step] = []
        for is_cleanup, group in groupby(steps[index + 1 :], lambda s: isinstance(s, CleanMaskd)):
            grouped = list(group)
            after += grouped if is_cleanup else [_MaskSteps(grouped, self.classes)]
        self.accepts_slabs = not before
        super().__init__([*before, *restorers, *after], **options)


class _PredictionSteps(CaseTransform):
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = [ExternalStep(step, "postprocessing") for step in steps]
        for step in self.steps:
            if isinstance(step.transform, Activationsd | Invertd):
                raise UserError(f"{step.name} {REDUNDANT}. Remove it.")

    def _run_steps(self, case: Case, prediction: Tensor, affine: NDArray) -> Tensor:
        for step in self.steps:
            if self._is_redundant(step.transform, len(prediction)):
                raise step.build_error(case, f"{REDUNDANT}. Remove it")
            result = step.run(case, {"pred": prediction}, affine)
            if result.voxel_map:
                fault = "moves the mask off its image. List spatial transforms in preprocessing"
                raise step.build_error(case, fault)
            prediction, case = result.values, result.data | case
        return prediction

    def _is_redundant(self, transform: Any, channel_count: int) -> bool:
        return isinstance(transform, AsDiscreted)


class _LogitSteps(_PredictionSteps):
    def __call__(self, data: Case) -> Case:
        affine = data.get("grid_affine")
        if affine is None:
            affine = data["grid"].get_affine(get_input_affine(data))
        frames = regroup_frames([data["pred"]], data) if "frames" in data else [data["pred"]]
        logits = [self._run_steps(data, frame, affine) for frame in frames]
        if len(logits[0]) != len(data["pred"]):
            raise self.steps[-1].build_error(data, "must leave one channel of logits per output")
        return data | {"pred": join_frames(logits, data)}


class _MaskSteps(_PredictionSteps):
    def __init__(self, steps: Sequence[Step], classes: Classes) -> None:
        super().__init__(steps)
        self.class_ids = set(classes.ids)

    def __call__(self, data: Case) -> Case:
        frames = np.moveaxis(data["pred"], -1, 0) if "frames" in data else [data["pred"]]
        masks = []
        for frame in frames:
            channel = torch.from_numpy(frame.astype(np.float32))[None]
            values = self._run_steps(data, channel, get_input_affine(data))
            masks.append(convert_to_ids(self.steps[-1], data, values))
        mask = np.stack(masks, -1) if "frames" in data else masks[0]
        if unknown := set(list_unique_values(mask)) - self.class_ids:
            raise self.steps[-1].build_error(data, f"writes id {min(unknown)}, which no class has")
        return data | {"pred": np.asfortranarray(mask)}

    def _is_redundant(self, transform: Any, channel_count: int) -> bool:
        """The argmax over one channel of ids would empty the mask."""
        return isinstance(transform, AsDiscreted) and channel_count == 1 and any(transform.argmax)
