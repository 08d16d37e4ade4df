"""The vocabulary of file and directory names: roles, such as image or label, and splits."""

import re
import unicodedata
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

SEPARATOR = r"[\s._-]"
IMAGE_WORDS = (
    r"images?|imgs?|ims?|imaging|jpegimages|volumes?|vols?|scans?|photos?|pictures?|inputs?"
    r"|originals?|orig|raw|dicoms?|dcm"
)
MODALITY_WORDS = (
    r"ct|cbct|mri?|pet|us|cxr|xrays?|oct|flair|adc|dwi|t[12](?:w|ce?|gd|n|f)?(?!\d)|rgb"
)
REFERENCE_WORDS = (
    rf"ground{SEPARATOR}?truths?|gts?|truths?|labels?|lbls?|labelmaps?|annotations?|annots?|anno"
    r"|anns?|(?:1st_|2nd_)?manual(?:\d(?!\d))?|targets?"
)
"""These mark a reference label, whereas ``mask`` and ``seg`` may also mark a prediction."""
LABEL_WORDS = rf"{REFERENCE_WORDS}|masks?|msks?|segmentations?|segs?|segm|dseg|segmaps?"
REGION_WORDS = r"fovs?"
PREDICTION_WORDS = r"predictions?|predicted|preds?|outputs?|results?"
PREVIEW_WORDS = (
    r"overlays?|previews?|thumbs?|thumbnails?|vis|viz|visuali[sz]ations?|superpixels"
    r"|probability|probabilities|probs?|uncertainty|stale"
)
FILLER_WORDS = (
    r"data|datasets?|sets?|splits?|subset|dir|folder|files|cases|all|derivatives"
    r"|png|jpe?g|nii|nifti"
)
PLAIN_SPLITS = ("train", "training", "trainval", "val", "valid", "validation", "test", "testing")

_COMPOUND = rf"(?:{FILLER_WORDS}|{IMAGE_WORDS}|{LABEL_WORDS})"
_TRAIN = rf"train(?:ing)?(?:{SEPARATOR}?(?:and{SEPARATOR}?)?val(?:id|idation)?)?"
_VALIDATION = r"val|validation|validate|validating"
_TEST = rf"tests?|testing|h[eo]ld{SEPARATOR}?out|unseen"
_SPLIT_WORDS = {"train": _TRAIN, "validation": _VALIDATION, "test": _TEST}
_AMBIGUOUS_SPLIT_WORDS = {
    "validation": r"valid|dev|tune|tuning",
    "test": r"eval|evaluation",
}
"""These name a split only on their own, unlike in ``valid_scans_2020`` or ``Dev Patel``."""
_SPLIT_CODES = {"tr": "train", "va": "validation", "ts": "test"}
"""These name a split only after a role, as in ``imagesTs``."""


def compile_words(*alternatives: str) -> re.Pattern[str]:
    """Return a pattern that matches any of the words where no other letter is adjacent."""
    return re.compile(rf"(?<![^\W\d_])(?:{'|'.join(alternatives)})(?![^\W\d_])")


class Role(Enum):
    IMAGE = auto()
    LABEL = auto()
    REGION = auto()
    DERIVED = auto()
    """A prediction or a preview, which is neither an image nor a label."""


ROLE_PATTERNS = {
    Role.DERIVED: compile_words(PREDICTION_WORDS, PREVIEW_WORDS),
    Role.REGION: compile_words(REGION_WORDS),
    Role.LABEL: compile_words(LABEL_WORDS),
    Role.IMAGE: compile_words(IMAGE_WORDS, MODALITY_WORDS),
}
"""In order of precedence: ``mask_images`` contains labels, and ``pred_masks`` does not."""
REFERENCE = compile_words(REFERENCE_WORDS)
MODALITY = compile_words(MODALITY_WORDS)
IMAGE_SUFFIX = re.compile(rf"{SEPARATOR}(?:training|test|{IMAGE_WORDS}|{MODALITY_WORDS})$|_0000$")
_GENERIC = compile_words(
    *(LABEL_WORDS, IMAGE_WORDS, REGION_WORDS, PREDICTION_WORDS, PREVIEW_WORDS, FILLER_WORDS)
)
_SPLIT_PATTERNS = {split: compile_words(words) for split, words in _SPLIT_WORDS.items()}
_SPLIT_COMPOUND = compile_words(
    rf"({'|'.join([*_SPLIT_WORDS.values(), 'valid'])})({_COMPOUND}|[ab])",
    rf"({_COMPOUND})({'|'.join([*_SPLIT_WORDS.values(), *_SPLIT_CODES])})",
)


class DirectoryName(NamedTuple):
    """A parsed directory name: ``liver_masks_test`` has the qualifier ``liver``."""

    role: Role | None
    split: str | None
    qualifier: str

    @property
    def is_pure_role(self) -> bool:
        return self.role is not None and not MODALITY.sub("", self.qualifier)

    @property
    def canonical(self) -> str:
        """The name without its role, which is equal for ``Train_Images`` and ``training-gt``."""
        return " ".join(filter(None, (self.split, self.qualifier)))


def normalize_name(name: str) -> str:
    """Return ``name`` in one case and Unicode form; macOS stores decomposed characters."""
    return unicodedata.normalize("NFC", name).casefold()


def separate_words(name: str) -> str:
    """Return the normalized ``name`` with a space at each camel-case boundary."""
    return normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


def remove_separators(name: str) -> str:
    """Return ``name`` without punctuation, except for an underscore between two numbers."""
    joined = re.sub(r"[\s._()\[\]-]+", "_", name)
    return re.sub(r"(?<!\d)_|_(?!\d)", "", joined)


@lru_cache(maxsize=4096)
def parse_directory_name(name: str) -> DirectoryName:
    """Return the role, the split and the remaining text of a directory's name."""
    text = _SPLIT_COMPOUND.sub(lambda m: " ".join(filter(None, m.groups())), separate_words(name))
    role = next((role for role, pattern in ROLE_PATTERNS.items() if pattern.search(text)), None)
    text = _GENERIC.sub(" ", text)
    splits, remainder = [], text
    for split, pattern in _SPLIT_PATTERNS.items():
        remainder, match_count = pattern.subn(" ", remainder)
        splits += [split] if match_count else []
    if "retest" in text or {"train", "test"} <= set(splits):  # As in train_test_split.
        return DirectoryName(role, None, remove_separators(text))
    qualifier = remove_separators(remainder)
    if splits:
        return DirectoryName(role, splits[-1], qualifier)
    if role and qualifier in _SPLIT_CODES:
        return DirectoryName(role, _SPLIT_CODES[qualifier], "")
    for split, words in _AMBIGUOUS_SPLIT_WORDS.items():
        if match := re.fullmatch(rf"(?:{words})(\d*)", qualifier):
            return DirectoryName(role, split, match[1])
    return DirectoryName(role, None, qualifier)


def get_split(name: str) -> str | None:
    """Return ``train``, ``validation`` or ``test`` if a directory or section name spells one."""
    return parse_directory_name(name).split


def get_path_split(path: Path) -> str | None:
    """Return the split that the parents of a relative path name. ``test`` takes precedence."""
    splits = set(map(get_split, path.parts[:-1]))
    return next((split for split in ("test", "validation", "train") if split in splits), None)


def get_case_directories(path: Path) -> tuple[str, ...]:
    """Return the normalized parents of a relative path that name neither a split nor a role."""
    parsed = {name: parse_directory_name(name) for name in path.parts[:-1]}
    return tuple(
        normalize_name(name)
        for name in path.parts[:-1]
        if not parsed[name].split and not parsed[name].is_pure_role
    )
