"""Synthetic fundus images with exact labels, for running the pipeline without real data."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

RETINA_COLOR = (205, 105, 55)
VESSEL_ABSORPTION = (0.12, 0.3, 0.2)


def generate_retina_phantom(seed: int, size: int = 565) -> tuple[Image.Image, Image.Image]:
    """Return a shaded, noisy fundus image of ``size`` × ``size``, and its 0/255 vessel mask."""
    rng = np.random.default_rng(seed)
    y, x = (np.indices((size, size)) + 0.5) / size * 2 - 1
    field = np.hypot(x, y) < 0.95
    disc = np.array([rng.choice([-0.5, 0.5]), rng.uniform(-0.1, 0.1)])
    vessels = _draw_vessel_tree(rng, size, (disc + 1) / 2 * size) & field

    illumination = (
        1 - 0.3 * (x**2 + y**2) + 0.3 * np.exp(-((x - disc[0]) ** 2 + (y - disc[1]) ** 2) / 0.015)
    )
    shadow = ndimage.gaussian_filter(vessels.astype(np.float32), size / 700)
    image = illumination[..., None] * RETINA_COLOR * (1 - shadow[..., None] * VESSEL_ABSORPTION)
    image = image * rng.uniform(0.8, 1.1) * field[..., None] + rng.normal(4, 1.5, image.shape)
    return (
        Image.fromarray(image.clip(0, 255).astype(np.uint8)),
        Image.fromarray(vessels.astype(np.uint8) * 255),
    )


def _draw_vessel_tree(rng: np.random.Generator, size: int, root: NDArray) -> NDArray[np.bool_]:
    canvas = Image.new("1", (size, size))
    draw = ImageDraw.Draw(canvas)
    branches = [(root, angle, size / 70) for angle in np.arange(5) * 1.26 + rng.uniform(0, 1.26)]
    while branches:
        point, angle, width = branches.pop()
        points = [point]
        for _ in range(rng.integers(6, 14)):
            angle += rng.normal(0, 0.15)
            points.append(points[-1] + size / 50 * np.array([math.cos(angle), math.sin(angle)]))
        draw.line(np.ravel(points).tolist(), fill=1, width=max(1, round(width)), joint="curve")
        if width > size / 180:
            branches += [(points[-1], angle + sign * 0.6, width * 0.7) for sign in (-1, 1)]
    return np.array(canvas)


def write_retina_phantoms(directory: Path, seeds: range, size: int = 565) -> Path:
    """Write one phantom per seed into ``images/`` and ``labels/`` of ``directory``."""
    for seed in seeds:
        for kind, image in zip(
            ("images", "labels"), generate_retina_phantom(seed, size), strict=True
        ):
            (directory / kind).mkdir(parents=True, exist_ok=True)
            image.save(directory / kind / f"eye{seed:02}.png", compress_level=1)
    return directory
