"""Scaling 2D images of more than 8 bits to the range 0 to 255.

Reports need this range, and so do networks that were trained on it. Few files state their
effective bit depth, so it is inferred as the smallest one that holds all values but outliers.
"""

import numpy as np
from numpy.typing import NDArray

OUTLIER_FRACTION, MIN_OUTLIER_COUNT = 1e-4, 9
OUTLIER_GAP = 0.25  # As a fraction of the range of the other values.
FULL_DEPTH_BITS = 15  # 16-bit color that needs this many bits is taken to use all 16.


def to_byte_range(values: NDArray) -> NDArray:
    """Return uint8 ``values`` unchanged, and any others as float32 from 0 to 255."""
    if values.dtype == np.uint8:
        return values
    scaled = values.astype(np.float32)
    lowest, highest = get_inlier_range(scaled)
    offset = np.float32(min(lowest, 0))
    scaled -= offset
    # All in float32, as the image digests that runs store depend on the rounding.
    limit = 2 ** np.ceil(np.log2(np.maximum(np.float32(highest) - offset, 1)))
    step = np.maximum(limit - 1, 1) / 255
    scaled.clip(0, limit, out=scaled)
    scaled /= step
    return scaled


def shift_to_uint8(values: NDArray) -> NDArray:
    """Return the 8 most significant bits in use of uint16 color ``values``."""
    bit_depth = int(get_inlier_range(values)[1]).bit_length()
    shift = 8 if bit_depth >= FULL_DEPTH_BITS else max(bit_depth - 8, 0)
    return (values >> shift).clip(max=255).astype(np.uint8)


def get_inlier_range(values: NDArray) -> tuple[float, float]:
    """Return the minimum and maximum of ``values``, excluding outliers such as hot pixels."""
    count = max(int(OUTLIER_FRACTION * values.size), MIN_OUTLIER_COUNT) + 1
    if values.size < 10 * count:
        return float(values.min()), float(values.max())
    ordered = np.partition(values.ravel("K"), (count - 1, -count))
    low_tail, high_tail = (np.sort(t).astype(float) for t in (ordered[:count], ordered[-count:]))
    max_gap = OUTLIER_GAP * (high_tail[0] - low_tail[-1]) or np.inf

    def get_last_inlier(tail: NDArray) -> float:
        gaps = np.flatnonzero(np.abs(np.diff(tail)) > max_gap)
        return float(tail[gaps[0] if len(gaps) else -1])

    return get_last_inlier(low_tail[::-1]), get_last_inlier(high_tail)
