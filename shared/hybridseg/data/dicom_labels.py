"""Pairing DICOM series with labels by their UIDs, where file names do not pair them."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hybridseg.data.case import Case
from hybridseg.data.data_lists import DESCRIPTION, find_data_list
from hybridseg.data.file_roles import get_file_splits, infer_roles
from hybridseg.data.files import list_files
from hybridseg.data.label_pairs import PairingOptions, find_label_matches
from hybridseg.data.predictions import find_inference_outputs
from hybridseg.data.series import get_disk_path, group_series, is_label_name
from hybridseg.errors import UserError, format_list
from hybridseg.io import dicom
from hybridseg.io.dicom import Content
from hybridseg.io.images import SERIES, VOLUME
from hybridseg.io.reading import translate_read_errors
from hybridseg.io.slice_masks import is_slice_mask_directory, list_slice_masks

LABEL_CLASS_UIDS = (b"1.2.840.10008.5.1.4.1.1.481.3", b"1.2.840.10008.5.1.4.1.1.66.")
"""Of RTSTRUCT, and the prefix of SEG. One of them is within ``PREFIX_BYTES`` of such a file."""
PREFIX_BYTES = 1024


class DicomCases(NamedTuple):
    """The cases of a directory, and the files that are left out, by reason."""

    cases: list[Case]
    excluded: dict[str, Sequence[object]]


class _Series(NamedTuple):
    """``path`` is a directory, or one file if that directory holds several series."""

    path: Path
    uid: str | None
    frame_of_reference: str | None


def find_dicom_cases(root: Path, image_kind: str | None) -> DicomCases | None:
    """Return the cases of a DICOM export, or None if names or a data list pair all of its labels.

    A SEG or an RTSTRUCT labels the series that it refers to. 2D masks label the series whose
    directory they share, or the only one beside their own directory.
    """
    if image_kind not in (VOLUME, None) or not root.is_dir():
        return None
    files = list_files(root)
    if not (dicom_files := [file for file in files if dicom.is_dicom(root / file)]):
        return None
    options = PairingOptions.from_file(root / DESCRIPTION)
    predictions = set() if options.label_pattern else find_inference_outputs(root, files)
    listed = [f for f in group_series(root, files, VOLUME) if f not in predictions]
    objects = {file for file in dicom_files if _is_label_object(root / file)}
    roles, named = infer_roles(listed), defaultdict(list)
    for label, match in find_label_matches(roles.images, roles.labels).items():
        if len(match.images) == 1 and options.matches_pattern(label):
            named[get_disk_path(match.images[0])].append(get_disk_path(label))
    named_images = {label: image for image, labels in named.items() for label in labels}
    labels_by_image, unmatched = defaultdict(list), []
    image_files = [file for file in dicom_files if file not in objects]
    series = list(_list_series(root, image_files)) if objects - predictions else []
    for label in sorted(filter(options.matches_pattern, objects - predictions)):
        images = [i for i in _find_referenced_series(root, label, series) if i not in named_images]
        if len(images := _select_closest(label, images, named_images.get(label))) == 1:
            labels_by_image[images[0]].append(label)
        else:
            unmatched.append(label)
    for image, label in _find_slice_masks(root, listed):
        if image not in labels_by_image and options.matches_pattern(label):
            labels_by_image[image].append(label)
    do_names_suffice = all(i in named and labels != [i] for i, labels in labels_by_image.items())
    if do_names_suffice or find_data_list(root):
        return None
    used = {label for labels in labels_by_image.values() for label in labels}
    for image, labels in named.items():
        if image not in labels_by_image and used.isdisjoint(labels):
            labels_by_image[image] = labels
            used |= set(labels)
    scans = {*map(get_disk_path, roles.images), *(candidate.path for candidate in series)}
    scans -= {*objects, *used, *(image.parent for image in labels_by_image)}
    excluded: dict[str, Sequence[object]] = {
        "no label refers to them": sorted(scans - labels_by_image.keys()),
        "they do not refer to exactly one of the series": sorted(set(unmatched) - used),
    }
    return DicomCases(_create_cases(root, labels_by_image, options), excluded)


def _is_label_object(path: Path) -> bool:
    with translate_read_errors(path), path.open("rb") as file:
        prefix = file.read(PREFIX_BYTES)
    is_candidate = any(uid in prefix for uid in LABEL_CLASS_UIDS)
    return is_candidate and dicom.classify_file(path) is Content.SEGMENTATION


def _list_series(root: Path, files: list[Path]) -> Iterator[_Series]:
    """Yield the series among ``files``. Equal first and last headers spare reading the others."""
    by_directory = defaultdict(list)
    for file in files:
        by_directory[file.parent].append(file)
    for directory, members in by_directory.items():
        first, last = (_read_series(root, members[index]) for index in (0, -1))
        if first and last and first.uid == last.uid and len(members) > 1:
            distinct = [first]
        else:
            headers = filter(None, (_read_series(root, file) for file in reversed(members)))
            distinct = list({series.uid: series for series in headers}.values())
        is_whole_directory = (
            len(distinct) == 1 and dicom.classify_file(root / distinct[0].path) is Content.SLICE
        )
        yield from [distinct[0]._replace(path=directory)] if is_whole_directory else distinct


def _read_series(root: Path, file: Path) -> _Series | None:
    with suppress(UserError), translate_read_errors(root / file):
        header = dicom.read_dataset(root / file)
        if dicom.classify_header(header) in (Content.SLICE, Content.VOLUME):
            return _Series(file, header.get("SeriesInstanceUID"), header.get("FrameOfReferenceUID"))
    return None


def _find_referenced_series(root: Path, label: Path, series: list[_Series]) -> list[Path]:
    """Return the series with the UID that ``label`` refers to, or else its frame of reference."""
    with translate_read_errors(root / label):
        header = dicom.read_dataset(root / label)
        frames = header.get("ReferencedFrameOfReferenceSequence") or []
        references: list[Any] = [*(header.get("ReferencedSeriesSequence") or [])]
        for study in (s for frame in frames for s in frame.get("RTReferencedStudySequence") or []):
            references += study.get("RTReferencedSeriesSequence") or []
        uids = set(filter(None, (item.get("SeriesInstanceUID") for item in references)))
        frame_uids = set(
            filter(None, (item.get("FrameOfReferenceUID") for item in (header, *frames)))
        )
    return [
        candidate.path
        for candidate in series
        if (
            candidate.uid in uids
            if uids and candidate.uid
            else candidate.frame_of_reference in frame_uids
        )
    ]


def _select_closest(label: Path, candidates: list[Path], named_image: Path | None) -> list[Path]:
    """Narrow series with one UID down to ``named_image``, or else by their common path."""
    if named_image in candidates:
        return [named_image]
    depths = [len(Path(os.path.commonpath([path, label])).parts) for path in candidates]
    return [path for path, depth in zip(candidates, depths, strict=True) if depth == max(depths)]


def _find_slice_masks(root: Path, listed: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield each series that has 2D masks in or beside its directory, and the masks' directory."""
    siblings: dict[Path, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for directory in (get_disk_path(file) for file in listed if file.name.endswith(SERIES)):
        is_label = is_slice_mask_directory(root / directory)
        siblings[directory.parent][is_label].append(directory)
        masks = list_slice_masks(root / directory)
        if not is_label and masks and all(is_label_name(mask.stem) for mask in masks):
            yield directory, directory
    for images, labels in siblings.values():
        if len(images) == len(labels) == 1:
            yield images[0], labels[0]


def _create_cases(
    root: Path, labels_by_image: dict[Path, list[Path]], options: PairingOptions
) -> list[Case]:
    cases, conflicts = [], []
    splits = get_file_splits(labels_by_image)
    for image, (label, *others) in sorted(labels_by_image.items()):
        name = image.as_posix() if image.parts else root.resolve().name
        case = {"id": name, "part": splits[image], "image": root / image, "label": root / label}
        if others and options.merge_labels:
            case |= {"extra_labels": [root / other for other in others], "merge_labels": True}
        elif others:
            conflicts.append(f"{name} matches {' and '.join(map(str, (label, *others)))}")
        cases.append(case)
    if conflicts:
        heading = (
            f'{root}: these series have several labels. In dataset.json, set "label_pattern" to '
            'select one, or "merge_labels": true to combine them'
        )
        raise UserError(format_list(heading, conflicts))
    return cases
