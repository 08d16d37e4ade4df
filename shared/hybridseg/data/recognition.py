"""Locating the data sets below a directory, and assigning roles to their files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hybridseg.data import naming
from hybridseg.data.data_lists import DESCRIPTION
from hybridseg.data.file_roles import FileRoles, find_role_directory, infer_roles
from hybridseg.data.known_layouts import INFERRED, Layout, find_layout, select_files
from hybridseg.data.label_pairs import find_label_matches
from hybridseg.io.images import get_image_stem

MIN_CASE_DIRECTORY_COUNT = 5
"""Fewer sibling directories with unrelated names are taken for separate data sets."""
_LABEL_HINT = re.compile(rf"{naming.LABEL_WORDS}|\.(ah\.|xml$|h(df)?5$)|1stho", re.IGNORECASE)


class Dataset(NamedTuple):
    """A data set's directory and layout, and its files relative to that directory."""

    directory: Path
    files: list[Path]
    layout: Layout


def find_datasets(files: Sequence[Path], directory: Path = Path()) -> list[Dataset]:
    """Return the data sets among ``files``, descending through directories that only wrap them."""
    if not any(_LABEL_HINT.search(str(file)) for file in files):
        return []
    children = defaultdict(list)
    for file in files:
        if len(file.parts) > 1:
            children[file.parts[0]].append(Path(*file.parts[1:]))

    def search_children(names: Iterable[str]) -> list[Dataset]:
        return [
            d for name in sorted(names) for d in find_datasets(children[name], directory / name)
        ]

    image_parents = {_get_top_directory(file) for file in files if get_image_stem(file)}
    is_wrapper = len(image_parents) == 1 and "" not in image_parents
    # A sole directory such as my_test/ or training_data/ is the data set, not one of its splits.
    splits = {name for name in image_parents if naming.get_split(name)}
    wrappers = {n for n in splits if len(splits) == 1 and n.lower() not in naming.PLAIN_SPLITS}
    if layout := find_layout([file for file in files if _get_top_directory(file) not in wrappers]):
        return [Dataset(directory, list(files), layout)]
    if is_wrapper and (datasets := search_children(image_parents)):
        return datasets
    roles = infer_roles(files)
    paired = _find_paired_files(roles)
    parents = set(map(_get_top_directory, paired))
    if not parents:
        return [] if is_wrapper else search_children(children)
    if not is_wrapper and "" not in parents:
        is_nested = len(splits) < 2 if len(parents) == 1 else _are_separate(parents, paired, files)
        if is_nested and (datasets := search_children(children)):
            return datasets
    return [Dataset(directory, list(files), INFERRED)]


def assign_roles(files: Sequence[Path], layout: Layout) -> FileRoles:
    """Return the roles that ``layout`` gives to the files of a data set."""
    if layout is not INFERRED:
        images, labels, regions = (
            select_files(files, pattern) for pattern in (layout.image, layout.label, layout.region)
        )
        ignored = {*select_files(files, layout.other), *layout.find_containers(files)}
        return FileRoles(images, labels, regions, ignored=ignored)
    roles = infer_roles(files)
    # Beside images/ or train/, a directory with another name may be a backup or a test set.
    top_names = {_get_top_directory(image) for image in roles.images}
    parsed = {name: naming.parse_directory_name(name) for name in top_names}
    if len(top_names) > 1:
        labeled = set(map(_get_top_directory, _find_paired_files(roles))) & top_names
        structured = {name for name in top_names if parsed[name].split or parsed[name].is_pure_role}
        has_training = any(parsed[name].split in (None, "train") for name in structured & labeled)
        not_test = {
            _get_top_directory(i) for i in roles.images if naming.get_path_split(i) != "test"
        }
        included = structured | (labeled - not_test if has_training else labeled)
        roles.images = {i: p for i, p in roles.images.items() if _get_top_directory(i) in included}
    return roles


def find_annotations(files: Sequence[Path]) -> set[Path]:
    """Return the labels and other masks among ``files``, which are no inputs for inference."""
    annotations = set()
    for directory, members, layout in find_datasets(files):
        roles = assign_roles(members, layout)
        masks = roles.labels | roles.regions
        if layout is INFERRED and find_layout(members) is None:
            # A name such as label_free_1.png or seg/ counts only if most images have such a mask.
            matches = find_label_matches(roles.images, roles.labels)
            labeled = {image for match in matches.values() for image in match.images}
            images = [image for image in roles.images if naming.get_path_split(image) != "test"]
            is_dataset = 2 * len(labeled) > len(images)
            masks = {m: masks[m] for m in (*matches, *roles.regions)} if is_dataset else {}
        annotations |= {directory / file for file in (*masks, *roles.ignored)}
    return annotations


def _get_top_directory(file: Path) -> str:
    return file.parts[0] if len(file.parts) > 1 else ""


def _find_paired_files(roles: FileRoles) -> set[Path]:
    matches = find_label_matches(roles.images, roles.labels)
    return {file for label, match in matches.items() for file in (label, match.images[0])}


def _are_separate(names: set[str], paired: set[Path], files: Sequence[Path]) -> bool:
    """Return whether sibling directories are data sets of their own, not sites, splits or cases."""
    descriptions = {_get_top_directory(file) for file in files if file.parts[-1] == DESCRIPTION}
    if "" in descriptions:
        return False
    if names & descriptions:
        return True
    nested = {  # Those with role directories of their own, such as images/ and masks/.
        directory.parents[0]
        for directory in map(find_role_directory, paired)
        if directory and directory.parents and not naming.get_split(directory.parents[0])
    }
    first_words = {re.split(r"[\W\d_]", naming.separate_words(name))[0] for name in names}
    has_one_case_each = len(paired) <= 2 * len(names)
    has_unrelated_names = len(first_words) > 1 and len(names) < MIN_CASE_DIRECTORY_COUNT
    return nested == names and has_unrelated_names and not has_one_case_each
