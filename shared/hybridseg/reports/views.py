"""The 2D view of a case in a report."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hybridseg.data.case import Case
from hybridseg.io.masks import get_class_color
from hybridseg.io.photos import to_pil_image
from hybridseg.io.stored_mask import list_unique_values
from hybridseg.reports.overlays import (
    MAX_THUMBNAIL_SIZE,
    create_thumbnail,
    draw_error_overlay,
    draw_mask_overlay,
)
from hybridseg.transforms.orientation import Orientation
from hybridseg.transforms.separable import get_sample_positions

PANEL_GAP = 4
WINDOW_PERCENTILES = (0.5, 99.5)  # Of the displayed voxels.


class View:
    """A 2D image, or a volume's axial, coronal and sagittal slices in a row.

    The slices contain the most voxels of ``focus``. They keep their physical aspect ratio and
    follow the radiological convention: the patient's right on the left, and anterior on the left or
    top. An image that declares burned-in patient text is drawn black, unless ``embed_burned_in``.
    """

    def __init__(self, case: Case, focus: NDArray, embed_burned_in: bool = False) -> None:
        self._geometry, image = case.get("geometry"), case["original"]
        self.is_withheld = case.get("burned_in_annotation", False) and not embed_burned_in
        if self.is_withheld:
            image = np.zeros((1, *image.shape[1:]), np.uint8)
        if self._geometry is None:
            is_rgb = len(image) == 3
            self.thumbnail = create_thumbnail(to_pil_image(image if is_rgb else image[[0, 0, 0]]))
            return
        self._orientation = Orientation.from_geometry(self._geometry)
        oriented = self._orientation.apply(focus != 0)
        lengths = oriented.shape * self._geometry.spacing[list(self._orientation.axes)]
        singleton_axes = [axis for axis, size in enumerate(oriented.shape) if size == 1]
        self._slices = {
            axis: _find_largest_slice(oriented, axis) for axis in singleton_axes[:1] or range(3)
        }
        width = sum(np.delete(lengths, axis)[1] for axis in self._slices)
        zoom = min(
            (MAX_THUMBNAIL_SIZE - 3 * PANEL_GAP) / width, MAX_THUMBNAIL_SIZE / 2 / lengths.max()
        )
        self._sample_indices = [
            np.rint(get_sample_positions(size, max(1, int(length * zoom))))
            .astype(int)
            .clip(0, size - 1)[::-1]
            for size, length in zip(oriented.shape, lengths, strict=True)
        ]
        low, high = np.percentile(
            np.concatenate(self._extract_planes(image[0]), axis=None), WINDOW_PERCENTILES
        )
        gray = (self.flatten(image[0], low).astype(np.float32) - low) * (255 / (high - low or 1))
        self.thumbnail = Image.fromarray(gray.clip(0, 255).astype(np.uint8).T).convert("RGB")

    def flatten(self, values: NDArray, fill: float = 0) -> NDArray:
        """Return the (x, y) map of ``values``, on the case's grid, that aligns with the view."""
        if self._geometry is None:
            return values
        planes = self._extract_planes(values)
        height = max(map(len, planes))
        margins = [height - len(plane) for plane in planes]
        padded = [
            np.pad(plane, ((rows // 2, rows - rows // 2), (0, PANEL_GAP)), constant_values=fill)
            for plane, rows in zip(planes, margins, strict=True)
        ]
        return np.hstack(padded)[:, :-PANEL_GAP].T

    def draw_classes(self, mask: NDArray) -> Image.Image:
        """Return the view with each class of ``mask`` overlaid in its color."""
        flat = self.flatten(mask)
        return draw_mask_overlay(
            self.thumbnail, ((flat == i, get_class_color(i)) for i in list_unique_values(flat) if i)
        )

    def draw_errors(self, case: Case) -> Image.Image:
        """Return the view with the agreement and the errors of the case's prediction overlaid."""
        region = self.flatten(case["region"]) if "region" in case else True
        pred, label = (self.flatten(case[f"{key}_indices"]) for key in ("pred", "label"))
        return draw_error_overlay(self.thumbnail, pred, label, region)

    def _extract_planes(self, values: NDArray) -> list[NDArray]:
        oriented = self._orientation.apply(values)
        return [
            np.moveaxis(oriented, axis, 0)[index][
                np.ix_(*self._sample_indices[:axis], *self._sample_indices[axis + 1 :])
            ]
            for axis, index in self._slices.items()
        ]


def _find_largest_slice(mask: NDArray, axis: int) -> int:
    counts = mask.sum(tuple(other for other in range(3) if other != axis), dtype=np.int32)
    return int(counts.argmax()) if counts.any() else len(counts) // 2
