"""Subjects for the trainable bundles that need no data: generated images, and very short runs."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.workers import CHECKOUT, run_bundle_command, run_in_subprocess
from hybridseg.data.phantoms import write_retina_phantoms
from hybridseg.io.json_file import read_json

CASE_COUNT, TRAINING_MINUTES = 6, 0.5
FAT_INTENSITY, BALL_INTENSITIES = -100, (60, 150, 240)  # In Hounsfield units.


def _generate_scene(shape: tuple[int, ...], seed: int) -> tuple[NDArray, NDArray]:
    """Return the image and label of a noisy body in air, with a ball of each class."""
    rng = np.random.default_rng(seed)
    axes = np.meshgrid(
        *(np.linspace(-1, 1, n, dtype="f4") for n in shape), indexing="ij", sparse=True
    )
    image, label = np.full(shape, -1000, np.int16), np.zeros(shape, np.uint8)
    image[np.broadcast_to(axes[0] ** 2 + axes[1] ** 2 < 0.9, shape)] = FAT_INTENSITY
    for index, (value, x) in enumerate(zip(BALL_INTENSITIES, (-0.4, 0, 0.4), strict=True), 1):
        center = [x, *rng.uniform(-0.15, 0.15, len(shape) - 1)]
        ball = (
            sum((axis - coordinate) ** 2 for axis, coordinate in zip(axes, center, strict=True))
            < 0.07
        )
        image[ball], label[ball] = value, index
    return image + rng.integers(-20, 21, shape, np.int16), label


def _write_volumes(
    lengths: tuple[int, ...], directory: Path, seeds: range, shape: tuple[int, ...]
) -> None:
    affine = np.diag([*np.divide(lengths, shape), 1])
    for seed in seeds:
        for kind, values in zip(("images", "labels"), _generate_scene(shape, seed), strict=True):
            (directory / kind).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(values, affine).to_filename(directory / kind / f"{seed}.nii.gz")


def _write_images_2d(directory: Path, seeds: range, shape: tuple[int, ...]) -> None:
    for seed in seeds:
        image, label = _generate_scene(shape, seed)
        gray = (image.clip(-200, 300) // 2 + 100).astype(np.uint8)
        for kind, values in (("images", np.dstack([gray] * 3)), ("labels", 1 * (label == 3))):
            (directory / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values.astype(np.uint8)).save(directory / kind / f"{seed}.png")


def _write_retinas(directory: Path, seeds: range, shape: tuple[int, ...]) -> None:
    write_retina_phantoms(directory, seeds, shape[0])


_write_abdomens = partial(_write_volumes, (360, 360, 270))
Write = Callable[[Path, range, tuple[int, ...]], None]
# For each bundle, its images' writer, and their small and large shapes.
IMAGES: dict[str, tuple[Write, tuple[int, ...], tuple[int, ...]]] = {
    "pda_unet_retina": (_write_retinas, (565,), (2400,)),
    "swin_link_thyroid": (_write_images_2d, (360, 560), (1080, 1440)),
    "auto_segmentation": (_write_images_2d, (256, 256), (1080, 1440)),
    "nnwnet_2d": (_write_images_2d, (256, 256), (1080, 1440)),
    "nnwnet_3d": (partial(_write_volumes, (36, 48, 36)), (36, 48, 36), (180, 240, 180)),
    "cotr_btcv": (_write_abdomens, (96, 96, 54), (512, 512, 90)),
    "doutransnet_synapse": (_write_abdomens, (96, 96, 54), (512, 512, 90)),
    "doutransnet_acdc": (partial(_write_volumes, (200, 200, 100)), (128, 128, 10), (512, 512, 20)),
}


def get_directories(name: str, parent: Path) -> list[Path]:
    """Return where the small and the large images of the bundle `name` are written."""
    return [parent / "×".join(map(str, shape)) for shape in IMAGES[name][1:]]


def write_small_and_large(name: str, parent: Path) -> list[Path]:
    """Write several small labelled images and one large one. Return their two directories."""
    (write, small, large), directories = IMAGES[name], get_directories(name, parent)
    write(directories[0], range(CASE_COUNT), small)
    write(directories[1], range(CASE_COUNT, CASE_COUNT + 1), large)
    return directories


def get_offline_flags(bundle: Path) -> dict[str, bool]:
    """Return the flags under which training `bundle` downloads nothing."""
    return {"pretrained": False} if "pretrained" in read_json(bundle / "configs/train.json") else {}


def generate_runs(scratch: Path, device: str) -> Iterator[tuple[Path, Path]]:
    """Yield each bundle's run with its small training images, then with its large images."""
    for name in IMAGES:
        directories = write_small_and_large(name, scratch / name)
        run = bundle = CHECKOUT / "bundles" / name
        if name != "pda_unet_retina":  # Its shipped weights also segment the generated 2D images.
            run = scratch / name / name
            flags = {
                "dataset_dir": directories[0],
                "output_dir": run,
                "max_minutes": TRAINING_MINUTES,
            }
            flags |= {"device": device} | get_offline_flags(bundle)
            run_in_subprocess(partial(run_bundle_command, "training", bundle, **flags))
        yield from ((run, directory) for directory in directories)
