"""Statistics that differ between kinds of images, but little between cameras or scanners.

They are computed on a thumbnail of the image without its surround, from log intensities. Most
describe local shape through the Hessian and are normalized by the local contrast, so exposure,
gamma, resolution and framing have little effect.
"""

from collections.abc import Iterator
from functools import cache
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from hybridseg.data.case import Case
from hybridseg.io.geometry import Geometry
from hybridseg.transforms.grid import find_bounding_box
from hybridseg.transforms.normalization import is_hounsfield
from hybridseg.transforms.orientation import THICKEST, Orientation

# The geometric means of a thumbnail's width and height. Smaller images are not enlarged.
IMAGE_SIZE, SLICE_SIZE, PREVIEW_SIZE = 256, 128, 64
SIGMAS = (0.7, 1.4, 2.8, 5.6)  # In thumbnail pixels.
BLUR_BLOCK_SIZE = 32
SCALES = ("fine", "medium", "coarse")
MAX_SAMPLES = 20_000
SLICE_POSITIONS = (0.35, 0.5, 0.65)
MAX_CHANNELS = 4
SOFT_TISSUE_WINDOW = (-125, 275)  # Makes clipped and unclipped CT scans comparable.
SURROUND_LEVEL = 0.2  # As a fraction of the 99th percentile.
MIN_MARGIN_LEVEL, MARGIN_TOLERANCE = 160, 4  # A page margin is a uniform light gray or white.
PIXEL_COUNT = "pixel_count"

ChannelStatistics = dict[str, float]
ImageStatistics = list[ChannelStatistics]
"""One entry for an RGB image, and otherwise one per channel."""


def compute_image_statistics(case: Case) -> ImageStatistics:
    """Return the statistics of a case that has passed ``LoadCased``, or of its first frame."""
    return next(iterate_region_statistics(case))


def iterate_region_statistics(case: Case) -> Iterator[ImageStatistics]:
    """Yield the statistics of the whole image, then lazily those of a 2D image's four halves."""
    image = case["display" if "display" in case else "original"]
    image = image[..., 0] if "frames" in case else image
    if "geometry" in case:
        yield [_describe_volume(channel, case["geometry"]) for channel in image[:MAX_CHANNELS]]
        return
    planes = [image] if len(image) == 3 else image[:MAX_CHANNELS, None]
    thumbnails = [_Thumbnail(plane, IMAGE_SIZE) for plane in planes]
    for region in (None, *range(4)):
        yield [thumbnail.describe(region) for thumbnail in thumbnails]


def _describe_volume(channel: NDArray, geometry: Geometry) -> ChannelStatistics:
    """Average over a few axial slices, or over acquired slices if the spacing is anisotropic."""
    is_anisotropic = geometry.coarseness.max() > 2 * geometry.coarseness.min()
    orientation = Orientation.from_geometry(geometry, THICKEST if is_anisotropic else "S")
    volume, spacing = orientation.apply(channel), geometry.spacing[list(orientation.axes)]
    slices = volume[sorted({int(position * len(volume)) for position in SLICE_POSITIONS})]
    slices = slices.astype(np.float64)
    is_ct = is_hounsfield(channel)
    low, high = SOFT_TISSUE_WINDOW if is_ct else np.percentile(slices, (0.5, 99.5))
    slices = (slices.clip(low, high) - low) / (high - low or 1) * 255
    thumbnails = [_Thumbnail(plane[None], SLICE_SIZE, spacing[1] / spacing[2]) for plane in slices]
    rows = [thumbnail.describe() for thumbnail in thumbnails]
    statistics = {name: fmean(row[name] for row in rows) for name in rows[0]}
    statistics[PIXEL_COUNT] *= len(rows)
    statistics["hounsfield_units"] = float(is_ct)
    if geometry.has_spacing:
        area = fmean(thumbnail.content_area for thumbnail in thumbnails) * spacing[1] * spacing[2]
        statistics["physical_size"] = float(np.log(area) / 2)
    return statistics


class _Thumbnail:
    """The content of (channel, x, y) values from 0 to 255, and its filter responses."""

    def __init__(self, plane: NDArray, size: int, pixel_aspect: float = 1.0) -> None:
        preview = _find_content(_resize(plane, PREVIEW_SIZE, pixel_aspect))
        scales = np.divide(plane.shape[1:], preview.shape)
        x, y = (
            slice(int(extent.start * scale), int(np.ceil(extent.stop * scale)))
            for extent, scale in zip(find_bounding_box(preview), scales, strict=True)
        )
        self.content_area = plane[0, x, y].size
        self.pixel_count = min(self.content_area, size**2)
        self.pixels = _resize(plane[:, x, y], size, pixel_aspect)
        content = _find_content(self.pixels)
        interior = ndimage.minimum_filter(content, 5, mode="nearest")
        self.mask = interior if interior.any() else content
        luminance = self.pixels[len(plane) // 2]  # Green, for RGB.
        if not self.mask.all():  # Extending the content keeps its edge out of every response.
            nearest = ndimage.distance_transform_edt(
                ~self.mask, return_distances=False, return_indices=True
            )
            luminance = luminance[tuple(nearest)]
        self.maps = _compute_maps(np.log(luminance / max(luminance[self.mask].mean(), 1) + 0.5))

    def describe(self, half: int | None = None) -> ChannelStatistics:
        """``half`` selects the left, right, top or bottom half of the content by its index."""
        indices = np.flatnonzero(self.mask)
        if half is not None:
            positions = np.unravel_index(indices, self.mask.shape)[half // 2] * (-1) ** half
            indices = indices[positions <= np.median(positions)]
        indices = indices[:: 1 + len(indices) // MAX_SAMPLES]
        values = {name: response.ravel()[indices] for name, response in self.maps.items()}

        def log_mean(name: str, offset: float) -> float:
            return float(np.log(values[name].mean() + offset))

        statistics = {
            "contrast": np.log(np.ptp(np.percentile(values["intensity"], (25, 75))) + 0.02),
            "coarse_contrast": log_mean("coarse_band", 1e-3),
            "smoothness": log_mean("medium_band", 1e-3) - log_mean("fine_band", 1e-3),
            "contrast_variation": np.log(values["local_contrast"] + 7e-4).std(),
            "line_direction": values["line_direction"].mean(),
            "bright_spots": log_mean("bright_spots", 0.005),
            "dark_spots": log_mean("dark_spots", 0.005),
            PIXEL_COUNT: self.pixel_count,
        }
        for scale in SCALES:
            dark, bright = (log_mean(f"{scale}_{tone}_lines", 0.01) for tone in ("dark", "bright"))
            statistics[f"{scale}_line_polarity"] = dark - bright
        if len(self.pixels) == 3:
            statistics["saturation"] = _measure_saturation(self.pixels.reshape(3, -1)[:, indices])
        return {name: float(value) for name, value in statistics.items()}


def _resize(plane: NDArray, size: int, pixel_aspect: float) -> NDArray:
    """Return square pixels, at most ``size`` squared of them. Large images are strided first."""
    width, height = plane.shape[1:]
    zoom = min(size / np.sqrt(width * height), 1) / np.sqrt(pixel_aspect)
    shape = max(4, round(width * pixel_aspect * zoom)), max(4, round(height * zoom))
    strided = plane[:, :: max(1, width // (2 * shape[0])), :: max(1, height // (2 * shape[1]))]
    images = (Image.fromarray(np.ascontiguousarray(channel, np.float32)) for channel in strided)
    resized = [np.asarray(image.resize(shape[::-1], Image.Resampling.BILINEAR)) for image in images]
    return np.stack(resized).clip(0, 255)


def _find_content(thumbnail: NDArray) -> NDArray[np.bool_]:
    """Return the area inside a dark surround or a page margin, or else the whole thumbnail."""
    brightness = np.where(_find_margin(thumbnail), 0, thumbnail.max(0))
    is_bright = brightness > SURROUND_LEVEL * np.percentile(brightness, 99)
    is_bright = ndimage.grey_opening(is_bright, 3, mode="constant")  # Removes text and rulers.
    content = np.ones_like(is_bright)
    if is_bright.mean() > 0.01:
        for axis in (0, 1):  # The orthogonal convex hull, which keeps dark areas inside.
            content &= np.logical_or.accumulate(is_bright, axis)
            content &= np.flip(np.logical_or.accumulate(np.flip(is_bright, axis), axis), axis)
    return content


def _find_margin(thumbnail: NDArray) -> NDArray[np.bool_]:
    """Return the light area that is connected to the border and fills at least three corners."""
    corners = [0, 0, -1, -1], [0, -1, 0, -1]
    level = np.median(thumbnail[:, *corners])
    is_level = abs(thumbnail - level).max(0) <= MARGIN_TOLERANCE
    if level < MIN_MARGIN_LEVEL or is_level[corners].sum() < 3:
        return np.zeros_like(is_level)
    regions, _ = ndimage.label(np.pad(is_level, 1, constant_values=True))
    return ndimage.maximum_filter(regions[1:-1, 1:-1] == regions[0, 0], 3)


def _compute_maps(image: NDArray) -> dict[str, NDArray]:
    """Return band-pass and Hessian responses, each with the shape of ``image``."""
    maps, blurred = {"intensity": image}, [_blur(image, sigma) for sigma in SIGMAS]
    for scale, smoothed, smoother in zip(SCALES, blurred, blurred[1:], strict=False):
        maps[f"{scale}_band"] = abs(smoother - smoothed)
        dx, dy = np.gradient(smoothed)
        (dxx, dxy), dyy = np.gradient(dx), np.gradient(dy, axis=1)
        # The sum and the difference of the Hessian's eigenvalues. A line has both, a spot the sum.
        trace, gap = dxx + dyy, np.sqrt((dxx - dyy) ** 2 + 4 * dxy**2)
        local_contrast = _blur(np.sqrt(trace**2 + gap**2), 4) + 1e-4
        lines = _cube(np.minimum(abs(trace), gap) / local_contrast)
        spots = _cube(np.maximum(abs(trace) - gap, 0) / local_contrast)
        is_dark = trace > 0
        maps |= {f"{scale}_dark_lines": lines * is_dark, f"{scale}_bright_lines": lines * ~is_dark}
        if scale == "fine":
            maps["bright_spots"], maps["local_contrast"] = spots * ~is_dark, local_contrast
            maps["line_direction"] = np.sign(trace) * (dxx - dyy) / (gap + 1e-4)
        elif scale == "coarse":
            maps["dark_spots"] = spots * is_dark
    return maps


def _measure_saturation(pixels: NDArray) -> float:
    chroma = np.median(np.diff(pixels / (pixels.sum(0) + 1e-3), axis=0), axis=1)
    return float(np.log(np.hypot(*chroma) + 0.03))


def _cube(values: NDArray) -> NDArray:
    return values * values * values


def _blur(image: NDArray, sigma: float) -> NDArray:
    """Return SciPy's `gaussian_filter` with `truncate=3`, from faster matrix products."""
    matrix = _build_blur_matrix(sigma)
    radius = (len(matrix) - BLUR_BLOCK_SIZE) // 2
    for _ in range(2):
        size = image.shape[1]
        padded = np.pad(image, ((0, 0), (radius, radius + -size % BLUR_BLOCK_SIZE)), "symmetric")
        blocks = torch.from_numpy(padded).unfold(1, len(matrix), BLUR_BLOCK_SIZE)
        image = (blocks.contiguous() @ matrix).flatten(1)[:, :size].numpy().T
    return np.ascontiguousarray(image)


@cache
def _build_blur_matrix(sigma: float) -> torch.Tensor:
    """Return the matrix from a block of a row, with its margins, to the blurred block."""
    radius = int(3 * sigma + 0.5)
    identity = np.eye(BLUR_BLOCK_SIZE + 2 * radius, dtype=np.float32)
    matrix = ndimage.gaussian_filter1d(identity, sigma, radius=radius)
    return torch.from_numpy(matrix[:, radius:-radius].copy())
