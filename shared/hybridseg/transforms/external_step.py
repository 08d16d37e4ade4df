"""Running a MONAI or user-written dictionary transform, and measuring how it moves the voxels."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from monai.data import MetaTensor
from monai.data.utils import to_affine_nd
from monai.transforms import RandomizableTrait, apply_transform
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from hybridseg.data.case import Case
from hybridseg.errors import UserError, find_user_error, iterate_causes
from hybridseg.hardware import is_out_of_memory
from hybridseg.transforms.composed_grid import VoxelMap

NON_SPATIAL_MODULES = ("monai.transforms.intensity.", "monai.transforms.post.")
# Where the two probe blocks start along each axis, as fractions of its size. No flip or
# transposition maps their common centroid onto itself.
PROBE_STARTS = ((0.12, 0.25, 0.6), (0.37, 0.45, 0.8))
MIN_PROBE_SHIFT = 0.75  # In voxels. A filter with an even kernel shifts by 0.5.
MAX_FIT_ERROR = 0.75  # In voxels. Nearest-neighbor sampling alone causes 0.5.
MAX_FIT_POINTS = 10_000


class StepResult(NamedTuple):
    """``data`` is the transform's output. ``voxel_map`` is None unless it changed the grid."""

    values: Tensor
    voxel_map: VoxelMap | None
    data: dict[str, Any]


class ExternalStep:
    """Gives ``transform`` channel-first ``MetaTensor``s with their true affine.

    Args:
        transform: a deterministic dictionary transform.
        config_id: where the config lists it, for error messages.
    """

    def __init__(self, transform: Callable[..., Any], config_id: str) -> None:
        self.transform = transform
        self.name = f"{getattr(transform, '__name__', type(transform).__name__)} in {config_id}"
        self.keys = tuple(getattr(transform, "keys", ()))
        self._is_spatial: bool | None = None
        if type(transform).__module__.startswith(NON_SPATIAL_MODULES):
            self._is_spatial = False
        if isinstance(transform, RandomizableTrait):
            raise UserError(f"{self.name} is random. List it in train#random_transforms.")

    def run(self, case: Case, arrays: dict[str, Any], affine: NDArray) -> StepResult:
        """Transform ``arrays``, which replace their keys in ``case``. The first one is tracked."""
        key, values = next(iter(arrays.items()))
        values, dims = torch.as_tensor(values), values.ndim - 1
        data = self._call(case, arrays, affine)
        output = _to_tensor(data[key])
        output = output[None] if output.ndim == dims else output
        if output.ndim != values.ndim:
            raise self.build_error(case, f"changes the number of axes of {key}")
        affine = to_affine_nd(3, affine)
        output_affine = np.asarray(getattr(data[key], "affine", affine))
        matrix = to_affine_nd(dims, np.linalg.solve(affine, to_affine_nd(3, output_affine)))
        shapes = tuple(values.shape[1:]), tuple(output.shape[1:])
        if np.allclose(matrix, np.eye(dims + 1), atol=1e-4):
            if shapes[0] == shapes[1] and not self._moves_voxels(case, arrays, affine, output):
                return StepResult(output, None, data)
            is_tracked = type(self.transform).__module__.startswith("monai.transforms.croppad.")
            matrix = matrix if is_tracked else self._fit_inverse(case, data, key, shapes[0])
        return StepResult(output, VoxelMap(matrix.round(6), *shapes), data)

    def build_error(self, case: Case, fault: str) -> UserError:
        return UserError(f"{case['files']['image']}: {self.name} {fault}.")

    def _call(self, case: Case, arrays: dict[str, Any], affine: NDArray) -> dict[str, Any]:
        meta = {"filename_or_obj": str(case["files"]["image"]), "original_channel_dim": 0}
        data = {key: value for key, value in case.items() if key != "image_meta_dict"}
        for key, values in arrays.items():
            tensor = torch.as_tensor(values).to(torch.float32, copy=True)
            data[key] = MetaTensor(tensor, torch.tensor(to_affine_nd(3, affine)), dict(meta))
        try:
            output = apply_transform(self.transform, data, map_items=False, lazy=False)
        except RuntimeError as error:
            if find_user_error(error) or is_out_of_memory(error):
                raise
            *_, cause = iterate_causes(error)
            raise self.build_error(case, f"raised {cause!r}") from error
        if not isinstance(output, dict) or not arrays.keys() <= output.keys():
            raise self.build_error(case, f"must return a dict with {', '.join(arrays)}")
        return output

    def _moves_voxels(
        self, case: Case, arrays: dict[str, Any], affine: NDArray, output: Tensor
    ) -> bool:
        """Detect a change of grid that the affine does not record, from two probe images."""
        key, values = next(iter(arrays.items()))
        values = torch.as_tensor(values).float()
        if self._is_spatial is not None or values.equal(output):
            return bool(self._is_spatial)
        minimum = float(values.min())
        maximum = max(float(values.max()), minimum + 1)
        is_in_block, responses = np.zeros(values.shape[1:], bool), []
        for starts in PROBE_STARTS:
            block = tuple(
                slice(start := int(fraction * size), start + max(1, size // 8))
                for fraction, size in zip(starts, values.shape[1:], strict=False)
            )
            probe = torch.full_like(values, minimum)
            probe[:, *block], is_in_block[block] = maximum, True
            responses.append(_to_tensor(self._call(case, arrays | {key: probe}, affine)[key]))
        if any(response.numel() != output.numel() for response in responses):
            return False  # A crop that depends on the content, and has cropped nothing here.
        difference = (responses[0] - responses[1]).abs().reshape(output.shape).sum(0).cpu().numpy()
        is_changed = difference > difference.max() / 2
        self._is_spatial = False
        if (is_changed & ~is_in_block).any():
            shift = np.subtract(*map(ndimage.center_of_mass, (is_changed, is_in_block)))
            self._is_spatial = bool(np.abs(shift).max() >= MIN_PROBE_SHIFT)
        return self._is_spatial

    def _fit_inverse(
        self, case: Case, data: dict[str, Any], key: str, input_shape: tuple[int, ...]
    ) -> NDArray:
        """Return the matrix of a transform with an ``inverse``, by inverting voxel coordinates."""
        error = self.build_error(
            case,
            "moves voxels in a way that cannot be inverted. A spatial transform must be affine, "
            "and either update the MetaTensor's affine or define inverse()",
        )
        if (inverse := getattr(self.transform, "inverse", None)) is None:
            raise error
        output, dims = data[key], len(input_shape)
        # Coordinates start at 1, so that padding is told from the first voxel.
        coordinates = MetaTensor(np.indices(output.shape[1:], np.float32) + 1)
        if isinstance(output, MetaTensor):
            coordinates.affine = output.affine
            coordinates.applied_operations = copy.deepcopy(output.applied_operations)
        try:
            restored = _to_tensor(inverse(data | {key: coordinates})[key]).numpy()
        except (NotImplementedError, RuntimeError, IndexError) as cause:
            raise error from cause
        if restored.shape != (dims, *input_shape):
            raise error
        points = np.argwhere((restored >= 1).all(0))
        points = np.random.default_rng(0).permutation(points)[:MAX_FIT_POINTS]
        sources, targets = np.c_[points, np.ones(len(points))], restored[:, *points.T].T - 1
        solution, _, rank, _ = np.linalg.lstsq(sources, targets)
        forward = np.r_[solution.T, np.eye(dims + 1)[-1:]]
        is_affine = rank > dims and np.abs(sources @ solution - targets).max() <= MAX_FIT_ERROR
        is_identity = restored.shape[1:] == output.shape[1:] and np.allclose(
            forward, np.eye(dims + 1), atol=1e-4
        )
        if not is_affine or is_identity:  # Lambdad's default inverse does nothing.
            raise error
        return np.linalg.inv(forward)


def _to_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.as_subclass(Tensor).float()
    return torch.from_numpy(np.array(values, np.float32))
