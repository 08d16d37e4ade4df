"""Converting a DICOM frame's stored values to their meaning: modality units, colors or padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hybridseg.io import dicom

PADDING_TAGS = (
    ("PixelPaddingValue", "PixelPaddingRangeLimit"),
    ("FloatPixelPaddingValue", "FloatPixelPaddingRangeLimit"),
    ("DoubleFloatPixelPaddingValue", "DoubleFloatPixelPaddingRangeLimit"),
)
PADDING_TOLERANCE = 0.02  # Of the image's range. Padding this little below it is left as it is.


def to_modality_units(frame: NDArray, dataset: Any, frame_index: int) -> NDArray:
    """Invert MONOCHROME1, then apply the rescale or the Modality LUT, in the order ITK does."""
    from pydicom.pixels import apply_modality_lut

    values = dicom.invert_monochrome1(frame, dataset)
    scale = dicom.get_functional_group(dataset, frame_index, "PixelValueTransformationSequence")
    if scale.get("ModalityLUTSequence"):
        return narrow_dtype(apply_modality_lut(values.astype(np.int32), scale))
    slope, intercept = scale.get("RescaleSlope") or 1, scale.get("RescaleIntercept") or 0
    if (slope, intercept) == (1, 0):
        return values
    return narrow_dtype(values.astype(np.float64) * float(slope) + float(intercept))


def narrow_dtype(values: NDArray) -> NDArray:
    """Return ``values`` as int16 if that is exact, and else as float32."""
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int16, copy=False)
    return integers if np.array_equal(integers, values) else values.astype(np.float32)


def find_padding(frame: NDArray, dataset: Any) -> NDArray | None:
    """Return the mask of the stored values that are declared padding, or None if there are none."""
    limits = [
        value for tags in PADDING_TAGS for value in map(dataset.get, tags) if value is not None
    ]
    if not limits:
        return None
    # Writers confuse US and SS, and an implicit VR leaves the value as bytes.
    limits = [int.from_bytes(v, "little") if isinstance(v, bytes) else v for v in limits]
    stored = np.array(limits).astype(frame.dtype)
    mask = (frame >= stored.min()) & (frame <= stored.max())
    return mask if mask.any() else None


def fill_padding(frames: Sequence[NDArray] | NDArray, masks: Sequence[NDArray | None]) -> None:
    """Set padding to the lowest value of the other pixels of all ``frames``, in place.

    Padding within their range stays, as the declared value then also occurs in tissue. So does
    padding between that range and 0, which is what cropping takes for background.
    """
    if all(mask is None for mask in masks):
        return
    valid = (f if mask is None else f[~mask] for f, mask in zip(frames, masks, strict=True))
    if not (ranges := [(values.min(), values.max()) for values in valid if values.size]):
        return
    lowest, highest = float(np.nanmin(ranges)), float(np.nanmax(ranges))
    floor = min(lowest - PADDING_TOLERANCE * (highest - lowest), 0)
    for frame, mask in zip(frames, masks, strict=True):
        if mask is not None:
            frame[mask & ((frame < floor) | (frame > highest))] = lowest


def apply_palette(frame: NDArray, dataset: Any) -> NDArray:
    """Return a PALETTE COLOR frame as 8-bit RGB.

    The table's bit depth comes from its values, as 8-bit entries are often stored in 16-bit words.
    pydicom's ``apply_color_lut`` ignores the byte order, and wraps indices at the entries' depth,
    so it only expands segmented tables.
    """
    from pydicom.pixels import apply_color_lut

    entry_count, first_value, _ = dataset.RedPaletteColorLookupTableDescriptor
    entry_count = entry_count % 2**16 or 2**16
    if "RedPaletteColorLookupTableData" in dataset:
        data = [dataset[f"{c}PaletteColorLookupTableData"].value for c in ("Red", "Green", "Blue")]
        word = "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        dtype = word if len(data[0]) >= 2 * entry_count else "u1"
        table = np.stack([np.frombuffer(color, dtype, entry_count) for color in data], -1)
    else:
        table = apply_color_lut(first_value + np.arange(entry_count), dataset)[:, :3]
    table = (table >> 8 if table.max() > 255 else table).astype(np.uint8)
    return table.take(frame.astype(np.int32) - first_value, axis=0, mode="clip")
