"""The labeled cases of a data set on disk, from its layout or its data list."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hybridseg.data.annotated_images import (
    AnnotatedDataset,
    attach_listed_annotations,
    find_annotated_dataset,
    find_collection_root,
    list_annotated_images,
)
from hybridseg.data.annotation_classes import assign_class_ids, infer_annotation_labels
from hybridseg.data.case import Case, build_structure_keys, get_image_paths
from hybridseg.data.channel_names import read_channel_names
from hybridseg.data.classes import read_declared_labels
from hybridseg.data.data_lists import (
    DESCRIPTION,
    find_data_list,
    find_unread_sections,
    is_data_list,
    read_data_list,
)
from hybridseg.data.dicom_labels import find_dicom_cases
from hybridseg.data.file_roles import find_role_directory, get_file_splits
from hybridseg.data.files import get_stem, group_channels, list_files
from hybridseg.data.known_layouts import AIMI, INFERRED, Layout, PaperSplit, select_files
from hybridseg.data.label_pairs import PairingOptions, pair_masks
from hybridseg.data.matching import ImageIndex
from hybridseg.data.modalities import find_channel_groups
from hybridseg.data.naming import Role, parse_directory_name
from hybridseg.data.patients import assign_patients
from hybridseg.data.predictions import find_inference_outputs
from hybridseg.data.recognition import Dataset, assign_roles, find_datasets
from hybridseg.data.series import get_disk_path, group_series
from hybridseg.data.structure_files import find_structure_masks
from hybridseg.errors import UserError, format_list
from hybridseg.io import dicom
from hybridseg.io.directory_entries import DOCUMENT_SUFFIXES, require_no_dangling_symlink
from hybridseg.io.frame_store import is_frame_store
from hybridseg.io.images import PHOTO, VOLUME, get_image_stem, is_hybridseg_mask, is_readable
from hybridseg.io.shapes import AnnotationFile
from hybridseg.io.tiff_volumes import has_tiff_suffix, list_spacing_files
from hybridseg.io.volumes import get_header_path

log = logging.getLogger(__name__)

_FIRST_CHANNEL = re.compile(r"_0000(?!\d)")
_NO_LAYOUT = Layout("none", "", "")
_DICOM_EXPORT = Layout("DICOM export", "", "")


class LabeledDataset:
    """The labeled cases of a data set. Listing them decodes no image.

    Args:
        dataset_dir: a directory, a data list, a COCO file or an HDF5 file.
        paper_split: use the paper's test images as the test part.
        image_kind: the kind of image to list, or None for any.
        paper: the network whose paper defines the split.
        skip_unlabeled: leave out the images that have no label file.

    Example:
        LabeledDataset("DRIVE").get_cases("train", "validation")
    """

    def __init__(
        self,
        dataset_dir: str | Path | None,
        paper_split: bool = False,
        image_kind: str | None = PHOTO,
        paper: str | None = None,
        skip_unlabeled: bool = False,
    ) -> None:
        if dataset_dir is None:
            raise UserError("--dataset_dir is missing. It names the folder of labelled images.")
        require_no_dangling_symlink(input_path := Path(dataset_dir))
        self._excluded: dict[str, Sequence[object]] = {}
        self._predictions: list[Path] = []
        self._options = PairingOptions()
        self._annotated: AnnotatedDataset | None = None
        self._annotation_files: list[AnnotationFile] = []
        self.root, files, self.layout = input_path.parent, list[Path](), _NO_LAYOUT
        self._data_list: Path | None = input_path
        dicom_cases = find_dicom_cases(input_path, image_kind)
        if is_frame_store(input_path):
            self._data_list, files, self.layout = None, [Path(input_path.name)], AIMI
        elif dicom_cases:
            self.root, self._data_list, self._excluded = input_path, None, dicom_cases.excluded
            self.layout = _DICOM_EXPORT
        elif not is_data_list(input_path):
            files = self._read_directory(input_path, image_kind)
        elif directory := find_collection_root(input_path):
            files = self._read_directory(directory, image_kind, input_path)
        self._roles = assign_roles(files, self.layout)
        self.paper_split = self.layout.get_split(paper) if paper_split else PaperSplit()
        if self._data_list:
            self._cases, self.paper_split = self._read_listed_cases(self._data_list), PaperSplit()
            self._cases, self._annotation_files = attach_listed_annotations(self._cases)
        elif self._annotated:
            self._cases, excluded = list_annotated_images(self.root, self._annotated)
            self._excluded |= excluded
            self._annotation_files = list(self._annotated.files.values())
        elif dicom_cases:
            self._cases = dicom_cases.cases
        elif self.layout.list_cases:
            containers = files if is_frame_store(input_path) else self.layout.find_containers(files)
            cases, errors = self.layout.list_cases(self.root, list(self._roles.images), containers)
            self._cases = [] if image_kind == VOLUME else cases
            self._excluded["they have no usable annotation"] = errors
        else:
            self._cases = self._read_layout_cases(files, image_kind)
            if not (skip_unlabeled and any("label" in case for case in self._cases)):
                self._require_no_predicted_labels(input_path)
            self._apply_layout_conventions()
        if not self._cases:
            raise UserError(
                f"{input_path}: holds no labelled "
                f"{'photos' if image_kind == PHOTO else 'images'} in a known layout. It needs "
                "images/ beside labels/ or masks/, files such as a.png beside a_mask.png, a "
                "Decathlon or nnU-Net folder, a MONAI data list whose paths start at its own "
                "folder, labelme, COCO or Pascal VOC files with outlines (boxes are not enough), "
                "or a known data set as it unpacks."
            )
        if self._annotation_files:
            self._cases = assign_class_ids(self._cases, self.labels or {})
        assign_patients(self._cases)
        if skip_unlabeled:
            self._remove_unlabeled_cases(input_path)
        # A challenge's test images come without labels, and so cannot be scored.
        self.parts = {c["part"] for c in self._cases if c["part"] != "test" or "label" in c}

    @property
    def labels(self) -> dict[str, str] | None:
        """The classes that the data set declares, or that its layout is known to have."""
        return (
            next(filter(None, map(read_declared_labels, self.get_description_paths())), None)
            or self._read_layout_labels()
        )

    @property
    def modalities(self) -> list[str]:
        """The channel names that the data set declares, or that its layout is known to have."""
        if names := self._read_declared_channels():
            return names
        if joined := next((case for case in self._cases if "channel_names" in case), None):
            return list(joined["channel_names"])
        return [self.layout.modality] if self.layout.modality else []

    @property
    def format_name(self) -> str:
        """The layout, the annotation formats or the data list that the cases come from."""
        formats = " and ".join(sorted({file.format_name for file in self._annotation_files}))
        if self._data_list:
            return f"the data list {self._data_list.name}"
        return f"{formats} annotations" if formats else f'the layout "{self.layout.name}"'

    @property
    def excluded_files(self) -> dict[str, Sequence[object]]:
        """What is left out, by the reason for that."""
        return {reason: files for reason, files in self._excluded.items() if files}

    @property
    def is_test_part(self) -> bool:
        """Whether this directory or its parent is a test split beside a training split."""
        directory = self.root.resolve()
        return any(map(_has_training_sibling, (directory, directory.parent)))

    def warn_of_unused_files(self) -> None:
        for reason, files in self._excluded.items():
            if files:
                log.warning(format_list(f"Left out, as {reason}", files))
        present = {get_stem(Path(case["id"])).lower() for case in self._cases}
        if missing := [name for name in self.layout.labeled if name not in present]:
            log.warning(
                f"This copy of {self.layout.name} lacks {len(missing)} of its "
                f"{len(self.layout.labeled)} labelled images: {', '.join(missing)}"
            )

    def get_cases(self, *parts: str) -> list[Case]:
        """Return the cases in ``parts``, which are among ``train``, ``validation`` and ``test``.

        A case whose label is missing has no ``label`` key.
        """
        return [case for case in self._cases if case["part"] in parts]

    def get_description_paths(self) -> list[Path]:
        """Return the data list and the ``dataset.json`` that exist, in order of precedence."""
        return [
            path for path in (self._data_list, self.root / DESCRIPTION) if path and path.is_file()
        ]

    def _read_declared_channels(self) -> list[str]:
        return next(filter(None, map(read_channel_names, self.get_description_paths())), [])

    def _read_layout_labels(self) -> dict[str, str] | None:
        if self._annotation_files:
            return infer_annotation_labels(self._annotation_files)
        if self.layout.read_labels:
            return self.layout.read_labels(self.root, self._cases)
        return {str(index): name for index, name in enumerate(self.layout.classes)} or None

    def _apply_layout_conventions(self) -> None:
        if self.layout.assign_parts:
            self._cases = self.layout.assign_parts(self.root, self._cases)
        if self.layout.has_unlabeled_images:
            unlabeled = [case["id"] for case in self._cases if "label" not in case]
            self._excluded["they are not labeled"] = unlabeled
            self._cases = [case for case in self._cases if "label" in case]

    def _read_directory(
        self, directory: Path, image_kind: str | None, collection: Path | None = None
    ) -> list[Path]:
        """Locate the data set, and return its files relative to ``self.root``.

        Args:
            collection: the COCO file that the user selected as the only source of labels.
        """
        files = group_series(directory, list_files(directory), image_kind)
        options = PairingOptions.from_file(directory / DESCRIPTION)
        predictions = {
            file
            for file in find_inference_outputs(directory, files)
            if not (options.label_pattern and options.matches_pattern(file))
        }
        self._predictions = sorted(predictions)
        files = [file for file in files if file not in predictions]
        datasets = find_datasets(files)
        dataset = datasets[0] if len(datasets) == 1 else Dataset(Path(), [], _NO_LAYOUT)
        self.root, self.layout = directory / dataset.directory, dataset.layout
        self._data_list = (
            None if collection else (find_data_list(self.root) or find_data_list(directory))
        )
        if not self._data_list and image_kind != VOLUME:
            self._annotated = find_annotated_dataset(directory, files, datasets, collection)
        if self._annotated:
            self.root, self.layout = directory / self._annotated.directory, _NO_LAYOUT
            return []
        if len(datasets) > 1 and not self._data_list:
            heading = f"{directory}: contains several data sets. Give one as --dataset_dir"
            raise UserError(format_list(heading, [candidate.directory for candidate in datasets]))
        has_description = (self.root / DESCRIPTION).is_file()
        self._options = (
            PairingOptions.from_file(self.root / DESCRIPTION) if has_description else options
        )
        if dataset.directory.parts and not self._data_list:
            self._excluded[f"they are outside {dataset.directory}"] = [
                f for f in files if get_image_stem(f) and not f.is_relative_to(dataset.directory)
            ]
        return dataset.files

    def _remove_unlabeled_cases(self, path: Path) -> None:
        labeled, unlabeled = list[Case](), list[Case]()
        for case in self._cases:
            (labeled if "label" in case and case["label"].exists() else unlabeled).append(case)
        if not labeled:
            raise UserError(f"{path}: no image has a label, so --skip_unlabeled leaves none.")
        self._cases = labeled
        self._excluded["they have no label and --skip_unlabeled is set"] = [
            case["id"] for case in unlabeled if case["part"] != "test" or "label" in case
        ]

    def _require_no_predicted_labels(self, directory: Path) -> None:
        """Refuse images whose only mask is one that inference wrote into the data set."""
        ids = [Path(c["id"]) for c in self._cases if "label" not in c and c["part"] != "test"]
        index = ImageIndex({path: path for path in ids}, any_depth=True)
        if masks := [m for m in self._predictions if not self._cases or index.find_match(m)]:
            heading = (
                f"{directory}: these masks are unedited predictions, and their images have no "
                f'label. To accept them, set "label_pattern": "*" in {directory / DESCRIPTION}'
            )
            raise UserError(format_list(heading, masks))

    def _read_listed_cases(self, path: Path) -> list[Case]:
        cases, missing = list[Case](), list[Case]()
        for case in read_data_list(path):
            files = [file for file in (*get_image_paths(case), case.get("label")) if file]
            is_required = case["part"] != "test" or "label" in case
            for file in files if is_required else ():
                require_no_dangling_symlink(file)
            if any(map(Path.exists, files)):
                cases.append(case)
            elif is_required:
                missing.append(case)
        if missing and not cases:
            raise UserError(
                f"{path}: none of its files exist, such as {missing[0]['id']}. "
                "Paths start at its folder."
            )
        if not _has_labeled_test_case(cases):
            # Lists name test images without labels, even once those lie beside them.
            cases = [case for case in cases if case["part"] != "test"]
        listed = {file.absolute() for case in cases for file in get_image_paths(case)}
        images = self._roles.images
        splits = get_file_splits(images)
        unlisted = [i for i in images if (self.root / get_disk_path(i)).absolute() not in listed]
        if not _has_labeled_test_case(cases):
            test_images = {image: images[image] for image in unlisted if splits[image] == "test"}
            cases += self._pair_images(test_images, splits)
        if not _has_labeled_test_case(cases):
            # A missing test split must fail evaluation, which would otherwise score other cases.
            cases += [case for case in missing if case["part"] == "test"]
        self._excluded |= {
            f"{path.name} has only the parts training, validation and test": find_unread_sections(
                path
            ),
            f"{path.name} lists them and they are not there": [case["id"] for case in missing],
            f"{path.name} does not list them": [i for i in unlisted if splits[i] != "test"],
        }
        return cases

    def _read_layout_cases(self, files: Sequence[Path], kind: str | None) -> list[Case]:
        roles = self._roles
        usable = {
            file
            for file in files
            if get_image_stem(file, kind)
            and (
                not (file.suffix.lower() in dicom.SUFFIXES or has_tiff_suffix(file))
                or is_readable(self.root / file, kind)
            )
        }
        images = {
            image: path
            for image, path in roles.images.items()
            if image in usable and not is_hybridseg_mask(self.root / image)
        }
        cases = self._pair_images(images, get_file_splits(images))
        paper_test_images = set(
            map(get_disk_path, select_files(list(images), self.paper_split.test))
        )
        assigned = {*roles.images, *roles.labels, *roles.regions, *roles.ignored}
        paired = {label for c in cases for label in (c.get("label"), *c.get("extra_labels", ()))}
        labels, known = self._get_labels(), usable | list_spacing_files(self.root, usable)
        self._excluded |= {
            "their format is not supported": [
                file for file in files if file not in known and self._is_image_candidate(file)
            ],
            "the layout has no place for them, or their directory has no labels": [
                file for file in files if file in usable and file not in assigned
            ],
            "another label directory takes precedence; see label_pattern": [
                label for label in roles.labels if label not in labels
            ]
            * (not self._options.label_pattern),
            "no image has their name, or they are predictions or previews": [
                label for label in labels if self.root / get_disk_path(label) not in paired
            ],
            "they are test images with no label": [
                case["id"] for case in cases if case["part"] == "test" and "label" not in case
            ]
            * (self.layout is INFERRED),
        }
        if paper_test_images:  # They replace a challenge's test images, which have no labels.
            cases = [case for case in cases if case["part"] != "test" or "label" in case]
        return [
            case | {"part": "test"} if Path(case["id"]) in paper_test_images else case
            for case in cases
        ]

    def _is_image_candidate(self, file: Path) -> bool:
        """Return whether a file lies where the layout has its images, and may be one."""
        if file.name.lower().endswith((*DOCUMENT_SUFFIXES, ".db", ".ini")):
            return False
        directory = find_role_directory(file)
        is_image_directory = directory is not None and directory.parsed.role is Role.IMAGE
        is_assigned = is_image_directory or file in self._roles.images
        return is_assigned and get_header_path(self.root / file) is None

    def _get_labels(self) -> dict[Path, Path]:
        """Return the labels that the options select, or else those of the usual directory."""
        labels, options = self._roles.labels, self._options
        if options.label_pattern or options.merge_labels or options.structure_masks:
            return {label: path for label, path in labels.items() if options.matches_pattern(label)}
        return {k: path for k, path in labels.items() if k not in self._roles.secondary_labels}

    def _pair_images(self, images: Mapping[Path, Path], splits: Mapping[Path, str]) -> list[Case]:
        if not images:
            return []
        groups = find_channel_groups(
            self.root, images, self._get_labels(), self._read_declared_channels()
        )
        further_channels = {file for group in groups for file in list(group.values())[1:]}
        images = {image: path for image, path in images.items() if image not in further_channels}
        cases: dict[Path, Case] = {
            image: {
                "id": get_disk_path(image).as_posix(),
                "part": splits[image],
                "image": self.root / get_disk_path(image),
            }
            for image in images
        }
        for group in groups:
            paths = [self.root / get_disk_path(file) for file in group.values()]
            cases[next(iter(group.values()))] |= {"image": paths, "channel_names": tuple(group)}
        structures = find_structure_masks(images, self._get_labels(), self._options)
        for image, by_name in structures.items():
            cases[image] |= build_structure_keys({n: self.root / p for n, p in by_name.items()})
            cases[image]["are_structures_inferred"] = not self._options.structure_masks
        candidates = {} if structures else self._get_labels()
        labels = pair_masks(self.root, images, candidates, self._options)
        for image, masks in labels.items():
            cases[image]["label"], *extra = (self.root / get_disk_path(mask) for mask in masks)
            if extra:
                cases[image] |= {"extra_labels": extra, "merge_labels": self._options.merge_labels}
        regions = pair_masks(self.root, images, self._roles.regions, PairingOptions(), Role.REGION)
        for image, (region,) in regions.items():
            cases[image]["region"] = self.root / get_disk_path(region)
        for first, *others in group_channels(images):
            # Numbered files are one image's channels if one label, without a number, serves them.
            channel_labels = [
                cases[file].get("label") for file in (first, *others) if file in cases
            ]
            if not others or channel_labels[0] is None or any(channel_labels[1:]):
                continue
            if len(_FIRST_CHANNEL.findall(channel_labels[0].name)) < len(
                _FIRST_CHANNEL.findall(first.name)
            ):
                cases[first]["image"] = [
                    self.root / get_disk_path(file) for file in (first, *others)
                ]
                for file in others:
                    cases.pop(file, None)
        return list(cases.values())


def _has_labeled_test_case(cases: Sequence[Case]) -> bool:
    return any(case["part"] == "test" and "label" in case for case in cases)


def _has_training_sibling(directory: Path) -> bool:
    """Return whether ``directory`` is a test split beside its training split.

    ``test_a`` is one beside ``train`` or ``train_a``, but not beside ``train_b``.
    """
    role, split, qualifier = parse_directory_name(directory.name)
    if split != "test":
        return False
    siblings = [parse_directory_name(sibling.name) for sibling in directory.parent.iterdir()]
    return any(sibling in ((role, "train", ""), (role, "train", qualifier)) for sibling in siblings)
