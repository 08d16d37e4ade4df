"""Assigning the cases of a Pascal VOC directory to the parts that its ``ImageSets`` list."""

from collections.abc import Sequence
from pathlib import Path

from hybridseg.data.case import Case
from hybridseg.data.class_files import read_lines
from hybridseg.data.files import get_stem
from hybridseg.data.image_lookup import split_path
from hybridseg.data.naming import get_split
from hybridseg.errors import UserError

IMAGE_SETS = Path("ImageSets/Segmentation")
_PRECEDENCE = ("train", "validation", "test")  # trainval.txt repeats the names in val.txt.


def apply_image_sets(root: Path, cases: Sequence[Case]) -> list[Case]:
    """Return the cases with the ``part`` whose list names them. Others keep their own."""
    parts: dict[tuple[str, ...], str] = {}
    lists = {path: get_split(path.stem) for path in sorted((root / IMAGE_SETS).glob("[!.]*.txt"))}
    for part in _PRECEDENCE:
        for path in (path for path, split in lists.items() if split == part):
            parts |= dict.fromkeys((split_path(line.strip('"')) for line in read_lines(path)), part)

    def get_part(case: Case) -> str | None:
        image = Path(case["id"])
        keys = (
            split_path(path.as_posix())[1:] for path in (image.with_name(get_stem(image)), image)
        )
        return next(filter(None, map(parts.get, keys)), None)

    case_parts = list(map(get_part, cases))
    if parts and not any(case_parts):
        raise UserError(f"{root / IMAGE_SETS}: its lists name none of the images in JPEGImages.")
    return [
        case | {"part": part or case["part"]} for case, part in zip(cases, case_parts, strict=True)
    ]
