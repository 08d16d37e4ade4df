"""The record of which images a bundle's weights have seen."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from hybridseg.data.case import Case
from hybridseg.data.patients import FROM_NAMES, FROM_REGEX
from hybridseg.errors import UserError
from hybridseg.io.atomic import write_json
from hybridseg.io.json_file import read_json
from hybridseg.io.weights import load_training_record

FILE = "split.json"
NAMELESS_FILE = "seen_images.json"  # Takes its place in a package.
FORMAT = 1


def require_format(content: dict, path: Path) -> None:
    if content.get("format") != FORMAT:
        raise UserError(
            f"{path}: has format {content.get('format')}, and this hybridseg reads {FORMAT}. "
            "If a newer release wrote it, upgrade."
        )


def index_digests(cases: Sequence[Case]) -> dict[str, str]:
    """Cases from an application's own list may share a name, and none may be forgotten for that."""
    found: dict[str, str] = {}
    for case in cases:
        taken = found.get(case["id"], case["digest"]) != case["digest"]
        found[f"{case['id']} ({case['digest']})" if taken else case["id"]] = case["digest"]
    return found


@dataclass(frozen=True)
class SplitRecord:
    """Digests of pixels by case id, so that a renamed or converted image is still recognised."""

    train: dict[str, str] = field(default_factory=dict)
    validation: dict[str, str] = field(default_factory=dict)
    inherited: list[str] = field(default_factory=list)
    """What the weights had been trained on before they were fine-tuned."""
    held_out_by: dict[str, int] = field(default_factory=dict)
    """In an ensemble, by digest, the member that was not trained on an image."""
    test: list[str] = field(default_factory=list)
    """The cases that training set aside. With those, validation cases are not scored."""
    hashes: dict[str, str] = field(default_factory=dict)
    """By digest, the perceptual hash that recognises an image's near-copies."""
    patients: dict[str, str] = field(default_factory=dict)
    """By digest, the digest of an image's declared patient. Packages and weights omit these."""
    legacy_split: bool = False
    """Whether an earlier release divided the cases, so that only this record can repeat it."""

    @classmethod
    def from_cases(
        cls,
        train: Sequence[Case],
        validation: Sequence[Case],
        test: Sequence[Case],
        parent: SplitRecord,
    ) -> SplitRecord:
        cases, inherited = [*train, *validation], parent.trained_on
        hashes = {
            c["digest"]: c["perceptual_hashes"][0] for c in cases if c.get("perceptual_hashes")
        }
        return cls(
            index_digests(train),
            index_digests(validation),
            sorted(inherited),
            test=[case["id"] for case in test],
            hashes=_select(parent.hashes, inherited) | hashes,
            patients=_select(parent.patients, inherited) | _get_declared_patients(cases),
        )

    @classmethod
    def from_weights(cls, path: Path) -> SplitRecord:
        """Return the record inside a weights file or a checkpoint. It is empty for other files."""
        text = load_training_record(path)
        return cls._from_content(json.loads(text), path) if text else cls()

    @classmethod
    def _from_content(cls, content: dict, path: Path) -> SplitRecord:
        require_format(content, path)
        fields = {key: value for key, value in content.items() if key != "format"}
        fields.setdefault("legacy_split", True)
        return cls(**fields)

    @classmethod
    def load(cls, bundle: Path | None) -> SplitRecord:
        """A bundle's record, which is empty where it has none."""
        paths = [bundle / FILE, bundle / NAMELESS_FILE] if bundle else []
        if (path := next(filter(Path.is_file, paths), None)) is None:
            return cls()
        return cls._from_content(read_json(path), path)

    def inherit(self, other: SplitRecord) -> SplitRecord:
        """Return this record with the training images of ``other`` added."""
        inherited = {*self.inherited, *(other.trained_on - self.trained_on)}
        hashes, patients = other.hashes | self.hashes, other.patients | self.patients
        return replace(self, inherited=sorted(inherited), hashes=hashes, patients=patients)

    def serialize_for_weights(self) -> str:
        """Return the training images as JSON with no name or patient, as weights are shared."""
        digests = self.trained_on
        hashes = _select(self.hashes, digests)
        return json.dumps({"format": FORMAT, "inherited": sorted(digests), "hashes": hashes})

    def save(self, bundle: Path) -> None:
        write_json(bundle / FILE, self.content())
        # An upload of the run leaves out FILE, and evaluation still needs the digests.
        write_json(bundle / NAMELESS_FILE, self.remove_names().content())

    def content(self) -> dict[str, object]:
        return {"format": FORMAT, **asdict(self)}

    def remove_names(self) -> SplitRecord:
        def numbered(digests: dict[str, str]) -> dict[str, str]:
            return {str(number): digest for number, digest in enumerate(sorted(digests.values()))}

        return replace(
            self,
            train=numbered(self.train),
            validation=numbered(self.validation),
            test=[""] * len(self.test),
            hashes=dict(sorted(self.hashes.items())),
            patients={},
        )

    @property
    def trained_on(self) -> set[str]:
        return {*self.train.values(), *self.inherited}


def _select(values: dict[str, str], digests: set[str]) -> dict[str, str]:
    return {digest: values[digest] for digest in sorted(digests & values.keys())}


def _get_declared_patients(cases: Sequence[Case]) -> dict[str, str]:
    """Return patient digests by image digest, for the ids that may be valid in other data sets."""
    declared = [case for case in cases if case.get("patient_source", FROM_NAMES) != FROM_NAMES]
    if len({case["patient"] for case in declared}) == len(declared):
        # A regex that makes each image a patient gives only file names, such as 001.
        declared = [case for case in declared if case["patient_source"] != FROM_REGEX]
    return {case["digest"]: case["patient_digest"] for case in declared}
