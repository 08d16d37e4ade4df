"""Reading DDTI's annotations: for each image of a case, polygons as JSON inside one XML file."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from hybridseg.errors import UserError
from hybridseg.io.reading import translate_read_errors

SUFFIX = ".xml"
MAX_COORDINATE = 2**20

Polygon = list[tuple[float, float]]


def is_outline_file(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def parse_image_number(image: Path) -> str:
    """Return the number by which the annotation refers to ``image``: 2 for ``106_2.jpg``."""
    return image.stem.rpartition("_")[2]


def read_outlines(path: Path, image: Path) -> list[Polygon]:
    """Return the polygons of ``image``. An empty annotation means unlabeled, and is refused."""
    with translate_read_errors(path):
        marks = [
            mark.findtext("svg") or ""
            for mark in ElementTree.parse(path).iter("mark")
            if (mark.findtext("image") or "").strip() == parse_image_number(image)
        ]
    try:
        polygons = [
            [(float(point["x"]), float(point["y"])) for point in shape["points"]]
            for text in filter(str.strip, marks)
            for shape in json.loads(text)
            if shape.get("regionType") != "arrow" and len(shape["points"]) > 2
        ]
        if not all((np.abs(polygon) < MAX_COORDINATE).all() for polygon in polygons):
            raise ValueError("a point is not finite")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path}: the outline for {image.name} is cut off or damaged.") from error
    if not polygons:
        raise UserError(f"{path}: has no outline for {image.name}.")
    return polygons


def draw_outlines(path: Path, image: Path, shape: tuple[int, ...]) -> NDArray:
    """Return the (x, y) mask of ``shape`` that the polygons of ``image`` enclose."""
    mask = Image.new("L", (shape[0], shape[1]))
    for polygon in read_outlines(path, image):
        ImageDraw.Draw(mask).polygon(polygon, fill=1)
    if mask.getbbox() is None:
        raise UserError(f"{path}: the outline for {image.name} lies outside that image.")
    return np.array(mask).T
