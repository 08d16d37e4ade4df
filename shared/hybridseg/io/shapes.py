"""The shapes that annotation tools store for a 2D image, and their rasterization to a mask."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from hybridseg.errors import UserError
from hybridseg.io.geometry import format_size
from hybridseg.io.outlines import MAX_COORDINATE
from hybridseg.io.reading import translate_read_errors

MIN_VISIBLE_FRACTION = 0.1
"""A shape of which later shapes leave less than this fraction is drawn on top of them."""
IGNORE_NAMES = ("__ignore__", "ignored")  # Of labelme and of CVAT.
OVERLAP_WARNING = (
    "Shapes of different classes overlap. The later one is on top, unless it would hide the other."
)

Size = tuple[int, int]
"""(width, height)."""
Points = tuple[tuple[float, float], ...]


class Shape(Protocol):
    """A region of one class. Its ``repr`` must determine its pixels."""

    @property
    def class_name(self) -> str: ...

    def rasterize(self, size: Size) -> NDArray[np.bool_]:
        """Return the region as a (row, column) array."""


@dataclass(frozen=True)
class Polygon:
    """A filled polygon that includes its outline. Integer coordinates are pixel centers."""

    class_name: str
    points: Points

    def rasterize(self, size: Size) -> NDArray[np.bool_]:
        canvas = Image.new("1", size)
        ImageDraw.Draw(canvas).polygon(self.points, fill=1, outline=1)
        return np.asarray(canvas)


@dataclass(frozen=True)
class Annotation:
    """What an annotation file states about one image.

    Attributes:
        image_name: the image's path as the file spells it.
        size: the image size that the coordinates refer to, if the file states it.
        box_names: the classes of objects that have only a bounding box or points, and no region.
        is_upright: whether the tool is known to apply the image's EXIF orientation.
        class_ids: the id of each class name, which is decided for the whole data set.
    """

    image_name: str
    size: Size | None
    shapes: tuple[Shape, ...]
    box_names: frozenset[str] = frozenset()
    is_upright: bool = False
    class_ids: Mapping[str, int] = field(default_factory=dict)

    def get_used_ids(self) -> dict[str, int]:
        """Return the id of each foreground class that has a shape in this image."""
        names = sorted({shape.class_name for shape in self.shapes})
        return {name: self.class_ids[name] for name in names if self.class_ids[name]}

    def compute_digest(self) -> str:
        content = (self.size, self.shapes, self.is_upright, self.get_used_ids())
        return hashlib.sha256(repr(content).encode()).hexdigest()[:32]

    def draw_mask(self, path: Path, image_size: Size) -> tuple[NDArray, list[str]]:
        """Return the (x, y) class ids, and warnings. ``path`` is the annotation file.

        The result has ``self.size``, which may be ``image_size`` transposed by an EXIF orientation.
        """
        size = self.size or image_size
        if sorted(size) != sorted(image_size):
            raise UserError(
                f"{path}: annotates {self.image_name} at {format_size(size)} pixels, but that "
                f"image is {format_size(image_size)}. Use the image that was annotated."
            )
        with translate_read_errors(path):
            crops = [(_crop(s.rasterize(size)), self.class_ids[s.class_name]) for s in self.shapes]
        regions = [(*crop, class_id) for crop, class_id in crops if crop]
        mask = np.zeros(size[::-1], np.uint8 if max(self.class_ids.values()) < 256 else np.uint16)
        has_overlap = False
        for box, pixels, class_id in regions:
            has_overlap |= bool(class_id) and not np.isin(mask[box][pixels], (0, class_id)).all()
            mask[box][pixels] = class_id
        # An optic cup stays visible if its disc was drawn after it. Background shapes erase.
        for box, pixels, class_id in sorted(regions, key=lambda region: -region[1].sum()):
            if np.isin(mask[box][pixels], (0, class_id)).mean() < MIN_VISIBLE_FRACTION:
                mask[box][pixels & (mask[box] != 0)] = class_id
        warnings = [OVERLAP_WARNING] * has_overlap
        if len(regions) < len(crops):
            warnings.append("A shape covers no pixel of the image.")
        return mask.T, warnings


@dataclass(frozen=True)
class AnnotationFile:
    """The content of a labelme, COCO or Pascal VOC file.

    Attributes:
        format_name: the format, for messages.
        categories: the class names by id, if the file declares any.
        is_collection: whether the file lists the images of a data set, as opposed to one image.
    """

    format_name: str
    annotations: Sequence[Annotation]
    categories: Mapping[int, str] = field(default_factory=dict)
    is_collection: bool = False


def parse_points(coordinates: Iterable[object]) -> Points:
    """Return (x, y) pairs from a flat or nested sequence. Raises ValueError for invalid ones."""
    points = np.array(list(coordinates), float).reshape(-1, 2)
    if not (np.abs(points) < MAX_COORDINATE).all():
        raise ValueError(f"a coordinate is not a number of magnitude below {MAX_COORDINATE}")
    return tuple((x, y) for x, y in points.tolist())


def parse_size(width: str | float | None, height: str | float | None) -> Size | None:
    """Return None for a size that is missing or 0, as tools write for an image they cannot open."""
    size = int(float(width or 0)), int(float(height or 0))
    return size if min(size) > 0 else None


def parse_class_name(name: object) -> str:
    """Return the stripped name. Each of ``IGNORE_NAMES`` becomes nnU-Net's ``ignore``."""
    if name is None or not (text := str(name).strip()):
        raise ValueError("a class name is empty")
    return "ignore" if text.lower() in IGNORE_NAMES else text


def _crop(pixels: NDArray[np.bool_]) -> tuple[tuple[slice, slice], NDArray[np.bool_]] | None:
    """Return the bounding box of a region and its pixels in that box, or None if it is empty."""
    rows, columns = np.flatnonzero(pixels.any(1)), np.flatnonzero(pixels.any(0))
    if not rows.size:
        return None
    box = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    return box, pixels[box] != 0
