"""Detecting the field of view of a fundus image of any size and framing."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import ConvexHull

from hybridseg.io.photos import to_pil_image
from hybridseg.transforms.components import label_holes

SEARCH_SIZE = 400  # The search runs on a copy whose shorter axis has 1 to 2 times this size.
EDGE_LEVEL = 0.15  # The threshold, as a fraction of the contrast between field and background.
RADIUS_TOLERANCE = 0.006  # The largest median residual of a circle, relative to its radius.
MIN_AREA_FRACTION = 0.02  # Of the frame's area.


@dataclass(frozen=True)
class FieldOfView:
    mask: NDArray[np.bool_]
    """Indexed (x, y), like the image."""
    diameter: float
    """Of the full disc in pixels, even if the frame crops it."""
    has_rim: bool
    """Whether a circular edge was detected. Otherwise ``diameter`` is the diagonal."""


def find_field_of_view(image: NDArray) -> FieldOfView:
    """Return the field of view of a (3, width, height) ``image`` with values from 0 to 255."""
    size = image.shape[1:]
    step = max(1, min(size) // SEARCH_SIZE)
    reduced = np.ascontiguousarray(np.asarray(to_pil_image(image).reduce(step)).T, np.float32)

    box = np.array([(0, 0), reduced.shape[1:]])
    for _ in range(3):  # A page's white margin may surround the camera's black frame.
        inside = _segment_foreground(reduced[:, box[0, 0] : box[1, 0], box[0, 1] : box[1, 1]])
        if inside is None:
            break
        edge = np.argwhere(inside & ~ndimage.binary_erosion(inside)) + box[0]
        hull = ConvexHull(edge, qhull_options="QJ")
        if inside.sum() < 0.8 * hull.volume or hull.volume < MIN_AREA_FRACTION * reduced[0].size:
            break
        box = np.array([edge.min(0), edge.max(0) + 1])
        outline = edge[hull.vertices] + 0.5
        if hull.volume < 0.985 * np.prod(box[1] - box[0] - 1):
            return _fit_circle(outline, box, step, size)
        box += np.array([[1], [-1]]) * min(2, int((box[1] - box[0]).min()) // 4)  # Past any blur.

    mask = np.zeros(size, bool)
    (left, top), (right, bottom) = box * step
    mask[left:right, top:bottom] = True
    return FieldOfView(mask, float(np.hypot(right - left, bottom - top)), False)


def _segment_foreground(image: NDArray) -> NDArray[np.bool_] | None:
    """Return the single large component that differs from uniform corners, or None."""
    if min(image.shape[1:]) < 16:
        return None
    corner_size = max(3, min(image.shape[1:]) // 100)
    ends = (slice(corner_size), slice(-corner_size, None))
    corners = [image[:, x, y].reshape(3, -1) for x in ends for y in ends]
    corner = min(corners, key=lambda pixels: float(np.median(pixels.max(0))))
    color = np.median(corner, axis=1)
    noise = float(np.median(np.abs(corner - color[:, None]).max(0)))

    # The channel that differs most, usually red, is the least affected by flare.
    channel = np.abs(image[:, ::4, ::4] - color[:, None, None]).mean((1, 2)).argmax()
    distance = ndimage.uniform_filter(np.abs(image[channel] - color[channel]), 3)
    sample = distance[::4, ::4]
    distinct = sample[sample > max(4 * noise, 0.05 * sample.max())]
    if not distinct.size:
        return None
    contrast = float(np.percentile(distinct, 75))
    is_dark = color.max() < 0.7 * contrast
    is_uniform = noise <= 1 and np.ptp(color) <= 4 and contrast > 60
    if not (is_dark or is_uniform):
        return None

    # The threshold follows the local contrast, as part of the retina may be in shadow.
    local_maximum = ndimage.maximum_filter(distance, min(distance.shape) // 8)
    level = np.maximum(
        EDGE_LEVEL * np.minimum(contrast, 3 * local_maximum), max(2 * noise, 0.04 * contrast)
    )
    # The opening cuts off captions and bright marks that touch the field.
    core = ndimage.minimum_filter(distance > level, 2 * corner_size + 1, mode="nearest")
    components, count = ndimage.label(core)
    sizes = np.bincount(components.ravel())[1:]
    if not count or (sizes > 0.3 * sizes.max()).sum() > 1:
        return None
    inside = ndimage.maximum_filter(
        components == sizes.argmax() + 1, 2 * corner_size + 1, mode="nearest"
    )
    return inside | (label_holes(inside, ~inside) > 0)  # Faster than `binary_fill_holes`.


def _fit_circle(outline: NDArray, box: NDArray, step: int, size: tuple[int, ...]) -> FieldOfView:
    """Fit a circle to a convex outline that was found on a copy ``step`` times smaller."""
    canvas = Image.new("1", (size[0], size[1]))
    ImageDraw.Draw(canvas).polygon((outline * step).ravel().tolist(), fill=1)
    mask = np.array(canvas).T
    extent = box[1] - box[0]
    # Straight cuts, by the frame or the camera, run along the sides of the box.
    rim = outline[((outline > box[0] + 2) & (outline < box[1] - 2)).all(1)]
    if len(rim) < 6:
        return FieldOfView(mask, float(np.hypot(*extent)) * step, False)

    inliers = rim
    for _ in range(4):  # Later iterations exclude outliers: notches, flare and dark patches.
        system = np.column_stack([2 * inliers, np.ones(len(inliers))])
        x, y, offset = np.linalg.lstsq(system, (inliers**2).sum(1))[0]
        radius = np.sqrt(offset + x**2 + y**2)
        residuals = np.abs(np.linalg.norm(rim - (x, y), axis=1) - radius)
        inliers = rim[residuals <= max(np.percentile(residuals, 70), 1)]
    if np.median(residuals) < RADIUS_TOLERANCE * radius:  # False for a stretched image.
        canvas = Image.new("1", canvas.size)
        max_radius = radius * (1 + RADIUS_TOLERANCE)
        ImageDraw.Draw(canvas).circle((x * step, y * step), max_radius * step, fill=1)
        mask &= np.array(canvas).T
    diameter = np.clip(2 * radius, 0.6 * extent.max(), 1.5 * np.hypot(*extent))
    return FieldOfView(mask, float(diameter) * step, True)
