"""Classifying DICOM files by content, and decoding their frames.

pydicom is imported only for a file that is DICOM.
"""

from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from hybridseg.errors import UserError
from hybridseg.io.reading import translate_read_errors

SUFFIXES = (".dcm", ".dicom", ".ima")
NO_PREAMBLE_PREFIXES = (
    b"\x02\0\0\0",
    b"\x08\0\0\0",
    b"\x08\0\x05\0",
    b"\x08\0\x08\0",
    b"\x08\0\x16\0",
)
"""The first tags of old files, which have no preamble."""
FIRST_GROUPS = (b"\x02\0", b"\x08\0", b"\0\x08")
NO_PIXELS = "is truncated, or was saved without its pixel data"
PROJECTIONS = ("CR", "DX", "MG", "IO", "PX", "XC", "ES", "GM", "SM", "OP")
"""Modalities whose single frames are 2D images, even where they state a position."""


class Content(Enum):
    IMAGE_2D = auto()
    LOOP = auto()
    SLICE = auto()
    VOLUME = auto()
    SEGMENTATION = auto()
    """A SEG or an RTSTRUCT."""
    OTHER = auto()
    """Such as a report, a dose, a localizer or an index."""
    DAMAGED = auto()


def is_dicom(path: Path) -> bool:
    """Return whether ``path`` is DICOM, by suffix or else by signature: scanners omit suffixes."""
    if path.suffix.lower() in SUFFIXES:
        return not path.is_dir()
    try:
        with path.open("rb") as file:
            start = file.read(132)
    except OSError:
        return False
    return start[128:] == b"DICM" or (
        start.startswith(NO_PREAMBLE_PREFIXES) and has_no_suffix(path)
    )


def has_no_suffix(path: Path) -> bool:
    """Return whether ``path`` lacks an alphabetic suffix. The dots of a UID start no suffix."""
    return not path.suffix[1:2].isalpha()


def read_dataset(path: Path, *, pixels: bool = False) -> Any:
    import pydicom
    from pydicom import uid

    with translate_read_errors(path, pydicom.errors.InvalidDicomError), path.open("rb") as file:
        lacks_preamble = file.read(2) in FIRST_GROUPS
        file.seek(0)
        dataset = pydicom.dcmread(file, stop_before_pixels=not pixels, force=lacks_preamble)
        if "TransferSyntaxUID" not in dataset.file_meta:
            is_implicit, is_little_endian = dataset.original_encoding
            explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
            syntax = uid.ImplicitVRLittleEndian if is_implicit else explicit
            dataset.file_meta.TransferSyntaxUID = syntax
        return dataset


def classify_file(path: Path) -> Content:
    try:
        with translate_read_errors(path):
            return classify_header(read_dataset(path))
    except UserError:
        return Content.DAMAGED


def classify_header(header: Any) -> Content:
    if "SegmentSequence" in header or is_rtstruct(header):
        return Content.SEGMENTATION
    if "BitsAllocated" not in header:
        is_truncated = not len(header) or "Image Storage" in _get_sop_class_name(header)
        return Content.DAMAGED if is_truncated else Content.OTHER
    if header.get("Modality") == "RTDOSE" or is_localizer(header):
        return Content.OTHER
    if is_tiled(header):
        return Content.IMAGE_2D
    is_multiframe = count_frames(header) > 1
    is_gray = (header.get("PhotometricInterpretation") or "MONOCHROME").startswith("MONOCHROME")
    is_2d = not is_gray or (not is_multiframe and header.get("Modality") in PROJECTIONS)
    if not is_2d and get_functional_group(header, 0, "PlanePositionSequence").get(
        "ImagePositionPatient"
    ):
        return Content.VOLUME if is_multiframe else Content.SLICE
    return Content.LOOP if is_multiframe else Content.IMAGE_2D


def explain_content(header: Any) -> str:
    """Return the cause for refusing a file whose content is not what its reader takes."""
    match classify_header(header):
        case Content.DAMAGED:
            return NO_PIXELS
        case Content.SEGMENTATION:
            modality = "RTSTRUCT" if is_rtstruct(header) else "SEG"
            return f"is a DICOM {modality}, which is read only as the label of its image"
        case Content.SLICE | Content.VOLUME:
            return "is a slice of a volume, or a volume, and not a 2D image"
        case Content.IMAGE_2D | Content.LOOP:
            return "is a 2D image or a loop, in color or without a position, and not a volume"
    if is_localizer(header):
        return "is a localizer, and not a volume"
    names = " ".join(filter(None, (header.get("Modality"), f"({_get_sop_class_name(header)})")))
    return f"is a DICOM object of type {names}, which is not supported as an image or a label"


def _get_sop_class_name(header: Any) -> str:
    sop_class = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
    return sop_class.name if sop_class else "no SOPClassUID"


def is_rtstruct(header: Any) -> bool:
    return "StructureSetROISequence" in header


def is_localizer(header: Any) -> bool:
    return "BitsAllocated" in header and "LOCALIZER" in (header.get("ImageType") or ())


def is_tiled(header: Any) -> bool:
    """Return whether the frames are the tiles of one image, as in a whole-slide file."""
    return bool(header.get("TotalPixelMatrixRows"))


def has_burned_in_annotation(header: Any) -> bool:
    """Return whether ``header`` declares that the pixels show identifying text."""
    return str(header.get("BurnedInAnnotation") or "").strip().upper() == "YES"


def count_frames(header: Any) -> int:
    return int(header.get("NumberOfFrames") or 1)


def get_functional_group(header: Any, frame: int, name: str) -> Any:
    """Return the group ``name`` of ``frame``: per-frame, or else shared, or else ``header``."""
    per_frame = (header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    shared = header.get("SharedFunctionalGroupsSequence") or []
    return next((groups[name][0] for groups in (*per_frame, *shared) if groups.get(name)), header)


def decode_frames(path: Path, dataset: Any) -> Iterator[NDArray]:
    """Yield each frame's stored values as (row, column[, color]). pydicom converts YBR to RGB."""
    from pydicom import pixels

    from hybridseg.io.dicom_codecs import has_decoder, select_plugin

    if not has_decoder(syntax := dataset.file_meta.TransferSyntaxUID):
        raise UserError(
            f"{path}: is compressed as {syntax.name}, which no installed decoder reads. "
            "Export it uncompressed."
        )
    if not any(f"{kind}PixelData" in dataset for kind in ("", "Float", "DoubleFloat")):
        raise UserError(f"{path}: {NO_PIXELS}.")
    if syntax.is_encapsulated and "PlanarConfiguration" in dataset:
        dataset.PlanarConfiguration = 0  # A codec defines its own, and writers set this wrongly.
    plugin, frame_count = select_plugin(dataset), count_frames(dataset)
    shares_bytes = dataset.BitsAllocated * dataset.Rows * dataset.Columns % 8
    frames: Any
    # iter_pixels corrects signs in place, which fails on the read-only output of a decoder. A SEG
    # has no signs, and may be too large to decode at once.
    if shares_bytes or (syntax.is_encapsulated and "SegmentSequence" not in dataset):
        frames = pixels.pixel_array(dataset, decoding_plugin=plugin)
        frames = frames if frames.ndim > 2 + (dataset.SamplesPerPixel > 1) else frames[None]
    else:
        frames = pixels.iter_pixels(dataset, decoding_plugin=plugin)
    decoded_count = 0
    for decoded_count, frame in enumerate(frames, 1):
        if decoded_count > frame_count:
            raise UserError(f"{path}: has more frames than its NumberOfFrames, {frame_count}.")
        yield frame
    if decoded_count < frame_count:
        raise EOFError(f"it has {decoded_count} of {frame_count} frames")


def invert_monochrome1(frame: NDArray, dataset: Any) -> NDArray:
    if dataset.PhotometricInterpretation != "MONOCHROME1":
        return frame
    if frame.dtype.kind == "f":
        return -frame
    return ~frame if frame.dtype.kind == "i" else 2**dataset.BitsStored - 1 - frame
