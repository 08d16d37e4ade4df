"""Preprocessing fundus images: the green channel, at a fixed scale and contrast."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.errors import UserError
from hybridseg.transforms.case_transform import CaseTransform
from hybridseg.transforms.clahe import apply_clahe
from hybridseg.transforms.field_of_view import find_field_of_view
from hybridseg.transforms.frames import join_frames, split_frames
from hybridseg.transforms.grid import GridTransform, find_bounding_box

GREEN = slice(1, 2)
ZOOM_TOLERANCE = 0.03  # Resampling blurs, so a zoom this close to 1 is skipped.
MAX_ZOOM = 2.0  # Beyond this, the image does not resolve thin vessels.
MAX_OUTSIDE_FRACTION = 0.05  # Of a label, outside the field of view. More adds a warning.
MEDIAN_LEVEL = 1 / 2.2  # Leaves room for the optic disc and for bright lesions.
BACKGROUND_VALUE = -3.0  # In standard deviations of the retina.


class DetectFieldOfViewd(CaseTransform):
    """Add the ``field`` of view, which is also the ``region`` to score where none is given."""

    def __call__(self, data: Case) -> Case:
        image = reduce(np.maximum, _get_rgb_frames(data))
        field = find_field_of_view(image)
        green = image[1, ::2, ::2][field.mask[::2, ::2]]
        if ((green == green.min()) | (green == green.max())).all():
            raise UserError(f"{data['files']['image']}: is blank or a mask, not a photo.")
        case = {"region": field.mask, **data, "field": field}
        if "label" in case:
            _check_label_in_field(case)
        return case


def _check_label_in_field(case: Case) -> None:
    foreground = case["label"] > 0
    outside = ~case["region"]
    outside_count = np.count_nonzero(foreground & outside)
    if outside_count > max(0.5 * np.count_nonzero(outside), 0.01 * outside.size):
        raise UserError(
            f"{case['files']['label']}: marks the photo's surround. The background must be "
            "black, or id 0."
        )
    if outside_count > MAX_OUTSIDE_FRACTION * np.count_nonzero(foreground):
        fraction = outside_count / np.count_nonzero(foreground)
        case["notes"] = [
            *case["notes"],
            f"{fraction:.0%} of the label is outside the field of view.",
        ]


class NormalizeRetinad(CaseTransform):
    """Crop to the field of view, resize it to ``diameter`` pixels, and equalize its contrast.

    With ``max_diameter``, a field of view between the two keeps its size.
    """

    creates_grid = True

    def __init__(
        self, diameter: float, clip: float = 2.0, max_diameter: float | None = None
    ) -> None:
        self.diameter, self.clip, self.max_diameter = diameter, clip, max_diameter or diameter

    def __call__(self, data: Case) -> Case:
        field, notes = data["field"], list(data["notes"])
        zoom = max(self.diameter, min(field.diameter, self.max_diameter)) / field.diameter
        if not field.has_rim:
            notes.append("No round edge of a field of view is visible, so its scale is a guess.")
        if zoom > MAX_ZOOM:
            notes.append(f"The retina is only {field.diameter:.0f} pixels wide; detail is lacking.")
        if abs(zoom - 1) <= ZOOM_TOLERANCE:
            zoom = 1.0
        mask = torch.from_numpy(field.mask)
        box = find_bounding_box(field.mask)
        shape = tuple(max(1, round((extent.stop - extent.start) * zoom)) for extent in box)
        grid = GridTransform(tuple(mask.shape), box, shape)
        inside = grid.apply(mask[None])[0] > 0.5
        greens = (grid.apply(green, sharp=True)[0] for green in _iterate_green_channels(data))
        images = [normalize_contrast(green, inside, self.clip)[None] for green in greens]
        return {**data, "image": join_frames(images, data), "grid": grid, "notes": notes}


def _iterate_green_channels(case: Case) -> Iterator[torch.Tensor]:
    return (torch.from_numpy(np.require(f[GREEN], requirements="W")) for f in _get_rgb_frames(case))


def _get_rgb_frames(case: Case) -> list[NDArray]:
    """Return each frame with values from 0 to 255."""
    if (channel_count := len(case["image"])) != 3:
        raise UserError(
            f"{case['files']['image']}: has {channel_count} channels, and this network takes RGB "
            "or gray photos."
        )
    return split_frames(case, "display" if "display" in case else "image")


def normalize_contrast(green: torch.Tensor, inside: torch.Tensor, clip: float) -> torch.Tensor:
    """Remove exposure, apply CLAHE and standardise, all by the pixels ``inside`` alone."""
    exposed = green * (MEDIAN_LEVEL / green[inside].median().clamp(min=1))
    equalized = apply_clahe(exposed.clamp(0, 1), inside, clip)
    std, mean = torch.std_mean(equalized[inside], correction=0)
    return torch.where(inside, (equalized - mean) / std.clamp(min=1e-6), BACKGROUND_VALUE)


class ResizeGreenClahed(CaseTransform):
    """The paper's preparation: the whole frame at ``size``, green channel, CLAHE, from 0 to 1."""

    creates_grid = True

    def __init__(self, size: Sequence[int]) -> None:
        self.size = tuple(size)

    def __call__(self, data: Case) -> Case:
        original = data["image"].shape[1:3]
        grid = GridTransform(original, tuple(slice(0, size) for size in original), self.size)
        full_mask = torch.ones(self.size, dtype=torch.bool)
        images = [
            apply_clahe(grid.apply(g)[0] / 255, full_mask)[None]
            for g in _iterate_green_channels(data)
        ]
        return {**data, "image": join_frames(images, data), "grid": grid}
