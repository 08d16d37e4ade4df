"""Listing the cases of a data set whose labels are labelme, COCO or Pascal VOC files."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from hybridseg.data.case import Case, get_image_paths
from hybridseg.data.data_lists import DESCRIPTION
from hybridseg.data.file_roles import get_file_splits
from hybridseg.data.image_lookup import ImageLookup, split_path
from hybridseg.data.label_pairs import PairingOptions, find_label_matches
from hybridseg.data.naming import Role, get_path_split, get_split, parse_directory_name
from hybridseg.data.recognition import Dataset, assign_roles
from hybridseg.errors import UserError, format_list
from hybridseg.io.annotation_files import read_annotation_file
from hybridseg.io.images import PHOTO, get_image_stem
from hybridseg.io.shapes import Annotation, AnnotationFile

AnnotationFiles = Mapping[Path, AnnotationFile]


class AnnotatedDataset(NamedTuple):
    """A directory, and its 2D images and annotation files as paths relative to it."""

    directory: Path
    images: list[Path]
    files: AnnotationFiles


def find_collection_root(path: Path) -> Path | None:
    """Return the directory with the images of the COCO file ``path``, or None for other files."""
    if (
        not path.is_file()
        or not (content := read_annotation_file(path))
        or not content.is_collection
    ):
        return None
    parent = Path(os.path.normpath(path.absolute())).parent
    return parent.parent if parse_directory_name(parent.name).role is Role.LABEL else parent


def find_annotated_dataset(
    root: Path, files: Sequence[Path], datasets: Sequence[Dataset], collection: Path | None
) -> AnnotatedDataset | None:
    """Return the data set that the annotation files among ``files`` define, if they have shapes.

    Args:
        files: paths relative to ``root``.
        datasets: those that the mask files among ``files`` form.
        collection: the only annotation file to read. Mask files are then ignored.

    Raises:
        UserError: mask files are labels too, and ``label_pattern`` does not decide.
    """
    images = [file for file in files if get_image_stem(file, PHOTO)]
    if not images:
        return None
    directory = _find_common_directory([*images, *(f for f in files if f.name == DESCRIPTION)])
    options = PairingOptions.from_file(root / directory / DESCRIPTION)
    sources = (
        [Path(os.path.relpath(collection, root))]
        if collection
        else [file for file in files if options.matches_pattern(file)]
    )
    contents = {file: content for file in sources if (content := read_annotation_file(root / file))}
    outlined = [file for file, content in contents.items() if _has_shapes(content)]
    if collection and not outlined:
        raise UserError(f"{collection}: has no polygons or run-length masks; boxes are not enough.")
    if not outlined:
        return None
    directory = _find_common_directory([directory / DESCRIPTION, *contents])
    masks = _list_paired_masks(datasets)
    if not collection and (selected := sorted(filter(options.matches_pattern, masks))):
        patterns = [_suggest_pattern(file, directory) for file in (outlined[0], selected[0])]
        raise UserError(
            f"{root}: the labels could be {contents[outlined[0]].format_name} annotations such as "
            f'{outlined[0]}, or masks such as {selected[0]}. Set "label_pattern" in '
            f'{root / directory / DESCRIPTION} to "{patterns[0]}" or to "{patterns[1]}".'
        )
    # Boxes that are stored beside the outlines, in another format or file, are no labels.
    formats = {contents[file].format_name for file in outlined}
    contents = {
        file: content
        for file, content in contents.items()
        if content.format_name in formats and not _has_only_boxes(content)
    }
    return AnnotatedDataset(
        directory,
        [image.relative_to(directory) for image in images if image not in masks],
        {file.relative_to(directory): content for file, content in contents.items()},
    )


def attach_listed_annotations(cases: Sequence[Case]) -> tuple[list[Case], list[AnnotationFile]]:
    """Add ``annotation`` to each case of a data list whose label is an annotation file."""
    labels = dict.fromkeys(case["label"] for case in cases if "label" in case)
    contents = {
        label: content
        for label in labels
        if label.is_file() and (content := read_annotation_file(label))
    }
    by_name = defaultdict(list)
    for label, content in contents.items():
        for annotation in content.annotations:
            by_name[label, split_path(annotation.image_name)[-1:]].append(annotation)

    def find_annotation(label: Path, image: Path) -> Annotation:
        if not contents[label].is_collection:
            return contents[label].annotations[0]
        parts = split_path(image.absolute().as_posix())
        entries = by_name[label, parts[-1:]]
        if len(entries) > 1:
            entries = [
                e for e in entries if parts[-len(tail := split_path(e.image_name)) :] == tail
            ]
        if len(entries) != 1:
            raise UserError(f"{label}: must have exactly one entry for {image}.")
        return entries[0]

    attached = [
        case | {"annotation": find_annotation(case["label"], get_image_paths(case)[0])}
        if case.get("label") in contents
        else case
        for case in cases
    ]
    return attached, list(contents.values())


def _has_shapes(content: AnnotationFile) -> bool:
    return any(annotation.shapes for annotation in content.annotations)


def _has_only_boxes(content: AnnotationFile) -> bool:
    has_boxes = any(annotation.box_names for annotation in content.annotations)
    return content.is_collection and has_boxes and not _has_shapes(content)


def _list_paired_masks(datasets: Sequence[Dataset]) -> set[Path]:
    masks = set()
    for directory, files, layout in datasets:
        roles = assign_roles(files, layout)
        masks |= {directory / mask for mask in find_label_matches(roles.images, roles.labels)}
    return masks


def _suggest_pattern(file: Path, directory: Path) -> str:
    parent = file.relative_to(directory).parent.name
    is_label_directory = parse_directory_name(parent).role is Role.LABEL
    return f"{parent}/*{file.suffix}" if is_label_directory else f"*{file.suffix}"


def _find_common_directory(files: Collection[Path]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))


def list_annotated_images(
    root: Path, dataset: AnnotatedDataset
) -> tuple[list[Case], dict[str, Sequence[object]]]:
    """Return the cases, whose annotations have no ``class_ids`` yet, and what is left out.

    An image beside those of labelme or VOC files is a case without ``label`` if it has no such
    file. A COCO file decides which images are used, as a data list does.
    """
    _, images, files = dataset
    _require_one_data_set(root, files)
    matches, missing = _match_images(root, images, files)
    if not matches:
        heading = f"{root}: none of the annotated images are in this directory or below it"
        raise UserError(format_list(heading, missing))
    drawn_names = {shape.class_name for _, a in matches.values() for shape in a.shapes}
    directories = {
        i.parent for i, (source, _) in matches.items() if not files[source].is_collection
    }
    selected = [image for image in images if image in matches or image.parent in directories]
    cases, incomplete, box_names = list[Case](), list[str](), set[str]()
    for image, split in get_file_splits(selected).items():
        case: Case = {"id": image.as_posix(), "part": split, "image": root / image}
        if image in matches:
            source, annotation = matches[image]
            box_names |= annotation.box_names - drawn_names
            if names := annotation.box_names & drawn_names:
                incomplete.append(f"{image} ({', '.join(sorted(names))})")
                continue
            name_split = get_split(source.stem) if files[source].is_collection else None
            part = get_path_split(source) or name_split or split
            case |= {"label": root / source, "annotation": annotation}
            case["part"] = "test" if split == "test" else part
        cases.append(case)
    excluded: dict[str, Sequence[object]] = {
        "they are annotated and their images are not there": missing,
        "no annotation file lists them": sorted(set(images) - set(selected)),
        "they have an object with only a box or points, and no outline": incomplete,
        "these classes have only boxes or points": sorted(box_names),
    }
    return cases, excluded


def _match_images(
    root: Path, images: Sequence[Path], files: AnnotationFiles
) -> tuple[dict[Path, tuple[Path, Annotation]], list[str]]:
    """Return each image's annotation file and annotation, and the entries that have no image."""
    lookup, missing, conflicts = ImageLookup(images), [], []
    matches = defaultdict(list)
    for source, content in files.items():
        file_names = [split_path(annotation.image_name)[-1:] for annotation in content.annotations]
        name_counts = Counter(file_names)
        for annotation, file_name in zip(content.annotations, file_names, strict=True):
            name = annotation.image_name
            candidates = (
                lookup.find_listed_image(name, source, name_counts[file_name] == 1)
                if content.is_collection
                else lookup.find_own_image(name, source)
            )
            if len(candidates) == 1:
                matches[candidates[0]].append((source, annotation))
            elif candidates:
                conflicts.append(f"{name} in {source}: {' or '.join(map(str, candidates[:5]))}")
            else:
                missing.append(f"{name} in {source}")
    if conflicts:
        heading = (
            f"{root}: these annotations match several images. Give a --dataset_dir with only one "
            "of them, or complete the path in the annotation file"
        )
        raise UserError(format_list(heading, conflicts))
    if conflicts := [
        f"{image} is in {' and '.join(str(source) for source, _ in entries)}"
        for image, entries in matches.items()
        if len(entries) > 1
    ]:
        heading = (
            f"{root}: these images are annotated more than once. To select files, set "
            f'"label_pattern" in {DESCRIPTION}, or give one COCO file as --dataset_dir'
        )
        raise UserError(format_list(heading, conflicts))
    return {image: entry for image, (entry,) in matches.items()}, missing


def _require_one_data_set(root: Path, files: AnnotationFiles) -> None:
    """Refuse COCO files with disjoint classes, each of which leaves the other's unlabeled."""
    sources = {frozenset(c.categories.values()): file for file, c in files.items() if c.categories}
    for first, second in combinations(sources, 2):
        if {name.casefold() for name in first}.isdisjoint(map(str.casefold, second)):
            raise UserError(
                f"{root}: {sources[first]} and {sources[second]} have no category in common, so "
                "they are separate data sets. Give one of them as --dataset_dir."
            )
