"""Classifying image files as 2D images or volumes, and writing their masks."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybridseg.io import (
    dicom,
    dicom_rtstruct_writer,
    dicom_seg,
    masks,
    nifti,
    photos,
    slicer_segments,
    volumes,
)
from hybridseg.io.dicom import Content
from hybridseg.io.geometry import LPS_TO_RAS, Geometry
from hybridseg.io.slice_masks import is_slice_mask_directory
from hybridseg.io.tiff_volumes import has_tiff_suffix, is_tiff_volume

PHOTO, VOLUME = "photo", "volume"
PHOTO_CHANNELS = "photo_channels"
"""Gray 2D images, one file per channel."""
SERIES = " (DICOM series)"
"""Appended to a series directory's name in a listing, so that it is handled as one file."""
SUFFIXES = {
    PHOTO: (*photos.SUFFIXES, *dicom.SUFFIXES),
    PHOTO_CHANNELS: photos.SUFFIXES,
    VOLUME: (*volumes.SUFFIXES, *dicom.SUFFIXES, SERIES.lower()),
    None: (*photos.SUFFIXES, *volumes.SUFFIXES, *dicom.SUFFIXES, SERIES.lower()),
}
DICOM_KINDS = dict.fromkeys((Content.IMAGE_2D, Content.LOOP), PHOTO)
DICOM_KINDS |= dict.fromkeys((Content.SLICE, Content.VOLUME, Content.SEGMENTATION), VOLUME)
_COMPOUND_MASK_NAME = re.compile(r"(.*_seg(?:\.stale-\d+)?)\.(?:seg\.nrrd|rtstruct\.dcm)")
"""The masks of inference whose suffix has two parts."""


def get_image_stem(path: Path, kind: str | None = None) -> str | None:
    """Return the name without its suffix, or None if the suffix is not one of ``kind``."""
    name = path.name
    if kind in (VOLUME, None) and (match := _COMPOUND_MASK_NAME.fullmatch(name)):
        return match[1]
    return next(
        (name[: -len(suffix)] for suffix in SUFFIXES[kind] if name.lower().endswith(suffix)), None
    )


def get_image_kind(path: Path) -> str | None:
    """Return ``PHOTO``, ``VOLUME`` or None, from the name or the header of ``path``."""
    if path.is_dir() or is_tiff_volume(path):
        return VOLUME
    if dicom.is_dicom(path):
        return DICOM_KINDS.get(dicom.classify_file(path))
    return next((kind for kind in (PHOTO, VOLUME) if get_image_stem(path, kind) is not None), None)


def is_volume(path: Path) -> bool:
    return get_image_kind(path) == VOLUME


def is_readable(path: Path, kind: str | None) -> bool:
    """Return whether ``path`` is an image of ``kind``, or a damaged file that may be one."""
    if path.is_dir():
        return kind in (VOLUME, None) and not is_slice_mask_directory(path)
    if path.name.lower().endswith(slicer_segments.SUFFIX):
        return False
    if kind == VOLUME and has_tiff_suffix(path):
        return is_tiff_volume(path)
    if kind == PHOTO_CHANNELS or not dicom.is_dicom(path):
        return get_image_stem(path, kind) is not None
    if (content := dicom.classify_file(path)) in (Content.OTHER, Content.SEGMENTATION):
        return False
    return kind is None or DICOM_KINDS.get(content, kind) == kind


def get_mask_suffix(image: Path) -> str:
    is_loop = dicom.is_dicom(image) and dicom.classify_file(image) is Content.LOOP
    return ".nii.gz" if is_loop or is_volume(image) else ".png"


def write_mask(
    path: Path,
    mask: NDArray,
    geometry: Geometry | None = None,
    pixel_mm: tuple[float, float] | None = None,
    levels: int | None = None,
) -> None:
    """Write ``mask`` as PNG if it is 2D and has no ``geometry``, and otherwise as NIfTI.

    Args:
        pixel_mm: the pixel spacing of a cine loop. Its frames become slices along DICOM's axes, as
            viewers show a loop.
        levels: if given, the values are fractions with this denominator instead of class ids.
    """
    if geometry is None and mask.ndim == 2:
        masks.write_png_mask(path, mask, use_palette=not levels)
    else:
        loop_geometry = Geometry(mask.shape, LPS_TO_RAS @ np.diag([*(pixel_mm or (1, 1)), 1, 1]))
        nifti.write_nifti_mask(path, mask, geometry or loop_geometry, levels)


def is_hybridseg_mask(path: Path, *, verify_checksum: bool = False) -> bool:
    """Return whether hybridseg wrote ``path``, which is then not an input.

    Editors preserve the header, so ``verify_checksum`` also requires the ids to be unmodified.
    """
    if dicom.is_dicom(path):
        checks = (dicom_seg.is_hybridseg_seg, dicom_rtstruct_writer.is_hybridseg_rtstruct)
        return any(check(path, verify_checksum=verify_checksum) for check in checks)
    if path.suffix.lower() == ".nrrd":
        return slicer_segments.is_hybridseg_segmentation(path, verify_checksum=verify_checksum)
    has_signature = nifti.is_hybridseg_nifti if is_volume(path) else masks.is_hybridseg_png
    return has_signature(path, verify_checksum=verify_checksum)
