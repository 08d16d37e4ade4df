"""Inferring which cases belong to one patient from their directory and file names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hybridseg.data.files import get_stem
from hybridseg.data.naming import get_case_directories
from hybridseg.io.images import PHOTO, get_image_stem

# Fewer distinct values are more probably a data set's name, its sites or its classes.
MIN_NUMBERED_PATIENTS, MIN_NAMED_PATIENTS, MIN_EXPLICIT_PATIENTS = 3, 5, 2

_AMBIGUOUS_PATIENT_WORDS = "p|case"  # Inside a patient's directory, these number images.
_PATIENT_WORDS = rf"patient|pat|pt|pid|subject|subj|sub|participant|{_AMBIGUOUS_PATIENT_WORDS}"
_NUMBERED_VIEW_WORDS = "slice|frame|visit|timepoint|tp|day|week|month|phase"
_NUMBERED_CATEGORY_WORDS = (
    "site|cent(?:er|re)|hospital|vendor|scanner|cohort|group|class|grade|batch|part|fold|task"
)
_DIAGNOSIS_WORDS = (
    "benign|malignant|normal|abnormal|healthy|control|positive|negative|pos|neg|tumou?r|cancer"
    "|glaucoma|glioma|meningioma|pituitary|hgg|lgg|covid|pneumonia"
)
_WORD_AND_NUMBER = re.compile(
    rf"(?<![^\W_])({_PATIENT_WORDS}|{_NUMBERED_VIEW_WORDS}|{_NUMBERED_CATEGORY_WORDS})[ _-](?=\d)"
)
_SEPARATOR = re.compile(rf"[\s_()\[\]-]+|(?<=\d)\.?(?=(?:{_NUMBERED_VIEW_WORDS})[ _-]?\d)")
_PATIENT = re.compile(rf"(({_PATIENT_WORDS})\d+)(\..*|[a-z]{{0,5}}\d*)")
_VIEW = re.compile(
    rf"({_NUMBERED_VIEW_WORDS})\d+|ed|es|t[12](w|ce?)?|flair|adc|dwi|ct|mri?|pet|pre|post|baseline"
    "|followup|axial|coronal|sagittal|left|right|cc|mlo"
)
"""Tells apart images of one patient."""
_CATEGORY = re.compile(rf"({_NUMBERED_CATEGORY_WORDS})(\d*|[a-z])|{_DIAGNOSIS_WORDS}")
"""Tells apart sets of patients, each of which may be numbered from 1."""
_DIAGNOSIS_SUFFIX = re.compile(rf"{_DIAGNOSIS_WORDS}|h|g|dr")  # The codes are HRF's.

# Folds depend on the sort order of patients, and so on exactly which suffixes are removed.
_ROLE_SUFFIX = re.compile(r"[ ._-](training|test|image|img)$|_0000$")
_AUGMENTATION_SUFFIX = re.compile(r"(_[a-z]{3,4})?\.rf\.[0-9a-f]{32}$")  # Roboflow's copies.
_EYE_SUFFIX = re.compile(r"(?<=\d)[ _-]?(left|right|l|r|os|od)$|[ _-](left|right|os|od)$")
_FRAME_SUFFIX = re.compile(r"(?<=\d)[ _-]frame\d+$")


class _Token(NamedTuple):
    text: str
    in_directory: bool
    position: str
    """The kinds of the tokens up to this one, which are equal in names of one pattern."""

    @property
    def is_numbered(self) -> bool:
        return self.text != re.sub(r"\d", "", self.text)


def infer_patients(paths: Sequence[Path], parts: Sequence[str]) -> list[str]:
    """Return a patient for each relative image path. ``parts`` names the split of each.

    Example: ``p01_001.png`` and ``p01/002.png`` give ``p01``, whereas ``case_0001.png`` and
    ``01_h.png`` are each a patient.
    """
    names = list(map(_remove_view_suffix, paths))
    token_lists = list(map(_tokenize, names))
    identifier_positions = _find_identifier_positions(token_lists)
    explicit_ids = {
        match[1] for tokens in token_lists for t in tokens if (match := _PATIENT.fullmatch(t.text))
    }
    use_explicit_ids = len(explicit_ids) >= MIN_EXPLICIT_PATIENTS
    patients = [
        _select_patient(tokens, identifier_positions, use_explicit_ids) or name.as_posix()
        for name, tokens in zip(names, token_lists, strict=True)
    ]
    if _restarts_numbering(paths, parts, patients):
        patients = [f"{part}/{patient}" for part, patient in zip(parts, patients, strict=True)]
    return patients if len(set(patients)) < len(set(names)) else [n.as_posix() for n in names]


def _get_bare_stem(path: Path) -> str:
    return _ROLE_SUFFIX.sub("", _AUGMENTATION_SUFFIX.sub("", get_stem(path).lower()))


def _remove_view_suffix(path: Path) -> Path:
    suffix = _FRAME_SUFFIX if get_image_stem(path, PHOTO) is None else _EYE_SUFFIX
    return path.parent / (suffix.sub("", _get_bare_stem(path)) or "_")


def _tokenize(name: Path) -> list[_Token]:
    tokens, position = [], ""
    directories = get_case_directories(name)
    for index, component in enumerate((*directories, name.name)):
        in_directory = index < len(directories)
        for text in _SEPARATOR.split(_WORD_AND_NUMBER.sub(r"\1", component)):
            if text and not _VIEW.fullmatch(text):
                position += "/" if in_directory else "0" if re.search(r"\d", text) else "a"
                tokens.append(_Token(text, in_directory, position))
    return tokens


def _find_identifier_positions(token_lists: Sequence[list[_Token]]) -> set[str]:
    """Return the positions at which tokens vary enough to identify patients."""
    values, numbered, remainders = (defaultdict[str, set[str]](set) for _ in range(3))
    paths: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for tokens in token_lists:
        for index, token in enumerate(tokens):
            if _CATEGORY.fullmatch(token.text):
                continue
            values[token.position].add(token.text)
            if token.is_numbered:
                numbered[token.position].add(token.text)
            if token.in_directory:
                remainder = "_".join(later.text for later in tokens[index + 1 :])
                remainders[token.position].add(remainder)
                paths[token.position].add((token.text, remainder))
    return {
        position
        for position, texts in values.items()
        if len(texts) >= MIN_NAMED_PATIENTS
        or len(numbered[position]) >= MIN_NUMBERED_PATIENTS
        # Directories that repeat one another's file names each number their own images.
        or (
            len(texts) >= MIN_NUMBERED_PATIENTS and len(remainders[position]) < len(paths[position])
        )
    }


def _select_patient(tokens: list[_Token], positions: set[str], use_explicit_ids: bool) -> str:
    """Return a token such as ``p01``, or else the tokens up to the first identifier, or ``""``."""
    identifiers = [t for t in tokens if t.position in positions and not _CATEGORY.fullmatch(t.text)]
    in_patient_directory = bool(identifiers) and identifiers[0].in_directory
    for token in tokens if use_explicit_ids else ():
        if match := _PATIENT.fullmatch(token.text):
            is_ambiguous = re.fullmatch(_AMBIGUOUS_PATIENT_WORDS, match[2])
            if token.in_directory or not (in_patient_directory and is_ambiguous):
                return match[1]
    if not identifiers:
        return ""
    end = tokens.index(identifiers[0]) + 1
    if end == len(tokens) - 1 and _DIAGNOSIS_SUFFIX.fullmatch(tokens[end].text):
        end += 1
    return "_".join(token.text for token in tokens[:end])


def _restarts_numbering(
    paths: Sequence[Path], parts: Sequence[str], patients: Sequence[str]
) -> bool:
    """Return whether most patients that two parts share also have a file name in both."""
    patient_parts, name_parts = defaultdict(set), defaultdict(set)
    for path, part, patient in zip(paths, parts, patients, strict=True):
        patient_parts[patient].add(part)
        name_parts[patient, get_case_directories(path), _get_bare_stem(path)].add(part)
    repeated = {patient for (patient, *_), part_names in name_parts.items() if len(part_names) > 1}
    return 2 * len(repeated) > sum(len(part_names) > 1 for part_names in patient_parts.values())
