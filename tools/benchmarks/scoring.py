"""Evaluation against MONAI's metrics and DeepMind's ``surface-distance``, from files to scores."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median

import numpy as np
import torch
from monai import metrics, transforms
from monai.networks.utils import one_hot
from torch import Tensor

from benchmarks.pipelines import get_mask_path
from benchmarks.subjects import Subject
from benchmarks.workers import (
    PEERS,
    Task,
    Worker,
    measure_seconds,
    run_bundle_command,
    run_in_subprocess,
    time_alternately,
)
from hybridseg.data.classes import Classes
from hybridseg.io.images import write_mask
from hybridseg.metrics.accumulator import MetricAccumulator
from hybridseg.transforms.load import LoadCased

HEADING = "Scores alone | MONAI | `surface-distance` | The command | MONAI, from files"

Pair = tuple[Path, Path]
Masks = tuple[Tensor, Tensor, int, list[float]]


def compare(subject: Subject) -> Iterator[str]:
    """Yield a row that times Dice, HD95 and ASD. hybridseg also computes its other metrics."""
    data, masks = subject.images[0].parents[1], subject.create_directory()
    paths = {"dataset_dir": data / "images", "output_dir": masks}
    run_in_subprocess(
        partial(run_bundle_command, "inference", subject.run, **paths, **subject.flags)
    )
    labels = [
        data / "labels" / get_mask_path(i, data).name.replace("_seg", "") for i in subject.images
    ]
    classes = Classes(subject.settings["labels"])
    for case, path in zip(subject.cases, labels, strict=True):
        loaded = LoadCased(None, subject.pairs)(case)
        ids = classes.to_ids(classes.to_indices(loaded["label"], path))  # The masks' ids.
        write_mask(path, ids, loaded.get("geometry"))
    pairs = [
        (get_mask_path(i, masks), label) for i, label in zip(subject.images, labels, strict=True)
    ]
    flags = {"pred_dir": masks, "subset": "all", "output_dir": subject.create_directory()}
    command = partial(run_bundle_command, "evaluation", subject.run, dataset_dir=data, **flags)
    with Worker() as first, Worker() as second:
        scorers = (_score_with_hybridseg, _score_with_monai, _score_with_surface_distance)
        hybridseg_seconds, *peers = (
            first.run_task(partial(_time_scorer, scorer, pairs, subject.rounds))
            for scorer in scorers
        )
        tasks: dict[Worker, Task] = {
            first: command,
            second: partial(_score_files_with_monai, pairs),
        }
        command_seconds, stock = time_alternately(tasks, subject.rounds)
    cells = [
        f"{seconds / len(pairs):.3g} s" + (f" ({seconds / base:.1f}x)" if base else "")
        for seconds, base in (
            (hybridseg_seconds, 0),
            *((peer, hybridseg_seconds) for peer in peers),
            (command_seconds, 0),
            (stock, command_seconds),
        )
    ]
    yield " | ".join(cells)


def _read_masks(files: Pair) -> Masks:
    """Return the class indices of a mask and its label, the class count and the spacing."""
    load = transforms.LoadImage(dtype=np.int16)
    pred, label = map(load, files)
    present = np.bincount(label.numpy().ravel("K")) > 0
    table = np.pad(present.cumsum() - 1, (0, 2**15)).astype(np.uint8)
    first, second = (torch.from_numpy(table[mask.numpy()]) for mask in (pred, label))
    return first, second, int(present.sum()), label.pixdim.tolist()[: label.ndim]


def _time_scorer(scorer: Callable[..., object], pairs: list[Pair], rounds: int) -> float:
    sys.path.append(str(PEERS))
    return sum(
        median(measure_seconds(partial(scorer, *masks)) for _ in range(rounds))
        for masks in map(_read_masks, pairs)
    )


def _score_files_with_monai(pairs: list[Pair]) -> None:
    for files in pairs:
        _score_with_monai(*_read_masks(files))


def _score_with_hybridseg(
    pred: Tensor, label: Tensor, class_count: int, spacing: list[float]
) -> None:
    accumulator = MetricAccumulator(list(map(str, range(class_count))))
    accumulator.add("", pred.numpy().T, label.numpy().T, spacing=np.array(spacing[::-1]))


def _score_with_monai(pred: Tensor, label: Tensor, class_count: int, spacing: list[float]) -> None:
    pred, label = (one_hot(mask[None, None], class_count, torch.uint8) for mask in (pred, label))
    metrics.compute_dice(pred, label, include_background=False)
    metrics.compute_hausdorff_distance(pred, label, percentile=95, spacing=spacing)
    metrics.compute_average_surface_distance(pred, label, symmetric=True, spacing=spacing)


def _score_with_surface_distance(
    pred: Tensor, label: Tensor, class_count: int, spacing: list[float]
) -> None:
    peer = import_module("surface_distance")
    for index in range(1, class_count):
        predicted, expected = pred.numpy() == index, label.numpy() == index
        peer.compute_dice_coefficient(expected, predicted)
        if predicted.any():  # It fails on an empty mask under NumPy 2.
            distances = peer.compute_surface_distances(expected, predicted, spacing)
            peer.compute_robust_hausdorff(distances, 95)
            peer.compute_average_surface_distance(distances)
