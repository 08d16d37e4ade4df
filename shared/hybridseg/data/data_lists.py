"""MONAI's data lists, of which a Decathlon ``dataset.json`` is one."""

import os
from pathlib import Path
from typing import Any

from hybridseg.data.case import Case, build_structure_keys, get_image_paths
from hybridseg.data.files import get_stem
from hybridseg.data.naming import PLAIN_SPLITS, get_split
from hybridseg.data.path_resolver import PathResolver
from hybridseg.errors import UserError
from hybridseg.io.json_file import normalize_keys, read_description

DESCRIPTION = "dataset.json"
PATIENT_KEYS = ("patient", "patient_id", "patientid", "subject", "subject_id")
SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
# JSON parses the single backslash in a path like images\new.png as an escape.
SEPARATORS = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})


def find_data_list(directory: Path) -> Path | None:
    """Return the data list in ``directory`` whose labels exist, preferring ``dataset.json``."""
    if (directory / DESCRIPTION).is_file() and _lists_existing_labels(directory / DESCRIPTION):
        return directory / DESCRIPTION
    lists = []
    for path in sorted(directory.glob("[!.]*.json")):
        try:
            lists += [path] if _lists_existing_labels(path) else []
        except UserError:
            continue  # Some other program's file.
    if len(lists) > 1:
        names = ", ".join(path.name for path in lists)
        raise UserError(
            f"{directory}: has several data lists ({names}). Give one as --dataset_dir."
        )
    return next(iter(lists), None)


def _lists_existing_labels(path: Path) -> bool:
    return any("label" in case and case["label"].exists() for case in read_data_list(path))


def is_data_list(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.is_dir()


def read_data_list(path: Path) -> list[Case]:
    """Return every entry as a case with its ``part``. Paths are relative to the list."""
    resolver = PathResolver(path.parent)
    cases = [
        _parse_entry(entry, path, resolver) | {"part": get_split(section)}
        for section, entries in read_description(path).items()
        if isinstance(entries, list) and get_split(section)
        if section in PLAIN_SPLITS or _has_image_entries(entries)
        for entry in entries
    ]
    cases = list({repr(case): case for case in cases}.values())  # Remove duplicates.
    # Runs store case ids, so an id must not contain an absolute path.
    images = [Path(os.path.normpath(get_image_paths(case)[0].absolute())) for case in cases]
    root = Path(os.path.normpath(path.parent.absolute()))
    if not all(image.is_relative_to(root) for image in images):
        root = Path(os.path.commonpath([image.parent for image in images]))
    ids = (image.relative_to(root).as_posix() for image in images)
    return [{"id": name} | case for name, case in zip(ids, cases, strict=True)]


def find_unread_sections(path: Path) -> list[str]:
    """Return the sections that list images under a name that is not a split's."""
    return [
        section
        for section, entries in read_description(path).items()
        if isinstance(entries, list) and not get_split(section) and _has_image_entries(entries)
    ]


def _has_image_entries(entries: list[Any]) -> bool:
    return any(isinstance(entry, dict) and "image" in map(str.lower, entry) for entry in entries)


def _list_structure_volumes(label: Path) -> dict[str, Path]:
    """Return the NIfTI, NRRD or MetaImage files by name, if ``label`` is a directory of them."""
    files = sorted(label.glob("[!.]*")) if label.is_dir() else []
    return {get_stem(file): file for file in files if file.name.lower().endswith(SUFFIXES)}


def _parse_entry(entry: Any, source: Path, resolver: PathResolver) -> Case:
    entry = normalize_keys(entry, source) if isinstance(entry, dict) else {"image": entry}

    def resolve_path(name: object) -> Path:
        if not isinstance(name, str) or not name.strip():
            raise UserError(
                f'{source}: each entry must be like {{"image": "a.nii.gz", "label": "b.nii.gz"}}, '
                f"not {entry}."
            )
        return resolver.resolve(name.strip(" ").translate(SEPARATORS).strip())

    images = entry.get("image")
    has_channel_list = isinstance(images, list) and images
    case: Case = {
        "image": list(map(resolve_path, images)) if has_channel_list else resolve_path(images)
    }
    if isinstance(label := entry.get("label"), dict) and label:
        case |= build_structure_keys({n.strip(): resolve_path(path) for n, path in label.items()})
    elif label:
        case["label"] = resolve_path(label)
        if structures := _list_structure_volumes(case["label"]):
            case |= build_structure_keys(structures)
    if entry.get("classes") is not None:
        case["classes"] = entry["classes"]
    if (
        not has_channel_list and not (image := case["image"]).exists()
    ):  # As in nnU-Net's first version.
        case["image"] = resolver.find_channel_files(image) or image
    patients = (entry[key] for key in PATIENT_KEYS if entry.get(key) is not None)
    entry["patient"] = next(patients, None)
    optional_fields = {
        k: str(entry[k]).strip() for k in ("patient", "fold") if entry.get(k) is not None
    }
    if "fold" in optional_fields:
        optional_fields["fold"] = optional_fields["fold"].removesuffix(".0")
    return case | {key: text for key, text in optional_fields.items() if text}
