"""Reading a label that is a volume, a set of named segments, or a 2D mask for each slice."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.errors import UserError
from hybridseg.io.dicom_seg import paint_seg_2d
from hybridseg.io.geometry import Geometry
from hybridseg.io.mask_encoding import MaskEncoding
from hybridseg.io.mask_orientation import STORED, orient_mask
from hybridseg.io.masks import decode_standalone_mask
from hybridseg.io.segments import SegmentPainter
from hybridseg.io.slice_masks import is_slice_mask_directory, read_slice_masks
from hybridseg.io.stored_mask import StoredMask
from hybridseg.io.volumes import is_seg, read_segment_ids, read_volume_mask
from hybridseg.transforms.channel_grids import resample_to_grid

ASSUMED_GEOMETRY = "A mask's header has lost its geometry, so it was given the scan's."
RESAMPLED_MASK = "A mask lies on the grid of another channel, and was resampled onto the first's."


def load_volume_mask(
    path: Path, case: Case, encoding: MaskEncoding | None
) -> tuple[NDArray, list[str]]:
    """Return the class ids and warnings. The caller verifies that the shape is the image's.

    The case's ``segments`` gain the class ids of the file's named segments.
    """
    image, scan = case["files"]["image"], case.get("geometry")
    if is_slice_mask_directory(path, image):
        stack = read_slice_masks(path, image, encoding.slice_order if encoding else None)
        mask, notes = (encoding.decode if encoding else decode_standalone_mask)(stack, path)
        return scan.expand_slices(mask) if scan else mask, notes
    stored_ids = read_segment_ids(path)
    if encoding and encoding.segments is not None and stored_ids:
        levels = {name: encoding.segments[name] for name in stored_ids if name in encoding.segments}
        mask, notes = _load_by_name(path, case, encoding, levels)
        if skipped := sorted(stored_ids.keys() - levels.keys()):
            notes.append(f"These segments are no class, and were skipped: {', '.join(skipped)}.")
        levels = {name: level for name, level in levels.items() if encoding.ids[level]}
    else:
        levels, (mask, notes) = stored_ids, _read_values(path, case, encoding, None)
        if encoding:
            mask, decoding_notes = encoding.decode(StoredMask(mask), path)
            notes += decoding_notes
    if levels:
        ids = encoding.ids if encoding else {}
        segment_ids = {name: ids.get(level, level) for name, level in levels.items()}
        case["segments"] = case.get("segments", {}) | {path: segment_ids}
    return mask, notes


def _load_by_name(
    path: Path, case: Case, encoding: MaskEncoding, levels: dict[str, int]
) -> tuple[NDArray, list[str]]:
    """Read the segments in ``levels``. One that is decoded as background hides no other."""
    if unknown := [name for name, level in levels.items() if level not in encoding.ids]:
        raise UserError(
            f"{path}: has segments that are not among the classes: {', '.join(unknown)}."
        )
    class_ids = {name: encoding.ids[level] for name, level in levels.items()}
    default_id = encoding.ids.get(0, 0)
    table = [default_id, *sorted(set(class_ids.values()) - {default_id})]
    indices = {name: table.index(class_id) for name, class_id in class_ids.items()}
    mask, notes = _read_values(path, case, encoding, indices)
    return np.array(table, np.min_scalar_type(max(table)))[mask.T].T, notes


def _read_values(
    path: Path, case: Case, encoding: MaskEncoding | None, segment_ids: dict[str, int] | None
) -> tuple[NDArray, list[str]]:
    """Return the stored values, or those that ``segment_ids`` give, on the case's grid."""
    image, shape = case["files"]["image"], case["original"].shape[1:]
    overlap = encoding.segment_overlap if encoding else None
    if "geometry" not in case and is_seg(path):
        class_ids = read_segment_ids(path) if segment_ids is None else segment_ids
        paint_seg_2d(path, image, painter := SegmentPainter(path, shape, class_ids, overlap))
        return painter.finish()
    mask, geometry, notes = read_volume_mask(path, case.get("geometry"), segment_ids, overlap)
    content_notes = [note for note in notes if note not in geometry.warnings]
    if "geometry" in case:
        is_assumed = bool(encoding and encoding.assume_geometry)
        mask, grid_notes = _move_to_scan(path, mask, geometry, case, is_assumed)
        return mask, content_notes + grid_notes if grid_notes else notes
    if mask.shape[2] == 1 and read_segment_ids(path):  # 3D Slicer loads a 2D image as one slice.
        mask = orient_mask(mask[..., 0], path, image, shape, STORED)
    return mask, content_notes


def _move_to_scan(
    path: Path, mask: NDArray, geometry: Geometry, case: Case, assume_geometry: bool
) -> tuple[NDArray, list[str]]:
    """Return ``mask`` on the case's grid, or unchanged if its shape is not a channel's."""
    scan: Geometry = case["geometry"]
    if geometry.is_same_grid(scan):
        return mask, []
    if any(map(geometry.is_same_grid, case.get("channel_geometries", ()))):
        return resample_to_grid(mask, geometry, scan, is_mask=True), [RESAMPLED_MASK]
    is_lost = geometry.is_placeholder_for(scan)
    if mask.shape != scan.shape and not (is_lost and mask.shape == scan.acquired_shape):
        return mask, []
    if is_lost and assume_geometry:
        return mask if mask.shape == scan.shape else scan.expand_slices(mask), [ASSUMED_GEOMETRY]
    advice = (
        " Its header seems to have lost its geometry. If its voxels are stored in the same order "
        "as the scan's, pass --assume_label_geometry True."
    )
    raise UserError(
        f"{path}: does not lie on the grid of {case['files']['image'].name}: it "
        f"{geometry.describe_difference(scan)}.{advice * is_lost}"
    )
