"""Selecting a paper's CT window, if it suits the data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hybridseg.planning.fingerprint import Fingerprint, round_values

MAX_CLIPPED_FRACTION = 0.05  # Of the labeled voxels. Bone or lung needs another window than organs.

Window = Mapping[str, float]


def find_ct_channels(fingerprint: Fingerprint, modalities: Sequence[str]) -> list[bool]:
    """Return for each channel whether it is named CT, or is unnamed and in Hounsfield units."""
    names = fingerprint.get_channel_names(modalities)
    is_mostly_hounsfield = np.mean([m["hounsfield"] for m in fingerprint.measures], axis=0) > 0.5
    if fingerprint.dims == 2:  # An 8-bit export of a CT slice is no longer in those units.
        return [
            name in ("ct", "") and bool(is_ct)
            for name, is_ct in zip(names, is_mostly_hounsfield, strict=True)
        ]
    return [
        names[n] == "ct" or (not names[n] and bool(is_ct))
        for n, is_ct in enumerate(is_mostly_hounsfield)
    ]


def select_normalization(
    fingerprint: Fingerprint, modalities: Sequence[str], window: Window
) -> list[dict[str, Any]]:
    """Return ``window`` as the scheme of CT channels, and nnU-Net's scheme for the others."""
    is_ct, names = (
        find_ct_channels(fingerprint, modalities),
        fingerprint.get_channel_names(modalities),
    )
    schemes = fingerprint.get_normalization(
        ["" if is_ct[n] else name for n, name in enumerate(names)]
    )
    for channel in np.flatnonzero(is_ct).tolist():
        adapted = _adapt_window(window, fingerprint, channel)
        schemes[channel] = {"scheme": "ct", **adapted, "hounsfield": True}
    return schemes


def clips_labels(window: Window, fingerprint: Fingerprint, channel: int) -> bool:
    """Return whether ``window`` clips too much of the foreground, or the median of a class."""
    quantiles = [
        m["intensities"][channel]["quantiles"] for m in fingerprint.measures if m["intensities"]
    ]
    is_outside, is_median_outside = (
        (values < window["low"]) | (values > window["high"])
        for values in (np.array(quantiles), fingerprint.get_class_quartiles(channel)[:, 1])
    )
    return bool(is_outside.mean() > MAX_CLIPPED_FRACTION or is_median_outside.any())


def _adapt_window(window: Window, fingerprint: Fingerprint, channel: int) -> Window:
    scans = [m for m in fingerprint.measures if m["hounsfield"][channel]]
    if not any(m["intensities"] for m in scans):
        return window  # Normalization then refuses each scan by name.
    if clips_labels(window, fingerprint, channel):
        return fingerprint.compute_ct_window(channel) or window
    # A model trained on clipped scans must not receive values outside their range.
    low = max(window["low"], np.median([m["lowest"][channel] for m in scans]))
    high = min(window["high"], np.median([m["highest"][channel] for m in scans]))
    return {**window, "low": round_values(low), "high": round_values(high)}
