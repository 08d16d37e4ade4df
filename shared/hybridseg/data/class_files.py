"""Reading the class names that labeling tools write beside their masks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hybridseg.data.case import Case
from hybridseg.data.classes import parse_declaration
from hybridseg.data.files import get_stem
from hybridseg.errors import UserError
from hybridseg.io.json_file import read_json, read_text
from hybridseg.io.shapes import parse_class_name

DATASTORE = "datastore_v2.json"


def read_voc_labels(root: Path, cases: Sequence[Case]) -> dict[str, str] | None:
    """Return the names by color in CVAT's ``labelmap.txt``, or by id in ``class_names.txt``."""
    if (path := root / "labelmap.txt").is_file():
        rows = [f"{line}:".split(":") for line in read_lines(path) if not line.startswith("#")]
        labels = {
            f"rgb({color.strip() or _format_voc_color(index)})": parse_class_name(
                name.strip() or index
            )
            for index, (name, color, *_) in enumerate(rows)
        }
    elif (path := root / "class_names.txt").is_file():
        labels = {str(index): name for index, name in enumerate(read_lines(path))}
    else:
        return None
    try:
        parse_declaration(labels)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    return labels


def _format_voc_color(index: int) -> str:
    """Return ``r,g,b`` in VOC's color map, whose channels interleave the bits of ``index``."""
    channels = (
        sum((index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3))
        for channel in range(3)
    )
    return ",".join(map(str, channels))


def read_datastore_labels(root: Path, cases: Sequence[Case]) -> dict[str, str] | None:
    """Return the names by id that MONAI Label's clients sent with the labels of ``cases``.

    A ``.seg.nrrd`` file is skipped, as its own segment names take precedence.

    Raises:
        UserError: two labels number the classes differently.
    """
    if not (path := root / DATASTORE).is_file():
        return None
    objects, sources = read_json(path).get("objects", {}), dict[tuple[str, str], Path]()
    for label in (case["label"] for case in cases if "label" in case):
        try:
            entry = objects.get(get_stem(label), {}).get("labels", {}).get("final", {})
            for value, name in read_segments(entry.get("info", {})).items():
                if value and label.suffix.lower() != ".nrrd":
                    sources.setdefault((str(value), str(name)), label)
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path}: the label_info of {label.name} is invalid.") from error
    seen: dict[tuple[int, str], tuple[str, str]] = {}
    for pair, label in sources.items():
        for key in enumerate(pair):
            if (other := seen.setdefault(key, pair)) != pair:
                raise UserError(
                    f"{path}: {label.name} has {pair[1]} as id {pair[0]}, and "
                    f"{sources[other].name} has {other[1]} as id {other[0]}. Train in MONAI Label, "
                    'which renumbers each label, or set "labels" in dataset.json if the ids agree.'
                )
    return {"0": "background"} | dict(sources.keys()) if sources else None


def read_segments(info: Mapping[str, Any]) -> dict[int, str]:
    """Return a label's segment names by value. Slicer lists all models' segments, even empty."""
    segments = info.get("label_info") or (info.get("params") or {}).get("label_info") or []
    return {int(s["idx"]): s["name"] for s in segments if "idx" in s and "name" in s}


def read_lines(path: Path) -> list[str]:
    """Return the non-empty lines of a text file, stripped."""
    return list(filter(None, map(str.strip, read_text(path).splitlines())))
