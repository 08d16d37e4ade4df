"""nnU-Net's rules (Isensee et al., 2021) for spacing, patch and batch, at its 8 GB budget."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from hybridseg.planning.fingerprint import Fingerprint
from hybridseg.transforms.preprocess import MAX_ANISOTROPY

CONFIGURATIONS = ("2d", "3d_fullres", "3d_lowres")
INITIAL_VOXELS = {2: 2048**2, 3: 256**3}
# The elements of a plain U-Net's feature maps that one batch may have.
BUDGET = {2: 12 * 85e6, 3: 2 * 560e6}
BASE_WIDTH, MAX_WIDTH = 32, {2: 512, 3: 320}
MIN_STRIDED_SIZE, MIN_SINGLE_STRIDED_SIZE = 8, 12
MAX_DATASET_FRACTION = 0.05
MIN_IMAGE_FRACTION = 0.25
SPACING_GROWTH = 1.03


@dataclass(frozen=True)
class Configuration:
    """One of nnU-Net's `CONFIGURATIONS`, planned for a data set."""

    spacing: NDArray
    median_shape: NDArray
    patch_size: NDArray
    batch_size: int
    batch_dice: bool


def build_configurations(fingerprint: Fingerprint) -> dict[str, Configuration]:
    """Return the configurations that nnU-Net plans for `fingerprint`, by name."""
    spacing = get_target_spacing(fingerprint)
    shape = fingerprint.get_median_shape(spacing)
    configurations = {"2d": plan_configuration(fingerprint, spacing[-2:], shape)}
    if not fingerprint.has_volumes:
        return configurations
    fullres = lowres = plan_configuration(fingerprint, spacing, shape)
    candidates = iterate_coarser_spacings(spacing)
    while lowres.patch_size.prod() < MIN_IMAGE_FRACTION * lowres.median_shape.prod():
        coarse = next(candidates)
        lowres = plan_configuration(fingerprint, coarse, shape * spacing / coarse)
    if shape.prod() < 2 * lowres.median_shape.prod():
        return configurations | {"3d_fullres": fullres}
    return configurations | {"3d_fullres": replace(fullres, batch_dice=True), "3d_lowres": lowres}


def get_target_spacing(fingerprint: Fingerprint) -> NDArray:
    """Return the median spacing of `fingerprint`, but finer across few, thick slices."""
    spacing, shape = np.median(fingerprint.spacings, axis=0), np.median(fingerprint.shapes, axis=0)
    if (
        spacing[0] > MAX_ANISOTROPY * spacing[1:].max()
        and MAX_ANISOTROPY * shape[0] < shape[1:].min()
    ):
        spacing[0] = max(np.percentile(fingerprint.spacings[:, 0], 10), spacing[1:].max())
    return spacing


def iterate_coarser_spacings(spacing: NDArray) -> Iterator[NDArray]:
    """Yield spacings increasing from `spacing`. Axes under half the coarsest increase first."""
    while True:
        fine = spacing.max() > 2 * spacing
        spacing = np.where(fine | ~fine.any(), spacing * SPACING_GROWTH, spacing)
        yield spacing


def plan_configuration(
    fingerprint: Fingerprint, spacing: NDArray, median_shape: NDArray
) -> Configuration:
    """Return the largest patch at `spacing` of which two fit `BUDGET`, and the largest batch."""
    dims, class_count = len(spacing), len(fingerprint.classes)
    shape = median_shape[-dims:]
    cube = np.round((INITIAL_VOXELS[dims] * spacing.prod()) ** (1 / dims) / spacing)
    patch = _pad_patch(np.minimum(cube, np.round(shape)), spacing)
    while 2 * _count_activations(patch, spacing, class_count) > BUDGET[dims]:
        longest = np.arange(dims) == np.argsort(patch / shape)[-1]
        # The decrement is the total stride that the reduced patch would have.
        trial = patch - longest * _get_total_strides(patch, spacing)
        patch = _pad_patch(patch - longest * _get_total_strides(trial, spacing), spacing)
    memory_limit = BUDGET[dims] / _count_activations(patch, spacing, class_count)
    dataset_limit = (
        MAX_DATASET_FRACTION * len(fingerprint.shapes) * median_shape.prod() / patch.prod()
    )
    batch = max(2, round(min(memory_limit, dataset_limit)))
    return Configuration(spacing, shape, patch.astype(int), batch, batch_dice=dims == 2)


def iterate_strides(
    patch: NDArray,
    spacing: NDArray,
    min_size: int = MIN_STRIDED_SIZE,
    min_single_size: int = MIN_SINGLE_STRIDED_SIZE,
) -> Iterator[NDArray]:
    """Yield the stride of each level. An axis is halved only if its spacing is among the finest.

    Args:
        patch: the input size.
        spacing: the input spacing.
        min_size: the size under which an axis is not halved.
        min_single_size: the same, if it is the only axis to halve.
    """
    while (is_large_enough := patch >= min_size).any():
        halved = is_large_enough & (spacing < 2 * spacing[is_large_enough].min())
        if halved.sum() == 1 and patch[halved] < min_single_size:
            return
        yield (stride := 1 + halved)
        patch, spacing = np.ceil(patch / stride), spacing * stride


def get_level_widths(levels: int, dims: int) -> NDArray:
    """Return the channel counts of nnU-Net's first `levels` levels in `dims` dimensions."""
    return np.minimum(BASE_WIDTH * 2 ** np.arange(levels), MAX_WIDTH[dims])


def _get_total_strides(patch: NDArray, spacing: NDArray) -> NDArray:
    return np.prod([np.ones(len(patch)), *iterate_strides(patch, spacing)], axis=0)


def _pad_patch(patch: NDArray, spacing: NDArray) -> NDArray:
    multiples = _get_total_strides(patch, spacing)
    return np.ceil(patch / multiples) * multiples


def _count_activations(patch: NDArray, spacing: NDArray, class_count: int) -> float:
    """Count two maps a level in the encoder, three in the decoder, and two in the bottleneck."""
    voxels = patch.prod() / np.cumprod([1, *map(np.prod, iterate_strides(patch, spacing))])
    widths = get_level_widths(len(voxels), len(patch))
    return float(5 * (voxels @ widths) - 3 * voxels[-1] * widths[-1] + class_count * voxels[0])
