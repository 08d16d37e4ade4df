"""Recognizing an image by its pixels, whatever its name, format or size."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from hybridseg.data.case import Case
from hybridseg.data.hash_index import HashIndex
from hybridseg.data.split_record import SplitRecord
from hybridseg.transforms.load import LoadCased, compute_pixel_digest
from hybridseg.transforms.perceptual_hash import compute_perceptual_hashes


def identify_image(loaded: Case) -> dict[str, Any]:
    """Return the ``digest``, ``is_constant`` and ``perceptual_hashes`` of a loaded case."""
    pixels, geometry = (
        loaded["display" if "display" in loaded else "original"],
        loaded.get("geometry"),
    )
    axes = tuple(range(1, pixels.ndim))
    return {
        "digest": compute_pixel_digest(pixels, geometry),
        "is_constant": bool((pixels.min(axis=axes) == pixels.max(axis=axes)).all()),
        "perceptual_hashes": compute_perceptual_hashes(pixels, geometry),
    }


def load_identity(case: Case, image_kind: str | None = None) -> dict[str, Any]:
    """Read a case's image, but not its label, and return the keys of ``identify_image``."""
    files: Case = {key: case[key] for key in ("id", "image", "row") if key in case}
    return identify_image(LoadCased(image_kind)(files))


class ImageIndex:
    """Looks up identified cases among some of the images of a record.

    Args:
        record: supplies each image's perceptual hash and declared patient, where it has them.
        digests: the images to index.

    Example:
        ``ImageIndex(record, record.trained_on).find_copies(case | load_identity(case))``
    """

    def __init__(self, record: SplitRecord, digests: Iterable[str]) -> None:
        self._digests = set(digests)
        self._hashes = HashIndex({d: h for d, h in record.hashes.items() if d in self._digests})
        self._by_patient = defaultdict(set)
        for image_digest in self._digests & record.patients.keys():
            self._by_patient[record.patients[image_digest]].add(image_digest)

    @classmethod
    def from_cases(cls, cases: Sequence[Case]) -> ImageIndex:
        record = SplitRecord.from_cases(cases, (), (), SplitRecord())
        return cls(record, record.trained_on)

    def find_copies(self, case: Case) -> set[str]:
        """Return the digests of the images that equal this one or are near-copies of it."""
        exact = {case["digest"]} & self._digests
        return exact | self._hashes.find_matches(case["perceptual_hashes"])

    def find_patient_images(self, cases: Iterable[Case]) -> set[str]:
        """Return the digests of the images that belong to the patient of these ``cases``.

        Those are copies of any of them, and images with the same declared patient. A constant
        image, such as an empty slice, identifies no patient.
        """
        digests = set[str]()
        for case in cases:
            digests |= self._by_patient.get(case.get("patient_digest", ""), set())
            if not case["is_constant"]:
                digests |= self.find_copies(case)
        return digests
