"""A 512-bit hash of an image that changes little under re-encoding, resizing or conversion.

It is a SimHash (the signs of random projections) of a low-resolution texture map. That map has no
intensities. Strong edges and the border of a flat background are attenuated, because different
patients share the outline of a field of view or a brain, and a scanner's text.
"""

import hashlib
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from hybridseg.data.hash_index import HASH_BITS
from hybridseg.io.geometry import Geometry
from hybridseg.transforms.orientation import Orientation

# Runs store hashes, so a change to any of these values changes the stored format.
GRID_SIZE, FINE_GRID_SIZE = 32, 80
SAMPLING_SIGMA, FLAT_MARGIN = 0.7, 3  # In grid cells.
FLAT_RANGE, NOISE_FLOOR = 0.015, 0.002  # As fractions of the sampled image's std.
MIN_TEXTURED_CELLS = 256  # With fewer, the registered brains of different patients match.
FEATURE_COUNT = 1024
LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def compute_perceptual_hashes(pixels: NDArray, geometry: Geometry | None = None) -> list[str]:
    """Return the hex hashes of a channel-first image, or none if it has too little texture.

    The first is the one to store, and all serve to look up stored ones. A 2D image has hashes for
    its flips and rotations by 90 degrees, as a converter may apply or drop an EXIF orientation.
    One that is mostly background is also hashed on a finer grid.
    """
    if pixels.ndim > 3:
        volume = pixels.reshape(-1, *pixels.shape[-3:])[0]
        if geometry is not None:
            volume = Orientation.from_geometry(geometry).apply(volume)
        slice_weights = _get_gaussian_weights(len(volume), GRID_SIZE, SAMPLING_SIGMA)
        return _hash_grid(np.tensordot(slice_weights, _sample_planes(volume, GRID_SIZE), 1))[0]
    luma_weights = LUMA_WEIGHTS if len(pixels) == 3 else (1,)
    hashes = []
    for size in (GRID_SIZE, FINE_GRID_SIZE):
        sampled = np.tensordot(luma_weights, _sample_planes(pixels[: len(luma_weights)], size), 1)
        grid_hashes, textured_cells = _hash_grid(sampled)
        hashes += grid_hashes
        if textured_cells > 2 * MIN_TEXTURED_CELLS:  # Then no copy is stored by its finer hash.
            break
    return hashes


def _hash_grid(sampled: NDArray) -> tuple[list[str], float]:
    """Return the hashes of a resampled image, and the number of its cells that have texture."""
    if sampled.std() <= 1e-6 * abs(sampled.mean()):
        return [], 0
    sampled = sampled / sampled.std()
    interior = _compute_interior_weights(sampled)
    if (textured_cells := interior.sum()) < MIN_TEXTURED_CELLS:
        return [], textured_cells
    variants = [texture := _compute_texture(sampled, interior)]
    if texture.ndim == 2:
        variants = [np.rot90(plane, count) for plane in (texture, texture.T) for count in range(4)]
    # A signed sum of blocks keeps the angles between grids, and needs no larger projection.
    signs = _get_random_signs()
    features = np.pad(
        np.reshape(variants, (-1, texture.size)), ((0, 0), (0, -texture.size % FEATURE_COUNT))
    )
    blocks = features.reshape(len(variants), -1, FEATURE_COUNT)
    projected = (blocks * signs[-blocks.shape[1] :]).sum(axis=1) @ signs[:HASH_BITS].T
    return [np.packbits(row > 0).tobytes().hex() for row in projected], textured_cells


def _sample_planes(planes: NDArray, size: int) -> NDArray:
    """Resample each plane to ``size`` × ``size``, copying one plane at a time."""
    rows, columns = (_get_gaussian_weights(n, size, SAMPLING_SIGMA) for n in planes.shape[1:])
    finite = (
        np.nan_to_num(plane.astype(float), copy=False, posinf=0, neginf=0) for plane in planes
    )
    return np.array([rows @ plane @ columns.T for plane in finite])


def _compute_interior_weights(sampled: NDArray) -> NDArray:
    """Return weights from 0, within ``FLAT_MARGIN`` of a flat background, to 1."""
    ranges = ndimage.maximum_filter(sampled, 3) - ndimage.minimum_filter(sampled, 3)
    textured = ranges**2 / (ranges**2 + FLAT_RANGE**2)
    return _blur(ndimage.minimum_filter(textured, 2 * FLAT_MARGIN + 1), SAMPLING_SIGMA) ** 2 + 1e-6


def _compute_texture(sampled: NDArray, interior: NDArray) -> NDArray:
    """Return the high-pass image, attenuated where its contrast is above the typical one."""
    detail = sampled - _blur(sampled, 1)
    contrast = _blur(abs(detail), 1)
    contrast /= np.exp(np.average(np.log(contrast + NOISE_FLOOR), weights=interior))
    texture = detail / (1 + contrast) / (1 + contrast**2)
    return interior * (texture - _blur(interior * texture, 2) / _blur(interior, 2))


def _blur(grid: NDArray, sigma: float) -> NDArray:
    weights = _get_gaussian_weights(len(grid), len(grid), sigma)
    for _ in range(grid.ndim):  # Each product moves the filtered axis to the end.
        grid = np.tensordot(grid, weights, (0, 1))
    return grid


@lru_cache(maxsize=32)
def _get_gaussian_weights(input_size: int, output_size: int, sigma: float) -> NDArray:
    """Return the matrix that resamples one axis. ``sigma`` is in output cells."""
    step = output_size / input_size
    offsets = np.arange(output_size)[:, None] + 0.5 - (np.arange(input_size) + 0.5) * step
    weights = np.exp(-0.5 * (offsets / max(sigma, step / 2)) ** 2)  # Interpolates few slices.
    weights[weights < 1e-30] = 0  # Products with subnormal numbers are slow on many processors.
    return weights / weights.sum(axis=1, keepdims=True)


@cache
def _get_random_signs() -> NDArray:
    """Return a matrix of ±1. SHAKE gives the same one under every NumPy version."""
    shape = HASH_BITS + GRID_SIZE**3 // FEATURE_COUNT, FEATURE_COUNT
    stream = hashlib.shake_128(b"hybridseg").digest(shape[0] * shape[1] // 8)
    return np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(shape) * 2.0 - 1
