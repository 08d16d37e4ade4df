"""The ``preprocessing`` of a config, which may mix this library's steps with any others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.errors import UserError
from hybridseg.io.byte_range import to_byte_range
from hybridseg.transforms.case_transform import CaseTransform
from hybridseg.transforms.composed_grid import ComposedGrid, VoxelMap, invert_maps
from hybridseg.transforms.external_step import ExternalStep, StepResult
from hybridseg.transforms.frames import join_frames, regroup_frames, split_frames
from hybridseg.transforms.grid import get_input_affine
from hybridseg.transforms.load import LoadCased

Step = Callable[[Case], Case]
# A spatial step changes these for the steps after it, but scores and outputs need the originals.
INPUT_GRID_KEYS = ("geometry", "label", "ignored", "region", "display")
LABEL_ARGUMENTS = ("source_key", "mask_key", "label_key")  # Of MONAI's transforms.


class Pipeline(Compose):
    """MONAI's ``Compose``, which threads may share if it ``is_stateless``."""

    def __init__(self, transforms: Sequence[Step], is_stateless: bool, **options: Any) -> None:
        super().__init__(transforms, **options)
        self.is_stateless = is_stateless


class Preprocessing(Pipeline):
    """Takes a case from its files to the network's grid, and records the way back in ``grid``.

    Args:
        transforms: ``LoadCased``, a step that creates the grid, such as ``Preprocessd``, and any
            deterministic dictionary transforms before, between or after them.

    Attributes:
        has_final_steps: whether any step follows the resampling.

    Example:
        >>> Preprocessing([LoadCased(), Preprocessd(), Flipd("image", 0)])({"image": "a.png"})
    """

    def __init__(self, transforms: Sequence[Step], **options: Any) -> None:
        steps = list(flatten_steps(transforms))
        loaders = [index for index, step in enumerate(steps) if isinstance(step, LoadCased)]
        resamplers = [step for step in steps if getattr(step, "creates_grid", False)]
        if len(loaders) != 1 or len(resamplers) != 1 or steps.index(resamplers[0]) < loaders[0]:
            raise UserError(
                "preprocessing needs one hybridseg.transforms.LoadCased, followed by one step "
                "that resamples, such as hybridseg.transforms.Preprocessd. Keep the bundle's own "
                'steps, and add yours with "+preprocessing#transforms".'
            )
        self.loading, rest = steps[: loaders[0] + 1], steps[loaders[0] + 1 :]
        self._tracked = _TrackedSteps(rest)
        self.has_final_steps = bool(self._tracked.after)
        is_native = all(isinstance(step, CaseTransform) for step in rest)
        transforms = steps if is_native else [*self.loading, self._tracked]
        # This library's steps store nothing between cases.
        is_stateless = all(type(s).__module__.startswith("hybridseg.") for s in (self, *steps))
        super().__init__(transforms, is_stateless, **options)

    def load_for_planning(self, data: Case) -> Case:
        """Return the loaded case, with the input of the resampling step as ``planning_input``."""
        case = self._tracked.transform_label(Compose(self.loading)(data))
        view = self._tracked.transform_input(case)[1]
        return case | {"planning_input": view | {"original": view["image"]}}

    def omit_resampling(self) -> Pipeline:
        """Return the steps that scoring needs when no network runs."""
        native = [step for step in self._tracked.before if isinstance(step, CaseTransform)]
        return Pipeline([*self.loading, self._tracked.transform_label, *native], self.is_stateless)


def flatten_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield from flatten_steps(step.transforms) if type(step) is Compose else [step]


class _TrackedSteps(CaseTransform):
    """The steps after ``LoadCased``. Those for the label alone run first, on its own grid."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.label_steps: list[ExternalStep] = []
        self.before: list[Step | ExternalStep] = []
        self.after: list[Step | ExternalStep] = []
        stage = self.before
        for step in steps:
            if getattr(step, "creates_grid", False):
                self.resample, stage = step, self.after
            elif isinstance(step, CaseTransform):
                stage.append(step)
            else:
                external = ExternalStep(step, "preprocessing")
                if "label" in (getattr(step, name, None) for name in LABEL_ARGUMENTS):
                    raise UserError(f"{external.name} reads the label, which inference lacks.")
                (self.label_steps if external.keys == ("label",) else stage).append(external)

    def __call__(self, data: Case) -> Case:
        case, view, before = self.transform_input(self.transform_label(data))
        view = self.resample(view)
        inner, after = view["grid"], list[VoxelMap]()
        affine = inner.get_affine(get_input_affine(view))
        for step in self.after:
            if isinstance(step, ExternalStep):
                grid = ComposedGrid((), inner, tuple(after))
                view, voxel_map = _run_on_network_grid(step, view | {"grid": grid}, affine)
                if voxel_map:
                    after.append(voxel_map)
                    affine = affine @ voxel_map.matrix
            else:
                view = step(view)
        if "frames" in view and "frames" not in case:  # A cine volume's channels became frames.
            view["original"] = np.moveaxis(case["original"], 0, -1)[None]
        if before and "field" in view:
            view["field"] = replace(view["field"], mask=invert_maps(before, view["field"].mask))
            view["region"] = view["field"].mask
        grid = ComposedGrid(before, inner, tuple(after)) if before or after else inner
        originals = {key: case[key] for key in INPUT_GRID_KEYS if key in case}
        view.pop("input_affine", None)
        return view | originals | {"grid": grid, "grid_affine": affine}

    def transform_label(self, case: Case) -> Case:
        for step in self.label_steps if "label" in case else ():
            result = step.run(case, {"label": _add_channel(case["label"])}, get_input_affine(case))
            if result.voxel_map:
                raise step.build_error(case, "moves the label off its image")
            case = case | {"label": convert_to_ids(step, case, result.values)}
        return case

    def transform_input(self, case: Case) -> tuple[Case, Case, tuple[VoxelMap, ...]]:
        """Run the steps before the resampling.

        Returns:
            The case on its own grid, the case as those steps leave it, and their changes of grid.
        """
        view, voxel_maps = case, list[VoxelMap]()
        for step in self.before:
            if not isinstance(step, ExternalStep):
                view = step(view)
                continue
            frames = [frame.astype(np.float32) for frame in split_frames(view)]
            label = view.get("label")
            results = _run_on_frames(step, view, frames, label, get_input_affine(view))
            images = [result.values.numpy() for result in results]
            view = results[0].data | view
            view["image"] = np.stack(images, -1) if "frames" in view else images[0]
            if "display" in view:
                view["display"] = to_byte_range(view["image"])
            if voxel_map := results[0].voxel_map:
                voxel_maps.append(voxel_map)
                view |= _move_to_grid(view, voxel_map)
            elif _changes_label(results[0], label):
                if voxel_maps:
                    raise _build_label_error(step, case)
                view["label"] = convert_to_ids(step, case, results[0].data["label"])
                case = case | {"label": view["label"]}
        return case, view, tuple(voxel_maps)


def convert_to_ids(step: ExternalStep, case: Case, values: Any) -> NDArray:
    """Return the mask that ``step`` made as integers, with no channel axis."""
    mask = np.asarray(values)
    if len(mask) != 1 or (mask != mask.round()).any() or mask.min() < 0:
        raise step.build_error(case, "must leave one channel of class ids")
    return mask[0].astype(np.uint8 if mask.max() < 256 else np.int32)


def _run_on_network_grid(
    step: ExternalStep, case: Case, affine: NDArray
) -> tuple[Case, VoxelMap | None]:
    label = None
    if "label" in case:
        ids, indices = np.unique(case["label"], return_inverse=True)
        label = ids[case["grid"].apply_to_labels(indices.astype(np.uint8), len(ids))]
    frames = list(regroup_frames([case["image"]], case)) if "frames" in case else [case["image"]]
    results = _run_on_frames(step, case, frames, label, affine)
    if len(results[0].values) != len(frames[0]):
        raise step.build_error(case, "changes the number of channels. List it before Preprocessd")
    if not results[0].voxel_map and _changes_label(results[0], label):
        raise _build_label_error(step, case)
    image = join_frames([result.values for result in results], case)
    return results[0].data | case | {"image": image}, results[0].voxel_map


def _run_on_frames(
    step: ExternalStep, case: Case, frames: Sequence[Any], label: NDArray | None, affine: NDArray
) -> list[StepResult]:
    """Run ``step`` on each frame. In inference, one that names the label gets an empty one."""
    if label is None and "label" in step.keys:
        label = np.zeros(frames[0].shape[1:], np.uint8)
    labels = {} if label is None else {"label": _add_channel(label)}
    results = [step.run(case, {"image": frame} | labels, affine) for frame in frames]
    matrices = {r.voxel_map and (r.voxel_map.matrix.tobytes(), r.values.shape) for r in results}
    if len(matrices) > 1:
        raise step.build_error(case, "moves each frame differently")
    for result in results if "label" not in case else ():
        result.data.pop("label", None)
    return results


def _move_to_grid(case: Case, voxel_map: VoxelMap) -> Case:
    masks = (key for key in ("label", "ignored", "region") if key in case)
    moved: Case = {key: voxel_map.apply(case[key]) for key in masks}
    if "field" in case:
        zoom = abs(np.linalg.det(voxel_map.matrix)) ** -0.5
        field = case["field"]
        moved["field"] = replace(
            field, mask=voxel_map.apply(field.mask), diameter=zoom * field.diameter
        )
    affine = get_input_affine(case) @ voxel_map.matrix
    if "geometry" in case:
        shape = voxel_map.output_shape
        return moved | {"geometry": replace(case["geometry"], shape=shape, affine=affine)}
    return moved | {"input_affine": affine}


def _add_channel(label: NDArray) -> torch.Tensor:
    return torch.from_numpy(label.astype(np.float32))[None]


def _changes_label(result: StepResult, label: NDArray | None) -> bool:
    return label is not None and not np.array_equal(result.data["label"], label[None])


def _build_label_error(step: ExternalStep, case: Case) -> UserError:
    fault = 'changes the label after resampling. Give it keys="label", or list it after LoadCased'
    return step.build_error(case, fault)
