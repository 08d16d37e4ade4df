"""Reading the voxels of a DICOM series. This module returns no tags but the geometry."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from hybridseg.io import dicom
from hybridseg.io.dicom_stack import read_stack
from hybridseg.io.dicom_values import fill_padding, find_padding, narrow_dtype, to_modality_units
from hybridseg.io.geometry import Volume
from hybridseg.io.reading import translate_read_errors


def read_series(path: Path, *, is_mask: bool = False) -> Volume:
    """Return the series in modality units, applying each slice's own rescale. Phases are channels.

    Where the slice step changes, an image is interpolated linearly, and a mask takes the nearest
    slice.
    """
    phases, geometry, warnings = read_stack(path)
    planes = [plane for phase in phases for plane in phase]
    slice_indices: dict[Path, dict[int, int]] = defaultdict(dict)
    for slice_index, plane in enumerate(planes):
        slice_indices[plane.path][plane.frame] = slice_index
    slices: list[NDArray] = [np.empty(0)] * len(planes)
    padding: list[NDArray | None] = [None] * len(planes)

    def decode_file(file: Path) -> None:
        with translate_read_errors(file):
            dataset = dicom.read_dataset(file, pixels=True)
            for frame_index, frame in enumerate(dicom.decode_frames(file, dataset)):
                index = slice_indices[file][frame_index]
                slices[index] = narrow_dtype(to_modality_units(frame, dataset, frame_index))
                padding[index] = find_padding(frame, dataset)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(decode_file, slice_indices))
    voxels = np.stack(slices)
    fill_padding(voxels, padding)
    voxels = voxels.reshape(len(phases), -1, *voxels.shape[1:])
    if geometry.slice_offsets is not None and not is_mask:
        voxels = _interpolate_slices(voxels, geometry.slice_offsets)
    values = voxels.transpose(0, 3, 2, 1)
    return Volume(geometry.expand_slices(values) if is_mask else values, geometry, warnings)


def _interpolate_slices(voxels: NDArray, offsets: NDArray) -> NDArray:
    """Return (phase, slice, row, column) ``voxels``, which lie at ``offsets``, at each integer."""
    sources = np.interp(range(round(offsets[-1]) + 1), offsets, range(len(offsets)))
    result = np.empty((len(voxels), len(sources), *voxels.shape[2:]), voxels.dtype)
    for index, source in enumerate(sources.tolist()):
        lower = min(int(source), len(offsets) - 2)
        values = (lower + 1 - source) * voxels[:, lower] + (source - lower) * voxels[:, lower + 1]
        result[:, index] = np.rint(values) if voxels.dtype.kind == "i" else values
    return result
