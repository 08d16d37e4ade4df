"""Reading a mask onto the grid of a loaded case."""

from functools import partial
from pathlib import Path

from numpy.typing import NDArray

from hybridseg.data.case import Case
from hybridseg.errors import UserError
from hybridseg.io.geometry import format_size
from hybridseg.io.images import is_volume
from hybridseg.io.mask_encoding import MaskEncoding
from hybridseg.io.mask_orientation import orient_annotation, orient_mask
from hybridseg.io.masks import read_mask
from hybridseg.io.outlines import draw_outlines, is_outline_file
from hybridseg.io.slice_masks import is_slice_mask_directory
from hybridseg.io.stored_mask import StoredMask, read_stored_mask
from hybridseg.io.tiff_volumes import build_stack_error, is_tiff_volume
from hybridseg.transforms.load_volume_masks import load_volume_mask
from hybridseg.transforms.merge_labels import merge_extra_labels


def load_mask(path: Path, case: Case, encoding: MaskEncoding | None = None) -> NDArray:
    """Read a mask that must cover the case's image.

    ``encoding`` defaults to the case's ``label_encoding`` for its label. A mask with no encoding
    is decoded from its own content.
    """
    if encoding is None and path == case["files"].get("label"):
        load_file = partial(_load_file, case=case, encoding=case.get("label_encoding"))
        return merge_extra_labels(load_file(path), case, load_file)
    return _load_file(path, case, encoding)


def _load_file(path: Path, case: Case, encoding: MaskEncoding | None) -> NDArray:
    image, shape = case["files"]["image"], case["original"].shape[1:]
    if "annotation" in case and path == case["files"].get("label"):
        mask, notes = _draw_annotation(path, case, encoding)
    elif is_slice_mask_directory(path, image) or is_volume(path):
        mask, notes = load_volume_mask(path, case, encoding)
    elif is_tiff_volume(image):
        raise build_stack_error(image, f"its mask {path.name} is 2D")
    elif is_outline_file(path):
        mask, notes = _decode(draw_outlines(path, image, shape), [], path, encoding)
    else:
        mask, notes = encoding.decode(read_stored_mask(path), path) if encoding else read_mask(path)
        source = encoding or case.get("label_encoding")  # A region has the grid of the labels.
        mask = orient_mask(mask, path, image, shape, source.orientation if source else None)
    require_same_grid(path, mask.shape, notes, case)
    if "pairs" in case:
        case["pairs"].merge_mask(mask)
    return mask


def _draw_annotation(
    path: Path, case: Case, encoding: MaskEncoding | None
) -> tuple[NDArray, list[str]]:
    annotation, shape = case["annotation"], case["original"].shape[1:]
    mask, notes = annotation.draw_mask(path, shape)
    mask, notes = _decode(mask, notes, path, encoding)
    ids = encoding.ids if encoding else {}
    segment_ids = {name: ids.get(key, key) for name, key in annotation.get_used_ids().items()}
    case["segments"] = case.get("segments", {}) | {path: segment_ids}
    if not annotation.is_upright:
        grid = encoding.orientation if encoding else None
        mask = orient_annotation(mask, path, case["files"]["image"], shape, grid)
    return mask, notes


def _decode(
    values: NDArray, notes: list[str], path: Path, encoding: MaskEncoding | None
) -> tuple[NDArray, list[str]]:
    ids, decoding_notes = encoding.decode(StoredMask(values), path) if encoding else (values, [])
    return ids, notes + decoding_notes


def require_same_grid(path: Path, shape: tuple[int, ...], notes: list[str], case: Case) -> None:
    """Raise ``UserError`` if ``shape`` is not the image's. Otherwise add ``notes`` to the case."""
    name, expected_shape = case["files"]["image"].name, case["original"].shape[1:]
    if shape != expected_shape:
        raise UserError(
            f"{path}: is {format_size(shape)}, but {name} is {format_size(expected_shape)}."
        )
    case["notes"] += [note for note in notes if note not in case["notes"]]
