"""Parsing Pascal VOC's XML files, with the ``polygon`` element that Roboflow adds to an object."""

import re
from xml.etree.ElementTree import Element

from hybridseg.io.shapes import (
    Annotation,
    AnnotationFile,
    Polygon,
    parse_class_name,
    parse_points,
    parse_size,
)

_COORDINATE_TAG = re.compile(r"[xy]\d+")


def parse_voc(root: Element) -> AnnotationFile:
    shapes, box_names = list[Polygon](), set[str]()
    for element in root.findall("object"):
        name = parse_class_name(element.findtext("name"))
        polygons = [
            parse_points(  # VOC's coordinates start at 1.
                float(child.text or "") - 1
                for child in polygon
                if _COORDINATE_TAG.fullmatch(child.tag)
            )
            for polygon in element.findall("polygon")
        ]
        shapes += [Polygon(name, points) for points in polygons if len(points) > 2]
        if not any(polygons):
            box_names.add(name)
    annotation = Annotation(
        (root.findtext("filename") or "").strip(),
        parse_size(root.findtext("size/width"), root.findtext("size/height")),
        tuple(shapes),
        frozenset(box_names),
    )
    return AnnotationFile("Pascal VOC", [annotation])
