"""Parsing COCO JSON. pycocotools rasterizes its polygons and run-length encodings."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.io.shapes import (
    Annotation,
    AnnotationFile,
    Points,
    Shape,
    Size,
    parse_class_name,
    parse_points,
    parse_size,
)


@dataclass(frozen=True)
class PolygonUnion:
    """Polygons whose integer coordinates are pixel corners."""

    class_name: str
    polygons: tuple[Points, ...]

    def rasterize(self, size: Size) -> NDArray[np.bool_]:
        from pycocotools import mask as coco_mask

        polygons = [np.ravel(points).tolist() for points in self.polygons]
        encoded = coco_mask.merge(coco_mask.frPyObjects(polygons, size[1], size[0]))
        return coco_mask.decode(encoded).view(bool)


@dataclass(frozen=True)
class RunLengthMask:
    """``counts`` are the run lengths in column-major order, or COCO's string form of them."""

    class_name: str
    size: Size | None
    counts: str | tuple[int, ...]

    def rasterize(self, size: Size) -> NDArray[np.bool_]:
        from pycocotools import mask as coco_mask

        if self.size != size:
            raise ValueError(f"a run-length mask has width and height {self.size}, not {size}")
        encoded: Any = {"size": [size[1], size[0]], "counts": self.counts}
        if not isinstance(self.counts, str):
            if sum(self.counts) != size[0] * size[1] or min(self.counts) < 0:
                raise ValueError("the counts of a run-length mask do not sum to its size")
            return coco_mask.decode(coco_mask.frPyObjects(encoded, size[1], size[0])).view(bool)
        pixels = coco_mask.decode(encoded)
        # pycocotools leaves the pixels after too few runs uninitialized.
        if np.count_nonzero(pixels) != coco_mask.area(encoded):
            raise ValueError("the counts of a run-length mask do not sum to its size")
        return pixels != 0


def parse_coco(content: dict[str, Any]) -> AnnotationFile:
    categories = _index_by_id(content["categories"], "categories")
    images = _index_by_id(content["images"], "images")
    names = {key: parse_class_name(category["name"]) for key, category in categories.items()}
    shapes, box_names = defaultdict[str, list[Shape]](list), defaultdict[str, set[str]](set)
    used_keys = set()
    for entry in content["annotations"]:
        image_key, category_key = _to_key(entry["image_id"]), _to_key(entry["category_id"])
        if image_key not in images or category_key not in names:
            raise ValueError(
                f"an annotation has image_id {image_key} and category_id {category_key}, and the "
                "file lacks that image or category"
            )
        used_keys.add(category_key)
        if not entry.get("segmentation"):
            box_names[image_key].add(names[category_key])
        elif shape := _parse_segmentation(names[category_key], entry["segmentation"]):
            shapes[image_key].append(shape)
    annotations = [
        Annotation(
            str(image["file_name"]),
            parse_size(image.get("width"), image.get("height")),
            tuple(shapes[key]),
            frozenset(box_names[key]),
        )
        for key, image in images.items()
    ]
    # Roboflow lists the supercategory as a category of its own.
    parents = {c.get("supercategory") for c in categories.values()}
    parent_keys = {
        key
        for key, category in categories.items()
        if category["name"] in parents and category.get("supercategory") != category["name"]
    }
    declared = {int(k): name for k, name in names.items() if k in used_keys or k not in parent_keys}
    return AnnotationFile("COCO", annotations, declared, is_collection=True)


def _to_key(value: object) -> str:
    """Return an id as text, so that 1, 1.0 and "1" are equal."""
    return str(value).removesuffix(".0")


def _index_by_id(entries: list[dict[str, Any]], section: str) -> dict[str, dict[str, Any]]:
    indexed: dict[str, dict[str, Any]] = {}
    for entry in entries:
        if indexed.setdefault(_to_key(entry["id"]), entry) != entry:
            raise ValueError(f"two {section} have id {entry['id']}")
    return indexed


def _parse_segmentation(name: str, segmentation: Any) -> Shape | None:
    """Return None for polygons that enclose no area."""
    if isinstance(segmentation, dict):
        counts, (height, width) = segmentation["counts"], segmentation["size"]
        counts = counts if isinstance(counts, str) else tuple(map(int, counts))
        return RunLengthMask(name, parse_size(width, height), counts)
    parts = segmentation if isinstance(segmentation[0], list) else [segmentation]
    polygons = tuple(points for points in map(parse_points, parts) if len(points) > 2)
    return PolygonUnion(name, polygons) if polygons else None
