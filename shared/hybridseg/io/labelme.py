"""Parsing labelme's JSON files. Shapes get the pixels that labelme's own export gives them."""

import base64
import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from hybridseg.io.shapes import (
    Annotation,
    AnnotationFile,
    Points,
    Polygon,
    Shape,
    Size,
    parse_class_name,
    parse_points,
    parse_size,
)

LINE_WIDTH, POINT_RADIUS = 10, 5


@dataclass(frozen=True)
class Circle:
    class_name: str
    center: tuple[float, float]
    radius: float

    def rasterize(self, size: Size) -> NDArray[np.bool_]:
        canvas = Image.new("1", size)
        ImageDraw.Draw(canvas).circle(self.center, self.radius, fill=1, outline=1)
        return np.asarray(canvas)


@dataclass(frozen=True)
class Polyline:
    class_name: str
    points: Points

    def rasterize(self, size: Size) -> NDArray[np.bool_]:
        canvas = Image.new("1", size)
        ImageDraw.Draw(canvas).line(self.points, fill=1, width=LINE_WIDTH, joint="curve")
        return np.asarray(canvas)


@dataclass(frozen=True)
class Bitmap:
    """A PNG of nonzero pixels, whose top left pixel lies at ``origin``."""

    class_name: str
    origin: tuple[int, int]
    png: bytes

    def rasterize(self, size: Size) -> NDArray[np.bool_]:
        canvas = Image.new("1", size)
        with Image.open(io.BytesIO(self.png), formats=["PNG"]) as bitmap:
            canvas.paste(Image.fromarray(np.asarray(bitmap) != 0), self.origin)
        return np.asarray(canvas)


def parse_labelme(content: dict[str, Any]) -> AnnotationFile:
    parsed = [(parse_class_name(entry["label"]), entry) for entry in content["shapes"]]
    shapes = [(name, _parse_shape(name, entry)) for name, entry in parsed]
    annotation = Annotation(
        str(content.get("imagePath") or ""),
        parse_size(content.get("imageWidth"), content.get("imageHeight")),
        tuple(shape for _, shape in shapes if shape),
        frozenset(name for name, entry in parsed if entry.get("shape_type") == "points"),
        is_upright=True,
    )
    return AnnotationFile("labelme", [annotation])


def _parse_shape(name: str, entry: dict[str, Any]) -> Shape | None:
    """Return None for a set of points, and for a polygon that encloses no area."""
    points = parse_points(entry["points"])
    match entry.get("shape_type") or "polygon", points:
        case "polygon" | "oriented_rectangle", _:
            return Polygon(name, points) if len(points) > 2 else None
        case "rectangle", [(x0, y0), (x1, y1)] | [(x0, y0), _, (x1, y1), _]:
            return Polygon(name, ((x0, y0), (x1, y0), (x1, y1), (x0, y1)))
        case "circle", [center, rim]:
            return Circle(name, center, math.dist(center, rim))
        case "point", [center]:
            return Circle(name, center, POINT_RADIUS)
        case "line" | "linestrip", _:
            return Polyline(name, points)
        case "mask", [(x, y), _]:
            return Bitmap(name, (round(x), round(y)), base64.b64decode(entry["mask"]))
        case "points", _:
            return None
        case shape_type, _:
            raise ValueError(f"shape_type {shape_type} with {len(points)} points is not supported")
