"""The directory layouts of known data sets."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hybridseg.data.case import Case
from hybridseg.data.class_files import read_datastore_labels, read_voc_labels
from hybridseg.data.containers import Listing, list_outlined_images, list_stored_frames
from hybridseg.data.files import get_stem
from hybridseg.data.image_sets import apply_image_sets
from hybridseg.data.naming import parse_directory_name
from hybridseg.io.images import get_image_stem

_SPLIT = r"(train|validation|test)( [^/]*)?"
_PART = f"({_SPLIT}/)?"
_ISIC = r"[^/]*_(?P<part>training|validation|test)_[^/]*"
_BTCV = f"(rawdata/)?((?P<part>{_SPLIT}|training|testing)/)?"
_ACDC = rf"((?P<part>{_SPLIT})/)?patient\d+/"
BTCV_CLASSES = (
    *("background", "spleen", "right kidney", "left kidney", "gallbladder", "oesophagus", "liver"),
    *("stomach", "aorta", "inferior vena cava", "portal and splenic vein", "pancreas"),
    *("right adrenal", "left adrenal"),
)


NODULES = ("background", "nodule")


@dataclass(frozen=True)
class PaperSplit:
    """How a paper divides a data set that names no test part itself."""

    test: str = ""
    """A pattern for the test images."""
    fractions: tuple[float, float] | None = None
    """Without ``test``: the fractions of the patients for testing and for validation."""


@dataclass(frozen=True)
class Layout:
    """Patterns for a whole relative path in lower case, less the file's suffix.

    A directory that names only a split matches in canonical form: ``Holdout_Set`` as ``test``.
    Where they have the groups ``part`` and ``name``, those pair an image with its label.
    """

    name: str
    image: str
    label: str
    region: str = ""
    """Masks of the area to score, such as the field of view."""
    other: str = ""
    """Further files, which are neither used nor taken for images."""
    container: str = ""
    """Files that hold many labels or images, with their suffix. They replace ``label``."""
    list_cases: Callable[[Path, Sequence[Path], Sequence[Path]], Listing] | None = None
    """Lists the cases, given the root directory, its images and its containers."""
    splits: Mapping[str, PaperSplit] = field(default_factory=dict)
    """By the name of the paper's network."""
    labeled: Sequence[str] = ()
    """The names of all labeled images in a complete copy."""
    classes: Sequence[str] = ()
    modality: str = ""
    read_labels: Callable[[Path, Sequence[Case]], dict[str, str] | None] | None = None
    """Reads the classes from the tool's own files, given the root directory and the cases."""
    assign_parts: Callable[[Path, Sequence[Case]], list[Case]] | None = None
    """Returns the cases with the parts that the tool's own files give them."""
    has_unlabeled_images: bool = False
    """Whether the layout also stores images that are not labeled, which are then left out."""

    def find_containers(self, files: Sequence[Path]) -> list[Path]:
        pattern = re.compile(self.container, re.IGNORECASE)
        return [file for file in files if self.container and pattern.fullmatch(file.as_posix())]

    def get_split(self, paper: str | None) -> PaperSplit:
        """Return the split of ``paper``, or for None the first split that lists test images."""
        listed = (split for split in self.splits.values() if split.test and paper is None)
        return self.splits.get(paper or "") or next(listed, PaperSplit())


AIMI = Layout(
    "AIMI thyroid clips",
    image="",
    label="",
    container=r"dataset\.(hdf5|h5)",
    list_cases=list_stored_frames,
    splits={"Swin Link": PaperSplit(fractions=(0.2, 0.2))},
    classes=NODULES,
)
INFERRED = Layout("images and labels", _PART + "images/.+", _PART + "(labels|masks)/.+")
"""The user's own layout. The patterns detect its plainest form; ``infer_roles`` reads any form."""
LAYOUTS = (
    Layout(
        "DRIVE and HRF",
        image=_PART + r"images/.+",
        label=_PART + r"(1st_manual|manual1)/.+",
        region=_PART + r"mask/.+",
        other=_PART + r"2nd_manual/.+",
    ),
    Layout(
        "STARE",
        image=r"(stare-images/)?(?P<name>im\d{4})",
        label=r"(labels-ah/)?(?P<name>im\d{4})\.ah",
        other=r"(labels-vk/)?im\d{4}\.vk",
        splits={"PDA-UNet": PaperSplit(r".*im0(16[23]|23[569]|240|255|291|319|324)")},
    ),
    Layout(
        "MONAI Label",
        image=r"(images/)?(?P<name>[^/]+)",
        label=r"labels/final/(?P<name>[^/]+)",
        other=r"labels/(?!final/)[^/]+/.+",
        read_labels=read_datastore_labels,
        has_unlabeled_images=True,
    ),
    Layout(
        "Pascal VOC",
        image=r"jpegimages/(?P<name>.+)",
        label=r"segmentationclass(png)?/(?P<name>.+)",
        other=r"segmentation(object[^/]*|class(?!png)[^/]+)/.+",
        read_labels=read_voc_labels,
        assign_parts=apply_image_sets,
        has_unlabeled_images=True,
    ),
    INFERRED,
    Layout(
        "CHASE_DB1",
        image=_PART + r"image_\d+[lr]",
        label=_PART + r"image_\d+[lr]_1stho",
        other=_PART + r"image_\d+[lr]_2ndho",
    ),
    Layout(
        "Decathlon, nnU-Net and AMOS",
        image=r"(?P<part>images(tr|va|val|ts|test))/(?P<name>.+)",
        label=r"(?P<part>labels(tr|va|val|ts|test))/(?P<name>.+)",
    ),
    Layout(
        "ISIC",
        image=_ISIC + r"(data|input)/(.+/)?(?P<name>isic_\d+)",
        label=_ISIC + r"groundtruth/(.+/)?(?P<name>isic_\d+_segmentation.*)",
        other=r".+_superpixels",
        classes=("background", "lesion"),
    ),
    Layout(
        "BTCV",
        image=_BTCV + r"img/(?P<name>img\d{4})",
        label=_BTCV + r"label/(?P<name>label\d{4}.*)",
        other=r"regdata/.+",
        splits={
            "CoTr": PaperSplit(r".*img00(3[2-9]|40)"),
            "DouTransNet": PaperSplit(r".*img00(0[1-48]|2[259]|3[2568])"),
        },
        labeled=[f"img{number:04}" for number in (*range(1, 11), *range(21, 41))],
        classes=BTCV_CLASSES,
        modality="CT",
    ),
    Layout(
        "ACDC",
        image=_ACDC + r"(?P<name>patient\d+_frame\d+)",
        label=_ACDC + r"(?P<name>patient\d+_frame\d+_gt.*)",
        other=_ACDC + r"patient\d+_4d",
        classes=("background", "right ventricle", "myocardium", "left ventricle"),
        modality="MRI",
        splits={"DouTransNet": PaperSplit(fractions=(0.2, 0.1))},
    ),
    Layout(
        "TN3K",
        image=r"(?P<part>trainval|test)-image/(?P<name>.+)",
        label=r"(?P<part>trainval|test)-mask/(?P<name>.+)",
        classes=NODULES,
    ),
    Layout(
        "DDTI",
        image=r"\d+_\d+",
        label="",
        container=r"\d+\.xml",
        list_cases=list_outlined_images,
        classes=NODULES,
    ),
    AIMI,
)


def find_layout(files: Sequence[Path]) -> Layout | None:
    """Return the first layout for which ``files`` include both images and labels."""
    subjects = [_get_subject(file) for file in files if get_image_stem(file)]

    def is_present(pattern: str) -> bool:
        return bool(pattern) and any(map(re.compile(pattern).fullmatch, subjects))

    for layout in LAYOUTS:
        has_labels = is_present(layout.label) or layout.find_containers(files)
        if has_labels and (not layout.image or is_present(layout.image)):
            return layout
    return None


def select_files(files: Sequence[Path], pattern: str) -> dict[Path, Path]:
    """Return the image files that match ``pattern``, each with the path that it pairs by."""
    selected = {}
    for file in filter(get_image_stem, files if pattern else ()):
        if match := re.fullmatch(pattern, _get_subject(file)):
            selected[file] = _get_pairing_path(file, match.groupdict())
    return selected


def _get_subject(file: Path) -> str:
    """Return the text that a layout's patterns are matched against."""
    parents = list(file.parts[:-1])
    if parents and (top := parse_directory_name(parents[0])).split and not top.role:
        parents[0] = parents[0] if re.fullmatch(_ISIC, parents[0].lower()) else top.canonical
    return "/".join([*parents, get_stem(file)]).lower()


def _get_pairing_path(file: Path, groups: Mapping[str, str | None]) -> Path:
    if "name" not in groups:
        return file
    split_directory = parse_directory_name(groups.get("part") or "train").canonical
    return Path(split_directory, f"{groups['name']}{file.name[len(get_stem(file)) :]}")
