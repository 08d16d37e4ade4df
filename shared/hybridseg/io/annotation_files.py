"""Recognizing and reading the annotation files of labelme, COCO and Pascal VOC."""

import re
from pathlib import Path
from xml.etree import ElementTree

from hybridseg.errors import UserError
from hybridseg.io.coco import parse_coco
from hybridseg.io.json_file import read_json
from hybridseg.io.labelme import parse_labelme
from hybridseg.io.reading import translate_read_errors
from hybridseg.io.shapes import AnnotationFile
from hybridseg.io.voc import parse_voc

SUFFIXES = (".json", ".xml")
_JSON_SIGNATURE = re.compile(rb'"(?:shapes|file_name|category_id)"\s*:')
_XML_SIGNATURE = re.compile(rb"<annotation[\s>]")


def read_annotation_file(path: Path) -> AnnotationFile | None:
    """Return the annotations in ``path``, or None if the file is of another kind.

    The raw text is searched first, so that another program's invalid JSON or XML is no error.
    """
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        return None
    with translate_read_errors(path):
        text = path.read_bytes().replace(b"\0", b"")  # The padding of UTF-16.
        if suffix == ".xml":
            root = ElementTree.parse(path).getroot() if _XML_SIGNATURE.search(text) else None
    try:
        if suffix == ".xml":
            return parse_voc(root) if root is not None and root.tag == "annotation" else None
        is_array = text.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith(b"[")
        return (
            _read_json_annotations(path) if _JSON_SIGNATURE.search(text) and not is_array else None
        )
    except KeyError as error:
        raise UserError(f"{path}: an entry lacks the key {error}.") from error
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise UserError(f"{path}: is not a valid annotation file ({error}).") from error


def _read_json_annotations(path: Path) -> AnnotationFile | None:
    content = read_json(path)
    if {"shapes", "imagePath"} <= content.keys():
        return parse_labelme(content)
    if not {"images", "annotations", "categories"} <= content.keys():
        return None
    is_panoptic = any("segments_info" in entry for entry in content["annotations"])
    return None if is_panoptic else parse_coco(content)
