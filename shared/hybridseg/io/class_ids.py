"""Converting the sample values of a mask file to integer class ids."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hybridseg.errors import UserError

ID_LIMIT = 2**16
FLOAT_TOLERANCE = 0.01
# A writer that scales ids to fill 8 bits moves each by up to half a step of max / 127.
QUANTIZATION_STEPS = 254


def round_class_ids(values: NDArray, path: Path) -> NDArray:
    """Return ``values`` as uint8 or uint16 ids, undoing the quantization of scaled storage.

    Raises:
        UserError: if the values are out of range, interpolated, or probabilities.
    """
    ids = np.rint(values) if values.dtype.kind == "f" else values
    lowest, highest = ids.min(), ids.max()
    if not 0 <= lowest <= highest < ID_LIMIT:  # Also true for NaN.
        raise UserError(
            f"{path}: class ids must be whole numbers from 0 to {ID_LIMIT - 1}, but its values "
            f"range from {values.min():g} to {values.max():g}."
        )
    if ids is not values and not _is_rounding_exact(values, ids, float(highest)):
        example = values.flat[np.abs(ids - values).argmax()]
        raise UserError(
            f"{path}: class ids must be whole numbers, but it holds values such as {example:.4g}. "
            "Threshold a probability map, and resample masks by nearest neighbour."
        )
    return ids.astype(np.uint8 if highest < 256 else np.uint16)


def _is_rounding_exact(values: NDArray, ids: NDArray, highest: float) -> bool:
    """Return whether ``values`` differ from ``ids`` by quantization alone.

    Quantization leaves one stored value for each id; interpolation leaves several.
    """
    error = float(np.abs(ids - values).max())
    if error == 0 or (error <= FLOAT_TOLERANCE and highest > 0):
        return True
    distinct = np.unique(values)
    return error <= highest / QUANTIZATION_STEPS and len(set(np.rint(distinct))) == len(distinct)
