"""Large CTs: restoring a mask to the scan's grid, and the peak memory of a full command."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import psutil
import torch
from monai import transforms
from monai.data import MetaTensor
from numpy.typing import NDArray
from scipy import ndimage

from benchmarks.workers import Worker, run_bundle_command, run_in_subprocess
from hybridseg.data.case import Case
from hybridseg.data.known_layouts import BTCV_CLASSES
from hybridseg.io.volumes import read_volume
from hybridseg.transforms.load import LoadCased
from hybridseg.transforms.preprocess import Preprocessd
from hybridseg.transforms.restore import RestoreMaskd

SPACINGS = ((2.0, 1.5, 1.5), (5.0, 3.0, 3.0))
LABELS = {str(number): name for number, name in enumerate(BTCV_CLASSES)}
SLICES, SLICE_SPACINGS = 600, (1.0, 3.0)


def compare_restoring(case: Case, scratch: Path, rounds: int) -> Iterator[str]:
    """Yield a table row for each of ``SPACINGS``."""
    path = scratch / "scores.npy"
    for spacing in SPACINGS:
        run_in_subprocess(_write_scores, case, spacing, path)
        cells, times, masks = [], [], []
        for build_restorer in (_build_hybridseg_restorer, _build_stock_restorer):
            with Worker() as worker:
                future = worker.submit(_time_restorer, build_restorer, case, spacing, path, rounds)
                seconds, initial_rss, mask = future.result()
                peak = worker.get_peak_gigabytes()
            cells.append(f"{seconds:.2f} s; {peak - initial_rss:.2f} GB more, {peak:.1f} GB in all")
            times.append(seconds)
            masks.append(mask)
        difference_count, gap = run_in_subprocess(_measure_differences, case, spacing, path, *masks)
        yield (
            f"{'×'.join(f'{size:g}' for size in spacing)} mm | {' | '.join(cells)} | "
            f"{times[1] / times[0]:.0f}x | {difference_count}, with scores up to {gap:.0e} apart"
        )


def _prepare(case: Case, spacing: Sequence[float]) -> Case:
    return Preprocessd(spacing, blend_slices=True)(LoadCased("volume")(case))


def _write_scores(case: Case, spacing: Sequence[float], path: Path) -> None:
    """Save class scores made from the scan's labels, with added noise and blur."""
    prepared = _prepare(case, spacing)
    resampled = prepared["grid"].apply_to_labels(prepared["label"], len(LABELS))
    noise = partial(np.random.default_rng(0).standard_normal, resampled.shape, np.float32)
    maps = (10 * (resampled == index) + 5 * noise() for index in range(len(LABELS)))
    np.save(path, [ndimage.gaussian_filter(scores, 1, output=np.float32) for scores in maps])


def _build_hybridseg_restorer(
    case: Case, spacing: Sequence[float], scores: Path
) -> Callable[[], NDArray]:
    prepared = _prepare(case, spacing) | {"pred": torch.from_numpy(np.load(scores))}
    return lambda: RestoreMaskd(LABELS)(prepared)["pred"]


def _build_stock_restorer(
    case: Case, spacing: Sequence[float], scores: Path
) -> Callable[[], NDArray]:
    """Return a function that restores the mask with ``Invertd`` and an argmax.

    ``Spacingd`` is set to hybridseg's grid, which has the scan's extent, so that masks can be
    equal. It misplaces that grid if a corner of the scan is within a voxel of the origin.
    """
    values = torch.from_numpy(np.load(scores))
    loaded = transforms.LoadImaged("image", ensure_channel_first=True)({"image": case["image"]})
    orient = transforms.Orientationd("image", "SAR", labels=None)
    oriented = MetaTensor(orient(loaded)["image"])
    exact = oriented.pixdim.numpy() * oriented.shape[1:] / values.shape[1:]
    prepare = transforms.Compose([orient, transforms.Spacingd("image", exact, scale_extent=True)])
    prepared = prepare(loaded)
    invert = transforms.Invertd("pred", prepare, "image", nearest_interp=False)

    def restore() -> NDArray:
        inverted = invert(prepared | {"pred": MetaTensor(values)})["pred"].as_tensor()
        return inverted.argmax(0).to(torch.uint8).numpy()

    return restore


def _time_restorer(
    build_restorer: Callable[..., Callable[[], NDArray]],
    case: Case,
    spacing: Sequence[float],
    scores: Path,
    rounds: int,
) -> tuple[float, float, NDArray]:
    """Return the median seconds, the RSS in gigabytes before restoring, and the mask."""
    restore, times = build_restorer(case, spacing, scores), []
    initial_rss = psutil.Process().memory_info().rss / 2**30
    for _ in range(rounds):
        started = time.perf_counter()
        mask = restore()
        times.append(time.perf_counter() - started)
    return float(np.median(times)), initial_rss, mask


def _measure_differences(
    case: Case, spacing: Sequence[float], path: Path, *masks: NDArray
) -> tuple[int, float]:
    """Return the count of voxels where ``masks`` differ, and the maximum score gap there."""
    scores, grid = np.load(path), _prepare(case, spacing)["grid"]
    first, second = (grid.crop(mask) for mask in masks)
    points = np.argwhere(first != second)
    coordinates = ((points + 0.5) * scores.shape[1:] / first.shape - 0.5).T
    sampled = np.array(
        [ndimage.map_coordinates(s, coordinates, order=1, mode="nearest") for s in scores]
    )
    first_scores, second_scores = (
        sampled[mask[*points.T], np.arange(len(points))] for mask in (first, second)
    )
    return len(points), float(np.abs(first_scores - second_scores).max(initial=0))


def measure_long_scans(
    run: Path, case: Case, scratch: Path, flags: dict[str, str]
) -> Iterator[str]:
    """Yield a row with the time and peak memory of inference for each of ``SLICE_SPACINGS``."""
    for spacing in SLICE_SPACINGS:
        run_in_subprocess(_write_long_scan, case["image"], spacing, scratch / "a.nii.gz")
        paths = {"dataset_dir": scratch / "a.nii.gz", "output_dir": scratch / "masks"}
        with Worker() as worker:
            seconds = worker.time_task(
                partial(run_bundle_command, "inference", run, **paths, **flags)
            )
            peak = worker.get_peak_gigabytes()
        yield f"{SLICES} of {spacing:g} mm | {seconds:.0f} s | {peak:.1f} GB"


def _write_long_scan(source: Path, spacing: float, path: Path) -> None:
    """Write ``source`` at slice distance ``spacing``, repeated up to ``SLICES`` slices."""
    volume = read_volume(source)
    zoom = spacing / volume.geometry.spacing[2]
    slice_indices = (np.arange(SLICES) * zoom).astype(int) % volume.values.shape[-1]
    affine = volume.geometry.affine * [1, 1, zoom, 1]
    nibabel.Nifti1Image(volume.values[0][..., slice_indices], affine).to_filename(path)
